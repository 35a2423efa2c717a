// This file finds the weights of one tile that dropout keeps.
#pragma once

#include <cstdint>

#include "attnd/kernels/dropout.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu {

// A TileDropout serves one warp's fragment, all of whose weights belong to one head. The whole warp
// must make each call. The lanes share out the hashing of the columns.
template <int kColumns>
class TileDropout {
 public:
  // The fragment has the 16 rows from `row`, and the keys from `key`.
  ATTND_DEVICE static TileDropout RowsByKeys(const Dropout& dropout, HeadCodes codes, int row,
                                             int key) {
    return {dropout, codes.rows, row, codes.keys, key};
  }

  // The fragment is transposed. It has the 16 keys from `key`, and the rows from `row`.
  ATTND_DEVICE static TileDropout KeysByRows(const Dropout& dropout, HeadCodes codes, int key,
                                             int row) {
    return {dropout, codes.keys, key, codes.rows, row};
  }

  // The fragment has the item's 16 slots from `slot`, and the keys from `key`. An item with dropout
  // packs no heads.
  ATTND_DEVICE static TileDropout OfSlots(const WorkItem& item, int slot, int key) {
    const Dropout& dropout = item.segment.scoring.dropout;
    return RowsByKeys(dropout, dropout.CodesOf(item.sequence, item.head), item.rows.begin + slot,
                      key);
  }

  // Calls visit(half, i, left, right) for each even i. The flags say whether the lane's values i
  // and i + 1 are kept.
  template <typename Visit>
  ATTND_DEVICE void ForEachPair(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Values::kPerRow; i += 2) {
      const uint32_t left = ColumnCode(i), right = ColumnCode(i + 1);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        visit(half, i, dropout_.Keeps(own_[half], left), dropout_.Keeps(own_[half], right));
    }
  }

  ATTND_DEVICE float Factor(bool kept) const { return kept ? dropout_.factor : 0; }

  // Multiplies each value by its Factor().
  ATTND_DEVICE void Multiply(Accumulator<kColumns>& values) const {
    ForEachPair([&](int half, int i, bool left, bool right) {
      values.at(half, i) *= Factor(left);
      values.at(half, i + 1) *= Factor(right);
    });
  }

  // These two only clear the weights that are dropped. The forward pass multiplies its output by
  // the factor later, since its weights have no range to spare in float16.
  ATTND_DEVICE void Clear(Accumulator<kColumns>& weights) const {
    ForEachPair([&](int half, int i, bool left, bool right) {
      if (!left) weights.at(half, i) = 0;
      if (!right) weights.at(half, i + 1) = 0;
    });
  }
  template <typename T>
  ATTND_DEVICE void Clear(Operand<T, kColumns>& weights) const {
    ForEachPair([&](int half, int i, bool left, bool right) {
      uint32_t& pair = weights.x[i + half];
      if (!left) pair &= 0xffff0000;
      if (!right) pair &= 0x0000ffff;
    });
  }

 private:
  using Values = Accumulator<kColumns>;

  ATTND_DEVICE TileDropout(const Dropout& dropout, DropoutCodes own, int first_own,
                           DropoutCodes columns, int first_column)
      : dropout_(dropout), own_{own[first_own + LaneRow(0)], own[first_own + LaneRow(1)]} {
#pragma unroll
    for (int n = 0; n < Values::kStripes; ++n)
      stripes_[n] = columns[first_column + n * kWarpSize + Lane()];
  }

  ATTND_DEVICE uint32_t ColumnCode(int i) const {
    const int column = Values::Column(i);
    return __shfl_sync(kAllLanes, stripes_[column / kWarpSize], column % kWarpSize + LaneColumn());
  }

  const Dropout dropout_;
  const uint32_t own_[2];
  uint32_t stripes_[Values::kStripes];  // Lane n has the code of each stripe's column n.
};

// Multiplies a split's numerators by dropout's factor.
template <int kColumns>
ATTND_DEVICE void ScaleKeptWeights(const WorkItem& item, Accumulator<kColumns>& out) {
  const float factor = item.segment.scoring.dropout.factor;
  out.ForEach([&](float& value, int, int) { value = __fmul_rn(value, factor); });
}

}  // namespace attnd::gpu
