// The first stage finds the terms of a block of rows. It runs at the speed of memory, unless it has
// to repeat their softmax.
#pragma once

#include <cmath>

#include "kernels/core/coarse_lse.h"
#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm80/math.cuh"
#include "kernels/cuda/tile/scores.cuh"
#include "kernels/cuda/tile/softmax.cuh"

namespace attnd::gpu::backward {

template <typename T, int kDim>
class Prepare {
 public:
  static constexpr int kWarps = kBlockRows / kFragmentRows;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kKeys = 16;  // Little shared memory lets many blocks run at once.

  ATTND_DEVICE void Run(const Launch& launch) {
    const Plan& plan = FindSegment(launch, blockIdx.x);
    CopyLayout(plan, item_, threadIdx.x, kThreads);
    __syncthreads();
    if (threadIdx.x == 0) {
      item_.Locate(blockIdx.x, kBlockRows);
      scratch_ = plan.scratch.OfSequence(item_.sequence, plan.segment.heads);
    }
    __syncthreads();
    const int row = threadIdx.x;
    const float lse = row < item_.rows.size() ? *item_.Lse(row) : -INFINITY;
    SumDeltas(plan);
    StoreTerms(row, lse);
    if (scratch_.fused) ClearSums(plan);
    if (__syncthreads_or(IsCoarse(lse))) RepeatSoftmax();
  }

 private:
  using Math = sm80::MathFor<T, sm80::Tiling<kDim, kDim, kWarps, 1, kKeys, 1>>;
  using Source = sm80::TileSource<T, kThreads, /*kPages=*/false>;

  ATTND_DEVICE bool IsCoarse(float lse) const { return IsCoarseLse(item_.segment, lse); }

  ATTND_DEVICE float& TermOf(Term term, int row) const {
    return scratch_.Terms(item_.head, term)[item_.rows.begin + row];
  }

  // The last block also takes the scratch's padding.
  ATTND_DEVICE int PaddedRowsEnd() const {
    return item_.rows.end == item_.segment.q_len ? scratch_.padded_rows : item_.rows.end;
  }

  ATTND_DEVICE void StoreTerms(int row, float lse) const {
    static_assert(kThreads >= 2 * kBlockRows);
    if (item_.rows.begin + row >= PaddedRowsEnd()) return;
    TermOf(Term::kBase, row) = OrZero(lse);
    TermOf(Term::kFactor, row) = 1;
    TermOf(Term::kOffset, row) = IsCoarse(lse) ? kCoarseOffset : -OrZero(lse) * kLog2E;
    if (row >= item_.rows.size()) TermOf(Term::kDelta, row) = 0;
  }

  // Clears the counts of the rows' sums. If the rows see no key, it also writes zeros to dq, since
  // no key item may come to do so.
  ATTND_DEVICE void ClearSums(const Plan& plan) const {
    const int block = scratch_.BlocksIn(item_.rows.begin) + threadIdx.x;
    if (block < scratch_.BlocksIn(PaddedRowsEnd())) *scratch_.Count(item_.head, block) = 0;
    if (VisitedTiles(item_.segment.scoring.band, item_.rows, item_.segment.kv_len, kKeys).count() >
        0)
      return;
    constexpr int kChunk = 16 / sizeof(T);
    const int chunks = plan.segment.head_dim / kChunk;
    for (int i = threadIdx.x; i < item_.rows.size() * chunks; i += kThreads) {
      T* row = static_cast<T*>(plan.dq.data) +
               plan.dq.Offset(item_.sequence, item_.rows.begin + i / chunks, item_.head);
      reinterpret_cast<uint4*>(row)[i % chunks] = {};
    }
  }

