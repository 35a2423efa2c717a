// These functions move a warp's gradients between its registers and memory.
#pragma once

#include <type_traits>

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu::backward {

// The sums of dq lie in the order of the registers, which rules out bank conflicts and partial
// sectors. They take 16 * kColumns floats.
template <int kColumns>
ATTND_DEVICE void StoreSums(const Accumulator<kColumns>& sums, float* to) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 4) {
    reinterpret_cast<float4*>(to + i * kWarpSize)[Lane()] = {sums.x[i], sums.x[i + 1],
                                                             sums.x[i + 2], sums.x[i + 3]};
  }
}

template <int kColumns>
ATTND_DEVICE void LoadSums(const float* from, Accumulator<kColumns>& sums) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 4) {
    const float4 four = reinterpret_cast<const float4*>(from + i * kWarpSize)[Lane()];
    sums.x[i] = four.x, sums.x[i + 1] = four.y, sums.x[i + 2] = four.z, sums.x[i + 3] = four.w;
  }
}

// Returns the columns of a gradient from `column` on. If `partial` is set, it is in float32.
template <typename T>
ATTND_DEVICE OutputRows FromColumn(OutputRows rows, int column, bool partial = false) {
  rows.out = static_cast<char*>(rows.out) + column * (partial ? sizeof(float) : sizeof(T));
  rows.columns -= column;
  return rows;
}

// Adds sums that other blocks have written during this launch, and so bypasses the L1 cache.
template <int kColumns>
ATTND_DEVICE void AddSumsFromL2(const float* from, Accumulator<kColumns>& sums) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 4) {
    const float4 four = __ldcg(reinterpret_cast<const float4*>(from + i * kWarpSize) + Lane());
    sums.x[i] += four.x, sums.x[i + 1] += four.y, sums.x[i + 2] += four.z, sums.x[i + 3] += four.w;
  }
}

// Writes a fused kernel's whole sums to dq, from (row, column). Its K brought q_factor along.
template <typename T, int kColumns>
ATTND_DEVICE void StoreDq(const KeyItem& item, int head, int row, int column,
                          const Accumulator<kColumns>& sums) {
  OutputRows to = item.dq;
  to.out = static_cast<T*>(to.out) + head * item.dq_head_stride + column;
  to.columns -= column;
  StoreOutput<T>(to, row, sums, {{item.scale, item.scale}});
}

// Writes `sums` times `factor` to the keys from `row` of a KeyItem's dk or dv. `partial` is the
// item's.
template <typename T, int kColumns>
ATTND_DEVICE void StoreKeyGradient(const OutputRows& rows, bool partial, int row,
                                   const Accumulator<kColumns>& sums, float factor) {
  if (std::is_same_v<T, float> || !partial) {
    StoreOutput<T>(rows, row, sums, {{factor, factor}});
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int columns = rows.OutputColumns(row + LaneRow(half));
      float* const to = rows.Output<float>(row + LaneRow(half)) + LaneColumn();
#pragma unroll
      for (int i = 0; i < sums.kPerRow; i += 2) {
        if (sums.Column(i) >= columns) continue;
        __stcg(reinterpret_cast<float2*>(to + sums.Column(i)),
               {sums.at(half, i) * factor, sums.at(half, i + 1) * factor});
      }
    }
  }
}

}  // namespace attnd::gpu::backward
