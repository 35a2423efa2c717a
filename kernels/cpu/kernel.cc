// The main loop: one task's slots against each key tile that they visit.
#include "kernels/cpu/kernel.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/cpu/patterns.h"
#include "kernels/cpu/targets.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernel.cc"
#include "hwy/foreach_target.h"
// Only after foreach_target.h:
#include "hwy/highway.h"
#include "kernels/cpu/amx/products-inl.h"
#include "kernels/cpu/backward/bias-inl.h"
#include "kernels/cpu/backward/loops-inl.h"
#include "kernels/cpu/dropout-inl.h"
#include "kernels/cpu/epilogue-inl.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/products-inl.h"
#include "kernels/cpu/scores-inl.h"
#include "kernels/cpu/visibility-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {
namespace {

void ResetPanel(const Task& task, int first_slot, const Workspace& layout, float* memory,
                Panel& panel) {
  StartSoftmax(task, first_slot, panel);
  panel.q =
      memory + layout.panels + first_slot * (layout.padded_head_dim + layout.padded_value_dim);
  panel.numerator = panel.q + kPanelSlots * layout.padded_head_dim;
}

void WritePanel(const Task& task, const Panel& panel, SlotRows numerators) {
  for (int slot = 0; slot < panel.slots; ++slot) {
    const SoftmaxState state = {numerators.data + slot * numerators.stride, panel.max[slot],
                                panel.sum[slot]};
    if (task.splits == 1) {
      WriteResult(task, panel.rows[slot], panel.heads[slot], state);
    } else {
      WritePartial(task, panel.first_slot + slot, state);
    }
  }
}

constexpr int kMaxPanels = kMaxTaskSlots / kPanelSlots;

// Readies as many panels of `storage` as the task's slots fill, and returns them.
template <typename Products>
std::span<Panel> StartPanels(const Task& task, const Workspace& layout, float* memory,
                             Products& products, Panel* storage) {
  const std::span<Panel> panels(storage, CeilDiv(task.slots, kPanelSlots));
  for (int i = 0; i < std::ssize(panels); ++i) {
    ResetPanel(task, i * kPanelSlots, layout, memory, panels[i]);
    products.StartPanel(panels[i]);
  }
  return panels;
}

// A key tile that some panel of a task sees.
struct SeenTile {
  Range keys;  // Covers those of every panel. Empty after the task's last tile.
  SeenKeys by_panel[kMaxPanels];
};

// Walks over a task's share of the key tiles, and leaves out those that no panel sees.
class TileWalk {
 public:
  TileWalk(const Task& task, std::span<const Panel> panels)
      : task_(task),
        panels_(panels),
        tiles_(
            VisitedTiles(task.segment->scoring.band, task.Rows(), task.segment->kv_len, kTileKeys)),
        skipper_(task, tiles_),
        left_{tiles_.count() * task.split / task.splits,
              tiles_.count() * (task.split + 1) / task.splits} {}

  void Next(SeenTile& tile) {
    const int kv_len = task_.segment->kv_len;
    for (tile.keys = {kv_len, 0}; tile.keys.empty() && !left_.empty(); ++left_.begin) {
      left_.begin = skipper_.First(left_);
      if (left_.empty()) return;
      const int key_end = std::min((tiles_[left_.end - 1] + 1) * kTileKeys, kv_len);
      for (size_t i = 0; i < panels_.size(); ++i) {
        tile.by_panel[i] = visibility_[i].Find(task_, panels_[i], tiles_[left_.begin], key_end);
        const Range keys = tile.by_panel[i].keys;
        if (keys.empty()) continue;
        tile.keys = {std::min(tile.keys.begin, keys.begin), std::max(tile.keys.end, keys.end)};
      }
    }
  }

