// This file lists every Hopper forward kernel that is compiled, with its tile sizes.
#pragma once

#include <vector>

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm90/forward.cuh"

namespace attnd::gpu::sm90 {

template <typename T>
std::vector<Kernel> AllKernels() {
  using enum Variant;
  using enum QLocation;
  // Tiling<d, dv, consumers, keys, stages, q, resident blocks>
  return {
      // One consumer is for few slots or few keys; kernel_choice.cc says how few.
      MakeKernel<T, kPlain, Tiling<64, 64, 1, 64, 2, kRegisters, 3>>(),
      // Here the softmax outlasts both products, so a third consumer keeps the tensor cores fed.
      MakeKernel<T, kPlain, Tiling<64, 64, 3, 128, 3, kSharedTwice>>(),
      MakeKernel<T, kPlain, Tiling<128, 128, 1, 64, 2, kRegisters, 2>>(),
      // A third stage would take the room of the near partials, and gain only a percent.
      MakeKernel<T, kPlain, Tiling<96, 96, 3, 96, 2, kShared>>(),
      // q in registers spares shared memory's bandwidth, and lets the next q load early. Three
      // consumers with 80 keys are 3% faster on long sequences, and as much slower on short ones.
      MakeKernel<T, kPlain, Tiling<128, 128, 2, 128, 2, kRegisters>>(),
      // From here on, a tile has as many keys as 227 KiB of shared memory hold.
      MakeKernel<T, kPlain, Tiling<192, 128, 2, 128, 2, kShared>>(),
      MakeKernel<T, kPlain, Tiling<192, 192, 2, 112, 2, kShared>>(),
      MakeKernel<T, kPlain, Tiling<256, 256, 2, 80, 2, kShared>>(),
      // Short tiles let a padding mask hide more of them, and leave registers for the options.
      MakeKernel<T, kMasked, Tiling<64, 64, 1, 64, 2, kRegisters, 3>>(),
      MakeKernel<T, kMasked, Tiling<64, 64, 3, 64, 4, kRegisters>>(),
      MakeKernel<T, kGeneral, Tiling<64, 64, 3, 64, 4, kRegisters>>(),
      MakeKernel<T, kMasked, Tiling<128, 128, 2, 128, 2, kRegisters>>(),
      // q stays in shared memory, which leaves registers for the options.
      MakeKernel<T, kGeneral, Tiling<128, 128, 2, 128, 2, kShared>>(),
      MakeKernel<T, kGeneral, Tiling<256, 256, 2, 64, 2, kShared>>(),
  };
}

}  // namespace attnd::gpu::sm90
