#include "kernels/cuda/indexed/forward.cuh"

namespace attnd::gpu {

std::vector<Kernel> IndexedBFloat16Kernels() { return indexed::AllKernels<__nv_bfloat16>(); }

}  // namespace attnd::gpu
