#include "kernels/cuda/launcher.h"

#include <algorithm>

#include "attnd/kernels/cuda.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/sm90/tensor_maps.h"

namespace attnd::gpu {

absl::StatusOr<std::unique_ptr<Launcher>> Launcher::Create(
    int device, cudaStream_t stream, const std::vector<const Kernel*>& kernels) {
  std::unique_ptr<Launcher> launcher(new Launcher(stream));
  ATTND_RETURN_IF_ERROR(CudaStatus(cudaDeviceGetAttribute(&launcher->gpu_.multiprocessors,
                                                          cudaDevAttrMultiProcessorCount, device),
                                   "counting multiprocessors"));
  ATTND_RETURN_IF_ERROR(
      CudaStatus(cudaDeviceGetAttribute(&launcher->gpu_.l2_bytes, cudaDevAttrL2CacheSize, device),
                 "reading the L2 cache's size"));
  for (const Kernel* kernel : kernels) {
    ATTND_RETURN_IF_ERROR(CudaStatus(
        cudaFuncSetAttribute(kernel->function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kernel->shared_bytes),
        "loading " + kernel->name));
  }
  ATTND_RETURN_IF_ERROR(launcher->Allocate());
  return launcher;
}

absl::Status Launcher::Allocate() {
  constexpr size_t kPlanBytes = kMaxSegments * sizeof(backward::Plan);
  for (Staging& staging : stagings_) {
    ATTND_ASSIGN_OR_RETURN(staging.plans, MakePinnedMemory(kPlanBytes));
    ATTND_ASSIGN_OR_RETURN(staging.copied, MakeEvent());
  }
  ATTND_ASSIGN_OR_RETURN(device_plans_, MakeDeviceMemory(kPlanBytes));
  ATTND_ASSIGN_OR_RETURN(claimed_items_, MakeDeviceMemory(sizeof(uint32_t)));
  return CudaStatus(cudaMemsetAsync(claimed_items_.get(), 0, sizeof(uint32_t), stream_),
                    "clearing the count of claimed items");
}

absl::Status Launcher::Launch(const Kernel& kernel, std::vector<Segment> segments) {
  return LaunchAll<SegmentPlan>(kernel, std::move(segments));
}

absl::Status Launcher::Launch(const Kernel& kernel, std::vector<backward::Part> parts) {
  return LaunchAll<backward::Plan>(kernel, std::move(parts));
}

template <typename Plan, typename Part>
absl::Status Launcher::LaunchAll(const Kernel& kernel, std::vector<Part> parts) {
  std::ranges::stable_sort(parts, std::greater(),
                           [&](const Part& part) { return LongestItem(part, kernel); });
  for (std::span<const Part> rest = parts; !rest.empty();) {
    size_t count = 0;
    for (int64_t items = 0; count < std::min<size_t>(rest.size(), kMaxSegments); ++count) {
      items += CountItems(rest[count], kernel);
      if (items > kMaxLaunchItems) break;
    }
    ATTND_RETURN_IF_ERROR(LaunchOnce<Plan>(kernel, rest.first(count)));
    rest = rest.subspan(count);
  }
  return absl::OkStatus();
}

template <typename Plan, typename Part>
absl::Status Launcher::LaunchOnce(const Kernel& kernel, std::span<const Part> parts) {
  LaunchOf<Plan> launch = {.device_segments = reinterpret_cast<Plan*>(device_plans_.get()),
                           .claimed_items = reinterpret_cast<uint32_t*>(claimed_items_.get()),
                           .id = ids_(),
                           .segment_count = static_cast<int32_t>(parts.size())};
  const auto check = [](cudaError_t error) { return CudaStatus(error, "sending a launch plan"); };
  Staging* staging = nullptr;
  if (launch.segments_on_device()) {
    staging = &stagings_[stagings_used_++ % stagings_.size()];
    ATTND_RETURN_IF_ERROR(check(cudaEventSynchronize(staging->copied.get())));
  }

  Plan* plans =
      staging != nullptr ? reinterpret_cast<Plan*>(staging->plans.get()) : launch.inline_segments;
  double kv_bytes = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    LayOutSegment(parts[i], kernel, launch.item_count, gpu_, plans[i]);
    launch.item_count = plans[i].items.end;
    if (kernel.persistent()) ATTND_RETURN_IF_ERROR(sm90::EncodeTensorMaps(kernel, plans[i]));
    const Segment& s = plans[i].segment;
    kv_bytes += 1.0 * s.sequences.size() * s.kv_len * s.kv_heads * (s.head_dim + s.value_dim) *
                SizeOf(s.dtype);
  }
  launch.brief = kv_bytes <= 2.0 * gpu_.l2_bytes;
  if (staging != nullptr) {
    // One buffer on the device is enough, since the stream runs this copy after the earlier kernel.
    ATTND_RETURN_IF_ERROR(check(cudaMemcpyAsync(
        device_plans_.get(), plans, parts.size() * sizeof(Plan), cudaMemcpyHostToDevice, stream_)));
    ATTND_RETURN_IF_ERROR(check(cudaEventRecord(staging->copied.get(), stream_)));
  }

  const int blocks =
      kernel.persistent() ? Min(launch.item_count, gpu_.multiprocessors) : launch.item_count;
  void* arguments[] = {&launch};
  return CudaStatus(cudaLaunchKernel(kernel.function, blocks, kernel.threads, arguments,
                                     kernel.shared_bytes, stream_),
                    kernel.name);
}

}  // namespace attnd::gpu
