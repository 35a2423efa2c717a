// The fused backward kernel for Hopper is persistent. One of its warpgroups moves data, and two
// compute.
#pragma once

#include "kernels/cuda/backward/sm90/block.cuh"
#include "kernels/cuda/backward/sm90/consumer.cuh"
#include "kernels/cuda/backward/sm90/producer.cuh"
#include "kernels/cuda/backward/sm90/summer.cuh"
#include "kernels/cuda/backward/sm90/wide_consumer.cuh"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm90/warpgroups.cuh"

namespace attnd::gpu::backward {

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1) Fused(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char shared_memory[];
  Block& block = *reinterpret_cast<Block*>(shared_memory);
  if (threadIdx.x == 0) block.InitBarriers();
  __syncthreads();

  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp >= 4) {
    sm90::GrowRegistersTo<232>();
    if constexpr (!Block::kWide) {
      FusedConsumer<Block>(block, warp / 4 - 1).Run();
    } else if (warp < 8) {
      WideConsumer<Block, 0>(block).Run();
    } else {
      WideConsumer<Block, 1>(block).Run();
    }
  } else {
    sm90::ShrinkRegistersTo<40>();
    if (!sm90::ElectLane()) return;
    if (warp == 0) {
      ScheduleKeys(launch, block);
    } else if (warp == 1) {
      LoadRows(launch, block);
    } else {
      Summer<Block>(block, warp - 2).Run();
    }
  }
}

template <typename T, int kDim, int kValueDim, Variant kVariant>
Kernel MakeFused() {
  using Block = FusedBlock<T, kDim, kValueDim, kVariant>;
  static_assert(sizeof(Block) <= kMaxHopperSharedBytes);
  return {.function = reinterpret_cast<const void*>(&Fused<Block>),
          .stage = Stage::kBackward,
          .family = Family::kSm90,
          .dtype = kDTypeOf<T>,
          .variant = kVariant,
          .head_dim = kDim,
          .value_dim = kValueDim,
          .tile_rows = Block::kRows,
          .tile_keys = Block::kKeys,
          .threads = Block::kThreads,
          .shared_bytes = sizeof(Block)};
}

}  // namespace attnd::gpu::backward
