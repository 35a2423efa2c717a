#include "kernels/cuda/backward/sm80/table.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm80Float32BackwardKernels() { return backward::PortableKernels<float>(); }

}  // namespace attnd::gpu
