#include "kernels/c/device.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/cpu.h"
#include "attnd/kernels/problem.h"
#include "attnd/kernels/status_macros.h"
#ifdef ATTND_HAVE_CUDA
#include "attnd/kernels/cuda_borrowing.h"
#endif

namespace attnd::c {
namespace {

constexpr int64_t kMostThreads = 4096;

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(std::unique_ptr<CpuAttention> cpu) : cpu_(std::move(cpu)) {}

  bool is_cpu() const override { return true; }

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return cpu_->Plan(segment);
  }
  absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const override {
    return cpu_->PlanBackward(segment);
  }

  absl::StatusOr<Needs> Measure(std::span<const Segment>) const override { return Needs(); }
  absl::StatusOr<Needs> Measure(std::span<const BackwardSegment>) const override { return Needs(); }

  absl::Status Run(std::span<const Segment> segments, const Loan&) override {
    return cpu_->Run(segments);
  }
  absl::Status Run(std::span<const BackwardSegment> segments, const Loan&) override {
    return cpu_->RunBackward(segments);
  }

  absl::Status Write(std::span<const float> words, float* to, void*) override {
    std::ranges::copy(words, to);
    return absl::OkStatus();
  }

 private:
  const std::unique_ptr<CpuAttention> cpu_;
};

#ifdef ATTND_HAVE_CUDA
class CudaDevice final : public Device {
 public:
  explicit CudaDevice(std::unique_ptr<BorrowingCudaAttention> gpu) : gpu_(std::move(gpu)) {}

  bool is_cpu() const override { return false; }

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return gpu_->Plan(segment);
  }
  absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const override {
    return gpu_->Plan(segment);
  }

  absl::StatusOr<Needs> Measure(std::span<const Segment> segments) const override {
    return NeedsOf(gpu_->Measure(segments));
  }
  absl::StatusOr<Needs> Measure(std::span<const BackwardSegment> segments) const override {
    return NeedsOf(gpu_->Measure(segments));
  }

  absl::Status Run(std::span<const Segment> segments, const Loan& loan) override {
    return gpu_->Run(segments, OnGpu(loan));
  }
  absl::Status Run(std::span<const BackwardSegment> segments, const Loan& loan) override {
    return gpu_->Run(segments, OnGpu(loan));
  }

  absl::Status Write(std::span<const float> words, float* to, void* stream) override {
    return gpu_->Write(words, to, static_cast<cudaStream_t>(stream));
  }

 private:
  static absl::StatusOr<Needs> NeedsOf(const absl::StatusOr<LaunchMemory>& memory) {
    if (!memory.ok()) return memory.status();
    return Needs{memory->plan_bytes, memory->workspace_bytes};
  }
  static BorrowingCudaAttention::Loan OnGpu(const Loan& loan) {
    return {static_cast<cudaStream_t>(loan.stream),
            {loan.size.plan_bytes, loan.size.workspace_bytes},
            loan.memory};
  }

  const std::unique_ptr<BorrowingCudaAttention> gpu_;
};
#endif

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Device::Open(std::string_view kind, int64_t number) {
  if (kind == "cpu") {
    ATTND_RETURN_IF_ERROR(CheckRange("threads", number, 0, kMostThreads));
    const int threads = number > 0 ? static_cast<int>(number) : AvailableCpus();
    ATTND_ASSIGN_OR_RETURN(auto cpu, CpuAttention::Create({.threads = threads}));
    return std::make_unique<CpuDevice>(std::move(cpu));
  }
  if (kind != "cuda" && kind != "cuda_portable") {
    return absl::InvalidArgumentError(
        absl::StrCat("kind: got ", std::string(kind), ", expected cpu, cuda or cuda_portable"));
  }
#ifdef ATTND_HAVE_CUDA
  ATTND_RETURN_IF_ERROR(CheckRange("the GPU's number", number, 0, INT32_MAX));
  ATTND_ASSIGN_OR_RETURN(auto gpu,
                         BorrowingCudaAttention::Create(static_cast<int>(number), kind != "cuda"));
  return std::make_unique<CudaDevice>(std::move(gpu));
#else
  return absl::FailedPreconditionError("libattnd_kernels.so was built without CUDA");
#endif
}

}  // namespace attnd::c
