// Copies to and from the current GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "server/memory/staging_pool.h"
#include "server/worker/backend.h"

namespace attnd {

absl::StatusOr<std::unique_ptr<StagingLane>> MakeCudaLane(size_t buffer_bytes);

// Implements Backend::StartCopies(). Threads may share the stream.
absl::StatusOr<std::unique_ptr<Transfer>> StartCudaCopies(Direction direction,
                                                          std::span<const Copy> copies,
                                                          cudaStream_t stream);

}  // namespace attnd
