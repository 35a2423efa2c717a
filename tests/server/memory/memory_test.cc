#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <thread>
#include <vector>

#include "attnd/kernels/streaming_copy.h"
#include "server/memory/arena.h"
#include "server/memory/heap.h"
#include "server/memory/staging_pool.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

constexpr int64_t kUnit = Arena::kAlignment;

int64_t LongestGap(const std::vector<bool>& taken) {
  int64_t longest = 0;
  int64_t run = 0;
  for (const bool unit : taken) longest = std::max(longest, run = unit ? 0 : run + 1);
  return longest;
}

TEST(Arena, NeverOverlapsAndRefusesOnlyWhenNoGapFits) {
  constexpr int64_t kUnits = 200;
  Random random(1);
  Arena arena("test", kUnits * kUnit);
  std::vector<bool> taken(kUnits);
  std::list<Arena::Block> blocks;
  int64_t peak = 0;
  const auto mark = [&](const Arena::Block& block, bool value) {
    for (int64_t at = block.offset(); at < block.offset() + block.bytes(); at += kUnit) {
      ASSERT_NE(taken.at(at / kUnit), value);
      taken[at / kUnit] = value;
    }
  };
  for (int step = 0; step < 5000; ++step) {
    if (!blocks.empty() && random.Chance(0.45)) {
      const auto victim = std::next(blocks.begin(), random.Between(0, std::ssize(blocks) - 1));
      mark(*victim, false);
      blocks.erase(victim);
    } else {
      const int64_t bytes = random.LogUniform(60 * kUnit);
      std::optional<Arena::Block> block = arena.Allocate(bytes);
      ASSERT_EQ(block.has_value(), bytes <= LongestGap(taken) * kUnit);
      if (!block) continue;
      ASSERT_GE(block->bytes(), bytes);
      ASSERT_EQ(block->offset() % kUnit, 0);
      mark(blocks.emplace_back(*std::move(block)), true);
    }
    const int64_t used = std::count(taken.begin(), taken.end(), true) * kUnit;
    peak = std::max(peak, used);
    ASSERT_EQ(arena.usage().used_bytes, used);
    ASSERT_EQ(arena.usage().peak_bytes, peak);
  }
  blocks.clear();
  EXPECT_TRUE(arena.Allocate(kUnits * kUnit).has_value());
}

TEST(Arena, KeepsLargeGapsForLargeBlocks) {
  Arena arena("test", 10 * kUnit);
  auto large = arena.Allocate(6 * kUnit);
  const auto fence = arena.Allocate(2 * kUnit);
  large.reset();
  EXPECT_EQ(arena.Allocate(kUnit)->offset(), 8 * kUnit);
}

TEST(Arena, CountsPast32Bits) {
  Arena arena("test", int64_t{80} << 30);
  const auto first = arena.Allocate(int64_t{50} << 30);
  EXPECT_EQ(arena.Allocate(int64_t{30} << 30)->offset(), int64_t{50} << 30);
}

// Like a real device, it may copy as late as Wait(): a buffer that is reused or read too early
// gives wrong bytes.
class LazyLane final : public StagingLane {
 public:
  explicit LazyLane(int64_t bytes) : buffer_(bytes) {}

  std::span<std::byte> buffer() override { return buffer_; }
  absl::Status StartUpload(const Copy& copy) override { return Start(copy, copy.from); }
  absl::Status StartDownload(const Copy& copy) override { return Start(copy, copy.to); }
  absl::Status Wait() override {
    for (const Copy& copy : pending) std::memcpy(copy.to, copy.from, copy.bytes);
    pending.clear();
    return absl::OkStatus();
  }

  std::vector<Copy> pending;
  int starts_until_failure = -1;
  int starts = 0;
  int buffered = 0;  // Of the starts.

 private:
  absl::Status Start(const Copy& copy, const void* host) {
    const auto* const begin = static_cast<const std::byte*>(host);
    ++starts;
    buffered += begin >= buffer_.data() && begin + copy.bytes <= buffer_.data() + buffer_.size();
    if (starts_until_failure-- == 0) return absl::UnavailableError("lost");
    pending.push_back(copy);
    return absl::OkStatus();
  }

