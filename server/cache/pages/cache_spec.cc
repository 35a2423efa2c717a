#include "server/cache/pages/cache_spec.h"

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"

namespace attnd {

absl::Status CacheSpec::Validate(int max_head_dim) const {
  ATTND_RETURN_IF_ERROR(CheckRange("spec.layers", std::ssize(layers), 1, kMaxLayers));
  ATTND_RETURN_IF_ERROR(CheckRange("spec.rollback_tokens", rollback_tokens, 0, kMaxOffset));
  if (!IsComputed(dtype)) {
    return absl::InvalidArgumentError(
        absl::StrCat("spec.dtype: got ", Name(dtype), ", expected float32, float16 or bfloat16",
                     dtype == DType::kFloat8E4M3 ? "; for a cache in FP8, set kv_dtype" : ""));
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto field = [i](const char* name) {
      return absl::StrCat("spec.layers[", i, "].", name);
    };
    if (i == 0 || layers[i].dims) {
      const auto dim = [&](const char* name) {
        return i == 0 ? absl::StrCat("spec.", name) : field(name);
      };
      ATTND_RETURN_IF_ERROR(CheckRange(dim("kv_heads"), dims(i).kv_heads, 1, kMaxHeads));
      ATTND_RETURN_IF_ERROR(CheckRange(dim("head_dim"), dims(i).head_dim, 1, max_head_dim));
      ATTND_RETURN_IF_ERROR(CheckRange(dim("value_dim"), dims(i).value_dim, 1,
                                       value_in_key ? dims(i).head_dim : max_head_dim));
    }
    ATTND_RETURN_IF_ERROR(CheckRange(field("window"), layers[i].window, kUnbounded, kMaxOffset));
    ATTND_RETURN_IF_ERROR(CheckRange(field("sink_tokens"), layers[i].sink_tokens, 0, kMaxOffset));
  }
  return absl::OkStatus();
}

void CacheSpec::AddLayer(int64_t window, int64_t sink_tokens, const LayerDims& its_dims) {
  if (layers.empty()) {
    kv_heads = its_dims.kv_heads;
    head_dim = its_dims.head_dim;
    value_dim = its_dims.value_dim;
  }
  layers.push_back({window, sink_tokens});
  if (its_dims != dims(0)) layers.back().dims = its_dims;
}

}  // namespace attnd
