#include <utility>

#include "attnd/kernels/cuda.h"
#include "attnd/kernels/status_macros.h"
#include "tests/kernels/backend.h"

namespace attnd::test {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(std::unique_ptr<CudaAttention> cuda) : cuda_(std::move(cuda)) {}

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return cuda_->Plan(segment);
  }

  absl::Status Run(std::span<const Segment> segments) override {
    ATTND_RETURN_IF_ERROR(cuda_->Run(segments));
    return CudaStatus(cudaDeviceSynchronize(), "running the kernels");
  }

  absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const override {
    return cuda_->PlanBackward(segment);
  }

  absl::Status RunBackward(std::span<const BackwardSegment> segments) override {
    ATTND_RETURN_IF_ERROR(cuda_->RunBackward(segments));
    return CudaStatus(cudaDeviceSynchronize(), "running the kernels");
  }

  absl::Status Quantize(std::span<const Quantization> quantizations) override {
    ATTND_RETURN_IF_ERROR(cuda_->Quantize(quantizations));
    return CudaStatus(cudaDeviceSynchronize(), "running the kernels");
  }

  absl::StatusOr<DeviceMemory> Allocate(int64_t bytes) override {
    void* memory = nullptr;
    ATTND_RETURN_IF_ERROR(CudaStatus(cudaMalloc(&memory, bytes), "allocating"));
    return DeviceMemory(static_cast<std::byte*>(memory), cudaFree);
  }

  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    return CudaStatus(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
  }

 private:
  const std::unique_ptr<CudaAttention> cuda_;
};

BackendKind Kind(const char* name, const CudaAttention::Options& options) {
  return {.name = name,
          .max_head_dim = 256,
          .is_gpu = true,
          .create = [options]() -> absl::StatusOr<std::unique_ptr<Backend>> {
            int devices = 0;
            if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) return nullptr;
            ATTND_ASSIGN_OR_RETURN(auto cuda, CudaAttention::Create(options));
            return std::make_unique<CudaBackend>(std::move(cuda));
          }};
}

}  // namespace

std::vector<BackendKind> CudaBackends() {
  return {Kind("cuda", {}), Kind("cuda_portable", {.force_portable = true})};
}

BackendKind SmallCudaBackend() {
  BackendKind kind = Kind("cuda_portable_small", {.force_portable = true, .force_small = true});
  kind.thinning = 4;
  return kind;
}

}  // namespace attnd::test
