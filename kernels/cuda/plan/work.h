// This file defines the plan of one launch, which turns a list of segments into numbered work
// items. The host lays the plan out, and the kernels look their items up in it.
//
// An item is a block of *slots* and a run of splits (splits.h). A slot is one row of q under one
// head. The query heads of a KV head may be *packed*: slot s is then row s / pack under the
// s % pack-th of those heads, and a few queries read K and V once for all of them.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <numeric>

#include "attnd/kernels/band.h"
#include "attnd/kernels/segment.h"
#include "kernels/cuda/plan/splits.h"
#include "kernels/cuda/plan/summary.h"

namespace attnd::gpu {

// CapTerms holds the constants with which a kernel computes cap * tanh(scale * q.k / cap). The
// kernel first multiplies q.k by SegmentLayout::score_scale, which is a power of two. The result is
// called p below.
//
// The hardware's tanh is good to 11 bits, which the cap would magnify. Near 0, where most scores
// lie, a polynomial is good to 23 bits and leaves the special function unit to the softmax.
struct CapTerms {
  float near;             // Up to this |p|, the score is p times a polynomial in p^2.
  float coefficients[5];  // These are that polynomial's coefficients, the lowest first.
  float exponent;         // For a larger |p|, tanh is 1 - 2 / (2^(exponent * p) + 1).
};

// Returns whether v is a view of k's first columns, as in latent attention. Hopper's wide kernel
// then loads only k, which changes no bit of its result.
ATTND_HOST_DEVICE bool ValuesLieInKeys(const Segment& s) {
  return s.v.data == s.k.data && s.v.batch_stride == s.k.batch_stride &&
         s.v.token_stride == s.k.token_stride && s.v.head_stride == s.k.head_stride &&
         s.value_dim <= s.head_dim;
}

// A SegmentLayout is a segment as a kernel sees it. Its rows start on 16-byte boundaries, and are
// whole multiples of 16 bytes long.
struct alignas(16) SegmentLayout {
  Segment segment;  // Its scale is what remains after `q_factor`.
  float q_factor;   // This multiplies q before the product with k; see SplitScale.
  // The segment's scale is one of these two, and the other is 1. The softmax applies its own for
  // free, but only after all that an option does to a score.
  float score_scale, softmax_scale;
  CapTerms cap;  // Where scores are capped, these terms hold the scale in place of the two above.
  // Each says that the array's rows are whole, aligned chunks of 16 bytes.
  bool wide_bias, wide_mask;
  bool read_once;  // If set, K and V should be the first to leave the L2 cache again.
  // If this is set, a tile's load starts only once the tile before has arrived. That keeps the
  // blocks of adjacent heads in step, so that the L2 cache still has the lines that they share.
  bool paced;

  Range items;
  int32_t pack;           // This is 1, or the number of query heads for each KV head.
  uint32_t pack_inverse;  // This is 2^31 / pack, rounded up.
  int32_t slot_blocks;    // Each head, or each pack of heads, has this many blocks of slots.
  int16_t block_slots;    // A block has this many slots. On Hopper, that may be less than a tile's.
  int16_t lead_gap;       // The first of those blocks is this many slots short.
  // This many heads or packs run together, since their K and V fit the L2 cache.
  int32_t group_heads;
  Splits splits;
  Runs runs;
  // The part's partial results lie here, as [run, sequence, row, head]. This is null if each item
  // has all the keys of its rows.
  float* partials;
  // In a plan for the keys that forks share, this table says where each row of q lies. It then
  // takes the place of segment.q.data.
  const void* const* q_rows;

  ATTND_HOST_DEVICE int64_t PartRows() const {
    return int64_t{segment.sequences.size()} * segment.rows.size() * segment.heads;
  }
  // Hopper loads q by TMA unless this holds. TMA needs a consumer's slots to be whole rows.
  ATTND_HOST_DEVICE bool gathers_q() const {
    return pack > kConsumerSlots || (pack & (pack - 1)) != 0 || q_rows != nullptr;
  }
};

// SharedRuns are the runs at the start of a fork's keys. Another plan computes them, once for all
// the forks that share those keys.
struct SharedRuns {
  Runs runs = {.starts = 0, .end = 0, .count = 0};
  const float* partials = nullptr;  // This points at the fork's first row.
  int64_t run_rows = 0;  // This many rows lead from one run's partial results to the next run's.
};

// A MergePlan says how the merge kernel folds the runs of a plan. It sees them as the nodes of one
// level of the tree, which is the level of the shortest run. A thread folds kThreadNodes adjacent
// nodes for four columns of a row, and the threads of those columns then fold each other's results.
struct MergePlan {
  static constexpr int kThreads = 128;
  static constexpr int kThreadNodes = 8;

