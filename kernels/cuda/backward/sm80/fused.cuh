// This is the portable fused kernel. A block takes one key item, and each step has two halves:
//
//   P^T from k q^T, and dS^T from v dout^T. Both go to shared memory.
//   the sums of dq += dS k      dk += dS^T q      dv += P^T dout
//
// Shared memory's bandwidth limits mma.sync, so each warp's share of a product is as large and as
// square as its registers allow. A warp owns 32 keys and 64 columns of dk and dv. The warps that
// share those keys divide the rows between them in the first half. At d 64 a warp is *alone* with
// its keys. It then adds to dk and dv in the first half, straight from its registers.
#pragma once

#include <cstdint>

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/backward/sm80/products.cuh"
#include "kernels/cuda/backward/sm80/turns.cuh"
#include "kernels/cuda/backward/sums.cuh"
#include "kernels/cuda/backward/weight.cuh"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/visibility.cuh"

namespace attnd::gpu::backward {

// With two stages, a step's q and dout load during the step before. With one, each loads while the
// other is in use, which takes two more barriers.
template <typename T, int kDim, int kTileKeys, int kStages>
class PortableFused {
  static constexpr int kWarpKeys = 32, kWarpColumns = 64;
  static constexpr int kSharers = kDim / kWarpColumns;  // This many warps have the same keys.
  static constexpr int kWarps = kTileKeys / kWarpKeys * kSharers;

 public:
  static constexpr int kKeys = kTileKeys, kRows = kBlockRows;
  static constexpr int kThreads = kWarps * kWarpSize;

  ATTND_DEVICE void Run(const Launch& launch) {
    if (threadIdx.x == 0) Claim(launch);
    __syncthreads();
    Gradient dk = {}, dv = {};
    if (!item_.unseen) VisitRows(dk, dv);
    StoreGradient(item_.dk, dk, item_.scale * item_.q_factor);
    StoreGradient(item_.dv, dv, 1);
  }

 private:
  static constexpr bool kAlone = kSharers == 1;
  static_assert(kStages == 2 || !kAlone);
  static constexpr int kFragments = kWarpKeys / kFragmentRows;
  using Source = sm80::TileSource<T, kThreads, /*kPages=*/false>;
  using Visit = KeyItem::Visit;
  using Gradient = Accumulator<kWarpColumns>[kFragments];

  // A warp finds P and dS for this many rows at a time.
  static constexpr int kPassRows = Min(32, kRows / kSharers);
  using Scores = Accumulator<kPassRows>[kFragments];
  using Rounded = Operand<T, kPassRows>[kFragments];

  // A warp computes one or two pieces of a step's dq, each of 32 rows and 32 columns.
  static constexpr int kPieceSize = 32;
  static constexpr int kPieces = kRows / kPieceSize * (kDim / kPieceSize) / kWarps;
  struct Piece {
    static constexpr int kValues = kPieceSize * kPieceSize / kWarpSize;

    ATTND_DEVICE float& operator[](int i) { return fragments[i / 16].x[i % 16]; }

