#include "server/wire/replies.h"

#include <algorithm>

#include "attnd/v1/attention.pb.h"
#include "server/base/refusal.h"
#include "server/wire/requests.h"

namespace attnd {

void ToProto(const TensorSpec& spec, v1::Tensor& to) {
  to.set_dtype(ToProto(spec.dtype));
  to.mutable_shape()->Assign(spec.shape.begin(), spec.shape.end());
}

void ToProto(const RequestStats& stats, const std::string& request_id, v1::Stats& to) {
  to.set_request_id(request_id);
  to.set_device(stats.device);
  to.set_kernel(stats.kernel);
  to.set_batch_size(stats.batch_size);
  to.set_launches(stats.launches);

  v1::Timing& timing = *to.mutable_timing();
  timing.set_queue_seconds(absl::ToDoubleSeconds(stats.queue_time));
  timing.set_upload_seconds(absl::ToDoubleSeconds(stats.upload_time));
  timing.set_kernel_seconds(absl::ToDoubleSeconds(stats.kernel_time));
  timing.set_download_seconds(absl::ToDoubleSeconds(stats.download_time));
  timing.set_total_seconds(absl::ToDoubleSeconds(stats.total_time));

  v1::MemoryBills& memory = *to.mutable_memory();
  memory.set_input_bytes(stats.input_bytes);
  memory.set_output_bytes(stats.output_bytes);
  memory.set_scratch_bytes(stats.scratch_bytes);
  memory.set_resident_kv_bytes(stats.resident_bytes);

  v1::ComputedCosts& computed = *to.mutable_computed();
  const auto tensor_bytes = static_cast<double>(stats.traffic_bytes);
  computed.set_flops(stats.flops);
  computed.set_materialized_scores_bytes(stats.materialized_scores_bytes);
  computed.set_materialized_probabilities_bytes(stats.materialized_scores_bytes);
  computed.set_tiled_traffic_bytes(tensor_bytes);
  // Two matrices, each written once and read once.
  computed.set_materialized_traffic_bytes(tensor_bytes + 4 * stats.materialized_scores_bytes);
}

void ToProto(const absl::Status& status, const std::string& request_id, v1::ErrorInfo& to) {
  to.set_reason(ReasonOf(status));
  to.set_domain("attnd");
  (*to.mutable_metadata())["request_id"] = request_id;
  if (const auto owner = OwnerAddressOf(status)) (*to.mutable_metadata())["owner_address"] = *owner;
}

std::string SerializeStatusDetails(const absl::Status& status, const std::string& request_id) {
  v1::ErrorInfo info;
  ToProto(status, request_id, info);
  v1::StatusDetails details;
  details.set_code(static_cast<int>(status.code()));
  details.set_message(std::string(status.message()));
  v1::StatusDetails::Detail& detail = *details.add_details();
  detail.set_type_url("type.googleapis.com/google.rpc.ErrorInfo");
  detail.set_value(info.SerializeAsString());
  return details.SerializeAsString();
}

void DescribeServer(const Scheduler& scheduler, const CacheStore& caches, int64_t max_message_bytes,
                    int64_t max_streams, v1::GetServerInfoResponse& to) {
  to.set_version(ATTND_VERSION);
  to.add_features(v1::FEATURE_CACHES);
  to.add_features(v1::FEATURE_BACKWARD);
  to.add_features(v1::FEATURE_BATCH_TIMEOUT);
  to.add_features(v1::FEATURE_BATCH_TRACES);
  to.add_features(v1::FEATURE_CACHE_BATCHES);
  to.add_features(v1::FEATURE_STREAM_LANES);
  to.add_features(v1::FEATURE_LAYERS_DIFFER);
  to.add_features(v1::FEATURE_DROPOUT);
  to.add_features(v1::FEATURE_BIAS_AND_LSE_GRADIENTS);
  to.add_features(v1::FEATURE_FP8_CACHES);
  to.add_features(v1::FEATURE_VALUE_IN_KEY);
  to.add_features(v1::FEATURE_FP8_REQUESTS);
  to.add_features(v1::FEATURE_SPARSE_PATTERNS);
  to.set_boot_id(caches.boot_id());
  v1::Limits& limits = *to.mutable_limits();
  limits.set_max_message_bytes(max_message_bytes);
  limits.set_max_streams(max_streams);
  limits.set_max_sequence_length(kMaxSequenceLength);
  for (const auto& device : scheduler.devices()) {
    const DeviceTraits& traits = device->traits();
    const PoolUsage pages = caches.pool(to.devices_size()).usage();
    v1::DeviceInfo& info = *to.add_devices();
    info.set_name(device->name());
    info.set_kind(traits.kind == DeviceKind::kCpu ? v1::DEVICE_KIND_CPU : v1::DEVICE_KIND_CUDA);
    info.set_description(traits.description);
    info.set_memory_budget_bytes(device->request_memory().usage().capacity_bytes);
    info.set_workers(traits.workers);
    info.set_max_head_dim(traits.max_head_dim);
    info.set_cache_bytes(pages.capacity_bytes);
    info.set_cache_used_bytes(pages.used_bytes);
    limits.set_max_request_bytes(std::max(limits.max_request_bytes(), device->max_request_bytes()));
    limits.set_max_queue_bytes(std::max(limits.max_queue_bytes(), info.memory_budget_bytes()));
    limits.set_max_request_flops(std::max(limits.max_request_flops(), traits.max_request_flops));
  }
}

}  // namespace attnd