  Range blocks;  // These blocks of the merge kernel do the work.
  // Bit n is clear where node n is part of a longer run that starts before it, or lies past the
  // end.
  uint64_t nodes = 0;
  int32_t sharers_log2 = 0;  // 2^sharers_log2 threads share the same four columns.

  ATTND_HOST_DEVICE static int32_t Chunks(int32_t value_dim) { return CeilDiv(value_dim, 16) * 4; }
};

struct SegmentPlan : SegmentLayout {
  CUtensorMap q_map, k_map, v_map;  // Only the kernels that load by TMA use the maps.
  CUtensorMap last_v_map;  // Over pages, this is v_map cut to the keys that the last page holds.
  MergePlan merge;
  SharedRuns shared;
  Summary mask_summary, bias_summary;  // The first covers the key ranges and the block mask too.
};

// Returns how many keys one TMA copy brings from a page. A copy may cross neither a page's edge nor
// a tile's.
constexpr int PagedBoxKeys(int tile_keys) { return std::gcd(tile_keys, kPageTokens); }

// A LaunchOf is the argument of every attention kernel. `Plan` is SegmentPlan, or derives from it.
template <typename Plan>
struct LaunchOf {
  // This many segments travel in the argument itself, which saves a copy to the device.
  static constexpr int kInlineSegments = 3;

  const Plan* device_segments;  // The segments lie here when there are more.
  uint32_t* claimed_items;  // This counter is 0 before the launch, and the launch leaves it at 0.
  float* stacks;            // Each block has one stack; see FoldStep.
  int32_t stack_floats;
  int32_t segment_count;
  int32_t item_count;
  bool short_items;  // If set, the items are so short that a block claims each ahead of time.
  Plan inline_segments[kInlineSegments];

  ATTND_HOST_DEVICE bool segments_on_device() const { return segment_count > kInlineSegments; }
  ATTND_HOST_DEVICE const Plan* segments() const {
    return segments_on_device() ? device_segments : inline_segments;
  }
};
using LaunchPlan = LaunchOf<SegmentPlan>;

// Returns the segment whose numbers(plan) hold `number`.
template <typename Plan, typename Numbers>
ATTND_HOST_DEVICE const Plan& FindSegmentBy(const LaunchOf<Plan>& launch, int32_t number,
                                            Numbers numbers) {
  const Plan* first = launch.segments();
  for (int32_t count = launch.segment_count; count > 1; count -= count / 2) {
    if (numbers(first[count / 2]).begin <= number) first += count / 2;
  }
  return *first;
}

// Returns the segment that holds `item`. It tries `guess` first, which may be null.
template <typename Plan>
ATTND_HOST_DEVICE const Plan& FindSegment(const LaunchOf<Plan>& launch, int32_t item,
                                          const Plan* guess = nullptr) {
  if (guess != nullptr && guess->items.contains(item)) return *guess;
  return FindSegmentBy(launch, item, [](const Plan& plan) { return plan.items; });
}

// An ItemPlace says which sequence, head and block an item stands for. Each sequence has `heads`
// heads, and each head has `blocks` blocks.
struct ItemPlace {
  int32_t sequence, head;
  int32_t block;  // Within a group of heads, later items have lower blocks.

  // Returns the place of the item that `from_end` other items follow. A group that is not full
  // comes first, so that the launch ends on a full one.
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

// OutputRows says where some tokens of one head are written.
struct OutputRows {
  Range rows;
  int32_t columns;
  void* out;  // This points at rows.begin.
  int64_t out_stride;

  ATTND_HOST_DEVICE static OutputRows Of(const OutputView& view, DType dtype, int32_t sequence,
                                         Range rows, int32_t head, int32_t columns) {
    return {rows, columns,
            static_cast<char*>(view.data) + view.Offset(sequence, rows.begin, head) * SizeOf(dtype),
            view.token_stride};
  }

