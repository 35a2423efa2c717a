// A Task is the piece of a segment that one thread computes. A Workspace lays out the memory that
// the thread needs for it.
//
// A *slot* is one row of q under one head. The query heads that share a KV head are a *group*, and
// their slots are interleaved into one list: slot s is row s / group under the group's head
// s % group. So K and V are read once for the whole group, and a few rows of many heads still fill
// a vector.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attnd/kernels/band.h"
#include "attnd/kernels/segment.h"

namespace attnd::cpu {

// This is a multiple of every instruction set's kPanelSlots. So cutting a segment into parts never
// divides a Panel, which is the run of slots that the kernel computes at once.
inline constexpr int kTileRows = 64;
// This is a multiple of the six rows that a matrix product takes at once. It is small enough that a
// tile's scores stay in L1 beside a panel of Q.
inline constexpr int kTileKeys = 96;
inline constexpr int kMaxTaskSlots = 512;
inline constexpr int kCacheLineFloats = 16;

inline int GroupSize(const Segment& segment) { return segment.heads / segment.kv_heads; }

inline int64_t SlotCount(const Segment& segment) {
  return int64_t{segment.q_len} * GroupSize(segment);
}

struct Task {
  const Segment* segment = nullptr;
  int32_t sequence = 0;
  int32_t kv_head = 0;
  int64_t first_slot = 0;  // A multiple of kTileRows.
  int32_t slots = 0;
  // The visited key tiles are cut into `splits` equal shares, and the task takes share `split`. If
  // there are several shares, the task leaves its result in `partial`, to be merged.
  int32_t split = 0;
  int32_t splits = 1;
  float* partial = nullptr;
  // With key indices, a tile is gathered: its key n is then key gathered[n] of the sequence.
  const int32_t* gathered = nullptr;

  int32_t Row(int slot) const {
    return static_cast<int32_t>((first_slot + slot) / GroupSize(*segment));
  }
  Range Rows() const { return {Row(0), Row(slots - 1) + 1}; }
  int32_t Head(int slot) const {
    const int group = GroupSize(*segment);
    return kv_head * group + static_cast<int32_t>((first_slot + slot) % group);
  }
};

// A partial result holds, for each slot, the softmax's numerator, then its maximum and its sum.
inline int PartialFloatsPerSlot(const Segment& segment) { return segment.value_dim + 2; }

// A Workspace says where a thread keeps its float32 tiles. Each place is an offset into the
// thread's memory, and starts on a cache line.
struct Workspace {
  // Q and the numerators of one task take at most this much, so that they stay in L2.
  static constexpr int kTaskFloats = 128 * 1024;

  static constexpr int Padded(int dim) { return CeilDiv(dim, kCacheLineFloats) * kCacheLineFloats; }

  // Of rows of bfloat16, in units of two elements. It is at most that of their floats.
  static constexpr int PairStride(int dim) { return Padded(CeilDiv(dim, 2)) | kCacheLineFloats; }

  constexpr Workspace(int head_dim, int value_dim)
      : padded_head_dim(Padded(head_dim)), padded_value_dim(Padded(value_dim)) {}

  int padded_head_dim;
  int padded_value_dim;
  // Each stride is an odd number of cache lines, which spreads a column over all the cache's sets.
  int k_stride = padded_head_dim | kCacheLineFloats;
  int v_stride = padded_value_dim | kCacheLineFloats;
  int max_slots = std::min(kTaskFloats / (padded_head_dim + padded_value_dim), kMaxTaskSlots) /
                  kTileRows * kTileRows;

  int scores = 0;
  int addend_rows = scores + kTileKeys * kTileRows;  // Bias or mask, as it lies in memory ...
  int addend = addend_rows + kTileKeys * kTileRows;  // ... and transposed like the scores.
  int k = addend + kTileKeys * kTileRows;
  int v = k + kTileKeys * k_stride;
  int panels = v + kTileKeys * v_stride;

  constexpr int Floats(int slots) const {
    return panels + CeilDiv(slots, kTileRows) * kTileRows * (padded_head_dim + padded_value_dim);
  }
};

}  // namespace attnd::cpu
