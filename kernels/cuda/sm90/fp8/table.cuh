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
  // PageTiling<d, consumers, keys, stages of tiles, stages of codes, q, resident blocks>
  std::vector<Kernel> kernels = {
      MakePageKernel<T, PageTiling<64, 1, 64, 2, 6, kRegisters, 2>>(),
      MakePageKernel<T, PageTiling<64, 2, 128, 2, 4, kRegisters>>(),
      // More stages of codes would take the room of the stack, and be slower.
      MakePageKernel<T, PageTiling<128, 1, 64, 1, 4, kRegisters, 2>>(),
      // q stays in shared memory, which leaves registers for the widener.
      MakePageKernel<T, PageTiling<128, 2, 128, 2, 3, kShared>>(),
      // A second stage of tiles would leave too little room for the codes.
      MakePageKernel<T, PageTiling<256, 2, 64, 1, 4, kShared>>(),
  };
  // An FP8 request gives bfloat16.
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    // ScoreTiling<d, consumers, keys, stages>
    // Here the softmax outlasts both products, so a third consumer keeps the tensor cores fed.
    kernels.push_back(MakeScoreKernel<ScoreTiling<128, 3, 80, 3>>());
    // With more keys, a consumer would spill registers.
    kernels.push_back(MakeScoreKernel<ScoreTiling<256, 2, 96, 2>>());
  }
  return kernels;
}

}  // namespace attnd::gpu::sm90::fp8
