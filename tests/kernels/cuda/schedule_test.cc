// How a launch shares the keys out among the blocks of a GPU. None of it needs a GPU.
#include "kernels/cuda/plan/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "kernels/cuda/kernel_choice.h"
#include "kernels/cuda/plan/forks.h"
#include "tests/support/case.h"

namespace attnd::gpu {
namespace {

constexpr GpuSize kH100 = {.multiprocessors = 132, .l2_bytes = 50 << 20, .shared_bytes = 228 << 10};
constexpr int64_t kH100Workspace = kH100.multiprocessors * kWorkspaceBytesPerMultiprocessor;

Segment SequencesOf(int64_t batch, int64_t q_len, int64_t kv_len, AttentionOptions options = {}) {
  return Problem::Create(test::MakeSpec({DType::kBFloat16, batch, q_len, kv_len, 32, 8, 128},
                                        std::move(options)))
      ->Segments(PlaceholderBuffers())
      .at(0);
}

const Kernel& KernelFor(const Segment& segment) {
  return *ChooseKernel(KernelsFor(Family::kSm90), segment).value();
}

std::optional<Schedule> TrySchedule(const std::vector<Segment>& segments, const Kernel& kernel) {
  auto* const unread = static_cast<std::byte*>(PlaceholderBuffers().out);
  return ScheduleForward(segments, kernel,
                         {.gpu = kH100,
                          .workspace = {unread, kH100Workspace},
                          .q_rows = reinterpret_cast<const void* const*>(unread)});
}

Schedule ScheduleOnH100(const std::vector<Segment>& segments) {
  return TrySchedule(segments, KernelFor(segments[0])).value();
}

// How many tiles of keys all blocks together load.
int64_t TilesLoaded(const Schedule& schedule, const Kernel& kernel) {
  int64_t tiles = 0;
  for (const SegmentPlan& plan : schedule.plans) {
    const SegmentLayout& layout = plan;
    WorkItem item = {layout};
    for (int32_t index = plan.items.begin; index < plan.items.end; ++index) {
      item.Locate(index, item.block_slots);
      for (int32_t n = 0; n < plan.runs[item.run].size(); ++n) {
        item.SelectSplit(n, kernel.tile_keys);
        tiles += item.steps;
      }
    }
  }
  return tiles;
}

// The order of the additions over `some` splits, in brackets, as the fixed tree has it.
std::string Tree(Range some) {
  if (some.size() == 1) return std::to_string(some.begin);
  const int32_t middle = some.begin + static_cast<int32_t>(std::bit_floor(some.size() - 1u));
  return "(" + Tree({some.begin, middle}) + " " + Tree({middle, some.end}) + ")";
}

TEST(Runs, AreNodesOfTheOneTreeAndABlockFoldsThemInItsOrder) {
  for (int32_t all = 1; all <= kMaxSplits; ++all) {
    const std::string whole = " " + Tree({0, all}) + " ";
    for (int32_t longest = 1; longest <= kMaxSplits; longest *= 2) {
      for (const int32_t first : {0, all / 3, all - 1}) {
        const Runs runs = Runs::Covering({first, all}, all, longest);
        for (int32_t n = 0, next = first; n < runs.count; next = runs[n++].end) {
          ASSERT_EQ(runs[n].begin, next);
          ASSERT_LE(runs[n].size(), longest);
          std::map<int32_t, std::string> stack;
          std::string sum;
          for (int32_t split = runs[n].begin; split < runs[n].end; ++split) {
            const FoldStep step = FoldStep::Of(runs[n], split);
            sum = std::to_string(split);
            for (uint32_t left = step.folds; left != 0; left &= left - 1) {
              ASSERT_TRUE(stack.contains(TrailingZeros(left)));
              sum = "(" + stack.extract(TrailingZeros(left)).mapped() + " " + sum + ")";
            }
            if (step.last) continue;
            ASSERT_LT(step.level(), std::bit_width(runs[n].size() - 1u));
            ASSERT_TRUE(stack.emplace(step.level(), sum).second);
          }
          ASSERT_TRUE(stack.empty());
          ASSERT_EQ(sum, Tree(runs[n]));
          ASSERT_NE(whole.find(sum), std::string::npos) << sum << " is not in " << whole;
        }
        EXPECT_EQ(runs[runs.count - 1].end, all);
      }
    }
  }
}

TEST(Runs, OfKeyIndicesFillTheGpuAndVisitOnlyTheLists) {
  for (const int64_t batch : {16, 32, 64, 128}) {
    ProblemSpec spec = test::MakeSpec({DType::kBFloat16, batch, 1, 131072, 32, 8, 128});
    spec.key_indices = TensorSpec{DType::kInt32, {batch, 1, 8, 2048}};
    const Segment segment = Problem::Create(spec)->Segments(PlaceholderBuffers()).at(0);
    const Kernel& kernel = KernelFor(segment);
    const Schedule schedule = ScheduleOnH100({segment});
    EXPECT_GT(schedule.blocks, 0.9 * kH100.multiprocessors * kernel.resident_blocks) << batch;
    const Splits& splits = schedule.plans.at(0).splits;
    EXPECT_EQ(splits.count * splits.tiles * kernel.tile_keys, 2048) << batch;
  }
}

TEST(Splits, CoverEachVisitedTileOnceAndFollowFromOneSequence) {
  test::Random random(1);
  for (int i = 0; i < 300; ++i) {
    const int64_t q_len = random.LogUniform(3000), kv_len = random.LogUniform(1 << 20);
    const AttentionOptions options = {.causal = random.Chance(0.5),
                                      .window_left = random.OneOf<int64_t>({-1, 5000}),
                                      .sink_tokens = random.OneOf({0, 4, 3000})};
    const Segment segment = SequencesOf(1, q_len, kv_len, options);
    const Kernel kernel = {.head_dim = 128, .tile_rows = 128, .tile_keys = 128};
    const Splits splits(segment, kernel);
    ASSERT_LE(splits.count, kMaxSplits);
    ASSERT_EQ(Splits(SequencesOf(77, q_len, kv_len, options), kernel).tiles, splits.tiles);
    const KeyTiles all = VisitedTiles(segment.scoring.band, segment.rows, segment.kv_len, 128);
    for (int32_t n = 0; n <= splits.count; ++n)
      ASSERT_EQ(all.CountBefore(splits.FirstTile(n)), Min(n * splits.tiles, all.count()));
  }
}

TEST(Schedule, FillsTheGpuWithOneSequenceOfAnyFewQueries) {
  for (const int64_t q_len : {1, 16, 17, 64, 256}) {
    const Schedule schedule = ScheduleOnH100({SequencesOf(1, q_len, 32768)});
    EXPECT_GE(schedule.blocks, 128) << q_len;
    EXPECT_LE(schedule.plans[0].items.size(), 2 * 132) << q_len;
  }
}

TEST(Schedule, NarrowsItsBlocksOnlyWhereMultiprocessorsWouldBeIdle) {
  // Each of the 32 heads has 100 slots, and the keys are too few to split.
  const SegmentPlan alone = ScheduleOnH100({SequencesOf(1, 100, 2000)}).plans[0];
  EXPECT_EQ(alone.block_slots, 64);
  EXPECT_EQ(alone.items.size(), 32 * 2);
  const SegmentPlan batch = ScheduleOnH100({SequencesOf(3, 100, 2000)}).plans[0];
  EXPECT_EQ(batch.block_slots, 128);
  EXPECT_EQ(batch.items.size(), 3 * 32);
}

TEST(Schedule, KeepsWideBlocksWhereNarrowOnesWouldSkipOtherTiles) {
  const auto slots = [](int64_t kv_len, AttentionOptions options) {
    return ScheduleOnH100({SequencesOf(1, 32, kv_len, std::move(options))}).plans[0].block_slots;
  };
  EXPECT_EQ(slots(4096, {.causal = true}), 64);
  EXPECT_EQ(slots(4096, {.causal = true, .window_left = 999}), 128);
  EXPECT_EQ(slots(4096 + 8, {.causal = true}), 128);  // The first rows don't see the last split.
}

TEST(Schedule, GivesALargeBatchNoPartialResults) {
  const Schedule schedule = ScheduleOnH100({SequencesOf(132, 8, 32768)});
  EXPECT_GT(schedule.plans[0].splits.count, 1);
  EXPECT_EQ(schedule.plans[0].partials, nullptr);
  EXPECT_TRUE(schedule.plans[0].merge.blocks.empty());
}

TEST(Schedule, GivesEachRunANodeAndEachNodeAThreadOfTheMerge) {
  test::Random random(2);
  for (int i = 0; i < 200; ++i) {
    const Schedule schedule = ScheduleOnH100(
        {SequencesOf(random.LogUniform(8), random.LogUniform(64), random.LogUniform(1 << 20))});
    const SegmentPlan& plan = schedule.plans[0];
    ASSERT_EQ(plan.merge.blocks.empty(), plan.runs.count == 1);
    if (plan.runs.count == 1) continue;
    ASSERT_EQ(CountOnes(plan.merge.nodes), plan.runs.count);
    const int32_t covered = MergePlan::kThreadNodes << plan.merge.sharers_log2;
    ASSERT_LE(std::bit_width(plan.merge.nodes), covered);
    ASSERT_GE(int64_t{plan.merge.blocks.size()} * MergePlan::kThreads,
              plan.PartRows() * MergePlan::Chunks(128) << plan.merge.sharers_log2);
  }
}

TEST(Schedule, FitsTheWorkspaceWithEveryKernelAtAnyLength) {
  for (const Family family : {Family::kSm80, Family::kSm90}) {
    for (const Kernel* kernel : KernelsFor(family)) {
      if (kernel->stage != Stage::kForward) continue;
      for (const int64_t batch : {1, 3, 1000}) {
        for (const int64_t kv_len : {1 << 15, 1 << 24}) {
          const Segment segment = SequencesOf(batch, 32, kv_len);
          EXPECT_TRUE(TrySchedule({segment}, *kernel)) << kernel->name;
          EXPECT_LE(WorkspaceBytes(segment, *kernel, kH100), kH100Workspace) << kernel->name;
        }
      }
    }
  }
}

class Forks : public testing::Test {
 protected:
  // A step on a cache whose first pages are those of `document`, and whose others are its own.
  void AddStep(int32_t document, int32_t shared_keys, int32_t own_keys,
               AttentionOptions options = {.causal = true}) {
    std::vector<int32_t>& pages =
        tables_.emplace_back(CeilDiv(shared_keys + own_keys, kPageTokens));
    const auto own = pages.begin() + shared_keys / kPageTokens;
    std::iota(pages.begin(), own, document << 12);
    std::iota(own, pages.end(), static_cast<int32_t>(100 + tables_.size()) << 12);
    steps_.push_back(SequencesOf(1, 1, shared_keys + own_keys, std::move(options)));
    steps_.back().page_table = {pages.data(), 0, 1 << 30, pages.data()};
    steps_.back().k.batch_stride = steps_.back().v.batch_stride = 128;
  }