    // Adds some of the lane's values to their sums, unless FindDq() has dealt with them.
    ATTND_DEVICE void AddToSums(int first, int count) {
      if (!adds) return;
#pragma unroll
      for (int i = first; i < first + count; ++i) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sums + i * kWarpSize), "f"((*this)[i])
                     : "memory");
      }
    }

    Accumulator<kPieceSize> fragments[kPieceSize / kFragmentRows];
    float* sums;  // This is the lane's first sum. The sums lie in the order of the registers.
    bool adds;
  };

  struct Stage {
    SharedTile<T, kRows, kDim> q, dout;
  };

  // An item waits for earlier ones, so those must belong to blocks that are running. Blocks may
  // start in any order, and so they claim their items. The last claim wraps the counter to 0.
  ATTND_DEVICE void Claim(const Launch& launch) {
    const int index = atomicInc(launch.claimed_items, launch.item_count - 1);
    const Plan& plan = FindSegment(launch, index);
    const Segment& s = plan.segment;
    DescribeKeys(plan, index - plan.items.begin, kRows, kKeys, item_);
    k_source_ = Source::Keys(s, s.k, s.head_dim, item_.sequence, item_.kv_head);
    v_source_ = Source::Keys(s, s.v, s.value_dim, item_.sequence, item_.kv_head);
    q_source_ = Source::Queries(s, item_.sequence, 0);
    dout_source_ = Source::Rows(s, plan.dout, s.value_dim, item_.sequence, 0);
    q_head_stride_ = s.q.head_stride;
    dout_head_stride_ = plan.dout.head_stride;
    unmasked_ = item_.UnmaskedTiles({item_.keys().begin, item_.keys().begin + kKeys}, kRows);
    dropout_ = s.scoring.dropout;
    turns_.Init();
  }

  ATTND_DEVICE void VisitRows(Gradient& dk, Gradient& dv) {
    Visit visit = item_.First();
    Begin(visit);
    const int steps = Uniform(item_.steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // The last step loads its own rows again. A branch would part the loads from the products.
      const Visit next = step + 1 < steps ? item_.After(visit) : visit;
      sm80::AwaitCopies();
      if constexpr (kStages == 1) StartDout(visit, 0);
      if constexpr (kStages == 2) turns_.Take(item_, visit);
#pragma unroll
      for (int row = 0; row < kRows / kSharers; row += kPassRows)
        Differentiate(visit, next, step % kStages, row, dk, dv);
      __syncthreads();
      StartTerms(next);
      AddGradients(visit, next, step % kStages, dk, dv);
      visit = next;
    }
    sm80::AwaitCopies();
    turns_.Pass();
  }

  ATTND_DEVICE void Begin(Visit first) {
    k_source_.StartCopy(k_, item_.keys().begin);
    v_source_.StartCopy(v_, item_.keys().begin);
    StartQ(first, 0);
    if constexpr (kStages == 2) StartDout(first, 0);
    StartTerms(first);
    if (item_.q_factor == 1) return;
    sm80::AwaitCopies();
    for (int key = Warp() * kFragmentRows; key < kKeys; key += kWarps * kFragmentRows)
      k_.ScaleRows(key, item_.q_factor);
  }

  ATTND_DEVICE void StartQ(Visit visit, int stage) {
    q_source_.Shifted(visit.head * q_head_stride_).StartCopy(stages_[stage].q, visit.tile * kRows);
  }

  ATTND_DEVICE void StartDout(Visit visit, int stage) {
    dout_source_.Shifted(visit.head * dout_head_stride_)
        .StartCopy(stages_[stage].dout, visit.tile * kRows);
  }

  ATTND_DEVICE void StartTerms(Visit visit) {
    if (threadIdx.x >= 2 * kRows / 4) return;
    const bool is_offset = threadIdx.x < kRows / 4;
    const int row = threadIdx.x % (kRows / 4) * 4;
    const float* const terms =
        item_.scratch.Terms(visit.head, is_offset ? Term::kOffset : Term::kDelta);
    sm80::Copy16(SharedAddress((is_offset ? offsets_ : deltas_) + row),
                 terms + visit.tile * kRows + row, true);
  }

  // Computes the first half of a step, for the warp's rows from its `pass`-th on.
  ATTND_DEVICE void Differentiate(Visit visit, Visit next, int stage, int pass, Gradient& dk,
                                  Gradient& dv) {
    const int row = Sharer() * (kRows / kSharers) + pass;
    Scores p = {};
    AddProduct<T, kDim>(p, Window{k_, WarpKey(), 0}, Transposed{Window{stages_[stage].q, row, 0}},
                        [&](int n) {
                          if (kStages == 2 && pass == 0 && n == 0) StartQ(next, 1 - stage);
                          if (kStages == 2 && pass == 0 && n == 2) StartDout(next, 1 - stage);
                        });
    if constexpr (kStages == 1) {
      sm80::AwaitCopies();
      turns_.Take(item_, visit);
    }
    const float scale_log2 = AdjustProducts(visit, row, p);
    if (dropout_.active()) {
      FindDs</*kDrops=*/true>(visit, stages_[stage], row, scale_log2, p, dk, dv);
    } else {
      FindDs</*kDrops=*/false>(visit, stages_[stage], row, scale_log2, p, dk, dv);
    }
  }

  // Turns the products into P, and goes on to dS. The exponentials run beside the product that
  // makes dP, which needs other units.
  template <bool kDrops>
  ATTND_DEVICE void FindDs(Visit visit, const Stage& stage, int row, float scale_log2, Scores& p,
                           Gradient& dk, Gradient& dv) {
    const Window q = {stage.q, row, 0}, dout = {stage.dout, row, 0};
    Scores ds = {};
    Rounded p_rounded, ds_rounded;
    AddProduct<T, kDim>(ds, Window{v_, WarpKey(), 0}, Transposed{dout}, [&](int n) {
      constexpr int kEach = kDim / 16 / kFragments;
      const int f = n / kEach;
      if (n % kEach == 0) {
        ForEachWithTerm(p[f], offsets_ + row, [&](float& score, int, int, float offset) {
          score = Exp2(fmaf(score, scale_log2, offset));
        });
      } else if (n % kEach == kEach - 1 && !kDrops) {
        p_rounded[f].Round(p[f]);
        StoreP(row, f, p_rounded);
      }
    });
    if constexpr (kDrops) Drop(visit, row, p, ds, p_rounded);
    if constexpr (kAlone) AddProduct<T, kPassRows>(dv, InRegisters{p_rounded}, dout);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      ForEachWithTerm(ds[f], deltas_ + row, [&](float& value, int half, int i, float delta) {
        value = p[f].at(half, i) * (value - delta);
      });
      ds_rounded[f].Round(ds[f]);
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      Window{ds_tile(), WarpKey(), row}.Store(f * kFragmentRows, ds_rounded[f]);
    if constexpr (kAlone) AddProduct<T, kPassRows>(dk, InRegisters{ds_rounded}, q);
  }

  ATTND_DEVICE void StoreP(int row, int f, const Rounded& p) const {
    if constexpr (!kAlone) Window{p_tile(), WarpKey(), row}.Store(f * kFragmentRows, p[f]);
  }

  // Applies the band, and deals with rows whose lse is coarse. Returns the factor that turns the
  // results into exponents, once the rows' offsets are added.
  ATTND_DEVICE float AdjustProducts(Visit visit, int row, Scores& p) const {
    const int first = visit.tile * kRows + row;
    if (!unmasked_.contains(visit.tile)) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const int key = item_.keys().begin + WarpKey() + f * kFragmentRows;
        Visibility<kPassRows>(item_.band, item_.q_len, item_.kv_len,
                              {key + LaneRow(0), key + LaneRow(1)}, first)
            .Apply(p[f]);
      }
    }
    const bool coarse = offsets_[row + Lane() % kPassRows] == kCoarseOffset;
    if (!__any_sync(kAllLanes, coarse)) return item_.scale * kLog2E;
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      UseExactTerms(item_, visit.head, first, offsets_ + row, p[f]);
    return 1;
  }

  // Multiplies dP by dropout's factors, and rounds the weights that met V.
  ATTND_DEVICE void Drop(Visit visit, int row, const Scores& p, Scores& dp, Rounded& kept) const {
    const HeadCodes codes = dropout_.CodesOf(item_.sequence, visit.head);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const int key = item_.keys().begin + WarpKey() + f * kFragmentRows;
      const auto dropout =
          TileDropout<kPassRows>::KeysByRows(dropout_, codes, key, visit.tile * kRows + row);
      dropout.ForEachPair([&](int half, int i, bool keeps_left, bool keeps_right) {
        const float left = dropout.Factor(keeps_left), right = dropout.Factor(keeps_right);
        dp[f].at(half, i) *= left;
        dp[f].at(half, i + 1) *= right;
        kept[f].SetPair(i + half, p[f].at(half, i) * left, p[f].at(half, i + 1) * right);
      });
      StoreP(row, f, kept);
    }
  }

  // Computes the second half of a step. dq leaves a few values at a time, between the products of
  // dk and dv, so that those need not wait for a full queue.
  ATTND_DEVICE void AddGradients(Visit visit, Visit next, int stage, Gradient& dk, Gradient& dv) {
    Piece dq = FindDq(visit, 0);
    if constexpr (kAlone) {
      dq.AddToSums(0, Piece::kValues);
    } else {
      constexpr int kHalf = kPieces * Piece::kValues / 2, kAtOnce = kHalf / (kRows / 16);
      const int column = Sharer() * kWarpColumns;
      AddProduct<T, kRows>(dk, Window{ds_tile(), WarpKey(), 0}, Window{stages_[stage].q, 0, column},
                           [&](int n) { dq.AddToSums(n * kAtOnce, kAtOnce); });
      if constexpr (kStages == 1) {
        __syncthreads();
        StartQ(next, 0);
      }
      if constexpr (kPieces == 2) dq = FindDq(visit, 1);
      AddProduct<T, kRows>(
          dv, Window{p_tile(), WarpKey(), 0}, Window{stages_[stage].dout, 0, column},
          [&](int n) { dq.AddToSums(kHalf % Piece::kValues + n * kAtOnce, kAtOnce); });
    }
  }

  // Computes one of the warp's pieces. The first turn stores it, so that the sums are never
  // cleared. The last turn adds the sums to it, and writes dq.
  ATTND_DEVICE Piece FindDq(Visit visit, int n) const {
    const int index = n * kWarps + Warp();
    const int row = index % (kRows / kPieceSize) * kPieceSize;
    const int column = index / (kRows / kPieceSize) * kPieceSize;
    const Turn turn = turns_.turn();
    Piece dq = {.sums = turns_.sums() + index * kPieceSize * kPieceSize + Lane(),
                .adds = turn.number > 0 && !turn.last};
    AddProduct<T, kKeys>(dq.fragments, Transposed{Window{ds_tile(), 0, row}},
                         Window{k_, 0, column});
    if (turn.last) {
      if (turn.number > 0) {
#pragma unroll
        for (int i = 0; i < Piece::kValues; ++i) dq[i] += __ldcg(dq.sums + i * kWarpSize);
      }
#pragma unroll
      for (int f = 0; f < kPieceSize / kFragmentRows; ++f) {
        StoreDq<T>(item_, visit.head, visit.tile * kRows + row + f * kFragmentRows, column,
                   dq.fragments[f]);
      }
    } else if (turn.number == 0) {
#pragma unroll
      for (int i = 0; i < Piece::kValues; ++i) __stcg(dq.sums + i * kWarpSize, dq[i]);
    }
    return dq;
  }

  ATTND_DEVICE void StoreGradient(const OutputRows& rows, const Gradient& sums,
                                  float factor) const {
    const OutputRows to = FromColumn<T>(rows, Sharer() * kWarpColumns, item_.partial);
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      StoreKeyGradient<T>(to, item_.partial, WarpKey() + f * kFragmentRows, sums[f], factor);
  }

  ATTND_DEVICE const auto& ds_tile() const { return transposed_[0]; }
  ATTND_DEVICE const auto& p_tile() const { return transposed_[1]; }

  ATTND_DEVICE static int Warp() { return threadIdx.x / kWarpSize; }
  ATTND_DEVICE static int Sharer() { return Warp() % kSharers; }
  ATTND_DEVICE static int WarpKey() { return Warp() / kSharers * kWarpKeys; }

  SharedTile<T, kKeys, kDim> k_, v_;
  Stage stages_[kStages];
  SharedTile<T, kKeys, kRows> transposed_[kAlone ? 1 : 2];
  float offsets_[kRows], deltas_[kRows];
  KeyItem item_;
  Source k_source_, v_source_, q_source_, dout_source_;  // The last two stand at head 0.
  int64_t q_head_stride_, dout_head_stride_;
  Dropout dropout_;
  Range unmasked_;  // These tiles of rows need no mask.
  Turns<kKeys> turns_;
};

}  // namespace attnd::gpu::backward
