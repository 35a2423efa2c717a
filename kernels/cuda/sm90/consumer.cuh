// A consumer warpgroup: the main loop over its 64 rows of each item.
//
// The loop is a pipeline that runs on from one item into the next. Each step starts q k^T for one
// tile together with P V for the tile before, and then turns the new scores into weights while the
// tensor cores serve another warpgroup.
#pragma once

#include <cstdint>

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/scores.cuh"
#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/softmax.cuh"

namespace attnd::gpu::sm90 {

template <typename Block>
class Consumer {
 public:
  ATTND_DEVICE Consumer(Block& block, int index)
      : block_(block),
        index_(index),
        turns_(index),
        row_(Uniform(threadIdx.x / kWarpSize - 4) * kFragmentRows) {}

  ATTND_DEVICE void Run() {
    for (;; ++item_) {
      const int steps = Uniform(block_.AwaitItem(item_));
      own_steps_ = 0;
      if (steps > 0) BeginItem();
      if (own_steps_ > 0) FirstStep();
#pragma unroll 1
      for (int step = 1; step < own_steps_; ++step) LaterStep(step);
      if (own_steps_ == steps && steps > 0) continue;

      // This warpgroup has nothing more to start for now, and must not sit on a V buffer.
      if (pending_) Drain(block_.items[own_steps_ > 0 ? item_ : item_ - 1]);
      if (steps == 0) return;
#pragma unroll 1
      for (int step = own_steps_; step < steps; ++step) SkipTile();
    }
  }

 private:
  using T = typename Block::T;
  using Tiling = typename Block::Tiling;

  // Finds the steps that matter to this warpgroup's rows, and readies q.
  ATTND_DEVICE void BeginItem() {
    const WorkItem& item = block_.items[item_];
    own_steps_ = Uniform(item.StepsFor(index_ * kWarpgroupRows, kWarpgroupRows, Tiling::kKeys));
    unmasked_steps_ = item.UnmaskedSteps();
    const int row = row_ % kWarpgroupRows;
    block_.q_rings[index_].AwaitFull(item_);
    if constexpr (Tiling::kQInRegisters) {
      block_.q[index_].LoadScaled(row, item.q_factor, q_);
      Pin(q_);
    } else if (own_steps_ > 0 && item.q_factor != 1) {
      block_.q[index_].ScaleRows(row, item.q_factor);
      ptx::fence_proxy_async(ptx::space_shared);
      SyncWarpgroup(index_);
    }
    if (Tiling::kQInRegisters || own_steps_ == 0) block_.q_rings[index_].Release(item_);
  }

  // Also completes the previous item. Both its last P V and its lse hide this tile's longer
  // softmax.
  ATTND_DEVICE void FirstStep() {
    const WorkItem& previous = block_.items[item_ - 1];
    RowPair factors = {};
    StartScores();
    if (pending_) {
      factors = FinishSoftmax(previous);
      StartValues();
      turns_.Pass();
      AwaitProducts<1>();
    } else {
      turns_.Pass();
      AwaitProducts<0>();
    }
    TakeScores(0);
    softmax_ = OnlineSoftmax(SoftmaxScale<Block::kVariant>(block_.items[item_]));
    softmax_.Absorb(scores_);
    Pin(scores_);
    if (pending_) {
      AwaitValues();
      StoreOutput<T>(previous, row_, out_, factors);
    }
    AwaitProducts<0>();  // Nothing is running, but ptxas cannot see that the two branches agree.
    Pin(weights_);
    weights_.Round(scores_);
    pending_ = true;
    accumulate_ = false;
    ++tile_;
  }

  ATTND_DEVICE void LaterStep(int step) {
    StartScores();
    StartValues();
    turns_.Pass();
    AwaitProducts<1>();
    TakeScores(step);
    AwaitValues();
    if (!softmax_.TryAbsorb(scores_, weights_)) {
      out_.ScaleRows(softmax_.Absorb(scores_));
      weights_.Round(scores_);
    }
    accumulate_ = true;
    ++tile_;
  }

  ATTND_DEVICE void Drain(const WorkItem& item) {
    StartValues();
    const RowPair factors = FinishSoftmax(item);
    AwaitValues();
    StoreOutput<T>(item, row_, out_, factors);
    pending_ = false;
  }

  ATTND_DEVICE void SkipTile() {
    turns_.Await();
    turns_.Pass();
    block_.k_ring.AwaitFull(tile_);
    block_.k_ring.Release(tile_);
    block_.v_ring.AwaitFull(tile_);
    block_.v_ring.Release(tile_++);
  }

  ATTND_DEVICE void StartScores() {
    const auto& k = block_.k[tile_ % Tiling::kStages];
    block_.k_ring.AwaitFull(tile_);
    turns_.Await();
    BeginProducts();
    if constexpr (Tiling::kQInRegisters) {
      MultiplyTransposed(scores_, q_, k);
    } else {
      MultiplyTransposed(scores_, block_.q[index_], k);
    }
    CommitProducts();
  }

  // q k^T is complete.
  ATTND_DEVICE void TakeScores(int step) {
    Pin(scores_);
    block_.k_ring.Release(tile_);
    if (!Tiling::kQInRegisters && step + 1 == own_steps_) block_.q_rings[index_].Release(item_);
    FinishScores<Block::kVariant>(block_.items[item_], row_, step, !unmasked_steps_.contains(step),
                                  scores_);
  }

  ATTND_DEVICE void StartValues() {
    block_.v_ring.AwaitFull(tile_ - 1);
    Pin(out_);
    Pin(weights_);
    BeginProducts();
    Multiply(out_, weights_, block_.v[(tile_ - 1) % Tiling::kStages], accumulate_);
    CommitProducts();
  }

  ATTND_DEVICE void AwaitValues() {
    AwaitProducts<0>();
    Pin(out_);
    Pin(weights_);
    block_.v_ring.Release(tile_ - 1);
  }

  // Writes lse, and returns the factors that normalize out_.
  ATTND_DEVICE RowPair FinishSoftmax(const WorkItem& item) {
    const OnlineSoftmax::Result result =
        softmax_.Finish(SoftmaxScale<Block::kVariant>(item), item.sink);
    StoreLse(item, row_, result.lse);
    return result.factors;
  }

  Block& block_;
  const int index_;
  const Turns<Tiling::kConsumers> turns_;  // One for each tile, skipped ones too.
  const int row_;                          // This warp's first row within an item.
  uint32_t item_ = 0;                      // Counts the block's items.
  uint32_t tile_ = 0;                      // Counts the block's tiles, over all items.
  int own_steps_ = 0;
  Range unmasked_steps_;

  Operand<T, Tiling::kHeadDim> q_;
  Accumulator<Tiling::kKeys> scores_;
  OnlineSoftmax softmax_;
  Operand<T, Tiling::kKeys> weights_;
  bool pending_ = false;     // weights_ are those of the tile before tile_, and not yet in out_.
  bool accumulate_ = false;  // That tile is not its item's first, which overwrites out_.
  Accumulator<Tiling::kValueDim> out_;
};

}  // namespace attnd::gpu::sm90
