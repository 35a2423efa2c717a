// The Hopper forward kernel is persistent. It has one producer warpgroup and one to three
// consumers.
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/consumer.cuh"
#include "kernels/cuda/sm90/lone_consumer.cuh"
#include "kernels/cuda/sm90/producer.cuh"

namespace attnd::gpu::sm90 {

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, Block::Tiling::kBlocks)
    Forward(const __grid_constant__ LaunchPlan launch) {
  extern __shared__ __align__(1024) char shared_memory[];
  Block& block = *reinterpret_cast<Block*>(shared_memory);
  if (threadIdx.x == 0) block.InitBarriers();
  // The merge kernel may start on a multiprocessor as soon as this kernel leaves it.
  asm volatile("griddepcontrol.launch_dependents;");
  __syncthreads();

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
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    Produce(launch, block);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    if (warpgroup == 1) FetchPageTable(launch);
    if constexpr (kConsumers == 1) {
      LoneConsumer<Block>(launch, block).Run();
    } else {
      Consumer<Block>(launch, block, warpgroup - 1).Run();
    }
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
