// A consumer warpgroup of the fused kernel: the main loop over its 64 keys of each item.
//
// A step has two bursts of products, (k q^T, v dout^T) and (dv, dk, dq). The consumers take turns,
// so that each finds P and dS, and later hands dq over, while the tensor cores serve the other.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/backward/sm90/block.cuh"
#include "kernels/cuda/backward/sums.cuh"
#include "kernels/cuda/backward/weight.cuh"
#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/scores.cuh"

namespace attnd::gpu::backward {

template <typename Block>
class FusedConsumer {
 public:
  ATTND_DEVICE FusedConsumer(Block& block, int index)
      : block_(block),
        index_(index),
        turns_(index),
        row_(Uniform(threadIdx.x / kWarpSize - 4) * kFragmentRows) {}

  ATTND_DEVICE void Run() {
    for (; const int steps = Uniform(block_.AwaitItem(item_)); ++item_) {
      const KeyItem& item = block_.items[item_];
      BeginItem(item);
      KeyItem::Visit visit = item.First();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++use_) {
        Differentiate(item, visit, step + 1 == steps);
        AddGradients(step > 0);
        visit = item.After(visit);
      }
      block_.k_ring.Release(item_);
      const float scale = item.scale * item.q_factor;
      StoreOutput<T>(item.dv, row_, dv_, {{1, 1}});
      StoreOutput<T>(item.dk, row_, dk_, {{scale, scale}});
    }
  }

 private:
  using T = typename Block::T;
  static constexpr int kRows = Block::kRows;

  ATTND_DEVICE void BeginItem(const KeyItem& item) {
    const int key = item.keys().begin + row_;
    unmasked_ = item.UnmaskedTiles({key, key + kFragmentRows}, kRows);
    block_.k_ring.AwaitFull(item_);
    if (item.q_factor != 1) {
      k().ScaleRows(row_, item.q_factor);
      FenceStores();
      sm90::SyncWarpgroup(index_);
    }
    block_.v_ring.AwaitFull(item_);
  }

  // Leaves P^T and dS^T in registers, and dS^T in shared memory too.
  ATTND_DEVICE void Differentiate(const KeyItem& item, KeyItem::Visit visit, bool last) {
    const int first_key = index_ * sm90::kWarpgroupRows;
    Accumulator<kRows> p, ds;
    block_.q_ring.AwaitFull(use_);
    turns_.Await();
    sm90::BeginProducts();
    sm90::MultiplyTransposed(p, k(), block_.q[stage()], first_key);
    sm90::CommitProducts();
    block_.dout_ring.AwaitFull(use_);
    sm90::BeginProducts();
    sm90::MultiplyTransposed(ds, block_.v, block_.dout[stage()], first_key);
    sm90::CommitProducts();
    turns_.Pass();

    const bool coarse = HasCoarseRow();
    sm90::AwaitProducts<1>();
    sm90::Pin(p);
    Weigh(item, visit, coarse, p);
    sm90::Pin(p);
    sm90::AwaitProducts<0>();
    sm90::Pin(ds);
    if (last) block_.v_ring.Release(item_);
    ForEachWithTerm(ds, block_.terms[stage()].delta, [&](float& value, int half, int i, float delta) {
      value = p.at(half, i) * (value - delta);
    });
    ds_.Round(ds);
    block_.ds[use_ % 2].Store(row_, ds_);
    p_.Round(p);
    FenceStores();
    block_.ds_ready.ArriveAsWarp();
  }

  ATTND_DEVICE bool HasCoarseRow() const {
    bool coarse = false;
#pragma unroll
    for (int row = 0; row < kRows; row += kWarpSize)
      coarse |= block_.terms[stage()].offset[row + Lane()] == kCoarseOffset;
    return __any_sync(kAllLanes, coarse);
  }

  // Turns the products into P.
  ATTND_DEVICE void Weigh(const KeyItem& item, KeyItem::Visit visit, bool coarse,
                          Accumulator<kRows>& p) const {
    const int row = visit.tile * kRows;
    if (!unmasked_.contains(visit.tile)) {
      const int key = item.keys().begin + row_;
      Visibility<kRows>(item.band, item.q_len, item.kv_len, {key + LaneRow(0), key + LaneRow(1)}, row)
          .Apply(p);
    }
    const float* const offsets = block_.terms[stage()].offset;
    const float scale = item.scale;
    if (coarse) {  // Leaves what the offset turns into the exponent.
      const float* bases = item.scratch.Terms(visit.head, Term::kBase) + row + LaneColumn();
      const float* factors = item.scratch.Terms(visit.head, Term::kFactor) + row + LaneColumn();
      ForEachWithTerm(p, offsets, [&](float& score, int, int i, float offset) {
        // The product is not to be fused with the subtraction, which has to cancel exactly.
        score = Exponent(__fmul_rn(score, scale), bases[p.Column(i)]) +
                (__log2f(factors[p.Column(i)]) - offset);
      });
    }
    const float scale_log2 = coarse ? 1 : scale * kLog2E;
    ForEachWithTerm(p, offsets, [&](float& score, int, int, float offset) {
      score = Exp2(fmaf(score, scale_log2, offset));
    });
  }

  // An item's first step overwrites dk and dv.
  ATTND_DEVICE void AddGradients(bool accumulate) {
    Accumulator<kBlockRows> dq;
    PinOperands();
    turns_.Await();
    sm90::BeginProducts();
    sm90::Multiply(dk_, ds_, block_.q[stage()], accumulate);
    sm90::Multiply(dv_, p_, block_.dout[stage()], accumulate);
    sm90::CommitProducts();
    // dq sums over the keys of both consumers. Each takes half of its rows, or of its columns.
    constexpr bool kByRows = kRows > kBlockRows;
    block_.ds_ready.Await(use_);
    sm90::BeginProducts();
    sm90::MultiplySlabs(dq, block_.ds[use_ % 2], kByRows ? index_ : 0, k(), kByRows ? 0 : index_);
    sm90::CommitProducts();
    turns_.Pass();

    sm90::AwaitProducts<1>();
    PinOperands();
    block_.q_ring.Release(use_);
    block_.dout_ring.Release(use_);
    block_.dq_taken[index_].Await(use_ - 1);
    sm90::AwaitProducts<0>();
    sm90::Pin(dq);
    StoreSums(dq, &block_.dq[0][0] + row_ * kBlockRows);
    FenceStores();
    block_.dq_ready[index_][use_ % Block::kSummers].ArriveAsWarp();
  }

  ATTND_DEVICE void PinOperands() {
    sm90::Pin(p_);
    sm90::Pin(ds_);
    sm90::Pin(dk_);
    sm90::Pin(dv_);
  }

  // Before wgmma or TMA may read what this warp has stored in shared memory.
  ATTND_DEVICE static void FenceStores() {
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();
  }

  ATTND_DEVICE typename Block::KeyTile& k() const { return block_.k[item_ % 2]; }
  ATTND_DEVICE int stage() const { return use_ % Block::kStages; }

  Block& block_;
  const int index_;
  const sm90::Turns<Block::kConsumers> turns_;
  const int row_;      // This warp's first key within an item.
  uint32_t item_ = 0;  // Counts the block's items.
  uint32_t use_ = 0;   // Counts the block's steps, over all items.
  Range unmasked_;

  Operand<T, kRows> p_, ds_;
  Accumulator<Block::kDim> dk_, dv_;
};

}  // namespace attnd::gpu::backward
