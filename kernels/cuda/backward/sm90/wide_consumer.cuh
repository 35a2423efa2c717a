// These are the fused kernel's consumers for head dims past 128, where the dk and dv of 64 keys
// would not fit one warpgroup's registers. Both consumers have all of an item's keys. One keeps dv,
// the other keeps dk, and each computes some columns of dq:
//
//   the dv consumer   P from q k^T          dv^T += dout^T P     dq = dS k
//   the dk consumer   dS from dout v^T, P   dk^T += q^T dS       dq = dS k
//
// The dk consumer runs a little behind, so each finds P or dS while the tensor cores serve the
// other.
//
// At head dim 256, the additions to the sums of dq take nearly all the bandwidth into the L2 cache.
// An item with more keys makes fewer of them. So dk and dv are transposed, which makes the keys a
// product's columns, and lets an item have as many as the registers hold.
#pragma once

#include <cstdint>

#include "kernels/cuda/backward/sm90/block.cuh"
#include "kernels/cuda/backward/sm90/transposed.cuh"
#include "kernels/cuda/backward/sums.cuh"
#include "kernels/cuda/backward/weight.cuh"
#include "kernels/cuda/tile/visibility.cuh"

namespace attnd::gpu::backward {

template <typename Block, int kIndex>
class WideConsumer {
 public:
  ATTND_DEVICE explicit WideConsumer(Block& block)
      : block_(block), row_(Uniform(threadIdx.x / kWarpSize % 4) * kFragmentRows) {}

  ATTND_DEVICE void Run() {
    for (; const int steps = Uniform(block_.AwaitItem(item_)); ++item_) {
      const KeyItem& item = block_.items[item_];
      BeginItem(item);
#pragma unroll 1
      for (int n = 0; n < steps; ++n, ++use_) {
        if constexpr (kKeepsDv) {
          StepOfDv(item, n > 0);
        } else {
          StepOfDk(item, n > 0, n + 1 == steps);
        }
      }
      block_.k_ring.Release(item_);
      StoreTransposedGradient<T>(kKeepsDv ? item.dv : item.dk, item.partial, row_, gradient_,
                                 kKeepsDv ? 1 : item.scale * item.q_factor);
    }
  }

 private:
  using T = typename Block::T;
  using Dq = Accumulator<kBlockRows>;
  using Scores = Accumulator<Block::kKeys>;
  static constexpr int kKeys = Block::kKeys;
  static constexpr bool kKeepsDv = kIndex == 0;
  static constexpr int kSlabs = (kKeepsDv ? Block::kValueDim : Block::kDim) / kBlockRows;
  static constexpr int kFirstBlock = Block::FirstSumBlock(kIndex);
  static constexpr int kBlocks = Block::FirstSumBlock(kIndex + 1) - kFirstBlock;

  // The dk consumer reads K only after P has arrived, and so after K is scaled.
  ATTND_DEVICE void BeginItem(const KeyItem& item) {
    block_.k_ring.AwaitFull(item_);
    if constexpr (!kKeepsDv) {
      block_.v_ring.AwaitFull(item_);
    } else if (item.q_factor != 1) {
#pragma unroll 1
      for (int key = row_; key < kKeys; key += sm90::kWarpgroupRows)
        block_.k[0].ScaleRows(key, item.q_factor);
      FenceStores();
      sm90::SyncWarpgroup(kIndex);
    }
  }

  // An item's first step overwrites dv.
  ATTND_DEVICE void StepOfDv(const KeyItem& item, bool accumulate) {
    FindP(item);
    block_.dout_ring.AwaitFull(use_);
    block_.p_ready.Await(use_);
    PinGradient();
    sm90::BeginProducts();
    AddToGradient(0, kSlabs, dout(), block_.buffers.p, accumulate);
    block_.ds_ready.Await(use_);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      Dq dq;
      StartDq(n, dq);
      if (n == 0) {
        sm90::AwaitProducts<1>();
        PinGradient();
        block_.dout_ring.Release(use_);
        sm90::SyncWarpgroup(kIndex);  // No warp reads P after this.
      }
      sm90::AwaitProducts<0>();
      AddToSums(item, n, dq);
    }
  }

