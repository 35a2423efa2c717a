// This file defines what the warps of a kernel for FP8 pages share. That is a plain Block, and the
// pages of codes that wait to be widened into its tiles.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/block.cuh"

namespace attnd::gpu::sm90::fp8 {

// PageCodes holds one KV head of one page of K or V. Its elements are pairs of codes.
template <int kDim>
using PageCodes = SharedTile<uint16_t, kPageTokens, kDim / 2>;

// A PageRing holds the pages of K, or of V, on their way from the loader to the widener.
template <int kDim, int kStages>
struct PageRing {
  PageCodes<kDim> codes[kStages];
  // A row with no key has the scale 0, whatever its codes are. No stored scale is 0.
  float scales[kStages][kPageTokens];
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

// kPages pages of K can wait to be widened, and as many of V.
template <int kDim, int kWarpgroups, int kTileKeys, int kRingStages, int kPages, QLocation kQ,
          int kResident = 1>
struct PageTiling : Tiling<kDim, kDim, kWarpgroups, kTileKeys, kRingStages, kQ, kResident> {
  static_assert(kTileKeys % kPageTokens == 0);
  static constexpr int kPageStages = kPages;
  using Pages = PageRing<kDim, kPages>;
  template <typename T>
  using ValueTile = SlicedTile<T, kTileKeys, kDim, Min(kDim, 128 / kResident)>;
  static constexpr int kOtherBytes = 2 * sizeof(Pages);
};

template <typename T, typename Sizes>
struct PageBlock : Block<T, Variant::kPlain, Sizes> {
  // The widener's warpgroup follows the consumers.
  static constexpr int kAllThreads = (Sizes::kConsumers + 2) * kWarpgroupSize;

  ATTND_DEVICE void InitBarriers() {
    // One lane of the loader announces the codes, and each lane brings two scales.
    k_pages.ring.Init(kWarpgroupSize, /*writers=*/1 + kWarpSize);
    v_pages.ring.Init(kWarpgroupSize, /*writers=*/1 + kWarpSize);
    Block<T, Variant::kPlain, Sizes>::InitBarriers(/*tile_writers=*/kWarpgroupSize);
  }

  typename Sizes::Pages k_pages, v_pages;
};

}  // namespace attnd::gpu::sm90::fp8
