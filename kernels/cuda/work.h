// The plan of one launch: how a list of segments becomes numbered work items, each a block of query
// rows of one head. The host lays the plan out, and the kernels look their items up in it.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <numeric>

#include "attnd/kernels/band.h"
#include "attnd/kernels/segment.h"
#include "kernels/cuda/decode/plan.h"

namespace attnd::gpu {

// A segment as a kernel sees it. Its rows start on 16-byte boundaries and are whole multiples of 16
// bytes long.
struct SegmentPlan {
  CUtensorMap q_map, k_map, v_map;  // Only for kernels that load by TMA.
  CUtensorMap last_v_map;           // Over pages: v_map, cut to the keys that the last page holds.
  Segment segment;                  // Its scale is what remains after `q_factor`.
  float q_factor;                   // Multiplies q before the product with k; see SplitScale().
  Range items;
  int32_t row_blocks;
  // Heads run in groups of this many, whose K and V fit the L2 cache together.
  int32_t group_heads;
  decode::Layout decode;  // Instead of those two, for the decode kernel.
};

// The keys that one TMA copy brings from a page. It may cross neither a page's edge nor a tile's.
constexpr int PagedBoxKeys(int tile_keys) { return std::gcd(tile_keys, kPageTokens); }

// The one argument of every attention kernel. `Plan` is SegmentPlan, or derives from it.
template <typename Plan>
struct LaunchOf {
  // This many segments travel in the argument itself, which saves a copy to the device.
  static constexpr int kInlineSegments = 3;

  Plan inline_segments[kInlineSegments];
  const Plan* device_segments;  // Used when there are more.
  uint32_t* claimed_items;      // 0 before the launch, and left at 0 by it.
  uint64_t id;                  // Unpredictable, and never used again.
  int32_t segment_count;
  int32_t item_count;
  bool brief;  // Its K and V would fill the L2 cache twice at most.

  ATTND_HOST_DEVICE bool segments_on_device() const { return segment_count > kInlineSegments; }
  ATTND_HOST_DEVICE const Plan* segments() const {
    return segments_on_device() ? device_segments : inline_segments;
  }
};
using LaunchPlan = LaunchOf<SegmentPlan>;

// Where some tokens of one head are written.
struct OutputRows {
  Range rows;
  int32_t columns;
  void* out;  // At rows.begin.
  int64_t out_stride;

  ATTND_HOST_DEVICE static OutputRows Of(const OutputView& view, DType dtype, int32_t sequence,
                                         Range rows, int32_t head, int32_t columns) {
    return {rows, columns,
            static_cast<char*>(view.data) + view.Offset(sequence, rows.begin, head) * SizeOf(dtype),
            view.token_stride};
  }
};

// All that a kernel needs of one item, gathered so that its inner loops never wait for the plan.
struct WorkItem : OutputRows {
  const SegmentPlan* plan;
  int32_t sequence, head, kv_head;
  KeyTiles tiles;  // Never empty; see DescribeRows().
  Band band;
  int32_t kv_len;
  const int32_t* pages;  // The sequence's row of the page table, or null.
  float scale, q_factor, softcap;
  float alibi_slope;  // 0 where there is none.
  bool has_bias_or_mask;
  float sink;  // -inf where there is none.
  float* lse;  // At rows.begin.
  int64_t lse_stride;

  // Step n of the item visits tiles[n]. These steps need no mask.
  ATTND_HOST_DEVICE Range UnmaskedSteps() const {
    const int32_t shift = tiles.sink_tiles - tiles.window.begin;
    return {tiles.unmasked.begin + shift, tiles.unmasked.end + shift};
  }

