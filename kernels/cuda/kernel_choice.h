// This file decides which kernel runs a segment.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels/segment.h"
#include "kernels/cuda/kernel.h"

namespace attnd::gpu {

// Returns the kernels of a device, in order of preference. They live as long as the process.
std::vector<const Kernel*> KernelsFor(Family newest);

// Returns whether a kernel reads the segment's pages of FP8 where they lie. Any other FP8 is first
// widened into the scratch; see copy/repack.h.
bool ReadsFp8InPlace(const Segment& segment);

// Returns the first of `kernels` that computes this stage of the segment. The choice looks only at
// the segment's dtype, head dims, lengths, GQA ratio and options, and at whether it has pages or
// FP8.
absl::StatusOr<const Kernel*> ChooseKernel(const std::vector<const Kernel*>& kernels,
                                           const Segment& segment, Stage stage = Stage::kForward);

}  // namespace attnd::gpu