 private:
  const Task& task_;
  const std::span<const Panel> panels_;
  const KeyTiles tiles_;
  const PatternSkipper skipper_;
  Range left_;  // Indices into tiles_.
  Visibility visibility_[kMaxPanels];
};

template <typename Products, typename... Unit>
void AttendWith(const Task& task, float* memory, const Unit&... unit) {
  const Segment& segment = *task.segment;
  const Workspace layout(segment.head_dim, segment.value_dim);
  Products products(task, layout, memory, unit...);
  Panel storage[kMaxPanels];
  const std::span<Panel> panels = StartPanels(task, layout, memory, products, storage);

  float* const scores = memory + layout.scores;
  TileWalk walk(task, panels);
  SeenTile tiles[2];  // The walk stays one tile ahead, so that K and V can be prefetched.
  SeenTile* tile = &tiles[0];
  SeenTile* next = &tiles[1];
  for (walk.Next(*tile); !tile->keys.empty(); std::swap(tile, next)) {
    walk.Next(*next);
    products.StartTile(tile->keys, next->keys);
    for (size_t i = 0; i < panels.size(); ++i) {
      Panel& panel = panels[i];
      const SeenKeys& seen = tile->by_panel[i];
      if (seen.keys.empty()) continue;
      products.ComputeScores(panel, seen.keys, scores);
      ScoreTile(task, panel, seen, scores)
          .ApplyOptions(memory + layout.addend_rows, memory + layout.addend);
      UpdateSoftmax(panel, scores, seen.keys.size());
      if (segment.scoring.dropout.active()) {
        FindDropoutFactors(task, panel, seen.keys, memory + layout.addend);
        MultiplyTile(panel, seen.keys, memory + layout.addend, scores);
      }
      products.Accumulate(panel, seen.keys, scores);
    }
  }

  for (const Panel& panel : panels) WritePanel(task, panel, products.FinishPanel(panel));
}

// Fills `keys` with the keys that one tile of a row's indices names, and that the band and the key
// range leave. Returns how many there are.
int GatherKeys(const Task& task, int tile, int32_t* keys) {
  const Segment& segment = *task.segment;
  const Patterns& patterns = segment.patterns;
  const int row = task.Row(0);
  const int32_t* const list = patterns.ListOf(task.sequence, row, task.kv_head);
  const Range in_range = patterns.RangeOf(task.sequence, row, segment.kv_len);
  int count = 0;
  for (int i = tile * kTileKeys; i < Min((tile + 1) * kTileKeys, patterns.key_indices.count); ++i) {
    const int key = patterns.KeyOf(list[i], task.sequence, segment.kv_len);
    if (in_range.contains(key) && segment.scoring.band.Visible(row, key)) keys[count++] = key;
  }
  return count;
}

// Attends to the keys that key indices name. All slots of the task belong to one row.
template <typename Products>
void AttendToList(Task task, float* memory) {
  const Segment& segment = *task.segment;
  int32_t keys[kTileKeys];
  task.gathered = keys;
  const Workspace layout(segment.head_dim, segment.value_dim);
  Products products(task, layout, memory);
  const Operands operands(task);
  Panel storage[kMaxPanels];
  const std::span<Panel> panels = StartPanels(task, layout, memory, products, storage);

  float* const scores = memory + layout.scores;
  const int tiles = CeilDiv(segment.patterns.key_indices.count, kTileKeys);
  for (int tile = tiles * task.split / task.splits; tile < tiles * (task.split + 1) / task.splits;
       ++tile) {
    const Range all = {0, GatherKeys(task, tile, keys)};
    if (all.empty()) continue;
    for (int n = 0; n < all.end; ++n) operands.PrefetchKey(n);
    products.StartTile(all, {});
    for (Panel& panel : panels) {
      products.ComputeScores(panel, all, scores);
      for (int n = 0; n < all.end; ++n) {
        const SeenKeys one = {.keys = {keys[n], keys[n] + 1},
                              .needs_mask = segment.scoring.mask.data != nullptr,
                              .needs_patterns = segment.patterns.block_mask.data != nullptr};
        ScoreTile(task, panel, one, scores + n * kPanelSlots)
            .ApplyOptions(memory + layout.addend_rows, memory + layout.addend);
      }
      UpdateSoftmax(panel, scores, all.end);
      products.Accumulate(panel, all, scores);
    }
  }

  for (const Panel& panel : panels) WritePanel(task, panel, products.FinishPanel(panel));
}

// Each row has keys of its own, so the task is taken row by row.
void AttendToLists(const Task& task, float* memory) {
  const int group = GroupSize(*task.segment);
  for (int slot = 0; slot < task.slots;) {
    Task row = task;
    row.first_slot += slot;
    row.slots = Min(task.slots - slot, group - static_cast<int>(row.first_slot % group));
    if (task.splits > 1) row.partial += slot * PartialFloatsPerSlot(*task.segment);
    if (group <= NarrowProducts::kMostSlots) {
      AttendToList<NarrowProducts>(row, memory);
    } else {
      AttendToList<WideProducts>(row, memory);
    }
    slot += row.slots;
  }
}

void Attend(const Task& task, const TileUnit* unit, float* memory) {
  if (task.segment->patterns.indexed()) return AttendToLists(task, memory);
  if (AmxProducts::Takes(*task.segment, unit)) {
    AttendWith<AmxProducts>(task, memory, *unit);
  } else if (NarrowProducts::Takes(*task.segment)) {
    AttendWith<NarrowProducts>(task, memory);
  } else {
    AttendWith<WideProducts>(task, memory);
  }
}

}  // namespace

Kernel TargetKernel() {
  return {.instruction_set = HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET),
          .can_use_tile_unit = kCanUseTileUnit,
          .attend = Attend,
          .merge = MergeSplits,
          .differentiate = Differentiate,
          .finish_rows = FinishRows,
          .sum_bias_gradient = SumBiasGradient};
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {

HWY_EXPORT(TargetKernel);

Kernel BestKernel() { return HWY_DYNAMIC_DISPATCH(TargetKernel)(); }

}  // namespace attnd::cpu
#endif
