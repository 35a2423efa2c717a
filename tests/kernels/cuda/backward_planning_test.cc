// What the host decides for the GPU's backward kernels. None of it needs a GPU.
#include <gtest/gtest.h>

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/cuda/backward/layout.h"
#include "kernels/cuda/kernel_choice.h"
#include "tests/support/backward_case.h"
#include "tests/support/random.h"

namespace attnd::gpu::backward {
namespace {

const Kernel kTinyFused = {.stage = Stage::kBackward,
                           .family = Family::kSm90,
                           .variant = Variant::kPlain,
                           .tile_rows = 4,
                           .tile_keys = 8};

BackwardSegment BackwardSegmentOf(const test::Shape& shape, AttentionOptions options = {}) {
  return BackwardProblem::Create(test::MakeBackwardSpec(test::MakeSpec(shape, std::move(options))))
      ->Segments(PlaceholderBackwardBuffers())
      .at(0);
}

// Calls check(segment, items) on seeded segments, with the items of two parts in the order of their
// claims.
template <typename Check>
void ForRandomKeyItems(Check check) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    test::Random random(seed);
    const int64_t kv_heads = random.Between(1, 3);
    BackwardSegment segment =
        BackwardSegmentOf({DType::kBFloat16, random.Between(1, 3), random.Between(1, 40),
                           random.Between(1, 40), kv_heads * random.Between(1, 3), kv_heads},
                          {.causal = random.Between(0, 1) == 1,
                           .q_offset = {random.Between(-30, 60)},
                           .window_left = random.Between(-1, 19),
                           .sink_tokens = random.Between(0, 12)});
    const int32_t kv_len = segment.forward.kv_len;
    const auto cut = static_cast<int32_t>(random.Between(0, kv_len / 8) * 8);
    const auto strands = static_cast<int32_t>(seed % 2 == 0 ? 1 : random.Between(2, 7));
    std::vector<float> partials(size_t{40} * 3 * 3 * 7 + 256);
    std::vector<KeyItem> items;
    for (const Range keys : {Range{0, cut}, Range{cut, kv_len}}) {
      segment.keys = keys;
      Part part(segment, kTinyFused);
      part.strands = {.count = strands, .key_floats = 1, .partials = partials.data()};
      const Plan plan = LayOutSegment(part, kTinyFused, 0,
                                      {.multiprocessors = static_cast<int>(random.Between(1, 9))});
      for (int index = 0; index < plan.items.end; ++index) {
        DescribeKeys(plan, index, kTinyFused.tile_rows, kTinyFused.tile_keys, items.emplace_back());
      }
    }
    SCOPED_TRACE(seed);
    check(segment.forward, items);
  }
}

template <typename Visit>
void ForEachVisit(const KeyItem& item, Visit visit) {
  KeyItem::Visit at = item.First();
  for (int step = 0; step < item.steps; ++step, at = item.After(at)) {
    ASSERT_EQ(std::pair(item.At(step).tile, item.At(step).head), std::pair(at.tile, at.head));
    visit(at);
  }
}

TEST(KeyItems, VisitEachVisiblePairOnceAndLeaveNoHiddenOneUnmasked) {
  ForRandomKeyItems([](const Segment& segment, const std::vector<KeyItem>& items) {
    int64_t keys = 0, pairs = 0;
    for (const KeyItem& item : items) {
      keys += item.keys().size();
      const Range whole_tile = {item.keys().begin, item.keys().begin + 8};
      ForEachVisit(item, [&](KeyItem::Visit at) {
        for (int row = 4 * at.tile; row < 4 * at.tile + 4; ++row) {
          for (int key = whole_tile.begin; key < whole_tile.end; ++key) {
            const bool visible =
                row < segment.q_len && key < item.kv_len && item.band.Visible(row, key);
            ASSERT_TRUE(visible || !item.UnmaskedTiles(whole_tile, 4).contains(at.tile));
            pairs += visible ? 1 : 0;
          }
        }
      });
    }
    const auto [tiles, heads] = items[0].stride;
    const int strands = tiles * items[0].heads.size() + heads;
    EXPECT_EQ(keys, segment.batch * segment.kv_heads * segment.kv_len * strands);
    EXPECT_EQ(pairs, int64_t{segment.batch} * segment.heads *
                         VisiblePairs(segment.scoring.band, {0, segment.q_len}, segment.kv_len));
  });
}

// Or the kernel would wait for ever.
TEST(KeyItems, TakeTheirTurnsInTheOrderOfTheirClaimsAndLeaveNoneOut) {
  ForRandomKeyItems([](const Segment&, const std::vector<KeyItem>& items) {
    std::map<std::tuple<int, int, int>, Turn> latest;
    for (const KeyItem& item : items) {
      if (item.unseen) continue;
      ForEachVisit(item, [&](KeyItem::Visit at) {
        const Turn turn = item.TurnAt(at.tile, 4, 8);
        Turn& before =
            latest.try_emplace({item.sequence, at.head, at.tile}, Turn{-1}).first->second;
        ASSERT_FALSE(before.last);
        ASSERT_EQ(turn.number, before.number + 1);
        before = turn;
      });
    }
    for (const auto& [tile, turn] : latest) EXPECT_TRUE(turn.last);
  });
}

