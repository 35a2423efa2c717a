// This file defines what the warps of a wide kernel's block share.
//
// A block has 64 slots, and its out alone fills half of the multiprocessor's registers. So the work
// is divided by kind, and not by slots. One warpgroup, the *scorer*, turns q and K into weights.
// Two *averagers* each multiply those weights by one half of V's columns.
//
// A *slab* is 64 columns of a tile, and a *panel* is four slabs. A tile of K or V has a left and a
// right panel. K may have one slab more, which is its *tail*.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"
#include "kernels/cuda/tile/softmax.cuh"
#include "kernels/cuda/tile/steps.cuh"

namespace attnd::gpu::sm90::wide {

inline constexpr int kKeys = 64;
inline constexpr int kSlabColumns = 64, kPanelSlabs = 4, kPanelColumns = kPanelSlabs * kSlabColumns;
inline constexpr int kHalves = 2;  // A tile of K or V has this many panels.
inline constexpr int kTailSlab = kHalves * kPanelSlabs;

// A PanelOrder numbers the panels of one task, in the order in which they pass through the ring.
// That is the order of their use: a tile's left panel of V follows its K, and its right one follows
// the next tile's K. Where v lies in k, the panels of K serve as those of V.
//
// Last come the partial results that the task folds in from the stack, with one panel for each warp
// and level. An averager has no registers with which to wait for them in device memory.
class PanelOrder {
 public:
  // The block's earlier tasks had `first` panels.
  ATTND_DEVICE PanelOrder(const WorkItem& item, int steps, uint32_t first)
      : first_(first),
        steps_(steps),
        key_slabs_(Uniform(Max(kPanelSlabs + 1, CeilDiv(item.segment.head_dim, kSlabColumns)))),
        value_slabs_(Uniform(CeilDiv(item.segment.value_dim, kSlabColumns))),
        shared_(Uniform(ValuesLieInKeys(item.segment))),
        partials_(Uniform(CountOnes(item.fold.folds) * CeilDiv(item.slots, kFragmentRows))) {}

  // K always has both its panels, if need be with a slab of zeros.
  ATTND_DEVICE int key_slabs() const { return key_slabs_; }
  ATTND_DEVICE int value_slabs() const { return value_slabs_; }
  ATTND_DEVICE bool shared() const { return shared_; }
  ATTND_DEVICE bool HasValues(int half) const { return value_slabs_ > half * kPanelSlabs; }

  ATTND_DEVICE uint32_t Keys(int step, int half) const {
    return first_ + step * StepPanels() - (step > 0 ? Late() : 0) + half;
  }
  ATTND_DEVICE uint32_t Values(int step, int half) const {
    if (shared_) return Keys(step, half);
    return Keys(step + 1, 0) + (half == 0 ? -1 : step + 1 < steps_ ? kHalves : 0);
  }
  ATTND_DEVICE int partials() const { return partials_; }
  ATTND_DEVICE uint32_t Partial(int n) const { return first_ + steps_ * StepPanels() + n; }
  ATTND_DEVICE uint32_t end() const { return Partial(partials_); }

 private:
  ATTND_DEVICE int Late() const { return !shared_ && HasValues(1); }
  ATTND_DEVICE int StepPanels() const { return kHalves + !shared_ + Late(); }

  const uint32_t first_;
  const int steps_, key_slabs_, value_slabs_;
  const bool shared_;
  const int partials_;
};

template <typename Element, Variant kScoreVariant>
struct Block {
  using T = Element;
  static constexpr Variant kVariant = kScoreVariant;
  static constexpr int kRows = kWarpgroupRows;
  static constexpr int kThreads = (2 + kHalves) * kWarpgroupSize;
  // The scorer keeps this many slabs of q in its registers, and the others in shared memory.
  static constexpr int kHeldSlabs = 6;

  // The scheduler of sm90/producer.cuh serves this block too, and these are the names that it uses.
  struct Tiling {
    static constexpr int kHeadDim = (kTailSlab + 1) * kSlabColumns;
    static constexpr int kValueDim = kHalves * kPanelColumns;
    static constexpr int kConsumers = 1;
    static constexpr int kKeys = wide::kKeys;
  };
  static constexpr int kTaskSlots = 4;
  static constexpr bool kHasNearPartials = false, kHasPatterns = true;

