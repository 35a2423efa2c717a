// This file declares attention on an NVIDIA GPU. It is present if the library was built with CUDA,
// which defines ATTND_HAVE_CUDA for its users.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/fp8.h"
#include "attnd/kernels/segment.h"

namespace attnd {

// Turns a CUDA error into OK, RESOURCE_EXHAUSTED when memory ran out, or UNAVAILABLE. `action` goes
// into the message.
absl::Status CudaStatus(cudaError_t error, std::string_view action);

// A CudaAttention launches kernels on one stream of one device. Plan() is thread-safe. Run() is
// not, so give each stream its own CudaAttention.
class CudaAttention {
 public:
  static constexpr int kMaxHeadDim = 576;

  struct Options {
    int device = 0;
    // The caller owns the stream. The default is CUDA's default stream.
    cudaStream_t stream = nullptr;
    // Use the kernels for sm_80 and later even where the device has faster ones.
    bool force_portable = false;
    // With force_portable, use only the kernels that fit the 99 KiB of shared memory of sm_86.
    bool force_small = false;
  };

  // Takes all the memory that it will ever need. Fails on a device older than sm_80.
  static absl::StatusOr<std::unique_ptr<CudaAttention>> Create(const Options& options);

  virtual ~CudaAttention() = default;

  // Fails with INVALID_ARGUMENT on a segment that no kernel here computes.
  virtual absl::StatusOr<KernelPlan> Plan(const Segment& segment) const = 0;

  // Queues the segments on the stream and returns; `segments` may then be freed. Those with the
  // same KernelPlan::name run in one launch. Makes the device current on the calling thread.
  virtual absl::Status Run(std::span<const Segment> segments) = 0;

  // These two do for the backward pass what Plan() and Run() do for the forward pass.
  virtual absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const = 0;
  virtual absl::Status RunBackward(std::span<const BackwardSegment> segments) = 0;

  // Queues the quantizations on the stream, as Run() does.
  virtual absl::Status Quantize(std::span<const Quantization> quantizations) = 0;
};

}  // namespace attnd