  ATTND_DEVICE void StepOfDk(const KeyItem& item, bool accumulate, bool last) {
    FindDs(last);
    block_.ds_ready.Await(use_);
    PinGradient();
    // A part of dk keeps the tensor cores busy while each block of dq leaves.
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      Dq dq;
      StartDq(n, dq);
      AddToGradient(n * kSlabs / kBlocks, (n + 1) * kSlabs / kBlocks, q(), block_.buffers.ds,
                    accumulate);
      sm90::AwaitProducts<1>();
      AddToSums(item, n, dq);
    }
    sm90::AwaitProducts<0>();
    PinGradient();
    block_.q_ring.Release(use_);
  }

  // Leaves P^T in shared memory.
  ATTND_DEVICE void FindP(const KeyItem& item) {
    Scores p;
    block_.q_ring.AwaitFull(use_);
    sm90::BeginProducts();
    sm90::MultiplyTransposed(p, q(), block_.k[0]);
    sm90::CommitProducts();
    visit_ = step().visit;
    turn_ = step().turn;
    const RowPair offset = OwnTerms(step().offset);
    const bool masked = step().masked[kIndex];
    sm90::AwaitProducts<0>();
    sm90::Pin(p);
    block_.q_ring.Release(use_);
    if (masked) Mask(item, p);
    Weigh(item, offset, p);
    Operand<T, kKeys> weights;
    weights.Round(p);
    StoreTransposed(block_.buffers.p, row_, weights);
    FenceStores();
    block_.p_ready.Arrive();
  }

  // Leaves dS^T in shared memory.
  ATTND_DEVICE void FindDs(bool last) {
    Scores dp;
    block_.dout_ring.AwaitFull(use_);
    sm90::BeginProducts();
    sm90::MultiplyTransposed(dp, dout(), block_.v);
    sm90::CommitProducts();
    block_.q_ring.AwaitFull(use_);
    const RowPair delta = OwnTerms(step().delta);
    sm90::SyncWarpgroup(kIndex);  // None of these warps reads the previous dS after this.
    sm90::AwaitProducts<0>();
    sm90::Pin(dp);
    block_.dout_ring.Release(use_);
    if (last) block_.v_ring.Release(item_);
    block_.p_ready.Await(use_);  // Nor does the dv consumer after this.
    Operand<T, kKeys> values;    // This is P, and then dS.
    LoadTransposed(block_.buffers.p, row_, values);
#pragma unroll
    for (int n = 0; n < kKeys / 4; ++n) {
      values.SetPair(n, Unpack<T>(values.x[n], false) * (dp.x[2 * n] - delta[n % 2]),
                     Unpack<T>(values.x[n], true) * (dp.x[2 * n + 1] - delta[n % 2]));
    }
    StoreTransposed(block_.buffers.ds, row_, values);
    FenceStores();
    block_.ds_ready.Arrive();
    visit_ = step().visit;
    turn_ = step().turn;
  }

  ATTND_DEVICE void Mask(const KeyItem& item, Scores& scores) const {
    const auto query = [&](int half) {  // A row past the end counts as one before all keys.
      const int row = visit_.tile * Block::kRows + row_ + LaneRow(half);
      return Query{row < item.q_len ? row : -item.band.upper - 1, visit_.head};
    };
    Visibility<kKeys>(item.band, item.kv_len, {query(0), query(1)}, item.keys().begin)
        .Apply(scores);
  }

  // Turns the products into P.
  ATTND_DEVICE void Weigh(const KeyItem& item, RowPair offset, Scores& p) const {
    const float scale = item.scale;
    const bool coarse =
        __any_sync(kAllLanes, offset[0] == kCoarseOffset || offset[1] == kCoarseOffset);
    if (coarse) {  // This leaves a value that becomes the exponent once the offset is added.
      const auto terms = [&](Term term) {
        return OwnTerms(item.scratch.Terms(visit_.head, term) + visit_.tile * Block::kRows);
      };
      const RowPair base = terms(Term::kBase), factor = terms(Term::kFactor);
      offset = {{__log2f(factor[0]), __log2f(factor[1])}};
      // The product is not to be fused with the subtraction, which has to cancel exactly.
      p.ForEach([&](float& x, int half, int) { x = Exponent(__fmul_rn(x, scale), base[half]); });
    }
    const float scale_log2 = coarse ? 1 : scale * kLog2E;
    p.ForEach([&](float& x, int half, int) { x = Exp2(fmaf(x, scale_log2, offset[half])); });
  }

  // Starts gradient += rows^T weights, for the slabs of `rows` from `begin` to `end`.
  template <typename Rows>
  ATTND_DEVICE void AddToGradient(int begin, int end, const Rows& rows,
                                  const typename Block::ScoreTile& weights, bool accumulate) {
#pragma unroll
    for (int slab = begin; slab < end; ++slab)
      MultiplyBothTransposed(gradient_[slab], rows, slab, weights, accumulate);
    sm90::CommitProducts();
  }

  // Starts the consumer's n-th block of dq.
  ATTND_DEVICE void StartDq(int n, Dq& dq) {
    sm90::BeginProducts();
    sm90::MultiplySlabs(dq, block_.buffers.ds, 0, block_.k[0], kFirstBlock + n);
    sm90::CommitProducts();
  }

  // Adds the n-th block of dq to the sums, or on the last turn writes dq. This goes straight from
  // the registers, since head dim 256 leaves no shared memory for it.
  ATTND_DEVICE void AddToSums(const KeyItem& item, int n, Dq& dq) {
    sm90::Pin(dq);
    const int row = visit_.tile * Block::kRows, column = (kFirstBlock + n) * kBlockRows;
    float* const sums = item.scratch.Sums(visit_.head, row) + (column + row_) * kBlockRows;
    if (n == 0) block_.sums_ready[kIndex].Await(use_);
    if (Uniform(turn_.last)) {
      if (Uniform(turn_.number) > 0) AddSumsFromL2(sums, dq);
      StoreDq<T>(item, visit_.head, row + row_, column, dq);
    } else if (Uniform(turn_.number) > 0) {
      AddToGlobalSums(dq, sums);
    } else if (!Uniform(item.unseen)) {
      StoreSums(dq, sums);
    }
    if (n + 1 == kBlocks) block_.dq_ready[kIndex].Arrive();
  }

  ATTND_DEVICE static void AddToGlobalSums(const Dq& dq, float* sums) {
#pragma unroll
    for (int i = 0; i < kBlockRows / 2; i += 4) {
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                       sums + i * kWarpSize + 4 * Lane()),
                   "f"(dq.x[i]), "f"(dq.x[i + 1]), "f"(dq.x[i + 2]), "f"(dq.x[i + 3])
                   : "memory");
    }
  }

  ATTND_DEVICE RowPair OwnTerms(const float* terms) const {
    return {{terms[row_ + LaneRow(0)], terms[row_ + LaneRow(1)]}};
  }

  ATTND_DEVICE void PinGradient() {
#pragma unroll
    for (auto& slab : gradient_) sm90::Pin(slab);
  }

  ATTND_DEVICE const auto& q() const { return block_.q[use_ % Block::kStages]; }
  ATTND_DEVICE const auto& dout() const { return block_.dout[use_ % Block::kDoutStages]; }
  ATTND_DEVICE const auto& step() const { return block_.steps[use_ % Block::kStages]; }

  Block& block_;
  const int row_;      // This is the warp's first row within each product.
  uint32_t item_ = 0;  // This counts the block's items.
  uint32_t use_ = 0;   // This counts the block's steps, over all items.

  KeyItem::Visit visit_;
  Turn turn_;

  Scores gradient_[kSlabs];  // This is dv^T or dk^T, in slabs of 64 of the gradient's columns.
};

}  // namespace attnd::gpu::backward
