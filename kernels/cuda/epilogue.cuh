// Writes a warp's 16 finished rows, straight from its registers.
#pragma once

#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/work.h"

namespace attnd::gpu {

// `row` is the warp's first, counted from the item's first.
ATTND_DEVICE void StoreLse(const WorkItem& item, int row, RowPair lse) {
  const int half = Lane() % 4;
  const int own_row = row + LaneRow(half);
  if (half < 2 && own_row < item.rows.size()) {
    item.lse[own_row * item.lse_stride] = half == 0 ? lse[0] : lse[1];
  }
}

// Lane n of a quad ends up with word n of each of the four lanes.
ATTND_DEVICE uint4 TransposeQuad(uint4 words) {
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper_lane = Lane() & distance;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper_lane ? low : high, distance);
    low = upper_lane ? received : low;
    high = upper_lane ? high : received;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

// Each quad trades values until a lane holds eight adjacent columns, and so writes whole sectors
// without a detour through shared memory, of which the larger head dims have none to spare.
template <typename T, int kColumns>
ATTND_DEVICE void StoreOutput(const OutputRows& item, int row, const Accumulator<kColumns>& out,
                              RowPair factors) {
  const int lane_column = Lane() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own_row = row + LaneRow(half);
    const int columns = own_row < item.rows.size() ? item.columns - lane_column : 0;
    T* to = static_cast<T*>(item.out) + own_row * item.out_stride + lane_column;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      const auto pair = [&](int n) {
        const int i = column / 4 + 2 * n;
        return Pack<T>(out.at(half, i) * factors[half], out.at(half, i + 1) * factors[half]);
      };
      const uint4 chunk = TransposeQuad({pair(0), pair(1), pair(2), pair(3)});
      if (column < columns) __stcs(reinterpret_cast<uint4*>(to + column), chunk);
    }
  }
}

}  // namespace attnd::gpu
