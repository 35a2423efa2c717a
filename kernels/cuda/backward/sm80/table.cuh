// This file lists every portable main kernel of the backward pass, with its tile sizes.
#pragma once

#include <vector>

#include "kernels/cuda/backward/make_kernel.cuh"
#include "kernels/cuda/backward/sm80/fused.cuh"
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

template <typename T, int kDim, int kKeys, int kStages, int kResident>
Kernel MakePortableFused() {
  using Block = PortableFused<T, kDim, kKeys, kStages>;
  // An A100's multiprocessor has 164 KiB of shared memory, and keeps back 1 KiB for each block.
  constexpr int kRoom = (164 / kResident - 1) * 1024;
  Kernel kernel = MakeKernel<T, Family::kSm80, Block, kResident, kRoom>(Stage::kBackward, kDim,
                                                                        Block::kRows, Block::kKeys);
  kernel.variant = Variant::kDropout;
  kernel.name = kernel.DefaultName();
  kernel.resident_blocks = kResident;
  return kernel;
}

template <typename T>
std::vector<Kernel> PortableKernels() {
  if constexpr (sizeof(T) == 2) {
    return {
        // <dtype, dim, keys, stages, resident blocks>. The two with one block need an A100's room.
        MakePortableFused<T, 64, 128, 2, 2>(),
        MakePortableFused<T, 128, 128, 2, 1>(),
        MakePortableFused<T, 128, 64, 1, 2>(),
        MakePortableFused<T, 256, 64, 1, 1>(),
        // <dtype, dim, warps, streamed tokens, resident blocks>. These all fit 99 KiB.
        MakePortableSweep<T, 64, 4, 64, 2>(),
        MakePortableSweep<T, 128, 4, 32, 2>(),
        MakePortableSweep<T, 256, 4, 16, 2>(),
        MakeWideSweep<T, 4, 32>(),
    };
  } else {
    return {MakePortableSweep<T, 64, 4, 16, 2>(), MakePortableSweep<T, 128, 2, 16, 2>(),
            MakePortableSweep<T, 256, 2, 8, 2>(), MakeWideSweep<T, 2, 8>()};
  }
}

}  // namespace attnd::gpu::backward
