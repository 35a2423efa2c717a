// A Device is the CPU or one GPU, as the C interface needs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/segment.h"

namespace attnd::c {

// Its methods work as those of BorrowingCudaAttention do. It is thread-safe.
class Device {
 public:
  // A run borrows this much memory, besides the scratch of its segments. The CPU needs none.
  struct Needs {
    int64_t plan_bytes = 0, workspace_bytes = 0;
  };
  struct Loan {
    void* stream = nullptr;
    Needs size;
    std::byte* memory = nullptr;
  };

  // The arguments are those of attnd_open().
  static absl::StatusOr<std::unique_ptr<Device>> Open(std::string_view kind, int64_t number);

  virtual ~Device() = default;

  virtual bool is_cpu() const = 0;

  virtual absl::StatusOr<KernelPlan> Plan(const Segment& segment) const = 0;
  virtual absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const = 0;

  virtual absl::StatusOr<Needs> Measure(std::span<const Segment> segments) const = 0;
  virtual absl::StatusOr<Needs> Measure(std::span<const BackwardSegment> segments) const = 0;

  virtual absl::Status Run(std::span<const Segment> segments, const Loan& loan) = 0;
  virtual absl::Status Run(std::span<const BackwardSegment> segments, const Loan& loan) = 0;

  virtual absl::Status Write(std::span<const float> words, float* to, void* stream) = 0;
};

}  // namespace attnd::c
