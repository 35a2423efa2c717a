// This file lays backward segments out as scratch memory and work items. It is plain host code.
#pragma once

#include <cstdint>
#include <span>

#include "attnd/kernels/backward_segment.h"
#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/layout.h"
#include "kernels/cuda/plan/schedule.h"

namespace attnd::gpu::backward {

// A Part is a segment, with its scratch laid out for the kernel of its main stage.
struct Part {
  Part(const BackwardSegment& of, const Kernel& main);

  // Returns the scratch that the whole segment needs, which is a multiple of 128 bytes.
  int64_t ScratchBytes() const;
  // Returns a limit on the items of any stage of any part of the segment.
  int64_t MostItems(const Kernel& main) const;

  BackwardSegment segment;
  Scratch scratch;
  Strands strands;  // Their partial results follow the rest of the scratch.
};

// These do what their namesakes in plan/layout.h do, with the kernel of any stage. A stage may have
// no items.
int64_t CountItems(const Part& part, const Kernel& kernel);
int64_t LongestItem(const Part& part, const Kernel& kernel);
Plan LayOutSegment(const Part& part, const Kernel& kernel, int32_t first_item, const GpuSize& gpu);

// Plans the launch of one stage. Each part must have items in that stage.
ScheduleOf<Plan> ScheduleStage(std::span<const Part> parts, const Kernel& kernel,
                               const GpuSize& gpu, Workspace workspace);

}  // namespace attnd::gpu::backward
