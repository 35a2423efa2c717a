// This file declares attention on a GPU for a program that has streams and an allocator of its own.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/segment.h"

namespace attnd {

// LaunchMemory is the device memory that a run's launches need, besides the segments' scratch.
struct LaunchMemory {
  int64_t plan_bytes = 0;
  int64_t workspace_bytes = 0;

  int64_t bytes() const { return workspace_bytes + plan_bytes; }
};

// A BorrowingCudaAttention gives the same bits as a CudaAttention. But each run names its stream,
// and lends the memory that it needs. A run never waits for the device, and leaves nothing in the
// host's memory for the device to read. So a CUDA graph may capture it.
//
// It is thread-safe. It must outlive the work that it has queued, and the graphs that hold any.
class BorrowingCudaAttention {
 public:
  // A Loan is what one run borrows until its work is done.
  struct Loan {
    cudaStream_t stream = nullptr;
    LaunchMemory size;            // This is what Measure() gave.
    std::byte* memory = nullptr;  // It has size.bytes(), aligned to kScratchAlignment.
  };

  // Works as CudaAttention::Create() does, and may be called while a graph is being captured.
  static absl::StatusOr<std::unique_ptr<BorrowingCudaAttention>> Create(int device,
                                                                        bool force_portable);

  virtual ~BorrowingCudaAttention() = default;

  virtual absl::StatusOr<KernelPlan> Plan(const Segment& segment) const = 0;
  virtual absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const = 0;

  // Returns what a run of the segments needs. The answer depends on how their pointers are aligned,
  // on whether v is k, and on their pages, but not otherwise on their addresses.
  virtual absl::StatusOr<LaunchMemory> Measure(std::span<const Segment> segments) const = 0;
  virtual absl::StatusOr<LaunchMemory> Measure(std::span<const BackwardSegment> segments) const = 0;

  // Queues the segments and returns. Makes the device current on the calling thread.
  virtual absl::Status Run(std::span<const Segment> segments, const Loan& loan) = 0;
  virtual absl::Status Run(std::span<const BackwardSegment> segments, const Loan& loan) = 0;

  // Queues a copy of `words` from the host, under the same rules as a run. They may then be freed.
  virtual absl::Status Write(std::span<const float> words, float* to, cudaStream_t stream) = 0;
};

}  // namespace attnd
