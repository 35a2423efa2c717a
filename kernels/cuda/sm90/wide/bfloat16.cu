#include "kernels/cuda/sm90/wide/forward.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm90BFloat16WideKernels() { return sm90::wide::AllKernels<__nv_bfloat16>(); }

}  // namespace attnd::gpu
