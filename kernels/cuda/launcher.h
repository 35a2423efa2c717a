// Sends launch plans to the device and starts kernels on them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "attnd/kernels/cuda_borrowing.h"
#include "attnd/kernels/segment.h"
#include "kernels/cuda/backward/layout.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/schedule.h"

namespace attnd::gpu {

struct Lane;

// A PlanSender takes the plans that don't fit a kernel's argument to the device.
class PlanSender {
 public:
  virtual ~PlanSender() = default;

  // Queues a copy of two arrays to lane.plans: the first to its start, and the second to `offset`.
  // The arrays may then be freed.
  virtual absl::Status Send(const Lane& lane, std::span<const std::byte> first,
                            std::span<const std::byte> second, size_t offset) = 0;
};

// A Lane is a stream, and the device memory that its launches use one after the other.
struct Lane {
  cudaStream_t stream = nullptr;
  std::byte* plans = nullptr;
  std::byte* workspace = nullptr;
  LaunchMemory room;                  // These are the sizes of `plans` and `workspace`.
  uint32_t* claimed_items = nullptr;  // See LaunchOf.
  PlanSender* sender = nullptr;       // Without one, launches are only measured.
};

// A Launcher makes the launches of one call, on a lane of the current device.
class Launcher {
 public:
  // A longer list of segments takes several launches.
  static constexpr int kMaxSegments = 1024;
  // A launch sends at most this many bytes. They hold its plans, the plans that its groups of forks
  // add, and the table of those groups' rows of q.
  static constexpr size_t kPlanBytes = 2 * kMaxSegments * sizeof(backward::Plan);

  Launcher(const GpuSize& gpu, const Lane& lane) : gpu_(gpu), lane_(lane) {}

  // Queues `kernel` on the segments. Each segment's rows must be aligned to 16 bytes, and it must
  // have 1 to kMaxLaunchItems items.
  absl::Status Launch(const Kernel& kernel, std::vector<Segment> segments);
  absl::Status Launch(const Kernel& kernel, std::vector<backward::Part> parts);

  cudaStream_t stream() const { return lane_.stream; }
  bool only_measures() const { return lane_.sender == nullptr; }

  // Returns the most memory that a launch has needed so far.
  const LaunchMemory& used() const { return used_; }

 private:
  Workspace NewWorkspace();
  template <typename Part>
  absl::Status LaunchAll(const Kernel& kernel, std::vector<Part> parts);
  absl::Status LaunchSome(const Kernel& kernel, std::span<const Segment> segments);
  absl::Status LaunchSome(const Kernel& kernel, std::span<const backward::Part> parts);
  template <typename Plan>
  absl::Status Start(const Kernel& kernel, ScheduleOf<Plan> schedule);

  const GpuSize gpu_;
  const Lane lane_;
  LaunchMemory used_;
};

}  // namespace attnd::gpu
