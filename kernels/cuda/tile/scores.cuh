// This file turns the products q.k of one tile into scores. It holds all that an option does to a
// score on a GPU.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/tile/fragment.cuh"
#include "kernels/cuda/tile/softmax.cuh"
#include "kernels/cuda/tile/steps.cuh"
#include "kernels/cuda/tile/visibility.cuh"

namespace attnd::gpu {

// Axes says how a tile of scores lies in its fragments. The backward pass sums over rows, and so
// has them as columns. Below, `row` then stands for a key, and `key` for a row.
enum class Axes { kRowsByKeys, kKeysByRows };

// Needs has a flag for each option that a tile may have to apply.
struct Needs {
  // kMask stands for the key ranges and the block mask too.
  static constexpr uint32_t kScale = 1, kCap = 2, kSlopes = 4, kBias = 8, kMask = 16, kBand = 32;
  static constexpr uint32_t kPairs = 64;     // The bias has wide rows of a 16-bit type.
  static constexpr uint32_t kDropout = 128;  // It changes weights, not scores; see dropout.cuh.
  static constexpr uint32_t kKeyMask = 256;  // kMask is only a mask of keys, as padding is.
  static constexpr uint32_t kChanging = kScale | kCap | kSlopes | kBias, kHiding = kMask | kBand;

  // Returns the flags that any tile of the item may have, except kBand.
  ATTND_DEVICE static uint32_t Of(const WorkItem& item) {
    const Scoring& scoring = item.segment.scoring;
    const bool bias = scoring.bias.data != nullptr;
    const bool pairs = bias && item.wide_bias && SizeOf(scoring.bias.dtype) == 2;
    const bool masks = scoring.mask.data != nullptr || item.segment.patterns.masks();
    return (item.score_scale != 1 ? kScale : 0) | (scoring.softcap != 0 ? kCap : 0) |
           (scoring.alibi_slopes != nullptr ? kSlopes : 0) | (bias ? kBias : 0) |
           (pairs ? kPairs : 0) | (masks ? kMask : 0) | (scoring.dropout.active() ? kDropout : 0);
  }

  // Works as Of() does, for an item whose only options are masks. It adds kKeyMask.
  ATTND_DEVICE static uint32_t OfMasked(const WorkItem& item) {
    const ScoreView& mask = item.segment.scoring.mask;
    const bool of_keys = mask.head_stride == 0 && mask.row_stride == 0 && mask.key_stride == 1;
    return kMask | (of_keys && !item.segment.patterns.masks() ? kKeyMask : 0);
  }

  // Returns the flags of one step. Unless `masked` is set, the band hides no key in this step.
  ATTND_DEVICE static uint32_t In(Step step, uint32_t of_item, bool masked) {
    return (of_item & ~(step.reads_mask ? 0 : kMask) & ~(step.reads_bias ? 0 : kBias)) |
           (masked ? kBand : 0);
  }
};

struct IgnoreCap {
  ATTND_DEVICE void operator()(float, int, int) const {}
};

// TileOptions applies the options to one warp's 16 rows of the tile whose keys start at `key`. The
// same score always gets the same bits. Every rounding is spelled out, and a quicker path computes
// what the slower one would.
template <Axes kAxes, int kKeys>
class TileOptions {
 public:
  using Scores = Accumulator<kKeys>;

  ATTND_DEVICE TileOptions(const WorkItem& item, Query first, Query second, int key)
      : item_(item), scoring_(item.segment.scoring), queries_{first, second}, key_(key) {}

  // This form takes the 16 slots from `slot`, in one of the item's own steps.
  ATTND_DEVICE TileOptions(const WorkItem& item, int slot, Step step)
      : TileOptions(item, item.QueryOf(slot + LaneRow(0)), item.QueryOf(slot + LaneRow(1)),
                    item.TileAt(step.index) * kKeys) {}

  // Turns products into scores. The softmax then has item.softmax_scale left to apply.
  template <typename Capped = IgnoreCap>
  ATTND_DEVICE void Apply(uint32_t needs, Scores& scores, Capped capped = {}) const {
    const auto read_pairs = [&](int half, int stripe) {
      return TransposeQuad(WideRow<uint16_t, uint4>(*this, scoring_.bias, half)[stripe]);
    };
    Change(
        item_, needs, [&] { return *this; }, read_pairs, scores, capped);
    if (needs & Needs::kHiding) Visible(needs).Apply(scores);
  }

