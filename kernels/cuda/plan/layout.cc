#include "kernels/cuda/plan/layout.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

namespace attnd::gpu {
namespace {

// Returns whether all blocks of rows see about as many keys. They do without a causal mask, and
// where a few rows end a long sequence.
bool HasEvenBlocks(const Segment& segment) {
  return segment.rows.begin + segment.scoring.band.upper >= segment.kv_len - segment.kv_len / 8 - 1;
}

// Returns SegmentLayout::lead_gap. If one block has to leave consumers idle, it should be the one
// that sees the fewest keys. A mask's summary suits blocks that start at multiples of their size.
int16_t LeadGap(const Segment& segment, const Kernel& kernel, int32_t pack) {
  if (kernel.stage != Stage::kForward || !kernel.persistent() ||
      kernel.variant != Variant::kPlain || HasEvenBlocks(segment))
    return 0;
  const int32_t idle = kernel.tile_rows - 1 - (segment.rows.size() * pack - 1) % kernel.tile_rows;
  return static_cast<int16_t>(idle / kConsumerSlots * kConsumerSlots);
}

// Returns SegmentLayout::block_slots. With key indices, a block has slots of only one row.
int32_t BlockSlots(const Segment& segment, const Kernel& kernel, int32_t pack) {
  int32_t slots = kernel.tile_rows;
  while (segment.patterns.indexed() && pack % slots != 0) --slots;
  return slots;
}

int32_t GroupHeads(const Segment& segment, const Kernel& kernel, int32_t pack, int64_t l2_bytes) {
  const int32_t sharing = segment.heads / segment.kv_heads / pack;
  // With nothing to balance, one KV head at a time is easiest on the cache.
  if (HasEvenBlocks(segment)) return sharing;
  const int64_t head_bytes = std::max<int64_t>(1, segment.kv_len) *
                             (segment.head_dim + segment.value_dim) * SizeOf(segment.dtype);
  const int64_t all_kv_heads = int64_t{segment.sequences.size()} * segment.kv_heads;
  // Each half of the cache may hold a copy of its own, and q and out pass through it too.
  // A third of it holds so few wide heads that their items would leave the launch a ragged end.
  const int64_t fitting = l2_bytes / 3 * (kernel.wide_on_hopper() ? 2 : 1) / head_bytes;
  return static_cast<int32_t>(std::clamp<int64_t>(fitting, 1, all_kv_heads) * sharing);
}

// Returns whether a kernel can read the rows of a bias or a mask in whole, aligned chunks of 16
// bytes.
bool HasWideRows(const ScoreView& view, int32_t kv_len) {
  const int64_t elements = view.batch_stride | view.head_stride | view.row_stride | kv_len;
  return view.key_stride == 1 && elements * SizeOf(view.dtype) % 16 == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

// Returns whether each row of K and V fills whole lines of the L2 cache. Otherwise a line holds
// parts of two heads, and two blocks read it.
bool HasWholeCacheLines(const Segment& segment, const Kernel& kernel) {
  constexpr int kLineBytes = 128;
  const int size = kernel.fp8 ? 1 : SizeOf(segment.dtype);
  return (segment.head_dim | segment.value_dim) * size % kLineBytes == 0;
}

// Returns whether the softmax can apply the scale. It can if no option needs the scaled score
// before that. The softmax multiplies the scale by log2(e), which must not overflow.
bool SoftmaxCanScale(const Scoring& scoring) {
  return scoring.softcap == 0 && scoring.alibi_slopes == nullptr && scoring.bias.data == nullptr &&
         std::abs(scoring.scale) < 0x1p127f;
}

void SetCapTerms(double scale, double cap, SegmentLayout& layout) {
  double factor = scale / cap;
  layout.score_scale = 1;
  // The coefficients hold the factor up to its ninth power, and must stay within float's range.
  if (factor < 0x1p-12 || factor > 0x1p12 || cap < 0x1p-6 || cap > 0x1p16) {
    layout.score_scale = std::ldexp(1.0f, std::clamp(std::ilogb(factor) + 1, -126, 127));
    factor = std::min(factor / layout.score_scale, 1.0);
  }
  constexpr double kNear = 0.6;
  constexpr double kTanh[] = {1, -0.333325974, 0.133131149, -0.0522117097, 0.015612472};
  layout.cap.near = static_cast<float>(std::min(kNear / factor, 0x1p60));
  layout.cap.exponent = static_cast<float>(2 * factor * std::numbers::log2e);
  double power = cap * factor;
  for (int n = 0; n < std::ssize(kTanh); ++n, power *= factor * factor)
    layout.cap.coefficients[n] = static_cast<float>(kTanh[n] * power);
}

}  // namespace

Variant VariantFor(const Segment& segment) {
  if (segment.patterns.indexed()) return Variant::kIndexed;
  const Scoring& scoring = segment.scoring;
  const bool masks = scoring.mask.data != nullptr || segment.patterns.masks();
  const bool drops = scoring.dropout.active();
  if (!SoftmaxCanScale(scoring) || (masks && drops)) return Variant::kGeneral;
  return masks ? Variant::kMasked : drops ? Variant::kDropout : Variant::kPlain;
}

bool ScoresRowsAlike(const Segment& segment) {
  const Scoring& scoring = segment.scoring;
  return scoring.alibi_slopes == nullptr && scoring.bias.data == nullptr &&
         scoring.mask.data == nullptr && !scoring.dropout.active() && !segment.patterns.any();
}

std::tuple<float, float> ScoringKey(const Scoring& scoring) {
  return {scoring.scale, scoring.softcap};
}

int32_t ChoosePack(const Segment& segment, const Kernel& kernel) {
  // This limits rows and heads, so that WorkItem::QueryOf() stays exact.
  constexpr int32_t kMost = 1 << 14;
  const int32_t ratio = segment.heads / segment.kv_heads, rows = segment.rows.size();
  if (kernel.stage != Stage::kForward || ratio > kMost) return 1;
  if (segment.patterns.indexed()) return int64_t{rows} * ratio <= kMaxLaunchItems ? ratio : 1;
  if (rows > kMost) return 1;
  if (segment.scoring.dropout.active()) return 1;  // The rows of a TileDropout have one head.
  // Packed rows of q load a little more slowly.
  const int64_t packed = CeilDiv(rows * ratio, kernel.tile_rows);
  return 51 * packed < int64_t{50} * ratio * CeilDiv(rows, kernel.tile_rows) ? ratio : 1;
}

int64_t CountItems(const Segment& segment, const Kernel& kernel) {
  const int32_t pack = ChoosePack(segment, kernel);
  return int64_t{segment.sequences.size()} * (segment.heads / pack) *
         CeilDiv(segment.rows.size() * pack, BlockSlots(segment, kernel, pack));
}

int32_t LongestItem(const Segment& segment, const Kernel& kernel) {
  const Range last_rows = {Max(segment.rows.begin, segment.rows.end - kernel.tile_rows),
                           segment.rows.end};
  return TilesOf(segment, last_rows, kernel.tile_keys).count();
}

SplitScale::SplitScale(float scale, DType dtype) : q_factor(0), rest(1) {
  if (scale == 0) return;
  const int exponent =
      dtype == DType::kFloat16 ? 0 : std::clamp(std::ilogb(scale), FLT_MIN_EXP - 1, 0);
  q_factor = std::copysign(std::ldexp(1.0f, exponent), scale);
  rest = scale / q_factor;
}

SegmentLayout LayOutSegment(const Segment& segment, const Kernel& kernel, int32_t first_item,
                            const GpuSize& gpu) {
  const SplitScale scale(segment.scoring.scale, segment.dtype);
  const bool late = kernel.stage == Stage::kForward && SoftmaxCanScale(segment.scoring);
  const int32_t pack = ChoosePack(segment, kernel);
  const int32_t block_slots = BlockSlots(segment, kernel, pack);
  SegmentLayout layout = {
      .segment = segment,
      .q_factor = scale.q_factor,
      .score_scale = late ? 1 : scale.rest,
      .softmax_scale = late ? scale.rest : 1,
      .wide_bias = HasWideRows(segment.scoring.bias, segment.kv_len),
      .wide_mask = HasWideRows(segment.scoring.mask, segment.kv_len),
      .items = {first_item, first_item + static_cast<int32_t>(CountItems(segment, kernel))},
      .pack = pack,
      .pack_inverse = CeilDiv<uint32_t>(1u << 31, pack),
      .slot_blocks = CeilDiv(segment.rows.size() * pack, block_slots),
      .block_slots = static_cast<int16_t>(block_slots),
      .lead_gap = LeadGap(segment, kernel, pack),
      .group_heads = GroupHeads(segment, kernel, pack, gpu.l2_bytes)};
  layout.segment.scoring.scale = scale.rest;
  if (segment.scoring.softcap != 0) SetCapTerms(scale.rest, segment.scoring.softcap, layout);
  if (layout.slot_blocks == 1 && pack * segment.kv_heads == segment.heads) {
    layout.read_once = HasWholeCacheLines(segment, kernel);
    layout.paced = !layout.read_once && !kernel.small() && segment.kv_heads > 1;
  }
  if (segment.kv_len == 0) layout.segment.page_table = {};
  return layout;
}

}  // namespace attnd::gpu
