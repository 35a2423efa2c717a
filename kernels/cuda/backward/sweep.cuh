// This is the sweep kernel. A block owns some tokens, of which each warp has 16, and the other
// side's tokens stream past them. The sides are (q, dout) and (k, v), and the code is the same
// whichever it owns:
//
//   scores = own.x other.x^T      dP = own.y other.y^T
//   dq or dk += dS other.x        dv += P other.y
//
// The *wide* form serves heads that fit neither the registers nor shared memory. It takes the
// columns in slices of Tiling::kHeadDim, and makes a whole sweep for each slice of a gradient.
#pragma once

#include <cuda/ptx>

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/backward/rounds.cuh"
#include "kernels/cuda/backward/sums.cuh"
#include "kernels/cuda/backward/weight.cuh"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/scores.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"

namespace attnd::gpu::backward {

template <typename T, Family kFamily, typename Math, typename Tiling, int kStages,
          bool kWide = false>
class Sweep {
 public:
  static constexpr int kThreads = Tiling::kWarps * kWarpSize;
  static constexpr int kOwn = Tiling::kWarps * kFragmentRows;
  static constexpr int kOther = Tiling::kKeys;

  ATTND_DEVICE void Run(const Launch& launch) {
    constexpr bool kPaired = Tiling::kHeadDim <= kMaxPairedDim;
    const Plan& plan = FindSegment(launch, blockIdx.x);
    const int index = blockIdx.x - plan.items.begin;
    const int key_items = plan.key_items;
    CopyLayout(plan, item_, threadIdx.x, kThreads);
    __syncthreads();
    if (Uniform(index >= (kPaired ? 1 : 2) * key_items)) {
      OwnRows(plan);
    } else if (Uniform(kPaired || index < key_items)) {
      OwnKeys</*kDk=*/true, /*kDv=*/kPaired>(plan, index);
    } else if constexpr (!kPaired) {
      OwnKeys</*kDk=*/false, /*kDv=*/true>(plan, index - key_items);
    }
  }

 private:
  static_assert(kOwn % kOther == 0, "a part's keys must start with a tile of either side");
  static_assert(!kWide || (kStages == 1 && Tiling::kHeadDim > kMaxPairedDim));
  using Source = sm80::TileSource<T, kThreads, /*kPages=*/false>;
  using Scores = typename Math::Scores;
  using Output = typename Math::Output;
  static constexpr int kStreamedTerms = 3;  // These are all the terms but Term::kOffset.
  // The widest heads leave little shared memory.
  static constexpr int kListedSteps = Tiling::kHeadDim <= 128 ? 1024 : sizeof(T) == 2 ? 256 : 64;

  struct Side {
    Source x, y;
  };

  struct Stage {
    typename Math::KTile x, y;
  };

