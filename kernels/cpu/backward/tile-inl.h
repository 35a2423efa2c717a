// Computes the backward pass of one panel against one key tile. That takes five matrix products.
// Between them it computes dS, the gradient of the scores.
#if defined(ATTND_CPU_BACKWARD_TILE_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_BACKWARD_TILE_INL_H_
#undef ATTND_CPU_BACKWARD_TILE_INL_H_
#else
#define ATTND_CPU_BACKWARD_TILE_INL_H_
#endif

#include <algorithm>
#include <cstddef>
#include <optional>

#include "hwy/highway.h"
#include "kernels/cpu/amx/products-inl.h"
#include "kernels/cpu/backward/task.h"
#include "kernels/cpu/dropout-inl.h"
#include "kernels/cpu/matmul-inl.h"
#include "kernels/cpu/operands-inl.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/products-inl.h"
#include "kernels/cpu/scores-inl.h"
#include "kernels/cpu/visibility-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// BackwardTiles holds a block of K and V, and one panel of q and dout. Panels start at multiples of
// kPanelSlots, and tiles at multiples of kTileKeys. So what a panel and a tile add to the gradients
// depends on the sequence alone.
class BackwardTiles {
 public:
  BackwardTiles(const BackwardTask& task, const TileUnit* unit, float* memory)
      : segment_(*task.segment),
        forward_(segment_.forward),
        task_{.segment = &forward_, .sequence = task.sequence, .kv_head = task.kv_head},
        operands_(task_),
        layout_(forward_.head_dim, forward_.value_dim),
        scratch_(task),
        memory_(memory) {
    if (AmxProducts::Takes(forward_, unit)) {
      amx_.emplace(*unit, operands_, forward_.head_dim, memory + layout_.k_pairs);
    }
  }

  const Task& task() const { return task_; }  // Its slots are the panel's.
  const Operands& operands() const { return operands_; }
  const BackwardWorkspace& layout() const { return layout_; }
  const HeadScratch& scratch() const { return scratch_; }
  Panel& panel() { return panel_; }

  void LoadKeys(Range keys) {
    first_key_ = keys.begin;
    operands_.ReadKeys(keys, keys.end, memory_ + layout_.k, layout_.k_stride, memory_ + layout_.v,
                       layout_.v_stride);
    if (Prefetcher idle; amx_) amx_->LoadKeys(keys, idle);
  }

  void MoveTo(int64_t first_slot) {
    task_.first_slot = first_slot;
    task_.slots =
        static_cast<int>(std::min<int64_t>(kPanelSlots, SlotCount(forward_) - first_slot));
    StartSoftmax(task_, 0, panel_);
    visibility_ = {};
  }

  // Returns what the panel sees of a key tile. The caller will stop at the key `key_end`.
  SeenKeys Seen(int tile, int key_end) { return visibility_.Find(task_, panel_, tile, key_end); }

  void LoadQueries() const {
    const int lanes = panel_.vectors * kLanes;
    operands_.ReadQueries(panel_, lanes, memory_ + layout_.q, layout_.k_stride);
    float* for_scores = memory_ + layout_.q_columns;
    if (!amx_ && NarrowProducts::Takes(forward_)) {
      operands_.ReadQueries(panel_, panel_.slots, for_scores, NarrowStride());
    } else {
      Transpose(memory_ + layout_.q, layout_.k_stride, lanes, forward_.head_dim, for_scores,
                kPanelSlots);
    }
    if (amx_) amx_->PairQueries(panel_, for_scores);
  }

  // Reads the panel's rows of dout or of out, and transposes them into `columns`.
  void LoadValues(const InputView& view, float* columns) const {
    const int lanes = panel_.vectors * kLanes;
    float* rows = memory_ + layout_.dout;
    operands_.ReadSlots(view, forward_.value_dim, panel_, lanes, rows, layout_.v_stride);
    Transpose(rows, layout_.v_stride, lanes, forward_.value_dim, columns, kPanelSlots);
  }

  // Spreads the prefetch of the panel below this one over the products of `keys` keys.
  void PrefetchNextPanel(int keys) {
    const int steps = CeilDiv(4 * keys, kBlockRows);
    prefetcher_ = operands_.PrefetcherBelow(panel_, segment_.dout, steps);
  }

  // Computes the scores, and leaves them at layout().scores. It rounds just as the forward pass
  // does. Otherwise P would be off by the exponential of the difference.
  void ComputeScores(const SeenKeys& seen) {
    const Range keys = seen.keys;
    float* scores = memory_ + layout_.scores;
    const float* k = KeyRow(layout_.k, keys);
    const float* q = memory_ + layout_.q_columns;
    const float scale = operands_.score_scale();
    if (amx_) {
      amx_->Compute(panel_, q, keys, prefetcher_, scores);
    } else if (NarrowProducts::Takes(forward_)) {
      for (int i = 0; i < keys.size(); i += kDotRows) {
        NarrowProducts::ScoreKeys(k + i * layout_.k_stride, layout_.k_stride, q, NarrowStride(),
                                  panel_.slots, scale, scores + i * kPanelSlots);
      }
    } else {
      Multiply<kBlockRows, kPanelVectors>(
          {k, layout_.k_stride, 1, q, kPanelSlots, forward_.head_dim, &prefetcher_}, keys.size(),
          panel_.vectors, StoreScaled{scores, scale});
    }
    const ScoreTile tile(task_, panel_, seen, scores);
    has_slopes_ = tile.FindSlopes(memory_ + layout_.slopes);
    tile.ApplyOptions(memory_ + layout_.addend_rows, memory_ + layout_.addend);
  }

