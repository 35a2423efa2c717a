#include "kernels/cuda/backward/sm90/table.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm90Float16BackwardKernels() { return backward::HopperKernels<__half>(); }

}  // namespace attnd::gpu
