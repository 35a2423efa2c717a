// A thread of the fused kernel that adds one consumer's dq to the sums in the scratch, by TMA.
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

  // Each turn takes round trips to the L2 cache, which in a row would outlast a step. So the thread
  // looks one step ahead, and asks for that one's count while the present one's sum completes.
  ATTND_DEVICE void Run() {
    Task present = {};
    bool started = false;
    for (uint32_t n = 0; int steps = block_.AwaitItem(n); ++n) {
      const KeyItem& item = block_.items[n];
#pragma unroll 1
      for (KeyItem::Visit visit = item.First(); steps > 0; --steps, visit = item.After(visit)) {
        const Task next = Describe(item, visit);
        if (started) StartAdding(present);
        const uint32_t seen =
            next.wanted > 0 ? Count(*next.count).load(cuda::memory_order_relaxed) : 0;
        PassTurn(present);
        if (seen < next.wanted) AwaitTurn(next);
        if (next.action == Action::kFetch) Fetch(next);
        present = next;
        started = true;
      }
    }
    if (started) StartAdding(present);
    PassTurn(present);
  }

 private:
  using Count = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;
  static constexpr int kBytes = sizeof(Block::dq[0]);

  enum class Action { kNone, kStore, kAdd, kFetch };

  // What one step needs done.
  struct Task {
    Action action;
    uint32_t wanted;  // Its turn has come when the count is this high.
    uint32_t* count;
    float* sums;
  };

  ATTND_DEVICE Task Describe(const KeyItem& item, KeyItem::Visit visit) const {
    if (item.unseen) return {};
    const int index = visit.tile * Block::kConsumers + consumer_;
    const auto [turn, last] = item.TurnAt(visit.tile, Block::kRows, Block::kKeys);
    const Action first = last ? Action::kNone : Action::kStore;
    const Action later = last ? Action::kFetch : Action::kAdd;
    return {.action = turn == 0 ? first : later,
            .wanted = static_cast<uint32_t>(item.deterministic || last ? turn : Min(turn, 1)),
            .count = item.scratch.Count(visit.head, index),
            .sums = item.scratch.Sums(visit.head, 0) + int64_t{index} * (kBytes / sizeof(float))};
  }

  ATTND_DEVICE void StartAdding(const Task& task) {
    namespace ptx = cuda::ptx;
    const float* const buffer = block_.dq[consumer_];
    block_.dq_ready[consumer_].Await(use_++);
    if (task.action == Action::kStore) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, task.sums, buffer, kBytes);
    } else if (task.action == Action::kAdd) {
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
              task.sums),
          "r"(SharedAddress(buffer)), "n"(kBytes)
          : "memory");
    }
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    block_.dq_taken[consumer_].Arrive();
  }

  // A copy that is complete is visible to this thread alone, so the fence must stay. It also
  // acquires the count that was read before it.
  ATTND_DEVICE static void PassTurn(const Task& task) {
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
    cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_device);
    if (task.action == Action::kStore || task.action == Action::kAdd)
      Count(*task.count).fetch_add(1, cuda::memory_order_relaxed);
  }

  ATTND_DEVICE static void AwaitTurn(const Task& task) {
    while (Count(*task.count).load(cuda::memory_order_acquire) < task.wanted) {
    }
  }

  ATTND_DEVICE void Fetch(const Task& task) {
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
    block_.sums_fetched[consumer_].template ArriveExpecting<decltype(Block::dq[0])>();
    block_.sums_fetched[consumer_].Load(block_.dq[consumer_], task.sums);
  }

  Block& block_;
  const int consumer_;
  uint32_t use_ = 0;
};

}  // namespace attnd::gpu::backward
