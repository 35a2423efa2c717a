#include "kernels/cuda/backward/sm80/table.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm80Float16BackwardKernels() { return backward::PortableKernels<__half>(); }

}  // namespace attnd::gpu
