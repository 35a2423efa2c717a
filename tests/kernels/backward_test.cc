// The backward pass apart from its arithmetic: validation, the accuracy rule against wrong results,
// and what only the CPU has.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "tests/kernels/backward_runs.h"
#include "tests/kernels/runs.h"
#include "tests/support/patterns.h"

namespace attnd::test {
namespace {

using ::testing::HasSubstr;

BackwardSegment FirstBackwardSegment(const Shape& shape, const AttentionOptions& options = {}) {
  const auto problem = BackwardProblem::Create(MakeBackwardSpec(MakeSpec(shape, options)));
  return problem->Segments(PlaceholderBackwardBuffers()).at(0);
}

// The best gradients that the dtype can hold.
Gradients RoundedGradients(const BackwardCase& c) {
  const ReferenceGradients exact = ComputeReferenceGradients(c.problem(), c.inputs());
  const auto round = [](DType dtype, const std::vector<double>& values) {
    return FromFloats(dtype, std::vector<float>(values.begin(), values.end()));
  };
  const DType dtype = c.forward.spec.q.dtype;
  return {round(dtype, exact.dq), round(dtype, exact.dk), round(dtype, exact.dv),
          round(DType::kFloat32, exact.dsinks)};
}

TEST(BackwardProblem, GivesItsSizesAndASegmentForEverySequence) {
  const ProblemSpec spec = MakeSpec(
      {.dtype = DType::kBFloat16, .heads = 2, .kv_heads = 1, .head_dim = 16, .value_dim = 8},
      {.sinks = {0, 0}, .cu_seqlens_q = {0, 0, 5, 5}, .cu_seqlens_k = {0, 3, 7, 7}});
  const BackwardProblem problem = BackwardProblem::Create(MakeBackwardSpec(spec)).value();
  EXPECT_EQ(problem.dsinks_spec(), (TensorSpec{DType::kFloat32, {3, 2}}));
  EXPECT_EQ(problem.bytes().inputs(), 2 * (10 * (16 + 8 + 8) + 7 * (16 + 8)) + 4 * (10 + 2));
  EXPECT_EQ(problem.bytes().outputs(), 2 * (10 * 16 + 7 * (16 + 8)) + 4 * 6);
  EXPECT_EQ(problem.Segments(PlaceholderBackwardBuffers()).size(), 3);
}

TEST(BackwardProblem, NamesTheFieldThatIsWrong) {
  const auto refusal = [](void (*spoil)(BackwardSpec&)) {
    BackwardSpec spec = MakeBackwardSpec(MakeSpec({DType::kFloat16, 2, 5, 7, 4, 2, 16, 8}));
    spoil(spec);
    return BackwardProblem::Create(spec).status().ToString();
  };
  EXPECT_EQ(refusal([](BackwardSpec& s) { s.dout = s.forward.q; }),
            "INVALID_ARGUMENT: dout.shape: got [2, 5, 4, 16], expected [2, 5, 4, 8]");
  EXPECT_EQ(refusal([](BackwardSpec& s) { s.dlse = s.out; }),
            "INVALID_ARGUMENT: dlse.dtype: got float16, expected float32");
  EXPECT_EQ(refusal([](BackwardSpec& s) { s.bias_gradient = true; }),
            "INVALID_ARGUMENT: bias: got nothing, expected one with bias_gradient");
  EXPECT_THAT(refusal([](BackwardSpec& s) { s.out.dtype = DType::kFloat32; }),
              HasSubstr("out.dtype: got float32, expected float16"));
  EXPECT_THAT(refusal([](BackwardSpec& s) {
                s.lse.shape = {2, 4, 5};
              }),
              HasSubstr("lse.shape: got [2, 4, 5], expected [2, 5, 4]"));
  EXPECT_THAT(refusal([](BackwardSpec& s) { s.forward.options.softcap = -1; }),
              HasSubstr("softcap: got -1"));
}

TEST(BackwardSegment, VisitingRowsAndFlopsAgreeWithBruteForce) {
  Random random(1);
  for (int i = 0; i < 2000; ++i) {
    BackwardSegment segment = FirstBackwardSegment(
        {.q_len = random.Between(0, 12), .kv_len = 12, .head_dim = 2, .value_dim = 1},
        {.q_offset = {random.Between(-15, 15)},
         .window_left = random.Between(-1, 5),
         .window_right = random.Between(-1, 5),
         .sink_tokens = random.Between(0, 3)});
    const auto begin = static_cast<int32_t>(random.Between(0, 11));
    segment.keys = {begin, static_cast<int32_t>(random.Between(begin + 1, 12))};
    const Band& band = segment.forward.scoring.band;
    const Range rows = VisitingRows(band, segment.keys, segment.forward.q_len);
    int pairs = 0;
    for (int row = 0; row < segment.forward.q_len; ++row) {
      const int before = pairs;
      for (int key = begin; key < segment.keys.end; ++key) pairs += band.Visible(row, key);
      ASSERT_EQ(rows.contains(row), pairs > before) << "draw " << i << ", row " << row;
    }
    ASSERT_EQ(Flops(segment), 16 * pairs) << "draw " << i;
  }
}

TEST(GradientRule, AcceptsTheRoundedReferenceAndNamesAnElementThatIsALittleOff) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    const BackwardCase c =
        MakeBackwardCase(RandomCase({dtype, 2, 9, 12, 2, 2, 8}, {.sinks = {1, 2}}), {});
    const Gradients right = RoundedGradients(c);
    EXPECT_EQ(GradientFailure(c, right), "");
    const auto failure = [&](Bytes Gradients::*which, const TensorSpec& spec, float error) {
      Gradients wrong = right;
      Edit(spec, wrong.*which,
           [&, i = 0](Place, float x) mutable { return i++ == 3 ? x + error : x; });
      return GradientFailure(c, wrong);
    };
    const ProblemSpec& spec = c.forward.spec;
    const auto little = static_cast<float>(dtype == DType::kFloat32 ? 1e-4 : 32 * Epsilon(dtype));
    for (const float error : {little, INFINITY, NAN}) {
      EXPECT_THAT(failure(&Gradients::dq, spec.q, error), HasSubstr("dq[0, 0, 0, 3]: got"));
      EXPECT_THAT(failure(&Gradients::dk, spec.k, error), HasSubstr("dk[0, 0, 0, 3]: got"));
      EXPECT_THAT(failure(&Gradients::dv, spec.v, error), HasSubstr("dv[0, 0, 0, 3]: got"));
      EXPECT_THAT(failure(&Gradients::dsinks, c.problem().dsinks_spec(), error),
                  HasSubstr("dsinks[1, 1]: got"));
    }
  }
}

