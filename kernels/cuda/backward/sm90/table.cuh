// This file lists every Hopper kernel of the backward pass, with its tile sizes.
#pragma once

#include <vector>

#include "kernels/cuda/backward/make_kernel.cuh"
#include "kernels/cuda/backward/sm90/fused.cuh"
#include "kernels/cuda/backward/sweep.cuh"
#include "kernels/cuda/sm90/warpgroup_math.cuh"

namespace attnd::gpu::backward {

template <typename T, int kDim, int kOther, int kStages>
Kernel MakeHopperSweep() {
  using Tiling = sm80::Tiling<kDim, kDim, /*kBlockWarps=*/8, 1, kOther, 1>;
  using Block = Sweep<T, Family::kSm90, sm90::WarpgroupMath<T, Tiling>, Tiling, kStages>;
  return MakeKernel<T, Family::kSm90, Block, 1>(Stage::kBackward, kDim, kOther, Block::kOwn);
}

template <typename T>
std::vector<Kernel> HopperKernels() {
  return {
      MakeFused<T, 64, 64, Variant::kPlain>(),
      MakeFused<T, 128, 128, Variant::kPlain>(),
      MakeFused<T, 192, 128, Variant::kPlain>(),
      MakeFused<T, 192, 192, Variant::kPlain>(),
      MakeFused<T, 256, 256, Variant::kPlain>(),
      MakeFused<T, 64, 64, Variant::kDropout>(),
      MakeFused<T, 128, 128, Variant::kDropout>(),
      // <dtype, dim, streamed tokens, stages>. At d 256, dk and dv alone would fill the registers.
      MakeHopperSweep<T, 64, 64, 3>(),
      MakeHopperSweep<T, 128, 32, 3>(),
      MakeHopperSweep<T, 256, 32, 3>(),
  };
}

}  // namespace attnd::gpu::backward
