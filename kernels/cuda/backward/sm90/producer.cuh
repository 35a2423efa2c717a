// Two threads of the fused kernel feed its consumers. One claims items and loads their K and V. The
// other loads the rows.
#pragma once

#include <cstdint>

#include "kernels/cuda/backward/sm90/block.cuh"

namespace attnd::gpu::backward {

// Even a block's first item is claimed. An item waits for earlier ones, so those must belong to
// blocks that are running, and other kernels may keep some of the grid from starting.
template <typename Block>
ATTND_DEVICE void ScheduleKeys(const Launch& launch, Block& block) {
  uint32_t n = 0;
  for (;; ++n) {
    // Each block makes one claim in vain, so the last claim of the launch wraps the counter to 0.
    const uint32_t index = atomicInc(launch.claimed_items, launch.item_count + gridDim.x - 1);
    if (index >= launch.item_count) break;
    const Plan* previous = n > 0 ? block.items[n - 1].plan : nullptr;
    const Plan& plan = FindSegment(launch, index, previous);
    if (&plan != previous && launch.segments_on_device()) {
      sm90::AcquireTensorMap(plan.k_map);
      sm90::AcquireTensorMap(plan.v_map);
    }
    KeyItem& item = block.items[n];
    DescribeKeys(plan, index - plan.items.begin, Block::kRows, Block::kKeys, item);
    block.items.Publish(n);
    const int key = item.keys().begin;
    if constexpr (Block::kKeyStages == 1)
      sm90::Prefetch<typename Block::KeyTile>(plan.k_map, key, item.kv_head, item.sequence);
    sm90::Prefetch<typename Block::ValueTile>(plan.v_map, key, item.kv_head, item.sequence);
    block.k_ring.AwaitEmpty(n).ArriveAndLoad(block.k[n % Block::kKeyStages], plan.k_map, key,
                                             item.kv_head, item.sequence);
    block.v_ring.AwaitEmpty(n).ArriveAndLoad(block.v, plan.v_map, key, item.kv_head, item.sequence);
    block.items.AwaitDemand(n);
  }
  block.items[n].steps = 0;
  block.items.Publish(n);
}

template <typename Block>
ATTND_DEVICE void LoadRows(const Launch& launch, Block& block) {
  const Plan* acquired = nullptr;
  uint32_t use = 0;
  for (uint32_t n = 0; const int steps = block.AwaitItem(n); ++n) {
    const KeyItem& item = block.items[n];
    if (item.plan != acquired && launch.segments_on_device()) {
      sm90::AcquireTensorMap(item.plan->q_map);
      sm90::AcquireTensorMap(item.plan->dout_map);
    }
    acquired = item.plan;
    const auto unmasked_for = [&](int consumer) {
      constexpr int kOwnKeys = Block::kWide ? Block::kKeys : sm90::kWarpgroupRows;
      const int key = item.keys().begin + (Block::kWide ? 0 : consumer * kOwnKeys);
      return item.UnmaskedTiles({key, key + kOwnKeys}, Block::kRows);
    };
    const Range unmasked[] = {unmasked_for(0), unmasked_for(1)};
    KeyItem::Visit visit = item.First();
#pragma unroll 1
    for (int left = steps; left > 0; --left, ++use, visit = item.After(visit)) {
      // The next item is asked for only now. An item that is claimed and not begun keeps those
      // after it from their turns.
      if (left == 1) block.items.Demand();
      const int row = visit.tile * Block::kRows, stage = use % Block::kStages;
      const Turn turn = item.TurnAt(visit.tile, Block::kRows, Block::kKeys);
      const Dropout& dropout = item.plan->segment.scoring.dropout;
      const HeadCodes codes =
          Block::kDropout ? dropout.CodesOf(item.sequence, visit.head) : HeadCodes{};
      sm90::Barrier& barrier = block.q_ring.AwaitEmpty(use);
      auto& step = block.steps[stage];
      step.visit = visit;
      step.turn = turn;
      if constexpr (Block::kDropout) block.dropouts[stage] = {dropout, codes};
#pragma unroll
      for (int c = 0; c < Block::kConsumers; ++c)
        step.masked[c] = !unmasked[c].contains(visit.tile);
      barrier
          .ArriveExpecting<typename Block::RowTile, decltype(step.offset), decltype(step.delta)>();
      barrier.Load(block.q[stage], 0, item.plan->q_map, row, visit.head, item.sequence);
      barrier.Load(step.offset, item.scratch.Terms(visit.head, Term::kOffset) + row);
      barrier.Load(step.delta, item.scratch.Terms(visit.head, Term::kDelta) + row);
      block.dout_ring.AwaitEmpty(use).ArriveAndLoad(block.dout[use % Block::kDoutStages],
                                                    item.plan->dout_map, row, visit.head,
                                                    item.sequence);
    }
  }
}

}  // namespace attnd::gpu::backward