TEST(KeyOrder, GivesEachStrandAllItsTilesInAscendingOrder) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    test::Random random(seed);
    const auto draw = [&](int32_t most) { return static_cast<int32_t>(random.Between(1, most)); };
    const int32_t tiles = draw(14);
    const KeyOrder order = {draw(12), tiles, draw(14), draw(tiles)};
    std::vector<int32_t> next(order.strands);
    for (int32_t index = 0; index < order.strands * tiles; ++index) {
      const KeyOrder::Place place = order.At(index);
      ASSERT_EQ(place.tile, next.at(place.strand)++) << "seed " << seed;
    }
    EXPECT_EQ(next, std::vector(order.strands, tiles)) << "seed " << seed;
  }
}

TEST(Strands, GiveFewKeysManyItemsWhateverTheBatchAndTheOtherKvHeads) {
  Kernel kernel = kTinyFused;
  kernel.head_dim = kernel.tile_keys = kernel.tile_rows = 128;
  const auto strands = [&](int64_t q_len, int64_t kv_len, int64_t ratio,
                           const AttentionOptions& options = {}) {
    const auto count = [&](int64_t batch, int64_t kv_heads) {
      const test::Shape shape = {DType::kBFloat16, batch,   q_len, kv_len,
                                 kv_heads * ratio, kv_heads};
      return Part(BackwardSegmentOf(shape, options), kernel).strands.count;
    };
    EXPECT_EQ(count(1, 1), count(64, 8));
    return count(1, 1);
  };
  EXPECT_EQ(strands(4096, 77, 1), 8);
  EXPECT_EQ(strands(1 << 20, 77, 1), 128);
  EXPECT_EQ(strands(4096, 4096, 32), 8);
  EXPECT_EQ(strands(4096, 4096, 4), 1);
  EXPECT_EQ(strands(500, 77, 1), 1);
  EXPECT_EQ(strands(4096, 0, 1), 1);
  EXPECT_EQ(strands(4096, 4096, 8, {.causal = true, .window_left = 128}), 1);
}

TEST(BackwardKernelChoice, HopperFusesPlainSequencesOfManyRows) {
  const auto name = [](const test::Shape& shape, AttentionOptions options = {}) {
    const Segment segment = BackwardSegmentOf(shape, std::move(options)).forward;
    return ChooseKernel(KernelsFor(Family::kSm90), segment, Stage::kBackward).value()->name;
  };
  constexpr DType kType = DType::kBFloat16;
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 40}), "sm90_backward_bfloat16_d64");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 128}), "sm90_backward_bfloat16_d128");
  EXPECT_EQ(name({kType, 1, 63, 1, 1, 1, 128}), "sm90_backward_bfloat16_d128_general");
  EXPECT_EQ(name({kType, 1, 64, 0, 1, 1, 128}), "sm90_backward_bfloat16_d128_general");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 64}, {.softcap = 1}),
            "sm90_backward_bfloat16_d64_general");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 64}, {.dropout = 0.1, .seed = 1}),
            "sm90_backward_bfloat16_d64_dropout");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 64}, {.softcap = 1, .dropout = 0.1, .seed = 1}),
            "sm90_backward_bfloat16_d64_general");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 129}), "sm90_backward_bfloat16_d192");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 192, 128}), "sm90_backward_bfloat16_d192_dv128");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 64, 193}), "sm90_backward_bfloat16_d256");
  EXPECT_EQ(name({kType, 1, 64, 1, 1, 1, 256}, {.dropout = 0.1, .seed = 1}),
            "sm90_backward_bfloat16_d256_general");
  EXPECT_EQ(name({DType::kFloat32, 1, 64, 1, 1, 1, 128}), "sm80_backward_float32_d128_general");
}

TEST(BackwardKernelChoice, APortableDeviceTakesTheLargestTilesThatFitItsSharedMemory) {
  const auto choice = [](int room_kib, int64_t d, AttentionOptions options = {}) {
    std::vector<const Kernel*> kernels = KernelsFor(Family::kSm80);
    std::erase_if(kernels, [&](const Kernel* each) { return each->shared_bytes > room_kib << 10; });
    const Segment segment =
        BackwardSegmentOf({DType::kFloat16, 1, 64, 1, 1, 1, d}, std::move(options)).forward;
    const Kernel& kernel = *ChooseKernel(kernels, segment, Stage::kBackward).value();
    return kernel.fused() ? kernel.tile_keys : 0;
  };
  constexpr int kSweep = 0, kA100 = 163, kSm86 = 99;
  EXPECT_EQ(choice(kA100, 128), 128);
  EXPECT_EQ(choice(kA100, 256, {.dropout = 0.1, .seed = 1}), 64);
  EXPECT_EQ(choice(kA100, 64, {.softcap = 1}), kSweep);
  EXPECT_EQ(choice(kSm86, 64), 128);
  EXPECT_EQ(choice(kSm86, 128), 64);
  EXPECT_EQ(choice(kSm86, 256), kSweep);
  EXPECT_EQ(choice(kSm86, 576), kSweep);
}

}  // namespace
}  // namespace attnd::gpu::backward
