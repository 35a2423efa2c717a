// Checks the options and the steps of a cache, and converts them to the messages of cache.proto.
#pragma once

#include <cstdint>

#include "attnd/client/cache.h"
#include "client/cpp/wire/request.h"

namespace attnd::client {

// The server checks what this leaves unchecked.
absl::Status CheckOptions(const CacheOptions& options);

absl::Status CheckLease(absl::Duration lease);

// Returns a layer's window, however many windows the options list.
LayerWindow WindowOf(const CacheOptions& options, int layer);

v1::CreateCacheRequest ToCreateRequest(const CacheOptions& options);
// Returns what a spec says of a cache's options.
absl::StatusOr<CacheOptions> ToCacheOptions(const v1::CacheSpec& spec);
CacheInfo ToCacheInfo(const v1::CacheInfo& info);

// Fails unless the layer exists, and the tensors suit the cache and have all their data. In a batch
// of caches, they have `rows` rows.
absl::Status CheckStep(const CacheOptions& cache, int layer, const Step& step, int64_t rows = 1);

// Returns how many tokens a checked step appends.
inline int64_t NewTokens(const Step& step) { return step.k ? step.k->spec.shape[1] : 0; }

// Returns the step that Append() makes.
inline Step AppendOf(const TensorRef& k, const TensorRef& v) {
  return {.k = k, .v = v.spec.shape.empty() ? std::nullopt : std::optional(v)};
}

// Converts a checked step. The caller then fills in the header's `cache`.
WireRequest ToWireRequest(const CacheOptions& cache, int layer, const Step& step, Priority priority,
                          int64_t rows = 1);

}  // namespace attnd::client
