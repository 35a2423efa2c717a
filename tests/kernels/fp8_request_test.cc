// Requests whose q, k and v are FP8.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "tests/kernels/conformance.h"
#include "tests/support/draw.h"
#include "tests/support/hard_cases.h"

namespace attnd::test {
namespace {

// Returns the case with q, k and v rounded to `dtype`.
Case Converted(Case c, DType dtype) {
  for (const auto& [spec, data] :
       {std::pair(&c.spec.q, &c.q), {&c.spec.k, &c.k}, {&c.spec.v, &c.v}}) {
    *data = FromFloats(dtype, ToFloats(spec->dtype, *data));
    spec->dtype = dtype;
  }
  return c;
}

int64_t BatchOf(const Case& c) {
  return c.problem().ragged() ? std::ssize(c.spec.options.cu_seqlens_q) - 1 : c.spec.q.shape[0];
}

// Returns the case in FP8, with scales of any shape. Those of q and k come from draw_scale(random).
template <typename DrawScale>
Case InFp8(const Case& drawn, uint64_t seed, DrawScale draw_scale) {
  Case c = Converted(drawn, DType::kFloat8E4M3);
  const int64_t kv_heads = c.spec.k.shape.end()[-2], batch = BatchOf(c);
  AttentionOptions& options = c.spec.options;
  Random random(seed);
  for (std::vector<float>* scales : {&options.q_scale, &options.k_scale, &options.v_scale}) {
    scales->resize(random.OneOf<int64_t>({0, 1, kv_heads, batch * kv_heads}));
    for (float& scale : *scales)
      scale = scales == &options.v_scale ? 1 + random.Normal() / 4 : draw_scale(random);
  }
  return c;
}

Case WithAnyScales(const Case& drawn, uint64_t seed) {
  return InFp8(drawn, seed, [](Random& random) { return 1 + random.Normal() / 4; });
}

// Gives q and k so few bits that even FP8 tensor cores sum their products exactly.
Case WithExactScores(Case drawn, uint64_t seed) {
  const auto to_halves = [](Place, float x) { return std::round(2 * x) / 2; };
  Edit(drawn.spec.q, drawn.q, to_halves);
  Edit(drawn.spec.k, drawn.k, to_halves);
  return InFp8(drawn, seed, [](Random& random) {
    return random.OneOf({1.0f, 2.0f, 0.25f, -1.0f, -0.5f, 0.0f});
  });
}

// Returns the bfloat16 request over the products of an FP8 request's elements and scales.
Case Widened(const Case& narrow) {
  Case c = Converted(narrow, DType::kBFloat16);
  AttentionOptions& options = c.spec.options;
  const int64_t kv_heads = c.spec.k.shape.end()[-2], batch = BatchOf(narrow);
  const auto multiply = [&](const TensorSpec& spec, Bytes& data, std::vector<int64_t> ends,
                            std::vector<float>& scales) {
    if (scales.empty()) return;
    if (ends.empty()) ends = CuSeqlens(std::vector(batch, spec.shape[1]));
    Edit(spec, data, [&](Place at, float x) {
      const int64_t sequence = std::ranges::upper_bound(ends, at.token) - ends.begin() - 1;
      const int64_t kv_head = at.head * kv_heads / spec.shape.end()[-2];
      return x * scales[(sequence * kv_heads + kv_head) % scales.size()];
    });
    scales.clear();
  };
  multiply(c.spec.q, c.q, options.cu_seqlens_q, options.q_scale);
  multiply(c.spec.k, c.k, options.cu_seqlens_k, options.k_scale);
  multiply(c.spec.v, c.v, options.cu_seqlens_k, options.v_scale);
  return c;
}

// Returns the norm of the error of out, as a share of the norm of the float64 result.
double ErrorByNorm(const Case& c, const Result& result) {
  const std::vector<double> exact = ComputeReference(c.problem(), c.inputs()).out;
  const std::vector<float> got = ToFloats(DType::kBFloat16, result.out);
  double error = 0, norm = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(got.at(i) - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

bool HasQueries(const Case& c) { return c.problem().bytes().lse > 0; }

TEST_P(Conformance, Fp8RequestsHaveTheBitsOfBFloat16OrScoresFromFp8TensorCores) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    if (!TakeNext()) continue;
    const Case c = WithAnyScales(DrawCase(seed, {.max_length = 300}), seed);
    const Result result = RunDense(c);
    if (HasQueries(c) && HasFp8Scores(PlanOf(c.spec).name)) {
      EXPECT_EQ(AccuracyFailure(c, result, {.fp8_scores = true}), "");
      EXPECT_LT(ErrorByNorm(c, result), 0.01) << c.Describe();
    } else {
      const Case wide = Widened(c);
      ExpectSameBits(wide, RunDense(wide), result);
      ExpectAccurate(c, result);
    }
  }
}

TEST_P(Conformance, TheRuleForFp8ScoresFailsAnOutOfZeros) {
  const Case c = RandomCase({DType::kFloat8E4M3, 1, 64, 1024, 1, 1, 256});
  Result result = RunDense(c);
  EXPECT_EQ(AccuracyFailure(c, result, {.fp8_scores = true}), "");
  std::ranges::fill(result.out, std::byte{0});
  EXPECT_NE(AccuracyFailure(c, result, {.fp8_scores = true}), "");
}

TEST_P(Conformance, Fp8RequestsWithExactScoresMeetTheUsualRule) {
  for (uint64_t seed = 0; seed < (GetParam().is_gpu ? 120 : 20); seed += 2) {
    if (TakeNext()) ExpectAccurate(WithExactScores(DrawCase(seed), seed));
  }
}

TEST_P(Conformance, Fp8RequestsHaveTheSameBitsInAnyLayoutPartsOrCompany) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU has the bits of widened inputs";
  constexpr DType kDrawn = DType::kBFloat16;
  const Shape shapes[] = {{kDrawn, 3, 300, 300, 6, 2, 128},    {kDrawn, 2, 5, 4500, 8, 2, 128},
                          {kDrawn, 2, 333, 400, 3, 3, 256},    {kDrawn, 2, 70, 4500, 3, 1, 192},
                          {kDrawn, 2, 200, 200, 4, 2, 37, 99}, {kDrawn, 2, 9, 0, 2, 2, 128}};
  std::vector<Case> cases;
  for (const Shape& shape : shapes) {
    const uint64_t seed = cases.size();
    const Case drawn = RandomCase(shape, {.causal = seed % 2 == 0});
    ExpectAccurate(WithExactScores(drawn, seed));
    const Case& c = cases.emplace_back(WithAnyScales(drawn, seed));
    const Result alone = RunDense(c);
    for (const Layout layout : {Layout::kPadded, Layout::kHeadMajor, Layout::kUnaligned}) {
      for (const Parts mode : {Parts::kInOneRun, Parts::kIsolated})
        ExpectSameBits(c, alone, RunInParts(backend(), c, layout, mode, seed));
    }
  }
  const std::vector<Result> together = RunTogether(backend(), cases).value();
  for (size_t i = 0; i < cases.size(); ++i)
    ExpectSameBits(cases[i], RunDense(cases[i]), together[i]);
}

TEST_P(Conformance, Fp8RequestsOfTheHardCasesAreAccurate) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU has the bits of widened inputs";
  for (const HardCases& kind : AllHardCases()) {
    if (kind.large) continue;
    SCOPED_TRACE(kind.name);
    for (const Case& hard : kind.make()) {
      if (!TakeNext() || !HasQueries(hard)) continue;
      Case c = Converted(hard, DType::kFloat8E4M3);
      c.max_out_error.reset();  // Rounding undoes the ties that it rests on.
      // Repeating its columns makes v wide enough for the FP8 tensor cores.
      const Bytes v = std::exchange(c.v, {});
      const int64_t columns =
          std::exchange(c.spec.v.shape.back(), c.spec.q.shape.back() > 128 ? 256 : 128);
      for (int64_t row = 0; row < std::ssize(v); row += columns) {
        for (int64_t i = 0; i < c.spec.v.shape.back(); ++i) c.v.push_back(v[row + i % columns]);
      }
      const AccuracyOptions options = {.max_flops = 1e8,
                                       .fp8_scores = HasFp8Scores(PlanOf(c.spec).name)};
      EXPECT_EQ(AccuracyFailure(c, RunDense(c), options), "");
    }
  }
}

// A sum that FP8 tensor cores kept over all these keys would lose half of its value. With this many
// queries, the keys are one split.
TEST_P(Conformance, Fp8RequestsAreRightOver131072Keys) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the Python tests have a smaller head dim for the CPU";
  constexpr int64_t kQueries = 4096, kChecked = 4;
  for (const int64_t dim : {128, 256}) {
    Case c = RandomCase({DType::kFloat8E4M3, 1, kQueries, 131072, 1, 1, dim});
    for (const auto& [mean, bound] : {std::pair(0, 0.04), {1, 0.01}}) {
      if (mean == 1) Edit(c.spec.v, c.v, [](Place, float x) { return x + 1; });
      c.spec.q.shape[1] = kQueries;
      const Result result = RunDense(c);
      c.spec.q.shape[1] = kChecked;
      EXPECT_LT(ErrorByNorm(c, result), bound) << "d " << dim << ", v around " << mean;
    }
  }
}

}  // namespace
}  // namespace attnd::test
