// What the host decides for the GPU kernels. None of it needs a GPU.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "attnd/kernels/cuda.h"
#include "kernels/cuda/copy/repack.h"
#include "kernels/cuda/kernel_choice.h"
#include "kernels/cuda/plan/layout.h"
#include "tests/support/case.h"

namespace attnd::gpu {
namespace {

constexpr int kRows = 8;
constexpr int kKeys = 4;

Segment SegmentOf(const test::Shape& shape, AttentionOptions options = {}) {
  return Problem::Create(test::MakeSpec(shape, std::move(options)))
      ->Segments(PlaceholderBuffers())
      .at(0);
}

std::vector<WorkItem> ItemsOf(const Segment& segment, int l2_bytes) {
  constexpr int32_t kFirstItem = 7;
  const Kernel kernel = {.tile_rows = kRows, .tile_keys = kKeys};
  const SegmentLayout layout = LayOutSegment(segment, kernel, kFirstItem, {.l2_bytes = l2_bytes});
  std::vector<WorkItem> items(CountItems(segment, kernel), {layout});
  for (int i = 0; i < std::ssize(items); ++i) {
    items[i].Locate(kFirstItem + i, kRows);
    items[i].SelectSplit(0, kKeys);
  }
  return items;
}

// Calls check(segment, items) on seeded parts of seeded segments.
template <typename Check>
void ForRandomSegments(Check check) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed, cert-msc*): the same cases each time.
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  for (int i = 0; i < 300; ++i) {
    const int kv_heads = draw(1, 3);
    Segment segment = SegmentOf({.batch = draw(1, 4),
                                 .q_len = draw(1, 40),
                                 .kv_len = draw(0, 40),
                                 .heads = int64_t{kv_heads} * draw(1, 11),
                                 .kv_heads = kv_heads},
                                {.causal = draw(0, 1) == 1,
                                 .q_offset = {draw(-20, 40)},
                                 .window_left = draw(-1, 9),
                                 .sink_tokens = draw(0, 6)});
    segment.sequences.begin = draw(0, segment.batch - 1);
    segment.rows.begin = draw(0, segment.q_len - 1) / kRows * kRows;
    SCOPED_TRACE(i);
    check(segment, ItemsOf(segment, draw(0, 300'000)));
  }
}

TEST(WorkItems, CoverEachRowOfThePartExactlyOnce) {
  ForRandomSegments([](const Segment& segment, const std::vector<WorkItem>& items) {
    std::set<std::tuple<int, int, int>> covered;
    for (const WorkItem& item : items) {
      ASSERT_TRUE(segment.sequences.contains(item.sequence));
      for (int slot = 0; slot < item.slots; ++slot) {
        const auto [row, head] = item.QueryOf(slot);
        ASSERT_LT(head, segment.heads);
        ASSERT_EQ(item.kv_head, head * segment.kv_heads / segment.heads);
        ASSERT_TRUE(segment.rows.contains(row) && item.rows.contains(row));
        ASSERT_TRUE(covered.insert({item.sequence, head, row}).second);
      }
    }
    EXPECT_EQ(covered.size(), segment.sequences.size() * segment.heads * segment.rows.size());
  });
}

TEST(WorkItems, SkipNoVisibleKeyAndLeaveNoHiddenOneUnmasked) {
  ForRandomSegments([](const Segment& segment, const std::vector<WorkItem>& items) {
    for (const WorkItem& item : items) {
      ASSERT_GE(item.steps, 1);
      const Band& band = segment.scoring.band;
      for (int slot = 0; slot < item.slots; ++slot) {
        const int row = item.QueryOf(slot).row;
        const auto visible = [&](int key) {
          return key < segment.kv_len && band.Visible(row, key);
        };
        const int steps = item.StepsFor(slot / 2 * 2, 2, kKeys);
        ASSERT_GE(steps, 1);
        ASSERT_LE(steps, item.steps);
        int64_t seen = 0;
        for (int step = 0; step < steps; ++step) {
          for (int key = item.TileAt(step) * kKeys; key < (item.TileAt(step) + 1) * kKeys; ++key) {
            ASSERT_TRUE(visible(key) || !item.UnmaskedSteps().contains(step));
            seen += visible(key) ? 1 : 0;
          }
        }
        ASSERT_EQ(seen, VisiblePairs(band, {row, row + 1}, segment.kv_len));
      }
      ASSERT_EQ(item.StepsFor(item.slots, 2, kKeys), 0);
    }
  });
}

TEST(WorkItems, RunLongestFirstWhereAllHeadsFitTheCache) {
  const std::vector<WorkItem> items = ItemsOf(
      SegmentOf({.batch = 2, .q_len = 64, .kv_len = 64, .heads = 3}, {.causal = true}), 1 << 30);
  for (size_t i = 1; i < items.size(); ++i) EXPECT_GE(items[i - 1].steps, items[i].steps);
  EXPECT_GT(items.front().steps, items.back().steps);
}

TEST(WorkItems, LeaveConsumersIdleOnlyInTheShortestBlockOfACausalSequence) {
  const Kernel kernel = {.family = Family::kSm90, .tile_rows = 192, .tile_keys = 128};
  const auto ends_of_blocks = [&](int64_t length, bool causal) {
    const Segment segment = SegmentOf({.q_len = length, .kv_len = length}, {.causal = causal});
    WorkItem item = {LayOutSegment(segment, kernel, 0, {})};
    std::vector<int32_t> ends = {0};
    for (int32_t index = item.items.end - 1; index >= 0; --index) {
      item.Locate(index, kernel.tile_rows);
      EXPECT_EQ(item.rows.begin, ends.back());
      ends.push_back(item.rows.end);
    }
    return ends;
  };
  EXPECT_EQ(ends_of_blocks(448, true), (std::vector{0, 64, 256, 448}));
  EXPECT_EQ(ends_of_blocks(449, true), (std::vector{0, 128, 320, 449}));
  EXPECT_EQ(ends_of_blocks(384, true), (std::vector{0, 192, 384}));
  EXPECT_EQ(ends_of_blocks(448, false), (std::vector{0, 192, 384, 448}));
}

TEST(WorkItems, FindTheirSegment) {
  LaunchPlan launch = {.segment_count = 3};
  SegmentPlan* plans = launch.inline_segments;
  plans[0].items = {0, 1};
  plans[1].items = {1, 5};
  plans[2].items = {5, 7};
  const SegmentPlan* guesses[] = {nullptr, &plans[0], &plans[1], &plans[2]};
  for (int item = 0; item < 7; ++item) {
    for (const SegmentPlan* guess : guesses)
      EXPECT_TRUE(FindSegment(launch, item, guess).items.contains(item));
  }
}

TEST(WorkItems, PackTheHeadsOfFewQueriesAtAnyRatio) {
  const Kernel kernel = {.tile_rows = 128, .tile_keys = 128};
  for (const int64_t ratio : {1, 4, 7, 64, 71}) {
    for (const int64_t q_len : {1, 16, 17, 64}) {
      const Segment segment = SegmentOf({.q_len = q_len, .heads = 2 * ratio, .kv_heads = 2});
      EXPECT_EQ(CountItems(segment, kernel), 2 * CeilDiv<int64_t>(q_len * ratio, 128));
    }
  }
}

TEST(SplitScale, IsExactAndLeavesAPositiveRest) {
  for (const float scale : {0.0f, 1.0f, 0.088f, -0.088f, 3.0f, -3e38f, 1e-30f, 1e-42f}) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      const SplitScale split(scale, dtype);
      EXPECT_EQ(split.q_factor * split.rest, scale);
      EXPECT_GE(split.rest, dtype != DType::kFloat16 && std::isnormal(scale) ? 1 : 1e-45f);
      EXPECT_EQ(test::ToFloats(dtype, test::FromFloats(dtype, {&split.q_factor, 1}))[0],
                split.q_factor);
    }
  }
}

TEST(KernelChoice, EveryHeadDimAndOptionHasAKernelOnEachFamily) {
  for (const Family family : {Family::kSm80, Family::kSm90}) {
    const std::vector<const Kernel*> kernels = KernelsFor(family);
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const double softcap : {0, 30}) {
        Segment segment = SegmentOf({.dtype = dtype, .q_len = 17}, {.softcap = softcap});
        for (segment.head_dim = 1; segment.head_dim <= kMaxTunedHeadDim; ++segment.head_dim) {
          for (const int value_dim : {1, segment.head_dim, kMaxTunedHeadDim}) {
            segment.value_dim = value_dim;
            const Kernel& kernel = *ChooseKernel(kernels, segment).value();
            ASSERT_EQ(kernel.family, dtype == DType::kFloat32 ? Family::kSm80 : family);
            ASSERT_EQ(kernel.variant == Variant::kPlain, softcap == 0 && dtype != DType::kFloat32);
          }
        }
        for (; segment.head_dim <= CudaAttention::kMaxHeadDim; ++segment.head_dim) {
          segment.value_dim = segment.head_dim;
          const Kernel& kernel = *ChooseKernel(kernels, segment).value();
          ASSERT_TRUE(kernel.wide());
          ASSERT_EQ(kernel.family, dtype == DType::kFloat32 ? Family::kSm80 : family);
          for (const Stage stage : {Stage::kPrepare, Stage::kBackward, Stage::kFinish})
            ASSERT_TRUE(ChooseKernel(kernels, segment, stage).ok());
        }
        EXPECT_EQ(ChooseKernel(kernels, segment).status().message(),
                  "head dim (q.shape): got 577, expected at most 576 on a GPU");
      }
    }
  }
}

