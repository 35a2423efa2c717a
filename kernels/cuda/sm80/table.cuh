// This file lists every portable kernel that is compiled, with its tile sizes.
#pragma once

#include <vector>

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm80/forward.cuh"

namespace attnd::gpu::sm80 {

template <typename T>
std::vector<Kernel> AllKernels() {
  using enum Variant;
  // Tiling<d, dv, warps, fragments, keys, resident blocks>
  return {
      // Two fragments halve the traffic from shared memory, as long as the registers hold them.
      MakeKernel<T, kPlain, Tiling<64, 64, 4, 2, 128, 2>>(),
      MakeKernel<T, kPlain, Tiling<96, 96, 4, 2, 64, 2>>(),
      MakeKernel<T, kPlain, Tiling<128, 128, 4, 2, 64, 2>>(),
      MakeKernel<T, kPlain, Tiling<192, 192, 4, 1, 64, 2>>(),
      MakeKernel<T, kPlain, Tiling<256, 256, 4, 1, 64, 2>>(),
      // Smaller tiles leave registers for the bias, and shorten the build.
      MakeKernel<T, kGeneral, Tiling<64, 64, 4, 1, 64, 3>>(),
      MakeKernel<T, kGeneral, Tiling<128, 128, 4, 1, 64, 2>>(),
      MakeKernel<T, kGeneral, Tiling<256, 256, 4, 1, 32, 2>>(),
      // The tiles of q and K leave shared memory for only two warps.
      MakeKernel<T, kGeneral, Tiling<576, 256, 2, 1, 32, 2>>(),
      MakeKernel<T, kGeneral, Tiling<64, 64, 4, 1, 64, 3>, /*kFp8=*/true>(),
      MakeKernel<T, kGeneral, Tiling<128, 128, 4, 1, 64, 2>, /*kFp8=*/true>(),
      MakeKernel<T, kGeneral, Tiling<256, 256, 4, 1, 32, 2>, /*kFp8=*/true>(),
  };
}

template <typename T>
std::vector<Kernel> FloatKernels() {
  using enum Variant;
  // Tiling<d, dv, warps, fragments, keys, resident blocks>
  return {
      MakeKernel<T, kGeneral, Tiling<64, 64, 4, 1, 32, 3>>(),
      MakeKernel<T, kGeneral, Tiling<128, 128, 4, 1, 32, 2>>(),
      MakeKernel<T, kGeneral, Tiling<256, 256, 4, 1, 16, 2>>(),
      MakeKernel<T, kGeneral, Tiling<576, 256, 1, 1, 16, 2>>(),
  };
}

}  // namespace attnd::gpu::sm80
