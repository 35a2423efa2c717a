// The producer warpgroup. Three of its threads, each in a warp of its own, keep the consumers fed:
// one claims items and loads their q, one loads K tiles, and one loads V tiles.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/work.h"

namespace attnd::gpu::sm90 {

template <typename Block>
ATTND_DEVICE void LoadQueries(Block& block, uint32_t n) {
  const WorkItem& item = block.items[n];
  const auto row = [&](int consumer) { return item.rows.begin + consumer * kWarpgroupRows; };
  if (!Block::Tiling::kQInRegisters && n > 0) {
    // The buffers stay busy until the last moment, so bring the rows as near as they can come.
#pragma unroll 1
    for (int consumer = 0; consumer < Block::Tiling::kConsumers; ++consumer) {
      Prefetch<typename Block::QTile>(item.plan->q_map, row(consumer), item.head, item.sequence);
    }
  }
#pragma unroll 1
  for (int consumer = 0; consumer < Block::Tiling::kConsumers; ++consumer) {
    block.q_rings[consumer].AwaitEmpty(n).ArriveAndLoad(block.q[consumer], item.plan->q_map,
                                                        row(consumer), item.head, item.sequence);
  }
}

template <typename Block>
ATTND_DEVICE void ScheduleItems(const LaunchPlan& launch, Block& block) {
  uint32_t n = 0;
  for (uint32_t index = blockIdx.x; index < launch.item_count; ++n) {
    const SegmentPlan* previous = n > 0 ? block.items[n - 1].plan : nullptr;
    const SegmentPlan& plan = FindSegment(launch, index, previous);
    if (&plan != previous && launch.segments_on_device()) AcquireTensorMap(plan.q_map);
    DescribeItem(plan, index, Block::kRows, Block::Tiling::kKeys, block.items[n]);
    block.items.Publish(n);
    LoadQueries(block, n);

    // Each item is followed by one claim, so the last claim of the launch wraps the counter to 0.
    block.items.AwaitDemand(n);
    index = gridDim.x + atomicInc(launch.claimed_items, launch.item_count - 1);
  }
  block.items[n].tiles = {};
  block.items.Publish(n);
}

// Fills a tile from the pages that hold the keys from `key`. A weight of 0 would not cancel a NaN
// in the unused rows of V's last page, so that page is read through a map that ends with the
// sequence.
template <bool kLoadsK, int kKeys, typename Tile>
ATTND_DEVICE void LoadPages(const WorkItem& item, int key, Barrier& barrier, Tile& tile) {
  constexpr int kBoxKeys = PagedBoxKeys(kKeys);
  barrier.ArriveExpecting<Tile>();
#pragma unroll 1
  for (int row = 0; row < kKeys; row += kBoxKeys, key += kBoxKeys) {
    const int page = key < item.kv_len ? __ldg(item.pages + key / kPageTokens) : -1;
    const bool last = key + kBoxKeys > item.kv_len;
    const CUtensorMap& map = kLoadsK ? item.plan->k_map
                             : last  ? item.plan->last_v_map
                                     : item.plan->v_map;
    barrier.Load(tile, row, map, key % kPageTokens, item.kv_head, page);
  }
}

// Loads every item's tiles of K, or of V. The loader of K runs ahead, and asks for the next item.
template <bool kLoadsK, typename Block, int kStages, typename Tile>
ATTND_DEVICE void LoadTiles(const LaunchPlan& launch, Block& block, Ring<kStages>& ring,
                            Tile (&stages)[kStages]) {
  constexpr int kNoticeTiles = 3;  // Enough to cover the claim, the look-up and the load of q.
  const CUtensorMap* acquired = nullptr;
  uint32_t use = 0;
  for (uint32_t n = 0; const int steps = block.AwaitItem(n); ++n) {
    const WorkItem& item = block.items[n];
    const CUtensorMap& map = kLoadsK ? item.plan->k_map : item.plan->v_map;
    if (&map != acquired && launch.segments_on_device()) {
      AcquireTensorMap(map);
      if (!kLoadsK && item.pages != nullptr) AcquireTensorMap(item.plan->last_v_map);
    }
    acquired = &map;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++use) {
      if (kLoadsK && step == Max(0, steps - kNoticeTiles)) block.items.Demand();
      const int key = item.tiles[step] * Block::Tiling::kKeys;
      Barrier& barrier = ring.AwaitEmpty(use);
      if (item.pages != nullptr) {
        LoadPages<kLoadsK, Block::Tiling::kKeys>(item, key, barrier, stages[use % kStages]);
      } else {
        barrier.ArriveAndLoad(stages[use % kStages], map, key, item.kv_head, item.sequence);
      }
    }
  }
}

template <typename Block>
ATTND_DEVICE void Produce(const LaunchPlan& launch, Block& block) {
  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (!ElectLane()) return;
  if (warp == 1) {
    LoadTiles<true>(launch, block, block.k_ring, block.k);
  } else if (warp == 2) {
    LoadTiles<false>(launch, block, block.v_ring, block.v);
  } else if (warp == 0) {
    ScheduleItems(launch, block);
  }
}

}  // namespace attnd::gpu::sm90
