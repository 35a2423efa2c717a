#include "attnd/kernels/cuda_borrowing.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "attnd/kernels/cuda_handles.h"
#include "attnd/kernels/problem.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/cuda/copy/argument_copy.h"
#include "kernels/cuda/dispatcher.h"
#include "kernels/cuda/launcher.h"

namespace attnd {
namespace gpu {
namespace {

// While one of these lives, its thread may allocate and wait although a graph is being captured.
class OutsideOfCapture {
 public:
  OutsideOfCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideOfCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideOfCapture(const OutsideOfCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Counters hands out LaunchOf::claimed_items. Such a counter has to start at 0, and to clear lent
// memory would cost each run a launch more. Launches that can't overlap share a counter. Those are
// the launches of one stream, or those that one graph has captured from one stream.
class Counters {
 public:
  absl::StatusOr<uint32_t*> For(cudaStream_t stream) {
    const auto check = [](cudaError_t error) { return CudaStatus(error, "querying a stream"); };
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;  // NOLINT(google-runtime-int): CUDA's type.
    ATTND_RETURN_IF_ERROR(check(cudaStreamGetCaptureInfo(stream, &capture, &id)));
    Owner owner = {id, reinterpret_cast<uintptr_t>(stream)};
    if (capture == cudaStreamCaptureStatusNone) {
      // A handle may stand for another stream later, or in another thread. An id never does.
      ATTND_RETURN_IF_ERROR(check(cudaStreamGetId(stream, &id)));
      owner = {kNoCapture, id};
    }
    if (const auto known = counters_.find(owner); known != counters_.end()) return known->second;
    if (counters_.size() == blocks_.size() * kBlockCounters) ATTND_RETURN_IF_ERROR(AddBlock());
    auto* const block = reinterpret_cast<uint32_t*>(blocks_.back().get());
    return counters_.emplace(owner, block + counters_.size() % kBlockCounters).first->second;
  }

  absl::Status AddBlock() {
    const OutsideOfCapture outside;
    const auto check = [](cudaError_t error) { return CudaStatus(error, "clearing counters"); };
    constexpr size_t kBytes = kBlockCounters * sizeof(uint32_t);
    ATTND_ASSIGN_OR_RETURN(DeviceMemory block, MakeDeviceMemory(kBytes));
    ATTND_ASSIGN_OR_RETURN(const CudaStream stream, MakeStream());
    ATTND_RETURN_IF_ERROR(check(cudaMemsetAsync(block.get(), 0, kBytes, stream.get())));
    ATTND_RETURN_IF_ERROR(check(cudaStreamSynchronize(stream.get())));
    blocks_.push_back(std::move(block));
    return absl::OkStatus();
  }

 private:
  using Owner = std::pair<uint64_t, uint64_t>;  // This is a capture and a stream.
  static constexpr uint64_t kNoCapture = UINT64_MAX;
  static constexpr size_t kBlockCounters = 1 << 16;

  std::vector<DeviceMemory> blocks_;
  std::map<Owner, uint32_t*> counters_;
};

class BorrowingImpl final : public BorrowingCudaAttention, private PlanSender {
 public:
  BorrowingImpl(int device, Dispatcher dispatcher, Counters counters)
      : device_(device), dispatcher_(std::move(dispatcher)), counters_(std::move(counters)) {}

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return dispatcher_.Plan(segment);
  }
  absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const override {
    return dispatcher_.Plan(segment);
  }

  absl::StatusOr<LaunchMemory> Measure(std::span<const Segment> segments) const override {
    return MeasureAny(segments);
  }
  absl::StatusOr<LaunchMemory> Measure(std::span<const BackwardSegment> segments) const override {
    return MeasureAny(segments);
  }

  absl::Status Run(std::span<const Segment> segments, const Loan& loan) override {
    return RunAny(segments, loan);
  }
  absl::Status Run(std::span<const BackwardSegment> segments, const Loan& loan) override {
    return RunAny(segments, loan);
  }

  absl::Status Write(std::span<const float> words, float* to, cudaStream_t stream) override {
    ATTND_RETURN_IF_ERROR(UseDevice(device_));
    return CudaStatus(LaunchArgumentCopy(std::as_bytes(words), to, stream), "sending options");
  }

 private:
  template <typename Part>
  absl::StatusOr<LaunchMemory> MeasureAny(std::span<const Part> segments) const {
    auto* const nowhere = static_cast<std::byte*>(PlaceholderBuffers().out);
    Launcher launcher(dispatcher_.gpu(), {.plans = nowhere, .workspace = nowhere});
    ATTND_RETURN_IF_ERROR(dispatcher_.Run(segments, launcher));
    return launcher.used();
  }

  template <typename Part>
  absl::Status RunAny(std::span<const Part> segments, const Loan& loan) {
    ATTND_RETURN_IF_ERROR(UseDevice(device_));
    // A kernel may start before the one ahead of it has ended. So no other thread's kernel, which
    // may have the same counter, must come between the launches of a run.
    const absl::MutexLock lock(&mutex_);
    ATTND_ASSIGN_OR_RETURN(uint32_t* const counter, counters_.For(loan.stream));
    Launcher launcher(dispatcher_.gpu(), {.stream = loan.stream,
                                          .plans = loan.memory + loan.size.workspace_bytes,
                                          .workspace = loan.memory,
                                          .room = loan.size,
                                          .claimed_items = counter,
                                          .sender = this});
    return dispatcher_.Run(segments, launcher);
  }

  absl::Status Send(const Lane& lane, std::span<const std::byte> first,
                    std::span<const std::byte> second, size_t offset) override {
    joined_.resize(offset + second.size());
    std::ranges::copy(first, joined_.data());
    std::ranges::copy(second, joined_.data() + offset);
    return CudaStatus(LaunchArgumentCopy(joined_, lane.plans, lane.stream),
                      "sending a launch plan");
  }

  const int device_;
  const Dispatcher dispatcher_;
  absl::Mutex mutex_;  // It guards the fields below.
  Counters counters_;
  std::vector<std::byte> joined_;
};

}  // namespace
}  // namespace gpu

absl::StatusOr<std::unique_ptr<BorrowingCudaAttention>> BorrowingCudaAttention::Create(
    int device, bool force_portable) {
  // Even to change the mode needs a context, which must be that of this device.
  ATTND_RETURN_IF_ERROR(UseDevice(device));
  const gpu::OutsideOfCapture outside;
  ATTND_ASSIGN_OR_RETURN(
      gpu::Dispatcher dispatcher,
      gpu::Dispatcher::Create({.device = device, .force_portable = force_portable}));
  gpu::Counters counters;
  ATTND_RETURN_IF_ERROR(counters.AddBlock());
  return std::make_unique<gpu::BorrowingImpl>(device, std::move(dispatcher), std::move(counters));
}

}  // namespace attnd