  // Changes the scores, which is the first half of Apply(). tile() gives the TileOptions, which
  // only the rarer options need. With Needs::kPairs, pairs(half, stripe) gives the lane's values of
  // the bias in one stripe. Under a softcap, this calls capped(tanh, half, i) for each score.
  template <typename Tile, typename Pairs, typename Capped = IgnoreCap>
  ATTND_DEVICE static void Change(const WorkItem& item, uint32_t needs, Tile tile,
                                  const Pairs& pairs, Scores& scores, Capped capped = {}) {
    if (needs & Needs::kScale) {
      const float scale = item.score_scale;
      scores.ForEach([&](float& score, int, int) { score = __fmul_rn(score, scale); });
    }
    if (needs & Needs::kCap) Cap(item, scores, capped);
    if (needs & Needs::kSlopes) tile().SubtractDistances(scores);
    if (AddsPairs(needs)) {
      if (item.segment.scoring.bias.dtype == DType::kFloat16) {
        AddPairs<__half>(pairs, scores);
      } else {
        AddPairs<__nv_bfloat16>(pairs, scores);
      }
    } else if (needs & Needs::kBias) {
      tile().AddOtherBias(scores);
    }
  }

  // Returns which scores are visible. This second half of Apply() does not need the scores yet.
  ATTND_DEVICE Visibility<kKeys> Visible(uint32_t needs) const {
    Visibility<kKeys> visible = InBand();
    if (needs & Needs::kMask) {
      if (scoring_.mask.data != nullptr) ApplyMask(visible);
      if (item_.segment.patterns.key_ranges != nullptr) ApplyRanges(visible);
      if (item_.segment.patterns.block_mask.data != nullptr) ApplyBlocks(visible);
    }
    return visible;
  }

 private:
  static constexpr bool kByKeys = kAxes == Axes::kRowsByKeys;

  ATTND_DEVICE static bool AddsPairs(uint32_t needs) {
    constexpr uint32_t kBoth = Needs::kBias | Needs::kPairs;
    return kByKeys && kKeys % 32 == 0 && (needs & kBoth) == kBoth;
  }

  ATTND_DEVICE Visibility<kKeys> InBand() const {
    const Segment& segment = item_.segment;
    if constexpr (kByKeys) {
      return {scoring_.band, segment.kv_len, queries_, key_};
    } else {
      return {
          scoring_.band, segment.q_len, segment.kv_len, {queries_[0].row, queries_[1].row}, key_};
    }
  }

  template <typename Capped>
  ATTND_DEVICE static void Cap(const WorkItem& item, Scores& scores, Capped capped) {
    const CapTerms terms = item.cap;
    const float cap = item.segment.scoring.softcap;
    float largest[4] = {};  // Several chains hide the latency.
    scores.ForEach([&](float p, int half, int i) {
      float& chain = largest[2 * half + i % 2];
      chain = fmaxf(chain, fabsf(p));
    });
    const auto near = [&c = terms.coefficients](float p) {
      const float y = __fmul_rn(p, p);
      return __fmul_rn(p, fmaf(fmaf(fmaf(fmaf(c[4], y, c[3]), y, c[2]), y, c[1]), y, c[0]));
    };
    const float top = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
    if (__all_sync(kAllLanes, top <= terms.near)) {
      scores.ForEach([&](float& p, int, int) { p = near(p); });
    } else {
      scores.ForEach([&](float& p, int, int) {
        const float far = fmaf(-2, Reciprocal(Exp2(p * terms.exponent) + 1), 1);
        p = fabsf(p) > terms.near ? __fmul_rn(cap, far) : near(p);
      });
    }
    const float inverse = 1 / cap;
    scores.ForEach([&](float& score, int half, int i) { capped(score * inverse, half, i); });
  }

  // Applies ALiBi.
  ATTND_DEVICE void SubtractDistances(Scores& scores) const {
    const int64_t shift = (kByKeys ? scoring_.shift : -scoring_.shift) - key_ - LaneColumn();
    RowPair distance, slope;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      distance[half] = static_cast<float>(shift + queries_[half].row);
      slope[half] = scoring_.Slope(item_.sequence, queries_[half].head);
    }
    scores.ForEach([&](float& score, int half, int i) {
      score =
          fmaf(-slope[half], fabsf(distance[half] - static_cast<float>(Scores::Column(i))), score);
    });
  }

