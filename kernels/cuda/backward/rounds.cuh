// This file lists the steps of a sweep in rounds, so that it skips hidden tiles at any length.
#pragma once

#include <cstdint>

#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/tile/fragment.cuh"
#include "kernels/cuda/tile/steps.cuh"

namespace attnd::gpu::backward {

// A Round has as many of an item's steps as one StepList can list, and lives in shared memory.
// Without a summary, one round has all the steps.
template <int kCapacity>
class Round {
 public:
  // One warp lists the round that starts at step `first` of `steps`, as StepList::Fill() does.
  template <typename Area>
  ATTND_DEVICE void Fill(const SegmentPlan& plan, const WorkItem& item, int first, int steps,
                         Area area) {
    list_.Fill(plan, item, steps - first, [&](int index) { return area(first + index); });
    if (Lane() != 0) return;
    const int seen = list_.listed() + list_.skipped();
    const int end = seen == 0 ? steps : first + seen;
    first_ = first;
    size_ = end - first - list_.skipped();
    next_ = end < steps ? end : 0;
  }

  // All lanes of a warp call each of these three together.
  ATTND_DEVICE int first() const { return Uniform(first_); }
  // Returns how many steps of the round show a score. That may be none, in any round.
  ATTND_DEVICE int size() const { return Uniform(size_); }
  // Returns the first step of the next round, or 0 if this round is the last.
  ATTND_DEVICE int next() const { return Uniform(next_); }

  ATTND_DEVICE Step operator[](int n) const {
    Step step = list_[n];
    step.index += first_;
    return step;
  }

 private:
  static_assert(kCapacity >= kWarpSize, "a list that has a summary must see some step");

  StepList<kCapacity> list_;
  int32_t first_, size_, next_;
};

}  // namespace attnd::gpu::backward
