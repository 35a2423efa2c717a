// Describes a segment's inputs to TMA, Hopper's copy engine.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"

namespace attnd::gpu::sm90 {

// Fills the maps of each plan from its segment. Each sequence's length is an axis of the map, so
// that the hardware itself keeps a tile's tail out of the neighbouring sequence.
absl::Status EncodeTensorMaps(const Kernel& kernel, std::span<SegmentPlan> plans);
absl::Status EncodeTensorMaps(const Kernel& kernel, std::span<backward::Plan> plans);

}  // namespace attnd::gpu::sm90
