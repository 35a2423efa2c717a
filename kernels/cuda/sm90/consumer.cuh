// A consumer warpgroup runs the main loop over its 64 slots of each task.
//
// The loop is a pipeline that runs on from one task into the next. Each step starts q k^T for one
// tile together with P V for the tile before, and then turns the new scores into weights while the
// tensor cores serve another warpgroup.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/step_options.cuh"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/softmax.cuh"

namespace attnd::gpu::sm90 {

template <typename Block>
class Consumer {
 public:
  ATTND_DEVICE Consumer(const LaunchPlan& launch, Block& block, int index)
      : launch_(launch),
        block_(block),
        index_(index),
        turns_(index),
        slot_(WarpSlot()),
        near_(block.NearPartialsOf(slot_)) {}

  ATTND_DEVICE void Run() {
    for (;; ++task_) {
      if (task_ >= 2) block_.task_ring.Release(task_ - 2);
      const int steps = Uniform(block_.AwaitTask(task_));
      own_steps_ = 0;
      if (steps > 0) BeginTask();
      if (own_steps_ > 0) FirstStep();
#pragma unroll 1
      for (int step = 1; step < own_steps_; ++step) LaterStep(step);
      if (own_steps_ == steps && steps > 0) continue;

      // This warpgroup has nothing more to start for now, and must not sit on a V buffer.
      if (pending_) Drain(block_.task(own_steps_ > 0 ? task_ : task_ - 1));
      if (steps == 0) return;
#pragma unroll 1
      for (int step = own_steps_; step < steps; ++step) SkipTile();
    }
  }

 private:
  using T = typename Block::T;
  using Task = typename Block::Task;
  using Tiling = typename Block::Tiling;
  using End = SplitEnd<T, Block::kRows, Tiling::kValueDim>;

  // Readies q at the start of an item.
  ATTND_DEVICE void BeginTask() {
    const Task& task = block_.task(task_);
    own_steps_ = Uniform(task.own_steps[index_]);
    unmasked_steps_ = task.unmasked_steps;
    q_use_ = Uniform(task.q_use);
    StepOptions<Block>::Begin(block_, task, slot_);
    if (!Uniform(task.fold.first)) return;
    const int row = slot_ % kWarpgroupRows;
    block_.q_rings[index_].AwaitFull(q_use_);
    if constexpr (Tiling::kQInRegisters) {
      SharedQ().LoadScaled(row, task.q_factor, q_);
      Pin(q_);
    } else if (own_steps_ > 0) {
      if (task.q_factor != 1) SharedQ().ScaleRows(row, task.q_factor);
      ptx::fence_proxy_async(ptx::space_shared);
      SyncWarpgroup(index_);
    }
    if (Tiling::kQInRegisters || own_steps_ == 0) block_.q_rings[index_].Release(q_use_);
  }

  ATTND_DEVICE auto& SharedQ() { return block_.q[q_use_ % Tiling::kQStages][index_]; }

  // Takes a task's first step. It also completes the previous task, whose last P V hides this
  // tile's longer softmax.
  ATTND_DEVICE void FirstStep() {
    const Task& previous = block_.task(task_ - 1);
    End end;
    StartScores();
    if (pending_) {
      StartValues();
      turns_.Pass();
      end.Begin(previous, slot_, softmax_);
      AwaitProducts<1>();
    } else {
      turns_.Pass();
      AwaitProducts<0>();
    }
    ReleaseKeys(0);
    const Task& task = block_.task(task_);
    const StepOptions<Block> options(block_, task, slot_, 0, unmasked_steps_);
    options.ApplyToAll(scores_);
    softmax_ = OnlineSoftmax<T>(task.softmax_scale);
    softmax_.Absorb(scores_, scores_);
    Pin(scores_);
    if (pending_) AwaitValues();
    AwaitProducts<0>();  // Nothing is running, but ptxas cannot see that the two branches agree.
    Pin(weights_);
    weights_.Round(scores_);
    options.Drop(weights_);
    Pin(weights_);
    if (pending_) {
      StepOptions<Block>::End(previous, out_);
      end.Complete(launch_, previous, slot_, out_, near_);
    }
    pending_ = true;
    accumulate_ = false;
    ++tile_;
  }

  ATTND_DEVICE void LaterStep(int step) {
    StartScores();
    StartValues();
    turns_.Pass();
    const StepOptions<Block> options(block_, block_.task(task_), slot_, step, unmasked_steps_);
    AwaitProducts<1>();
    ReleaseKeys(step);
    options.Apply(scores_);
    AwaitValues();
    if (options.skips_stripes() || !softmax_.TryAbsorb(scores_, weights_)) {
      const RowPair factors = softmax_.Absorb(scores_, weights_, options.shown_stripes());
      if (AnyShrinks(factors)) out_.ScaleRows(factors);
    }
    options.Drop(weights_);
    accumulate_ = true;
    ++tile_;
  }

  // Frees the tile of K once q k^T is complete. After an item's last step, it also frees q.
  ATTND_DEVICE void ReleaseKeys(int step) {
    Pin(scores_);
    block_.k_ring.Release(tile_);
    if (!Tiling::kQInRegisters && step + 1 == own_steps_ && block_.task(task_).fold.last)
      block_.q_rings[index_].Release(q_use_);
  }

  ATTND_DEVICE void Drain(const Task& task) {
    End end;
    StartValues();
    end.Begin(task, slot_, softmax_);
    AwaitValues();
    StepOptions<Block>::End(task, out_);
    end.Complete(launch_, task, slot_, out_, near_);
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
      MultiplyTransposed(scores_, SharedQ(), k);
    }
    CommitProducts();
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

  const LaunchPlan& launch_;
  Block& block_;
  const int index_;
  const Turns<Tiling::kConsumers> turns_;  // Each tile takes a turn, even a skipped one.
  const int slot_;                         // This is the warp's first slot within an item.
  uint32_t task_ = 0;                      // This counts the block's tasks.
  uint32_t tile_ = 0;                      // This counts the block's tiles, over all tasks.
  uint32_t q_use_ = 0;
  int own_steps_ = 0;
  Range unmasked_steps_;

  typename Block::Near near_;
  Operand<T, Tiling::kHeadDim> q_;
  Accumulator<Tiling::kKeys> scores_;
  OnlineSoftmax<T> softmax_;
  Operand<T, Tiling::kKeys> weights_;
  // If this is set, weights_ belong to the tile before tile_, and are not yet in out_.
  bool pending_ = false;
  // This is false if that tile is its task's first, which overwrites out_.
  bool accumulate_ = false;
  Accumulator<Tiling::kValueDim> out_;
};

}  // namespace attnd::gpu::sm90
