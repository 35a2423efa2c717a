// The CPU's loops jump over the keys that a sparse pattern hides, rather than ask about each tile.
#include "kernels/cpu/patterns.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "tests/support/random.h"

namespace attnd::test {
namespace {

// Returns the tiles at which a walk over all of the task's tiles stops.
std::vector<int32_t> Stops(const cpu::Task& task) {
  const KeyTiles tiles =
      VisitedTiles(task.segment->scoring.band, task.Rows(), task.segment->kv_len, cpu::kTileKeys);
  const cpu::PatternSkipper skipper(task, tiles);
  std::vector<int32_t> stops;
  for (int32_t n = 0; (n = skipper.First({n, tiles.count()})) < tiles.count(); ++n)
    stops.push_back(tiles[n]);
  return stops;
}

Segment SegmentOfTwoHeads(int32_t q_len, int32_t kv_len) {
  Segment segment;
  segment.q_len = segment.patterns.q_len = q_len;
  segment.kv_len = kv_len;
  segment.heads = 2;
  segment.kv_heads = 1;
  return segment;
}

TEST(PatternSkipper, StopsOnlyBetweenTheEndsOfTheRanges) {
  constexpr int32_t kTile = cpu::kTileKeys;
  const int32_t ranges[] = {5000 * kTile + 1, 5001 * kTile, 7, 7, 5002 * kTile, 5003 * kTile};
  Segment segment = SegmentOfTwoHeads(3, 1 << 24);
  segment.patterns.key_ranges = ranges;
  EXPECT_EQ(Stops({.segment = &segment, .slots = 6}), (std::vector{5000, 5001, 5002}));
  EXPECT_EQ(Stops({.segment = &segment, .first_slot = 2, .slots = 2}), std::vector<int32_t>{});
}

TEST(PatternSkipper, StopsExactlyAtTheTilesThatTouchATrueBlock) {
  Random random(1);
  for (int draw = 0; draw < 40; ++draw) {
    Segment segment = SegmentOfTwoHeads(64, 9000);
    BlockMask& mask = segment.patterns.block_mask;
    mask.size = random.OneOf({7, 32, 100, 128});
    mask.offset = static_cast<int32_t>(random.Between(0, mask.size - 1));
    mask.key_stride = 1;
    mask.row_stride = mask.KeyBlock(segment.kv_len - 1) + 1;
    mask.head_stride = mask.row_stride * CeilDiv(segment.q_len, mask.size);
    std::vector<uint8_t> blocks(size_t{2} * mask.head_stride);
    for (int n = 0; n < draw % 8; ++n) blocks[random.Between(0, std::ssize(blocks) - 1)] = 1;
    mask.data = blocks.data();

    const cpu::Task task = {.segment = &segment, .first_slot = 64, .slots = 64};
    std::vector<int32_t> expected;
    for (int32_t key = 0; key < segment.kv_len; ++key) {
      const int32_t tile = key / cpu::kTileKeys;
      for (int32_t row = mask.RowBlock(32); row <= mask.RowBlock(63); ++row) {
        const bool shown =
            mask.Shows(0, 0, row, mask.KeyBlock(key)) || mask.Shows(0, 1, row, mask.KeyBlock(key));
        if (shown && (expected.empty() || expected.back() != tile)) expected.push_back(tile);
      }
    }
    EXPECT_EQ(Stops(task), expected) << draw;
  }
}

}  // namespace
}  // namespace attnd::test
