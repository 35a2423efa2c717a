// Computes P again, from a score and its row's terms.
#pragma once

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/tile/fragment.cuh"
#include "kernels/cuda/tile/softmax.cuh"

namespace attnd::gpu::backward {

// Returns the exponent of a weight, in base 2. It is held at 0 or below, since another device may
// have rounded a huge score differently. A NaN stays NaN.
ATTND_DEVICE float Exponent(float score, float base) {
  float exponent;
  asm("min.NaN.f32 %0, %1, 0f00000000;" : "=f"(exponent) : "f"((score - base) * kLog2E));
  return exponent;
}

ATTND_DEVICE float Weight(float score, float base, float factor) {
  return Exp2(Exponent(score, base)) * factor;
}

// Calls visit(value, half, i, term) on each of a lane's values, where the fragment's columns are
// rows of the scores. `terms` holds one for each of them, and is aligned to 8 bytes.
template <int kRows, typename Visit>
ATTND_DEVICE void ForEachWithTerm(Accumulator<kRows>& values, const float* terms, Visit visit) {
#pragma unroll
  for (int i = 0; i < values.kPerRow; i += 2) {
    const float2 pair = *reinterpret_cast<const float2*>(terms + LaneColumn() + values.Column(i));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visit(values.at(half, i), half, i, pair.x);
      visit(values.at(half, i + 1), half, i + 1, pair.y);
    }
  }
}

// Serves a fused kernel where some row's lse is too coarse. It turns each product into a value that
// becomes the exponent of P once the row's offset is added. The columns are the rows from `row`.
template <int kRows>
ATTND_DEVICE void UseExactTerms(const KeyItem& item, int head, int row, const float* offsets,
                                Accumulator<kRows>& products) {
  const float* const bases = item.scratch.Terms(head, Term::kBase) + row + LaneColumn();
  const float* const factors = item.scratch.Terms(head, Term::kFactor) + row + LaneColumn();
  const float scale = item.scale;
  ForEachWithTerm(products, offsets, [&](float& value, int, int i, float offset) {
    // The product is not to be fused with the subtraction, which has to cancel exactly.
    value = Exponent(__fmul_rn(value, scale), bases[products.Column(i)]) +
            (__log2f(factors[products.Column(i)]) - offset);
  });
}

}  // namespace attnd::gpu::backward
