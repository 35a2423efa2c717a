#include "kernels/cuda/indexed/forward.cuh"

namespace attnd::gpu {

std::vector<Kernel> IndexedFloat32Kernels() { return indexed::AllKernels<float>(); }

}  // namespace attnd::gpu
