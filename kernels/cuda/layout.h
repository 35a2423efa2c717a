// Lays segments out as the work items of a launch. Plain host code.
#pragma once

#include <cstdint>

#include "attnd/kernels/segment.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/work.h"

namespace attnd::gpu {

// Item numbers, and the claims past the last of them, stay within 31 bits.
inline constexpr int64_t kMaxLaunchItems = 1 << 30;

// What the order of the items depends on. No result does.
struct GpuSize {
  int multiprocessors = 0;
  int l2_bytes = 0;
};

// The number of work items in the segment's part.
int64_t CountItems(const Segment& segment, const Kernel& kernel);

// The scratch memory that the kernel needs for the whole of a segment with aligned rows.
int64_t KernelScratchBytes(const Segment& segment, const Kernel& kernel);

// The number of tiles that the segment's last rows visit. Longer segments should run first.
int32_t LongestItem(const Segment& segment, const Kernel& kernel);

// scale = q_factor * rest, exactly.
struct SplitScale {
  // 0 or a signed power of two, so that multiplying q by it rounds only a subnormal product. It
  // leaves a positive rest, under which the largest product is the largest score. In the dtypes
  // with float32's range it also leaves a rest of at least 1, so that no product overflows where
  // its score would not.
  float q_factor;
  float rest;

  SplitScale(float scale, DType dtype);
};

// Fills all of `plan` but its tensor maps.
void LayOutSegment(const Segment& segment, const Kernel& kernel, int32_t first_item,
                   const GpuSize& gpu, SegmentPlan& plan);

}  // namespace attnd::gpu
