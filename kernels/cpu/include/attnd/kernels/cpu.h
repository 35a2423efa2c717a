// Attention on the CPU: the same tiled algorithm as on the GPU, in SIMD chosen at run time.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "attnd/kernels/available_cpus.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/fp8.h"
#include "attnd/kernels/segment.h"

namespace attnd {

// Owns a pool of threads. Thread-safe; concurrent runs take turns.
class CpuAttention {
 public:
  struct Options {
    // Counts the thread that calls Run(). Results do not depend on it.
    int threads = AvailableCpus();
  };

  static absl::StatusOr<std::unique_ptr<CpuAttention>> Create(const Options& options);

  virtual ~CpuAttention() = default;

  // For people: the instruction set in use and the number of threads.
  virtual std::string Description() const = 0;

  virtual absl::StatusOr<KernelPlan> Plan(const Segment& segment) const = 0;

  // Returns when every segment is computed.
  virtual absl::Status Run(std::span<const Segment> segments) = 0;

  // The same for the backward pass. A run that fails has written nothing.
  virtual absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const = 0;
  virtual absl::Status RunBackward(std::span<const BackwardSegment> segments) = 0;

  // Returns when all rows are quantized.
  virtual void Quantize(std::span<const Quantization> quantizations) = 0;
};

}  // namespace attnd