  ATTND_DEVICE void AddOtherBias(Scores& scores) const {
    const ScoreView& bias = scoring_.bias;
    const auto add = [](float& score, float element) { score = __fadd_rn(score, element); };
    const bool is_half = bias.dtype == DType::kFloat16;
    if (kByKeys && item_.wide_bias && bias.dtype == DType::kFloat32) return AddWideFloats(scores);
    if (bias.dtype == DType::kFloat32) {
      ForEachElement<float>(
          bias, [&](float element, int half, int i) { add(scores.at(half, i), element); });
    } else {
      ForEachElement<uint16_t>(bias, [&](uint16_t bits, int half, int i) {
        add(scores.at(half, i),
            is_half ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16));
      });
    }
  }

  ATTND_DEVICE void AddWideFloats(Scores& scores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const WideRow<float, float2> row(*this, scoring_.bias, half);
#pragma unroll
      for (int i = 0; i < kKeys / 4; i += 2) {
        const float2 pair = row[i / 2];
        scores.at(half, i) = __fadd_rn(scores.at(half, i), pair.x);
        scores.at(half, i + 1) = __fadd_rn(scores.at(half, i + 1), pair.y);
      }
    }
  }

  template <typename T, typename Pairs>
  ATTND_DEVICE static void AddPairs(const Pairs& bias, Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int n = 0; n < kKeys / 32; ++n) {
        const uint4 own = bias(half, n);
        const uint32_t pairs[] = {own.x, own.y, own.z, own.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& score = scores.at(half, 8 * n + i);
          score = __fadd_rn(score, Unpack<T>(pairs[i / 2], i % 2));
        }
      }
    }
  }

  ATTND_DEVICE void ApplyMask(Visibility<kKeys>& visible) const {
    if constexpr (kByKeys && kKeys % 64 == 0) {
      if (item_.wide_mask) {
        const WideRow<uint8_t, uint4> rows[] = {{*this, scoring_.mask, 0},
                                                {*this, scoring_.mask, 1}};
#pragma unroll
        for (int n = 0; n < kKeys / 64; ++n) visible.HideByMask(n, {rows[0][n], rows[1][n]});
        return;
      }
    }
    ForEachElement<uint8_t>(scoring_.mask, [&](uint8_t element, int half, int i) {
      if (element == 0) visible.Hide(half, i);
    });
  }

  ATTND_DEVICE void ApplyRanges(Visibility<kKeys>& visible) const {
    const Segment& segment = item_.segment;
    const auto range_of = [&](int row) {
      return segment.patterns.RangeOf(item_.sequence, row, segment.kv_len);
    };
    if constexpr (kByKeys) {
#pragma unroll
      for (int half = 0; half < 2; ++half) visible.Keep(half, range_of(queries_[half].row), key_);
    } else {
#pragma unroll 2
      for (int i = 0; i < kKeys / 4; ++i) {
        const Range keys =
            range_of(Min(key_ + LaneColumn() + Scores::Column(i), segment.q_len - 1));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!keys.contains(queries_[half].row)) visible.Hide(half, i);
        }
      }
    }
  }

  // Visits the blocks that the tile's columns touch.
  ATTND_DEVICE void ApplyBlocks(Visibility<kKeys>& visible) const {
    const Segment& segment = item_.segment;
    const BlockMask& blocks = segment.patterns.block_mask;
    const int end = Min(key_ + kKeys, kByKeys ? segment.kv_len : segment.q_len);
    const auto start_of = [&](int n) { return kByKeys ? blocks.FirstKey(n) : n * blocks.size; };
#pragma unroll 1
    for (int n = kByKeys ? blocks.KeyBlock(key_) : blocks.RowBlock(key_); start_of(n) < end; ++n) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto [own, head] = queries_[half];
        const bool shown = kByKeys ? blocks.Shows(item_.sequence, head, blocks.RowBlock(own), n)
                                   : blocks.Shows(item_.sequence, head, n, blocks.KeyBlock(own));
        if (!shown) visible.Hide(half, {start_of(n), start_of(n + 1)}, key_);
      }
    }
  }

  // A WideRow reads one of the lane's rows of a bias or a mask whose rows are aligned. The lanes of
  // a quad read adjacent chunks, and a chunk past the last key reads as zeros.
  template <typename Element, typename Chunk>
  class WideRow {
   public:
    ATTND_DEVICE WideRow(const TileOptions& tile, const ScoreView& view, int half) {
      const Query query = tile.queries_[half];
      const int first = tile.key_ + Lane() % 4 * kChunkKeys;
      chunks_ = reinterpret_cast<const Chunk*>(
          static_cast<const Element*>(view.data) + first +
          view.Offset(tile.item_.sequence, query.head, query.row, 0));
      keys_left_ = tile.item_.segment.kv_len - first;
    }

    ATTND_DEVICE Chunk operator[](int n) const {
      return 4 * n * kChunkKeys < keys_left_ ? __ldg(chunks_ + 4 * n) : Chunk{};
    }

   private:
    static constexpr int kChunkKeys = sizeof(Chunk) / sizeof(Element);

    const Chunk* chunks_;
    int keys_left_;
  };

  // Calls visit(element, half, i) for each score, with its element of `view`. A score past the end
  // gets the last element, or no call.
  template <typename Element, typename Visit>
  ATTND_DEVICE void ForEachElement(const ScoreView& view, Visit visit) const {
    // A row has at most 2^29 keys, so its stride fits too.
    const auto stride = static_cast<uint32_t>(kByKeys ? view.key_stride : view.row_stride);
    const int first = key_ + LaneColumn();
    const int left = (kByKeys ? item_.segment.kv_len : item_.segment.q_len) - first;
    const Element* rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [own, head] = queries_[half];
      rows[half] = static_cast<const Element*>(view.data) +
                   view.Offset(item_.sequence, head, kByKeys ? own : first, kByKeys ? first : own);
    }
    constexpr int kInFlight = Min(8, kKeys / 4);  // For each row. More would spill registers.
