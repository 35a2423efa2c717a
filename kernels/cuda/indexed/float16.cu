#include "kernels/cuda/indexed/forward.cuh"

namespace attnd::gpu {

std::vector<Kernel> IndexedFloat16Kernels() { return indexed::AllKernels<__half>(); }

}  // namespace attnd::gpu
