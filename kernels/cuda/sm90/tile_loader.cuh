// One warp loads a block's tiles of K, and another its tiles of V.
//
// Each instruction of these warps delays a consumer on the same scheduler, and each that follows
// the wait for a buffer delays the load too. So all that can be is worked out once for each task,
// in uniform registers.
#pragma once

#include <cstdint>

#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/block.cuh"

namespace attnd::gpu::sm90 {

// A PageWindow holds 32 adjacent entries of a sequence's page table, one in each lane.
class PageWindow {
 public:
  // Makes the window cover the keys from `key` to `last_key`. They never go backwards.
  ATTND_DEVICE void Cover(const WorkItem& item, uint32_t key, uint32_t last_key) {
    if (last_key / kPageTokens < end_) return;
    end_ = key / kPageTokens + kWarpSize;
    const uint32_t own = key / kPageTokens + Lane();
    const uint32_t pages = CeilDiv<uint32_t>(item.segment.kv_len, kPageTokens);
    const int32_t* const entry = item.segment.page_table.RowOf(item.sequence) + own;
    page_ = own < pages ? __ldg(entry) : -1;
    // The next window's entries would otherwise queue behind the tiles.
    if (own + kWarpSize < pages) asm volatile("prefetch.global.L1 [%0];" ::"l"(entry + kWarpSize));
  }

  // Returns the key's page, or -1 past the sequence's last page. A shuffle takes its lane modulo
  // 32, so counting from the window's end is the same as counting from its start.
  ATTND_DEVICE int PageOf(uint32_t key) const {
    return Uniform(__shfl_sync(kAllLanes, page_, key / kPageTokens - end_));
  }

 private:
  uint32_t end_ = 0;
  int page_ = -1;
};

// Brings the start of the first segment's page table into the L2 cache, while the scheduler
// describes its first task. One warpgroup of each block calls this.
ATTND_DEVICE void FetchPageTable(const LaunchPlan& launch) {
  const Segment& segment = launch.inline_segments[0].segment;
  const PageTable& table = segment.page_table;
  if (table.pages == nullptr) return;
  const int64_t entries =
      (segment.sequences.size() - 1) * table.batch_stride + CeilDiv(segment.kv_len, kPageTokens);
  constexpr int kSectorEntries = 32 / sizeof(int32_t);
  const int entry = threadIdx.x % kWarpgroupSize * kSectorEntries;
  const volatile int32_t* const first = table.RowOf(segment.sequences.begin);
  // The hardware may drop a prefetch, but not a load.
  [[maybe_unused]] const int32_t page = entry < entries ? first[entry] : 0;
}

template <typename T>
ATTND_DEVICE const T* UniformPointer(const T* pointer) {
  return reinterpret_cast<const T*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), 0));
}

// Loads every task's tiles of K, or of V. The loader of K runs ahead, and asks for the next task.
template <bool kLoadsK, typename Block, int kStages, typename Tile>
ATTND_DEVICE void LoadTiles(const LaunchPlan& launch, Block& block, Ring<kStages>& ring,
                            Tile (&stages)[kStages]) {
  constexpr int kKeys = Block::Tiling::kKeys, kBoxKeys = PagedBoxKeys(kKeys);
  // The next task is asked for this many tiles ahead. That covers the claim, the look-up and the
  // load of q.
  constexpr int kNoticeTiles = Block::Tiling::kConsumers > 1 && kKeys <= 64 ? 6 : 3;
  if (!launch.segments_on_device())
    PrefetchTensorMap(kLoadsK ? launch.inline_segments[0].k_map : launch.inline_segments[0].v_map);
  const SegmentPlan* acquired = nullptr;
  uint32_t use = 0;
  for (uint32_t n = 0; const int steps = Uniform(block.AwaitTask(n)); ++n) {
    const auto& task = block.task(n);
    const SegmentPlan* const plan = UniformPointer(task.plan);
    const CUtensorMap& map = kLoadsK ? plan->k_map : plan->v_map;
    const bool paged = Uniform(task.segment.page_table.pages != nullptr);
    if (plan != acquired && launch.segments_on_device()) {
      AcquireTensorMap(map);
      if (!kLoadsK && paged) AcquireTensorMap(plan->last_v_map);
    }
    acquired = plan;
    const int head = Uniform(task.kv_head), sequence = Uniform(task.sequence);
    const uint32_t kv_len = Uniform(task.segment.kv_len);
    const bool paced = Uniform(task.paced);
    const CachePolicy policy(Uniform(task.read_once));
    const int notice_step = Max(0, steps - kNoticeTiles);
    PageWindow window;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++use) {
      const uint32_t key = Uniform(task.KeyAt(step));
      Tile& tile = stages[use % kStages];
      if (kLoadsK && step == notice_step && ElectLane()) block.demand.Arrive();
      __syncwarp();
      if (paced && use > 0) ring.AwaitFull(use - 1);
      if (!paged) {
        Barrier& barrier = ring.AwaitEmpty(use);
        if (ElectLane()) {
          barrier.ArriveExpecting<Tile>();
          barrier.Load(tile, 0, map, key, head, sequence, policy);
        }
        continue;
      }
      window.Cover(task, key, key + kKeys - 1);
      Barrier& barrier = ring.AwaitEmpty(use);
      if (ElectLane()) barrier.ArriveExpecting<Tile>();
      // More copies of this loop's body would not fit the warp's registers.
      constexpr int kCopies = kBoxKeys == kPageTokens ? 2 : 1;
#pragma unroll kCopies
      for (int row = 0; row < kKeys; row += kBoxKeys) {
        const int page = window.PageOf(key + row);
        const int token = kBoxKeys == kPageTokens ? 0 : (key + row) % kPageTokens;
        // A weight of 0 would not cancel a NaN in the unused rows of V's last page, so that page is
        // read through a map that ends with the sequence.
        const bool last = !kLoadsK && key + row + kBoxKeys > kv_len;
        if (ElectLane())
          barrier.Load(tile, row, last ? plan->last_v_map : map, token, head, page, policy);
      }
    }
  }
}

}  // namespace attnd::gpu::sm90
