// Every backend honours key ranges, block masks and key indices, alone and with every other option.
#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "tests/kernels/backward_runs.h"
#include "tests/kernels/conformance.h"
#include "tests/support/hard_cases.h"
#include "tests/support/patterns.h"

namespace attnd::test {
namespace {

int32_t AnyKey(Random& random, QueryPlace at) {
  return static_cast<int32_t>(random.Between(0, at.kv_len - 1));
}

// Gives the case a block mask that depends only on the row, or only on the key. It shows a block of
// 128 tokens if shows(its first token).
void SetStripes(Case& c, bool of_rows, bool (*shows)(int64_t token)) {
  constexpr int64_t kBlock = 128;
  const int64_t blocks = CeilDiv((of_rows ? c.spec.q : c.spec.k).shape[1], kBlock);
  c.spec.options.block_size = kBlock;
  c.spec.block_mask = {DType::kBool, {of_rows ? blocks : 1, of_rows ? 1 : blocks}};
  for (int64_t n = 0; n < blocks; ++n) c.block_mask.push_back(std::byte{shows(n * kBlock)});
}

bool InMostBlocks(int64_t token) { return token / 128 % 8 != 3; }
bool InOneLateBlock(int64_t token) { return token / 128 == 2100; }

TEST_P(Conformance, SparseDrawsAreAccurateAndKeepTheirBitsHoweverTheyRun) {
  std::vector<Case> cases;
  std::vector<Result> alone;
  for (uint64_t seed = 0; seed < (GetParam().is_gpu ? 160 : 32); ++seed) {
    const bool indexed = seed % 4 >= 2;
    if (!TakeNext()) continue;
    const Case& c = cases.emplace_back(DrawSparseCase(seed, indexed, {.max_length = 300}));
    const Result& result = alone.emplace_back(RunDense(c));
    if (!ExpectAccurate(c, result)) return;
    const Layout layout = seed % 3 == 0 ? Layout::kUnaligned : Layout::kHeadMajor;
    ExpectSameBits(c, result, RunInParts(backend(), c, layout, Parts::kIsolated, seed));
    ExpectSameOverPages(c);
  }
  const std::vector<Result> together = RunTogether(backend(), cases).value();
  for (size_t i = 0; i < cases.size(); ++i) ExpectSameBits(cases[i], alone[i], together[i]);
}

TEST_P(Conformance, SparseDrawsHaveAccurateGradientsHoweverTheyAreCut) {
  for (uint64_t seed = 200; seed < (GetParam().is_gpu ? 290 : 214); ++seed) {
    if (!TakeNext()) continue;
    const Case c = DrawSparseCase(seed, /*indexed=*/false, {.max_length = 300});
    const BackwardCase both = WithAllGradients(MakeBackwardCase(c, RunDense(c)));
    const Gradients gradients = RunAlone(backend(), both).value();
    EXPECT_EQ(GradientFailure(both, gradients, {.max_flops = 2e7}), "");
    EXPECT_EQ(BitDifference(both, gradients, RunInSlices(backend(), both, seed).value()), "");
  }
}

TEST_P(Conformance, SparseMasksAreAccurateOverManyTilesAndSplits) {
  Random random(1);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const Shape& shape :
         {Shape{dtype, 2, 700, 900, 2, 1, 64}, Shape{dtype, 2, 2, 5000, 8, 2, 64},
          Shape{dtype, 1, 400, 2600, 2, 2, 128}, Shape{dtype, 1, 70, 400, 2, 1, 320, 300}}) {
      if ((!GetParam().is_gpu && dtype != DType::kBFloat16) || !TakeNext()) continue;
      Case blocks = RandomCase(shape), ranges = blocks;
      SetBlockMask(blocks, 128, 0, 0.3, random);
      SetKeyRanges(ranges, [](QueryPlace at) {
        const int32_t first = (at.row / 150 + at.sequence) * at.kv_len / 7;
        return Range{first, first + at.kv_len / 4};
      });
      ExpectAccurate(blocks);
      ExpectAccurate(ranges);
    }
  }
}

