#include <algorithm>

#include "attnd/kernels/problem.h"
#include "kernels/cuda/copy/quantize.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu {
namespace {

constexpr int kQuantizingWarps = 8;
constexpr int kMaxQuantizingBlocks = 1024;

struct QuantizationList {
  // This many fit the 4 KiB of a kernel's arguments.
  static constexpr size_t kCapacity = 4096 / sizeof(Quantization);
  Quantization entries[kCapacity];
};

ATTND_DEVICE float ElementOf(const Quantization& work, int64_t index) {
  if (work.dtype == DType::kFloat32) return static_cast<const float*>(work.from)[index];
  const uint32_t bits = static_cast<const uint16_t*>(work.from)[index];
  return work.dtype == DType::kFloat16 ? Unpack<__half>(bits, false)
                                       : Unpack<__nv_bfloat16>(bits, false);
}

// A warp takes one row at a time. It reads each element once, since the row may lie in memory that
// the caller can still write.
__global__ void QuantizeRows(const __grid_constant__ QuantizationList list) {
  const Quantization& work = list.entries[blockIdx.y];
  for (int64_t row = blockIdx.x * kQuantizingWarps + threadIdx.y; row < work.rows;
       row += gridDim.x * kQuantizingWarps) {
    constexpr int kLaneValues = CeilDiv<int>(kMaxHeadDim, kWarpSize);
    float values[kLaneValues];
    int32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const int column = i * kWarpSize + Lane();
      values[i] = column < work.dim ? ElementOf(work, row * work.dim + column) : 0;
      largest = Max(largest, Fp8Quantizer::Magnitude(values[i]));
    }
    const Fp8Quantizer quantizer(work.dtype, __reduce_max_sync(kAllLanes, largest));
    if (Lane() == 0) work.scales[row] = quantizer.scale();
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const int column = i * kWarpSize + Lane();
      if (column < work.dim) work.codes[row * work.dim + column] = quantizer.Encode(values[i]);
    }
  }
}

}  // namespace

cudaError_t LaunchQuantizations(std::span<const Quantization> quantizations, cudaStream_t stream) {
  while (!quantizations.empty()) {
    const auto now =
        quantizations.first(std::min(quantizations.size(), QuantizationList::kCapacity));
    QuantizationList list;
    std::ranges::copy(now, list.entries);
    const int32_t most_rows = std::ranges::max(now, {}, &Quantization::rows).rows;
    const dim3 grid(std::clamp(CeilDiv(most_rows, kQuantizingWarps), 1, kMaxQuantizingBlocks),
                    now.size());
    void* arguments[] = {&list};
    const cudaError_t error = cudaLaunchKernel(
        QuantizeRows, grid, dim3(kWarpSize, kQuantizingWarps), arguments, 0, stream);
    if (error != cudaSuccess) return error;
    quantizations = quantizations.subspan(now.size());
  }
  return cudaSuccess;
}

}  // namespace attnd::gpu
