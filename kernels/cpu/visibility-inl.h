// Finds the keys that a group of queries can see, so that both passes can skip all other keys.
//
// The group is a Panel (panel-inl.h). Each of its *slots* is one row of q under one head (task.h).
// A key can be hidden from a slot by the request's mask, by its key ranges and its block mask, and
// by its Band, which stands for the causal flag, the window and the sink tokens.
//
// This file is compiled once for each Highway target.
#if defined(ATTND_CPU_VISIBILITY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_CPU_VISIBILITY_INL_H_
#undef ATTND_CPU_VISIBILITY_INL_H_
#else
#define ATTND_CPU_VISIBILITY_INL_H_
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>

#include "attnd/kernels/segment.h"
#include "hwy/highway.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/patterns.h"
#include "kernels/cpu/task.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// SeenKeys says which keys of one tile a panel has to visit. It depends only on the panel's own
// rows and on the tile.
struct SeenKeys {
  Range keys;                   // No slot sees any key of the tile outside this range.
  bool needs_mask = false;      // Whether the mask hides one of `keys` from some slot.
  bool needs_patterns = false;  // Whether the key ranges or the block mask do.
};

// Cuts `keys` where the block mask's blocks end. For each piece, calls visit(piece, shown), where
// shown(lane) gives the keys of that piece that the key ranges and the block mask show to a slot.
template <typename Visit>
HWY_INLINE void ForEachPatternPiece(const Task& task, const Panel& panel, Range keys,
                                    const Visit& visit) {
  const Patterns& patterns = task.segment->patterns;
  const BlockMask& blocks = patterns.block_mask;
  const bool has_blocks = blocks.data != nullptr;
  for (int key = keys.begin; key < keys.end;) {
    const int block = has_blocks ? blocks.KeyBlock(key) : 0;
    const Range piece = {key, has_blocks ? Min(keys.end, blocks.FirstKey(block + 1)) : keys.end};
    visit(piece, [&](int lane) -> Range {
      const int row = panel.rows[lane];
      if (has_blocks &&
          !blocks.Shows(task.sequence, panel.heads[lane], blocks.RowBlock(row), block))
        return {};
      const Range own = patterns.RangeOf(task.sequence, row, piece.end);
      return {Max(own.begin, piece.begin), own.end};
    });
    key = piece.end;
  }
}

// A Visibility finds the SeenKeys of one panel, tile by tile. It reads the mask for many tiles at a
// time, since memory is slow to give short pieces of many rows.
class Visibility {
 public:
  // Returns the keys of `tile` that the panel sees. The caller will stop at the key `key_end`, and
  // the tile must start before that key. Every call on one Visibility must give the same panel.
  SeenKeys Find(const Task& task, const Panel& panel, int tile, int key_end) {
    const Scoring& scoring = task.segment->scoring;
    SeenKeys seen = {KeysInBand(scoring.band, panel.row_range, tile, key_end)};
    if (!seen.keys.empty() && task.segment->patterns.masks())
      seen = InPatterns(task, panel, seen.keys);
    if (seen.keys.empty() || scoring.mask.data == nullptr) return seen;
    if (!scanned_.contains(tile)) Scan(task, panel, tile, key_end);
    const SeenKeys& in_mask = seen_[tile - scanned_.begin];
    return {{Max(seen.keys.begin, in_mask.keys.begin), Min(seen.keys.end, in_mask.keys.end)},
            in_mask.needs_mask,
            seen.needs_patterns};
  }

 private:
  static constexpr int kScanTiles = 16;

  // Columns sums up the mask for a run of keys. any[i] is nonzero if the mask shows key i to some
  // slot, and all[i] is nonzero if it shows that key to every slot.
  struct Columns {
    uint8_t any[kScanTiles * kTileKeys];
    uint8_t all[kScanTiles * kTileKeys];

    void Add(const uint8_t* row, int64_t key_stride, int keys) {
      const hn::ScalableTag<uint8_t> bytes;
      constexpr int kBytes = HWY_LANES(uint8_t);
      int i = 0;
      for (; key_stride == 1 && i + kBytes <= keys; i += kBytes) {
        const auto shown = hn::LoadU(bytes, row + i);
        hn::StoreU(hn::Max(shown, hn::LoadU(bytes, any + i)), bytes, any + i);
        hn::StoreU(hn::Min(shown, hn::LoadU(bytes, all + i)), bytes, all + i);
      }
      for (; i < keys; ++i) {
        any[i] = std::max(any[i], row[i * key_stride]);
        all[i] = std::min(all[i], row[i * key_stride]);
      }
    }
  };

  // Returns the tile's keys from the first to the last that the band shows to some row of `rows`.
  static Range KeysInBand(const Band& band, Range rows, int tile, int key_end) {
    const int begin = tile * kTileKeys;
    const int end = std::min({begin + kTileKeys, key_end, rows.end + band.upper});
    const int window_begin = std::max(begin, rows.begin + band.lower);
    if (begin >= band.sink_end) return {window_begin, end};
    return {begin, window_begin < end ? end : std::min(end, band.sink_end)};
  }

  // Returns those of a tile's `keys` that the key ranges and the block mask leave.
  HWY_NOINLINE SeenKeys InPatterns(const Task& task, const Panel& panel, Range keys) {
    if (!in_ranges_) in_ranges_ = RangesHull(*task.segment, task.sequence, panel.row_range);
    SeenKeys seen;
    keys = Overlap(keys, *in_ranges_);
    int pairs = 0;
    ForEachPatternPiece(task, panel, keys, [&](Range /*piece*/, const auto& shown) {
      for (int slot = 0; slot < panel.slots; ++slot) {
        const Range own = shown(slot);
        Cover(own, seen.keys);
        pairs += Max(0, own.size());
      }
    });
    seen.needs_patterns = pairs < panel.slots * seen.keys.size();
    return seen;
  }

  HWY_NOINLINE void Scan(const Task& task, const Panel& panel, int first_tile, int key_end) {
    const Band& band = task.segment->scoring.band;
    const ScoreView& mask = task.segment->scoring.mask;
    const int first = first_tile * kTileKeys;
    const int end =
        std::min({first + kScanTiles * kTileKeys, key_end, panel.row_range.end + band.upper});
    scanned_ = {first_tile, CeilDiv(end, kTileKeys)};

    Columns columns;
    std::fill_n(columns.any, end - first, 0);
    std::fill_n(columns.all, end - first, 1);
    for (int64_t slot = 0, previous = -1; slot < panel.slots; ++slot) {
      const int64_t offset = mask.Offset(task.sequence, panel.heads[slot], panel.rows[slot], first);
      if (offset == previous) continue;  // Slots share a row of a mask that is broadcast.
      columns.Add(static_cast<const uint8_t*>(mask.data) + offset, mask.key_stride, end - first);
      previous = offset;
    }

    for (int tile = scanned_.begin; tile < scanned_.end; ++tile) {
      Range keys = KeysInBand(band, panel.row_range, tile, key_end);
      while (!keys.empty() && columns.any[keys.begin - first] == 0) ++keys.begin;
      while (!keys.empty() && columns.any[keys.end - 1 - first] == 0) --keys.end;
      const bool needs_mask = !keys.empty() && std::memchr(columns.all + (keys.begin - first), 0,
                                                           keys.size()) != nullptr;
      seen_[tile - first_tile] = {keys, needs_mask};
    }
  }

  std::optional<Range> in_ranges_;  // No key range of the panel reaches outside this.
  Range scanned_;                   // The tiles that seen_ describes.
  SeenKeys seen_[kScanTiles];
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
