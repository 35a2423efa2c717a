// This is the main loop of a block that has one consumer warpgroup.
//
// Such a block waits for memory, or has only a few steps for each item. So its loop is as short as
// can be and overlaps nothing. The other blocks on the multiprocessor fill its pauses.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/step_options.cuh"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/softmax.cuh"

namespace attnd::gpu::sm90 {

template <typename Block>
class LoneConsumer {
 public:
  ATTND_DEVICE LoneConsumer(const LaunchPlan& launch, Block& block)
      : launch_(launch), block_(block), slot_(WarpSlot()), near_(block.NearPartialsOf(slot_)) {}

  ATTND_DEVICE void Run() {
    for (uint32_t n = 0; const int steps = Uniform(block_.AwaitTask(n)); ++n) {
      const Task& task = block_.task(n);
      if (Uniform(task.fold.first)) TakeQueries(task);
      OnlineSoftmax<T> softmax(task.softmax_scale);
      const bool has_slots = Uniform(slot_ < task.slots);
      if (has_slots) StepOptions<Block>::Begin(block_, task, slot_);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++tile_) {
        TakeStep(task, step, has_slots, softmax);
      }
      if (has_slots) {
        SplitEnd<T, Block::kRows, Tiling::kValueDim> end;
        end.Begin(task, slot_, softmax);
        StepOptions<Block>::End(task, out_);
        end.Complete(launch_, task, slot_, out_, near_,
                     {block_.spare_rows[0], slot_ == 0 ? Block::kSpareRows : 0});
      }
      block_.task_ring.Release(n);
    }
  }

 private:
  using T = typename Block::T;
  using Task = typename Block::Task;
  using Tiling = typename Block::Tiling;
  static_assert(Tiling::kQInRegisters);

  ATTND_DEVICE void TakeQueries(const Task& task) {
    const uint32_t use = Uniform(task.q_use);
    block_.q_rings[0].AwaitFull(use);
    block_.q[0][0].LoadScaled(slot_, task.q_factor, q_);
    Pin(q_);
    block_.q_rings[0].Release(use);
  }

  // A warp without slots only takes its part in the products.
  ATTND_DEVICE void TakeStep(const Task& task, int step, bool has_slots,
                             OnlineSoftmax<T>& softmax) {
    Accumulator<Tiling::kKeys> scores;
    block_.k_ring.AwaitFull(tile_);
    BeginProducts();
    MultiplyTransposed(scores, q_, block_.k[tile_ % Tiling::kStages]);
    CommitProducts();
    const StepOptions<Block> options(block_, task, slot_, step, task.unmasked_steps);
    AwaitProducts<0>();
    Pin(scores);
    block_.k_ring.Release(tile_);

    Operand<T, Tiling::kKeys> weights = {};
    if (has_slots) {
      options.Apply(scores);
      if (options.skips_stripes() || !softmax.TryAbsorb(scores, weights)) {
        const RowPair factors = softmax.Absorb(scores, weights, options.shown_stripes());
        if (step > 0 && AnyShrinks(factors)) out_.ScaleRows(factors);
      }
      options.Drop(weights);
    }

    block_.v_ring.AwaitFull(tile_);
    Pin(out_);
    Pin(weights);
    BeginProducts();
    Multiply(out_, weights, block_.v[tile_ % Tiling::kStages], step > 0);
    CommitProducts();
    AwaitProducts<0>();
    Pin(out_);
    Pin(weights);
    block_.v_ring.Release(tile_);
  }

  const LaunchPlan& launch_;
  Block& block_;
  const int slot_;     // This is the warp's first slot within an item.
  uint32_t tile_ = 0;  // This counts the block's tiles, over all tasks.
  typename Block::Near near_;
  Operand<T, Tiling::kHeadDim> q_;
  Accumulator<Tiling::kValueDim> out_;
};

}  // namespace attnd::gpu::sm90
