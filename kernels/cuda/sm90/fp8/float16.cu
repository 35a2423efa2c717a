#include "kernels/cuda/sm90/fp8/table.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm90Float16Fp8Kernels() { return sm90::fp8::AllKernels<__half>(); }

}  // namespace attnd::gpu
