// This file finds the scores of a tile that the band, the mask and the patterns leave visible.
#pragma once

#include <cmath>
#include <cstdint>

#include "attnd/kernels/backward_segment.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu {

// LaneQueries names a lane's two rows.
using LaneQueries = Query[2];

// A Visibility says which of a lane's values are visible. Bit i of a row stands for
// Accumulator::at(half, i).
template <int kKeys>
class Visibility {
 public:
  Visibility() = default;

  // Applies the band to the lane's two rows, in the tile whose keys start at `key`.
  ATTND_DEVICE Visibility(const Band& band, int kv_len, const LaneQueries& queries, int key) {
    const int first = key + LaneColumn();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own_row = queries[half].row;
      bits_[half] = Before(Min(own_row + band.upper + 1, kv_len) - first) &
                    (~Before(own_row + band.lower - first) | Before(band.sink_end - first));
    }
  }

  // This form is for scores that lie keys by rows. It applies the band to the lane's two keys, in
  // the tile whose rows start at `row`.
  ATTND_DEVICE Visibility(const Band& band, int q_len, int kv_len, const int (&keys)[2], int row) {
    const int first = row + LaneColumn();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range rows = VisitingRows(band, {keys[half], keys[half] + 1}, q_len);
      bits_[half] =
          keys[half] < kv_len ? Before(rows.end - first) & ~Before(rows.begin - first) : 0;
    }
  }

  // This form applies only a mask that all rows share, to a tile that has all its keys. `mask`
  // points at the first of them. Each lane reads one key for each vote, in the order of the bits
  // that one or two lanes of a quad want.
  ATTND_DEVICE explicit Visibility(const uint8_t* mask) {
    constexpr int kRowBits = kKeys / 4, kLanesPerVote = kWarpSize / kRowBits;
    static_assert(kRowBits * kLanesPerVote == kWarpSize);
    const int column = Accumulator<kKeys>::Column(Lane() % kRowBits) + Lane() / kRowBits * 2;
    Bits shown = 0;
#pragma unroll
    for (int lane = 0; lane < 4; lane += kLanesPerVote) {
      const Bits votes = __ballot_sync(kAllLanes, __ldg(mask + column + 2 * lane) != 0);
      if (Lane() % 4 >= lane) shown = votes;
    }
    bits_[0] = bits_[1] = shown >> Lane() % kLanesPerVote * kRowBits & Before(kKeys);
  }

  ATTND_DEVICE bool operator()(int half, int i) const { return (bits_[half] & Bits{1} << i) != 0; }
  ATTND_DEVICE void Hide(int half, int i) { bits_[half] &= ~(Bits{1} << i); }

  // These hide, or hide all but, some columns of a row. The tile's columns start at `origin`.
  ATTND_DEVICE void Hide(int half, Range columns, int origin) {
    bits_[half] &= ~Within(columns, origin);
  }
  ATTND_DEVICE void Keep(int half, Range columns, int origin) {
    bits_[half] &= Within(columns, origin);
  }

  // Applies a mask to the n-th group of 64 keys in the tile. Lane l of a quad brings bytes 16 l to
  // 16 l + 15 of that group, for each of its rows.
  ATTND_DEVICE void HideByMask(int n, const uint4 (&bytes)[2]) {
    const uint32_t own = NonzeroBytes(bytes[0]) | NonzeroBytes(bytes[1]) << 16;
    uint32_t shown = 0;  // This has 16 bits for each row.
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const uint32_t theirs = __shfl_sync(kAllLanes, own, lane, /*width=*/4) >> LaneColumn();
      shown |= ((theirs & 0x00030003) | (theirs >> 6 & 0x000c000c)) << 4 * lane;
    }
    bits_[0] &= ~(Bits{~shown & 0xffff} << 16 * n);
    bits_[1] &= ~(Bits{~shown >> 16} << 16 * n);
  }

  // These return the stripes in which the warp has a visible score, and those in which it has a
  // hidden one.
  ATTND_DEVICE uint32_t ShownStripes() const {
    return __reduce_or_sync(kAllLanes, bits_[0] | bits_[1]);
  }
  ATTND_DEVICE uint32_t PartlyHiddenStripes() const {
    return __reduce_or_sync(kAllLanes, ~(bits_[0] & bits_[1]) & Before(kKeys));
  }

  // Hides scores only in the stripes that are in both sets.
  ATTND_DEVICE void Apply(Accumulator<kKeys>& scores, uint32_t shown, uint32_t hidden) const {
#pragma unroll
    for (int stripe = 0; stripe < scores.kStripes; ++stripe) {
      if (!HasStripe(shown, stripe) || !HasStripe(hidden, stripe)) continue;
      scores.ForEachIn(stripe, [&](float& score, int half, int i) {
        if (!(*this)(half, i)) score = -INFINITY;
      });
    }
  }

  ATTND_DEVICE void Apply(Accumulator<kKeys>& scores) const {
    scores.ForEach([&](float& score, int half, int i) {
      if (!(*this)(half, i)) score = -INFINITY;
    });
  }

 private:
  static_assert(kKeys <= 128);
  using Bits = uint32_t;

  // Returns the bits of the values that lie fewer than `columns` columns after the lane's first.
  ATTND_DEVICE static Bits Before(int columns) {
    const unsigned clamped = Min(Max(columns, 0), kKeys);
    const unsigned count = clamped / 8 * 2 + Min(clamped % 8, 2);
    return count >= 8 * sizeof(Bits) ? ~Bits{0} : (Bits{1} << count) - 1;
  }

  ATTND_DEVICE static Bits Within(Range columns, int origin) {
    const int first = origin + LaneColumn();
    return Before(columns.end - first) & ~Before(columns.begin - first);
  }

  // Returns one bit for each of 16 bytes, which is set if the byte is not 0.
  ATTND_DEVICE static uint32_t NonzeroBytes(uint4 bytes) {
    const auto four = [](uint32_t word) {
      const uint32_t top_bits = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
      return top_bits * 0x00204081 >> 28;  // The product gathers them in its highest four bits.
    };
    return four(bytes.x) | four(bytes.y) << 4 | four(bytes.z) << 8 | four(bytes.w) << 12;
  }

  Bits bits_[2];
};

}  // namespace attnd::gpu