  // These return the n-th row's number of columns, and where the row is written. A row past the
  // last has 0 columns.
  ATTND_HOST_DEVICE int32_t OutputColumns(int32_t n) const { return n < rows.size() ? columns : 0; }
  template <typename T>
  ATTND_HOST_DEVICE T* Output(int32_t n) const {
    return static_cast<T*>(out) + n * out_stride;
  }
};

// A Query is one row of q under one head.
struct Query {
  int32_t row, head;
};

// A WorkItem describes one split of one item. A kernel keeps it in shared memory, with a copy of
// the segment's layout, so that its inner loops never wait for the plan.
struct WorkItem : SegmentLayout {
  // Locate() sets these fields.
  int32_t slots;  // There is at least one slot.
  int32_t skip;   // This many heads of the first row belong to an earlier block.
  Range rows;     // These rows have a slot in the item.
  int32_t head;   // This is the first head of the pack.
  int32_t kv_head, sequence, run;
  void* out;  // `out` and `lse` point at the first row and head.
  float* lse;

  // SelectTiles() sets these fields. Step n visits tiles[first_step + n].
  KeyTiles tiles;
  int32_t first_step, steps;

  // SelectSplit() sets this field.
  FoldStep fold;

  // Finds the slots and the run of item number `index`. The last blocks of slots come first, since
  // under a causal mask they take longest. The first runs come first for the same reason. The
  // launch then ends on short items, and the multiprocessors finish together.
  ATTND_HOST_DEVICE void Locate(int32_t index, int32_t most_slots) {
    uint32_t from_end = items.end - 1 - index;
    run = 0;
    if (runs.count > 1) {
      const uint32_t run_items = items.size() / runs.count;
      run = runs.count - 1 - static_cast<int32_t>(from_end / run_items);
      from_end %= run_items;
    }
    const int32_t packs = pack == 1 ? segment.heads : segment.kv_heads;
    const ItemPlace place =
        ItemPlace::Of(from_end, segment.sequences, packs, group_heads, slot_blocks);
    sequence = place.sequence;
    head = place.head * pack;
    kv_head = packs == segment.kv_heads ? place.head : head / (segment.heads / segment.kv_heads);
    const int32_t end = (place.block + 1) * most_slots - lead_gap, first = Max(0, end - most_slots);
    const int32_t row = pack == 1 ? first : first / pack;
    skip = first - row * pack;
    slots = Min(end, segment.rows.size() * pack) - first;
    rows.begin = segment.rows.begin + row;
    rows.end = QueryOf(slots - 1).row + 1;
    out = static_cast<char*>(segment.out.data) +
          segment.out.Offset(sequence, rows.begin, head) * SizeOf(segment.dtype);
    lse = static_cast<float*>(segment.lse.data) + segment.lse.Offset(sequence, rows.begin, head);
  }

  // Has the item visit those of its tiles that lie in `some`. There may be none.
  ATTND_HOST_DEVICE void SelectTiles(Range some, int32_t tile_keys) {
    tiles = VisitedTiles(segment.scoring.band, rows, segment.kv_len, tile_keys);
    first_step = tiles.CountBefore(some.begin);
    steps = tiles.CountBefore(some.end) - first_step;
  }

  // Has the item visit the n-th split of its run, in at least one step.
  ATTND_HOST_DEVICE void SelectSplit(int32_t n, int32_t tile_keys) {
    const Range own = runs[run];
    fold = FoldStep::Of(own, own.begin + n);
    SelectTiles({splits.FirstTile(own.begin + n), splits.FirstTile(own.begin + n + 1)}, tile_keys);
    if (steps == 0) SelectEmptyTile(tile_keys);
  }

  // Rows that see no key visit a tile past the end, which loads as zeros and is wholly masked. So
  // no forward kernel needs a path for them.
  ATTND_HOST_DEVICE void SelectEmptyTile(int32_t tile_keys) {
    const int32_t past_end = segment.kv_len / tile_keys + 1;
    tiles = {.window = {past_end, past_end + 1}};
    first_step = 0;
    steps = 1;
  }

  // Returns a slot's row and head. A slot past the last counts as the last, so that every address
  // computed from it is valid.
  ATTND_HOST_DEVICE Query QueryOf(int32_t slot) const {
    const Query step = FromFirst(slot);
    return {rows.begin + step.row, head + step.head};
  }

