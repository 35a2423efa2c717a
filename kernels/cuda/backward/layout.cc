#include "kernels/cuda/backward/layout.h"

#include <algorithm>

namespace attnd::gpu::backward {
namespace {

constexpr int kWarpRows = 16;
constexpr int kLineFloats = 128 / sizeof(float);

// Returns how many strands each tile of keys has; see Strands. Their partial results cost time even
// where a batch fills the GPU without them. So only rows that far outnumber the keys are dealt out.
int32_t CountStrands(const Segment& segment, const Kernel& main) {
  constexpr int64_t kLeastRows = 512;  // Each strand has at least so many, over all its heads.
  constexpr int64_t kMostStrands = 128, kEnoughItems = 256;
  if (segment.kv_len == 0) return 1;
  const Band& band = segment.scoring.band;
  int64_t rows = VisitingRows(band, {0, segment.kv_len}, segment.q_len).size();
  if (band.sink_end <= 0) rows = std::min(rows, int64_t{band.upper} - band.lower + main.tile_keys);
  rows *= segment.heads / segment.kv_heads;
  const int64_t keys = segment.kv_len;
  if (rows <= std::max(kLeastRows, 4 * keys)) return 1;
  return static_cast<int32_t>(
      std::min({rows / std::max(kLeastRows, 2 * keys), kMostStrands,
                CeilDiv(kEnoughItems, CeilDiv<int64_t>(keys, main.tile_keys))}));
}

int64_t HeadsFloats(const Scratch& scratch, const Segment& segment) {
  return scratch.head_floats * segment.batch * segment.heads;
}

int32_t KeyItemsForEachStrand(const Kernel& main) {
  return main.fused() || main.head_dim <= kMaxPairedDim ? 1 : 2;
}

// Returns how many items that own rows each head has.
int32_t RowBlocks(const Part& part, const Kernel& kernel) {
  const BackwardSegment& segment = part.segment;
  const int32_t q_len = segment.forward.q_len;
  if (kernel.stage == Stage::kBackward)
    return kernel.fused() ? 0 : CeilDiv(q_len, kernel.tile_keys);
  if (kernel.stage == Stage::kPrepare)
    return segment.keys.begin == 0 ? CeilDiv(q_len, kBlockRows) : 0;
  return segment.keys.end == segment.forward.kv_len && segment.dsinks != nullptr ? 1 : 0;
}

int32_t KeyTileCount(const Part& part, const Kernel& kernel) {
  const bool has_keys = kernel.stage == Stage::kBackward ||
                        (kernel.stage == Stage::kFinish && part.strands.count > 1);
  return has_keys ? CeilDiv(part.segment.keys.size(), kernel.tile_keys) : 0;
}

// Returns what Plan::key_items holds.
int64_t CountKeyItems(const Part& part, const Kernel& kernel) {
  return int64_t{part.segment.sequences.size()} * part.segment.forward.kv_heads *
         KeyTileCount(part, kernel) * (kernel.stage == Stage::kBackward ? part.strands.count : 1);
}

// Chooses how many strands run side by side. With more, fewer items of one strand start together
// and wait for their turns, and long items start sooner. With fewer, more of their rows and sums
// stay in the L2 cache.
KeyOrder OrderKeys(const Plan& plan, const Kernel& kernel, const GpuSize& gpu) {
  const int32_t tiles = plan.key_tiles;
  if (tiles == 0) return {};
  const auto order = [&](int32_t side_by_side, int32_t sections) {
    return KeyOrder{.strands = plan.key_items / tiles,
                    .tiles = tiles,
                    .group_strands = CeilDiv(side_by_side, sections),
                    .section_tiles = CeilDiv(tiles, sections)};
  };
  const Segment& segment = plan.segment;
  const int32_t blocks = gpu.multiprocessors;
  const auto rows_of = [&](int32_t tile) {
    const int32_t key = plan.keys.begin + tile * kernel.tile_keys;
    return VisitingRows(segment.scoring.band, {key, key + kernel.tile_keys}, segment.q_len).size();
  };
  // Items of one length keep the distances that their first turns have put between them.
  const bool even = rows_of(tiles / 2) >= rows_of(0) / 4 * 3;
  // The portable kernel's turns come slowly. Only four of a strand's uneven items run at once.
  if (kernel.fused() && kernel.family == Family::kSm80)
    return order(CeilDiv(Max(1, blocks * kernel.resident_blocks), even ? tiles : 4), 1);
  if (even && kernel.persistent()) return order(CeilDiv(blocks, tiles), 1);
  // Groups and sections start some long items late, which a launch of few items can't afford.
  const int32_t strand_heads = CeilDiv(segment.heads / segment.kv_heads, plan.strands.count);
  if (kernel.persistent() && plan.key_items < 8 * blocks / strand_heads)
    return order(plan.key_items / tiles, 1);
  // The rows of several heads stay in the L2 cache only for items that start together.
  if (!kernel.persistent() || segment.heads > segment.kv_heads) {
    const int32_t items = blocks * (even ? 1 : 3) / (kernel.head_dim > 64 ? 2 : 1);
    return order(CeilDiv(Max(1, items), tiles), 1);
  }
  const int32_t mean_steps = CeilDiv(rows_of(tiles / 2) + 1, kernel.tile_rows);
  const bool wide = kernel.head_dim > kMaxPairedDim;
  if (wide && mean_steps >= 100) return order(8, 1);  // Their rows, too, would not stay there.
  // A turn takes about a step, so a strand's items should start at least so far apart. The L2 cache
  // allows two and a half steps, or with wide heads one and a half.
  const int32_t side_by_side = CeilDiv(blocks * (wide ? 3 : 5), 2 * mean_steps);
  return order(side_by_side, side_by_side < 8 ? side_by_side : 4);
}

}  // namespace

Part::Part(const BackwardSegment& of, const Kernel& main) : segment(of) {
  const Segment& forward = of.forward;
  const bool fused = main.fused();
  const int32_t unit = fused ? main.tile_rows : kWarpRows;
  // A sweep's sums only carry dq from one part to the next.
  const bool has_sums = fused || forward.kv_len > main.tile_keys;
  scratch = {.data = static_cast<float*>(of.scratch),
             .padded_rows = CeilDiv(forward.q_len, unit) * unit,
             .sum_columns = has_sums ? main.head_dim : 0,
             .fused = fused};
  const int32_t counts = fused ? scratch.BlocksIn(scratch.padded_rows) : 0;
  scratch.head_floats = int64_t{scratch.padded_rows} * (scratch.sum_columns + kTerms) +
                        int64_t{CeilDiv(counts, kLineFloats)} * kLineFloats;
  strands.count = CountStrands(forward, main);
  if (strands.count == 1) return;
  // This leaves room for the head dims that Repack() pads.
  strands.key_floats = (CeilDiv(forward.head_dim, 16) + CeilDiv(forward.value_dim, 16)) * 16;
  if (scratch.data != nullptr) strands.partials = scratch.data + HeadsFloats(scratch, forward);
}

int64_t Part::ScratchBytes() const {
  const Segment& s = segment.forward;
  const int64_t partials = int64_t{s.batch} * s.kv_heads * strands.count * s.kv_len;
  const int64_t lines = CeilDiv<int64_t>(partials * strands.key_floats, kLineFloats);
  return (HeadsFloats(scratch, s) + lines * kLineFloats) * int64_t{sizeof(float)};
}

int64_t Part::MostItems(const Kernel& main) const {
  const Segment& s = segment.forward;
  const int64_t row_blocks = 1 + s.q_len / Min(kBlockRows, main.tile_keys);
  const int64_t key_items =
      int64_t{CeilDiv(s.kv_len, main.tile_keys)} * strands.count * KeyItemsForEachStrand(main) +
      (strands.count > 1 ? CeilDiv(s.kv_len, kFinishKeys) : 0);
  return s.batch * (s.heads * row_blocks + s.kv_heads * key_items);
}

int64_t CountItems(const Part& part, const Kernel& kernel) {
  const Segment& s = part.segment.forward;
  return int64_t{part.segment.sequences.size()} * s.heads * RowBlocks(part, kernel) +
         CountKeyItems(part, kernel) *
             (kernel.stage == Stage::kBackward ? KeyItemsForEachStrand(kernel) : 1);
}

int64_t LongestItem(const Part& part, const Kernel& kernel) {
  const Segment& s = part.segment.forward;
  const Range keys = part.segment.keys;
  const Range first_keys = {keys.begin, keys.begin + kernel.tile_keys};
  return int64_t{s.heads / s.kv_heads} * VisitingRows(s.scoring.band, first_keys, s.q_len).size() /
         part.strands.count;
}

Plan LayOutSegment(const Part& part, const Kernel& kernel, int32_t first_item, const GpuSize& gpu) {
  const BackwardSegment& segment = part.segment;
  Segment forward = segment.forward;
  forward.sequences = segment.sequences;
  forward.rows = {0, forward.q_len};
  Plan plan = {{gpu::LayOutSegment(forward, kernel, first_item, gpu)}};
  plan.items.end = first_item + static_cast<int32_t>(CountItems(part, kernel));
  plan.slot_blocks = RowBlocks(part, kernel);
  // A token's heads lie side by side, so Prepare, which is bound by memory, takes them together.
  if (kernel.stage != Stage::kBackward) plan.group_heads = forward.heads;
  plan.dout = segment.dout;
  plan.dlse = segment.dlse;
  plan.dq = segment.dq;
  plan.dk = segment.dk;
  plan.dv = segment.dv;
  plan.dsinks = segment.dsinks;
  plan.scratch = part.scratch;
  plan.keys = segment.keys;
  plan.deterministic = segment.deterministic;
  plan.key_tiles = KeyTileCount(part, kernel);
  plan.key_items = static_cast<int32_t>(CountKeyItems(part, kernel));
  plan.strands = part.strands;
  plan.order = OrderKeys(plan, kernel, gpu);
  return plan;
}

ScheduleOf<Plan> ScheduleStage(std::span<const Part> parts, const Kernel& kernel,
                               const GpuSize& gpu, Workspace workspace) {
  ScheduleOf<Plan> schedule;
  int32_t items = 0;
  for (const Part& part : parts) {
    Plan& plan = schedule.plans.emplace_back(LayOutSegment(part, kernel, items, gpu));
    items = plan.items.end;
    if (kernel.stage == Stage::kBackward)
      PlanSummaries(plan, plan.keys, workspace, schedule.summaries);
  }
  schedule.blocks = kernel.persistent() ? Min(items, gpu.multiprocessors) : items;
  return schedule;
}

}  // namespace attnd::gpu::backward
