// This file defines what the warps of a kernel for FP8 pages share. That is a plain Block, and the
// pages of codes that wait to be widened into its tiles.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/block.cuh"

namespace attnd::gpu::sm90::fp8 {

// A CodeRing holds tiles of K and V in FP8, on their way from the loaders to the widener.
template <int kKeys, int kDim, int kStages>
struct CodeRing {
  using Codes = SharedTile<uint16_t, kKeys, kDim / 2>;  // Its elements are pairs of codes.

  Codes codes[kStages];
  // A row with no key has the scale 0, whatever its codes are. No stored scale is 0.
  float scales[kStages][kKeys];
  Ring<kStages> ring;
};

// A SlicedTile is a tile of V that is multiplied kColumns columns at a time. ptxas allows no
// instruction that needs more registers than a thread starts with, and the widener leaves it few.
template <typename T, int kKeys, int kDim, int kColumns>
struct SlicedTile : SharedTile<T, kKeys, kDim> {};

// Starts d = a b, or d += a b. The consumers' call finds this overload by the type of `b`.
template <typename T, int kKeys, int kDim, int kColumns>
ATTND_DEVICE void Multiply(Accumulator<kDim>& d, const Operand<T, kKeys>& a,
                           const SlicedTile<T, kKeys, kDim, kColumns>& b, bool accumulate) {
#pragma unroll
  for (int n = 0; n < kDim / kColumns; ++n) {
    sm90::Multiply(reinterpret_cast<Accumulator<kColumns>*>(&d)[n], a,
                   reinterpret_cast<const SharedTile<T, kKeys, kColumns>*>(&b)[n], accumulate);
  }
}

// kCodeStages tiles of K or V can wait to be widened.
template <int kDim, int kWarpgroups, int kTileKeys, int kRingStages, int kCodeStages, QLocation kQ,
          int kResident = 1>
struct PageTiling : Tiling<kDim, kDim, kWarpgroups, kTileKeys, kRingStages, kQ, kResident> {
  static_assert(kTileKeys % kPageTokens == 0);
  // A loader's uses of the ring lie up to three apart, and it may not run two phases ahead.
  static_assert(kCodeStages >= 3);
  using Waiting = CodeRing<kTileKeys, kDim, kCodeStages>;
  template <typename T>
  using ValueTile = SlicedTile<T, kTileKeys, kDim, Min(kDim, 128 / kResident)>;
  static constexpr int kOtherBytes = sizeof(Waiting);
};

template <typename T, typename Sizes>
struct PageBlock : Block<T, Variant::kPlain, Sizes> {
  // The widener's warpgroup follows the consumers.
  static constexpr int kAllThreads = (Sizes::kConsumers + 2) * kWarpgroupSize;
  // Several consumers take a tile of K together with the tile of V before it. So within a task, V
  // is widened this many steps after K.
  static constexpr int kLag = Sizes::kConsumers > 1 ? 1 : 0;

  // Returns how many tiles of a task are widened before its tile of K, or of V, in `step`.
  ATTND_DEVICE static int TilesBefore(bool is_k, int step, int steps) {
    return step + (is_k ? Max(0, step - kLag) : Min(steps, step + kLag + 1));
  }

  ATTND_DEVICE void InitBarriers() {
    // One lane of a loader announces the codes, and each lane brings some scales.
    waiting.ring.Init(kWarpgroupSize, /*writers=*/1 + kWarpSize);
    Block<T, Variant::kPlain, Sizes>::InitBarriers(/*tile_writers=*/kWarpgroupSize);
  }

  typename Sizes::Waiting waiting;
};

}  // namespace attnd::gpu::sm90::fp8
