// The Hopper kernel for FP8 pages is the plain forward kernel with one more warpgroup. The producer
// loads pages of codes, and that warpgroup widens them for the consumers.
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm90/consumer.cuh"
#include "kernels/cuda/sm90/fp8/page_loader.cuh"
#include "kernels/cuda/sm90/fp8/widener.cuh"
#include "kernels/cuda/sm90/lone_consumer.cuh"
#include "kernels/cuda/sm90/producer.cuh"

namespace attnd::gpu::sm90::fp8 {

template <typename Block>
ATTND_DEVICE void ProducePages(const LaunchPlan& launch, Block& block) {
  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp < 2) {
    if (warp == 0) {
      ScheduleTasks(launch, block);
    } else {
      LoadQueries(launch, block);
    }
  } else if (warp == 2) {
    LoadPages<true>(launch, block);
  } else {
    LoadPages<false>(launch, block);
  }
}

template <typename Block>
__global__ void __launch_bounds__(Block::kAllThreads, Block::Tiling::kBlocks)
    ForwardOverPages(const __grid_constant__ LaunchPlan launch) {
  extern __shared__ __align__(1024) char shared_memory[];
  Block& block = *reinterpret_cast<Block*>(shared_memory);
  if (threadIdx.x == 0) block.InitBarriers();
  // The merge kernel may start on a multiprocessor as soon as this kernel leaves it.
  asm volatile("griddepcontrol.launch_dependents;");
  __syncthreads();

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
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    ProducePages(launch, block);
  } else if (warpgroup > kConsumers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWidenerRegisters));
    FetchPageTable(launch);
    WidenTiles(block);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    if constexpr (kConsumers == 1) {
      LoneConsumer<Block>(launch, block).Run();
    } else {
      Consumer<Block>(launch, block, warpgroup - 1).Run();
    }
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
