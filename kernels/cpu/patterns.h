// Finds where the key ranges and the block mask next show a key, so that the loops can jump over
// hidden keys. These tests are cheap, and may err towards showing. visibility-inl.h is exact.
#pragma once

#include <cstdint>

#include "attnd/kernels/segment.h"
#include "kernels/cpu/task.h"

namespace attnd::cpu {

// Widens `hull` so that it covers `keys` too.
inline void Cover(Range keys, Range& hull) {
  if (keys.empty()) return;
  hull = hull.empty() ? keys : Range{Min(hull.begin, keys.begin), Max(hull.end, keys.end)};
}

inline Range Overlap(Range a, Range b) { return {Max(a.begin, b.begin), Min(a.end, b.end)}; }

// Returns the shortest range that covers the key ranges of `rows`.
inline Range RangesHull(const Segment& segment, int32_t sequence, Range rows) {
  if (segment.patterns.key_ranges == nullptr) return {0, segment.kv_len};
  Range hull;
  for (int32_t row = rows.begin; row < rows.end; ++row)
    Cover(segment.patterns.RangeOf(sequence, row, segment.kv_len), hull);
  return hull;
}

// Returns the first of `keys` that the block mask shows to some row of the task, under some head of
// its group. Returns keys.end if there is none.
inline int32_t FirstKeyInBlocks(const Task& task, Range keys) {
  const BlockMask& mask = task.segment->patterns.block_mask;
  if (keys.empty()) return keys.end;
  if (mask.data == nullptr) return keys.begin;
  const auto all_or_first = [](int32_t stride, Range all) {
    return stride != 0 ? all : Range{all.begin, all.begin + 1};
  };
  const int32_t group = GroupSize(*task.segment);
  const Range heads =
      all_or_first(mask.head_stride, {task.kv_head * group, (task.kv_head + 1) * group});
  const Range rows = all_or_first(
      mask.row_stride, {mask.RowBlock(task.Row(0)), mask.RowBlock(task.Row(task.slots - 1)) + 1});
  const Range columns =
      all_or_first(mask.key_stride, {mask.KeyBlock(keys.begin), mask.KeyBlock(keys.end - 1) + 1});

  // Going by runs of columns keeps a row that shows nothing from being read far ahead of the
  // others.
  constexpr int32_t kRun = 64;
  for (int32_t run = columns.begin; run < columns.end; run += kRun) {
    const int32_t end = Min(run + kRun, columns.end);
    int32_t first = end;
    for (int32_t head = heads.begin; head < heads.end; ++head) {
      for (int32_t row = rows.begin; row < rows.end; ++row) {
        int32_t column = run;
        while (column < first && !mask.Shows(task.sequence, head, row, column)) ++column;
        if (column == columns.begin) return keys.begin;
        first = column;
      }
    }
    if (first < end) return mask.FirstKey(first);
  }
  return keys.end;
}

// PatternSkipper moves a walk over a task's key tiles past those that the patterns hide.
class PatternSkipper {
 public:
  PatternSkipper(const Task& task, const KeyTiles& tiles)
      : task_(task), tiles_(tiles), hull_(RangesHull(*task.segment, task.sequence, task.Rows())) {}

  // Returns the first of `left` whose tile may show a key, or else left.end. These are indices
  // into the tiles.
  int32_t First(Range left) const {
    if (left.empty() || !task_.segment->patterns.masks()) return left.begin;
    const Range keys =
        Overlap(hull_, {tiles_[left.begin] * kTileKeys, (tiles_[left.end - 1] + 1) * kTileKeys});
    const int32_t key = FirstKeyInBlocks(task_, keys);
    return key == keys.end ? left.end : tiles_.CountBefore(key / kTileKeys);
  }

 private:
  const Task& task_;
  const KeyTiles tiles_;
  const Range hull_;
};

}  // namespace attnd::cpu