  // Finds dout . out - dlse for each row. Eight lanes share a row.
  ATTND_DEVICE void SumDeltas(const Plan& plan) const {
    constexpr int kChunk = 16 / sizeof(T), kLanes = 8, kRowsAtOnce = kThreads / kLanes;
    const int64_t dout_stride = plan.dout.token_stride;
    const int64_t out_stride = item_.segment.out.token_stride;
    const T* const out = item_.Output<T>(0);
    const T* const dout = static_cast<const T*>(plan.dout.data) +
                          plan.dout.Offset(item_.sequence, item_.rows.begin, item_.head);
    float sums[kBlockRows / kRowsAtOnce] = {};
#pragma unroll 1
    for (int column = threadIdx.x % kLanes * kChunk; column < item_.segment.value_dim;
         column += kLanes * kChunk) {
#pragma unroll
      for (int n = 0; n < kBlockRows / kRowsAtOnce; ++n) {
        const int row = Min(n * kRowsAtOnce + threadIdx.x / kLanes, item_.rows.size() - 1);
        const uint4 a = __ldcs(reinterpret_cast<const uint4*>(out + row * out_stride + column));
        const uint4 b = __ldg(reinterpret_cast<const uint4*>(dout + row * dout_stride + column));
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          sums[n] += static_cast<float>(reinterpret_cast<const T*>(&a)[i]) *
                     static_cast<float>(reinterpret_cast<const T*>(&b)[i]);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < kBlockRows / kRowsAtOnce; ++n) {
#pragma unroll
      for (int lanes = 1; lanes < kLanes; lanes *= 2)
        sums[n] += __shfl_xor_sync(kAllLanes, sums[n], lanes);
      const int row = n * kRowsAtOnce + threadIdx.x / kLanes;
      if (threadIdx.x % kLanes != 0 || row >= item_.rows.size()) continue;
      if (const auto* dlse = static_cast<const float*>(plan.dlse.data); dlse != nullptr)
        sums[n] -= dlse[plan.dlse.Offset(item_.sequence, item_.rows.begin + row, item_.head)];
      TermOf(Term::kDelta, row) = sums[n];
    }
  }

  // Adds q k^T for one step. A head with more than kDim columns goes in slices, so that its q has
  // to be loaded again each time.
  ATTND_DEVICE void AddProducts(int step, int first_row, typename Math::Scores& scores) {
    const Segment& s = item_.segment;
    const bool loads_q = step == 0 || s.head_dim > kDim;
#pragma unroll 1
    for (int column = 0; column < s.head_dim; column += kDim) {
      const Source q = Source::Queries(s, item_.sequence, item_.head);
      const Source k = Source::Keys(s, s.k, s.head_dim, item_.sequence, item_.kv_head);
      if (loads_q) q.FromColumn(column).StartCopy(q_, item_.rows.begin);
      k.FromColumn(column).StartCopy(k_, item_.TileAt(step) * kKeys);
      sm80::AwaitCopies();
      Math(q_, first_row, loads_q ? item_.q_factor : 1).AddScores(scores, k_);
      __syncthreads();
    }
  }

  // Puts the largest score and the sum in the place of each coarse lse.
  ATTND_DEVICE void RepeatSoftmax() {
    const Segment& segment = item_.segment;
    if (threadIdx.x == 0) item_.SelectTiles({0, kMaxSequenceLength}, kKeys);
    __syncthreads();
    const int first_row = threadIdx.x / kWarpSize * kFragmentRows;
    OnlineSoftmax<T> softmax;
#pragma unroll 1
    for (int step = 0; step < item_.steps; ++step) {
      typename Math::Scores scores = {};
      AddProducts(step, first_row, scores);
      FinishScores<Variant::kGeneral>(item_, first_row, {step}, /*masked=*/true, scores[0]);
      softmax.template Absorb</*kAtMaximum=*/true>(scores[0], scores[0]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Denominator keys = softmax.Finish(half, 1);
      const float sink = segment.scoring.Sink(item_.head);
      const float top = fmaxf(keys.reference, sink);
      const float sum =
          keys.sum * Exp2((keys.reference - top) * kLog2E) + Exp2((sink - top) * kLog2E);
      const int row = first_row + LaneRow(half);
      if (LaneColumn() != 0 || row >= item_.rows.size()) continue;
      // If these keys do not explain an lse, it was merged with that of other keys. It is then
      // kept.
      const float lse = *item_.Lse(row);
      if (IsCoarse(lse) && fabsf(top - lse + logf(sum)) <= 0x1p-20f * (1 + fabsf(lse))) {
        TermOf(Term::kBase, row) = top;
        TermOf(Term::kFactor, row) = 1 / sum;
      }
    }
  }

  typename Math::QTile q_;
  typename Math::KTile k_;
  WorkItem item_;
  Scratch scratch_;
};

}  // namespace attnd::gpu::backward
