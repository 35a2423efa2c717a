// What the warps of one thread block share: its shape, and its shared memory.
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/shared_tile.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/work.h"

namespace attnd::gpu::sm90 {

// Where a warp keeps its rows of q during an item.
enum class QLocation { kShared, kRegisters };

template <int kD, int kDv, int kWarpgroups, int kTileKeys, int kRingStages, QLocation kQ>
struct Tiling {
  static constexpr int kHeadDim = kD;
  static constexpr int kValueDim = kDv;
  static constexpr int kConsumers = kWarpgroups;  // Of 64 rows each.
  static constexpr int kKeys = kTileKeys;
  static constexpr int kStages = kRingStages;  // Of K, and of V.
  static constexpr bool kQInRegisters = kQ == QLocation::kRegisters;
};

template <typename Element, Variant kScoreVariant, typename Sizes>
struct Block {
  using T = Element;
  using Tiling = Sizes;
  static constexpr Variant kVariant = kScoreVariant;
  static constexpr int kRows = Tiling::kConsumers * kWarpgroupRows;
  static constexpr int kThreads = (1 + Tiling::kConsumers) * kWarpgroupSize;

  using QTile = SharedTile<T, kWarpgroupRows, Tiling::kHeadDim>;
  using KTile = SharedTile<T, Tiling::kKeys, Tiling::kHeadDim>;
  using VTile = SharedTile<T, Tiling::kKeys, Tiling::kValueDim>;

  // Item n + 2 is written once every consumer has begun item n, and by then none looks further back
  // than item n - 1. So four slots need no barrier to say that one is free.
  static constexpr int kItemSlots = 4;

  ATTND_DEVICE void InitBarriers() {
    for (Ring<1>& ring : q_rings) ring.Init(kWarpgroupSize);
    k_ring.Init(Tiling::kConsumers * kWarpgroupSize);
    v_ring.Init(Tiling::kConsumers * kWarpgroupSize);
    items.Init();
    ptx::fence_proxy_async();
  }

  // Returns the item's number of tiles, which is 0 when there are no more items.
  ATTND_DEVICE int AwaitItem(uint32_t n) { return items.Await(n).tiles.count(); }

  QTile q[Tiling::kConsumers];
  KTile k[Tiling::kStages];
  VTile v[Tiling::kStages];
  ItemQueue<WorkItem, kItemSlots> items;

  Ring<1> q_rings[Tiling::kConsumers];
  Ring<Tiling::kStages> k_ring, v_ring;
};

}  // namespace attnd::gpu::sm90
