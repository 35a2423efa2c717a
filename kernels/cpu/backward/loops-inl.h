// These loops drive the backward pass of a KV head. They prepare its rows, take its keys block by
// block, and then write dq and dsinks.
#if defined(ATTND_CPU_BACKWARD_LOOPS_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_BACKWARD_LOOPS_INL_H_
#undef ATTND_CPU_BACKWARD_LOOPS_INL_H_
#else
#define ATTND_CPU_BACKWARD_LOOPS_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "hwy/highway.h"
#include "kernels/core/coarse_lse.h"
#include "kernels/cpu/backward/tile-inl.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/patterns.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// Runs the panel's softmax again, and puts its maximum and sum in the place of each coarse lse.
inline void RefineLse(BackwardTiles& tiles, float* memory) {
  const Segment& segment = *tiles.task().segment;
  const Band& band = segment.scoring.band;
  Panel& panel = tiles.panel();
  tiles.LoadQueries();
  const KeyTiles visited = VisitedTiles(band, panel.row_range, segment.kv_len, kTileKeys);
  const PatternSkipper skipper(tiles.task(), visited);
  for (int n = 0; (n = skipper.First({n, visited.count()})) < visited.count(); ++n) {
    const SeenKeys seen = tiles.Seen(visited[n], segment.kv_len);
    if (seen.keys.empty()) continue;
    tiles.LoadKeys(seen.keys);
    tiles.ComputeScores(seen);
    UpdateSoftmax(panel, memory + tiles.layout().scores, seen.keys.size());
  }
  for (int lane = 0; lane < panel.slots; ++lane) {
    const int64_t slot = tiles.task().first_slot + lane;
    const float lse = tiles.scratch().base[slot];
    const float difference = panel.max[lane] - lse + std::log(panel.sum[lane]);
    // An lse that these keys do not explain was merged with other keys', and stands.
    if (IsCoarseLse(segment, lse) && std::abs(difference) <= 0x1p-21f * std::abs(lse)) {
      tiles.scratch().base[slot] = panel.max[lane];
      tiles.scratch().factor[slot] = 1 / panel.sum[lane];
    }
  }
}

// Fills the KV head's scratch.
inline void PrepareRows(const BackwardTask& task, BackwardTiles& tiles, float* memory) {
  const Segment& segment = task.segment->forward;
  const HeadScratch& scratch = tiles.scratch();
  const Panel& panel = tiles.panel();
  const OutputView& out = segment.out;
  float* const out_columns = memory + tiles.layout().v;
  float* const dout_columns = memory + tiles.layout().dout_columns;
  for (int64_t first = 0; first < SlotCount(segment); first += kPanelSlots) {
    tiles.MoveTo(first);
    tiles.LoadValues({out.data, out.batch_stride, out.token_stride, out.head_stride}, out_columns);
    tiles.LoadValues(task.segment->dout, dout_columns);
    const int lanes = panel.vectors * kLanes;
    for (int lane = 0; lane < lanes; lane += kLanes) {
      // In the order of dP's sum, so that dS is exactly 0 where one key has all the weight.
      Vector delta = Splat(0);
      for (int at = lane; at < segment.value_dim * kPanelSlots; at += kPanelSlots) {
        delta = hn::MulAdd(Read(out_columns + at), Read(dout_columns + at), delta);
      }
      Write(delta, scratch.delta + first + lane);
    }
    bool coarse = false;
    for (int lane = 0; lane < lanes; ++lane) {
      const float lse = static_cast<const float*>(
          segment.lse.data)[segment.lse.Offset(task.sequence, panel.rows[lane], panel.heads[lane])];
      // Without a visible key, -inf - -inf would be NaN.
      scratch.base[first + lane] = lse == kMinusInfinity ? 0 : lse;
      scratch.factor[first + lane] = 1;
      if (const InputView& dlse = task.segment->dlse; dlse.data != nullptr) {
        scratch.delta[first + lane] -= static_cast<const float*>(
            dlse.data)[dlse.Offset(task.sequence, panel.rows[lane], panel.heads[lane])];
      }
      coarse |= IsCoarseLse(segment, lse);
    }
    if (coarse) RefineLse(tiles, memory);
    Range& hull = scratch.hulls[first / kTileRows];
    if (first % kTileRows == 0) hull = {};
    Cover(RangesHull(segment, task.sequence, panel.row_range), hull);
  }
  std::fill_n(scratch.dq, SlotCount(segment) * Workspace::Padded(segment.head_dim), 0.0f);
}

// Writes factor * row, and spoils `row`, which is padded to whole vectors.
inline void WriteGradient(float* row, float factor, int size, DType dtype, const OutputView& view,
                          int64_t offset) {
  for (int c = 0; c < size; c += kLanes) Write(hn::Mul(Read(row + c), Splat(factor)), row + c);
  WriteRow(row, 1, size, dtype, view.data, offset);
}

// Returns whether the patterns hide all of `keys` from the panel that starts at the slot `first`.
inline bool PatternsHide(const BackwardTask& task, const HeadScratch& scratch, int64_t first,
                         Range keys) {
  const Segment& segment = task.segment->forward;
  if (!segment.patterns.masks()) return false;
  if (segment.patterns.key_ranges != nullptr)
    keys = Overlap(keys, scratch.hulls[first / kTileRows]);
  const Task panel = {
      .segment = &segment,
      .sequence = task.sequence,
      .kv_head = task.kv_head,
      .first_slot = first,
      .slots = static_cast<int>(std::min<int64_t>(kPanelSlots, SlotCount(segment) - first))};
  return FirstKeyInBlocks(panel, keys) == keys.end;
}

