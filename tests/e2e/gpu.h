// The first GPU, as this process sees it beside the server. In a build without CUDA, all but
// HaveGpu() throws, as it does when CUDA fails.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "attnd/client/client.h"

namespace attnd::e2e {

bool HaveGpu();

// What all processes together hold of its memory.
int64_t GpuBytesInUse();

enum class GpuMemoryKind : uint8_t { kPlain, kManaged, kPooled };

// Freed with its last copy.
std::shared_ptr<std::byte> GpuAllocate(size_t bytes, GpuMemoryKind kind = GpuMemoryKind::kPlain);

// Either may be on the GPU. It has ended when this returns.
void GpuCopy(std::span<const std::byte> from, std::span<std::byte> to);

// A stream that the default one doesn't wait for.
std::shared_ptr<CUstream_st> NewGpuStream();

// Queues a pause and then a copy within the GPU, and returns at once.
void GpuCopyLater(std::span<const std::byte> from, std::span<std::byte> to, CUstream_st* stream);

}  // namespace attnd::e2e
