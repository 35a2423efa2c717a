// The decode kernel, for sm_80 and later: few queries against many keys, at the speed of memory.
// See plan.h for slots and splits.
//
// A block streams one split of one KV head through a ring of tiles. Each warp owns 16 slots; where
// that leaves warps over, they share out each tile's keys.
#pragma once

#include <cstdint>

#include "kernels/cuda/decode/merge.cuh"
#include "kernels/cuda/decode/plan.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/scores.cuh"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm80/tensor_core_math.cuh"
#include "kernels/cuda/softmax.cuh"
#include "kernels/cuda/work.h"

namespace attnd::gpu::decode {

inline constexpr int kWarps = kBlockSlots / kFragmentRows;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kWarpKeys = 16;  // That a warp takes at a time.

template <typename T, int kDim, int kKeys, int kStages>
class Block {
 public:
  ATTND_DEVICE void Run(const LaunchPlan& launch) {
    FetchPlan(FindSegment(launch, blockIdx.x));
    __syncthreads();
    if (threadIdx.x == 0) Describe();
    __syncthreads();
    AttendToSplit(launch.brief);
    __syncthreads();

    const Layout& layout = plan_.decode;
    const int row_floats = kHeaderFloats + item_.columns;
    const int64_t split_floats = layout.SplitFloats(item_.columns);
    auto* const splits = reinterpret_cast<float*>(scratch_ + layout.FlagBytes());
    ForEachChunk([&](int slot, int chunk) {
      const Partial partial =
          Partial::Merge(warp_results_[slot], slot_warps_ * kFragmentRows * kRowFloats,
                         kWarps / slot_warps_, chunk);
      if (layout.splits == 1) return Store(slot, chunk, partial);
      partial.Store(splits + place_.split * split_floats + slot * row_floats, chunk);
    });
    if (layout.splits == 1) return;
    if (!FinishSplit(reinterpret_cast<uint64_t*>(scratch_), place_.split, layout.splits, launch.id))
      return;
    ForEachChunk([&](int slot, int chunk) {
      Store(slot, chunk,
            Partial::Merge(splits + slot * row_floats, split_floats, layout.splits, chunk));
    });
  }

 private:
  using Source = sm80::TileSource<T, kThreads, /*kPages=*/true>;
  static constexpr int kRowFloats = kHeaderFloats + kDim;

  // A block is short-lived, and field by field it would wait for the plan's memory many times over.
  ATTND_DEVICE void FetchPlan(const SegmentPlan& plan) {
    constexpr int kChunks = sizeof(SegmentPlan) / sizeof(uint4);
    static_assert(kChunks <= kThreads);
    if (threadIdx.x < kChunks)
      reinterpret_cast<uint4*>(&plan_)[threadIdx.x] =
          reinterpret_cast<const uint4*>(&plan)[threadIdx.x];
  }

  ATTND_DEVICE void Describe() {
    const Segment& segment = plan_.segment;
    const Place place = Place::Of(segment, plan_.decode, blockIdx.x - plan_.items.begin);
    place_ = place;
    ratio_ = segment.heads / segment.kv_heads;
    slot_warps_ = place.slots.size() <= 16 ? 1 : place.slots.size() <= 32 ? 2 : kWarps;
    DescribeRows(plan_, place.sequence, place.kv_head * ratio_, segment.rows, kKeys, item_);
    const int first_step = place.split * plan_.decode.split_steps;
    steps_ = {first_step, Min(first_step + plan_.decode.split_steps, item_.tiles.count())};
    k_source_ = Source::Keys(segment, segment.k, segment.head_dim, place.sequence, place.kv_head);
    v_source_ = Source::Keys(segment, segment.v, segment.value_dim, place.sequence, place.kv_head);
    scratch_ = static_cast<char*>(segment.scratch) +
               place.group * plan_.decode.GroupBytes(segment.value_dim);
  }

  // Slots past the last repeat it. What they compute is never used.
  ATTND_DEVICE Query QueryOf(int slot) const {
    const int clamped = Min(place_.slots.begin + slot, place_.slots.end - 1);
    const int head = item_.head + clamped % ratio_;
    return {clamped / ratio_, head, plan_.segment.scoring.Slope(item_.sequence, head)};
  }

  ATTND_DEVICE void LoadQueries(const LaneQueries& queries, Operand<T, kDim>& q) const {
    const Segment& segment = plan_.segment;
    const uint32_t factor = Pack<T>(item_.q_factor, item_.q_factor);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* row = static_cast<const T*>(segment.q.data) + LaneColumn() +
                     segment.q.Offset(item_.sequence, queries[half].row, queries[half].head);
#pragma unroll
      for (int column = 0; column < kDim; column += 8) {
        const uint32_t pair =
            column < segment.head_dim ? __ldg(reinterpret_cast<const uint32_t*>(row + column)) : 0;
        q.x[column / 4 + half] = MultiplyPairs<T>(pair, factor);
      }
    }
  }

  // K and V are read once. In a brief launch it pays that they replace each other in the L2 cache,
  // and not lines that must first be written back. A long one runs faster without the hint.
  ATTND_DEVICE void StartCopies(int step, bool brief) {
    if (step < steps_.end) {
      Stage& stage = stages_[step % kStages];
      const int key = item_.tiles[step] * kKeys;
      if (brief) {
        k_source_.template StartCopy</*kEvictFirst=*/true>(stage.k, key);
        v_source_.template StartCopy</*kEvictFirst=*/true>(stage.v, key);
      } else {
        k_source_.StartCopy(stage.k, key);
        v_source_.StartCopy(stage.v, key);
      }
    }
    sm80::CommitCopies();
  }

