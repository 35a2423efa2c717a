// The producer warpgroup keeps the consumers fed, and each of its warps has one job. The scheduler
// claims items, and hands their splits out as tasks. The other three load q, K and V.
#pragma once

#include <cstdint>

#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/tile_loader.cuh"
#include "kernels/cuda/tile/scores.cuh"

namespace attnd::gpu::sm90 {

// The warp fills in a task whose layout is in place.
template <typename Block>
ATTND_DEVICE void DescribeTask(typename Block::Task& task, int index, int split) {
  constexpr int kKeys = Block::Tiling::kKeys;
  if (Lane() == 0) {
    task.Locate(index, task.block_slots);
    task.SelectSplit(split, kKeys);
  }
  __syncwarp();
  // This kernel may have started before the one that writes the summaries has ended.
  if constexpr (Block::kVariant != Variant::kPlain)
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
  if constexpr (Block::kVariant == Variant::kMasked) task.needs = Needs::OfMasked(task);
}

// Brings the partial results that the task will fold in back into the L2 cache. The keys that have
// passed since they were stored may have pushed them out. Lane n takes level n of the stack.
template <typename Block>
ATTND_DEVICE void PrefetchStack(const LaunchPlan& launch, const typename Block::Task& task) {
  constexpr int kRowFloats = LanePartial<Block::Tiling::kValueDim>::kRowFloats;
  if (Lane() < Block::kHasNearPartials || (task.fold.folds >> Lane() & 1) == 0) return;
  const int rows = CeilDiv(task.slots, kStackGroupRows) * kStackGroupRows;
  const float* const stack = launch.stacks + int64_t{launch.stack_floats} * blockIdx.x;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(stack + Lane() * Block::kRows *
                                                                              kRowFloats),
               "r"(rows * kRowFloats * int{sizeof(float)}));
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
      if (n < Block::kTaskSlots || task.plan != plan)
        CopyLayout<Block::kHasPatterns>(*plan, task, Lane(), kWarpSize);
      __syncwarp();
      if (Lane() == 0) {
        task.plan = plan;
        task.q_use = q_use;
      }
      DescribeTask<Block>(task, index, split);
      last = task.fold.last;
      block.task_ring.Fill(n);
      block.demand.Await(n);
      if constexpr (Block::Tiling::kConsumers > 1) PrefetchStack<Block>(launch, task);
    }
    if (!launch.short_items) claimed = claim();
    index = gridDim.x + Uniform(claimed);
  }
  block.task_ring.AwaitEmpty(n);
  if (Lane() == 0) block.task(n).step_count = 0;
  block.task_ring.Fill(n);
}

// Loads q for an item in which each consumer's slots are a box that TMA can copy. The map of q has
// its heads before its tokens, which is the order of the slots.
template <typename Block>
ATTND_DEVICE void LoadQueryBoxes(Block& block, const typename Block::Task& task) {
  using Tiling = typename Block::Tiling;
  const auto has_slots = [&](int consumer) { return consumer * kConsumerSlots < task.slots; };
  const auto row = [&](int consumer) { return task.QueryOf(consumer * kConsumerSlots).row; };
  if (!Tiling::kQInRegisters && task.q_use >= Tiling::kQStages && ElectLane()) {
    // The buffers stay busy until the last moment, so bring the rows as near as they can come.
#pragma unroll 1
    for (int consumer = 0; has_slots(consumer); ++consumer)
      Prefetch<typename Block::QTile>(task.plan->q_map, task.head, row(consumer), task.sequence);
  }
#pragma unroll 1
  for (int consumer = 0; consumer < Tiling::kConsumers; ++consumer) {
    __syncwarp();
    Barrier& barrier = block.q_rings[consumer].AwaitEmpty(task.q_use);
    if (has_slots(consumer) && ElectLane()) {
      barrier.ArriveAndLoad(block.q[task.q_use % Tiling::kQStages][consumer], task.plan->q_map,
                            task.head, row(consumer), task.sequence);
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
  if (!launch.segments_on_device() && !launch.inline_segments[0].gathers_q())
    PrefetchTensorMap(launch.inline_segments[0].q_map);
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

// Gives each warp its job. `load_k` and `load_v` load the tiles of every task.
template <typename Block, typename LoadK, typename LoadV>
ATTND_DEVICE void Produce(const LaunchPlan& launch, Block& block, LoadK load_k, LoadV load_v) {
  const int warp = Uniform(threadIdx.x / kWarpSize);
  // Four branches in a row would become a table of jumps, which is slow to read from a cold cache.
  if (warp < 2) {
    if (warp == 0) {
      ScheduleTasks(launch, block);
    } else {
      LoadQueries(launch, block);
    }
  } else if (warp == 2) {
    load_k();
  } else {
    load_v();
  }
}

}  // namespace attnd::gpu::sm90
