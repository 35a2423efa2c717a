#include "kernels/cuda/backward/sm80/table.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm80BFloat16BackwardKernels() {
  return backward::PortableKernels<__nv_bfloat16>();
}

}  // namespace attnd::gpu
