// The producer warpgroup keeps the consumers fed, and each of its warps has one job. The scheduler
// claims items, and hands their splits out as tasks. The other three load q, K and V.
#pragma once

#include <cstdint>

#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/tile/scores.cuh"

namespace attnd::gpu::sm90 {

// The warp fills in a task whose layout is in place.
template <typename Block>
ATTND_DEVICE void DescribeTask(typename Block::Task& task, int index, int split) {
  constexpr int kKeys = Block::Tiling::kKeys;
  if (Lane() == 0) {
    task.Locate(index, Block::kRows);
    task.SelectSplit(split, kKeys);
  }
  __syncwarp();
  // This kernel may have started before the one that writes the summaries has ended.
  if constexpr (Block::kVariant == Variant::kGeneral)
    asm volatile("griddepcontrol.wait;" ::: "memory");
  task.list.FillNotEmpty(*task.plan, task, kKeys);
  const int steps = task.steps - task.list.skipped();
  const int own = task.StepsFor(Lane() * kWarpgroupRows, kWarpgroupRows, kKeys);
  if (Lane() < Block::Tiling::kConsumers)
    task.own_steps[Lane()] = task.list.skipped() > 0 && own > 0 ? steps : own;
  if (Lane() != 0) return;
  task.step_count = steps;
  task.unmasked_steps = task.UnmaskedSteps();
  if constexpr (Block::kVariant == Variant::kGeneral) task.needs = Needs::Of(task);
}

template <typename Block>
ATTND_DEVICE void ScheduleTasks(const LaunchPlan& launch, Block& block) {
  // Each item is followed by one claim, so the last claim of the launch wraps the counter to 0.
  const auto claim = [&] {
    if (Lane() != 0 || gridDim.x == launch.item_count) return 0u;
    return atomicInc(launch.claimed_items, launch.item_count - 1);
  };
  uint32_t n = 0;
  const SegmentPlan* plan = nullptr;
  for (uint32_t index = blockIdx.x, q_use = 0; index < launch.item_count; ++q_use) {
    plan = &FindSegment(launch, index, plan);
    uint32_t claimed = launch.short_items ? claim() : 0;
    bool last = false;
    for (int split = 0; !last; ++split, ++n) {
      auto& task = block.task(n);
      block.task_ring.AwaitEmpty(n);
      if (n < Block::kTaskSlots || task.plan != plan) CopyLayout(*plan, task, Lane(), kWarpSize);
      __syncwarp();
      if (Lane() == 0) {
        task.plan = plan;
        task.q_use = q_use;
      }
      DescribeTask<Block>(task, index, split);
      last = task.fold.last;
      block.task_ring.Fill(n);
      block.demand.Await(n);
    }
    if (!launch.short_items) claimed = claim();
    index = gridDim.x + Uniform(claimed);
  }
  block.task_ring.AwaitEmpty(n);
  if (Lane() == 0) block.task(n).step_count = 0;
  block.task_ring.Fill(n);
}

// Loads q for an item whose heads are not packed. The rows of one head are a box that TMA can copy.
template <typename Block>
ATTND_DEVICE void LoadQueryBoxes(Block& block, const typename Block::Task& task) {
  using Tiling = typename Block::Tiling;
  const auto row = [&](int consumer) { return task.rows.begin + consumer * kWarpgroupRows; };
  if (!Tiling::kQInRegisters && task.q_use >= Tiling::kQStages && ElectLane()) {
    // The buffers stay busy until the last moment, so bring the rows as near as they can come.
#pragma unroll 1
    for (int consumer = 0; row(consumer) < task.rows.end; ++consumer)
      Prefetch<typename Block::QTile>(task.plan->q_map, row(consumer), task.head, task.sequence);
  }
#pragma unroll 1
  for (int consumer = 0; consumer < Tiling::kConsumers; ++consumer) {
    __syncwarp();
    Barrier& barrier = block.q_rings[consumer].AwaitEmpty(task.q_use);
    if (row(consumer) < task.rows.end && ElectLane()) {
      barrier.ArriveAndLoad(block.q[task.q_use % Tiling::kQStages][consumer], task.plan->q_map,
                            row(consumer), task.head, task.sequence);
    } else {
      barrier.Arrive();
    }
  }
}

template <typename Block>
ATTND_DEVICE void GatherQueries(Block& block, const typename Block::Task& task) {
#pragma unroll 1
  for (int consumer = 0; consumer < Block::Tiling::kConsumers; ++consumer) {
    Barrier& barrier = block.q_rings[consumer].AwaitEmpty(task.q_use);
    auto& tile = block.q[task.q_use % Block::Tiling::kQStages][consumer];
    const int slot = consumer * kWarpgroupRows;
#pragma unroll 1
    for (int row = 0; row < kWarpgroupRows && slot < task.slots; row += kWarpSize)
      sm80::StartQueryCopy<kWarpSize>(task, slot + row, tile, row);
    barrier.ArriveAfterCopies();
  }
}

template <typename Block>
ATTND_DEVICE void LoadQueries(const LaunchPlan& launch, Block& block) {
  const SegmentPlan* acquired = nullptr;
  for (uint32_t n = 0; block.AwaitTask(n) > 0; ++n) {
    const auto& task = block.task(n);
    if (task.fold.first && task.gathers_q()) {
      GatherQueries(block, task);
    } else if (task.fold.first) {
      if (task.plan != acquired && launch.segments_on_device() && ElectLane())
        AcquireTensorMap(task.plan->q_map);
      acquired = task.plan;
      LoadQueryBoxes(block, task);
    }
    __syncwarp();
    block.task_ring.Release(n);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Fills a tile from the pages that hold the keys from `key`. A weight of 0 would not cancel a NaN
// in the unused rows of V's last page, so that page is read through a map that ends with the
// sequence.
template <bool kLoadsK, int kKeys, typename Task, int kStages, typename Tile>
ATTND_DEVICE void LoadPages(const Task& task, int key, Ring<kStages>& ring, uint32_t use,
                            Tile& tile) {
  constexpr int kBoxKeys = PagedBoxKeys(kKeys);
  const int kv_len = task.segment.kv_len;
  const int32_t* const pages = task.segment.page_table.RowOf(task.sequence);
  const auto page_of = [&](int key) {
    return key < kv_len ? __ldg(pages + key / kPageTokens) : -1;
  };
  int page = page_of(key);  // This load is on its way while the buffer is still busy.
  // The table's next sector of 32 bytes would otherwise queue behind the tiles.
  if (const int later = key + 8 * kPageTokens; later < kv_len)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(pages + later / kPageTokens));
  Barrier& barrier = ring.AwaitEmpty(use);
  barrier.ArriveExpecting<Tile>();
#pragma unroll 1
  for (int row = 0; row < kKeys; row += kBoxKeys, key += kBoxKeys) {
    if (row > 0) page = page_of(key);
    const CUtensorMap& map = kLoadsK                   ? task.plan->k_map
                             : key + kBoxKeys > kv_len ? task.plan->last_v_map
                                                       : task.plan->v_map;
    barrier.Load(tile, row, map, key % kPageTokens, task.kv_head, page, task.read_once);
  }
}

// Loads every task's tiles of K, or of V. The loader of K runs ahead, and asks for the next task.
template <bool kLoadsK, typename Block, int kStages, typename Tile>
ATTND_DEVICE void LoadTiles(const LaunchPlan& launch, Block& block, Ring<kStages>& ring,
                            Tile (&stages)[kStages]) {
  // The next task is asked for this many tiles ahead. That covers the claim, the look-up and the
  // load of q.
  constexpr int kNoticeTiles = Block::Tiling::kConsumers > 1 && Block::Tiling::kKeys <= 64 ? 6 : 3;
  if (!launch.segments_on_device())
    PrefetchTensorMap(kLoadsK ? launch.inline_segments[0].k_map : launch.inline_segments[0].v_map);
  const CUtensorMap* acquired = nullptr;
  uint32_t use = 0;
  for (uint32_t n = 0; const int steps = block.AwaitTask(n); ++n) {
    const auto& task = block.task(n);
    const bool paged = task.segment.page_table.pages != nullptr;
    const CUtensorMap& map = kLoadsK ? task.plan->k_map : task.plan->v_map;
    if (&map != acquired && launch.segments_on_device()) {
      AcquireTensorMap(map);
      if (!kLoadsK && paged) AcquireTensorMap(task.plan->last_v_map);
    }
    acquired = &map;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++use) {
      if (kLoadsK && step == Max(0, steps - kNoticeTiles)) block.demand.Arrive();
      const int key = task.KeyAt(step);
      Tile& tile = stages[use % kStages];
      if (task.paced && use > 0) ring.AwaitFull(use - 1);
      if (paged) {
        LoadPages<kLoadsK, Block::Tiling::kKeys>(task, key, ring, use, tile);
      } else {
        Barrier& barrier = ring.AwaitEmpty(use);
        barrier.ArriveExpecting<Tile>();
        barrier.Load(tile, 0, map, key, task.kv_head, task.sequence, task.read_once);
      }
    }
  }
}

template <typename Block>
ATTND_DEVICE void Produce(const LaunchPlan& launch, Block& block) {
  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp == 0) {
    ScheduleTasks(launch, block);
  } else if (warp == 1) {
    LoadQueries(launch, block);
  } else if (ElectLane()) {
    if (warp == 2) {
      LoadTiles<true>(launch, block, block.k_ring, block.k);
    } else {
      LoadTiles<false>(launch, block, block.v_ring, block.v);
    }
  }
}

}  // namespace attnd::gpu::sm90
