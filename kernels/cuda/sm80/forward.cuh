// This is the portable forward kernel, for sm_80 and later. A block takes one work item at a time.
// Each of its warps owns whole slots, so warps share K and V but never exchange results.
#pragma once

#include <type_traits>

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm80/fp8_copy.cuh"
#include "kernels/cuda/sm80/math.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/scores.cuh"
#include "kernels/cuda/tile/softmax.cuh"
#include "kernels/cuda/tile/steps.cuh"

namespace attnd::gpu::sm80 {

// A Block is the state of one thread block, and lives in shared memory. With kFp8, K and V lie in
// pages of FP8.
template <typename T, Variant kVariant, typename Tiling, bool kFp8>
class Block {
 public:
  static constexpr int kWarpRows = Tiling::kFragments * kFragmentRows;
  static constexpr int kRows = Tiling::kWarps * kWarpRows;
  static constexpr int kThreads = Tiling::kWarps * kWarpSize;

  // There is a block for each item, unless the blocks need stacks. Then they claim items in turn.
  ATTND_DEVICE void Run(const LaunchPlan& launch) {
    for (uint32_t index = blockIdx.x; index < launch.item_count; index = next_item_) {
      const SegmentPlan& plan = FindSegment(launch, index);
      CopyLayout(plan, item_, threadIdx.x, kThreads);
      if (kGeneral && threadIdx.x == 0) plan_ = &plan;
      __syncthreads();
      if (threadIdx.x == 0) Describe(index);
      __syncthreads();
      AttendToRun(launch);
      if (gridDim.x == launch.item_count) return;
      if (threadIdx.x == 0)
        next_item_ = gridDim.x + atomicInc(launch.claimed_items, launch.item_count - 1);
      __syncthreads();
    }
  }

 private:
  using Math = MathFor<T, Tiling>;
  static constexpr int kFragments = Tiling::kFragments;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  // The widest float32 tiles leave little shared memory.
  static constexpr int kListedSteps = sizeof(T) * Tiling::kHeadDim <= 512 ? 384 : 320;
  // Merely asking for pages in each step costs the plain kernels up to 7%.
  using Source = std::conditional_t<kFp8, Fp8Source, TileSource<T, kThreads, /*kPages=*/kGeneral>>;
  struct NoRegisters {};
  using TileCopy =
      std::conditional_t<kFp8, Fp8Copy<kThreads, Tiling::kKeys, Tiling::kHeadDim>, NoRegisters>;

  ATTND_DEVICE static int WarpRow() { return Uniform(threadIdx.x / kWarpSize) * kWarpRows; }

  ATTND_DEVICE void Describe(int index) {
    const Segment& s = item_.segment;
    item_.Locate(index, kRows);
    if constexpr (kFp8) {
      k_source_ = Source::Of(s, s.k, s.k_scales(), s.head_dim, item_.sequence, item_.kv_head);
      v_source_ = Source::Of(s, s.v, s.v_scales(), s.value_dim, item_.sequence, item_.kv_head);
    } else {
      k_source_ = Source::Keys(s, s.k, s.head_dim, item_.sequence, item_.kv_head);
      v_source_ = Source::Keys(s, s.v, s.value_dim, item_.sequence, item_.kv_head);
    }
  }

  template <typename Tile>
  ATTND_DEVICE void Start(TileCopy& copy, const Source& source, Tile& tile, int key) const {
    if constexpr (kFp8) {
      copy.Start(item_.segment, source, key);
    } else {
      source.StartCopy(tile, key);
    }
  }

  // Waits until the whole block has filled `tile`. Without `started`, it only waits for the block.
  template <typename Tile>
  ATTND_DEVICE static void Await(const TileCopy& copy, Tile& tile, bool started = true) {
    if constexpr (kFp8) {
      if (started) copy.Finish(tile);
    }
    AwaitCopies();
  }

  ATTND_DEVICE void AttendToRun(const LaunchPlan& launch) {
    StartQueryCopy<kWarpRows>(item_, WarpRow(), q_, WarpRow());
    BeginSplit(0);
    const Math math(q_, WarpRow(), item_.q_factor);
    for (int split = 1;; ++split) {
      AttendToSplit(launch, math);
      const bool last = item_.fold.last;
      __syncthreads();
      if (last) return;
      BeginSplit(split);
    }
  }

