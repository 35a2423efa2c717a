// The threads of the fused kernel that add each step's dq to the sums in the scratch, by TMA.
//
// The items that visit a tile of rows take turns in the order of their keys, which makes the sum
// deterministic. The first stores instead of adding, so the sums are never cleared. Without
// `deterministic`, the others wait for that one alone.
#pragma once

#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>

#include "kernels/cuda/backward/sm90/block.cuh"

namespace attnd::gpu::backward {

template <typename Block>
ATTND_DEVICE void SumStep(Block& block, const KeyItem& item, KeyItem::Visit visit, uint32_t use) {
  namespace ptx = cuda::ptx;
  const uint32_t turn = item.TurnAt(visit.tile, Block::kRows, Block::kKeys);
  const cuda::atomic_ref<uint32_t, cuda::thread_scope_device> turns(
      *item.scratch.Turn(visit.head, visit.tile));
  if (!item.unseen && turn > 0) {
    const uint32_t wanted = item.deterministic ? turn : 1;
    while (turns.load(cuda::memory_order_acquire) < wanted) {
    }
    ptx::fence_proxy_async(ptx::space_global);
  }

  float* to = item.scratch.Sums(visit.head, visit.tile * Block::kRows);
#pragma unroll
  for (int consumer = 0; consumer < Block::kConsumers; ++consumer, to += kBlockRows * kBlockRows) {
    const auto& from = block.dq[consumer];
    block.dq_ready[consumer][use % Block::kSummers].Await(use / Block::kSummers);
    if (item.unseen) {
    } else if (turn == 0) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, to, from, sizeof(from));
    } else {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                   "r"(SharedAddress(from)), "n"(sizeof(from))
                   : "memory");
    }
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    block.dq_taken[consumer].Arrive();
  }

  if (item.unseen || (turn > 0 && !item.deterministic)) return;
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
  ptx::fence_proxy_async(ptx::space_global);
  turns.store(turn + 1, cuda::memory_order_release);
}

// A step's round trips to the L2 cache can outlast it, so the summers take every other step.
template <typename Block>
ATTND_DEVICE void SumSteps(Block& block, int summer) {
  uint32_t use = 0;
  for (uint32_t n = 0; int steps = block.AwaitItem(n); ++n) {
    const KeyItem& item = block.items[n];
#pragma unroll 1
    for (KeyItem::Visit visit = item.First(); steps > 0; --steps, ++use, visit = item.After(visit)) {
      if (use % Block::kSummers == summer) SumStep(block, item, visit, use);
    }
  }
}

}  // namespace attnd::gpu::backward
