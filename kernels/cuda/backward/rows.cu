// This file compiles the kernels of the first and the last stage, which every GPU runs.
#include <vector>

#include "attnd/kernels/problem.h"
#include "kernels/cuda/backward/finish.cuh"
#include "kernels/cuda/backward/make_kernel.cuh"
#include "kernels/cuda/backward/prepare.cuh"

namespace attnd::gpu {
namespace backward {
namespace {

// The kernel serves head dims up to `most`.
template <typename T, int kDim>
Kernel MakePrepare(int most = kDim) {
  using Block = Prepare<T, kDim>;
  constexpr int kResident = sizeof(T) == 2 ? 6 : 2;
  return MakeKernel<T, Family::kSm80, Block, kResident>(Stage::kPrepare, most, kBlockRows,
                                                        Block::kKeys);
}

template <typename T>
void AddRowKernels(std::vector<Kernel>& to) {
  to.insert(to.end(),
            {MakePrepare<T, 64>(), MakePrepare<T, 128>(), MakePrepare<T, 256>(kMaxHeadDim),
             MakeKernel<T, Family::kSm80, Finish<T>, 1>(Stage::kFinish, kMaxHeadDim, kBlockRows,
                                                        kFinishKeys)});
}

}  // namespace
}  // namespace backward

std::vector<Kernel> PrepareAndFinishKernels() {
  std::vector<Kernel> kernels;
  backward::AddRowKernels<__nv_bfloat16>(kernels);
  backward::AddRowKernels<__half>(kernels);
  backward::AddRowKernels<float>(kernels);
  return kernels;
}

}  // namespace attnd::gpu
