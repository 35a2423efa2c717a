// A CacheSpec says what a cache holds. Each field means what its namesake in
// proto/attnd/v1/cache.proto does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "attnd/kernels/problem.h"
#include "server/job/paged_keys.h"

namespace attnd {

struct LayerDims {
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;

  bool operator==(const LayerDims&) const = default;
};

struct LayerSpec {
  int64_t window = kUnbounded;
  int64_t sink_tokens = 0;
  std::optional<LayerDims> dims;  // It is set only if they are not the cache's own.

  bool operator==(const LayerSpec&) const = default;

  // Returns whether the window can ever free a key.
  bool slides() const { return window != kUnbounded && window < kMaxSequenceLength; }
};

struct CacheSpec {
  static constexpr int64_t kMaxLayers = 1024;

  std::vector<LayerSpec> layers;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  DType dtype = DType::kFloat32;
  int64_t rollback_tokens = 0;
  bool fp8 = false;  // The proto's kv_dtype is FP8.
  bool value_in_key = false;

  bool operator==(const CacheSpec&) const = default;

  LayerDims dims(size_t layer) const {
    return layers[layer].dims.value_or(LayerDims{kv_heads, head_dim, value_dim});
  }
  // Returns the first layer without a window, or the first of all if each has one.
  size_t longest_layer() const {
    return (std::ranges::find_if_not(layers, &LayerSpec::slides) - layers.begin()) % layers.size();
  }
  // Adds a layer. The first one's dims become the cache's own.
  void AddLayer(int64_t window, int64_t sink_tokens, const LayerDims& its_dims);

  // Fails with INVALID_ARGUMENT on a bad spec. The functions below need a valid one.
  absl::Status Validate(int max_head_dim) const;

  PageFormat format(size_t layer) const {
    const LayerDims each = dims(layer);
    return {dtype, fp8, each.kv_heads, each.head_dim, value_in_key ? 0 : each.value_dim};
  }
};

}  // namespace attnd