// A weight of 0 would not cancel a NaN, so these keys were never multiplied.
TEST_P(Conformance, SparsePatternsNeverTouchTheKeysThatAreFarFromAnyTheyShow) {
  constexpr int32_t kKeys = 3072, kFirst = 1536, kEnd = 2304;
  Random random(2);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (int pattern = 0; pattern < 3; ++pattern) {
      if (!TakeNext()) continue;
      Case c = RandomCase({dtype, 1, 70, kKeys, 2, 1, 32});
      if (pattern == 0) {
        SetKeyRanges(c, [](QueryPlace at) { return Range{kFirst + at.row, kEnd}; });
      } else if (pattern == 1) {
        SetBlockMask(c, kEnd - kFirst, 2, 0, random);
        c.block_mask[2] = std::byte{1};
      } else {
        SetKeyIndices(c, 1, 40, [](QueryPlace at, int32_t n) { return kFirst + at.row + 7 * n; });
      }
      const Result clean = RunDense(c);
      Edit(c.spec.v, c.v,
           [](Place at, float x) { return kFirst <= at.token && at.token < kEnd ? x : NAN; });
      ExpectSameBits(c, clean, RunAlone(backend(), c));
      if (pattern == 2) continue;
      const BackwardCase both = MakeBackwardCase(c, clean);
      const Gradients gradients = RunAlone(backend(), both).value();
      for (const float x : ToFloats(dtype, gradients.dq)) ASSERT_TRUE(std::isfinite(x));
    }
  }
}

