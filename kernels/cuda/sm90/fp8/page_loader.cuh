// One warp loads a block's FP8 pages of K, and another those of V.
#pragma once

#include <cstdint>
#include <iterator>

#include "kernels/cuda/sm90/fp8/page_block.cuh"
#include "kernels/cuda/sm90/tile_loader.cuh"

namespace attnd::gpu::sm90::fp8 {

// Starts to copy one scale. If `inside` is false, it writes 0 instead.
ATTND_DEVICE void CopyScale(float& to, const float* from, bool inside) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.b32 outside, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 4, outside; }" ::"r"(SharedAddress(&to)),
      "l"(from), "r"(int{inside})
      : "memory");
}

// Loads every task's pages of K, or of V. The codes come by TMA. One head's scales lie too far
// apart for that, so each lane copies some of them.
template <bool kLoadsK, typename Block>
ATTND_DEVICE void LoadPages(const LaunchPlan& launch, Block& block) {
  constexpr int kKeys = Block::Tiling::kKeys;
  auto& waiting = block.waiting;
  // The next task is asked for this many tiles ahead.
  constexpr int kNoticeTiles = 3;
  if (!launch.segments_on_device())
    PrefetchTensorMap(kLoadsK ? launch.inline_segments[0].k_map : launch.inline_segments[0].v_map);
  const SegmentPlan* acquired = nullptr;
  uint32_t first_use = 0;
  for (uint32_t n = 0; const int steps = Uniform(block.AwaitTask(n)); ++n) {
    const auto& task = block.task(n);
    const SegmentPlan* const plan = UniformPointer(task.plan);
    const CUtensorMap& map = kLoadsK ? plan->k_map : plan->v_map;
    if (plan != acquired && launch.segments_on_device()) AcquireTensorMap(map);
    acquired = plan;
    const InputView scales = kLoadsK ? task.segment.k_scales() : task.segment.v_scales();
    const float* const lane_scales =
        static_cast<const float*>(scales.data) + scales.Offset(0, Lane(), task.kv_head);
    const int head = Uniform(task.kv_head), kv_len = Uniform(task.segment.kv_len);
    const CachePolicy policy(Uniform(task.read_once));
    const int notice_step = Max(0, steps - kNoticeTiles);
    PageWindow window;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (kLoadsK && step == notice_step && ElectLane()) block.demand.Arrive();
      __syncwarp();
      const int key = Uniform(task.KeyAt(step));
      const uint32_t use = first_use + Block::TilesBefore(kLoadsK, step, steps);
      const uint32_t stage = use % std::size(waiting.codes);
      window.Cover(task, key, key + kKeys - 1);
      Barrier& barrier = waiting.ring.AwaitEmpty(use);
      if (ElectLane()) barrier.ArriveExpecting<typename Block::Tiling::Waiting::Codes>();
#pragma unroll 1
      for (int first = 0; first < kKeys; first += kPageTokens) {
        const int page = window.PageOf(key + first), rows = page < 0 ? 0 : kv_len - key - first;
        if (ElectLane()) barrier.Load(waiting.codes[stage], first, map, 0, head, page, policy);
#pragma unroll
        for (int row = 0; row < kPageTokens; row += kWarpSize) {
          CopyScale(waiting.scales[stage][first + row + Lane()],
                    lane_scales + scales.Offset(page, row, 0), row + Lane() < rows);
        }
      }
      barrier.ArriveAfterCopies();
    }
    first_use += 2 * steps;
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace attnd::gpu::sm90::fp8
