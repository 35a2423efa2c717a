// CudaAttention owns the memory that its stream's launches use, and sends plans through pinned
// buffers.
#include <algorithm>
#include <array>
#include <utility>

#include "attnd/kernels/cuda.h"
#include "attnd/kernels/cuda_handles.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/cuda/copy/quantize.h"
#include "kernels/cuda/dispatcher.h"
#include "kernels/cuda/launcher.h"

namespace attnd {
namespace gpu {
namespace {

class CudaAttentionImpl final : public CudaAttention, private PlanSender {
 public:
  CudaAttentionImpl(const Options& options, Dispatcher dispatcher)
      : options_(options), dispatcher_(std::move(dispatcher)) {}

  absl::Status Allocate() {
    for (Staging& staging : stagings_) {
      ATTND_ASSIGN_OR_RETURN(staging.plans, MakePinnedMemory(Launcher::kPlanBytes));
      ATTND_ASSIGN_OR_RETURN(staging.copied, MakeEvent());
    }
    const LaunchMemory room = {
        .plan_bytes = Launcher::kPlanBytes,
        .workspace_bytes = dispatcher_.gpu().multiprocessors * kWorkspaceBytesPerMultiprocessor};
    ATTND_ASSIGN_OR_RETURN(device_plans_, MakeDeviceMemory(room.plan_bytes));
    ATTND_ASSIGN_OR_RETURN(workspace_, MakeDeviceMemory(room.workspace_bytes));
    ATTND_ASSIGN_OR_RETURN(claimed_items_, MakeDeviceMemory(sizeof(uint32_t)));
    lane_ = {.stream = options_.stream,
             .plans = device_plans_.get(),
             .workspace = workspace_.get(),
             .room = room,
             .claimed_items = reinterpret_cast<uint32_t*>(claimed_items_.get()),
             .sender = this};
    return CudaStatus(cudaMemsetAsync(claimed_items_.get(), 0, sizeof(uint32_t), options_.stream),
                      "clearing the count of claimed items");
  }

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return dispatcher_.Plan(segment);
  }
  absl::Status Run(std::span<const Segment> segments) override { return RunOnLane(segments); }

  absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const override {
    return dispatcher_.Plan(segment);
  }
  absl::Status RunBackward(std::span<const BackwardSegment> segments) override {
    return RunOnLane(segments);
  }

  absl::Status Quantize(std::span<const Quantization> quantizations) override {
    ATTND_RETURN_IF_ERROR(UseDevice(options_.device));
    return CudaStatus(LaunchQuantizations(quantizations, options_.stream), "quantizing");
  }

 private:
  // A Staging is a buffer from which plans are copied to the device. It is free again once `copied`
  // has passed.
  struct Staging {
    PinnedMemory plans;
    CudaEvent copied;
  };

  template <typename Part>
  absl::Status RunOnLane(std::span<const Part> segments) {
    ATTND_RETURN_IF_ERROR(UseDevice(options_.device));
    Launcher launcher(dispatcher_.gpu(), lane_);
    return dispatcher_.Run(segments, launcher);
  }

  absl::Status Send(const Lane& lane, std::span<const std::byte> first,
                    std::span<const std::byte> second, size_t offset) override {
    const auto check = [](cudaError_t error) { return CudaStatus(error, "sending a launch plan"); };
    const Staging& staging = stagings_[stagings_used_++ % stagings_.size()];
    ATTND_RETURN_IF_ERROR(check(cudaEventSynchronize(staging.copied.get())));
    std::ranges::copy(first, staging.plans.get());
    std::ranges::copy(second, staging.plans.get() + offset);
    // One buffer on the device is enough, since the stream runs this copy after the earlier kernel.
    ATTND_RETURN_IF_ERROR(
        check(cudaMemcpyAsync(lane.plans, staging.plans.get(), offset + second.size(),
                              cudaMemcpyHostToDevice, lane.stream)));
    return check(cudaEventRecord(staging.copied.get(), lane.stream));
  }

  const Options options_;
  const Dispatcher dispatcher_;
  DeviceMemory device_plans_;
  DeviceMemory claimed_items_;
  DeviceMemory workspace_;
  Lane lane_;
  std::array<Staging, 2> stagings_;
  size_t stagings_used_ = 0;
};

}  // namespace
}  // namespace gpu

absl::StatusOr<std::unique_ptr<CudaAttention>> CudaAttention::Create(const Options& options) {
  ATTND_ASSIGN_OR_RETURN(gpu::Dispatcher dispatcher, gpu::Dispatcher::Create(options));
  auto attention = std::make_unique<gpu::CudaAttentionImpl>(options, std::move(dispatcher));
  ATTND_RETURN_IF_ERROR(attention->Allocate());
  return attention;
}

}  // namespace attnd
