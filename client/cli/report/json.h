// This file holds the conversions that several JSON reports share.
#pragma once

#include <nlohmann/json.hpp>

#include "attnd/client/reports.h"
#include "attnd/kernels/problem.h"
#include "client/cli/run/verification.h"

// The keys are the fields' names, which are those of proto/attnd/v1.
namespace attnd::client {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceInfo, name, kind, description, memory_budget_bytes,
                                   workers, max_head_dim, cache_bytes, cache_used_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Limits, max_message_bytes, max_request_bytes, max_request_flops,
                                   max_sequence_length, max_streams, max_queue_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ServerInfo, version, devices, limits, features, boot_id)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timing, queue_seconds, upload_seconds, kernel_seconds,
                                   download_seconds, total_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MemoryBills, input_bytes, output_bytes, scratch_bytes,
                                   resident_kv_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ComputedCosts, flops, materialized_scores_bytes,
                                   materialized_probabilities_bytes, tiled_traffic_bytes,
                                   materialized_traffic_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stats, request_id, device, kernel, batch_size, launches, timing,
                                   memory, computed)
}  // namespace attnd::client

namespace attnd::cli {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Verification, checked, wrong, too_large, worst_share, failure)

using Json = nlohmann::json;

// Replaces bytes that are not UTF-8, which an error's message may quote.
inline std::string Dump(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

inline Json Describe(const TensorSpec& spec) {
  return {{"dtype", Name(spec.dtype)}, {"shape", spec.shape}};
}

inline Json Describe(const ProblemSpec& spec) {
  Json inputs = {{"q", Describe(spec.q)}, {"k", Describe(spec.k)}};
  if (spec.options.value_dim == 0) inputs["v"] = Describe(spec.v);
  if (spec.bias) inputs["bias"] = Describe(*spec.bias);
  if (spec.mask) inputs["mask"] = Describe(*spec.mask);
  if (spec.key_ranges) inputs["key_ranges"] = Describe(*spec.key_ranges);
  if (spec.block_mask) inputs["block_mask"] = Describe(*spec.block_mask);
  if (spec.key_indices) inputs["key_indices"] = Describe(*spec.key_indices);
  return inputs;
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace attnd::cli
