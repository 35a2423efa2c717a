#include "kernels/cuda/sm90/fp8/table.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm90BFloat16Fp8Kernels() { return sm90::fp8::AllKernels<__nv_bfloat16>(); }

}  // namespace attnd::gpu