  // Computes dq, over the part's keys.
  ATTND_DEVICE void OwnRows(const Plan& plan) {
    if (threadIdx.x == 0) {
      item_.Locate(blockIdx.x, kOwn);
      item_.SelectTiles({plan.keys.begin / kOther, CeilDiv(plan.keys.end, kOther)}, kOther);
      DescribeSides(plan);
    }
    __syncwarp();
    const auto list = [&](int first) {
      round_.Fill(plan, item_, first, item_.steps, [&](int index) {
        const int key = item_.TileAt(index) * kOther;
        return StepArea{{item_.head, item_.head + item_.pack}, item_.rows, {key, key + kOther}};
      });
    };
    if (threadIdx.x < kWarpSize) list(0);
    __syncthreads();
    const bool first_part = plan.keys.begin == 0, last_part = plan.keys.end == plan.segment.kv_len;
    if (round_.size() == 0 && round_.next() == 0 && !first_part && !last_part) return;

    const int row = WarpRow();
    const Scratch scratch = plan.scratch.OfSequence(item_.sequence, plan.segment.heads);
    const auto term = [&](Term which) {
      const float* terms = scratch.Terms(item_.head, which);
      const auto at = [&](int half) {
        return terms[Min(item_.rows.begin + row + LaneRow(half), item_.rows.end - 1)];
      };
      return RowPair{{at(0), at(1)}};
    };
    const RowPair delta = term(Term::kDelta), base = term(Term::kBase),
                  factor = term(Term::kFactor);
    // Between parts the sums rest as they are, so a cut changes no bit.
    float* const sums = scratch.Sums(item_.head, item_.rows.begin + row);
    const bool has_rows = row < item_.rows.size();
    Output dq;

    const auto load = [&](int step, int column, Stage& stage) {
      const int key = item_.TileAt(round_[step].index) * kOther;
      keys_.x.FromColumn(column).StartCopy(stage.x, key);
      keys_.y.FromColumn(column).StartCopy(stage.y, key);
    };
    const auto compute = [&](int step, Scores& p, Scores& ds) {
      if (dropout().active()) {
        TileDropout<kOther>::OfSlots(item_, row, item_.TileAt(round_[step].index) * kOther)
            .Multiply(ds[0]);
      }
      ds[0].ForEach([&](float& value, int half, int) { value -= delta[half]; });
      FinishScores<Variant::kGeneral>(item_, row, round_[step],
                                      !item_.UnmaskedSteps().contains(round_[step].index), p[0],
                                      CapSlope{ds[0]});
      ds[0].ForEach([&](float& value, int half, int i) {
        value *= Weight(p[0].at(half, i), base[half], factor[half]);
      });
      AddProduct(dq, ds, stages_[step % kStages].x);
    };

    const Segment& segment = plan.segment;
    ForEachSlice(segment.head_dim, [&](int column) {
      dq[0] = {};
      if (!first_part && has_rows) LoadSums(sums + kFragmentRows * column, dq[0]);
      Stream<true>(rows_, item_.rows.begin, column, list, load, compute);
      if (last_part) {
        const OutputRows to = OutputRows::Of(plan.dq, segment.dtype, item_.sequence, item_.rows,
                                             item_.head, segment.head_dim);
        StoreOutput<T>(FromColumn<T>(to, column), row, dq[0], {{plan.scale(), plan.scale()}});
      } else if (has_rows) {
        StoreSums(dq[0], sums + kFragmentRows * column);
      }
    });
  }

