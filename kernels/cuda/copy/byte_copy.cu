#include <algorithm>

#include "attnd/kernels/band.h"
#include "attnd/kernels/cuda_copy.h"

namespace attnd::gpu {
namespace {

constexpr int kCopyThreads = 256;
constexpr int64_t kBlockBytes = kCopyThreads * sizeof(uint4);
constexpr int64_t kMaxBlocksForOne = 64;

struct ByteCopyList {
  // This many copies fit the 4 KiB of a kernel's arguments.
  static constexpr size_t kCapacity = 160;
  void* to[kCapacity];
  const void* from[kCapacity];
  int64_t bytes[kCapacity];
};

template <typename Word>
__device__ void CopyWords(const Copy& copy, int64_t begin, int64_t end) {
  for (int64_t i = begin + blockIdx.x * kCopyThreads + threadIdx.x; i < end;
       i += gridDim.x * kCopyThreads) {
    static_cast<Word*>(copy.to)[i] = static_cast<const Word*>(copy.from)[i];
  }
}

__global__ void CopyBytes(const __grid_constant__ ByteCopyList list) {
  const Copy copy = {list.to[blockIdx.y], list.from[blockIdx.y], list.bytes[blockIdx.y]};
  constexpr int64_t kChunkBytes = sizeof(uint4);
  const auto both = reinterpret_cast<uintptr_t>(copy.to) | reinterpret_cast<uintptr_t>(copy.from);
  const int64_t chunks = both % kChunkBytes == 0 ? copy.bytes / kChunkBytes : 0;
  CopyWords<uint4>(copy, 0, chunks);
  CopyWords<uint8_t>(copy, chunks * kChunkBytes, copy.bytes);
}

}  // namespace

cudaError_t LaunchByteCopies(std::span<const Copy> copies, cudaStream_t stream) {
  while (!copies.empty()) {
    const auto now = copies.first(std::min(copies.size(), ByteCopyList::kCapacity));
    ByteCopyList list;
    int64_t most_bytes = 1;
    for (size_t i = 0; i < now.size(); ++i) {
      list.to[i] = now[i].to;
      list.from[i] = now[i].from;
      list.bytes[i] = now[i].bytes;
      most_bytes = std::max(most_bytes, now[i].bytes);
    }
    const dim3 grid(std::min(CeilDiv(most_bytes, kBlockBytes), kMaxBlocksForOne), now.size());
    void* arguments[] = {&list};
    const cudaError_t error = cudaLaunchKernel(CopyBytes, grid, kCopyThreads, arguments, 0, stream);
    if (error != cudaSuccess) return error;
    copies = copies.subspan(now.size());
  }
  return cudaSuccess;
}

}  // namespace attnd::gpu
