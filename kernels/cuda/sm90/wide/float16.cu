#include "kernels/cuda/sm90/wide/forward.cuh"

namespace attnd::gpu {

std::vector<Kernel> Sm90Float16WideKernels() { return sm90::wide::AllKernels<__half>(); }

}  // namespace attnd::gpu
