// Makes a kernel of a class that lives in shared memory, and whose Run() takes one item.
#pragma once

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu::backward {

// kResident blocks should fit the registers of one multiprocessor.
template <typename Block, int kResident>
__global__ void __launch_bounds__(Block::kThreads, kResident)
    RunItem(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<Block*>(shared_memory)->Run(launch);
}

// A device leaves out a kernel that needs more shared memory than it has. By default, the kernel
// must fit every device of its family.
template <typename T, Family kFamily, typename Block, int kResident,
          int kRoom = kFamily == Family::kSm90 ? kMaxHopperSharedBytes : kMaxPortableSharedBytes>
Kernel MakeKernel(Stage stage, int dim, int tile_rows, int tile_keys) {
  static_assert(sizeof(Block) <= kRoom);
  return {.function = reinterpret_cast<const void*>(&RunItem<Block, kResident>),
          .stage = stage,
          .family = kFamily,
          .dtype = kDTypeOf<T>,
          .variant = Variant::kGeneral,
          .head_dim = dim,
          .value_dim = dim,
          .tile_rows = tile_rows,
          .tile_keys = tile_keys,
          .threads = Block::kThreads,
          .shared_bytes = sizeof(Block)};
}

}  // namespace attnd::gpu::backward
