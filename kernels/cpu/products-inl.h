// Computes attention's two matrix products: the scores, and the weighted sum of V. WideProducts and
// NarrowProducts do that in different layouts, behind the same interface.
#if defined(ATTND_CPU_PRODUCTS_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_PRODUCTS_INL_H_
#undef ATTND_CPU_PRODUCTS_INL_H_
#else
#define ATTND_CPU_PRODUCTS_INL_H_
#endif

#include <algorithm>

#include "hwy/highway.h"
#include "kernels/cpu/matmul-inl.h"
#include "kernels/cpu/operands-inl.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/prefetcher.h"
#include "kernels/cpu/task.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// SlotRows points at one row of floats for each slot of a panel.
struct SlotRows {
  const float* data;
  int stride;
};

// Gives a panel its Q and numerators of 0, transposed like the scores. Spoils the tile `k`.
inline void StartTransposedPanel(const Operands& operands, const Workspace& layout, int head_dim,
                                 const Panel& panel, float* k) {
  const int lanes = panel.vectors * kLanes;
  operands.ReadQueries(panel, lanes, k, layout.k_stride);
  Transpose(k, layout.k_stride, lanes, head_dim, panel.q, kPanelSlots);
  std::fill_n(panel.numerator, kPanelSlots * layout.padded_value_dim, 0.0f);
}

// Turns those numerators back into rows, which lie in the tile `v`.
inline SlotRows FinishTransposedPanel(const Operands& operands, const Workspace& layout,
                                      int value_dim, const Panel& panel, float* v) {
  operands.PrefetchOutput(panel);
  Transpose(panel.numerator, kPanelSlots, value_dim, panel.slots, v, layout.v_stride);
  return {v, layout.v_stride};
}

// WideProducts gives each slot a lane. It transposes Q and the numerators like the scores, and
// broadcasts the elements of K and V. It reads a tile of K and V once for all of the task's panels.
class WideProducts {
 public:
  WideProducts(const Task& task, const Workspace& layout, float* memory)
      : task_(task),
        operands_(task),
        layout_(layout),
        k_(memory + layout.k),
        v_(memory + layout.v) {}

  void StartPanel(const Panel& panel) const {
    StartTransposedPanel(operands_, layout_, task_.segment->head_dim, panel, k_);
  }

  // `next` is empty after the last tile.
  void StartTile(Range keys, Range next) {
    first_key_ = keys.begin;
    operands_.ReadKeys(keys, keys.end, k_, layout_.k_stride, v_, layout_.v_stride);
    const int blocks =
        CeilDiv(task_.slots, kPanelSlots) * (kTileKeys + task_.segment->value_dim) / kBlockRows;
    prefetcher_ = operands_.PrefetcherFor(next, blocks);
  }

  // scores = scale * K Q^T
  void ComputeScores(const Panel& panel, Range keys, float* scores) {
    const float* k = k_ + (keys.begin - first_key_) * layout_.k_stride;
    Multiply<kBlockRows, kPanelVectors>(
        {k, layout_.k_stride, 1, panel.q, kPanelSlots, task_.segment->head_dim, &prefetcher_},
        keys.size(), panel.vectors, StoreScaled{scores, operands_.score_scale()});
  }

  // numerator = rescale * numerator + P V. Summing each tile from 0 keeps long rows accurate.
  void Accumulate(const Panel& panel, Range keys, const float* weights) {
    const float* v = v_ + (keys.begin - first_key_) * layout_.v_stride;
    Multiply<kBlockRows, kPanelVectors>(
        {v, 1, layout_.v_stride, weights, kPanelSlots, keys.size(), &prefetcher_},
        task_.segment->value_dim, panel.vectors,
        [numerator = panel.numerator, rescale = &panel.rescale[0]](int column, int lane, Vector sum)
            HWY_ATTR {
              float* to = numerator + column * kPanelSlots + lane;
              Write(hn::MulAdd(Read(to), Read(rescale + lane), sum), to);
            });
  }

  SlotRows FinishPanel(const Panel& panel) const {
    return FinishTransposedPanel(operands_, layout_, task_.segment->value_dim, panel, v_);
  }

 private:
  const Task& task_;
  const Operands operands_;
  const Workspace layout_;
  float* const k_;
  float* const v_;
  int first_key_ = 0;
  Prefetcher prefetcher_;
};

// NarrowProducts is for a decode step, which has too few slots to fill the lanes. So the head dim
// runs along the lanes instead. Memory limits its speed, so it reads K and V four keys at a time,
// and prefetches the keys after them.
class NarrowProducts {
 public:
  static constexpr int kMostSlots = kLanes / 2;
  static bool Takes(const Segment& segment) { return SlotCount(segment) <= kMostSlots; }

  // Computes the scores of kDotRows keys. Each row of q must be padded with zeros to `q_stride`,
  // which is a whole number of vectors.
  static HWY_INLINE void ScoreKeys(const float* k, int k_stride, const float* q, int q_stride,
                                   int slots, float scale, float* scores) {
    for (int slot = 0; slot < slots; slot += 2, q += 2 * q_stride) {
      if (slot + 1 < slots) {
        DotBlock<2>(k, k_stride, q, q_stride, scale, scores + slot, kPanelSlots);
      } else {
        DotBlock<1>(k, k_stride, q, q_stride, scale, scores + slot, kPanelSlots);
      }
    }
  }

  NarrowProducts(const Task& task, const Workspace& layout, float* memory)
      : task_(task),
        operands_(task),
        layout_(layout),
        q_stride_(CeilDiv(task.segment->head_dim, kLanes) * kLanes),
        k_(memory + layout.k),
        v_(memory + layout.v) {}

  void StartPanel(const Panel& panel) const {
    operands_.ReadQueries(panel, panel.slots, panel.q, q_stride_);
    std::fill_n(panel.numerator, panel.slots * layout_.padded_value_dim, 0.0f);
  }

  void StartTile(Range /*keys*/, Range /*next*/) const {}

  void ComputeScores(const Panel& panel, Range keys, float* scores) const {
    static_assert(kTileKeys % kDotRows == 0, "the last block may pass `keys`, but not the tile");
    const float scale = operands_.score_scale();
    float* v = v_;
    for (int key = keys.begin; key < keys.end; key += kDotRows) {
      const int rows = std::min(kDotRows, keys.end - key);
      operands_.ReadKeys({key, key + rows}, task_.segment->kv_len, k_, layout_.k_stride, v,
                         layout_.v_stride);
      ScoreKeys(k_, layout_.k_stride, panel.q, q_stride_, panel.slots, scale, scores);
      scores += kDotRows * kPanelSlots;
      v += kDotRows * layout_.v_stride;
    }
  }

  void Accumulate(const Panel& panel, Range keys, const float* weights) const {
    Prefetcher idle;
    Multiply<2, 4>({weights, 1, kPanelSlots, v_, layout_.v_stride, keys.size(), &idle}, panel.slots,
                   CeilDiv(task_.segment->value_dim, kLanes),
                   [&panel, stride = layout_.padded_value_dim](int slot, int column, Vector sum)
                       HWY_ATTR {
                         float* to = panel.numerator + slot * stride + column;
                         Write(hn::MulAdd(Read(to), Splat(panel.rescale[slot]), sum), to);
                       });
  }

  SlotRows FinishPanel(const Panel& panel) const {
    return {panel.numerator, layout_.padded_value_dim};
  }

 private:
  const Task& task_;
  const Operands operands_;
  const Workspace layout_;
  const int q_stride_;
  float* const k_;
  float* const v_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
