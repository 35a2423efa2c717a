// A Dispatcher chooses a kernel for each segment, repacks what needs it, and launches.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/cuda.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/plan/layout.h"

namespace attnd::gpu {

// It holds only facts about one device, and so is thread-safe. Its methods work as those of
// CudaAttention do, except that the device must already be current.
class Dispatcher {
 public:
  // Makes the device current. It also loads the kernels, so that no request waits for that.
  static absl::StatusOr<Dispatcher> Create(const CudaAttention::Options& options);

  const GpuSize& gpu() const { return gpu_; }

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const;
  absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const;

  absl::Status Run(std::span<const Segment> segments, Launcher& launcher) const;
  absl::Status Run(std::span<const BackwardSegment> segments, Launcher& launcher) const;

 private:
  Dispatcher(const GpuSize& gpu, std::vector<const Kernel*> kernels)
      : gpu_(gpu), kernels_(std::move(kernels)) {}

  absl::StatusOr<const Kernel*> Choose(const Segment& segment) const;
  absl::StatusOr<const Kernel*> Choose(const BackwardSegment& segment) const;

  GpuSize gpu_;
  std::vector<const Kernel*> kernels_;
};

}  // namespace attnd::gpu