#pragma unroll
    for (int begin = 0; begin < kKeys / 4; begin += kInFlight) {
      if (Scores::Column(begin) >= left) break;
#pragma unroll
      for (int i = begin; i < begin + kInFlight; ++i) {
        const uint32_t column = Min(Scores::Column(i), left - 1);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          visit(__ldg(rows[half] + uint64_t{column} * stride), half, i);
      }
    }
  }

  const WorkItem& item_;
  const Scoring& scoring_;
  const LaneQueries queries_;
  const int key_;
};

// Applies the options to the 16 slots from `slot`, in one of the item's own steps.
template <Variant kVariant, int kKeys, typename Capped = IgnoreCap>
ATTND_DEVICE void FinishScores(const WorkItem& item, int slot, Step step, bool masked,
                               Accumulator<kKeys>& scores, Capped capped = {}) {
  const uint32_t needs = Needs::In(step, kVariant == Variant::kPlain ? 0 : Needs::Of(item), masked);
  if (needs == 0) return;  // Most steps of a plain kernel read nothing of the item.
  TileOptions<Axes::kRowsByKeys, kKeys>(item, slot, step).Apply(needs, scores, capped);
}

// Applies the options that depend on the key, for a kernel whose keys are not adjacent. It leaves
// out the band and the key ranges, which hide a key from all heads of a row alike.
ATTND_DEVICE float FinishScoreOfKey(const WorkItem& item, Query query, int key, float score) {
  const Scoring& scoring = item.segment.scoring;
  const auto offset = [&](const ScoreView& view) {
    return view.Offset(item.sequence, query.head, query.row, key);
  };
  if (scoring.alibi_slopes != nullptr) {
    score = fmaf(-scoring.Slope(item.sequence, query.head),
                 fabsf(static_cast<float>(scoring.shift + query.row - key)), score);
  }
  if (const ScoreView& bias = scoring.bias; bias.data != nullptr) {
    if (bias.dtype == DType::kFloat32) {
      score = __fadd_rn(score, static_cast<const float*>(bias.data)[offset(bias)]);
    } else {
      const uint16_t bits = static_cast<const uint16_t*>(bias.data)[offset(bias)];
      score = __fadd_rn(score, bias.dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                                             : __uint_as_float(bits << 16));
    }
  }
  if (const ScoreView& mask = scoring.mask; mask.data != nullptr) {
    if (static_cast<const uint8_t*>(mask.data)[offset(mask)] == 0) return -INFINITY;
  }
  const BlockMask& blocks = item.segment.patterns.block_mask;
  if (blocks.data == nullptr) return score;
  const bool shown =
      blocks.Shows(item.sequence, query.head, blocks.RowBlock(query.row), blocks.KeyBlock(key));
  return shown ? score : -INFINITY;
}

}  // namespace attnd::gpu
