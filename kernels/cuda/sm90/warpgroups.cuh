// A Hopper kernel gives each of its warpgroups one job, and divides the registers to suit.
#pragma once

#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu::sm90 {

// Returns the forward block's shared state, once all of its threads may use the barriers.
template <typename Block>
ATTND_DEVICE Block& StartForwardBlock() {
  extern __shared__ __align__(1024) char shared_memory[];
  Block& block = *reinterpret_cast<Block*>(shared_memory);
  if (threadIdx.x == 0) block.InitBarriers();
  // The merge kernel may start on a multiprocessor as soon as this kernel leaves it.
  asm volatile("griddepcontrol.launch_dependents;");
  __syncthreads();
  return block;
}

// Leaves each thread of the warpgroup this many registers, and gives the rest to the block.
template <int kRegisters>
ATTND_DEVICE void ShrinkRegistersTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Waits until the block has enough spare registers for each thread of the warpgroup to have these.
template <int kRegisters>
ATTND_DEVICE void GrowRegistersTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace attnd::gpu::sm90
