// Kernels move rows in chunks of 16 bytes. A tensor whose address, strides or head dim do not allow
// that is copied to the segment's scratch memory, padded with zeros. The values, and so the
// result's bits, are the same. FP8 is widened in the same way, unless the kernel takes it as it is.
#pragma once

#include <cstdint>
#include <vector>

#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/segment.h"
#include "kernels/cuda/copy/row_copy.h"
#include "kernels/cuda/kernel.h"

namespace attnd::gpu {

// Returns whether a kernel can address the segment's pages of k and v.
bool HasAlignedPages(const Segment& segment);

// Returns a view of FP8 in which each pair of codes counts as one 16-bit element.
InputView AsPairs(const InputView& codes);

// Returns the scratch that repacking needs. That is 0 if the kernels can address all of the segment
// as it is.
int64_t RepackBytes(const Segment& segment, const Kernel& kernel);
int64_t RepackBytes(const BackwardSegment& segment);

// Returns the segment to launch instead, and adds the copies that must run before and after it.
// They touch only the rows and the key tiles of the segment's part. A kernel with FP8 scores gets q
// and k as pairs of codes, and so half the head dim.
Segment Repack(const Segment& segment, const Kernel& kernel, std::vector<RowCopy>& before,
               std::vector<RowCopy>& after);

// Repacks a backward segment in the same way, with `place` as the scratch memory. A sequence's
// first part packs all its inputs.
BackwardSegment Repack(const BackwardSegment& segment, void* place, std::vector<RowCopy>& before,
                       std::vector<RowCopy>& after);

}  // namespace attnd::gpu
