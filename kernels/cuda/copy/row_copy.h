// This file makes strided copies on the device, at any alignment.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "attnd/kernels/segment.h"

namespace attnd::gpu {

// Copies the rows of some sequences and tokens, for all heads.
struct RowCopy {
  InputView from;
  PageTable from_pages;
  OutputView to;
  DType dtype;
  Range sequences;
  Range tokens;
  int32_t heads;
  int32_t dim;
  int32_t padded_dim;  // The elements from `dim` up to this one are written as zeros.
  // If these are set, `from` holds FP8 codes, which the copy widens to `dtype`. Each run of
  // `heads_per_scale` heads shares a scale.
  InputView scales;
  int32_t heads_per_scale = 1;
  bool adds = false;  // If this is set, the `dim` elements are added to those that `to` holds.
};

// Queues the copies, many to a launch. Those that add run after all others.
cudaError_t LaunchRowCopies(std::span<const RowCopy> copies, cudaStream_t stream);

}  // namespace attnd::gpu
