#include "kernels/cuda/backward/sm90/table.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm90BFloat16BackwardKernels() {
  return backward::HopperKernels<__nv_bfloat16>();
}

}  // namespace attnd::gpu
