// This file lists every Hopper kernel for FP8 that is compiled, with its tile sizes.
#pragma once

#include <type_traits>
#include <vector>

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm90/fp8/pages.cuh"
#include "kernels/cuda/sm90/fp8/scores.cuh"

namespace attnd::gpu::sm90::fp8 {

template <typename T>
std::vector<Kernel> AllKernels() {
  using enum QLocation;
  // PageTiling<d, consumers, keys, stages of tiles, stages of pages, q, resident blocks>
  std::vector<Kernel> kernels = {
      MakePageKernel<T, PageTiling<64, 1, 64, 2, 3, kRegisters, 2>>(),
      MakePageKernel<T, PageTiling<64, 2, 128, 2, 4, kRegisters>>(),
      MakePageKernel<T, PageTiling<128, 1, 64, 1, 3, kRegisters, 2>>(),
      MakePageKernel<T, PageTiling<128, 2, 128, 2, 3, kRegisters>>(),
      MakePageKernel<T, PageTiling<256, 2, 64, 1, 2, kShared>>(),
  };
  // An FP8 request gives bfloat16.
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    // ScoreTiling<d, consumers, keys, stages, q>
    kernels.push_back(MakeScoreKernel<ScoreTiling<128, 2, 128, 3, kRegisters>>());
    kernels.push_back(MakeScoreKernel<ScoreTiling<256, 2, 96, 2, kShared>>());
  }
  return kernels;
}

}  // namespace attnd::gpu::sm90::fp8
