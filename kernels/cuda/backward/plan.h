// This file defines the plan of a backward launch. Host and device share this code.
//
// The pass has three stages. *Prepare* finds each row's terms. The main stage has a *key item* for
// each tile of keys of each KV head, which keeps dk and dv in registers and visits the rows that
// see it. *Finish* sums the sinks' gradient, and the partial results of Strands. There are two main
// kernels:
//
//   fused  Each key item also adds its share of dq to sums in the scratch, and the last to do so
//          writes dq: five matrix products.
//   sweep  dq has items of its own, as in the forward pass, which compute P again: seven products,
//          but no item depends on another, and no warp on another's results.
//
// The gradient of a bias has a kernel of its own, in bias.cu.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "attnd/kernels/backward_segment.h"
#include "kernels/cuda/backward/order.h"
#include "kernels/cuda/plan/work.h"

namespace attnd::gpu::backward {

// An item of Prepare has this many rows. The fused kernel's sums lie in blocks of as many rows and
// columns.
inline constexpr int kBlockRows = 64;

// A sweep has registers for both dk and dv up to this head dim. Past it, each has its own items.
inline constexpr int kMaxPairedDim = 128;

// A Term is a number that the main stage needs for each row. P = factor * exp(score - base).
enum class Term {
  kDelta,   // dout . out - dlse
  kBase,    // This is lse. Where lse is too coarse, it is the largest score.
  kFactor,  // This is 1. Where lse is too coarse, it is 1 over the softmax's sum.
  kOffset,  // This is -lse * log2(e), for a quicker formula, or else kCoarseOffset.
};
inline constexpr int kTerms = 4;

// This offset marks a row whose lse is too coarse. It is as good as 0, and no other row has it.
inline constexpr float kCoarseOffset = 0x1p-126f;

// Scratch lays out the scratch memory. Each head of each sequence has the sums of dq, then each
// term of all rows, and then the counts.
struct Scratch {
  float* data = nullptr;
  int32_t padded_rows = 0;
  int32_t sum_columns = 0;  // This is 0 if there are no sums.
  bool fused = false;
  int64_t head_floats = 0;

  ATTND_HOST_DEVICE Scratch OfSequence(int32_t sequence, int32_t heads) const {
    Scratch own = *this;
    own.data += int64_t{sequence} * heads * head_floats;
    return own;
  }

  // Returns the sums from `row` on. They lie in the order of the registers that hold them, and not
  // in rows.
  ATTND_HOST_DEVICE float* Sums(int32_t head, int32_t row) const {
    return data + head * head_floats + int64_t{row} * sum_columns;
  }

  ATTND_HOST_DEVICE float* Terms(int32_t head, Term term) const {
    return Sums(head, padded_rows) + static_cast<int64_t>(term) * padded_rows;
  }

  // Returns the fused kernel's count of the key items that have added to one block of the head's
  // sums. While the count is 0, the block may hold anything.
  ATTND_HOST_DEVICE uint32_t* Count(int32_t head, int32_t block) const {
    return reinterpret_cast<uint32_t*>(Terms(head, static_cast<Term>(kTerms))) + block;
  }
  ATTND_HOST_DEVICE int32_t BlocksIn(int32_t rows) const {
    return rows / kBlockRows * (sum_columns / kBlockRows);
  }
};

// Few keys would make too few key items to fill a GPU. So the visits to each tile of keys may be
// dealt out in rotation to several key items, its *strands*. Each strand writes its dk and dv in
// float32, and Finish adds them up in order. The count follows from the shape of one sequence and
// one KV head, so no bit depends on the others.
struct Strands {
  int32_t count = 1;
  int32_t key_floats = 0;     // A key's partial result is its dk, and then its dv.
  float* partials = nullptr;  // They lie as [sequence, KV head, strand, key], if count > 1.

  ATTND_HOST_DEVICE float* Partial(const Segment& segment, int32_t sequence, int32_t kv_head,
                                   int32_t strand, int32_t key) const {
    const int64_t head = int64_t{sequence} * segment.kv_heads + kv_head;
    return partials + ((head * count + strand) * segment.kv_len + key) * key_floats;
  }
};

// An item of Finish adds up the strands of this many keys.
inline constexpr int kFinishKeys = 4;

// A Turn is an item's place among all the items that visit a tile of rows, over all parts.
struct Turn {
  int32_t number;
  bool last;

  // Returns how many turns must have been taken before this one. In any order, a turn waits only
  // for the first, which writes the sums. The last always waits for all.
  ATTND_HOST_DEVICE uint32_t Awaited(bool deterministic) const {
    return deterministic || last ? number : Min(number, 1);
  }
};

// A Plan describes one part in a backward launch. Its `segment` has all rows, and the part's
// sequences. In a sweep and in Finish, the key items come before the other items.
struct Plan : SegmentPlan {
  CUtensorMap dout_map;
  InputView dout;
  OutputView dq, dk, dv;
  float* dsinks;
  Scratch scratch;
  Range keys;
  bool deterministic;
  int32_t key_tiles;  // `keys` has this many tiles.
  int32_t key_items;  // If dk and dv have separate items, this counts those of one gradient.
  KeyOrder order;
  InputView dlse;
  Strands strands;

  // Returns the whole scale, by which dq and dk are multiplied.
  ATTND_HOST_DEVICE float scale() const { return segment.scoring.scale * q_factor; }
};
using Launch = LaunchOf<Plan>;

struct KeyItem {
  // A Visit is one step of the item: a tile of rows under one query head.
  struct Visit {
    int32_t tile, head;
  };

