// The Hopper forward kernel is persistent. It has one producer warpgroup and one to three
// consumers.
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/consumer.cuh"
#include "kernels/cuda/sm90/lone_consumer.cuh"
#include "kernels/cuda/sm90/producer.cuh"
#include "kernels/cuda/sm90/tile_loader.cuh"
#include "kernels/cuda/sm90/warpgroups.cuh"

namespace attnd::gpu::sm90 {

template <typename Block>
ATTND_DEVICE void Consume(const LaunchPlan& launch, Block& block, int consumer) {
  if constexpr (Block::Tiling::kConsumers == 1) {
    LoneConsumer<Block>(launch, block).Run();
  } else {
    Consumer<Block>(launch, block, consumer).Run();
  }
}

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, Block::Tiling::kBlocks)
    Forward(const __grid_constant__ LaunchPlan launch) {
  Block& block = StartForwardBlock<Block>();

  // The producer hands most of its registers to the consumers.
  constexpr int kAtLaunch = 65536 / Block::Tiling::kBlocks / Block::kThreads / 8 * 8;
  constexpr int kConsumers = Block::Tiling::kConsumers;
  constexpr int kProducerRegisters = kAtLaunch < 128 || kConsumers == 2 ? 24
                                     : kConsumers == 1                  ? 40
                                                                        : 32;
  constexpr int kConsumerRegisters =
      kAtLaunch + (kAtLaunch - kProducerRegisters) / kConsumers / 8 * 8;
  const int warpgroup = Uniform(threadIdx.x / kWarpgroupSize);
  if (warpgroup == 0) {
    ShrinkRegistersTo<kProducerRegisters>();
    Produce(
        launch, block, [&] { LoadTiles<true>(launch, block, block.k_ring, block.k); },
        [&] { LoadTiles<false>(launch, block, block.v_ring, block.v); });
  } else {
    GrowRegistersTo<kConsumerRegisters>();
    if (warpgroup == 1) FetchPageTable(launch);
    Consume(launch, block, warpgroup - 1);
  }
}

template <typename T, Variant kVariant, typename Tiling>
Kernel MakeKernel() {
  using Shape = Block<T, kVariant, Tiling>;
  static_assert(sizeof(Shape) <= Shape::kSharedBytes);
  return {.function = reinterpret_cast<const void*>(&Forward<Shape>),
          .family = Family::kSm90,
          .dtype = kDTypeOf<T>,
          .variant = kVariant,
          .head_dim = Tiling::kHeadDim,
          .value_dim = Tiling::kValueDim,
          .tile_rows = Shape::kRows,
          .tile_keys = Tiling::kKeys,
          .threads = Shape::kThreads,
          .shared_bytes = sizeof(Shape),
          .resident_blocks = Tiling::kBlocks};
}

}  // namespace attnd::gpu::sm90
