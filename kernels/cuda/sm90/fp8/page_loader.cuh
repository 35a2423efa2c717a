// One warp loads a block's FP8 pages of K, and another those of V.
#pragma once

#include <cstdint>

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
// apart for that, so each lane copies two of them.
template <bool kLoadsK, typename Block>
ATTND_DEVICE void LoadPages(const LaunchPlan& launch, Block& block,
                            typename Block::Tiling::Pages& pages) {
  using Tiling = typename Block::Tiling;
  // The next task is asked for this many tiles ahead.
  constexpr int kNoticeTiles = 3;
  if (!launch.segments_on_device())
    PrefetchTensorMap(kLoadsK ? launch.inline_segments[0].k_map : launch.inline_segments[0].v_map);
  const SegmentPlan* acquired = nullptr;
  uint32_t use = 0;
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
      const int first = Uniform(task.KeyAt(step));
      window.Cover(task, first, first + Tiling::kKeys - 1);
#pragma unroll 1
      for (int key = first; key < first + Tiling::kKeys; key += kPageTokens, ++use) {
        const int page = window.PageOf(key), stage = use % Tiling::kPageStages;
        const int rows = page < 0 ? 0 : kv_len - key;
        const float* const from = lane_scales + page * scales.batch_stride;
        Barrier& barrier = pages.ring.AwaitEmpty(use);
        if (ElectLane()) {
          barrier.ArriveExpecting<PageCodes<Tiling::kHeadDim>>();
          barrier.Load(pages.codes[stage], 0, map, 0, head, page, policy);
        }
#pragma unroll
        for (int row = 0; row < kPageTokens; row += kWarpSize) {
          CopyScale(pages.scales[stage][row + Lane()], from + row * scales.token_stride,
                    row + Lane() < rows);
        }
        barrier.ArriveAfterCopies();
      }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace attnd::gpu::sm90::fp8
