// Which kernel runs a segment.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels/segment.h"
#include "kernels/cuda/kernel.h"

namespace attnd::gpu {

// The kernels of a device, in order of preference. They live as long as the process.
std::vector<const Kernel*> KernelsFor(Family newest);

// The first of `kernels` that computes this stage of the segment. Looks at its dtype, head dims,
// lengths and options only.
absl::StatusOr<const Kernel*> ChooseKernel(const std::vector<const Kernel*>& kernels,
                                           const Segment& segment, Stage stage = Stage::kForward);

}  // namespace attnd::gpu