  // Leaves each warp's partial results in warp_results_.
  ATTND_DEVICE void AttendToSplit(bool brief) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) StartCopies(steps_.begin + i, brief);
    const int warp = Uniform(threadIdx.x / kWarpSize);
    const int first_slot = warp % slot_warps_ * kFragmentRows;
    const int first_key = warp / slot_warps_ * kWarpKeys;
    const int key_stride = kWarps / slot_warps_ * kWarpKeys;
    const LaneQueries queries = {QueryOf(first_slot + LaneRow(0)),
                                 QueryOf(first_slot + LaneRow(1))};
    Operand<T, kDim> q;
    LoadQueries(queries, q);

    OnlineSoftmax softmax;
    Accumulator<kDim> out[1] = {};
#pragma unroll 1
    for (int step = steps_.begin; step < steps_.end; ++step) {
      sm80::AwaitCopiesButLatest<kStages - 2>();
      StartCopies(step + kStages - 1, brief);
      const Stage& stage = stages_[step % kStages];
#pragma unroll 1
      for (int key = first_key; key < kKeys; key += key_stride) {
        Accumulator<kWarpKeys> scores[1] = {};
#pragma unroll
        for (int block = 0; block < kDim / 16; ++block) {
          sm80::AddScoreBlock(scores, &q.x[4 * block], stage.k, key, block);
        }
        FinishScores<Variant::kGeneral>(item_, queries, item_.tiles[step] * kKeys + key,
                                        !item_.UnmaskedSteps().contains(step), scores[0]);
        if (!softmax.TryAbsorb(scores[0])) out[0].ScaleRows(softmax.Absorb(scores[0]));
        Operand<T, kWarpKeys> weights[1];
        weights[0].Round(scores[0]);
        sm80::AddWeightedValues(out, weights, stage.v, key);
      }
    }

    __syncthreads();  // The results take the ring's place.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* row = warp_results_[warp * kFragmentRows + LaneRow(half)];
      const PartialHeader header = {softmax.Reference(half), softmax.Sum(half)};
      if (first_slot + LaneRow(half) >= place_.slots.size()) continue;
      if (LaneColumn() == 0) *reinterpret_cast<PartialHeader*>(row) = header;
#pragma unroll
      for (int i = 0; i < out[0].kPerRow; ++i) {
        row[kHeaderFloats + LaneColumn() + out[0].Column(i)] = out[0].at(half, i);
      }
    }
  }

  // Shares out every four columns of every slot among the threads.
  template <typename Visit>
  ATTND_DEVICE void ForEachChunk(Visit visit) const {
    const int chunks = item_.columns / 4;
    for (int i = threadIdx.x; i < place_.slots.size() * chunks; i += kThreads)
      visit(i / chunks, i % chunks);
  }

  ATTND_DEVICE void Store(int slot, int chunk, const Partial& whole) const {
    const Segment& segment = plan_.segment;
    const Query query = QueryOf(slot);
    const auto [factor, lse] =
        Normalize(whole.header.reference, whole.header.sum, segment.scoring.Sink(query.head));
    const float4 sums = whole.numerator;
    T* out = static_cast<T*>(segment.out.data) +
             segment.out.Offset(item_.sequence, query.row, query.head);
    reinterpret_cast<uint2*>(out)[chunk] = {Pack<T>(sums.x * factor, sums.y * factor),
                                            Pack<T>(sums.z * factor, sums.w * factor)};
    if (chunk == 0)
      static_cast<float*>(
          segment.lse.data)[segment.lse.Offset(item_.sequence, query.row, query.head)] = lse;
  }

  struct Stage {
    SharedTile<T, kKeys, kDim> k, v;
  };
  union {
    Stage stages_[kStages];
    float warp_results_[kBlockSlots][kRowFloats];
  };
  SegmentPlan plan_;
  WorkItem item_;  // All rows, under the first of the packed heads.
  Place place_;
  Range steps_;
  int ratio_;       // Query heads for each KV head.
  int slot_warps_;  // Warp w takes the slots from 16 (w % slot_warps_).
  Source k_source_, v_source_;
  char* scratch_;
};

template <typename Shape>
__global__ void __launch_bounds__(kThreads, 2) Forward(const __grid_constant__ LaunchPlan launch) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<Shape*>(shared_memory)->Run(launch);
}

template <typename T, int kDim, int kKeys, int kStages>
Kernel MakeKernel() {
  using Shape = Block<T, kDim, kKeys, kStages>;
  static_assert(sizeof(Shape) <= kMaxPortableSharedBytes);
  return {.function = reinterpret_cast<const void*>(&Forward<Shape>),
          .family = Family::kDecode,
          .dtype = kDTypeOf<T>,
          .variant = Variant::kGeneral,
          .head_dim = kDim,
          .value_dim = kDim,
          .tile_rows = kMaxQueries,
          .tile_keys = kKeys,
          .threads = kThreads,
          .shared_bytes = sizeof(Shape)};
}

}  // namespace attnd::gpu::decode
