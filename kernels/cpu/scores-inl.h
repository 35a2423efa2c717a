// Applies softcap, ALiBi, bias, mask, patterns and band to the scores, in both passes. That comes
// after scale * q.k, and before the softmax. No other file knows what an option does to a score.
#if defined(ATTND_CPU_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_SCORES_INL_H_
#undef ATTND_CPU_SCORES_INL_H_
#else
#define ATTND_CPU_SCORES_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "attnd/kernels/segment.h"
#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/task.h"
#include "kernels/cpu/visibility-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// cap * tanh(s / cap), with a relative error that stays small as s / cap nears 0.
HWY_INLINE Vector SoftCap(Vector s, Vector cap, Vector inverse_cap) {
  const Vector one = Splat(1);
  const Vector x = hn::Abs(hn::Mul(s, inverse_cap));
  // A minimax fit of tanh(x) / x on [0, 5/8].
  const Vector ratio = Polynomial(hn::Mul(x, x), 1.0f, -0.333332819f, 0.133314421f, -0.0537397049f,
                                  0.0206390523f, -0.00570494618f);
  const Vector e = Exp(hn::Mul(x, Splat(-2)));
  const Vector far = hn::Mul(hn::CopySign(cap, s), hn::Div(hn::Sub(one, e), hn::Add(one, e)));
  return hn::IfThenElse(hn::Lt(x, Splat(0.625f)), hn::Mul(s, ratio), far);
}

// The derivative of SoftCap(): 1 - tanh^2, in a form that does not cancel as the cap saturates.
HWY_INLINE Vector SoftCapSlope(Vector s, Vector inverse_cap) {
  const Vector e = Exp(hn::Mul(hn::Abs(hn::Mul(s, inverse_cap)), Splat(-2)));
  const Vector sum = hn::Add(Splat(1), e);
  return hn::Div(hn::Mul(Splat(4), e), hn::Mul(sum, sum));
}

// A ScoreTile changes the scores of one panel against the keys that it sees in one key tile.
class ScoreTile {
 public:
  ScoreTile(const Task& task, const Panel& panel, const SeenKeys& seen, float* scores)
      : task_(task),
        scoring_(task.segment->scoring),
        sequence_(task.sequence),
        panel_(panel),
        keys_(seen.keys),
        needs_mask_(seen.needs_mask),
        needs_patterns_(seen.needs_patterns),
        scores_(scores) {}

  // Each of the two buffers has room for a tile.
  void ApplyOptions(float* addend_rows, float* addend) const {
    if (scoring_.softcap != 0) ApplySoftCap();
    if (scoring_.alibi_slopes != nullptr) ApplyAlibi();
    if (scoring_.bias.data != nullptr) {
      Gather(scoring_.bias, addend_rows, addend);
      Update(keys_, [&](Vector s, int key, int lane)
                        HWY_ATTR { return hn::Add(s, Read(addend + Index(key, lane))); });
    }
    if (needs_mask_) {
      Gather(scoring_.mask, addend_rows, addend);
      Update(keys_, [&](Vector s, int key, int lane) HWY_ATTR {
        return Hide(hn::Eq(Read(addend + Index(key, lane)), Splat(0)), s);
      });
    }
    if (needs_patterns_) ApplyPatterns();
    ApplyBand();
  }

  // The backward pass calls this before ApplyOptions(). It fills the tile `slopes` with the
  // derivative of each new score by the old one. Where all are 1, it only returns false.
  bool FindSlopes(float* slopes) const {
    if (scoring_.softcap == 0) return false;
    const Vector inverse = Splat(1 / scoring_.softcap);
    Update(keys_, [&](Vector s, int key, int lane) HWY_ATTR {
      Write(SoftCapSlope(s, inverse), slopes + Index(key, lane));
      return s;
    });
    return true;
  }

 private:
  int Index(int key, int lane) const { return (key - keys_.begin) * kPanelSlots + lane; }

  static HWY_INLINE Vector Hide(hn::Mask<Floats> hidden, Vector s) {
    return hn::IfThenElse(hidden, Splat(kMinusInfinity), s);
  }

  template <typename NewScore>
  HWY_INLINE void Update(Range keys, const NewScore& new_score) const {
    const int lanes = panel_.vectors * kLanes;
    for (int lane = 0; lane < lanes; lane += kLanes) {
      float* score = scores_ + Index(keys.begin, lane);
      for (int key = keys.begin; key < keys.end; ++key, score += kPanelSlots) {
        Write(new_score(Read(score), key, lane), score);
      }
    }
  }

