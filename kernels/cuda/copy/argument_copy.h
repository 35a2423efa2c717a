// This file copies from the host to the device through the arguments of a kernel. CUDA takes those
// at the launch. So unlike cudaMemcpyAsync(), it needs no buffer that outlives the call, and a
// captured graph holds the bytes themselves.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

namespace attnd::gpu {

// `to` and the size of `from` are multiples of 4 bytes.
cudaError_t LaunchArgumentCopy(std::span<const std::byte> from, void* to, cudaStream_t stream);

}  // namespace attnd::gpu
