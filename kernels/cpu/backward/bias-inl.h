// Adds a task's share of the bias's gradient to the sums. It runs after the main loops, and
// computes the scores and dP once more. In return no two threads add to the same sum.
#if defined(ATTND_CPU_BACKWARD_BIAS_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_BACKWARD_BIAS_INL_H_
#undef ATTND_CPU_BACKWARD_BIAS_INL_H_
#else
#define ATTND_CPU_BACKWARD_BIAS_INL_H_
#endif

#include <algorithm>
#include <cstdint>
#include <vector>

#include "hwy/highway.h"
#include "kernels/cpu/backward/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// Adds the share of one KV head of one sequence, at one tile of keys.
inline void AddBiasShare(const BackwardTask& task, const TileUnit* unit, float* memory) {
  const Segment& forward = task.segment->forward;
  const ScoreView& bias = forward.scoring.bias;
  const Range rows = VisitingRows(forward.scoring.band, task.keys, forward.q_len);
  if (rows.empty()) return;
  BackwardTiles tiles(task, unit, memory);
  tiles.LoadKeys(task.keys);
  const Panel& panel = tiles.panel();
  const int group = GroupSize(forward), first_head = task.kv_head * group;
  // Adds values[i * stride], for each of `keys` in turn, to one row of the sums.
  const auto add = [&](int head, int row, Range keys, const auto* values, int stride) {
    float* const sums =
        task.segment->bias_sums.own + bias.Offset(task.sequence, head, row, keys.begin);
    if (bias.key_stride != 0) {
      for (int i = 0; i < keys.size(); ++i) sums[i] += static_cast<float>(values[i * stride]);
      return;
    }
    double sum = 0;
    for (int i = 0; i < keys.size(); ++i) sum += values[i * stride];
    *sums += static_cast<float>(sum);
  };
  // Where all rows share their sums, they are first added up here, which keeps long sums accurate.
  std::vector<double> columns(bias.row_stride == 0 ? group * kTileKeys : 0);

  const int64_t end = int64_t{rows.end} * group;
  for (int64_t first = int64_t{rows.begin} * group / kPanelSlots * kPanelSlots; first < end;
       first += kPanelSlots) {
    tiles.MoveTo(first);
    const SeenKeys seen = tiles.Seen(task.keys.begin / kTileKeys, task.keys.end);
    if (seen.keys.empty()) continue;
    tiles.LoadQueries();
    tiles.LoadValues(task.segment->dout, memory + tiles.layout().dout_columns);
    const float* const shares = tiles.BiasGradient(seen);
    for (int slot = 0; slot < panel.slots; ++slot) {
      if (columns.empty()) {
        add(panel.heads[slot], panel.rows[slot], seen.keys, shares + slot, kPanelSlots);
        continue;
      }
      double* const own = &columns[(panel.heads[slot] - first_head) * kTileKeys + seen.keys.begin -
                                   task.keys.begin];
      for (int i = 0; i < seen.keys.size(); ++i) own[i] += shares[i * kPanelSlots + slot];
    }
  }
  for (int n = 0; n < group && !columns.empty(); ++n) {
    add(first_head + n, 0, task.keys, columns.data() + n * kTileKeys, 1);
  }
}

inline void SumBiasGradient(const BiasTask& task, const TileUnit* unit, float* memory) {
  for (int sequence = task.sequences.begin; sequence < task.sequences.end; ++sequence) {
    for (int key = task.keys.begin; key < task.keys.end; key += kTileKeys) {
      const Range keys = {key, std::min(key + kTileKeys, task.keys.end)};
      for (int kv_head = task.kv_heads.begin; kv_head < task.kv_heads.end; ++kv_head) {
        AddBiasShare({task.segment, sequence, kv_head, keys}, unit, memory);
      }
    }
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
