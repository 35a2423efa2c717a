// Describes a caller's request for the gradients of an attention problem, and validates it.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/problem.h"

namespace attnd {

struct BackwardSpec {
  ProblemSpec forward;  // Its slopes are constants: they get no gradient.
  TensorSpec dout;      // The gradient of a loss with respect to out, in out's dtype and shape.
  TensorSpec out;       // `out` and `lse` are the forward problem's results.
  TensorSpec lse;
  bool deterministic = true;       // BackwardSegment explains this.
  std::optional<TensorSpec> dlse;  // The gradient with respect to lse, in lse's dtype and shape.
  bool bias_gradient = false;      // Asks for dbias.
};

// Gives the size of each tensor's data. A tensor that is absent has size 0.
struct BackwardBytes {
  TensorBytes forward;
  int64_t dout = 0, dq = 0, dk = 0, dv = 0, dsinks = 0, dlse = 0, dbias = 0;
  int64_t bias_sums = 0;  // This is scratch.

  int64_t inputs() const { return forward.inputs() + forward.outputs() + dout + dlse; }
  int64_t outputs() const { return dq + dk + dv + dsinks + dbias; }
};

// Says where each dense tensor lies, in the memory of the device that will run the problem.
struct BackwardBuffers {
  Buffers forward;  // out and lse are only read.
  const void* dout = nullptr;
  void* dq = nullptr;  // dq, dk and dv have the dtypes and shapes of q, k and v.
  void* dk = nullptr;
  void* dv = nullptr;  // With options.value_dim there is no dv, since dk includes it.
  float* dsinks = nullptr;
  const float* dlse = nullptr;
  void* dbias = nullptr;       // It has the dtype and shape of the bias.
  float* bias_sums = nullptr;  // Scratch of any contents, for dbias. See BiasSums.
};

// A BackwardSpec that is known to be valid.
class BackwardProblem {
 public:
  // Fails with INVALID_ARGUMENT, naming the field, the value received and what was expected.
  static absl::StatusOr<BackwardProblem> Create(BackwardSpec spec);

  const Problem& forward() const { return forward_; }
  const BackwardBytes& bytes() const { return bytes_; }
  bool bias_gradient() const { return bias_gradient_; }

  // dsinks is float32 [batch, heads], or [batch, 0] without sinks. Each sequence writes a share, so
  // that no segment waits for another. The sinks' gradient is the sum of the shares.
  const TensorSpec& dsinks_spec() const { return dsinks_; }

  // Works as Problem::Segments(). A sequence with no query gets a segment too, to zero dk and dv.
  //
  // No buffer is read. To plan before memory is reserved, pass PlaceholderBackwardBuffers().
  std::vector<BackwardSegment> Segments(const BackwardBuffers& buffers) const;

 private:
  explicit BackwardProblem(Problem forward) : forward_(std::move(forward)) {}

  Problem forward_;
  TensorSpec dsinks_;
  BackwardBytes bytes_;
  bool deterministic_ = true;
  bool bias_gradient_ = false;
};

// Does for the backward pass what PlaceholderBuffers() does for the forward pass.
BackwardBuffers PlaceholderBackwardBuffers();

}  // namespace attnd
