// From the products q.k of one tile to its scores: softcap, ALiBi, bias, and the masks.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attnd/kernels/backward_segment.h"
#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/work.h"

namespace attnd::gpu {

// How a tile of scores lies in its fragments. The backward pass sums over rows, and so has them as
// columns. Below, `row` then stands for a key, and `key` for a row.
enum class Axes { kRowsByKeys, kKeysByRows };

// One row of the scores. `row` is a real one of the sequence, even in a tile's padding.
struct Query {
  int row;
  int head;
  float alibi_slope;
};

// A lane's two rows.
using LaneQueries = Query[2];

// Which of a lane's values are visible: bit i of a row stands for Accumulator::at(half, i).
template <int kKeys>
class Visibility {
 public:
  // In the tile whose keys start at `key`.
  ATTND_DEVICE Visibility(const WorkItem& item, const LaneQueries& queries, int key) {
    const int first = key + LaneColumn();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own_row = queries[half].row;
      bits_[half] =
          Before(Min(own_row + item.band.upper + 1, item.kv_len) - first) &
          (~Before(own_row + item.band.lower - first) | Before(item.band.sink_end - first));
    }
  }

  // With Axes::kKeysByRows: of the lane's two keys, in the tile whose rows start at `row`.
  ATTND_DEVICE Visibility(const Band& band, int q_len, int kv_len, const int (&keys)[2], int row) {
    const int first = row + LaneColumn();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range rows = VisitingRows(band, {keys[half], keys[half] + 1}, q_len);
      bits_[half] =
          keys[half] < kv_len ? Before(rows.end - first) & ~Before(rows.begin - first) : 0;
    }
  }

  ATTND_DEVICE bool operator()(int half, int i) const { return (bits_[half] & Bits{1} << i) != 0; }
  ATTND_DEVICE void Hide(int half, int i) { bits_[half] &= ~(Bits{1} << i); }

  ATTND_DEVICE void Apply(Accumulator<kKeys>& scores) const {
    scores.ForEach([&](float& score, int half, int i) {
      if (!(*this)(half, i)) score = -INFINITY;
    });
  }

 private:
  using Bits = std::conditional_t<(kKeys > 128), uint64_t, uint32_t>;

  // The values that lie fewer than `columns` columns after the lane's first.
  ATTND_DEVICE static Bits Before(int columns) {
    const unsigned clamped = Min(Max(columns, 0), kKeys);
    const unsigned count = clamped / 8 * 2 + Min(clamped % 8, 2);
    return count >= 8 * sizeof(Bits) ? ~Bits{0} : (Bits{1} << count) - 1;
  }

  Bits bits_[2];
};

// Calls visit(score, element, half, i) for each visible score, with its element of `view`.
template <typename Element, Axes kAxes, int kKeys, typename Visit>
ATTND_DEVICE void ForEachElement(const ScoreView& view, const WorkItem& item,
                                 const LaneQueries& queries, int key, Visibility<kKeys> visible,
                                 Accumulator<kKeys>& scores, Visit visit) {
  constexpr bool kByKeys = kAxes == Axes::kRowsByKeys;
  const int64_t stride = kByKeys ? view.key_stride : view.row_stride;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = queries[half].row, first = key + LaneColumn();
    const Element* element = static_cast<const Element*>(view.data) +
                             view.Offset(item.sequence, queries[half].head, kByKeys ? own : first,
                                         kByKeys ? first : own);
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      visit(scores.at(half, i), visible(half, i) ? __ldg(element) : Element{0}, half, i);
      element += i % 2 == 0 ? stride : 7 * stride;
    }
  }
}

