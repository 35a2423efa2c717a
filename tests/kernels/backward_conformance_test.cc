// Every backend computes the reference's gradients, in bits that follow from a
// sequence's own inputs and options alone.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "tests/kernels/backward_runs.h"
#include "tests/kernels/conformance.h"
#include "tests/support/draw.h"
#include "tests/support/hard_cases.h"

namespace attnd::test {
namespace {

constexpr DType kGradientTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

class BackwardConformance : public Conformance {
 protected:
  absl::StatusOr<KernelPlan> BackwardPlan(const Shape& shape) const {
    const auto problem = BackwardProblem::Create(MakeBackwardSpec(MakeSpec(shape)));
    return backend().PlanBackward(problem->Segments(PlaceholderBackwardBuffers()).at(0));
  }

  // With out and lse from this backend's forward pass.
  BackwardCase Prepare(const Case& c) const { return MakeBackwardCase(c, RunDense(c)); }

  Gradients Differentiate(const BackwardCase& c) const { return RunAlone(backend(), c).value(); }

  static void ExpectRight(const BackwardCase& c, const absl::StatusOr<Gradients>& got) {
    ASSERT_TRUE(got.ok()) << c.forward.Describe() << "\n" << got.status();
    // The reference is far slower than any kernel, so a large case has some KV heads checked.
    EXPECT_EQ(GradientFailure(c, *got, {.max_flops = 2e7}), "");
  }

  void ExpectRight(const Case& c) const {
    const BackwardCase prepared = Prepare(c);
    ExpectRight(prepared, RunAlone(backend(), prepared));
  }

  static void ExpectSame(const BackwardCase& c, const Gradients& expected,
                         const absl::StatusOr<Gradients>& got) {
    ASSERT_TRUE(got.ok()) << c.forward.Describe() << "\n" << got.status();
    EXPECT_EQ(BitDifference(c, expected, *got), "");
  }
};

std::vector<BackendKind> BackwardBackends() {
  std::vector<BackendKind> kinds = AllBackends();
#ifdef ATTND_HAVE_CUDA
  kinds.push_back(SmallCudaBackend());
#endif
  return kinds;
}

INSTANTIATE_TEST_SUITE_P(, BackwardConformance, testing::ValuesIn(BackwardBackends()),
                         testing::PrintToStringParamName());

TEST_P(BackwardConformance, DrawsAreAccurate) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const DrawLimits limits =
        seed % 5 == 0 ? DrawLimits{50, GetParam().max_head_dim} : DrawLimits{220, 48};
    if (!TakeNext()) continue;
    BackwardCase c = Prepare(DrawCase(seed, limits));
    if (seed % 3 > 0) c = WithAllGradients(std::move(c));
    ExpectRight(c, RunAlone(backend(), c));
  }
}

TEST_P(BackwardConformance, ABiasGetsItsGradientSummedOverAnyAxesInBitsThatNoCutChanges) {
  for (int axes = 0; axes < 16; ++axes) {
    if (!TakeNext()) continue;
    // On a GPU, the larger head dims take the products in several pieces.
    const int64_t d = GetParam().is_gpu && axes % 4 == 3 ? 136 : 8;
    ProblemSpec spec =
        MakeSpec({kGradientTypes[axes % 3], 3, 70, 200, 4, 2, d}, {.causal = axes % 5 == 0});
    spec.bias = {kGradientTypes[axes / 2 % 3], {3, 4, 70, 200}};
    for (int axis = 0; axis < 4; ++axis) {
      if ((axes >> axis & 1) == 0) spec.bias->shape[axis] = 1;
    }
    const BackwardCase c = WithAllGradients(Prepare(RandomCase(spec)));
    const Gradients whole = Differentiate(c);
    ExpectRight(c, whole);
    ExpectSame(c, whole, RunInSlices(backend(), c, axes));
  }
}

TEST_P(BackwardConformance, ABiasThatMeetsNoScoreGetsAGradientOfZero) {
  for (const Shape& shape : {Shape{.batch = 0, .kv_len = 3}, Shape{.q_len = 0, .kv_len = 3}}) {
    ProblemSpec spec = MakeSpec(shape, {.sinks = {1}});
    spec.bias = {DType::kFloat16, {3}};
    const Gradients got = Differentiate(WithAllGradients(Prepare(RandomCase(spec))));
    EXPECT_THAT(ToFloats(DType::kFloat16, got.dbias), testing::ElementsAre(0, 0, 0));
  }
}

