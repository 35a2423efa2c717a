// This kernel writes the summaries of masks, sparse patterns and biases.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/cuda/plan/summary.h"

namespace attnd::gpu {

cudaError_t LaunchSummaries(std::span<const SummaryJob> jobs, cudaStream_t stream);

}  // namespace attnd::gpu
