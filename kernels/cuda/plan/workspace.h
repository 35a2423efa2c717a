// The workspace is the device memory in which one launch keeps its partial results, stacks and
// summaries.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/cuda/plan/summary.h"
#include "kernels/cuda/plan/work.h"

namespace attnd::gpu {

// A launch cuts its keys only until the GPU is full, so what it needs follows the size of the GPU
// and not that of the work. This much holds the deepest stacks of the widest kernel.
inline constexpr int64_t kWorkspaceBytesPerMultiprocessor = 1 << 20;

// A Workspace hands out that memory from its start. Each launch begins with all of it.
class Workspace {
 public:
  // Unless `most_taken` is null, it is raised to the most bytes that this or a copy has handed out.
  Workspace(std::byte* memory, int64_t bytes, int64_t* most_taken = nullptr)
      : memory_(memory), left_(bytes), most_taken_(most_taken) {}

  int64_t left() const { return left_; }

  // Returns room for `count` elements, or null if too little is left.
  template <typename T>
  T* Take(int64_t count) {
    const int64_t bytes =
        CeilDiv<int64_t>(count * sizeof(T), kScratchAlignment) * kScratchAlignment;
    if (bytes > left_) return nullptr;
    left_ -= bytes;
    taken_ += bytes;
    if (most_taken_ != nullptr && taken_ > *most_taken_) *most_taken_ = taken_;
    return reinterpret_cast<T*>(memory_ + (taken_ - bytes));
  }

 private:
  std::byte* memory_;
  int64_t left_;
  int64_t taken_ = 0;
  int64_t* most_taken_;
};

// Gives the plan's mask and bias a summary over `keys`, where that is worth a launch and there is
// room. Adds the jobs that write them. Without a summary, a kernel reads the array in every step.
void PlanSummaries(SegmentPlan& plan, Range keys, Workspace& workspace,
                   std::vector<SummaryJob>& jobs);

}  // namespace attnd::gpu
