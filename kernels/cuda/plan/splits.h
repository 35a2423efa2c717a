// This file cuts a sequence's keys, so that several blocks can share them without changing a bit.
//
// The keys are cut into *splits*, by the sequence's own lengths and GQA ratio alone. Each split
// gives a partial result. The partial results are folded as the leaves of one binary tree: 0 with
// 1, 2 with 3, then those two, and so on. A *run* is the splits under one node of that tree. A
// block folds the run that it is given, and a second kernel folds the runs. So the load decides
// only how long the runs are, and never what is added to what.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "attnd/kernels/band.h"
#include "attnd/kernels/segment.h"
#include "kernels/cuda/kernel.h"

namespace attnd::gpu {

inline constexpr int kMaxSplits = 64;

// A partial result of one row is this many floats for its reference and sum, then its numerator.
inline constexpr int kPartialHeaderFloats = 8;
// A stack holds partial results in groups of this many rows.
inline constexpr int kStackGroupRows = 8;

ATTND_HOST_DEVICE int32_t CountOnes(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return std::popcount(bits);
#endif
}

ATTND_HOST_DEVICE int32_t TrailingZeros(uint64_t bits) { return CountOnes(~bits & (bits - 1)); }

// Returns the tiles that a block of rows visits. With key indices, those are tiles of a row's list.
inline KeyTiles TilesOf(const Segment& segment, Range rows, int32_t tile_keys) {
  if (segment.patterns.indexed())
    return {.window = {0, CeilDiv(segment.patterns.key_indices.count, tile_keys)}};
  return VisitedTiles(segment.scoring.band, rows, segment.kv_len, tile_keys);
}

// Splits says how one sequence is cut. It counts only the tiles that some row of the sequence
// visits.
struct Splits {
  int32_t count = 1;
  int32_t tiles = 0;  // Each split but the last has this many tiles. It is a power of two.
  int32_t sink_tiles = 0;
  int32_t hidden_tiles = 0;  // This many tiles lie between the sink tiles and the window.

  Splits() = default;
  Splits(const Segment& segment, const Kernel& kernel) {
    const KeyTiles all = TilesOf(segment, {0, segment.q_len}, kernel.tile_keys);
    const int32_t keys = all.count() * kernel.tile_keys;
    const uint32_t least =
        std::bit_floor<uint32_t>(LeastKeys(segment, kernel, keys) / kernel.tile_keys);
    const uint32_t wanted = Max(CeilDiv(FillingKeys(segment, kernel, keys), kernel.tile_keys),
                                CeilDiv(all.count(), kMaxSplits));
    tiles = static_cast<int32_t>(std::max(least, std::bit_ceil(wanted)));
    count = Max(1, CeilDiv(all.count(), tiles));
    sink_tiles = all.sink_tiles;
    hidden_tiles = all.window.begin - all.sink_tiles;
  }

  // The tiles of split n are those from FirstTile(n) to before FirstTile(n + 1).
  ATTND_HOST_DEVICE int32_t FirstTile(int32_t n) const {
    if (n == 0) return 0;
    if (n == count) return kMaxSequenceLength;
    return n * tiles < sink_tiles ? n * tiles : n * tiles + hidden_tiles;
  }

 private:
  // Short splits let one sequence fill the GPU, and long ones spare a large batch the folds. The
  // compromise may not look at the batch or the number of KV heads, since a client may cut along
  // either. The next two functions each ask for a length, for `keys` keys in all. The first is
  // rounded down to a power of two of tiles, the second up, and the longer one counts.

  // Returns the keys that are worth a fold. A fold costs in proportion to the slots of a block.
  static int32_t LeastKeys(const Segment& segment, const Kernel& kernel, int32_t keys) {
    // With key indices each row is an item of its own, so many rows need no splits.
    if (segment.patterns.indexed()) return segment.q_len <= 64 ? 256 : kMaxSequenceLength;
    const int64_t slots = int64_t{segment.q_len} * (segment.heads / segment.kv_heads);
    // Hopper's wide kernel has no shared memory for its stack, so each fold costs it more.
    if (kernel.wide_on_hopper() && slots <= 64) return slots <= 16 && keys < 32768 ? 1024 : 2048;
    if (slots <= 16 && keys < 32768) return Max(512, 8 * kernel.tile_keys);
    if (slots <= 64) return keys < 32768 ? 1024 : 2048;
    constexpr int32_t kFillingRows = 4096;  // With this many rows, four heads fill an H100.
    const bool whole = segment.q_len >= kFillingRows || keys < 2048 + kernel.tile_keys;
    return whole ? kMaxSequenceLength : 2048;
  }

  // Returns the keys with which one sequence of four heads still gives half an H100 work. A longer
  // split than the limit here would spare no more than a percent.
  static int32_t FillingKeys(const Segment& segment, const Kernel& kernel, int32_t keys) {
    const double slots = 1.0 * segment.q_len * Max(4, segment.heads / segment.kv_heads);
    // Latent attention has one KV head, and no others that fill the second half.
    const double filling = keys * slots / kernel.tile_rows / (kernel.wide_on_hopper() ? 128 : 64);
    return static_cast<int32_t>(std::min<double>(filling, Max(8192, keys / 8)));
  }
};

// Runs lists some adjacent runs of a sequence's splits.
struct Runs {
  uint64_t starts = 1;  // Bit n is set where a run starts at split n.
  int32_t end = 1;      // This is the split after the last run.
  int32_t count = 1;

  // Returns the fewest runs that cover `some` of `all` splits. No run has more than `longest`
  // splits, which is a power of two.
  static Runs Covering(Range some, int32_t all, int32_t longest) {
    Runs runs = {.starts = 0, .end = some.end, .count = 0};
    for (int32_t begin = some.begin; begin < some.end; ++runs.count) {
      runs.starts |= uint64_t{1} << begin;
      int32_t length = longest;
      // Only the sequence's last node may lack some of its leaves.
      while (begin % length != 0 || Min(begin + length, all) > some.end) length /= 2;
      begin += length;
    }
    return runs;
  }

  // Returns how many runs start before `split`.
  ATTND_HOST_DEVICE int32_t CountBefore(int32_t split) const {
    return CountOnes(starts & ((uint64_t{1} << split) - 1));
  }

  // Returns the splits of run n.
  ATTND_HOST_DEVICE Range operator[](int32_t n) const {
    if (count == 1) return {TrailingZeros(starts), end};
    int32_t begin = 0;
    for (int32_t width = kMaxSplits / 2; width > 0; width /= 2) {
      if (CountBefore(begin + width) <= n) begin += width;
    }
    return {begin, n + 1 == count ? end : begin + 1 + TrailingZeros(starts >> begin >> 1)};
  }
};

// A FoldStep says what a block does with the partial result of one split of its run. The block
// keeps a stack of the nodes that still wait for their right half. A node of 2^n splits waits at
// level n.
struct FoldStep {
  // Bit n is set if the block folds in the node at level n. The lowest level goes first.
  uint32_t folds;
  bool first;  // This split begins the run.
  bool last;   // This split ends the run. Otherwise the result goes to level().

  ATTND_HOST_DEVICE static FoldStep Of(Range run, int32_t split) {
    const uint32_t done = split - run.begin;
    const bool last = split + 1 == run.end;
    return {last ? done : done & ~(done + 1), done == 0, last};
  }

  ATTND_HOST_DEVICE int32_t level() const { return CountOnes(folds); }
};

}  // namespace attnd::gpu
