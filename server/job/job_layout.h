// A job's tensors lie in its own block of the device's memory, unless they lie in pages or with the
// caller. This file works out their addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "attnd/kernels/backward_problem.h"
#include "server/job/paged_keys.h"
#include "server/scheduler/operation.h"
#include "server/scheduler/role.h"

namespace attnd {

// JobInputs says how a job gets its tensors. Everything that it points to outlives the job.
struct JobInputs {
  // All inputs will come in a single Job::Write().
  bool in_one_write = false;
  // In a step on a cache, k and v lie in pages. A batch of caches has an entry for each row, all
  // with one format and as many tokens sent, and is in_one_write. A stateless request has none.
  std::span<const PagedKeys> pages;
  // The tensors that the caller keeps on a GPU, and that GPU's UUID. The kernel uses them where
  // they lie, so they are never written to the job or read from it. Each is aligned to its element.
  PerRole<std::byte*> in_place;
  std::string_view gpu;

  // Returns whether the job has tokens to store in pages of FP8.
  bool quantizes() const {
    return !pages.empty() && pages.front().format.fp8 && !pages.front().sent.empty();
  }
};

// A JobLayout gives each tensor of a job its place in the job's block of memory.
struct JobLayout {
  struct Extent {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  JobLayout(const Operation& operation, const JobInputs& inputs, int64_t scratch_bytes);

  // For a step's k and v, `bytes` counts only what the step appends. A tensor that lies in pages or
  // in place has no offset. But k and v wait in the block until a launch stores them as FP8.
  PerRole<Extent> tensors;
  Extent alibi_slopes, sinks, scales, page_table, refused_indices, scratch;
  int64_t total_bytes = 0;
};

// Returns the addresses that a kernel needs: `tensors`, and the slopes, sinks, scales and page
// table that `layout` places in `block`.
BackwardBuffers MakeBuffers(const PerRole<std::byte*>& tensors, const JobLayout& layout,
                            std::byte* block, std::span<const PagedKeys> pages);

// Returns stand-ins for MakeBuffers() to plan with, before there is any memory. They are aligned as
// the real buffers will be, which decides whether a kernel needs scratch to repack them.
BackwardBuffers BuffersToPlanWith(const JobInputs& inputs);

}  // namespace attnd
