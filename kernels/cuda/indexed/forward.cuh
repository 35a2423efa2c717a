// This is the forward kernel for key indices, on every GPU. Each row has keys of its own, so a
// block has the slots of one row, and its tiles are tiles of that row's list.
//
// The kernel waits for memory. So a block is as small as its heads allow, many blocks share a
// multiprocessor, and each nearly always has a tile of K and a tile of V on their way.
#pragma once

#include <vector>

#include "kernels/cuda/indexed/gather.cuh"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm80/math.cuh"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/scores.cuh"
#include "kernels/cuda/tile/softmax.cuh"

namespace attnd::gpu::indexed {

// A Block is the state of one thread block, and lives in shared memory.
template <typename T, typename Tiling>
class Block {
 public:
  static constexpr int kRows = Tiling::kWarps * kFragmentRows;
  static constexpr int kThreads = Tiling::kWarps * kWarpSize;

  // There is a block for each item, unless the blocks need stacks. Then they claim items in turn.
  ATTND_DEVICE void Run(const LaunchPlan& launch) {
    for (uint32_t index = blockIdx.x; index < launch.item_count; index = next_item_) {
      CopyLayout(FindSegment(launch, index), item_, threadIdx.x, kThreads);
      __syncthreads();
      if (threadIdx.x == 0) item_.Locate(index, item_.block_slots);
      __syncthreads();
      AttendToRun(launch);
      if (gridDim.x == launch.item_count) return;
      if (threadIdx.x == 0)
        next_item_ = gridDim.x + atomicInc(launch.claimed_items, launch.item_count - 1);
      __syncthreads();
    }
  }

 private:
  using Math = sm80::MathFor<T, Tiling>;
  using Copies = Gather<T, Tiling::kWarps>;
  static constexpr int kKeys = Tiling::kKeys;

  ATTND_DEVICE static int WarpSlot() { return Uniform(threadIdx.x / kWarpSize) * kFragmentRows; }

  // The loads run on from one split into the next.
  ATTND_DEVICE void AttendToRun(const LaunchPlan& launch) {
    const int slot = WarpSlot();
    const KeyList<kKeys> list(item_);
    const Range run = item_.runs[item_.run];
    const auto tile_at = [&](int split) {
      return Min(item_.splits.FirstTile(split), list.tiles());
    };
    const int end = tile_at(run.end);
    int tile = tile_at(run.begin);
    const int32_t first_index = list.ReadIndex(tile);
    int32_t next_index = list.ReadIndex(tile + 1);
    sm80::StartQueryCopy<kFragmentRows>(item_, slot, q_, slot);
    sm80::CommitCopies();
    ListedKey own = list.Find(first_index);
    Copies(item_, own).StartK(k_);
    sm80::AwaitCopiesButLatest<1>();
    const Math math(q_, slot, item_.q_factor);

#pragma unroll 1
    for (int split = run.begin; split < run.end; ++split) {
      typename Math::Output out = {};
      OnlineSoftmax<T> softmax(item_.softmax_scale);
#pragma unroll 1
      for (const int first = tile, split_end = tile_at(split + 1); tile < split_end; ++tile) {
        Copies(item_, own).StartV(v_);
        const ListedKey next = tile + 1 < end ? list.Find(next_index) : ListedKey();
        next_index = list.ReadIndex(tile + 2);
        const uint32_t listed = __ballot_sync(kAllLanes, own.key != kNoKey);
        const bool active = slot < item_.slots && (listed != 0 || tile == first);
        typename Math::Scores scores = {};
        sm80::AwaitCopiesButLatest<1>();
        if (active) math.AddScores(scores, k_);
        __syncthreads();

        Copies(item_, next).StartK(k_);
        typename Math::Weights weights[1];
        if (active) {
          FinishScores(slot, own.key, listed, scores[0]);
          if (!softmax.TryAbsorb(scores[0])) out[0].ScaleRows(softmax.Absorb(scores[0], scores[0]));
          Math::ToWeights(scores[0], weights[0]);
        }
        sm80::AwaitCopiesButLatest<1>();
        if (active) Math::AddValues(out, weights, v_);
        if (threadIdx.x == 0) item_.fold = FoldStep::Of(run, split);
        __syncthreads();
        own = next;
      }
      SplitEnd<T, kRows, Tiling::kValueDim> split_end;
      NoNearPartials none;
      split_end.Begin(item_, slot, softmax);
      split_end.Complete(launch, item_, slot, out[0], none);
    }
    sm80::AwaitCopies();
  }

