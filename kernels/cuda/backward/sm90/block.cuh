// This file defines what the warps of the fused kernel share: its shape, and its shared memory.
#pragma once

#include <type_traits>

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"

namespace attnd::gpu::backward {

template <typename Element, int kHeadDim, int kValueColumns, Variant kVariant>
struct FusedBlock {
  using T = Element;
  static constexpr int kDim = kHeadDim, kValueDim = kValueColumns;
  static constexpr bool kDropout = kVariant == Variant::kDropout;
  static constexpr int kConsumers = 2;
  // Each consumer has 64 keys, unless this is set; see wide_consumer.cuh.
  static constexpr bool kWide = kDim > kMaxPairedDim;
  // With so many keys in an item and rows in a step, a consumer's products take about 192
  // registers.
  static constexpr int kKeys = !kWide ? 128 : kDim <= 192 ? 96 : 80;
  static constexpr int kRows = kDim == 64 ? 128 : 64;
  // A step's dq makes this many blocks of sums.
  static constexpr int kSumBlocks = kRows * kDim / (kBlockRows * kBlockRows);
  static constexpr int kThreads = (1 + kConsumers) * sm90::kWarpgroupSize;
  static constexpr int kStages = 2, kDoutStages = kDim <= 192 ? 2 : 1;
  // K is needed to an item's very end, so the next item's K has its own room where there is any.
  static constexpr int kKeyStages = kWide ? 1 : 2;

  static_assert(!(kWide && kDropout));

  using KeyTile = SharedTile<T, kKeys, kDim>;
  using ValueTile = SharedTile<T, kKeys, kValueDim>;
  using RowTile = SharedTile<T, kRows, kDim>;
  using ScoreTile = SharedTile<T, kKeys, kRows>;

  // Each consumer has the blocks of sums from its first to the next consumer's first.
  ATTND_HOST_DEVICE static constexpr int FirstSumBlock(int consumer) {
    return consumer * kSumBlocks / kConsumers;
  }

  // A Step holds what a consumer needs to know of a step. The consumer has no registers to spare
  // for working that out.
  struct alignas(16) Step {
    float offset[kRows], delta[kRows];
    KeyItem::Visit visit;
    Turn turn;
    bool masked[kConsumers];
  };

  struct NarrowBuffers {
    // Step n + 2 writes where step n did, after both consumers have arrived at ds_ready for n + 1.
    ScoreTile ds[2];
    float dq[kConsumers][kBlockRows * kBlockRows];
  };
  struct WideBuffers {
    ScoreTile p, ds;
  };

  struct StepDropout {
    Dropout options;
    HeadCodes codes;
  };

  // Item n + 2 is written once the consumers have reached item n, and by then the summers have
  // reached item n - 2. So these slots need no barrier to say that one is free.
  static constexpr int kItemSlots = 5;

  ATTND_DEVICE void InitBarriers() {
    constexpr int kScorers = (kWide ? 1 : kConsumers) * sm90::kWarpgroupSize;  // They compute dS.
    k_ring.Init(kConsumers * sm90::kWarpgroupSize);
    v_ring.Init(kScorers);
    q_ring.Init(kConsumers * sm90::kWarpgroupSize);
    dout_ring.Init(kConsumers * sm90::kWarpgroupSize);
    ds_ready.Init(kScorers);
    p_ready.Init(sm90::kWarpgroupSize);
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      dq_ready[consumer].Init(sm90::kWarpgroupSize);
      dq_taken[consumer].Init(1);
      sums_ready[consumer].Init(1);
    }
    items.Init();
    cuda::ptx::fence_proxy_async();
  }

  // Returns the item's number of steps, which is 0 when there are no more items.
  ATTND_DEVICE int AwaitItem(uint32_t n) { return items.Await(n).steps; }

  KeyTile k[kKeyStages];
  ValueTile v;
  RowTile q[kStages];
  SharedTile<T, kRows, kValueDim> dout[kDoutStages];
  std::conditional_t<kWide, WideBuffers, NarrowBuffers> buffers;
  Step steps[kStages];  // These arrive with q.
  sm90::ItemQueue<KeyItem, kItemSlots> items;

  sm90::Ring<kKeyStages> k_ring;
  sm90::Ring<1> v_ring;
  sm90::Ring<kStages> q_ring;
  sm90::Ring<kDoutStages> dout_ring;
  sm90::Barrier p_ready, ds_ready;
  // In each step, dq_ready says that a consumer is done with its dq. With a `dq` buffer, dq_taken
  // then says that its summer is.
  sm90::Barrier dq_ready[kConsumers], dq_taken[kConsumers];
  // On a last turn, this says that the buffer holds the sums so far. To a wide consumer, it says in
  // each step that its turn has come.
  sm90::Barrier sums_ready[kConsumers];

  StepDropout dropouts[kStages];  // With kDropout, these arrive with `steps`.
};

// Lets wgmma and TMA read what this thread has stored in shared memory.
ATTND_DEVICE void FenceStores() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

}  // namespace attnd::gpu::backward