using Plan = std::pair<std::string, int64_t>;  // These are the kernel's name and its scratch.

Plan PlanOnHopper(const Segment& segment) {
  const Kernel& kernel = *ChooseKernel(KernelsFor(Family::kSm90), segment).value();
  return {kernel.name, RepackBytes(segment, kernel)};
}

TEST(KernelChoice, PlainFp8RequestsWidenOnlyVOnHopper) {
  const auto plan = [](int64_t dim, AttentionOptions options = {}) {
    return PlanOnHopper(
        SegmentOf({.dtype = DType::kFloat8E4M3, .kv_len = 5, .head_dim = dim}, std::move(options)));
  };
  EXPECT_EQ(plan(128), Plan("sm90_bfloat16_d128_fp8_scores", 5 * 128 * 2));
  EXPECT_EQ(plan(192), Plan("sm90_bfloat16_d256_fp8_scores", 5 * 192 * 2));
  EXPECT_EQ(plan(72), Plan("sm90_bfloat16_d128_fp8_scores", 5 * 72 * 2 + (1 + 5) * 80));
  EXPECT_EQ(plan(64), Plan("sm90_bfloat16_d64_small", (1 + 5 + 5) * 64 * 2));
  EXPECT_EQ(plan(128, {.dropout = 0.5, .seed = 1}),
            Plan("sm90_bfloat16_d128_general", (1 + 5 + 5) * 128 * 2));
}