  const Plan* plan;
  int32_t sequence, kv_head;
  Range heads;
  Visit first;
  Visit stride;  // This leads from one visit to the next, by as many heads as there are strands.
  int32_t steps;
  // If this is set, none of the strand's rows sees these keys. The item then visits the first rows,
  // and a kv_len of 0 masks them wholly.
  bool unseen;
  bool partial;  // If this is set, `dk` and `dv` are the strand's partial results, in float32.
  bool deterministic;
  Band band;
  int32_t q_len, kv_len;
  float scale, q_factor;  // These are as in SegmentLayout.
  OutputRows dk, dv;
  OutputRows dq;  // This covers all rows, under head 0.
  int64_t dq_head_stride;
  Scratch scratch;  // This is the sequence's own share.

  ATTND_HOST_DEVICE Range keys() const { return dk.rows; }

  // The last rows come first, and all heads before the next rows. Under a causal mask each item's
  // steps are then the first steps of the item before it, so it never has to wait for its turn
  // long.
  ATTND_HOST_DEVICE Visit First() const { return first; }
  ATTND_HOST_DEVICE Visit After(Visit visit) const {
    const Visit next = {visit.tile - stride.tile, visit.head + stride.head};
    return next.head < heads.end ? next : Visit{next.tile - 1, next.head - heads.size()};
  }

  // Returns the visit that `step` calls of After() would reach.
  ATTND_HOST_DEVICE Visit At(int32_t step) const {
    const int32_t tile = first.tile - step * stride.tile;
    if (stride.head == 0) return {tile, first.head};
    const int32_t head = first.head - heads.begin + step * stride.head;
    return {tile - head / heads.size(), heads.begin + head % heads.size()};
  }

  // Returns the tiles of rows that are whole, and see all of `some` keys. They need no mask.
  ATTND_HOST_DEVICE Range UnmaskedTiles(Range some, int32_t tile_rows) const {
    if (some.end > kv_len) return {};
    const int32_t end = some.end <= band.sink_end ? q_len : some.begin - band.lower + 1;
    return {CeilDiv(Max(0, some.end - 1 - band.upper), tile_rows),
            Max(0, Min(end, q_len)) / tile_rows};
  }

  ATTND_HOST_DEVICE Turn TurnAt(int32_t tile, int32_t tile_rows, int32_t tile_keys) const {
    const Range rows = {tile * tile_rows, Min((tile + 1) * tile_rows, q_len)};
    const KeyTiles visitors = VisitedTiles(band, rows, kv_len, tile_keys);
    const int32_t number = visitors.CountBefore(keys().begin / tile_keys);
    return {number, !unseen && number + 1 == visitors.count()};
  }
};

// Fills in key item number `index`, which is below plan.key_items.
ATTND_HOST_DEVICE void DescribeKeys(const Plan& plan, int32_t index, int32_t tile_rows,
                                    int32_t tile_keys, KeyItem& item) {
  const Segment& segment = plan.segment;
  const int32_t strands = plan.strands.count;
  const KeyOrder::Place place = plan.order.At(index);
  const int32_t flat_head = place.strand / strands, strand = place.strand % strands;
  const int32_t sequence = segment.sequences.begin + flat_head / segment.kv_heads;
  const int32_t kv_head = flat_head % segment.kv_heads;
  const int32_t key = plan.keys.begin + place.tile * tile_keys;
  const Range keys = {key, Min(key + tile_keys, plan.keys.end)};
  item.plan = &plan;
  item.sequence = sequence;
  item.kv_head = kv_head;
  item.partial = strands > 1;
  if (strands > 1) {
    float* const partial = plan.strands.Partial(segment, sequence, kv_head, strand, key);
    item.dk = {keys, segment.head_dim, partial, plan.strands.key_floats};
    item.dv = {keys, segment.value_dim, partial + segment.head_dim, plan.strands.key_floats};
  } else {
    item.dk = OutputRows::Of(plan.dk, segment.dtype, sequence, keys, kv_head, segment.head_dim);
    item.dv = OutputRows::Of(plan.dv, segment.dtype, sequence, keys, kv_head, segment.value_dim);
  }
  item.dq = OutputRows::Of(plan.dq, segment.dtype, sequence, segment.rows, 0, segment.head_dim);
  item.dq_head_stride = plan.dq.head_stride;
  item.scratch = plan.scratch.OfSequence(sequence, segment.heads);
  const int32_t ratio = segment.heads / segment.kv_heads;
  item.heads = {kv_head * ratio, (kv_head + 1) * ratio};
  item.deterministic = plan.deterministic;
  item.band = segment.scoring.band;
  item.q_len = segment.q_len;
  item.scale = segment.scoring.scale;
  item.q_factor = plan.q_factor;

  // All visits of a KV head are numbered backwards, from the last head of the first tile. Visit n
  // belongs to strand n % strands under every tile of keys, so a strand waits for no other.
  const Range rows = VisitingRows(item.band, keys, item.q_len);
  const auto own_before = [&](int32_t tile) { return CeilDiv(tile * ratio - strand, strands); };
  const int32_t end = own_before(CeilDiv(rows.end, tile_rows));
  const int32_t steps = rows.empty() ? 0 : end - own_before(rows.begin / tile_rows);
  const int32_t first = steps == 0 ? 0 : (end - 1) * strands + strand;
  item.first = {first / ratio, item.heads.end - 1 - first % ratio};
  item.stride = {strands / ratio, strands % ratio};
  item.steps = Max(1, steps);
  item.unseen = steps == 0;
  item.kv_len = steps == 0 ? 0 : segment.kv_len;
}

}  // namespace attnd::gpu::backward
