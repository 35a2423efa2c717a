// The last stage: rounds the fused kernel's sums to dq, and sums the sinks' gradient.
#pragma once

#include <type_traits>

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/backward/sums.cuh"
#include "kernels/cuda/backward/weight.cuh"
#include "kernels/cuda/epilogue.cuh"

namespace attnd::gpu::backward {

template <typename T>
class Finish {
 public:
  static constexpr int kThreads = kBlockRows / kFragmentRows * kWarpSize;

  ATTND_DEVICE void Run(const Launch& launch) {
    const Plan& plan = FindSegment(launch, blockIdx.x);
    const Segment& segment = plan.segment;
    const ItemPlace place = ItemPlace::Of(plan.items.end - 1 - blockIdx.x, segment.sequences,
                                          segment.heads, plan.group_heads, plan.row_blocks);
    const Scratch scratch = plan.scratch.OfSequence(place.sequence, segment.heads);
    if constexpr (!std::is_same_v<T, float>) {
      if (scratch.turn_rows > 0) RoundSums(plan, place, scratch);
    }
    if (plan.dsinks != nullptr && place.block == 0) SumSinkGradient(plan, place, scratch);
  }

 private:
  ATTND_DEVICE static void RoundSums(const Plan& plan, ItemPlace place, const Scratch& scratch) {
    const Segment& segment = plan.segment;
    const int first = place.block * kBlockRows;
    const int row = threadIdx.x / kWarpSize * kFragmentRows;
    const bool summed = Uniform(*scratch.Turn(place.head, first / scratch.turn_rows) > 0);
    // The sums are of k times q_factor.
    const float scale = segment.scoring.scale;
    OutputRows to =
        OutputRows::Of(plan.dq, segment.dtype, place.sequence,
                       {first, Min(first + kBlockRows, segment.q_len)}, place.head, segment.head_dim);
    const float* from = scratch.Sums(place.head, first) + row * kBlockRows;
    for (; to.columns > 0; to.columns -= kBlockRows, from += kBlockRows * kBlockRows) {
      Accumulator<kBlockRows> sums = {};
      if (summed) LoadSums(from, sums);
      StoreOutput<T>(to, row, sums, {{scale, scale}});
      to.out = static_cast<T*>(to.out) + kBlockRows;
    }
  }

  ATTND_DEVICE void SumSinkGradient(const Plan& plan, ItemPlace place, const Scratch& scratch) {
    const Segment& segment = plan.segment;
    const float sink = segment.scoring.Sink(place.head);
    double sum = 0;
    for (int row = threadIdx.x; row < segment.q_len; row += kThreads) {
      const auto term = [&](Term which) { return scratch.Terms(place.head, which)[row]; };
      sum -= double{Weight(sink, term(Term::kBase), term(Term::kFactor))} * term(Term::kDelta);
    }
    thread_sums_[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int i = 1; i < kThreads; ++i) sum += thread_sums_[i];
    plan.dsinks[int64_t{place.sequence} * segment.heads + place.head] = static_cast<float>(sum);
  }

  double thread_sums_[kThreads];
};

}  // namespace attnd::gpu::backward