TEST(KernelChoice, PagesOfFp8AreReadInPlaceOrWidened) {
  const int32_t page = 0;
  Buffers buffers = PlaceholderBuffers();
  buffers.page_table = {.pages = &page, .pool_pages = 2};
  buffers.page_stride_bytes = 256;
  buffers.page_scales = buffers.lse;
  const auto plan = [&](DType dtype, int64_t dim, AttentionOptions options = {}) {
    const ProblemSpec spec =
        test::MakeSpec({.dtype = dtype, .kv_len = 5, .head_dim = dim}, std::move(options));
    return PlanOnHopper(Problem::Create(spec)->Segments(buffers).at(0));
  };
  EXPECT_EQ(plan(DType::kBFloat16, 96), Plan("sm90_bfloat16_d128_fp8_small", 0));
  EXPECT_EQ(plan(DType::kFloat16, 256), Plan("sm90_float16_d256_fp8", 0));
  EXPECT_EQ(plan(DType::kBFloat16, 96, {.dropout = 0.5, .seed = 1}),
            Plan("sm80_bfloat16_d128_general_fp8", 0));
  EXPECT_EQ(plan(DType::kFloat32, 64), Plan("sm80_float32_d64_general", 2 * 5 * 64 * 4));
  EXPECT_EQ(plan(DType::kFloat16, 576), Plan("sm90_float16_d576_dv512", 2 * 5 * 576 * 2));
  ProblemSpec latent = test::MakeSpec({.dtype = DType::kFloat16, .kv_len = 5, .head_dim = 576});
  latent.v = {};
  latent.options.value_dim = 512;
  EXPECT_EQ(PlanOnHopper(Problem::Create(latent)->Segments(buffers).at(0)).second, 5 * 576 * 2);
  EXPECT_EQ(plan(DType::kFloat16, 72).second, 2 * 5 * 72 * 2);
}

TEST(KernelChoice, CommonHeadDimsAreNotRoundedUpOnHopper) {
  for (const auto& [d, dv] :
       {std::pair{64, 64}, {96, 96}, {128, 128}, {192, 128}, {192, 192}, {256, 256}}) {
    const Segment segment = SegmentOf(
        {.dtype = DType::kBFloat16, .q_len = 1000, .kv_len = 1000, .head_dim = d, .value_dim = dv});
    const Kernel& kernel = *ChooseKernel(KernelsFor(Family::kSm90), segment).value();
    EXPECT_EQ(std::pair(kernel.head_dim, kernel.value_dim), std::pair(d, dv));
  }
}

TEST(KernelChoice, AMaskAloneTakesNoGeneralKernelOnHopper) {
  const auto name = [](int64_t length, int64_t head_dim, Family family) {
    Segment segment = SegmentOf(
        {.dtype = DType::kBFloat16, .q_len = length, .kv_len = length, .head_dim = head_dim});
    segment.scoring.mask.data = &segment;
    return ChooseKernel(KernelsFor(family), segment).value()->name;
  };
  EXPECT_EQ(name(128, 64, Family::kSm90), "sm90_bfloat16_d64_masked_small");
  EXPECT_EQ(name(512, 64, Family::kSm90), "sm90_bfloat16_d64_masked");
  EXPECT_EQ(name(512, 128, Family::kSm90), "sm90_bfloat16_d128_masked");
  EXPECT_EQ(name(512, 64, Family::kSm80), "sm80_bfloat16_d64_general");
}

TEST(Repack, BillsOnlyTheTensorsThatKernelsCannotAddress) {
  test::Shape shape = {
      .dtype = DType::kFloat16, .q_len = 3, .kv_len = 5, .heads = 2, .head_dim = 8};
  Segment segment = SegmentOf(shape);
  const Kernel kernel = {.tile_keys = kKeys};
  EXPECT_EQ(RepackBytes(segment, kernel), 0);
  segment.k.token_stride += 1;
  EXPECT_EQ(RepackBytes(segment, kernel), 5 * 2 * 16);
  shape.value_dim = 9;  // v and out, padded to 16 elements.
  EXPECT_EQ(RepackBytes(SegmentOf(shape), kernel), (5 + 3) * 2 * 32);
}

}  // namespace
}  // namespace attnd::gpu