// On a GPU, each of these shows more tiles of keys than one list holds. The last instead hides more
// than one list looks at, so that its first round is empty.
TEST_P(Conformance, SparseGradientsSkipHiddenKeysAtAnyLength) {
  for (const auto& [shape, shows] :
       {std::pair{Shape{DType::kBFloat16, 1, 3, 90'000, 1, 1, 8}, &InMostBlocks},
        {Shape{DType::kFloat16, 1, 3, 12'000, 1, 1, 136, 8}, &InMostBlocks},
        {Shape{DType::kFloat32, 1, 3, 2'000, 1, 1, 264}, &InMostBlocks},
        {Shape{DType::kFloat32, 1, 3, 40'000, 1, 1, 4}, &InMostBlocks},
        {Shape{DType::kFloat32, 1, 3, 270'000, 1, 1, 4}, &InOneLateBlock}}) {
    if (!TakeNext()) continue;
    Case c = RandomCase(shape);
    SetStripes(c, /*of_rows=*/false, shows);
    BackwardCase both = MakeBackwardCase(c, RunDense(c));
    const Gradients clean = RunAlone(backend(), both).value();
    EXPECT_EQ(GradientFailure(both, clean), "");
    Edit(c.spec.v, both.forward.v,
         [shows = shows](Place at, float x) { return shows(at.token) ? x : NAN; });
    EXPECT_EQ(BitDifference(both, clean, RunAlone(backend(), both).value()), "");
  }
}

// These rows take many blocks of keys on the CPU, whose tasks pass most panels by.
TEST_P(Conformance, SparseGradientsOfPackedDocumentsHaveTheBitsOfTheirMask) {
  constexpr int32_t kLength = 3000, kDocument = 200;
  Case ranges = RandomCase({DType::kFloat32, 1, kLength, kLength, 2, 1, 16}), blocks = ranges,
       masked = ranges;
  SetKeyRanges(ranges, [](QueryPlace at) {
    const int32_t first = at.row / kDocument * kDocument;
    return Range{first, first + kDocument};
  });
  const auto set_diagonal = [](std::optional<TensorSpec>& spec, Bytes& data, int64_t size,
                               int64_t run) {
    spec = {DType::kBool, {size, size}};
    data.resize(size * size);
    for (int64_t row = 0; row < size; ++row)
      std::fill_n(&data[row * size + row / run * run], run, std::byte{1});
  };
  blocks.spec.options.block_size = kDocument;
  set_diagonal(blocks.spec.block_mask, blocks.block_mask, kLength / kDocument, 1);
  set_diagonal(masked.spec.mask, masked.mask, kLength, kDocument);
  BackwardCase both = MakeBackwardCase(masked, RunDense(masked));
  const Gradients expected = RunAlone(backend(), both).value();
  for (const Case& c : {ranges, blocks}) {
    both.forward = c;
    EXPECT_EQ(BitDifference(both, expected, RunAlone(backend(), both).value()), "");
    EXPECT_EQ(BitDifference(both, expected, RunInSlices(backend(), both, 1).value()), "");
  }
}

// Each tile of keys has more visits than one list holds. The reference would take too long, so the
// same pattern runs as a mask of one column too. That has no summary, and so skips nothing.
TEST_P(Conformance, SparseGradientsSkipHiddenRowsAtAnyLength) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU keeps no lists of tiles";
  for (const Shape& shape : {Shape{DType::kBFloat16, 1, 24'576, 24'576, 4, 1, 8},
                             {DType::kBFloat16, 1, 12'288, 12'288, 4, 1, 72, 8},
                             {DType::kFloat16, 1, 3'072, 3'072, 4, 1, 136, 8},
                             {DType::kFloat32, 1, 640, 640, 4, 1, 264},
                             {DType::kFloat32, 1, 2'048, 256, 16, 1, 264}}) {
    Case blocks = RandomCase(shape), masked = blocks;
    SetStripes(blocks, /*of_rows=*/true, InMostBlocks);
    masked.spec.mask = {DType::kBool, {shape.q_len, 1}};
    for (int64_t row = 0; row < shape.q_len; ++row)
      masked.mask.push_back(std::byte{InMostBlocks(row)});
    BackwardCase both = MakeBackwardCase(masked, RunDense(blocks));
    const Gradients expected = RunAlone(backend(), both).value();
    both.forward = blocks;
    Edit(MakeBackwardSpec(blocks.spec).dout, both.dout,
         [](Place at, float x) { return InMostBlocks(at.token) ? x : NAN; });
    EXPECT_EQ(BitDifference(both, expected, RunAlone(backend(), both).value()), "");
  }
}

TEST_P(Conformance, SparseIndicesAreAccurateForEveryGroupAndWidthAndOverSplits) {
  Random random(3);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const Shape& shape :
         {Shape{dtype, 3, 1, 900, 8, 2, 128}, Shape{dtype, 1, 2, 300, 34, 2, 200},
          Shape{dtype, 1, 3, 300, 48, 1, 64}, Shape{dtype, 1, 2, 200, 128, 1, 576, 512}}) {
      if ((!GetParam().is_gpu && dtype == DType::kFloat16) || !TakeNext()) continue;
      Case c = RandomCase(shape, {.causal = true});
      SetKeyIndices(c, shape.kv_heads, shape.head_dim > 256 ? 300 : 1700,
                    [&](QueryPlace at, int32_t) { return AnyKey(random, at); });
      ExpectAccurate(c);
      ExpectSameOverPages(c);
    }
  }
}

// A large batch has longer runs than a sequence alone, and its blocks claim several items each.
TEST_P(Conformance, SparseIndicesGiveASequenceTheSameBitsInALargeBatch) {
  Random random(4);
  Case c = RandomCase({DType::kBFloat16, 1, 2, 100, 8, 4, 16});
  SetKeyIndices(c, 1, 1600, [&](QueryPlace at, int32_t) { return AnyKey(random, at); });
  const Result alone = RunDense(c);
  const std::vector<Case> copies(GetParam().is_gpu ? 300 : 3, c);
  const std::vector<Result> together = RunTogether(backend(), copies).value();
  for (const Result& result : together) ASSERT_TRUE(ExpectSameBits(c, alone, result));
}

TEST_P(Conformance, SparseIndicesThatListEveryKeyPassTheHardCases) {
  const int64_t most_work = GetParam().is_gpu ? 4'000'000'000 : 2'000'000;
  const auto is_far = [](int64_t offset) { return std::abs(offset) > kMaxSequenceLength; };
  for (const HardCases& kind : AllHardCases()) {
    if (kind.large || !TakeNext()) continue;
    for (Case& c : kind.make()) {
      const int64_t keys = c.spec.k.shape.rbegin()[2];
      if (keys == 0 || keys > kMaxKeyIndices || keys * std::ssize(c.q) > most_work) continue;
      if (std::ranges::any_of(c.spec.options.k_offset, is_far)) continue;
      SetKeyIndices(c, 1, keys,
                    [](QueryPlace at, int32_t n) { return n < at.kv_len ? n : kNoKey; });
      ExpectAccurate(c);
    }
  }
}

TEST_P(Conformance, SparseIndicesOutOfRangeAreReportedForTheirSequenceAndNeverRead) {
  for (const int32_t bad : {-2, 9, 110, INT_MAX, INT_MIN}) {
    for (const Layout layout : {Layout::kDense, Layout::kPaged}) {
      // The causal flag would hide the key at 110 too.
      Case c =
          RandomCase({DType::kBFloat16, 3, 2, 100, 4, 2, 32}, {.causal = true, .k_offset = {10}});
      SetKeyIndices(c, 2, 600, [](QueryPlace, int32_t n) { return n % 100; });
      reinterpret_cast<int32_t*>(c.key_indices.data())[4 * 1200 - 1] = bad;
      const StagedCase staged = StagedCase::Create(backend(), c, layout).value();
      ASSERT_TRUE(backend().Run(staged.segments()).ok());
      EXPECT_EQ(staged.TakeRefusedIndices().value(), (std::vector{kNoKey, bad, kNoKey}));
      Result result;
      ASSERT_EQ(staged.Collect(staged.WholeSegments(), result), absl::OkStatus());
      ExpectAccurate(c, result);
    }
  }
}

}  // namespace
}  // namespace attnd::test
