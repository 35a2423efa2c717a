// Every device makes these checks on the parts in a run. Each fails with INVALID_ARGUMENT.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/segment.h"

namespace attnd {

// The backward pass reads neither pages nor FP8.
absl::Status CheckHasNoPages(const BackwardSegment& segment);

// The part is not empty.
absl::Status CheckPart(const Segment& segment, int32_t tile_rows);
absl::Status CheckPart(const BackwardSegment& segment, int32_t tile_keys);

// Two parts of one sequence in one run would race for its sums.
absl::Status CheckScratchIsNotShared(std::span<const BackwardSegment* const> parts);

}  // namespace attnd
