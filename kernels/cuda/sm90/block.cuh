// This file defines what the warps of one thread block share: its shape, and its shared memory.
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/bias_buffer.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/tile/partial.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"
#include "kernels/cuda/tile/steps.cuh"

namespace attnd::gpu::sm90 {

// QLocation says where a warp keeps its rows of q during an item. With a second buffer or with the
// registers, the next item's q can load early.
enum class QLocation { kShared, kSharedTwice, kRegisters };

template <int kD, int kDv, int kWarpgroups, int kTileKeys, int kRingStages, QLocation kQ,
          int kResident = 1>
struct Tiling {
  static constexpr int kHeadDim = kD;
  static constexpr int kValueDim = kDv;
  static constexpr int kConsumers = kWarpgroups;  // Each consumer has 64 rows.
  static constexpr int kBlocks = kResident;       // This many blocks share one multiprocessor.
  static constexpr int kKeys = kTileKeys;
  // The ring of K and the ring of V each have this many stages.
  static constexpr int kStages = kRingStages;
  static constexpr int kQStages = kQ == QLocation::kSharedTwice ? 2 : 1;
  static constexpr bool kQInRegisters = kQ == QLocation::kRegisters;

  // The kernels for FP8 replace some of these.
  using Item = WorkItem;
  template <typename T, int kRows>
  using KeyTile = SharedTile<T, kRows, kD>;  // This holds rows of q or of K.
  template <typename T>
  using ValueTile = SharedTile<T, kKeys, kDv>;
  static constexpr int kOtherBytes = 0;  // This much shared memory lies beside the Block.
};

// Returns a consumer warp's first slot within an item. The producer has the block's first four
// warps.
ATTND_DEVICE int WarpSlot() { return Uniform(threadIdx.x / kWarpSize - 4) * kFragmentRows; }

template <typename Element, Variant kScoreVariant, typename Sizes>
struct Block {
  using T = Element;
  using Tiling = Sizes;
  static constexpr Variant kVariant = kScoreVariant;
  static constexpr int kRows = Tiling::kConsumers * kWarpgroupRows;
  static constexpr int kThreads = (1 + Tiling::kConsumers) * kWarpgroupSize;

  using QTile = typename Tiling::template KeyTile<T, kWarpgroupRows>;
  using KTile = typename Tiling::template KeyTile<T, Tiling::kKeys>;
  using VTile = typename Tiling::template ValueTile<T>;

  // A Task is one split of an item, as the scheduler hands it to all other warps. The scheduler
  // works out all that it can, since whatever a consumer waits for, the tensor cores wait for too.
  struct Task : Tiling::Item {
    int32_t step_count;  // The list leaves this many steps. It is 0 when there are no more tasks.
    uint32_t q_use;      // This counts the block's items.
    Range unmasked_steps;
    int32_t own_steps[Tiling::kConsumers];  // This many of the steps matter to each consumer.
    uint32_t needs;
    const SegmentPlan* plan;
    StepList<kVariant == Variant::kPlain ? 0 : 1024> list;

    ATTND_DEVICE int KeyAt(int n) const { return this->TileAt(list[n].index) * Tiling::kKeys; }
  };

  // A consumer holds two tasks. The other slots let the loads run ahead where tasks are short.
  static constexpr int kTaskSlots = Tiling::kHeadDim <= 64 ? 8 : 4;
  static constexpr bool kHasPatterns = kVariant != Variant::kPlain;
  using Tasks = ItemArray<Task, kTaskSlots, kHasPatterns>;

  // CUDA keeps 1 KiB for each block.
  static constexpr int kSharedBytes = (kMaxHopperSharedBytes + 1024) / Tiling::kBlocks - 1024;

  using NearChunks = typename NearPartials<Tiling::kValueDim>::Chunks;
  static constexpr int kWarps = kRows / kFragmentRows;
  using BiasBuffers =
      std::conditional_t<kVariant == Variant::kGeneral, BiasBuffer<Tiling::kKeys>[kWarps], char>;
  static constexpr int kUsedBytes = sizeof(QTile) * Tiling::kQStages * Tiling::kConsumers +
                                    (sizeof(KTile) + sizeof(VTile)) * Tiling::kStages +
                                    sizeof(Tasks) + sizeof(BiasBuffers) +
                                    /*barriers and padding*/ 256;
  static constexpr int kFreeBytes = kSharedBytes - kUsedBytes - Tiling::kOtherBytes;
  static constexpr bool kHasNearPartials = kFreeBytes >= int{sizeof(NearChunks) * kWarps};
  // A few more bytes in a Task would cost the most common kernel its near partials.
  static_assert(kHasNearPartials || kVariant != Variant::kPlain || Tiling::kHeadDim != 128 ||
                Tiling::kConsumers == 1 || Tiling::kOtherBytes > 0 || Tiling::kValueDim != 128);
  // Only a block with one consumer expects few slots.
  using SpareRow = float[LanePartial<Tiling::kValueDim>::kRowFloats];
  static constexpr int kSpareRows = Tiling::kConsumers > 1
                                        ? 0
                                        : (kFreeBytes -
                                           kHasNearPartials * sizeof(NearChunks) * kWarps) /
                                              1024 * 1024 / sizeof(SpareRow);
  using Near =
      std::conditional_t<kHasNearPartials, NearPartials<Tiling::kValueDim>, NoNearPartials>;

  // Returns the NearPartials of the warp whose first slot is `slot`.
  ATTND_DEVICE Near NearPartialsOf(int slot) {
    if constexpr (kHasNearPartials) {
      return Near(near_partials[slot / kFragmentRows]);
    } else {
      return {};
    }
  }

  ATTND_DEVICE auto& BiasOf(int slot) { return bias_buffers[slot / kFragmentRows]; }

  ATTND_DEVICE void InitBarriers(int tile_writers = 1) {
    for (auto& ring : q_rings) ring.Init(kWarpgroupSize, /*writers=*/kWarpSize);
    k_ring.Init(Tiling::kConsumers * kWarpgroupSize, tile_writers);
    v_ring.Init(Tiling::kConsumers * kWarpgroupSize, tile_writers);
    // The loaders of K and V are done with a task before the consumers can be.
    task_ring.Init(Tiling::kConsumers * kWarpgroupSize + kWarpSize, /*writers=*/kWarpSize);
    demand.Init(1);
    ptx::fence_proxy_async(ptx::space_shared);
  }

  // The block's tasks are numbered 0, 1, 2, ...
  ATTND_DEVICE Task& task(uint32_t n) { return tasks[n % kTaskSlots]; }

  // Returns the task's number of steps, which is 0 when there are no more tasks.
  ATTND_DEVICE int AwaitTask(uint32_t n) {
    task_ring.AwaitFull(n);
    return task(n).step_count;
  }

  QTile q[Tiling::kQStages][Tiling::kConsumers];
  KTile k[Tiling::kStages];
  VTile v[Tiling::kStages];
  std::conditional_t<kHasNearPartials, NearChunks[kWarps], char> near_partials;
  alignas(16) std::conditional_t<kSpareRows != 0, SpareRow[Max(1, kSpareRows)], char> spare_rows;
  BiasBuffers bias_buffers;
  Tasks tasks;

  Ring<kTaskSlots> task_ring;
  Ring<Tiling::kQStages> q_rings[Tiling::kConsumers];
  Ring<Tiling::kStages> k_ring, v_ring;
  // This completes a phase when a task's loads are nearly all issued. The scheduler claims the next
  // item no sooner, which keeps the blocks balanced.
  Barrier demand;
};

}  // namespace attnd::gpu::sm90
