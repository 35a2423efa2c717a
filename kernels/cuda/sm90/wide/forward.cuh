// This is Hopper's forward kernel for head dims past 256, latent attention among them. It is
// persistent, and has four warpgroups: a producer, a scorer and two averagers; see block.cuh.
#pragma once

#include <vector>

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/producer.cuh"
#include "kernels/cuda/sm90/warpgroups.cuh"
#include "kernels/cuda/sm90/wide/averager.cuh"
#include "kernels/cuda/sm90/wide/block.cuh"
#include "kernels/cuda/sm90/wide/loader.cuh"
#include "kernels/cuda/sm90/wide/scorer.cuh"

namespace attnd::gpu::sm90::wide {

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    Forward(const __grid_constant__ LaunchPlan launch) {
  Block& block = StartForwardBlock<Block>();

  // A product can't use a thread's first 24 registers, so an averager can do with no fewer.
  constexpr int kProducerRegisters = 24, kAveragerRegisters = 160;
  constexpr int kScorerRegisters =
      65536 / kWarpgroupSize - kProducerRegisters - kHalves * kAveragerRegisters;
  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp < 4) {
    ShrinkRegistersTo<kProducerRegisters>();
    if (warp == 0) ScheduleTasks(launch, block);
    if (warp == 1) PrefetchQueries(block);
    if (warp == 2) LoadPanels(launch, block);
  } else if (warp < 8) {
    GrowRegistersTo<kScorerRegisters>();
    FetchPageTable(launch);
    Scorer<Block>(block).Run();
  } else {
    GrowRegistersTo<kAveragerRegisters>();
    Averager<Block>(launch, block).Run();
  }
}

template <typename T, Variant kVariant>
Kernel MakeKernel() {
  using Shape = Block<T, kVariant>;
  static_assert(sizeof(Shape) <= kMaxHopperSharedBytes);
  return {.function = reinterpret_cast<const void*>(&Forward<Shape>),
          .family = Family::kSm90,
          .dtype = kDTypeOf<T>,
          .variant = kVariant,
          .head_dim = Shape::Tiling::kHeadDim,
          .value_dim = Shape::Tiling::kValueDim,
          .tile_rows = Shape::kRows,
          .tile_keys = kKeys,
          .threads = Shape::kThreads,
          .shared_bytes = sizeof(Shape)};
}

template <typename T>
std::vector<Kernel> AllKernels() {
  return {MakeKernel<T, Variant::kPlain>(), MakeKernel<T, Variant::kGeneral>()};
}

}  // namespace attnd::gpu::sm90::wide