TEST_P(BackwardConformance, LengthsAndBandsOnEachSideOfATileEdgeAreAccurate) {
  // On a GPU, each of these has a kernel with tiles of its own.
  for (const auto& [dtype, d] : {std::pair(DType::kFloat32, 16),
                                 {DType::kBFloat16, 16},
                                 {DType::kFloat16, 72},
                                 {DType::kBFloat16, 136},
                                 {DType::kBFloat16, 200}}) {
    const KernelPlan plan = BackwardPlan({dtype, 1, 1000, 1000, 1, 1, d}).value();
    for (const int64_t q_len : {plan.tile_rows - 1, plan.tile_rows, plan.tile_rows + 1}) {
      for (const int64_t edge : {plan.tile_keys - 1, plan.tile_keys, plan.tile_keys + 1}) {
        const Shape shape = {dtype, 1, q_len, edge + plan.tile_keys, 1, 1, d};
        for (const AttentionOptions& options :
             {AttentionOptions{},
              {.causal = true, .q_offset = {edge}},
              {.q_offset = {edge}, .window_left = 1, .window_right = 0},
              {.causal = true, .window_left = edge},
              {.causal = true, .window_left = 5, .sink_tokens = edge}}) {
          if (TakeNext()) ExpectRight(RandomCase(shape, options));
        }
      }
    }
    if (!GetParam().is_gpu) break;
  }
}

// Many blocks of keys then add to each row's dq, and on a GPU they are more than run at once.
TEST_P(BackwardConformance, LongSequencesAreAccurateAndRepeatableAndMayGiveUpTheOrder) {
  for (const int64_t d : {24, 72, 200}) {
    if (d > 128 && !GetParam().is_gpu) break;
    const int64_t batch = !GetParam().is_gpu ? 1 : d > 128 ? 7 : 12;
    for (const AttentionOptions& options :
         {AttentionOptions{},
          {.causal = true, .sinks = {0, 1, 2, 3}},
          {.causal = true, .q_offset = {-70}, .window_left = 150, .sink_tokens = 130}}) {
      if (!TakeNext()) continue;
      BackwardCase c = Prepare(RandomCase({DType::kBFloat16, batch, 330, 800, 4, 2, d}, options));
      const Gradients first = Differentiate(c);
      ExpectRight(c, first);
      ExpectSame(c, first, RunAlone(backend(), c));
      ExpectSame(c, first, RunInSlices(backend(), c, d));
      c.deterministic = false;
      ExpectRight(c, RunInSlices(backend(), c, d));
    }
  }
}

// A GPU deals the rows out to several blocks, each with its own share of dk and dv.
TEST_P(BackwardConformance, FewKeysWithManyRowsAreAccurateInBitsThatNoCutOrBatchChanges) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU does not deal rows out";
  for (int n = 0; const Shape& shape : {Shape{DType::kBFloat16, 3, 1700, 77, 1, 1, 64},
                                        {DType::kBFloat16, 2, 300, 270, 14, 2, 72, 20},
                                        {DType::kBFloat16, 2, 130, 150, 24, 1, 192, 128},
                                        {DType::kBFloat16, 2, 900, 100, 3, 1, 250},
                                        {DType::kFloat16, 2, 40, 130, 32, 1, 136},
                                        {DType::kFloat32, 2, 600, 70, 4, 2, 10}}) {
    for (const AttentionOptions& options :
         {AttentionOptions{.sinks = std::vector<float>(shape.heads, 1)},
          {.causal = true, .q_offset = {-5}},
          {.causal = true, .q_offset = {0}, .window_left = 40, .sink_tokens = 3},
          {.dropout = 0.2, .seed = 1}}) {
      const BackwardCase c = Prepare(RandomCase(shape, options));
      const Gradients whole = Differentiate(c);
      ExpectRight(c, whole);
      ExpectSame(c, whole, RunInSlices(backend(), c, n++));
      ExpectSame(c, whole, RunTogether(backend(), std::vector{c, c}).value()[1]);
    }
  }
}