  struct Task : WorkItem {
    int32_t step_count;
    uint32_t q_use;
    Range unmasked_steps;
    int32_t own_steps[Tiling::kConsumers];
    uint32_t needs;
    const SegmentPlan* plan;
    StepList<kVariant == Variant::kPlain ? 0 : 512> list;

    ATTND_DEVICE int KeyAt(int n) const { return TileAt(list[n].index) * kKeys; }
  };

  // Up to kStages tiles are under way, and tile n has stage n % kStages.
  static constexpr int kStages = 3;
  static constexpr int kPanels = 5;

  using Slab = SharedTile<T, kKeys, kSlabColumns>;
  using Panel = SharedTile<T, kKeys, kPanelColumns>;
  static constexpr int kRowFloats = kPartialHeaderFloats + Tiling::kValueDim;
  union PanelBuffer {
    Panel panel;
    float partials[kFragmentRows * kRowFloats];
  };

  struct Stage {
    Barrier keys[kHalves];    // A panel of K has arrived. The tail comes with the first.
    Barrier inputs[kHalves];  // An averager has its panel of V, and may take the weights.
    Barrier done;             // Both averagers are done with the tile.
    // The earlier tiles' out shrinks by these factors. Each quad of lanes has one pair of rows.
    alignas(8) RowPair factors[kRows / 2];
    Denominator denominators[kRows / 2][2];  // Only a task's last tile has these.
  };

  ATTND_DEVICE void InitBarriers() {
    for (Stage& each : stages) {
      for (int half = 0; half < kHalves; ++half) {
        each.keys[half].Init(1);
        each.inputs[half].Init(kWarpgroupSize + 1);
      }
      each.done.Init(kHalves * kWarpgroupSize);
    }
    for (Barrier& barrier : free_panels) barrier.Init(kHalves * kWarpgroupSize);
    for (Barrier& barrier : loaded_partials) barrier.Init(1);
    task_ring.Init((1 + kHalves) * kWarpgroupSize + 2 * kWarpSize, /*writers=*/kWarpSize);
    demand.Init(1);
    ptx::fence_proxy_async(ptx::space_shared);
  }

  // The block numbers its tasks, its tiles and its panels 0, 1, 2, ...
  ATTND_DEVICE Task& task(uint32_t n) { return tasks[n % kTaskSlots]; }
  ATTND_DEVICE Stage& stage(uint32_t tile) { return stages[tile % kStages]; }
  ATTND_DEVICE static uint32_t PhaseOf(uint32_t tile) { return tile / kStages; }
  ATTND_DEVICE Panel& panel(uint32_t n) { return buffers[n % kPanels].panel; }
  ATTND_DEVICE auto& partials(uint32_t n) { return buffers[n % kPanels].partials; }

  // Returns the slab that first holds a tile's tail, and then its weights.
  ATTND_DEVICE Slab& slab(uint32_t tile) { return slabs[tile % kStages]; }

  // Returns the task's number of steps, which is 0 when there are no more tasks.
  ATTND_DEVICE int AwaitTask(uint32_t n) {
    task_ring.AwaitFull(n);
    return task(n).step_count;
  }

  // The warpgroup that reads a panel last frees it alone. Both averagers free partial results.
  ATTND_DEVICE void ReleasePanel(uint32_t n) { free_panels[n % kPanels].Arrive(kHalves); }
  ATTND_DEVICE void ReleasePartials(uint32_t n) { free_panels[n % kPanels].Arrive(); }
  ATTND_DEVICE void AwaitFreePanel(uint32_t n) { free_panels[n % kPanels].Await(n / kPanels - 1); }

  PanelBuffer buffers[kPanels];
  Slab slabs[kStages];
  SharedTile<T, kRows, Tiling::kHeadDim - kHeldSlabs * kSlabColumns> q;
  Stage stages[kStages];
  Task tasks[kTaskSlots];

  Ring<kTaskSlots> task_ring;
  Barrier free_panels[kPanels];
  Barrier loaded_partials[kPanels];  // The block's loads of partial results take these in turn.
  Barrier demand;
};

// Returns a warp's first slot. The same warp of the scorer and of each averager has the same slots.
ATTND_DEVICE int WarpSlot() { return Uniform(threadIdx.x / kWarpSize % 4) * kFragmentRows; }

// Returns which pair of rows this lane has, among those of the block.
ATTND_DEVICE int LanePair() { return threadIdx.x % kWarpgroupSize / 4; }

}  // namespace attnd::gpu::sm90::wide
