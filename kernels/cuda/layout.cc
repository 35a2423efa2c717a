#include "kernels/cuda/layout.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace attnd::gpu {
namespace {

int32_t GroupHeads(const Segment& segment, int64_t l2_bytes) {
  const int32_t sharing = segment.heads / segment.kv_heads;
  // Where all row blocks are equally long there is nothing to balance, and one KV head at a time is
  // easiest on the cache.
  if (segment.rows.begin + segment.scoring.band.upper >= segment.kv_len - 1) return sharing;
  const int64_t head_bytes = std::max<int64_t>(1, segment.kv_len) *
                             (segment.head_dim + segment.value_dim) * SizeOf(segment.dtype);
  const int64_t all_kv_heads = int64_t{segment.sequences.size()} * segment.kv_heads;
  // Each half of the cache may hold a copy of its own, and q and out pass through it too.
  const int64_t fitting = l2_bytes / 3 / head_bytes;
  return static_cast<int32_t>(std::clamp<int64_t>(fitting, 1, all_kv_heads) * sharing);
}

}  // namespace

int64_t CountItems(const Segment& segment, const Kernel& kernel) {
  const int64_t sequences = segment.sequences.size();
  if (kernel.family != Family::kDecode)
    return sequences * segment.heads * CeilDiv(segment.rows.size(), kernel.tile_rows);
  const decode::Layout layout(segment, kernel.tile_keys);
  return sequences * segment.kv_heads * layout.slot_blocks * layout.splits;
}

int64_t KernelScratchBytes(const Segment& segment, const Kernel& kernel) {
  if (kernel.family != Family::kDecode) return 0;
  const decode::Layout layout(segment, kernel.tile_keys);
  return int64_t{segment.batch} * segment.kv_heads * layout.slot_blocks *
         layout.GroupBytes(segment.value_dim);
}

int32_t LongestItem(const Segment& segment, const Kernel& kernel) {
  if (kernel.family == Family::kDecode)
    return decode::Layout(segment, kernel.tile_keys).split_steps;
  const Range last_rows = {Max(segment.rows.begin, segment.rows.end - kernel.tile_rows),
                           segment.rows.end};
  return VisitedTiles(segment.scoring.band, last_rows, segment.kv_len, kernel.tile_keys).count();
}

SplitScale::SplitScale(float scale, DType dtype) : q_factor(0), rest(1) {
  if (scale == 0) return;
  const int exponent =
      dtype == DType::kFloat16 ? 0 : std::clamp(std::ilogb(scale), FLT_MIN_EXP - 1, 0);
  q_factor = std::copysign(std::ldexp(1.0f, exponent), scale);
  rest = scale / q_factor;
}

void LayOutSegment(const Segment& segment, const Kernel& kernel, int32_t first_item,
                   const GpuSize& gpu, SegmentPlan& plan) {
  const SplitScale scale(segment.scoring.scale, segment.dtype);
  plan.segment = segment;
  plan.segment.scoring.scale = scale.rest;
  plan.q_factor = scale.q_factor;
  plan.items = {first_item, first_item + static_cast<int32_t>(CountItems(segment, kernel))};
  if (segment.kv_len == 0) plan.segment.page_table = {};
  if (kernel.family == Family::kDecode) {
    plan.decode = {segment, kernel.tile_keys};
  } else {
    plan.row_blocks = CeilDiv(segment.rows.size(), kernel.tile_rows);
    plan.group_heads = GroupHeads(segment, gpu.l2_bytes);
  }
}

}  // namespace attnd::gpu
