// An averager multiplies each tile's weights by its half of V, and so holds that half of out.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/wide/block.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/epilogue.cuh"
#include "kernels/cuda/tile/scores.cuh"

namespace attnd::gpu::sm90::wide {

template <typename Block>
class Averager {
 public:
  ATTND_DEVICE Averager(const LaunchPlan& launch, Block& block)
      : launch_(launch), block_(block), half_(Uniform(OwnPart<kHalves>())), slot_(WarpSlot()) {}

  ATTND_DEVICE void Run() {
    uint32_t tile = 0, panels = 0;
    for (uint32_t n = 0; const int steps = Uniform(block_.AwaitTask(n)); ++n) {
      const auto& task = block_.task(n);
      const PanelOrder order(task, steps, panels);
      panels = order.end();
      // Where v has only one panel, the right averager just keeps count.
      const bool has_values = order.HasValues(half_);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++tile) {
        block_.stage(tile).inputs[half_].Await(Block::PhaseOf(tile));
        if (has_values) AddValues(tile, order.Values(step, half_), step > 0);
        // TMA will read what the last split stored. By now, waiting for those stores costs little.
        if (step == 0 && !task.fold.first) ptx::fence_proxy_async(ptx::space_global);
        if (step + 1 < steps) block_.stage(tile).done.Arrive();
      }
      auto& last = block_.stage(tile - 1);
      Denominator rows[] = {last.denominators[LanePair()][0], last.denominators[LanePair()][1]};
      last.done.Arrive();
      if constexpr (Block::kVariant == Variant::kGeneral) {
        if (task.needs & Needs::kDropout) ScaleKeptWeights(task, out_);
      }
      FoldPartials(task, order, rows);
      if (has_values) End().Store(launch_, task, slot_, rows, out_);
      block_.task_ring.Release(n);
    }
  }

 private:
  using T = typename Block::T;
  using End = SplitEnd<T, Block::kRows, kPanelColumns, kHalves>;

  // Adds one tile's P V to out, or overwrites out with it. Then frees the panel of V.
  ATTND_DEVICE void AddValues(uint32_t tile, uint32_t panel, bool accumulate) {
    const RowPair factors = block_.stage(tile).factors[LanePair()];
    if (accumulate && AnyShrinks(factors)) out_.ScaleRows(factors);
    const MatrixDescriptor weights(block_.slab(tile));
    Pin(out_);
    BeginProducts();
    // ptxas allows no product that needs more registers than a thread has at the launch. So one
    // product can't span the panel.
    constexpr int kColumns = kPanelColumns / 2;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      auto& out = reinterpret_cast<Accumulator<kColumns>*>(&out_)[part];
      const MatrixDescriptor values(block_.panel(panel), 0, part * kColumns / kSlabColumns);
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        Wgmma<kColumns>::Issue<T, true>(out, weights.At(32 * block),
                                        values.At(16 * block * Block::Panel::kRowBytes),
                                        accumulate || block > 0);
      }
    }
    CommitProducts();
    AwaitProducts<0>();
    Pin(out_);
    block_.ReleasePanel(panel);
  }

  // Folds in the partial results that the loader brings from the stack. All warps wait for each
  // panel, though it is meant for only one warp of each averager.
  ATTND_DEVICE void FoldPartials(const WorkItem& item, const PanelOrder& order,
                                 Denominator (&rows)[2]) {
    const int slots = Uniform(item.slots);
#pragma unroll 1
    for (int n = 0, slot = 0; n < order.partials(); ++n, ++partials_) {
      block_.loaded_partials[partials_ % Block::kPanels].Await(partials_ / Block::kPanels);
      if (slot == slot_ && order.HasValues(half_)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          typename End::Stacked(block_.partials(order.Partial(n)), LaneRow(half))
              .FoldInto(rows[half], out_, half);
        }
      }
      block_.ReleasePartials(order.Partial(n));
      slot = slot + kFragmentRows < slots ? slot + kFragmentRows : 0;
    }
  }

  const LaunchPlan& launch_;
  Block& block_;
  const int half_, slot_;
  uint32_t partials_ = 0;  // This counts the block's panels of partial results.
  Accumulator<kPanelColumns> out_;
};

}  // namespace attnd::gpu::sm90::wide
