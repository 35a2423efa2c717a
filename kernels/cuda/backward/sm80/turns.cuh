// The key items that visit a tile of rows add to its sums of dq in turns, in the order of their
// keys. Without `deterministic`, those between the first and the last take any order.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu::backward {

// A block keeps its Turns in shared memory. One thread passes the turns on and another waits for
// them, since each takes a round trip to the L2 cache. The other warps go on meanwhile. So a
// barrier must lie between the block's additions and a call of Take() or Pass(), which all threads
// make.
template <int kKeys>
class Turns {
 public:
  // One thread calls this first.
  ATTND_DEVICE void Init() { held_ = nullptr; }

  // Passes the latest turn on, and waits for that of `visit`.
  ATTND_DEVICE void Take(const KeyItem& item, KeyItem::Visit visit) {
    const int row = visit.tile * kBlockRows;
    const auto count = [&] { return item.scratch.Count(visit.head, item.scratch.BlocksIn(row)); };
    if (threadIdx.x == kPasser) {
      Pass();
      held_ = count();
    } else if (threadIdx.x == kWaiter) {
      const Turn turn = turn_ = item.TurnAt(visit.tile, kBlockRows, kKeys);
      sums_ = item.scratch.Sums(visit.head, row);
      const uint32_t wanted = turn.Awaited(item.deterministic);
      const cuda::atomic_ref<uint32_t, cuda::thread_scope_device> passed(*count());
      while (wanted > 0 && passed.load(cuda::memory_order_acquire) < wanted) {
      }
    }
    __syncwarp();
  }

  ATTND_DEVICE void Pass() const {
    if (threadIdx.x == kPasser && held_ != nullptr)
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(held_) : "memory");
  }

  // These give the turn that was taken, and its sums.
  ATTND_DEVICE Turn turn() const { return turn_; }
  ATTND_DEVICE float* sums() const { return sums_; }

 private:
  static constexpr int kPasser = kWarpSize, kWaiter = 2 * kWarpSize;

  uint32_t* held_;  // This counts the items that have had their turn at the sums.
  float* sums_;
  Turn turn_;
};

}  // namespace attnd::gpu::backward
