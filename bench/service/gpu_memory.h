// Memory on a GPU, which stays until the process ends. A failure, or a build without CUDA, ends it.
#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace attnd::bench {

std::span<std::byte> AllocateOnGpu(int gpu, size_t bytes);
std::span<std::byte> CopyToGpu(int gpu, std::span<const std::byte> data);
std::string CopyFromGpu(std::span<const std::byte> data);

}  // namespace attnd::bench
