// The portable forward kernel, for sm_80 and later. A block takes one work item, and each of its
// warps owns whole rows, so warps share K and V but never exchange results.
#pragma once

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/scores.cuh"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm80/math.cuh"
#include "kernels/cuda/softmax.cuh"
#include "kernels/cuda/work.h"

namespace attnd::gpu::sm80 {

template <typename T, Variant kVariant, typename Tiling>
struct Block {
  using Math = MathFor<T, Tiling>;
  static constexpr int kWarpRows = Tiling::kFragments * kFragmentRows;
  static constexpr int kRows = Tiling::kWarps * kWarpRows;
  static constexpr int kThreads = Tiling::kWarps * kWarpSize;

  // Merely asking for pages in each step costs the plain kernels up to 7%.
  using Source = TileSource<T, kThreads, /*kPages=*/kVariant == Variant::kGeneral>;

  ATTND_DEVICE void Describe(const LaunchPlan& launch) {
    const SegmentPlan& plan = FindSegment(launch, blockIdx.x);
    const Segment& segment = plan.segment;
    DescribeItem(plan, blockIdx.x, kRows, Tiling::kKeys, item);
    q_source = Source::Queries(segment, item.sequence, item.head);
    k_source = Source::Keys(segment, segment.k, segment.head_dim, item.sequence, item.kv_head);
    v_source = Source::Keys(segment, segment.v, segment.value_dim, item.sequence, item.kv_head);
  }

  // One buffer each is enough: V loads during q k^T, and the next K during the softmax and P V.
  typename Math::QTile q;
  typename Math::KTile k;
  typename Math::VTile v;
  // Kept here, since the registers are needed for the matrices.
  WorkItem item;
  Source q_source, k_source, v_source;
};

template <typename T, Variant kVariant, typename Tiling>
__global__ void __launch_bounds__(Tiling::kWarps* kWarpSize, Tiling::kBlocks)
    Forward(const __grid_constant__ LaunchPlan launch) {
  using Shape = Block<T, kVariant, Tiling>;
  using Math = typename Shape::Math;
  constexpr int kFragments = Tiling::kFragments;
  extern __shared__ __align__(1024) char shared_memory[];
  Shape& block = *reinterpret_cast<Shape*>(shared_memory);

  if (threadIdx.x == 0) block.Describe(launch);
  __syncthreads();
  const WorkItem& item = block.item;
  block.q_source.StartCopy(block.q, item.rows.begin);
  block.k_source.StartCopy(block.k, item.tiles[0] * Tiling::kKeys);
  AwaitCopies();

  const int row = Uniform(threadIdx.x / kWarpSize) * Shape::kWarpRows;
  const Math math(block.q, row, item.q_factor);
  typename Math::Output out = {};
  OnlineSoftmax softmax[kFragments];
  for (OnlineSoftmax& each : softmax) each = OnlineSoftmax(SoftmaxScale<kVariant>(item));

  // A warp sits out the tiles that lie wholly past its own rows' last key.
  const int own_steps = item.StepsFor(row, Shape::kWarpRows, Tiling::kKeys);
  for (int step = 0; step < item.tiles.count(); ++step) {
    const bool active = step < own_steps;
    block.v_source.StartCopy(block.v, item.tiles[step] * Tiling::kKeys);
    typename Math::Scores scores = {};
    if (active) math.AddScores(scores, block.k);
    AwaitCopies();

    if (step + 1 < item.tiles.count())
      block.k_source.StartCopy(block.k, item.tiles[step + 1] * Tiling::kKeys);
    if (active) {
      typename Math::Weights weights[kFragments];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        FinishScores<kVariant>(item, row + f * kFragmentRows, step,
                               !item.UnmaskedSteps().contains(step), scores[f]);
      }
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (!softmax[f].TryAbsorb(scores[f])) out[f].ScaleRows(softmax[f].Absorb(scores[f]));
        Math::ToWeights(scores[f], weights[f]);
      }
      Math::AddValues(out, weights, block.v);
    }
    AwaitCopies();
  }

#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const OnlineSoftmax::Result result = softmax[f].Finish(SoftmaxScale<kVariant>(item), item.sink);
    Math::Store(item, row + f * kFragmentRows, out[f], result.factors);
    StoreLse(item, row + f * kFragmentRows, result.lse);
  }
}

template <typename T, Variant kVariant, typename Tiling>
Kernel MakeKernel() {
  using Shape = Block<T, kVariant, Tiling>;
  static_assert(sizeof(Shape) <= kMaxPortableSharedBytes);
  return {.function = reinterpret_cast<const void*>(&Forward<T, kVariant, Tiling>),
          .family = Family::kSm80,
          .dtype = kDTypeOf<T>,
          .variant = kVariant,
          .head_dim = Tiling::kHeadDim,
          .value_dim = Tiling::kValueDim,
          .tile_rows = Shape::kRows,
          .tile_keys = Tiling::kKeys,
          .threads = Shape::kThreads,
          .shared_bytes = sizeof(Shape)};
}

}  // namespace attnd::gpu::sm80
