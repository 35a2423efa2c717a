#include "server/wire/caches.h"

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/v1/cache.pb.h"
#include "server/wire/requests.h"

namespace attnd {

absl::StatusOr<CacheSpec> ParseCacheSpec(const v1::CacheSpec& spec) {
  ATTND_RETURN_IF_ERROR(CheckKnown(spec, "spec"));
  CacheSpec parsed = {.rollback_tokens = spec.rollback_tokens(),
                      .fp8 = spec.kv_dtype() == v1::DATA_TYPE_FLOAT8_E4M3FN,
                      .value_in_key = spec.value_in_key()};
  ATTND_ASSIGN_OR_RETURN(parsed.dtype, ParseDataType(spec.dtype(), "spec"));
  if (!parsed.fp8 && spec.kv_dtype() != v1::DATA_TYPE_UNSPECIFIED &&
      spec.kv_dtype() != spec.dtype()) {
    return absl::InvalidArgumentError(
        absl::StrCat("spec.kv_dtype: got ", static_cast<int>(spec.kv_dtype()),
                     ", expected DATA_TYPE_FLOAT8_E4M3FN, the cache's dtype, or none"));
  }
  for (const v1::LayerSpec& layer : spec.layers()) {
    ATTND_RETURN_IF_ERROR(CheckKnown(layer, "spec.layers"));
    const auto either = [](int32_t own, int32_t otherwise) { return own != 0 ? own : otherwise; };
    const int32_t head_dim = either(layer.head_dim(), spec.head_dim());
    parsed.AddLayer(layer.has_window() ? layer.window() : kUnbounded, layer.sink_tokens(),
                    {either(layer.kv_heads(), spec.kv_heads()), head_dim,
                     either(layer.value_dim(), either(spec.value_dim(), head_dim))});
  }
  return parsed;
}

absl::StatusOr<std::optional<absl::Duration>> ParseLease(double seconds) {
  constexpr double kLeast = 0.1;
  constexpr double kMost = 86400;
  if (seconds == 0) return std::nullopt;
  if (kLeast <= seconds && seconds <= kMost) return absl::Seconds(seconds);
  return absl::InvalidArgumentError(absl::StrCat("lease_seconds: got ", seconds, ", expected ",
                                                 kLeast, " to ", kMost, ", or 0 for the default"));
}

void ToProto(const CacheSpec& spec, v1::CacheSpec& to) {
  for (const LayerSpec& layer : spec.layers) {
    v1::LayerSpec& added = *to.add_layers();
    if (layer.window != kUnbounded) added.set_window(layer.window);
    added.set_sink_tokens(layer.sink_tokens);
    if (!layer.dims) continue;
    added.set_kv_heads(static_cast<int32_t>(layer.dims->kv_heads));
    added.set_head_dim(static_cast<int32_t>(layer.dims->head_dim));
    added.set_value_dim(static_cast<int32_t>(layer.dims->value_dim));
  }
  to.set_kv_heads(static_cast<int32_t>(spec.kv_heads));
  to.set_head_dim(static_cast<int32_t>(spec.head_dim));
  to.set_value_dim(static_cast<int32_t>(spec.value_dim));
  to.set_dtype(ToProto(spec.dtype));
  to.set_rollback_tokens(spec.rollback_tokens);
  if (spec.fp8) to.set_kv_dtype(v1::DATA_TYPE_FLOAT8_E4M3FN);
  to.set_value_in_key(spec.value_in_key);
}

void ToProto(const Cache& cache, v1::CacheInfo& to) {
  ToProto(cache.spec(), *to.mutable_spec());
  const Cache::Usage usage = cache.usage();
  to.mutable_lengths()->Assign(usage.lengths.begin(), usage.lengths.end());
  to.set_resident_bytes(usage.resident_bytes);
  to.set_lease_seconds(absl::ToDoubleSeconds(cache.lease()));
  to.set_device(cache.device().name());
  to.set_at_most_once(true);
}

}  // namespace attnd