  template <bool kDk, bool kDv>
  ATTND_DEVICE void OwnKeys(const Plan& plan, int index) {
    KeyItem& item = key_item_;
    if (threadIdx.x == 0) {
      DescribeKeys(plan, index, kOther, kOwn, item);
      // The options and the sources need only these fields of item_.
      item_.sequence = item.sequence;
      item_.head = item.heads.begin;
      item_.kv_head = item.kv_head;
      DescribeSides(plan);
    }
    __syncwarp();
    const auto list = [&](int first) {
      round_.Fill(plan, item_, first, item.unseen ? 0 : item.steps, [&](int index) {
        const auto [tile, head] = item.At(index);
        const Range rows = {tile * kOther, Min((tile + 1) * kOther, item.q_len)};
        return StepArea{{head, head + 1}, rows, item.keys()};
      });
    };
    if (threadIdx.x < kWarpSize) list(0);
    __syncthreads();
    const int row = WarpRow();
    const int key = item.keys().begin + row;
    const Range unmasked = item.UnmaskedTiles({key, key + kFragmentRows}, kOther);
    Output dk, dv;

    const auto load = [&](int step, int column, Stage& stage) {
      const KeyItem::Visit loading = item.At(round_[step].index);
      const int64_t heads = loading.head - item.heads.begin;
      const int first = loading.tile * kOther;
      rows_.x.Shifted(heads * plan.segment.q.head_stride)
          .FromColumn(column)
          .StartCopy(stage.x, first);
      rows_.y.Shifted(heads * plan.dout.head_stride).FromColumn(column).StartCopy(stage.y, first);
      if (const int term = threadIdx.x / (kOther / 4); term < kStreamedTerms) {
        const int at = threadIdx.x % (kOther / 4) * 4;
        sm80::Copy16(SharedAddress(&terms_[step % kStages][term][at]),
                     item.scratch.Terms(loading.head, static_cast<Term>(term)) + first + at,
                     first + at < item.q_len);
      }
    };
    const auto compute = [&](int step, Scores& p, Scores& ds) {
      const auto terms = [&](Term term) { return terms_[step % kStages][static_cast<int>(term)]; };
      const KeyItem::Visit visit = item.At(round_[step].index);
      const auto query = [&](int half) {
        return Query{Min(key + LaneRow(half), item.kv_len - 1), visit.head};
      };
      // Finding the dropped weights twice keeps no register from the options.
      const auto drop = [&](Accumulator<kOther>& values) {
        if (!dropout().active()) return;
        const HeadCodes codes = dropout().CodesOf(item.sequence, visit.head);
        TileDropout<kOther>::KeysByRows(dropout(), codes, key, visit.tile * kOther)
            .Multiply(values);
      };
      if constexpr (kDk) drop(ds[0]);
      ForEachWithTerm(ds[0], terms(Term::kDelta),
                      [](float& value, int, int, float delta) { value -= delta; });
      const uint32_t needs =
          Needs::In(round_[step], Needs::Of(item_), !unmasked.contains(visit.tile));
      TileOptions<Axes::kKeysByRows, kOther>(item_, query(0), query(1), visit.tile * kOther)
          .Apply(needs, p[0], CapSlope{ds[0]});
      ForEachWithTerm(p[0], terms(Term::kBase), [&](float& score, int half, int i, float base) {
        score = Weight(score, base, terms(Term::kFactor)[LaneColumn() + p[0].Column(i)]);
        ds[0].at(half, i) *= score;
      });
      if constexpr (kDv) {
        drop(p[0]);
        AddProduct(dv, p, stages_[step % kStages].y);
      }
      if constexpr (kDk) AddProduct(dk, ds, stages_[step % kStages].x);
    };

    ForEachSlice((kDk ? item.dk : item.dv).columns, [&](int column) {
      dk[0] = dv[0] = {};
      Stream<kDk>(keys_, item.keys().begin, column, list, load, compute);
      const auto store = [&](const OutputRows& to, const Output& gradient, float factor) {
        StoreKeyGradient<T>(FromColumn<T>(to, column, item.partial), item.partial, row, gradient[0],
                            factor);
      };
      if constexpr (kDk) store(item.dk, dk, plan.scale());
      if constexpr (kDv) store(item.dv, dv, 1);
    });
  }

