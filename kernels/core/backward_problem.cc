// Validation: from a BackwardSpec that anyone may have written to a BackwardProblem.
#include "attnd/kernels/backward_problem.h"

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/core/dimensions.h"

namespace attnd {
namespace {

absl::Status CheckLike(const char* name, const TensorSpec& got, const TensorSpec& expected) {
  if (got.dtype != expected.dtype) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, ".dtype: got ", Name(got.dtype), ", expected ", Name(expected.dtype)));
  }
  if (got.shape != expected.shape) {
    return absl::InvalidArgumentError(absl::StrCat(name, ".shape: got ", ShapeText(got.shape),
                                                   ", expected ", ShapeText(expected.shape)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<BackwardProblem> BackwardProblem::Create(BackwardSpec spec) {
  ATTND_ASSIGN_OR_RETURN(Problem checked, Problem::Create(std::move(spec.forward)));
  BackwardProblem problem(std::move(checked));
  const Problem& forward = problem.forward_;
  if (!IsComputed(forward.spec().q.dtype)) {
    return absl::InvalidArgumentError(
        "q.dtype: got float8_e4m3fn, expected float32, float16 or bfloat16 in a backward request");
  }
  if (forward.spec().key_indices) {
    return absl::InvalidArgumentError(
        "key_indices: got a tensor, expected none in a backward request; of the sparse patterns, "
        "only key_ranges and block_mask have a backward pass");
  }
  ATTND_RETURN_IF_ERROR(CheckLike("dout", spec.dout, forward.out_spec()));
  ATTND_RETURN_IF_ERROR(CheckLike("out", spec.out, forward.out_spec()));
  ATTND_RETURN_IF_ERROR(CheckLike("lse", spec.lse, forward.lse_spec()));
  if (spec.dlse) ATTND_RETURN_IF_ERROR(CheckLike("dlse", *spec.dlse, forward.lse_spec()));
  const std::optional<TensorSpec>& bias = forward.spec().bias;
  if (spec.bias_gradient && !bias) {
    return absl::InvalidArgumentError("bias: got nothing, expected one with bias_gradient");
  }

  problem.bias_gradient_ = spec.bias_gradient;
  problem.deterministic_ = spec.deterministic;
  const TensorBytes& bytes = forward.bytes();
  problem.bytes_ = {
      .forward = bytes, .dout = bytes.out, .dq = bytes.q, .dk = bytes.k, .dv = bytes.v};
  if (spec.dlse) problem.bytes_.dlse = bytes.lse;
  if (spec.bias_gradient) {
    problem.bytes_.dbias = bytes.bias;
    problem.bytes_.bias_sums = bytes.bias / SizeOf(bias->dtype) * SizeOf(DType::kFloat32);
  }
  problem.dsinks_ = {
      DType::kFloat32,
      {DimensionsOf(forward.spec()).batch, std::ssize(forward.spec().options.sinks)}};
  ATTND_ASSIGN_OR_RETURN(problem.bytes_.dsinks, ByteSize(problem.dsinks_, "dsinks"));
  return problem;
}

}  // namespace attnd
