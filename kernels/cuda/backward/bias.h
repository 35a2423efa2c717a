// This file starts the kernels that compute the gradient of a bias.
#pragma once

#include <cuda_runtime_api.h>

#include "attnd/kernels/backward_segment.h"
#include "kernels/cuda/backward/plan.h"

namespace attnd::gpu::backward {

// Queues all that `part` does to its BiasSums. `plan` is the part's, and its Prepare stage must
// have been queued. The stream keeps the parts of a problem in order.
cudaError_t LaunchBiasGradient(const BackwardSegment& part, const Plan& plan, cudaStream_t stream);

}  // namespace attnd::gpu::backward
