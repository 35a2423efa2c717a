#include "kernels/cuda/launcher.h"

#include <algorithm>
#include <type_traits>

#include "attnd/kernels/cuda.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/cuda/launch_config.h"
#include "kernels/cuda/merge.h"
#include "kernels/cuda/plan/layout.h"
#include "kernels/cuda/sm90/tensor_maps.h"
#include "kernels/cuda/summarize.h"

namespace attnd::gpu {
namespace {

// A launch can send this many bytes. They hold its plans, the plans that its groups of forks add,
// and the table of those groups' rows of q.
constexpr size_t kPlanBytes = 2 * Launcher::kMaxSegments * sizeof(backward::Plan);

// Returns where the plans start among those bytes. They follow the table of rows.
template <typename Plan>
size_t PlansOffset(const ScheduleOf<Plan>& schedule) {
  return CeilDiv(std::span(schedule.q_rows).size_bytes(), alignof(Plan)) * alignof(Plan);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Launcher>> Launcher::Create(
    int device, cudaStream_t stream, const std::vector<const Kernel*>& kernels) {
  std::unique_ptr<Launcher> launcher(new Launcher(stream));
  ATTND_RETURN_IF_ERROR(CudaStatus(cudaDeviceGetAttribute(&launcher->gpu_.multiprocessors,
                                                          cudaDevAttrMultiProcessorCount, device),
                                   "counting multiprocessors"));
  ATTND_RETURN_IF_ERROR(
      CudaStatus(cudaDeviceGetAttribute(&launcher->gpu_.l2_bytes, cudaDevAttrL2CacheSize, device),
                 "reading the L2 cache's size"));
  ATTND_RETURN_IF_ERROR(
      CudaStatus(cudaDeviceGetAttribute(&launcher->gpu_.shared_bytes,
                                        cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
                 "reading the shared memory's size"));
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
  for (Staging& staging : stagings_) {
    ATTND_ASSIGN_OR_RETURN(staging.plans, MakePinnedMemory(kPlanBytes));
    ATTND_ASSIGN_OR_RETURN(staging.copied, MakeEvent());
  }
  ATTND_ASSIGN_OR_RETURN(device_plans_, MakeDeviceMemory(kPlanBytes));
  ATTND_ASSIGN_OR_RETURN(workspace_, MakeDeviceMemory(NewWorkspace().left()));
  ATTND_ASSIGN_OR_RETURN(claimed_items_, MakeDeviceMemory(sizeof(uint32_t)));
  return CudaStatus(cudaMemsetAsync(claimed_items_.get(), 0, sizeof(uint32_t), stream_),
                    "clearing the count of claimed items");
}

Workspace Launcher::NewWorkspace() const {
  return {workspace_.get(), gpu_.multiprocessors * kWorkspaceBytesPerMultiprocessor};
}

absl::Status Launcher::Launch(const Kernel& kernel, std::vector<Segment> segments) {
  return LaunchAll(kernel, std::move(segments));
}

absl::Status Launcher::Launch(const Kernel& kernel, std::vector<backward::Part> parts) {
  return LaunchAll(kernel, std::move(parts));
}

template <typename Part>
absl::Status Launcher::LaunchAll(const Kernel& kernel, std::vector<Part> parts) {
  std::ranges::stable_sort(parts, std::greater(),
                           [&](const Part& part) { return LongestItem(part, kernel); });
  for (std::span<const Part> rest = parts; !rest.empty();) {
    size_t count = 0;
    for (int64_t items = 0; count < std::min<size_t>(rest.size(), kMaxSegments); ++count) {
      items += CountItems(rest[count], kernel);
      if (items > kMaxLaunchItems) break;
    }
    ATTND_RETURN_IF_ERROR(LaunchSome(kernel, rest.first(count)));
    rest = rest.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Launcher::LaunchSome(const Kernel& kernel, std::span<const Segment> segments) {
  for (const bool share_pages : {true, false}) {
    std::optional<Schedule> schedule =
        ScheduleForward(segments, kernel,
                        {.gpu = gpu_,
                         .workspace = NewWorkspace(),
                         .q_rows = reinterpret_cast<const void* const*>(device_plans_.get()),
                         .share_pages = share_pages});
    if (schedule && PlansOffset(*schedule) + std::span(schedule->plans).size_bytes() <= kPlanBytes)
      return Start(kernel, *std::move(schedule));
    // There are too many forks. Two launches still read far less than one that shares nothing.
    if (const size_t half = segments.size() / 2; half > 0) {
      ATTND_RETURN_IF_ERROR(LaunchSome(kernel, segments.first(half)));
      return LaunchSome(kernel, segments.subspan(half));
    }
  }
  return absl::InternalError("the workspace is too small for " + kernel.name);
}

absl::Status Launcher::LaunchSome(const Kernel& kernel, std::span<const backward::Part> parts) {
  return Start(kernel, backward::ScheduleStage(parts, kernel, gpu_, NewWorkspace()));
}

template <typename Plan>
absl::Status Launcher::Start(const Kernel& kernel, ScheduleOf<Plan> schedule) {
  if (kernel.persistent()) ATTND_RETURN_IF_ERROR(sm90::EncodeTensorMaps(kernel, schedule.plans));
  const size_t offset = PlansOffset(schedule);
  LaunchOf<Plan> launch = {.device_segments = reinterpret_cast<Plan*>(device_plans_.get() + offset),
                           .claimed_items = reinterpret_cast<uint32_t*>(claimed_items_.get()),
                           .stacks = schedule.stacks,
                           .stack_floats = schedule.stack_floats,
                           .segment_count = static_cast<int32_t>(schedule.plans.size()),
                           .item_count = schedule.plans.back().items.end,
                           .short_items = schedule.short_items};
  if (!launch.segments_on_device()) std::ranges::copy(schedule.plans, launch.inline_segments);
  if (launch.segments_on_device() || offset > 0) {
    ATTND_RETURN_IF_ERROR(Send(std::as_bytes(std::span(schedule.q_rows)),
                               std::as_bytes(std::span(schedule.plans)), offset));
  }
  ATTND_RETURN_IF_ERROR(
      CudaStatus(LaunchSummaries(schedule.summaries, stream_), "summarizing a mask or a bias"));
  // Hopper's forward kernels wait for the summaries themselves, once they need them.
  const bool early =
      kernel.persistent() && kernel.stage == Stage::kForward && !schedule.summaries.empty();
  const LaunchConfig config(schedule.blocks, kernel.threads, kernel.shared_bytes, stream_, early);
  void* arguments[] = {&launch};
  ATTND_RETURN_IF_ERROR(
      CudaStatus(cudaLaunchKernelExC(config.get(), kernel.function, arguments), kernel.name));
  if constexpr (std::is_same_v<Plan, SegmentPlan>) {
    if (const int32_t blocks = schedule.plans.back().merge.blocks.end; blocks > 0)
      return CudaStatus(LaunchMerge(kernel, launch, blocks, stream_), "merging partial results");
  }
  return absl::OkStatus();
}

absl::Status Launcher::Send(std::span<const std::byte> first, std::span<const std::byte> second,
                            size_t offset) {
  const auto check = [](cudaError_t error) { return CudaStatus(error, "sending a launch plan"); };
  const Staging& staging = stagings_[stagings_used_++ % stagings_.size()];
  ATTND_RETURN_IF_ERROR(check(cudaEventSynchronize(staging.copied.get())));
  std::ranges::copy(first, staging.plans.get());
  std::ranges::copy(second, staging.plans.get() + offset);
  // One buffer on the device is enough, since the stream runs this copy after the earlier kernel.
  ATTND_RETURN_IF_ERROR(
      check(cudaMemcpyAsync(device_plans_.get(), staging.plans.get(), offset + second.size(),
                            cudaMemcpyHostToDevice, stream_)));
  return check(cudaEventRecord(staging.copied.get(), stream_));
}

}  // namespace attnd::gpu