  // The number of forks in each group, by the keys that they share.
  std::multimap<int32_t, size_t> Groups() const {
    const Kernel& kernel = KernelFor(steps_[0]);
    std::multimap<int32_t, size_t> groups;
    for (const ForkGroup& group : FindForks(steps_, kernel)) {
      const Splits splits(steps_[group.forks[0].segment], kernel);
      groups.emplace(group.shared_splits * splits.tiles * kernel.tile_keys, group.forks.size());
    }
    return groups;
  }

  std::vector<Segment> steps_;

 private:
  std::deque<std::vector<int32_t>> tables_;
};

TEST_F(Forks, ReadTheirDocumentOnceForEachBlockOfRows) {
  AddStep(0, 32768, 1);
  const Kernel& kernel = KernelFor(steps_[0]);
  const int64_t alone = TilesLoaded(ScheduleOnH100(steps_), kernel);
  for (int32_t fork = 1; fork < 64; ++fork) AddStep(0, 32768, fork);
  // Their 256 slots are four blocks, and each fork has one tile of its own for each KV head.
  EXPECT_EQ(TilesLoaded(ScheduleOnH100(steps_), kernel), 4 * (alone - 8) + 64 * 8);
}

TEST_F(Forks, GroupByDocumentAndLeaveOutOneThatSharesLittle) {
  for (int32_t fork = 0; fork < 9; ++fork) AddStep(fork % 2, fork % 2 == 0 ? 8192 : 4096, 50);
  AddStep(0, 512, 7000);
  AddStep(2, 8192, 50);
  EXPECT_EQ(Groups(), (std::multimap<int32_t, size_t>{{4096, 4}, {8192, 5}}));
}

TEST_F(Forks, GroupByTheirScaleInAnyOrder) {
  for (int32_t fork = 0; fork < 7; ++fork) AddStep(0, 8192, 50, {.scale = fork % 2 + 1.0});
  EXPECT_EQ(Groups(), (std::multimap<int32_t, size_t>{{8192, 4}, {8192, 3}}));
}

TEST_F(Forks, ShareNoKeyThatOneOfThemSeesOtherwise) {
  AddStep(0, 8192, 50);
  AddStep(0, 8192, 50, {.scale = 0.5});
  AddStep(0, 8192, 50, {.causal = true, .window_left = 6000});
  AddStep(0, 8192, 50, {.alibi_slopes = std::vector(32, 0.1f)});
  EXPECT_TRUE(Groups().empty());
  steps_.resize(1);
  AddStep(0, 8192, 50, {.causal = true, .q_offset = {3000}});
  EXPECT_EQ(Groups(), (std::multimap<int32_t, size_t>{{2560, 2}}));
}

}  // namespace
}  // namespace attnd::gpu
