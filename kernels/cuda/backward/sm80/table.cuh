// This file lists every portable main kernel of the backward pass, with its tile sizes.
#pragma once

#include <vector>

#include "kernels/cuda/backward/make_kernel.cuh"
#include "kernels/cuda/backward/sweep.cuh"
#include "kernels/cuda/sm80/math.cuh"

namespace attnd::gpu::backward {

template <typename T, int kDim, int kWarps, int kOther, int kResident>
Kernel MakePortableSweep() {
  using Tiling = sm80::Tiling<kDim, kDim, kWarps, 1, kOther, kResident>;
  using Block = Sweep<T, Family::kSm80, sm80::MathFor<T, Tiling>, Tiling, /*kStages=*/2>;
  return MakeKernel<T, Family::kSm80, Block, kResident>(Stage::kBackward, kDim, kOther,
                                                        Block::kOwn);
}

template <typename T, int kWarps, int kOther>
Kernel MakeWideSweep() {
  constexpr int kSlice = 192, kSlices = 3, kResident = 2;
  using Tiling = sm80::Tiling<kSlice, kSlice, kWarps, 1, kOther, kResident>;
  using Block = Sweep<T, Family::kSm80, sm80::MathFor<T, Tiling>, Tiling, 1, /*kWide=*/true>;
  return MakeKernel<T, Family::kSm80, Block, kResident>(Stage::kBackward, kSlices * kSlice, kOther,
                                                        Block::kOwn);
}

// <dtype, dim, warps, streamed tokens, resident blocks>. Registers and 99 KiB set the sizes.
template <typename T>
std::vector<Kernel> PortableKernels() {
  if constexpr (sizeof(T) == 2) {
    return {MakePortableSweep<T, 64, 4, 64, 2>(), MakePortableSweep<T, 128, 4, 32, 2>(),
            MakePortableSweep<T, 256, 4, 16, 2>(), MakeWideSweep<T, 4, 32>()};
  } else {
    return {MakePortableSweep<T, 64, 4, 16, 2>(), MakePortableSweep<T, 128, 2, 16, 2>(),
            MakePortableSweep<T, 256, 2, 8, 2>(), MakeWideSweep<T, 2, 8>()};
  }
}

}  // namespace attnd::gpu::backward