  // Returns a slot's row and head as QueryOf() does, but counted from the item's first row and
  // head.
  ATTND_HOST_DEVICE Query FromFirst(int32_t slot) const {
    const uint32_t n = skip + Min(slot, slots - 1);
    const auto row = static_cast<int32_t>(uint64_t{2 * n} * pack_inverse >> 32);
    return {row, static_cast<int32_t>(n) - row * pack};
  }

  // Returns where a slot's row of q lies.
  template <typename T>
  ATTND_HOST_DEVICE const T* QueryRow(int32_t slot) const {
    const InputView& q = segment.q;
    const Query query = QueryOf(slot);
    return q_rows != nullptr
               ? static_cast<const T*>(q_rows[query.row]) + query.head * q.head_stride
               : static_cast<const T*>(q.data) + q.Offset(sequence, query.row, query.head);
  }

  ATTND_HOST_DEVICE int32_t TileAt(int32_t step) const { return tiles[first_step + step]; }

  // Returns the steps in which the band hides no key from any slot.
  ATTND_HOST_DEVICE Range UnmaskedSteps() const {
    const int32_t shift = tiles.sink_tiles - tiles.window.begin - first_step;
    return {tiles.unmasked.begin + shift, tiles.unmasked.end + shift};
  }

  // Returns how many of the steps, from the first, matter to the `count` slots from `first`. If the
  // item has any of those slots, that is at least one step, even if they see no key.
  ATTND_HOST_DEVICE int32_t StepsFor(int32_t first, int32_t count, int32_t tile_keys) const {
    if (first >= slots) return 0;
    const int32_t key_end = QueryOf(first + count - 1).row + 1 + segment.scoring.band.upper;
    const int32_t before = tiles.CountBefore(CeilDiv(Max(0, key_end), tile_keys));
    return Max(1, Min(steps, before - first_step));
  }

  // These two do for a slot what those of OutputRows do for a row.
  ATTND_HOST_DEVICE int32_t OutputColumns(int32_t slot) const {
    return slot < slots ? segment.value_dim : 0;
  }
  template <typename T>
  ATTND_HOST_DEVICE T* Output(int32_t slot) const {
    return static_cast<T*>(out) + OffsetIn(segment.out, slot);
  }
  ATTND_HOST_DEVICE float* Lse(int32_t slot) const { return lse + OffsetIn(segment.lse, slot); }

  ATTND_HOST_DEVICE int64_t OffsetIn(const OutputView& view, int32_t slot) const {
    const Query step = FromFirst(slot);
    return view.Offset(0, static_cast<uint32_t>(step.row), static_cast<uint32_t>(step.head));
  }

  // Returns which of the segment's partial results belongs to this run of `query`.
  ATTND_HOST_DEVICE int32_t PartialRow(Query query) const {
    const int32_t row =
        (sequence - segment.sequences.begin) * segment.rows.size() + query.row - segment.rows.begin;
    return (run * segment.sequences.size() * segment.rows.size() + row) * segment.heads +
           query.head;
  }
};

// An ItemArray holds kCount items of a type that derives from WorkItem. Such an item starts with
// its segment's patterns. Without kPatterns those bytes belong to what lies before the item, and
// must not be touched. Hopper's plain kernels have no shared memory for them.
template <typename Item, int kCount, bool kPatterns>
class ItemArray {
 public:
  ATTND_HOST_DEVICE Item& operator[](uint32_t n) {
    return *reinterpret_cast<Item*>(bytes_ + n * kItemBytes - kLeftOut);
  }

 private:
  static_assert(offsetof(SegmentLayout, segment) == 0 && offsetof(Segment, patterns) == 0);
  static constexpr int kLeftOut = kPatterns ? 0 : sizeof(Patterns);
  static constexpr int kItemBytes = sizeof(Item) - kLeftOut;

  alignas(Item) std::byte bytes_[kCount * kItemBytes];
};

#ifdef __CUDACC__
// Copies a layout into an item, with or without its patterns. `threads` threads share the work, and
// the caller is number `thread`.
template <bool kPatterns = true>
__device__ __forceinline__ void CopyLayout(const SegmentLayout& from, SegmentLayout& to, int thread,
                                           int threads) {
  constexpr int kChunks = sizeof(SegmentLayout) / sizeof(uint4);
#pragma unroll
  for (int first = kPatterns ? 0 : sizeof(Patterns) / sizeof(uint4); first < kChunks;
       first += threads) {
    if (const int i = first + thread; i < kChunks)
      reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }
}
#endif

}  // namespace attnd::gpu
