// This file plans one forward launch: which forks share their pages, how long the runs are, and in
// which order the items go. These choices follow the load, and none of them changes a bit of any
// result. It is plain host code.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "attnd/kernels/segment.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/layout.h"
#include "kernels/cuda/plan/summary.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/plan/workspace.h"

namespace attnd::gpu {

// A ScheduleOf holds all that a launch sends to the device.
template <typename Plan>
struct ScheduleOf {
  std::vector<Plan> plans;          // Their tensor maps are not yet filled in.
  std::vector<const void*> q_rows;  // SegmentLayout::q_rows points into this table.
  std::vector<SummaryJob> summaries;
  int32_t blocks = 0;
  float* stacks = nullptr;
  int32_t stack_floats = 0;
  bool short_items = false;
};
using Schedule = ScheduleOf<SegmentPlan>;

struct ScheduleOptions {
  GpuSize gpu;
  Workspace workspace;
  const void* const* q_rows = nullptr;  // The device will hold Schedule::q_rows here.
  bool share_pages = true;
};

// Plans a launch of the segments, which have at most kMaxLaunchItems items in all. Returns nothing
// if the partial results of forks don't fit the workspace. That never happens without
// `share_pages`.
std::optional<Schedule> ScheduleForward(std::span<const Segment> segments, const Kernel& kernel,
                                        ScheduleOptions options);

// Returns the most workspace that the segment uses when it runs alone.
int64_t WorkspaceBytes(const Segment& segment, const Kernel& kernel, const GpuSize& gpu);

}  // namespace attnd::gpu