inline void DifferentiateBlock(const BackwardTask& task, Range block, BackwardTiles& tiles,
                               float* memory) {
  const BackwardSegment& segment = *task.segment;
  const Segment& forward = segment.forward;
  const Band& band = forward.scoring.band;
  const BackwardWorkspace& layout = tiles.layout();
  const Range rows = VisitingRows(band, block, forward.q_len);
  bool has_keys = false;  // K and V are loaded for the first panel that sees one of them.
  std::fill_n(memory + layout.dk, block.size() * layout.k_stride, 0.0f);
  std::fill_n(memory + layout.dv, block.size() * layout.v_stride, 0.0f);

  // The last rows come first: under a causal mask every block has them, so all can start at once.
  // A block that no row sees still takes one panel, to pass its leader's progress on.
  const int64_t group = GroupSize(forward);
  const int64_t lowest = rows.begin * group / kPanelSlots * kPanelSlots;
  const int64_t highest = std::max(lowest, (rows.end * group - 1) / kPanelSlots * kPanelSlots);
  if (task.leader != nullptr && forward.patterns.key_ranges != nullptr) task.leader->AwaitScratch();
  for (int64_t first = highest; first >= lowest; first -= kPanelSlots) {
    const bool hidden = rows.empty() || PatternsHide(task, tiles.scratch(), first, block);
    // Passing progress on costs more than a hidden panel does, so only some of those do it.
    constexpr int64_t kQuietSlots = int64_t{32} * kPanelSlots;
    if (hidden && first != lowest && (highest - first) % kQuietSlots != 0) continue;
    Range seen_tiles;
    if (!hidden) {
      tiles.MoveTo(first);
      seen_tiles = {block.begin / kTileKeys, CeilDiv(block.end, kTileKeys)};
    }
    while (!seen_tiles.empty() && tiles.Seen(seen_tiles.begin, block.end).keys.empty()) {
      ++seen_tiles.begin;
    }
    if (!seen_tiles.empty()) {
      if (!std::exchange(has_keys, true)) tiles.LoadKeys(block);
      tiles.LoadQueries();
      tiles.LoadValues(segment.dout, memory + layout.dout_columns);
      tiles.PrefetchNextPanel(block.size());
    }
    if (task.leader != nullptr) task.leader->Await(first);
    for (int tile = seen_tiles.begin; tile < seen_tiles.end; ++tile) {
      const SeenKeys seen = tiles.Seen(tile, block.end);
      if (!seen.keys.empty()) tiles.AddGradients(seen);
    }
    if (task.progress != nullptr) task.progress->Reach(first);
  }

  for (int i = 0; i < block.size(); ++i) {
    const int key = block.begin + i;
    float* const dk = memory + layout.dk + i * layout.k_stride;
    float* const dv = memory + layout.dv + i * layout.v_stride;
    float factor = tiles.operands().score_scale();
    if (segment.value_in_key) {
      for (int c = 0; c < forward.head_dim; ++c)
        dk[c] = dk[c] * factor + (c < forward.value_dim ? dv[c] : 0);
      factor = 1;
    } else {
      WriteRow(dv, 1, forward.value_dim, forward.dtype, segment.dv.data,
               segment.dv.Offset(task.sequence, key, task.kv_head));
    }
    WriteGradient(dk, factor, forward.head_dim, forward.dtype, segment.dk,
                  segment.dk.Offset(task.sequence, key, task.kv_head));
  }
}

inline void Differentiate(const BackwardTask& task, const TileUnit* unit, float* memory) {
  BackwardTiles tiles(task, unit, memory);
  if (task.keys.begin == 0) PrepareRows(task, tiles, memory);
  const int block_keys = tiles.layout().max_keys;
  for (int key = task.keys.begin; key < task.keys.end; key += block_keys) {
    DifferentiateBlock(task, {key, std::min(key + block_keys, task.keys.end)}, tiles, memory);
  }
}

inline void FinishRows(const BackwardTask& task) {
  const BackwardSegment& segment = *task.segment;
  const Segment& forward = segment.forward;
  const HeadScratch scratch(task);
  const int group = GroupSize(forward);
  const int first_head = task.kv_head * group;
  float* dq = scratch.dq;
  for (int row = 0; row < forward.q_len; ++row) {
    for (int head = first_head; head < first_head + group; ++head) {
      WriteGradient(dq, forward.scoring.scale, forward.head_dim, forward.dtype, segment.dq,
                    segment.dq.Offset(task.sequence, row, head));
      dq += Workspace::Padded(forward.head_dim);
    }
  }
  for (int head = first_head; segment.dsinks != nullptr && head < first_head + group; ++head) {
    const Vector sink = Splat(forward.scoring.Sink(head));
    double sum = 0;
    for (int64_t slot = head - first_head; slot < SlotCount(forward); slot += group) {
      const Vector p = Probability(sink, Splat(scratch.base[slot]), Splat(scratch.factor[slot]));
      sum -= double{hn::GetLane(p)} * scratch.delta[slot];
    }
    segment.dsinks[int64_t{task.sequence} * forward.heads + head] = static_cast<float>(sum);
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