  // Loads the own side from `token`, and then for each step calls load(step, column, stage) and
  // later compute(step, products, dP). The stage then holds the slice from `slice` on. Without kDp,
  // dP is 0. A step counts within its round. The first round is listed, and list(first) lists
  // another.
  template <bool kDp, typename List, typename Load, typename Compute>
  ATTND_DEVICE void Stream(const Side& own, int token, int /*slice*/, List list, Load load,
                           Compute compute) requires(!kWide) {
    int steps = round_.size();
    const auto start = [&](int step) {
      if (step < steps) load(step, 0, stages_[step % kStages]);
      sm80::CommitCopies();
    };
    const auto start_round = [&] {
#pragma unroll 1
      for (int step = 0; step < kStages - 1; ++step) start(step);
    };
    own.x.StartCopy(own_x_, token);
    if constexpr (kDp) own.y.StartCopy(own_y_, token);
    start_round();
    sm80::AwaitCopiesButLatest<kStages - 2>();
    const Math x(own_x_, WarpRow(), item_.q_factor), y(own_y_, WarpRow(), 1);
    while (true) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        sm80::AwaitOwnCopiesButLatest<kStages - 2>();
        if constexpr (kFamily == Family::kSm90)
          cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
        __syncthreads();
        start(step + kStages - 1);
        Scores products = {}, dp = {};
        x.AddScores(products, stages_[step % kStages].x);
        if constexpr (kDp) y.AddScores(dp, stages_[step % kStages].y);
        compute(step, products, dp);
      }
      if (!NextRound(list)) return;
      steps = round_.size();
      start_round();
    }
  }

  // The wide form loads both sides again for each step, one slice at a time.
  template <bool kDp, typename List, typename Load, typename Compute>
  ATTND_DEVICE void Stream(const Side& own, int token, int slice, List list, Load load,
                           Compute compute) requires kWide {
    const int columns = Max(item_.segment.head_dim, kDp ? item_.segment.value_dim : 0);
    if (round_.first() != 0) ListRound(list, 0);  // The slice before has left its last round.
    do {
      const int steps = round_.size();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        Scores products = {}, dp = {};
#pragma unroll 1
        for (int column = 0; column < columns; column += Tiling::kHeadDim) {
          __syncthreads();
          own.x.FromColumn(column).StartCopy(own_x_, token);
          if constexpr (kDp) own.y.FromColumn(column).StartCopy(own_y_, token);
          load(step, column, stages_[0]);
          sm80::AwaitCopies();
          Math(own_x_, WarpRow(), item_.q_factor).AddScores(products, stages_[0].x);
          if constexpr (kDp) Math(own_y_, WarpRow(), 1).AddScores(dp, stages_[0].y);
        }
        __syncthreads();
        load(step, slice, stages_[0]);
        sm80::AwaitCopies();
        compute(step, products, dp);
      }
    } while (NextRound(list));
  }

  // The whole block calls this, with no copy under way. After the first barrier no warp reads the
  // old round or its stages, and after the second every warp sees the new round.
  template <typename List>
  ATTND_DEVICE static void ListRound(List list, int first) {
    __syncthreads();
    if (WarpRow() == 0) list(first);
    __syncthreads();
  }

  // Lists the next round, and returns whether there is one.
  template <typename List>
  ATTND_DEVICE bool NextRound(List list) {
    const int next = round_.next();
    if (next != 0) ListRound(list, next);
    return next != 0;
  }

  // Calls visit(column) with the first column of each slice of a gradient.
  template <typename Visit>
  ATTND_DEVICE static void ForEachSlice(int columns, Visit visit) {
    if constexpr (kWide) {
#pragma unroll 1
      for (int column = 0; column < columns; column += Tiling::kHeadDim) visit(column);
    } else {
      visit(0);
    }
  }

  struct CapSlope {
    Accumulator<kOther>& ds;

    ATTND_DEVICE void operator()(float tanh, int half, int i) const {
      ds.at(half, i) *= fmaf(-tanh, tanh, 1);
    }
  };

  ATTND_DEVICE static void AddProduct(Output& sums, const Scores& left,
                                      const typename Math::KTile& right) {
    typename Math::Weights weights[1];
    Math::ToWeights(left[0], weights[0]);
    Math::AddValues(sums, weights, right);
  }

  ATTND_DEVICE const Dropout& dropout() const { return item_.segment.scoring.dropout; }

  ATTND_DEVICE static int WarpRow() { return Uniform(threadIdx.x / kWarpSize) * kFragmentRows; }

  ATTND_DEVICE void DescribeSides(const Plan& plan) {
    const Segment& s = plan.segment;
    rows_ = {Source::Queries(s, item_.sequence, item_.head),
             Source::Rows(s, plan.dout, s.value_dim, item_.sequence, item_.head)};
    keys_ = {Source::Keys(s, s.k, s.head_dim, item_.sequence, item_.kv_head),
             Source::Keys(s, s.v, s.value_dim, item_.sequence, item_.kv_head)};
  }

  typename Math::QTile own_x_, own_y_;
  Stage stages_[kStages];
  alignas(16) float terms_[kStages][kStreamedTerms][kOther];
  WorkItem item_;
  KeyItem key_item_;
  Side rows_, keys_;
  Round<kListedSteps> round_;
};

}  // namespace attnd::gpu::backward