  void ApplySoftCap() const {
    const Vector cap = Splat(scoring_.softcap);
    const Vector inverse = Splat(1 / scoring_.softcap);
    Update(keys_, [&](Vector s, int, int) HWY_ATTR { return SoftCap(s, cap, inverse); });
  }

  void ApplyAlibi() const {
    // Positions need 41 bits, so distances are taken to a key nearby before they are rounded.
    const int origin = keys_.begin / kTileKeys * kTileKeys;
    float slopes[kPanelSlots];
    float distances[kPanelSlots];
    for (int lane = 0; lane < kPanelSlots; ++lane) {
      slopes[lane] =
          scoring_.alibi_slopes[sequence_ * scoring_.alibi_batch_stride + panel_.heads[lane]];
      distances[lane] = static_cast<float>(panel_.rows[lane] + scoring_.shift - origin);
    }
    Update(keys_, [&](Vector s, int key, int lane) HWY_ATTR {
      const Vector distance =
          hn::Sub(Read(distances + lane), Splat(static_cast<float>(key - origin)));
      return hn::NegMulAdd(Read(slopes + lane), hn::Abs(distance), s);
    });
  }

  // Lays this tile of a bias or a mask out like the scores.
  void Gather(const ScoreView& view, float* rows, float* transposed) const {
    for (int slot = 0; slot < panel_.slots; ++slot) {
      const int64_t first =
          view.Offset(sequence_, panel_.heads[slot], panel_.rows[slot], keys_.begin);
      float* row = rows + slot * kTileKeys;
      if (view.key_stride == 1) {
        ReadRow(view.dtype, view.data, first, keys_.size(), row);
      } else if (view.key_stride == 0) {
        ReadRow(view.dtype, view.data, first, 1, row);
        std::fill_n(row + 1, keys_.size() - 1, row[0]);
      } else {
        for (int i = 0; i < keys_.size(); ++i) {
          ReadRow(view.dtype, view.data, first + i * view.key_stride, 1, row + i);
        }
      }
    }
    Transpose(rows, kTileKeys, panel_.slots, keys_.size(), transposed, kPanelSlots);
  }

  HWY_NOINLINE void ApplyPatterns() const {
    ForEachPatternPiece(task_, panel_, keys_, [&](Range piece, const auto& shown) HWY_ATTR {
      int32_t begins[kPanelSlots], ends[kPanelSlots];
      for (int lane = 0; lane < panel_.vectors * kLanes; ++lane) {
        const Range own = shown(lane);
        begins[lane] = own.begin;
        ends[lane] = own.end;
      }
      Update(piece, [&](Vector s, int key, int lane) HWY_ATTR {
        const auto at = hn::Set(Ints(), key);
        const auto hidden = hn::Or(hn::Lt(at, hn::LoadU(Ints(), begins + lane)),
                                   hn::Not(hn::Lt(at, hn::LoadU(Ints(), ends + lane))));
        return Hide(hn::RebindMask(Floats(), hidden), s);
      });
    });
  }

  // Touches only the keys that an edge of the band hides from some row of the panel.
  void ApplyBand() const {
    const Band band = scoring_.band;
    const Range rows = panel_.row_range;
    const auto row_at = [&](int lane) HWY_ATTR { return hn::LoadU(Ints(), panel_.rows + lane); };
    const Range ahead = {std::max(keys_.begin, rows.begin + band.upper + 1), keys_.end};
    if (!ahead.empty()) {
      Update(ahead, [&](Vector s, int key, int lane) HWY_ATTR {
        const auto hidden = hn::Lt(row_at(lane), hn::Set(Ints(), key - band.upper));
        return Hide(hn::RebindMask(Floats(), hidden), s);
      });
    }
    const Range behind = {std::max(keys_.begin, band.sink_end),
                          std::min(keys_.end, rows.end - 1 + band.lower)};
    if (!behind.empty()) {
      Update(behind, [&](Vector s, int key, int lane) HWY_ATTR {
        const auto hidden = hn::Gt(row_at(lane), hn::Set(Ints(), key - band.lower));
        return Hide(hn::RebindMask(Floats(), hidden), s);
      });
    }
  }

  const Task& task_;
  const Scoring& scoring_;
  const int32_t sequence_;
  const Panel& panel_;
  const Range keys_;
  const bool needs_mask_, needs_patterns_;
  float* const scores_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