// On a GPU, these head dims have kernels of their own for sequences with many rows.
TEST_P(BackwardConformance, WideHeadsOfManyRowsAreAccurateInAnyLayoutAndSlices) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU has one kernel for all head dims";
  for (int n = 0;
       const auto& [d, dv] :
       {std::pair(192, 128), {129, 7}, {192, 192}, {40, 160}, {256, 256}, {201, 64}, {8, 250}}) {
    const DType dtype = kGradientTypes[n % 2];
    const AttentionOptions options[] = {
        {}, {.scale = -2, .causal = true}, {.causal = true, .q_offset = {-70}}};
    const BackwardCase c = Prepare(RandomCase({dtype, 2, 150, 290, 4, 2, d, dv}, options[n % 3]));
    const Gradients whole = Differentiate(c);
    ExpectRight(c, whole);
    ExpectSame(c, whole, RunAlone(backend(), c, Layout::kUnaligned));
    ExpectSame(c, whole, RunInSlices(backend(), c, n++));
  }
}

// A sum that is read too early shows in only some blocks, so this compares all of many.
TEST_P(BackwardConformance, BlocksThatStartTogetherLoseNoShareOfDq) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "too large for the CPU";
  for (const int64_t d : {64, 128, 256}) {
    const int64_t heads = d > 128 ? 4 : 16;
    BackwardCase c =
        Prepare(RandomCase({DType::kBFloat16, 2, 1024, 1024, heads, heads, d}, {.causal = true}));
    const Gradients first = Differentiate(c);
    const std::vector<float> ordered = ToFloats(DType::kBFloat16, first.dq);
    for (int run = 0; run < 4; ++run) {
      c.deterministic = run % 2 == 0;
      const Gradients again = Differentiate(c);
      if (c.deterministic) ExpectSame(c, first, again);
      const std::vector<float> dq = ToFloats(DType::kBFloat16, again.dq);
      const auto near = [](float a, float b) {
        return std::abs(a - b) <= 0x1p-7f * std::abs(a) + 0x1p-20f;
      };
      ASSERT_TRUE(std::ranges::equal(ordered, dq, near)) << "d " << d << ", run " << run;
    }
  }
}

// A GPU has other kernels for sequences with more rows.
TEST_P(BackwardConformance, ExtremeScoresOfManyRowsAreAccurate) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int64_t d : {32, 128, 192, 256}) {
      if (d > 128 && !GetParam().is_gpu) break;
      for (const float score : {-100.0f, -1e4f, 1e4f}) {
        Case c = RandomCase({dtype, 1, 150, 200, 1, 1, d}, {.scale = 0.125, .causal = d == 32});
        // In every third row, and so beside tame ones.
        Edit(c.spec.q, c.q, [](Place at, float x) {
          return at.column != 0 ? x : at.token % 3 == 0 ? 32 : 0;
        });
        Edit(c.spec.k, c.k, [&](Place at, float x) { return at.column == 0 ? score / 4 : x; });
        if (TakeNext()) ExpectRight(c);
      }
    }
  }
}

TEST_P(BackwardConformance, HeadDimsUpToTheLimitAreAccurate) {
  const int64_t most = GetParam().max_head_dim;
  for (int64_t d = 1; d <= most; d += d < 34 ? 1 : 17) {
    const Shape shape = {kGradientTypes[d % 3], 1, 9, 11, 2, 1, d, most + 1 - d};
    if (TakeNext()) ExpectRight(RandomCase(shape, {.causal = true}, d));
  }
  ExpectRight(RandomCase({DType::kFloat32, 1, 70, 100, 1, 1, most}));
}

TEST_P(BackwardConformance, WideHeadsAreAccurateInBitsThatNoCutChanges) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU has one kernel for all head dims";
  uint64_t seed = 0;
  for (const auto& [d, dv] : {std::pair(576, 512), {257, 8}, {40, 385}, {512, 576}}) {
    for (const DType dtype : kGradientTypes) {
      ProblemSpec spec = MakeSpec({dtype, 2, 70, 150, 2, 1, d, dv}, {.causal = ++seed % 2 == 0});
      if (seed % 4 == 1) spec.options = {.softcap = 3, .sinks = {0, 1}, .dropout = 0.2, .seed = 1};
      if (seed % 4 == 2) spec.bias = {DType::kFloat32, {70, 150}};
      Case forward = RandomCase(spec, seed);
      if (seed % 8 == 2) Fill(*spec.bias, forward.bias, -8192);  // Its lse is too coarse.
      const BackwardCase c = WithAllGradients(Prepare(forward));
      const Gradients whole = Differentiate(c);
      ExpectRight(c, whole);
      ExpectSame(c, whole, RunInSlices(backend(), c, seed));
    }
  }
}