  // Selects the n-th split of the run, and returns once its first tile of K is loaded.
  ATTND_DEVICE void BeginSplit(int n) {
    if (threadIdx.x < kWarpSize) {
      if (threadIdx.x == 0) item_.SelectSplit(n, Tiling::kKeys);
      __syncwarp();
      steps_.FillNotEmpty(*plan_, item_, Tiling::kKeys);
    }
    __syncthreads();
    TileCopy copy;
    Start(copy, k_source_, k_, KeyAt(0));
    Await(copy, k_);
  }

  ATTND_DEVICE bool HasDropout() const {
    return kGeneral && item_.segment.scoring.dropout.active();
  }
  ATTND_DEVICE int StepCount() const { return item_.steps - steps_.skipped(); }
  ATTND_DEVICE int KeyAt(int n) const { return item_.TileAt(steps_[n].index) * Tiling::kKeys; }

  ATTND_DEVICE void AttendToSplit(const LaunchPlan& launch, const Math& math) {
    const int row = WarpRow();
    typename Math::Output out = {};
    OnlineSoftmax<T> softmax[kFragments];
    for (OnlineSoftmax<T>& each : softmax) each = OnlineSoftmax<T>(item_.softmax_scale);

    // A warp sits out the tiles that lie wholly past its own rows' last key.
    const int own_steps = item_.StepsFor(row, kWarpRows, Tiling::kKeys);
    for (int n = 0; n < StepCount(); ++n) {
      const bool active = steps_[n].index < own_steps;
      TileCopy copy;
      Start(copy, v_source_, v_, KeyAt(n));
      typename Math::Scores scores = {};
      if (active) math.AddScores(scores, k_);
      Await(copy, v_);

      const bool more = n + 1 < StepCount();
      if (more) Start(copy, k_source_, k_, KeyAt(n + 1));
      if (active) {
        const Step step = steps_[n];
        typename Math::Weights weights[kFragments];
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          FinishScores<kVariant>(item_, row + f * kFragmentRows, step,
                                 !item_.UnmaskedSteps().contains(step.index), scores[f]);
        }
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          if (!softmax[f].TryAbsorb(scores[f]))
            out[f].ScaleRows(softmax[f].Absorb(scores[f], scores[f]));
          if (HasDropout()) {
            TileDropout<Tiling::kKeys>::OfSlots(item_, row + f * kFragmentRows, KeyAt(n))
                .Clear(scores[f]);
          }
          Math::ToWeights(scores[f], weights[f]);
        }
        Math::AddValues(out, weights, v_);
      }
      Await(copy, k_, more);
    }

#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      SplitEnd<T, kRows, Tiling::kValueDim> end;
      NoNearPartials none;
      end.Begin(item_, row + f * kFragmentRows, softmax[f]);
      if (HasDropout()) ScaleKeptWeights(item_, out[f]);
      end.Complete(launch, item_, row + f * kFragmentRows, out[f], none);
    }
  }

  // One buffer each is enough: V loads during q k^T, and the next K during the softmax and P V.
  typename Math::QTile q_;
  typename Math::KTile k_;
  typename Math::VTile v_;
  // These lie in shared memory, since the registers are needed for the matrices.
  WorkItem item_;
  Source k_source_, v_source_;
  uint32_t next_item_;
  StepList<kGeneral ? kListedSteps : 0> steps_;
  const SegmentPlan* plan_;  // Only the list of a general kernel needs it.
};

template <typename T, Variant kVariant, typename Tiling, bool kFp8>
__global__ void __launch_bounds__(Tiling::kWarps* kWarpSize, Tiling::kBlocks)
    Forward(const __grid_constant__ LaunchPlan launch) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<Block<T, kVariant, Tiling, kFp8>*>(shared_memory)->Run(launch);
}

template <typename T, Variant kVariant, typename Tiling, bool kFp8 = false>
Kernel MakeKernel() {
  using Shape = Block<T, kVariant, Tiling, kFp8>;
  static_assert(sizeof(Shape) <= kMaxPortableSharedBytes);
  return {.function = reinterpret_cast<const void*>(&Forward<T, kVariant, Tiling, kFp8>),
          .family = Family::kSm80,
          .dtype = kDTypeOf<T>,
          .variant = kVariant,
          .head_dim = Tiling::kHeadDim,
          .value_dim = Tiling::kValueDim,
          .tile_rows = Shape::kRows,
          .tile_keys = Tiling::kKeys,
          .threads = Shape::kThreads,
          .shared_bytes = sizeof(Shape),
          .resident_blocks = Tiling::kBlocks,
          .fp8 = kFp8};
}

}  // namespace attnd::gpu::sm80