// Under a softcap, calls capped(tanh, half, i) for each score.
template <Axes kAxes, int kKeys, typename Capped>
ATTND_DEVICE void ScaleCapAndSlope(const WorkItem& item, const LaneQueries& queries, int key,
                                   Accumulator<kKeys>& scores, Capped capped) {
  scores.ScaleRows({{item.scale, item.scale}});
  if (const float cap = item.softcap; cap != 0) {
    // The hardware's tanh is good to 11 bits, which the cap would magnify.
    const float inverse = 1 / cap;
    scores.ForEach([&](float& score, int half, int i) {
      const float tanh = tanhf(score * inverse);
      score = cap * tanh;
      capped(tanh, half, i);
    });
  }
  if (queries[0].alibi_slope != 0 || queries[1].alibi_slope != 0) {
    constexpr int kSign = kAxes == Axes::kRowsByKeys ? 1 : -1;
    const int64_t shift = kSign * item.plan->segment.scoring.shift - key - LaneColumn();
    const RowPair distance = {
        {static_cast<float>(shift + queries[0].row), static_cast<float>(shift + queries[1].row)}};
    scores.ForEach([&](float& score, int half, int i) {
      score -=
          queries[half].alibi_slope * fabsf(distance[half] - static_cast<float>(scores.Column(i)));
    });
  }
}

template <Axes kAxes, int kKeys>
ATTND_DEVICE void AddBiasAndMask(const WorkItem& item, const LaneQueries& queries, int key,
                                 Visibility<kKeys>& visible, Accumulator<kKeys>& scores) {
  const Scoring& scoring = item.plan->segment.scoring;
  if (const ScoreView& bias = scoring.bias; bias.data != nullptr) {
    if (bias.dtype == DType::kFloat32) {
      ForEachElement<float, kAxes>(bias, item, queries, key, visible, scores,
                                   [](float& score, float element, int, int) { score += element; });
    } else {
      const bool is_half = bias.dtype == DType::kFloat16;
      ForEachElement<uint16_t, kAxes>(
          bias, item, queries, key, visible, scores, [&](float& score, uint16_t bits, int, int) {
            score += is_half ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
          });
    }
  }
  if (scoring.mask.data != nullptr) {
    ForEachElement<uint8_t, kAxes>(scoring.mask, item, queries, key, visible, scores,
                                   [&](float&, uint8_t element, int half, int i) {
                                     if (element == 0) visible.Hide(half, i);
                                   });
  }
}

// The scale that is left for the softmax to apply after FinishScores().
template <Variant kVariant>
ATTND_DEVICE float SoftmaxScale(const WorkItem& item) {
  return kVariant == Variant::kPlain ? item.scale : 1;
}

struct IgnoreCap {
  ATTND_DEVICE void operator()(float, int, int) const {}
};

// For the keys from `key`. Unless `masked`, the band hides none of them.
template <Variant kVariant, Axes kAxes = Axes::kRowsByKeys, int kKeys, typename Capped = IgnoreCap>
ATTND_DEVICE void FinishScores(const WorkItem& item, const LaneQueries& queries, int key,
                               bool masked, Accumulator<kKeys>& scores, Capped capped = {}) {
  constexpr bool kGeneral = kVariant == Variant::kGeneral;
  if constexpr (kGeneral) ScaleCapAndSlope<kAxes>(item, queries, key, scores, capped);
  if (!masked && !(kGeneral && item.has_bias_or_mask)) return;
  Visibility<kKeys> visible =
      kAxes == Axes::kRowsByKeys
          ? Visibility<kKeys>(item, queries, key)
          : Visibility<kKeys>(item.band, item.plan->segment.q_len, item.kv_len,
                              {queries[0].row, queries[1].row}, key);
  if constexpr (kGeneral) AddBiasAndMask<kAxes>(item, queries, key, visible, scores);
  visible.Apply(scores);
}

// The same for a whole tile, and the 16 rows of the item's own head that start `row` rows into it.
template <Variant kVariant, int kKeys, typename Capped = IgnoreCap>
ATTND_DEVICE void FinishScores(const WorkItem& item, int row, int step, bool masked,
                               Accumulator<kKeys>& scores, Capped capped = {}) {
  if (kVariant == Variant::kPlain && !masked) return;  // Most steps read nothing of the item.
  const auto query = [&](int half) {
    return Query{Min(item.rows.begin + row + LaneRow(half), item.rows.end - 1), item.head,
                 item.alibi_slope};
  };
  FinishScores<kVariant>(item, {query(0), query(1)}, item.tiles[step] * kKeys, masked, scores,
                         capped);
}

}  // namespace attnd::gpu
