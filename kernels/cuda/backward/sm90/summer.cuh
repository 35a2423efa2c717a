// A summer is a thread of the fused kernel. It adds one consumer's dq to the sums in the scratch,
// by TMA. A wide consumer adds to them itself, and its summer only keeps its turns.
//
// The items that visit a block of sums take turns in the order of their keys, which makes the sum
// deterministic. The first stores instead of adding, so the sums are never cleared. The last
// fetches them instead, and its consumer writes dq. Without `deterministic`, those between take any
// order.
#pragma once

#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>

#include "kernels/cuda/backward/sm90/block.cuh"

namespace attnd::gpu::backward {

template <typename Block>
class Summer {
 public:
  ATTND_DEVICE Summer(Block& block, int consumer) : block_(block), consumer_(consumer) {}

  ATTND_DEVICE void Run() {
    for (uint32_t n = 0; int steps = block_.AwaitItem(n); ++n) {
      const KeyItem& item = block_.items[n];
#pragma unroll 1
      for (KeyItem::Visit visit = item.First(); steps > 0; --steps, visit = item.After(visit))
        Step(item, visit);
    }
    PassAndAwait(nullptr, 0);
  }

 private:
  using Count = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

  ATTND_DEVICE void Step(const KeyItem& item, KeyItem::Visit visit) {
    const int index = visit.tile * Block::kSumBlocks + Block::FirstSumBlock(consumer_);
    uint32_t* const count = item.scratch.Count(visit.head, index);
    const Turn turn = item.TurnAt(visit.tile, Block::kRows, Block::kKeys);
    PassAndAwait(count, item.unseen ? 0 : turn.Awaited(item.deterministic));
    const bool adds = !turn.last && !item.unseen;
    if constexpr (Block::kWide) {
      block_.sums_ready[consumer_].Arrive();
      block_.dq_ready[consumer_].Await(use_++);
    } else {
      Move(item.scratch.Sums(visit.head, 0) + int64_t{index} * kBlockRows * kBlockRows, turn, adds);
    }
    if (adds) to_pass_ = count;
  }

  // Fetches the sums into the consumer's buffer, or adds that buffer to them.
  ATTND_DEVICE void Move(float* sums, Turn turn, bool adds) {
    namespace ptx = cuda::ptx;
    auto& buffer = block_.buffers.dq[consumer_];
    if (turn.last && turn.number > 0) {
      ptx::fence_proxy_async(ptx::space_global);
      block_.sums_ready[consumer_].template ArriveExpecting<decltype(buffer)>();
      block_.sums_ready[consumer_].Load(buffer, sums);
    }
    block_.dq_ready[consumer_].Await(use_++);
    if (adds && turn.number == 0) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, sums, buffer, sizeof(buffer));
    } else if (adds) {
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
          "r"(SharedAddress(buffer)), "n"(sizeof(buffer))
          : "memory");
    }
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    block_.dq_taken[consumer_].Arrive();
  }

  // Passes the previous step's turn on, and waits for this one's. Each takes round trips to the L2
  // cache, which in a row would outlast a step. So they overlap, and one fence serves both. It
  // has to stay: a copy that is complete is visible to this thread alone.
  ATTND_DEVICE void PassAndAwait(uint32_t* count, uint32_t wanted) {
    const auto load = [&](cuda::memory_order order) { return Count(*count).load(order); };
    const uint32_t seen = wanted > 0 ? load(cuda::memory_order_relaxed) : 0;
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
    cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_device);
    if (to_pass_ != nullptr) Count(*to_pass_).fetch_add(1, cuda::memory_order_relaxed);
    to_pass_ = nullptr;
    if (seen >= wanted) return;
    while (load(cuda::memory_order_acquire) < wanted) {
    }
  }

  Block& block_;
  const int consumer_;
  uint32_t use_ = 0;
  uint32_t* to_pass_ = nullptr;  // This is the count of the sums that the previous step added to.
};

}  // namespace attnd::gpu::backward
