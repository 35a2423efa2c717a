#include "tests/e2e/gpu.h"

#include <chrono>
#include <stdexcept>
#include <thread>

#ifdef ATTND_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

namespace attnd::e2e {

#ifdef ATTND_HAVE_CUDA

namespace {

void ThrowUnlessOk(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace

bool HaveGpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

int64_t GpuBytesInUse() {
  size_t free = 0;
  size_t total = 0;
  ThrowUnlessOk(cudaMemGetInfo(&free, &total));
  return static_cast<int64_t>(total - free);
}

std::shared_ptr<std::byte> GpuAllocate(size_t bytes, GpuMemoryKind kind) {
  void* memory = nullptr;
  ThrowUnlessOk(kind == GpuMemoryKind::kManaged  ? cudaMallocManaged(&memory, bytes)
                : kind == GpuMemoryKind::kPooled ? cudaMallocAsync(&memory, bytes, nullptr)
                                                 : cudaMalloc(&memory, bytes));
  return {static_cast<std::byte*>(memory), cudaFree};
}

void GpuCopy(std::span<const std::byte> from, std::span<std::byte> to) {
  if (from.empty()) return;
  ThrowUnlessOk(cudaMemcpy(to.data(), from.data(), from.size(), cudaMemcpyDefault));
  ThrowUnlessOk(cudaStreamSynchronize(nullptr));
}

std::shared_ptr<CUstream_st> NewGpuStream() {
  cudaStream_t stream = nullptr;
  ThrowUnlessOk(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

void GpuCopyLater(std::span<const std::byte> from, std::span<std::byte> to, CUstream_st* stream) {
  const auto pause = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(100)); };
  ThrowUnlessOk(cudaLaunchHostFunc(stream, pause, nullptr));
  ThrowUnlessOk(
      cudaMemcpyAsync(to.data(), from.data(), from.size(), cudaMemcpyDeviceToDevice, stream));
}

#else

namespace {

[[noreturn]] void NoCuda() { throw std::logic_error("this build has no CUDA"); }

}  // namespace

bool HaveGpu() { return false; }
int64_t GpuBytesInUse() { NoCuda(); }
std::shared_ptr<std::byte> GpuAllocate(size_t, GpuMemoryKind) { NoCuda(); }
void GpuCopy(std::span<const std::byte>, std::span<std::byte>) { NoCuda(); }
std::shared_ptr<CUstream_st> NewGpuStream() { NoCuda(); }
void GpuCopyLater(std::span<const std::byte>, std::span<std::byte>, CUstream_st*) { NoCuda(); }

#endif

}  // namespace attnd::e2e
