#include "server/cache/step_request.h"

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"

namespace attnd {
namespace {

// Returns the tensor's tokens. Without `heads`, any number of them will do.
absl::StatusOr<int32_t> TokensOf(const char* name, const std::optional<TensorSpec>& tensor,
                                 DType dtype, std::optional<int64_t> heads, int64_t dim) {
  if (!tensor) return 0;
  if (tensor->dtype != dtype) {
    return absl::InvalidArgumentError(absl::StrCat(name, ".dtype: got ", Name(tensor->dtype),
                                                   ", expected the cache's ", Name(dtype)));
  }
  const std::vector<int64_t>& shape = tensor->shape;
  if (shape.size() != 4 || shape[0] != 1 || shape[2] != heads.value_or(shape[2]) ||
      shape[3] != dim) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, ".shape: got ", ShapeText(shape), ", expected [1, tokens, ",
                     heads ? absl::StrCat(*heads) : "heads", ", ", dim, "] for this cache"));
  }
  ATTND_RETURN_IF_ERROR(
      CheckRange(absl::StrCat("tokens (", name, ".shape)"), shape[1], 0, kMaxSequenceLength));
  return static_cast<int32_t>(shape[1]);
}

}  // namespace

absl::StatusOr<int32_t> StepRequest::Validate(const CacheSpec& spec) const {
  ATTND_RETURN_IF_ERROR(CheckRange("cache.layer", layer, 0, std::ssize(spec.layers) - 1));
  if (!options.cu_seqlens_q.empty() || !options.cu_seqlens_k.empty()) {
    return absl::InvalidArgumentError(
        "cu_seqlens: got some, expected none, since a cache holds one sequence");
  }
  if (options.value_dim != 0) {
    return absl::InvalidArgumentError(
        "value_dim: got one, expected none in a step; the cache's spec has it");
  }
  if (spec.value_in_key && v) {
    return absl::InvalidArgumentError(
        "v: got a tensor, expected none, since this cache's v is a part of its k (value_in_key)");
  }
  const LayerDims dims = spec.dims(layer);
  ATTND_RETURN_IF_ERROR(TokensOf("q", q, spec.dtype, std::nullopt, dims.head_dim).status());
  ATTND_ASSIGN_OR_RETURN(const int32_t keys,
                         TokensOf("k", k, spec.dtype, dims.kv_heads, dims.head_dim));
  ATTND_ASSIGN_OR_RETURN(const int32_t values,
                         TokensOf("v", v, spec.dtype, dims.kv_heads, dims.value_dim));
  if (values != keys && !spec.value_in_key) {
    return absl::InvalidArgumentError(
        absl::StrCat("v: got ", values, " tokens, expected k's ", keys));
  }
  if (keys > 0 && !position) {
    return absl::InvalidArgumentError(
        "cache.position: got nothing, expected the layer's length before the append");
  }
  if (keys > 0 && append_id == 0) {
    return absl::InvalidArgumentError(
        "cache.append_id: got 0, expected a number that names this append");
  }
  return keys;
}

absl::StatusOr<Problem> StepRequest::ToProblem(const CacheSpec& spec, int64_t length) const {
  const LayerDims dims = spec.dims(layer);
  const auto tensor = [&](int64_t tokens, int64_t dim) {
    return TensorSpec{spec.dtype, {1, tokens, dims.kv_heads, dim}};
  };
  ProblemSpec problem = {.q = q ? *q : tensor(0, dims.head_dim),
                         .k = tensor(length, dims.head_dim),
                         .v = tensor(length, dims.value_dim),
                         .bias = bias,
                         .mask = mask,
                         .options = options,
                         .key_ranges = key_ranges,
                         .block_mask = block_mask,
                         .key_indices = key_indices};
  if (spec.value_in_key) {
    problem.v = {};
    problem.options.value_dim = dims.value_dim;
  }
  if (!q) {  // Slopes and sinks are for q's heads, whose number is unknown here.
    problem.options.alibi_slopes.clear();
    problem.options.sinks.clear();
  }
  if (uses_layer_window) {
    problem.options.window_left = spec.layers[layer].window;
    if (options.sink_tokens == 0) problem.options.sink_tokens = spec.layers[layer].sink_tokens;
  }
  return Problem::Create(std::move(problem));
}

}  // namespace attnd
