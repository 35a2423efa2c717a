// A step on a cache as a caller states it, and the problem that it comes to.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "attnd/kernels/problem.h"
#include "server/cache/pages/cache_spec.h"

namespace attnd {

// A StepRequest is a request's tensors and options, with the CacheAccess of
// proto/attnd/v1/cache.proto.
struct StepRequest {
  std::string cache_id;
  int64_t layer = 0;
  std::optional<int64_t> position;
  uint64_t append_id = 0;
  uint64_t sequence = 0;

  std::optional<TensorSpec> q, k, v, bias, mask, key_ranges, block_mask, key_indices;
  AttentionOptions options;
  bool uses_layer_window = true;

  // Checks all that doesn't depend on the layer's length, and returns the tokens to append.
  absl::StatusOr<int32_t> Validate(const CacheSpec& spec) const;

  // Returns the stateless problem whose k and v are the whole layer. `length` is the layer's length
  // after the step.
  absl::StatusOr<Problem> ToProblem(const CacheSpec& spec, int64_t length) const;
};

}  // namespace attnd
