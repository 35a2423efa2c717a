// A consumer warpgroup of the fused kernel runs the main loop over its 64 keys of each item. Head
// dims past 128 have other consumers, in wide_consumer.cuh.
//
// A step has two bursts of products, (k q^T, v dout^T) and (dv, dk, dq). The consumers take turns,
// so that each finds P and dS, and later hands dq over, while the tensor cores serve the other.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/backward/sm90/block.cuh"
#include "kernels/cuda/backward/sums.cuh"
#include "kernels/cuda/backward/weight.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/scores.cuh"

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
#pragma unroll 1
      for (int n = 0; n < steps; ++n, ++use_) {
        Differentiate(item, n + 1 == steps);
        AddGradients(item, n > 0);
      }
      block_.k_ring.Release(item_);
      StoreKeyGradient<T>(item.dv, item.partial, row_, dv_, 1);
      StoreKeyGradient<T>(item.dk, item.partial, row_, dk_, item.scale * item.q_factor);
    }
  }

 private:
  using T = typename Block::T;
  static constexpr int kRows = Block::kRows;
  // Each consumer takes half of the rows of dq, or half of its columns.
  static constexpr bool kByRows = kRows > kBlockRows;

  ATTND_DEVICE void BeginItem(const KeyItem& item) {
    block_.k_ring.AwaitFull(item_);
    if (item.q_factor != 1) {
      k().ScaleRows(row_, item.q_factor);
      FenceStores();
      sm90::SyncWarpgroup(index_);
    }
    block_.v_ring.AwaitFull(item_);
  }

  // Leaves P^T and dS^T in registers, and dS^T in shared memory too.
  ATTND_DEVICE void Differentiate(const KeyItem& item, bool last) {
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
    Weigh(item, coarse, p);
    sm90::Pin(p);
    sm90::AwaitProducts<0>();
    sm90::Pin(ds);
    if (last) block_.v_ring.Release(item_);
    if constexpr (Block::kDropout) {
      DifferentiateWithDropout(item, p, ds);
    } else {
      ForEachWithTerm(ds, step().delta, [&](float& value, int half, int i, float delta) {
        value = p.at(half, i) * (value - delta);
      });
    }
    ds_.Round(ds);
    block_.buffers.ds[use_ % 2].Store(row_, ds_);
    p_.Round(p);
    FenceStores();
    block_.ds_ready.Arrive();
  }

  // Turns dP into dS, and P into the weights that multiplied V.
  ATTND_DEVICE void DifferentiateWithDropout(const KeyItem& item, Accumulator<kRows>& p,
                                             Accumulator<kRows>& ds) const {
    const auto& [options, codes] = block_.dropouts[stage()];
    const auto dropout = TileDropout<kRows>::KeysByRows(options, codes, item.keys().begin + row_,
                                                        step().visit.tile * kRows);
    const auto differentiate = [&](int half, int i, bool kept, float delta) {
      const float factor = dropout.Factor(kept);
      ds.at(half, i) = p.at(half, i) * fmaf(ds.at(half, i), factor, -delta);
      p.at(half, i) *= factor;
    };
    const float* const deltas = step().delta + LaneColumn();
    dropout.ForEachPair([&](int half, int i, bool left, bool right) {
      const float2 delta = *reinterpret_cast<const float2*>(deltas + p.Column(i));
      differentiate(half, i, left, delta.x);
      differentiate(half, i + 1, right, delta.y);
    });
  }

  ATTND_DEVICE bool HasCoarseRow() const {
    bool coarse = false;
#pragma unroll
    for (int row = 0; row < kRows; row += kWarpSize)
      coarse |= step().offset[row + Lane()] == kCoarseOffset;
    return __any_sync(kAllLanes, coarse);
  }

  // Turns the products into P.
  ATTND_DEVICE void Weigh(const KeyItem& item, bool coarse, Accumulator<kRows>& p) const {
    const KeyItem::Visit& visit = step().visit;
    if (step().masked[index_]) {
      const int key = item.keys().begin + row_;
      Visibility<kRows>(item.band, item.q_len, item.kv_len, {key + LaneRow(0), key + LaneRow(1)},
                        visit.tile * kRows)
          .Apply(p);
    }
    const float* const offsets = step().offset;
    const float scale = item.scale;
    if (coarse) UseExactTerms(item, visit.head, visit.tile * kRows, offsets, p);
    const float scale_log2 = coarse ? 1 : scale * kLog2E;
    ForEachWithTerm(p, offsets, [&](float& score, int, int, float offset) {
      score = Exp2(fmaf(score, scale_log2, offset));
    });
  }

  // An item's first step overwrites dk and dv.
  ATTND_DEVICE void AddGradients(const KeyItem& item, bool accumulate) {
    Accumulator<kBlockRows> dq;
    PinOperands();
    turns_.Await();
    sm90::BeginProducts();
    sm90::Multiply(dk_, ds_, block_.q[stage()], accumulate);
    sm90::Multiply(dv_, p_, block_.dout[stage()], accumulate);
    sm90::CommitProducts();
    // dq sums over the keys of both consumers.
    block_.ds_ready.Await(use_);
    sm90::BeginProducts();
    sm90::MultiplySlabs(dq, block_.buffers.ds[use_ % 2], kByRows ? index_ : 0, k(),
                        kByRows ? 0 : index_);
    sm90::CommitProducts();
    turns_.Pass();

    const KeyItem::Visit visit = step().visit;
    const Turn turn = step().turn;
    sm90::AwaitProducts<1>();
    PinOperands();
    block_.q_ring.Release(use_);
    block_.dout_ring.Release(use_);
    block_.dq_taken[index_].Await(use_ - 1);
    sm90::AwaitProducts<0>();
    sm90::Pin(dq);
    if (Uniform(turn.last)) {
      if (Uniform(turn.number) > 0) AddFetchedSums(dq);
      StoreDq<T>(item, visit.head, visit.tile * kRows + row_ % kRows,
                 kByRows ? 0 : index_ * kBlockRows, dq);
    } else {
      StoreSums(dq, own_sums());
    }
    FenceStores();
    block_.dq_ready[index_].Arrive();
  }

  ATTND_DEVICE void AddFetchedSums(Accumulator<kBlockRows>& dq) {
    block_.sums_ready[index_].Await(fetches_++);
    Accumulator<kBlockRows> sums;
    LoadSums(own_sums(), sums);
    dq.ForEach([&](float& value, int half, int i) { value += sums.at(half, i); });
  }

  ATTND_DEVICE void PinOperands() {
    sm90::Pin(p_);
    sm90::Pin(ds_);
    sm90::Pin(dk_);
    sm90::Pin(dv_);
  }

  ATTND_DEVICE typename Block::KeyTile& k() const { return block_.k[item_ % 2]; }
  ATTND_DEVICE int stage() const { return use_ % Block::kStages; }
  ATTND_DEVICE const typename Block::Step& step() const { return block_.steps[stage()]; }
  ATTND_DEVICE float* own_sums() const { return &block_.buffers.dq[0][0] + row_ * kBlockRows; }

  Block& block_;
  const int index_;
  const sm90::Turns<Block::kConsumers> turns_;
  const int row_;      // This is the warp's first key within an item.
  uint32_t item_ = 0;  // This counts the block's items.
  uint32_t use_ = 0;   // This counts the block's steps, over all items.
  uint32_t fetches_ = 0;

  Operand<T, kRows> p_, ds_;
  Accumulator<Block::kDim> dk_, dv_;
};

}  // namespace attnd::gpu::backward