  // How many of the tiles, from the first, matter to the `count` rows that start `first` rows into
  // the item. At least one where there are such rows, even if they see no key.
  ATTND_HOST_DEVICE int32_t StepsFor(int32_t first, int32_t count, int32_t tile_keys) const {
    if (first >= rows.size()) return 0;
    const int32_t tile_end = CeilDiv(Max(0, rows.begin + first + count + band.upper), tile_keys);
    return Max(1, tiles.sink_tiles + Max(0, Min(tile_end, tiles.window.end) - tiles.window.begin));
  }
};

// The segment that holds `item`. It is often `guess`, which may be null.
template <typename Plan>
ATTND_HOST_DEVICE const Plan& FindSegment(const LaunchOf<Plan>& launch, int32_t item,
                                          const Plan* guess = nullptr) {
  if (guess != nullptr && guess->items.contains(item)) return *guess;
  const Plan* first = launch.segments();
  for (int32_t count = launch.segment_count; count > 1; count -= count / 2) {
    if (first[count / 2].items.begin <= item) first += count / 2;
  }
  return *first;
}

// The order of the lines keeps few values alive at once: Hopper's scheduler has 24 registers.
ATTND_HOST_DEVICE void DescribeRows(const SegmentPlan& plan, int32_t sequence, int32_t head,
                                    Range rows, int32_t tile_keys, WorkItem& item) {
  const Segment& segment = plan.segment;
  item.plan = &plan;
  item.sequence = sequence;
  item.head = head;
  item.rows = rows;
  item.out = static_cast<char*>(segment.out.data) +
             segment.out.Offset(sequence, rows.begin, head) * SizeOf(segment.dtype);
  item.out_stride = segment.out.token_stride;
  item.lse = static_cast<float*>(segment.lse.data) + segment.lse.Offset(sequence, rows.begin, head);
  item.lse_stride = segment.lse.token_stride;
  item.kv_head = head / (segment.heads / segment.kv_heads);
  item.columns = segment.value_dim;
  const Scoring& scoring = segment.scoring;
  item.scale = scoring.scale;
  item.q_factor = plan.q_factor;
  item.softcap = scoring.softcap;
  item.alibi_slope = scoring.Slope(sequence, head);
  item.has_bias_or_mask = scoring.bias.data != nullptr || scoring.mask.data != nullptr;
  item.sink = scoring.Sink(head);
  item.band = segment.scoring.band;
  item.kv_len = segment.kv_len;
  item.pages = segment.page_table.RowOf(sequence);
  item.tiles = VisitedTiles(item.band, item.rows, item.kv_len, tile_keys);
  if (item.tiles.count() == 0) {
    // Rows that see no key visit a tile past the end, which loads as zeros and is wholly masked.
    // So no kernel needs a path for them.
    const int32_t past_end = item.kv_len / tile_keys + 1;
    item.tiles = {.window = {past_end, past_end + 1}};
  }
}

// Where an item stands among `blocks` blocks for each of `heads` heads of each sequence.
struct ItemPlace {
  int32_t sequence, head;
  int32_t block;  // Within a group of heads, it falls as the items go on.

  // `from_end` items follow this one. A group that is not full comes first, so that the launch ends
  // on a full one.
  ATTND_HOST_DEVICE static ItemPlace Of(uint32_t from_end, Range sequences, int32_t heads,
                                        int32_t group_heads, int32_t blocks) {
    const uint32_t all_heads = sequences.size() * heads;
    const uint32_t group_begin = from_end / (group_heads * blocks) * group_heads;
    const uint32_t group_size = Min(group_heads, static_cast<int32_t>(all_heads - group_begin));
    const uint32_t in_group = from_end - group_begin * blocks;
    const uint32_t flat_head = group_begin + in_group % group_size;
    return {.sequence = sequences.begin + static_cast<int32_t>(flat_head / heads),
            .head = static_cast<int32_t>(flat_head % heads),
            .block = static_cast<int32_t>(in_group / group_size)};
  }
};

// The last row blocks come first, since under a causal mask they take longest: the launch then ends
// on short items, and the multiprocessors finish together.
ATTND_HOST_DEVICE void DescribeItem(const SegmentPlan& plan, int32_t index, int32_t tile_rows,
                                    int32_t tile_keys, WorkItem& item) {
  const Segment& segment = plan.segment;
  const ItemPlace place = ItemPlace::Of(plan.items.end - 1 - index, segment.sequences,
                                        segment.heads, plan.group_heads, plan.row_blocks);
  const int32_t row = segment.rows.begin + place.block * tile_rows;
  DescribeRows(plan, place.sequence, place.head, {row, Min(row + tile_rows, segment.rows.end)},
               tile_keys, item);
}

}  // namespace attnd::gpu