TEST_P(BackwardConformance, AVThatIsAPartOfKAddsItsGradientToDk) {
  for (uint64_t seed = 0; seed < 24; ++seed) {
    if (!TakeNext()) continue;
    const Shape latent = {kGradientTypes[seed % 3], 1, 20, 70, 2, 1, 576, 512};
    Case whole = seed % 8 == 0 ? RandomCase(latent) : DrawCase(seed, {200, 48});
    const int64_t size = SizeOf(whole.spec.k.dtype), d = whole.spec.k.shape.back();
    const int64_t dv = whole.spec.v.shape.back() = std::min(whole.spec.v.shape.back(), d);
    whole.v.clear();
    for (auto row = whole.k.begin(); row != whole.k.end(); row += d * size)
      whole.v.insert(whole.v.end(), row, row + dv * size);
    BackwardCase c = WithAllGradients(Prepare(whole));
    const Gradients apart = Differentiate(c);

    c.forward = WithValueInKey(whole);
    const Gradients joined = Differentiate(c);
    ExpectRight(c, joined);
    EXPECT_EQ(joined.dq, apart.dq);
    EXPECT_THAT(joined.dv, testing::IsEmpty());
    ExpectSame(c, joined, RunAlone(backend(), c, Layout::kUnaligned));
    ExpectSame(c, joined, RunInSlices(backend(), c, seed));
  }
}

TEST_P(BackwardConformance, HardCasesAreAccurate) {
  for (const HardCases& kind : BackwardHardCases()) {
    SCOPED_TRACE(kind.name);
    for (const Case& c : kind.make()) ExpectRight(c);
  }
}

TEST_P(BackwardConformance, HardCasesOfTheForwardPassAreAccurate) {
  for (const HardCases& kind : AllHardCases()) {
    SCOPED_TRACE(kind.name);
    if (kind.large && GetParam().thinning > 1) continue;
    for (int n = 0; const Case& c : kind.make()) {
      if (kind.large ? n++ % 3 == 0 : TakeNext()) ExpectRight(c);
    }
  }
}

TEST_P(BackwardConformance, WhatNoVisiblePairTouchesIsExactlyZero) {
  // Rows 0 to 99 see no key, and the keys from 30 on no row.
  for (const DType dtype : kGradientTypes) {
    const Gradients got = Differentiate(
        Prepare(RandomCase({dtype, 1, 130, 300, 1, 1, 8},
                           {.causal = true, .q_offset = {-100}, .sinks = {-INFINITY}})));
    const size_t row = 8 * SizeOf(dtype);
    for (const std::span<const std::byte> zeros :
         {std::span(got.dq).first(100 * row), std::span(got.dk).subspan(30 * row),
          std::span(got.dv).subspan(30 * row)}) {
      EXPECT_THAT(ToFloats(dtype, zeros), testing::Each(0));
    }
    EXPECT_THAT(ToFloats(DType::kFloat32, got.dsinks), testing::ElementsAre(0));
  }
}

TEST_P(BackwardConformance, NanShowsInItsOwnSequenceAndInNoOther) {
  for (const DType dtype : kGradientTypes) {
    for (const char tensor : {'q', 'k', 'v', 'd'}) {
      Case c = RandomCase({dtype, 3, 67, 67, 2, 1, 20}, {.causal = true, .sinks = {0, 1}});
      const auto spoil = [](Place at, float x) {
        return at.token == 80 && at.column == 7 ? NAN : x;
      };
      if (tensor == 'q') Edit(c.spec.q, c.q, spoil);
      if (tensor == 'k') Edit(c.spec.k, c.k, spoil);
      if (tensor == 'v') Edit(c.spec.v, c.v, spoil);
      BackwardCase prepared = Prepare(c);
      if (tensor == 'd') Edit(c.problem().out_spec(), prepared.dout, spoil);
      const Gradients got = Differentiate(prepared);
      ExpectRight(prepared, got);
      EXPECT_TRUE(std::isnan(ToFloats(dtype, got.dk)[80 * 20])) << tensor;
    }
  }
}

