#include "client/cpp/wire/messages.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/kernels/streaming_copy.h"

namespace attnd::client {
namespace {

// The table in attnd/kernels/dtype.h has all else that is known of a dtype.
using WireType = std::pair<DType, v1::DataType>;
constexpr WireType kWireTypes[] = {
    {DType::kFloat32, v1::DATA_TYPE_FLOAT32},          {DType::kFloat16, v1::DATA_TYPE_FLOAT16},
    {DType::kBFloat16, v1::DATA_TYPE_BFLOAT16},        {DType::kBool, v1::DATA_TYPE_BOOL},
    {DType::kFloat8E4M3, v1::DATA_TYPE_FLOAT8_E4M3FN}, {DType::kInt32, v1::DATA_TYPE_INT32}};
static_assert(std::size(kWireTypes) == v1::DataType_MAX, "Each dtype of tensor.proto needs a row.");

void AddName(const std::string& name, std::string& list) {
  const std::vector<absl::string_view> names = absl::StrSplit(list, ',');
  if (name.empty() || std::ranges::count(names, name) > 0) return;
  absl::StrAppend(&list, list.empty() ? "" : ",", name);
}

// "DEVICE_KIND_CPU" becomes "cpu". A value that is newer than this client keeps its number.
std::string ShortName(const std::string& name, const char* prefix, int number) {
  return name.empty() ? absl::StrCat(number)
                      : absl::AsciiStrToLower(absl::StripPrefix(name, prefix));
}

}  // namespace

v1::DataType ToDataType(DType dtype) {
  const auto* const row = std::ranges::find(kWireTypes, dtype, &WireType::first);
  return row != std::end(kWireTypes) ? row->second : v1::DATA_TYPE_UNSPECIFIED;
}

std::optional<DType> FromDataType(v1::DataType dtype) {
  const auto* const row = std::ranges::find(kWireTypes, dtype, &WireType::second);
  return row != std::end(kWireTypes) ? std::optional(row->first) : std::nullopt;
}

v1::Priority ToPriority(Priority priority) {
  if (priority == Priority::kNormal) return v1::PRIORITY_UNSPECIFIED;
  return priority == Priority::kLow ? v1::PRIORITY_LOW : v1::PRIORITY_HIGH;
}

void SetSpec(const TensorSpec& spec, v1::Tensor* tensor) {
  tensor->set_dtype(ToDataType(spec.dtype));
  tensor->mutable_shape()->Assign(spec.shape.begin(), spec.shape.end());
}

absl::Status CheckSpec(const char* name, const v1::Tensor& got, const TensorSpec& expected) {
  if (got.dtype() == ToDataType(expected.dtype) &&
      std::ranges::equal(got.shape(), expected.shape)) {
    return absl::OkStatus();
  }
  return BadReply(absl::StrCat(name, ": got ", v1::DataType_Name(got.dtype()), " [",
                               absl::StrJoin(got.shape(), ", "), "], expected ",
                               SpecText(expected)));
}

size_t TotalSize(std::span<const std::string_view> pieces) {
  size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  return size;
}

void Scatter(std::span<const std::string_view> pieces, const OutputBytes& to, size_t offset) {
  // A result of this size has left the CPU's own caches by the time that its caller reads it.
  constexpr size_t kLeastStreamedBytes = 2 << 20, kLeastStreamedRun = 256;
  const bool streams = to.size() >= kLeastStreamedBytes && to.run_length() >= kLeastStreamedRun;
  StreamingCopier copier;
  for (const std::string_view piece : pieces) {
    const auto copy = [&, from = piece.data()](std::span<std::byte> run) mutable {
      if (streams) {
        copier.Copy(run.data(), from, run.size());
      } else {
        std::memcpy(run.data(), from, run.size());
      }
      from += run.size();
    };
    to.ForEach(offset, piece.size(), copy, /*prefetch=*/!streams);
    offset += piece.size();
  }
}

void AddStats(const Stats& part, Stats& sum) {
  AddName(part.request_id, sum.request_id);
  AddName(part.device, sum.device);
  AddName(part.kernel, sum.kernel);
  sum.batch_size = std::max(sum.batch_size, part.batch_size);
  sum.launches += part.launches;
  for (const auto time : {&Timing::queue_seconds, &Timing::upload_seconds, &Timing::kernel_seconds,
                          &Timing::download_seconds, &Timing::total_seconds}) {
    sum.timing.*time = std::max(sum.timing.*time, part.timing.*time);
  }
  for (const auto bill : {&MemoryBills::input_bytes, &MemoryBills::output_bytes,
                          &MemoryBills::scratch_bytes, &MemoryBills::resident_kv_bytes}) {
    sum.memory.*bill += part.memory.*bill;
  }
  for (const auto cost :
       {&ComputedCosts::flops, &ComputedCosts::materialized_scores_bytes,
        &ComputedCosts::materialized_probabilities_bytes, &ComputedCosts::tiled_traffic_bytes,
        &ComputedCosts::materialized_traffic_bytes}) {
    sum.computed.*cost += part.computed.*cost;
  }
}

Stats ToStats(const v1::Stats& stats) {
  const v1::Timing& timing = stats.timing();
  const v1::MemoryBills& memory = stats.memory();
  const v1::ComputedCosts& costs = stats.computed();
  return {.request_id = stats.request_id(),
          .device = stats.device(),
          .kernel = stats.kernel(),
          .batch_size = stats.batch_size(),
          .launches = stats.launches(),
          .timing = {.queue_seconds = timing.queue_seconds(),
                     .upload_seconds = timing.upload_seconds(),
                     .kernel_seconds = timing.kernel_seconds(),
                     .download_seconds = timing.download_seconds(),
                     .total_seconds = timing.total_seconds()},
          .memory = {.input_bytes = memory.input_bytes(),
                     .output_bytes = memory.output_bytes(),
                     .scratch_bytes = memory.scratch_bytes(),
                     .resident_kv_bytes = memory.resident_kv_bytes()},
          .computed = {.flops = costs.flops(),
                       .materialized_scores_bytes = costs.materialized_scores_bytes(),
                       .materialized_probabilities_bytes = costs.materialized_probabilities_bytes(),
                       .tiled_traffic_bytes = costs.tiled_traffic_bytes(),
                       .materialized_traffic_bytes = costs.materialized_traffic_bytes()}};
}

ServerInfo ToServerInfo(const v1::GetServerInfoResponse& response) {
  const v1::Limits& limits = response.limits();
  ServerInfo info{.version = response.version(),
                  .limits = {.max_message_bytes = limits.max_message_bytes(),
                             .max_request_bytes = limits.max_request_bytes(),
                             .max_request_flops = limits.max_request_flops(),
                             .max_sequence_length = limits.max_sequence_length(),
                             .max_streams = limits.max_streams(),
                             .max_queue_bytes = limits.max_queue_bytes(),
                             .max_region_bytes = limits.max_region_bytes()},
                  .boot_id = response.boot_id()};
  for (const v1::DeviceInfo& device : response.devices()) {
    info.devices.push_back(
        {.name = device.name(),
         .kind = ShortName(v1::DeviceKind_Name(device.kind()), "DEVICE_KIND_", device.kind()),
         .description = device.description(),
         .memory_budget_bytes = device.memory_budget_bytes(),
         .workers = device.workers(),
         .max_head_dim = device.max_head_dim(),
         .cache_bytes = device.cache_bytes(),
         .cache_used_bytes = device.cache_used_bytes()});
  }
  for (const int feature : response.features()) {
    info.features.push_back(ShortName(v1::Feature_Name(feature), "FEATURE_", feature));
  }
  return info;
}

absl::Status CheckData(const char* name, const TensorRef& tensor) {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(tensor.spec, name));
  if (std::ssize(tensor.data) == bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, ".data: got ", tensor.data.size(),
                                                 " bytes, expected the shape's ", bytes));
}

std::string SpecText(const TensorSpec& spec) {
  return absl::StrCat(Name(spec.dtype), " ", ShapeText(spec.shape));
}

absl::Status BadReply(const std::string& cause) {
  return absl::InternalError("bad reply from the server: " + cause);
}

}  // namespace attnd::client
