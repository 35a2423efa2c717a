// This file rounds rows to FP8 on the device.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "attnd/kernels/fp8.h"

namespace attnd::gpu {

// Queues the quantizations, many to a launch.
cudaError_t LaunchQuantizations(std::span<const Quantization> quantizations, cudaStream_t stream);

}  // namespace attnd::gpu
