// One warp of the producer loads the panels of K and V. Another brings q into the L2 cache.
#pragma once

#include <cstdint>

#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/tile_loader.cuh"
#include "kernels/cuda/sm90/wide/block.cuh"

namespace attnd::gpu::sm90::wide {

// A TileSource says where TMA finds one tile of K or V.
struct TileSource {
  const CUtensorMap* map;
  int token, sequence;  // Over pages, the page stands for the sequence.
};

// Starts to bring one box of the map into the L2 cache.
ATTND_DEVICE void PrefetchBox(const CUtensorMap& map, int column, int token, int head, int sequence,
                              CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(column), "r"(token), "r"(head), "r"(sequence), "l"(policy.bits));
}

// A TaskLoader loads the tiles of one task.
template <typename Block>
class TaskLoader {
 public:
  ATTND_DEVICE TaskLoader(Block& block, const typename Block::Task& task, const PanelOrder& order)
      : block_(block),
        task_(task),
        order_(order),
        plan_(*UniformPointer(task.plan)),
        head_(Uniform(task.kv_head)),
        policy_(Uniform(task.read_once)) {}

  // The task's first tile is the block's tile number `tile`.
  ATTND_DEVICE void Run(uint32_t tile, int steps) {
    // The next task is asked for this many tiles ahead, which covers the claim and the look-up.
    constexpr int kNoticeTiles = 2;
    const bool paged = Uniform(task_.segment.page_table.pages != nullptr);
    const int sequence = Uniform(task_.sequence), kv_len = Uniform(task_.segment.kv_len);
    PageWindow window;
    TileSource values = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++tile) {
      if (step == Max(0, steps - kNoticeTiles) && ElectLane()) block_.demand.Arrive();
      __syncwarp();
      const int key = Uniform(task_.KeyAt(step));
      if (paged) window.Cover(task_, key, key + kKeys - 1);
      // A weight of 0 would not cancel a NaN in the unused rows of the last page. So the values of
      // that page are read through a map that ends with the sequence.
      const bool cut = paged && key + kKeys > kv_len;
      const TileSource keys = {cut && order_.shared() ? &plan_.last_v_map : &plan_.k_map,
                               paged ? 0 : key, paged ? window.PageOf(key) : sequence};
      block_.stage(tile).done.Await(Block::PhaseOf(tile) - 1);
      LoadKeys(tile, step, keys);
      if (step > 0) LoadValues(tile - 1, step - 1, 1, values);
      values = {cut ? &plan_.last_v_map : &plan_.v_map, keys.token, keys.sequence};
      LoadValues(tile, step, 0, values);
    }
    LoadValues(tile - 1, steps - 1, 1, values);
  }

 private:
  static constexpr int kSlabBytes = sizeof(typename Block::Slab);
  static_assert(kKeys == kPageTokens);

  ATTND_DEVICE void LoadKeys(uint32_t tile, int step, const TileSource& source) {
    auto& barriers = block_.stage(tile).keys;
    const int slabs = order_.key_slabs();
    const bool has_tail = slabs > kTailSlab;
    Expect(barriers[0], kPanelSlabs + has_tail);
    if (has_tail && ElectLane())
      LoadSlab(barriers[0], block_.slab(tile).chunks[0], source, kTailSlab);
    LoadPanel(barriers[0], order_.Keys(step, 0), source, 0, slabs);
    // The right panel's buffer comes free too late to wait for device memory.
    __syncwarp();
    if (ElectLane()) {
#pragma unroll
      for (int slab = kPanelSlabs; slab < kTailSlab; ++slab) {
        if (slab < slabs)
          PrefetchBox(*source.map, slab * kSlabColumns, source.token, head_, source.sequence,
                      policy_);
      }
    }
    Expect(barriers[1], slabs - kPanelSlabs - has_tail);
    LoadPanel(barriers[1], order_.Keys(step, 1), source, 1, slabs);
  }

  ATTND_DEVICE void LoadValues(uint32_t tile, int step, int half, const TileSource& source) {
    Barrier& barrier = block_.stage(tile).inputs[half];
    if (order_.shared() || !order_.HasValues(half)) return Expect(barrier, 0);
    Expect(barrier, Min(kPanelSlabs, order_.value_slabs() - half * kPanelSlabs));
    LoadPanel(barrier, order_.Values(step, half), source, half, order_.value_slabs());
  }

  ATTND_DEVICE static void Expect(Barrier& barrier, int slabs) {
    __syncwarp();
    if (ElectLane()) barrier.ArriveExpectingBytes(slabs * kSlabBytes);
    __syncwarp();
  }

  // Fills the block's n-th panel with one half of a tile that has `slabs` slabs.
  ATTND_DEVICE void LoadPanel(Barrier& barrier, uint32_t n, const TileSource& source, int half,
                              int slabs) {
    __syncwarp();
    block_.AwaitFreePanel(n);
    if (!ElectLane()) return;
#pragma unroll
    for (int i = 0; i < kPanelSlabs; ++i) {
      if (const int slab = half * kPanelSlabs + i; slab < slabs)
        LoadSlab(barrier, block_.panel(n).chunks[i], source, slab);
    }
  }

  ATTND_DEVICE void LoadSlab(Barrier& barrier, uint4* to, const TileSource& source, int slab) {
    barrier.LoadBox(to, *source.map, slab * kSlabColumns, source.token, head_, source.sequence,
                    policy_);
  }

  Block& block_;
  const typename Block::Task& task_;
  const PanelOrder& order_;
  const SegmentPlan& plan_;
  const int head_;
  const CachePolicy policy_;
};