  // Each product is summed from 0 and then added, which keeps long sums accurate.
  void AddGradients(const SeenKeys& seen) {
    const Range keys = seen.keys;
    const float* p = memory_ + layout_.scores;
    float* ds = memory_ + layout_.dscores;
    const int k_vectors = CeilDiv(forward_.head_dim, kLanes);
    const int v_vectors = CeilDiv(forward_.value_dim, kLanes);
    const int k_stride = layout_.k_stride;
    const int v_stride = layout_.v_stride;
    const int dq_stride = Workspace::Padded(forward_.head_dim);

    ComputeScores(seen);
    DifferentiateScores(keys, has_slopes_);
    Multiply<kBlockRows, kPanelVectors>(
        {p, kPanelSlots, 1, memory_ + layout_.dout, v_stride, panel_.slots, &prefetcher_},
        keys.size(), v_vectors, AddTo{ValueRow(layout_.dv, keys), v_stride});
    Multiply<kBlockRows, kPanelVectors>(
        {ds, kPanelSlots, 1, memory_ + layout_.q, k_stride, panel_.slots, &prefetcher_},
        keys.size(), k_vectors, AddTo{KeyRow(layout_.dk, keys), k_stride});
    Multiply<kBlockRows, kPanelVectors>(
        {ds, 1, kPanelSlots, KeyRow(layout_.k, keys), k_stride, keys.size(), &prefetcher_},
        panel_.slots, k_vectors, AddTo{scratch_.dq + task_.first_slot * dq_stride, dq_stride});
  }

  // Returns the tile's share of the bias's gradient, laid out like the scores. The bias is added
  // after the cap, so the cap's slope plays no part.
  const float* BiasGradient(const SeenKeys& seen) {
    ComputeScores(seen);
    DifferentiateScores(seen.keys, /*with_slopes=*/false);
    return memory_ + layout_.dscores;
  }

 private:
  struct AddTo {
    float* sums;
    ptrdiff_t stride;

    HWY_INLINE void operator()(int row, int column, Vector sum) const {
      float* to = sums + row * stride + column;
      Write(hn::Add(Read(to), sum), to);
    }
  };

  int NarrowStride() const { return CeilDiv(forward_.head_dim, kLanes) * kLanes; }

  float* KeyRow(int block, Range keys) const {
    return memory_ + block + (keys.begin - first_key_) * layout_.k_stride;
  }
  float* ValueRow(int block, Range keys) const {
    return memory_ + block + (keys.begin - first_key_) * layout_.v_stride;
  }

  // Turns the scores into the weights that multiplied V, and computes dS.
  void DifferentiateScores(Range keys, bool with_slopes) {
    float* const dp = memory_ + layout_.dscores;
    Multiply<kBlockRows, kPanelVectors>(
        {ValueRow(layout_.v, keys), layout_.v_stride, 1, memory_ + layout_.dout_columns,
         kPanelSlots, forward_.value_dim, &prefetcher_},
        keys.size(), panel_.vectors, StoreScaled{dp, 1});
    if (!forward_.scoring.dropout.active()) return DifferentiateSoftmax(keys, with_slopes);
    float* const factors = memory_ + layout_.addend;
    FindDropoutFactors(task_, panel_, keys, factors);
    MultiplyTile(panel_, keys, factors, dp);
    DifferentiateSoftmax(keys, with_slopes);
    MultiplyTile(panel_, keys, factors, memory_ + layout_.scores);
  }

  // Turns the scores into P, and dP into dS.
  HWY_NOINLINE void DifferentiateSoftmax(Range keys, bool with_slopes) const {
    float* scores = memory_ + layout_.scores;
    float* dscores = memory_ + layout_.dscores;
    const float* slopes = with_slopes ? memory_ + layout_.slopes : nullptr;
    const int lanes = panel_.vectors * kLanes;
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const int64_t slot = task_.first_slot + lane;
      const Vector base = Read(scratch_.base + slot);
      const Vector factor = Read(scratch_.factor + slot);
      const Vector delta = Read(scratch_.delta + slot);
      for (int at = lane; at < keys.size() * kPanelSlots; at += kPanelSlots) {
        const Vector p = Probability(Read(scores + at), base, factor);
        Write(p, scores + at);
        const Vector ds = hn::Mul(p, hn::Sub(Read(dscores + at), delta));
        Write(slopes != nullptr ? hn::Mul(ds, Read(slopes + at)) : ds, dscores + at);
      }
    }
  }

  const BackwardSegment& segment_;
  const Segment& forward_;
  Task task_;
  const Operands operands_;
  const BackwardWorkspace layout_;
  const HeadScratch scratch_;
  float* const memory_;
  std::optional<AmxScores> amx_;  // Set where the forward pass takes the tile unit.
  int first_key_ = 0;
  Panel panel_;
  Visibility visibility_;
  bool has_slopes_ = false;  // Whether the last scores came with a tile of slopes.
  Prefetcher prefetcher_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