  // Turns the products into scores. Bit n of `listed` is set if lane n's `own_key` is a key.
  ATTND_DEVICE void FinishScores(int slot, int own_key, uint32_t listed,
                                 Accumulator<kKeys>& scores) const {
    const LaneQueries queries = {item_.QueryOf(slot + LaneRow(0)),
                                 item_.QueryOf(slot + LaneRow(1))};
    const uint32_t needs = Needs::Of(item_);
    TileOptions<Axes::kRowsByKeys, kKeys>(item_, queries[0], queries[1], 0)
        .Apply(needs & (Needs::kScale | Needs::kCap), scores);
    const auto column = [](int i) { return LaneColumn() + Accumulator<kKeys>::Column(i); };
    scores.ForEach([&](float& score, int, int i) {
      if ((listed >> column(i) & 1) == 0) score = -INFINITY;
    });
    if ((needs & (Needs::kSlopes | Needs::kBias | Needs::kMask)) == 0) return;
      // This is rare, so it is a loop. Each round takes one column of both rows.
#pragma unroll 1
    for (int n = 0; n < kKeys / 4; ++n) {
      const int key = __shfl_sync(kAllLanes, own_key, column(n));
      if (key == kNoKey) continue;
      RowPair pair = {};
      scores.ForEach(
          [&](float score, int half, int i) { pair[half] = i == n ? score : pair[half]; });
#pragma unroll
      for (int half = 0; half < 2; ++half)
        pair[half] = FinishScoreOfKey(item_, queries[half], key, pair[half]);
      scores.ForEach([&](float& score, int half, int i) { score = i == n ? pair[half] : score; });
    }
  }

  typename Math::QTile q_;
  typename Math::KTile k_;
  typename Math::VTile v_;
  WorkItem item_;
  uint32_t next_item_;
};

template <typename T, typename Tiling>
__global__ void __launch_bounds__(Tiling::kWarps* kWarpSize, Tiling::kBlocks)
    Forward(const __grid_constant__ LaunchPlan launch) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<Block<T, Tiling>*>(shared_memory)->Run(launch);
}

template <typename T, typename Tiling>
Kernel MakeKernel() {
  using Shape = Block<T, Tiling>;
  static_assert(sizeof(Shape) <= kMaxPortableSharedBytes);
  return {.function = reinterpret_cast<const void*>(&Forward<T, Tiling>),
          .family = Family::kSm80,
          .dtype = kDTypeOf<T>,
          .variant = Variant::kIndexed,
          .head_dim = Tiling::kHeadDim,
          .value_dim = Tiling::kValueDim,
          .tile_rows = Shape::kRows,
          .tile_keys = Tiling::kKeys,
          .threads = Shape::kThreads,
          .shared_bytes = sizeof(Shape),
          .resident_blocks = Tiling::kBlocks};
}

template <typename T>
std::vector<Kernel> AllKernels() {
  using sm80::Tiling;  // Tiling<d, dv, warps, fragments, keys, resident blocks>
  if constexpr (sizeof(T) == 2) {
    return {MakeKernel<T, Tiling<128, 128, 1, 1, 32, 8>>(),
            MakeKernel<T, Tiling<256, 256, 1, 1, 16, 8>>(),
            // Latent attention has many heads for each key.
            MakeKernel<T, Tiling<576, 256, 4, 1, 16, 2>>()};
  } else {
    return {MakeKernel<T, Tiling<128, 128, 1, 1, 16, 8>>(),
            MakeKernel<T, Tiling<576, 256, 1, 1, 16, 2>>()};
  }
}

}  // namespace attnd::gpu::indexed
