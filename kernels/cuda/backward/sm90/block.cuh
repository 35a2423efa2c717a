// This file defines what the warps of the fused kernel share: its shape, and its shared memory.
#pragma once

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"

namespace attnd::gpu::backward {

template <typename Element, int kHeadDim, Variant kVariant>
struct FusedBlock {
  using T = Element;
  static constexpr int kDim = kHeadDim;
  static constexpr bool kDropout = kVariant == Variant::kDropout;
  static constexpr int kConsumers = 2;  // Each consumer has 64 keys.
  static constexpr int kKeys = kConsumers * sm90::kWarpgroupRows;
  // A step has this many rows. Its dq is then one block of sums for each consumer, and dk, dv, P
  // and dP take 192 registers.
  static constexpr int kRows = kConsumers * kBlockRows * kBlockRows / kDim;
  static constexpr int kThreads = (1 + kConsumers) * sm90::kWarpgroupSize;
  static constexpr int kStages = 2;

  using KeyTile = SharedTile<T, kKeys, kDim>;
  using RowTile = SharedTile<T, kRows, kDim>;

  // A Step holds what a consumer needs to know of a step. The consumer has no registers to spare
  // for working that out.
  struct alignas(16) Step {
    float offset[kRows], delta[kRows];
    KeyItem::Visit visit;
    Turn turn;
    bool masked[kConsumers];
  };

  struct StepDropout {
    Dropout options;
    HeadCodes codes;
  };

  // Item n + 2 is written once the consumers have reached item n, and by then the summers have
  // reached item n - 2. So these slots need no barrier to say that one is free.
  static constexpr int kItemSlots = 5;

  ATTND_DEVICE void InitBarriers() {
    k_ring.Init(kConsumers * sm90::kWarpgroupSize);
    v_ring.Init(kConsumers * sm90::kWarpgroupSize);
    q_ring.Init(kConsumers * sm90::kWarpgroupSize);
    dout_ring.Init(kConsumers * sm90::kWarpgroupSize);
    ds_ready.Init(kConsumers * sm90::kWarpgroupSize);
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      dq_ready[consumer].Init(sm90::kWarpgroupSize);
      dq_taken[consumer].Init(1);
      sums_fetched[consumer].Init(1);
    }
    items.Init();
    cuda::ptx::fence_proxy_async();
  }

  // Returns the item's number of steps, which is 0 when there are no more items.
  ATTND_DEVICE int AwaitItem(uint32_t n) { return items.Await(n).steps; }

  KeyTile k[2];  // K is needed to an item's very end, so the next item's K needs room of its own.
  KeyTile v;
  RowTile q[kStages], dout[kStages];
  // Step n + 2 writes where step n did, after both consumers have arrived at ds_ready for n + 1.
  SharedTile<T, kKeys, kRows> ds[2];
  float dq[kConsumers][kBlockRows * kBlockRows];
  Step steps[kStages];  // These arrive with q.
  sm90::ItemQueue<KeyItem, kItemSlots> items;

  sm90::Ring<2> k_ring;
  sm90::Ring<1> v_ring;
  sm90::Ring<kStages> q_ring, dout_ring;
  sm90::Barrier ds_ready;
  // In each step, dq_ready says that a consumer is done with its `dq` buffer. dq_taken then says
  // that its summer is.
  sm90::Barrier dq_ready[kConsumers], dq_taken[kConsumers];
  // On a last turn, this says that the buffer holds the sums so far.
  sm90::Barrier sums_fetched[kConsumers];

  StepDropout dropouts[kStages];  // With kDropout, these arrive with `steps`.
};

}  // namespace attnd::gpu::backward
