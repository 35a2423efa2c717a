#include <algorithm>

#include "attnd/kernels/fp8.h"
#include "kernels/cuda/row_copy.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu {
namespace {

constexpr int kLanesPerRow = 16;
constexpr int kRowsPerBlock = 16;
constexpr int kMaxBlocksPerCopy = 2048;

struct CopyList {
  // This many copies fit the 4 KiB of a kernel's arguments.
  static constexpr size_t kCapacity = 4096 / sizeof(RowCopy);
  RowCopy copies[kCapacity];
};

ATTND_HOST_DEVICE int64_t CountRows(const RowCopy& copy) {
  return int64_t{copy.sequences.size()} * copy.tokens.size() * copy.heads;
}

// Fills a row whose codes start at `offset`, or that is absent if that is negative.
ATTND_DEVICE void WidenRow(const RowCopy& copy, int64_t offset, float scale, uint16_t* to) {
  const auto* const codes = static_cast<const uint8_t*>(copy.from.data);
  for (int i = threadIdx.x; i < copy.padded_dim; i += kLanesPerRow) {
    const float value = offset >= 0 && i < copy.dim ? Fp8ToFloat(codes[offset + i]) * scale : 0;
    if (copy.dtype == DType::kFloat32) {
      reinterpret_cast<float*>(to)[i] = value;
    } else {
      to[i] =
          copy.dtype == DType::kFloat16 ? Pack<__half>(value, 0) : Pack<__nv_bfloat16>(value, 0);
    }
  }
}

// Moves 16-bit words, of which every dtype has a whole number.
__global__ void CopyRows(const __grid_constant__ CopyList list) {
  const RowCopy& copy = list.copies[blockIdx.y];
  const int words = SizeOf(copy.dtype) / 2;
  for (int64_t row = blockIdx.x * kRowsPerBlock + threadIdx.y; row < CountRows(copy);
       row += gridDim.x * kRowsPerBlock) {
    const auto head = static_cast<int32_t>(row % copy.heads);
    const auto token =
        static_cast<int32_t>(copy.tokens.begin + row / copy.heads % copy.tokens.size());
    const auto sequence =
        static_cast<int32_t>(copy.sequences.begin + row / copy.heads / copy.tokens.size());
    const int64_t offset = copy.from_pages.Offset(copy.from, sequence, token, head);
    auto* to = static_cast<uint16_t*>(copy.to.data) + copy.to.Offset(sequence, token, head) * words;
    if (const auto* scales = static_cast<const float*>(copy.scales.data); scales != nullptr) {
      const int64_t at =
          copy.from_pages.Offset(copy.scales, sequence, token, head / copy.heads_per_scale);
      WidenRow(copy, offset, at >= 0 ? scales[at] : 0, to);
      continue;
    }
    const auto* from = static_cast<const uint16_t*>(copy.from.data) + offset * words;
    for (int i = threadIdx.x; i < copy.padded_dim * words; i += kLanesPerRow) {
      to[i] = offset >= 0 && i < copy.dim * words ? from[i] : 0;
    }
  }
}

}  // namespace

cudaError_t LaunchRowCopies(std::span<const RowCopy> copies, cudaStream_t stream) {
  while (!copies.empty()) {
    const size_t count = std::min(copies.size(), CopyList::kCapacity);
    CopyList list;
    int64_t most_rows = 0;
    for (size_t i = 0; i < count; ++i) {
      list.copies[i] = copies[i];
      most_rows = std::max(most_rows, CountRows(copies[i]));
    }
    const dim3 grid(
        std::min<int64_t>(CeilDiv<int64_t>(most_rows, kRowsPerBlock), kMaxBlocksPerCopy), count);
    void* arguments[] = {&list};
    const cudaError_t error =
        cudaLaunchKernel(CopyRows, grid, dim3(kLanesPerRow, kRowsPerBlock), arguments, 0, stream);
    if (error != cudaSuccess) return error;
    copies = copies.subspan(count);
  }
  return cudaSuccess;
}

}  // namespace attnd::gpu
