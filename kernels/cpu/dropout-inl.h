// Finds what dropout multiplies the weights of one panel by, in both passes.
#if defined(ATTND_CPU_DROPOUT_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_DROPOUT_INL_H_
#undef ATTND_CPU_DROPOUT_INL_H_
#else
#define ATTND_CPU_DROPOUT_INL_H_
#endif

#include <cstdint>

#include "attnd/kernels/dropout.h"
#include "hwy/highway.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/task.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// Fills the tile `factors`, which is laid out like the scores, with 0 for each weight that is
// dropped and with Dropout::factor for any other.
HWY_NOINLINE inline void FindDropoutFactors(const Task& task, const Panel& panel, Range keys,
                                            float* factors) {
  const Dropout dropout = task.segment->scoring.dropout;
  uint32_t row_codes[kPanelSlots];
  DropoutCodes key_codes[kPanelSlots];
  for (int lane = 0; lane < kPanelSlots; ++lane) {
    const HeadCodes codes = dropout.CodesOf(task.sequence, panel.heads[lane]);
    row_codes[lane] = codes.rows[panel.rows[lane]];
    key_codes[lane] = codes.keys;
  }
  for (int key = keys.begin; key < keys.end; ++key, factors += kPanelSlots) {
    // The compiler turns this loop into vector code.
    for (int lane = 0; lane < kPanelSlots; ++lane) {
      factors[lane] = dropout.Keeps(row_codes[lane], key_codes[lane][key]) ? dropout.factor : 0;
    }
  }
}

// Multiplies a tile of weights by a tile of factors.
inline void MultiplyTile(const Panel& panel, Range keys, const float* factors, float* weights) {
  for (int lane = 0; lane < panel.vectors * kLanes; lane += kLanes) {
    for (int at = lane; at < keys.size() * kPanelSlots; at += kPanelSlots) {
      Write(hn::Mul(Read(weights + at), Read(factors + at)), weights + at);
    }
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
