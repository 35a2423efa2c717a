// This file lays one segment out as work items. It is plain host code.
#pragma once

#include <cstdint>
#include <tuple>

#include "attnd/kernels/segment.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"

namespace attnd::gpu {

// Item numbers, and the claims past the last of them, stay within 31 bits.
inline constexpr int64_t kMaxLaunchItems = 1 << 30;

// GpuSize holds the facts about a GPU that decide the length and the order of the items. No result
// depends on them.
struct GpuSize {
  int multiprocessors = 0;
  int l2_bytes = 0;
  int shared_bytes = 0;  // Each multiprocessor has this much shared memory.
};

// Returns the least that a kernel must compute for these scores.
Variant VariantFor(const Segment& segment);

// Returns whether a key's score depends only on the query's values, and not on its row.
bool ScoresRowsAlike(const Segment& segment);

// Returns the options that make such a score. Forks share their work only where these are equal.
std::tuple<float, float> ScoringKey(const Scoring& scoring);

// Returns how many query heads share a block. That is all those of a KV head if it saves blocks, or
// else 1.
int32_t ChoosePack(const Segment& segment, const Kernel& kernel);

// Returns the number of work items that the segment's part has for each run.
int64_t CountItems(const Segment& segment, const Kernel& kernel);

// Returns the number of tiles that the segment's last rows visit. Longer segments should run first.
int32_t LongestItem(const Segment& segment, const Kernel& kernel);

// SplitScale divides a scale into two factors, so that scale = q_factor * rest exactly.
struct SplitScale {
  // This is 0 or a signed power of two, so that multiplying q by it rounds only a subnormal
  // product. It leaves a positive rest, under which the largest product is the largest score. In
  // the dtypes with float32's range it also leaves a rest of at least 1, so that no product
  // overflows where its score would not.
  float q_factor;
  float rest;

  SplitScale(float scale, DType dtype);
};

// Returns a layout in which all keys are one split. Its items are numbered from `first_item`.
SegmentLayout LayOutSegment(const Segment& segment, const Kernel& kernel, int32_t first_item,
                            const GpuSize& gpu);

}  // namespace attnd::gpu