// Loads the partial results that a task folds in. The task's first tile is number `tile`, and
// `loads` counts the block's loads of this kind.
template <typename Block>
ATTND_DEVICE void LoadPartials(const LaunchPlan& launch, Block& block, const WorkItem& item,
                               const PanelOrder& order, uint32_t tile, int steps, uint32_t& loads) {
  if (order.partials() == 0) return;
  // Once the averagers are done with that tile, their stores of the earlier splits are visible. A
  // longer task has waited for that already.
  __syncwarp();
  if (steps <= Block::kStages) block.stage(tile).done.Await(Block::PhaseOf(tile));
  const float* const stack = launch.stacks + int64_t{launch.stack_floats} * blockIdx.x;
  const int rows = Uniform(CeilDiv(item.slots, kStackGroupRows) * kStackGroupRows);
  uint32_t panel = order.Partial(0);
#pragma unroll 1
  for (uint32_t folds = Uniform(item.fold.folds); folds != 0; folds &= folds - 1) {
#pragma unroll 1
    for (int row = 0; row < rows; row += kFragmentRows, ++panel, ++loads) {
      __syncwarp();
      block.AwaitFreePanel(panel);
      if (!ElectLane()) continue;
      const uint32_t bytes = Min(rows - row, kFragmentRows) * Block::kRowFloats * sizeof(float);
      Barrier& barrier = block.loaded_partials[loads % Block::kPanels];
      barrier.ArriveExpectingBytes(bytes);
      barrier.Load(block.partials(panel),
                   stack + (TrailingZeros(folds) * Block::kRows + row) * Block::kRowFloats, bytes,
                   CachePolicy(/*evict_first=*/true));
    }
  }
}

template <typename Block>
ATTND_DEVICE void LoadPanels(const LaunchPlan& launch, Block& block) {
  if (!launch.segments_on_device()) PrefetchTensorMap(launch.inline_segments[0].k_map);
  const SegmentPlan* acquired = nullptr;
  uint32_t tiles = 0, panels = 0, partials = 0;
  for (uint32_t n = 0; const int steps = Uniform(block.AwaitTask(n)); ++n) {
    const auto& task = block.task(n);
    const SegmentPlan* const plan = UniformPointer(task.plan);
    if (plan != acquired && launch.segments_on_device()) {
      AcquireTensorMap(plan->k_map);
      AcquireTensorMap(plan->v_map);
      if (Uniform(task.segment.page_table.pages != nullptr)) AcquireTensorMap(plan->last_v_map);
    }
    acquired = plan;
    const PanelOrder order(task, steps, panels);
    TaskLoader<Block>(block, task, order).Run(tiles, steps);
    LoadPartials(launch, block, task, order, tiles, steps, partials);
    tiles += steps;
    panels = order.end();
    block.task_ring.Release(n);
  }
}

// The scorer reads an item's q itself, and can't start before it is done with the last item's.
template <typename Block>
ATTND_DEVICE void PrefetchQueries(Block& block) {
  for (uint32_t n = 0; block.AwaitTask(n) > 0; ++n) {
    const auto& task = block.task(n);
#pragma unroll 1
    for (int slot = Lane(); task.fold.first && slot < task.slots; slot += kWarpSize) {
      const auto* const row = task.template QueryRow<typename Block::T>(slot);
#pragma unroll 1
      for (int column = 0; column < task.segment.head_dim; column += kSlabColumns)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
    }
    __syncwarp();
    block.task_ring.Release(n);
  }
}

}  // namespace attnd::gpu::sm90::wide
