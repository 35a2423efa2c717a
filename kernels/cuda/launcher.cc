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

// Returns where the plans start among a launch's bytes. They follow the table of rows.
template <typename Plan>
size_t PlansOffset(const ScheduleOf<Plan>& schedule) {
  return CeilDiv(std::span(schedule.q_rows).size_bytes(), alignof(Plan)) * alignof(Plan);
}

}  // namespace

Workspace Launcher::NewWorkspace() {
  return {lane_.workspace, gpu_.multiprocessors * kWorkspaceBytesPerMultiprocessor,
          &used_.workspace_bytes};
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
                         .q_rows = reinterpret_cast<const void* const*>(lane_.plans),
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
  const size_t offset = PlansOffset(schedule);
  const bool sends = std::ssize(schedule.plans) > LaunchOf<Plan>::kInlineSegments || offset > 0;
  if (sends) {
    const auto bytes = static_cast<int64_t>(offset + std::span(schedule.plans).size_bytes());
    used_.plan_bytes = std::max(used_.plan_bytes, bytes);
  }
  if (only_measures()) return absl::OkStatus();
  if (used_.plan_bytes > lane_.room.plan_bytes ||
      used_.workspace_bytes > lane_.room.workspace_bytes) {
    return absl::InternalError("too little memory was lent for " + kernel.name);
  }
  if (kernel.persistent()) ATTND_RETURN_IF_ERROR(sm90::EncodeTensorMaps(kernel, schedule.plans));
  LaunchOf<Plan> launch = {.device_segments = reinterpret_cast<Plan*>(lane_.plans + offset),
                           .claimed_items = lane_.claimed_items,
                           .stacks = schedule.stacks,
                           .stack_floats = schedule.stack_floats,
                           .segment_count = static_cast<int32_t>(schedule.plans.size()),
                           .item_count = schedule.plans.back().items.end,
                           .short_items = schedule.short_items};
  if (!launch.segments_on_device()) std::ranges::copy(schedule.plans, launch.inline_segments);
  if (sends) {
    ATTND_RETURN_IF_ERROR(lane_.sender->Send(lane_, std::as_bytes(std::span(schedule.q_rows)),
                                             std::as_bytes(std::span(schedule.plans)), offset));
  }
  ATTND_RETURN_IF_ERROR(CudaStatus(LaunchSummaries(schedule.summaries, lane_.stream),
                                   "summarizing a mask or a bias"));
  // Hopper's forward kernels wait for the summaries themselves, once they need them.
  const bool early =
      kernel.persistent() && kernel.stage == Stage::kForward && !schedule.summaries.empty();
  const LaunchConfig config(schedule.blocks, kernel.threads, kernel.shared_bytes, lane_.stream,
                            early);
  void* arguments[] = {&launch};
  ATTND_RETURN_IF_ERROR(
      CudaStatus(cudaLaunchKernelExC(config.get(), kernel.function, arguments), kernel.name));
  if constexpr (std::is_same_v<Plan, SegmentPlan>) {
    if (const int32_t blocks = schedule.plans.back().merge.blocks.end; blocks > 0)
      return CudaStatus(LaunchMerge(kernel, launch, blocks, lane_.stream),
                        "merging partial results");
  }
  return absl::OkStatus();
}

}  // namespace attnd::gpu
