#include <algorithm>
#include <cstdint>
#include <cstring>

#include "attnd/kernels/band.h"
#include "kernels/cuda/copy/argument_copy.h"

namespace attnd::gpu {
namespace {

// A warp reads arguments one address at a time, so the blocks are small and many.
constexpr int kArgumentCopyThreads = 32;

// A launch costs more with a larger argument. The larger of these is near CUDA's limit.
constexpr size_t kFewWords = 1000, kManyWords = 8160;

template <size_t kWords>
struct Words {
  uint32_t values[kWords];
};

template <size_t kWords>
__global__ void StoreWords(const __grid_constant__ Words<kWords> words, uint32_t* to, int count) {
  const int i = blockIdx.x * kArgumentCopyThreads + threadIdx.x;
  if (i < count) to[i] = words.values[i];
}

// Copies as many of the words as one launch takes, and advances `from` and `to` past them.
template <size_t kWords>
cudaError_t CopySome(std::span<const std::byte>& from, uint32_t*& to, cudaStream_t stream) {
  Words<kWords> words;
  int count = static_cast<int>(std::min(kWords, from.size() / sizeof(uint32_t)));
  std::memcpy(&words, from.data(), count * sizeof(uint32_t));
  void* arguments[] = {&words, &to, &count};
  const cudaError_t error =
      cudaLaunchKernel(StoreWords<kWords>, dim3(CeilDiv(count, kArgumentCopyThreads)),
                       dim3(kArgumentCopyThreads), arguments, 0, stream);
  from = from.subspan(count * sizeof(uint32_t));
  to += count;
  return error;
}

}  // namespace

cudaError_t LaunchArgumentCopy(std::span<const std::byte> from, void* to, cudaStream_t stream) {
  auto* words = static_cast<uint32_t*>(to);
  cudaError_t error = cudaSuccess;
  while (!from.empty() && error == cudaSuccess) {
    error = from.size() <= sizeof(Words<kFewWords>) ? CopySome<kFewWords>(from, words, stream)
                                                    : CopySome<kManyWords>(from, words, stream);
  }
  return error;
}

}  // namespace attnd::gpu