// As in a context that is spread over devices: out and lse are those of all the keys.
TEST_P(BackwardConformance, AShardOfTheKeysGetsItsShareOfTheGradients) {
  for (const float bias : {0.0f, 8192.0f}) {
    ProblemSpec spec = MakeSpec({DType::kFloat32, 1, 40, 200, 1, 1, 16});
    spec.bias = {DType::kFloat32, {1}};
    Case c = RandomCase(spec);
    Fill(*spec.bias, c.bias, bias);
    BackwardCase shard = Prepare(c);
    const std::vector<float> whole = ToFloats(DType::kFloat32, Differentiate(shard).dk);
    shard.forward.spec.k.shape[1] = shard.forward.spec.v.shape[1] = 100;
    const std::vector<float> half = ToFloats(DType::kFloat32, Differentiate(shard).dk);
    EXPECT_THAT(half, testing::Pointwise(testing::FloatNear(0x1p-21f * (1 + bias)),
                                         std::vector(whole.begin(), whole.begin() + 100 * 16)));
  }
}

TEST_P(BackwardConformance, OffsetsPastTwoToThe31ElementsAreAccurate) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const BackwardCase c = Prepare(RandomCase({dtype, 1, 100, 100, 2, 1, 16}, {.causal = true}));
    ExpectRight(c, RunWithHugeStride(backend(), c));
  }
}

TEST_P(BackwardConformance, BitsDoNotDependOnTheRunTheLayoutOrTheSlices) {
  for (uint64_t seed = 2000; seed < 2040; ++seed) {
    if (!TakeNext()) continue;
    BackwardCase c = Prepare(DrawCase(seed, {.max_length = 500, .max_head_dim = 64}));
    if (seed % 3 > 0) c = WithAllGradients(std::move(c));
    const Gradients whole = Differentiate(c);
    for (const Layout layout :
         {Layout::kDense, Layout::kPadded, Layout::kHeadMajor, Layout::kUnaligned}) {
      SCOPED_TRACE(testing::Message() << "layout " << static_cast<int>(layout));
      ExpectSame(c, whole, RunAlone(backend(), c, layout));
    }
    ExpectSame(c, whole, RunInSlices(backend(), c, seed));
  }
}

TEST_P(BackwardConformance, BitsDoNotDependOnNeighbours) {
  std::vector<BackwardCase> cases;
  for (uint64_t seed = 3000; seed < 3040; ++seed) {
    if (TakeNext())
      cases.push_back(
          WithAllGradients(Prepare(DrawCase(seed, {.max_length = 300, .max_head_dim = 64}))));
  }
  const std::vector<Gradients> together = RunTogether(backend(), cases).value();
  for (size_t i = 0; i < cases.size(); ++i)
    ExpectSame(cases[i], Differentiate(cases[i]), together[i]);
}

TEST_P(BackwardConformance, BitsDoNotDependOnWhetherABatchIsRagged) {
  const Shape shape = {DType::kFloat32, 3, 70, 110, 4, 2, 16};
  AttentionOptions options = {.causal = true, .sinks = {0, 1, 2, 3}};
  const BackwardCase uniform = Prepare(RandomCase(shape, options));
  options.cu_seqlens_q = CuSeqlens({70, 70, 70});
  options.cu_seqlens_k = CuSeqlens({110, 110, 110});
  BackwardCase ragged = uniform;
  ragged.forward.spec = MakeSpec(shape, options);
  ExpectSame(ragged, Differentiate(uniform), RunAlone(backend(), ragged));
}

TEST_P(BackwardConformance, ScratchIsLinearInLengthAndTilesFollowFromOneSequence) {
  const auto plan = [&](int64_t batch, int64_t length) {
    return BackwardPlan({DType::kBFloat16, batch, length, length, 8, 2, 128}).value();
  };
  const KernelPlan one = plan(1, 1 << 14);
  EXPECT_LE(one.scratch_bytes, (1 << 14) * 8 * (128 + 8) * sizeof(float));
  EXPECT_LE(plan(1, 1 << 24).scratch_bytes, 1024 * one.scratch_bytes);
  EXPECT_EQ(plan(1, 1 << 24).workspace_bytes, plan(1, 1 << 23).workspace_bytes);
  EXPECT_EQ(std::string_view(one.name), plan(300, 1 << 14).name);
  EXPECT_EQ(one.tile_keys, plan(300, 1 << 14).tile_keys);
}

}  // namespace
}  // namespace attnd::test
