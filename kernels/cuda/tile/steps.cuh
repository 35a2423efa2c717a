// This file lists the steps of an item that its mask and its bias leave to do.
#pragma once

#include <cstdint>

#include "kernels/cuda/plan/summary.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu {

struct Step {
  int32_t index;  // This counts among all the steps that the band leaves.
  bool reads_mask = true, reads_bias = true;
};

// A StepArea names the scores that one step computes.
struct StepArea {
  Range heads, rows, keys;
};

// A StepList lists the steps that show some score, and lives in shared memory. Once it is full, all
// later steps are taken, and they read both the mask and the bias.
template <int kCapacity>
class StepList {
 public:
  // One warp lists those of `steps` steps that show a score. area(index) gives a step's StepArea.
  template <typename Area>
  ATTND_DEVICE void Fill(const SegmentPlan& plan, const WorkItem& item, int steps, Area area) {
    if (Lane() == 0) mask_ = plan.mask_summary, bias_ = plan.bias_summary;
    __syncwarp();
    int listed = 0, seen = 0;
    if (mask_.cells != nullptr || bias_.cells != nullptr) {
#pragma unroll 1
      for (; seen < Min(steps, kMaxIndex) && listed + kWarpSize <= kCapacity; seen += kWarpSize) {
        const int index = seen + Lane();
        const uint32_t entry = index < steps ? EntryFor(item, index, area(index)) : kHidden;
        const uint32_t shown = __ballot_sync(kAllLanes, entry != kHidden);
        if (entry != kHidden) entries_[listed + __popc(shown & ((1u << Lane()) - 1))] = entry;
        listed += __popc(shown);
      }
      seen = Min(seen, steps);
    }
    if (Lane() != 0) return;
    listed_ = listed;
    skipped_ = seen - listed;
  }

  // One warp lists those of the item's own steps that show a score.
  ATTND_DEVICE void Fill(const SegmentPlan& plan, const WorkItem& item, int tile_keys) {
    Fill(plan, item, item.steps, [&](int index) {
      const int key = item.TileAt(index) * tile_keys;
      return StepArea{{item.head, item.head + item.pack}, item.rows, {key, key + tile_keys}};
    });
  }

  // Lists the item's own steps as Fill() does. If none is left, the item visits the empty tile.
  ATTND_DEVICE void FillNotEmpty(const SegmentPlan& plan, WorkItem& item, int tile_keys) {
    Fill(plan, item, tile_keys);
    __syncwarp();
    if (Lane() == 0 && skipped_ == item.steps) {
      item.SelectEmptyTile(tile_keys);
      skipped_ = 0;
    }
    __syncwarp();
  }

  ATTND_DEVICE int listed() const { return listed_; }
  ATTND_DEVICE int skipped() const { return skipped_; }

  ATTND_DEVICE Step operator[](int n) const {
    if (n >= listed_) return {n + skipped_};
    const int entry = entries_[n];
    return {entry >> 2, (entry & 1) != 0, (entry & 2) != 0};
  }

 private:
  static constexpr int kMaxIndex = 1 << 14;
  static constexpr uint32_t kHidden = ~0u;

  ATTND_DEVICE uint32_t EntryFor(const WorkItem& item, int index, StepArea area) const {
    const Segment& segment = item.segment;
    const int sequence = item.sequence - segment.sequences.begin;
    const Range rows = {area.rows.begin - segment.rows.begin, area.rows.end - segment.rows.begin};
    const Range keys = {area.keys.begin, Min(area.keys.end, segment.kv_len)};
    if (keys.empty()) return kHidden;
    const uint8_t mask = mask_.Over(sequence, area.heads, rows, keys);
    const uint8_t bias = bias_.Over(sequence, area.heads, rows, keys);
    if ((mask & bias & Summary::kShows) == 0) return kHidden;
    return index << 2 | (mask & Summary::kMatters ? 1 : 0) | (bias & Summary::kMatters ? 2 : 0);
  }

  Summary mask_, bias_;  // With these copies, the warp needs fewer registers.
  int32_t listed_, skipped_;
  uint16_t entries_[kCapacity];
};

// This empty list serves the kernels that take no mask and no bias.
template <>
class StepList<0> {
 public:
  ATTND_DEVICE void FillNotEmpty(const SegmentPlan&, const WorkItem&, int) {}
  ATTND_DEVICE int skipped() const { return 0; }
  ATTND_DEVICE Step operator[](int n) const { return {n}; }
};

}  // namespace attnd::gpu