  std::vector<std::byte> buffer_;
};

void RoundTrip(StagingPool& pool, Random& random, int64_t most_bytes) {
  std::vector<char> source(random.LogUniform(most_bytes));
  for (char& byte : source) byte = static_cast<char>(random.Bits());
  std::vector<char> device(source.size());
  std::vector<char> back(source.size());
  const auto cut = [&](std::vector<char>& to, const std::vector<char>& from) {
    std::vector<Copy> copies;
    for (int64_t at = 0; at < std::ssize(from); at += copies.back().bytes) {
      copies.push_back(
          {&to[at], &from[at], random.Between(0, std::ssize(from) - at), random.Chance(0.2)});
    }
    return copies;
  };
  ASSERT_TRUE(pool.Upload(cut(device, source)).ok());
  ASSERT_TRUE(device == source);
  ASSERT_TRUE(pool.Download(cut(back, device)).ok());
  ASSERT_TRUE(back == source);
}

TEST(StagingPool, MovesAnyBytesThroughFewerLanesThanCallers) {
  std::vector<std::unique_ptr<StagingLane>> lanes;
  lanes.push_back(std::make_unique<LazyLane>(1000));
  lanes.push_back(std::make_unique<LazyLane>(300 << 10));
  StagingPool pool(std::move(lanes));
  std::vector<std::thread> callers(4);
  for (uint64_t seed = 0; seed < callers.size(); ++seed) {
    callers[seed] = std::thread([&, seed] {
      Random random(seed);
      for (int i = 0; i < 40; ++i) RoundTrip(pool, random, 1 << 20);
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(pool.usage().capacity_bytes, 1000 + (300 << 10));
  EXPECT_EQ(pool.usage().used_bytes, 0);
  EXPECT_GT(pool.usage().peak_bytes, 0);
}

TEST(StagingPool, JoinsAdjacentSlicesAndStagesNothingThatIsPinned) {
  std::vector<std::unique_ptr<StagingLane>> lanes;
  auto* const lane = new LazyLane(100);
  lanes.emplace_back(lane);
  StagingPool pool(std::move(lanes));
  char host[300] = {};
  char device[300] = {};
  const Copy copies[] = {
      {device, host + 50, 10}, {device + 10, host, 10}, {device + 20, host, 280, /*pinned=*/true}};
  ASSERT_TRUE(pool.Upload(copies).ok());
  EXPECT_EQ(lane->starts, 2);
  EXPECT_EQ(lane->buffered, 1);
}

TEST(StagingPool, LeavesNoCopyInFlightAfterAFailure) {
  std::vector<std::unique_ptr<StagingLane>> lanes;
  auto* const lane = new LazyLane(100);
  lanes.emplace_back(lane);
  StagingPool pool(std::move(lanes));
  char host[20] = {};
  char device[20] = {};
  const Copy copies[] = {{device, host, 10}, {device + 11, host + 10, 9}};
  lane->starts_until_failure = 1;
  EXPECT_TRUE(absl::IsUnavailable(pool.Upload(copies)));
  EXPECT_TRUE(lane->pending.empty());
  EXPECT_TRUE(pool.Upload(copies).ok());
}

TEST(Heap, KeepsAnOperatorsOwnSettingsOfMalloc) {
  for (const char* name : {"MALLOC_ARENA_MAX", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_",
                           "MALLOC_MMAP_THRESHOLD_"}) {
    setenv(name, "2", /*replace=*/1);
    EXPECT_FALSE(KeepFreedHeap()) << name;
    unsetenv(name);
  }
}

TEST(StreamingCopier, CopiesExactlyItsBytesAtEveryAlignment) {
  std::vector<std::byte> source(400);
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(1 + i % 251);
  for (size_t offset = 0; offset < 64; ++offset) {
    for (size_t bytes = 0; bytes < 330; ++bytes) {
      std::vector<std::byte> got(source.size()), expected(source.size());
      StreamingCopier().Copy(&got[offset], &source[1], bytes);
      std::copy_n(&source[1], bytes, &expected[offset]);
      ASSERT_TRUE(got == expected) << bytes << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace attnd::test