TEST(GradientRule, WantsANanWhereItBelongsAndNotInANeighbour) {
  const BackwardCase clean =
      MakeBackwardCase(RandomCase({.batch = 2, .q_len = 3, .kv_len = 3}), {});
  BackwardCase spoiled = clean;
  Edit(clean.forward.spec.v, spoiled.forward.v,
       [](Place at, float x) { return at.token == 0 ? NAN : x; });
  Gradients gradients = RoundedGradients(spoiled);
  EXPECT_EQ(GradientFailure(spoiled, gradients), "");
  EXPECT_THAT(GradientFailure(spoiled, RoundedGradients(clean)), HasSubstr("dq[0, 0, 0, 0]"));
  Fill(clean.forward.spec.v, gradients.dv, NAN);
  EXPECT_THAT(GradientFailure(spoiled, gradients), HasSubstr("dv[1, 0, 0, 0]"));
}

TEST(GradientRule, SamplesALargeProblemButAlwaysItsFirstAndLastKvHead) {
  const BackwardCase c = MakeBackwardCase(RandomCase({DType::kFloat32, 3, 4, 4, 2, 2, 1}), {});
  for (const int head : {0, 1, 5}) {
    Gradients wrong = RoundedGradients(c);
    Edit(c.forward.spec.v, wrong.dv,
         [&](Place at, float x) { return at.token / 4 * 2 + at.head == head ? x + 1 : x; });
    EXPECT_NE(GradientFailure(c, wrong), "");
    EXPECT_EQ(GradientFailure(c, wrong, {.max_flops = 0}).empty(), head == 1);
  }
}

// One long KV head is split over the threads, which then hand dq on to each other.
TEST(CpuBackward, BitsDoNotDependOnTheNumberOfThreads) {
  const Shape shape = {DType::kFloat32, 1, 700, 1500, 1, 1, 40};
  const auto one = MakeCpuBackend(1);
  const std::unique_ptr<Backend> others[] = {MakeCpuBackend(2), MakeCpuBackend(16)};
  Case ranges = RandomCase({DType::kFloat32, 1, 3000, 3000, 2, 1, 16}), blocks = ranges;
  SetKeyRanges(ranges, [](QueryPlace at) { return Range{at.row / 200 * 200, at.row + 1}; });
  Random random(1);
  SetBlockMask(blocks, 128, 0, 0.03, random);
  for (const Case& forward :
       {ranges, blocks, RandomCase(shape, {.sinks = {1}}), RandomCase(shape, {.causal = true}),
        RandomCase(shape, {.causal = true, .q_offset = {-100}}),
        RandomCase(shape, {.causal = true, .window_left = 150, .sink_tokens = 4}),
        RandomCase(shape, {.q_offset = {400}, .window_left = 90, .window_right = 90}),
        RandomCase({DType::kBFloat16, 2, 100, 900, 6, 2, 128}, {.causal = true})}) {
    const BackwardCase c = MakeBackwardCase(forward, RunAlone(*one, forward).value());
    const Gradients expected = RunAlone(*one, c).value();
    for (const std::unique_ptr<Backend>& other : others) {
      EXPECT_EQ(BitDifference(c, expected, RunAlone(*other, c).value()), "");
    }
  }
}

TEST(CpuBackward, RefusesWhatItCannotRun) {
  const auto backend = MakeCpuBackend(1);
  const auto refusal = [&](void (*spoil)(BackwardSegment&)) {
    BackwardSegment segments[2];
    segments[0] = FirstBackwardSegment({.batch = 2, .kv_len = 200});
    segments[0].scratch = segments[0].dq.data;
    segments[1] = segments[0];
    spoil(segments[1]);
    return backend->RunBackward(segments).ToString();
  };
  using S = BackwardSegment;
  EXPECT_THAT(refusal([](S& s) { s.keys = {0, 64}; }), HasSubstr("keys: got [0, 64)"));
  EXPECT_THAT(refusal([](S& s) { s.keys = {96, 288}; }), HasSubstr("keys: got [96, 288)"));
  EXPECT_THAT(refusal([](S& s) { s.sequences = {1, 3}; }), HasSubstr("sequences: got [1, 3)"));
  EXPECT_THAT(refusal([](S& s) { s.scratch = nullptr; }), HasSubstr("scratch: got none"));
  EXPECT_THAT(refusal([](S& s) { s.sequences = {1, 2}; }), HasSubstr("scratch: got two parts"));
  EXPECT_THAT(refusal([](S& s) { s.forward.head_dim = 577; }), HasSubstr("head dim: got 577"));
  EXPECT_THAT(refusal([](S& s) { s.forward.page_table.pages = &s.keys.begin; }),
              HasSubstr("page_table: got pages"));
}

}  // namespace
}  // namespace attnd::test
