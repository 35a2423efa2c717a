// The Hopper kernel for FP8 pages is the plain forward kernel with one more warpgroup. The producer
// loads pages of codes, and that warpgroup widens them for the consumers.
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm90/forward.cuh"
#include "kernels/cuda/sm90/fp8/page_loader.cuh"
#include "kernels/cuda/sm90/fp8/widener.cuh"
#include "kernels/cuda/sm90/producer.cuh"
#include "kernels/cuda/sm90/warpgroups.cuh"

namespace attnd::gpu::sm90::fp8 {

template <typename Block>
__global__ void __launch_bounds__(Block::kAllThreads, Block::Tiling::kBlocks)
    ForwardOverPages(const __grid_constant__ LaunchPlan launch) {
  Block& block = StartForwardBlock<Block>();

  // A consumer needs its fragments and 32 more registers. The widener is quicker with more than 40,
  // since it then seldom waits for a store to read its registers.
  using Tiling = typename Block::Tiling;
  constexpr int kConsumers = Tiling::kConsumers, kProducerRegisters = 24;
  constexpr int kAtLaunch = 65536 / Tiling::kBlocks / Block::kAllThreads / 8 * 8;
  constexpr int kLeft = (kConsumers + 2) * kAtLaunch - kProducerRegisters;
  constexpr int kNeeded = Tiling::kValueDim / 2 + Tiling::kKeys * 3 / 4 +
                          (Tiling::kQInRegisters ? Tiling::kHeadDim / 4 : 0) + 32;
  constexpr int kWidenerRegisters = Min(72, kLeft - kConsumers * kNeeded);
  constexpr int kConsumerRegisters = (kLeft - kWidenerRegisters) / kConsumers / 8 * 8;
  const int warpgroup = Uniform(threadIdx.x / kWarpgroupSize);
  if (warpgroup == 0) {
    ShrinkRegistersTo<kProducerRegisters>();
    Produce(
        launch, block, [&] { LoadPages<true>(launch, block); },
        [&] { LoadPages<false>(launch, block); });
  } else if (warpgroup > kConsumers) {
    ShrinkRegistersTo<kWidenerRegisters>();
    FetchPageTable(launch);
    WidenTiles(block);
  } else {
    GrowRegistersTo<kConsumerRegisters>();
    Consume(launch, block, warpgroup - 1);
  }
}

template <typename T, typename Tiling>
Kernel MakePageKernel() {
  using Shape = PageBlock<T, Tiling>;
  static_assert(sizeof(Shape) <= Shape::kSharedBytes);
  return {.function = reinterpret_cast<const void*>(&ForwardOverPages<Shape>),
          .family = Family::kSm90,
          .dtype = kDTypeOf<T>,
          .variant = Variant::kPlain,
          .head_dim = Tiling::kHeadDim,
          .value_dim = Tiling::kValueDim,
          .tile_rows = Shape::kRows,
          .tile_keys = Tiling::kKeys,
          .threads = Shape::kAllThreads,
          .shared_bytes = sizeof(Shape),
          .resident_blocks = Tiling::kBlocks,
          .fp8 = true};
}

}  // namespace attnd::gpu::sm90::fp8
