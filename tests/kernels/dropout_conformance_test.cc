// Every backend drops the weights that the reference drops, and those are as good as random.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <cmath>
#include <vector>

#include "tests/kernels/backward_runs.h"
#include "tests/kernels/conformance.h"

namespace attnd::test {
namespace {

// With equal scores and the identity for v, out shows the weights themselves.
TEST_P(Conformance, DropoutDropsExactlyTheWeightsThatItsCodesName) {
  constexpr int kKeys = 128, kRows = 150, kHeads = 4;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    Case c = RandomCase({dtype, 2, kRows, kKeys, kHeads, 2, 16, kKeys}, {.scale = 0,
                                                                         .q_offset = {-5},
                                                                         .k_offset = {7},
                                                                         .dropout = 0.5,
                                                                         .seed = 3,
                                                                         .first_sequence = 9,
                                                                         .first_head = 2});
    Edit(c.spec.v, c.v,
         [](Place at, float) { return at.token % kKeys == at.column ? 1.0f : 0.0f; });
    Result result = RunDense(c);
    const Dropout dropout = Dropout::Of(0.5, 3, 0, 0);
    int wrong = 0;
    Edit(c.problem().out_spec(), result.out, [&](Place at, float weight) {
      const HeadCodes codes = dropout.CodesOf(9 + at.token / kRows, 2 + at.head);
      const bool kept = dropout.Keeps(codes.rows[static_cast<int>(at.token % kRows) - 5],
                                      codes.keys[static_cast<int>(at.column) + 7]);
      wrong += std::abs(weight * kKeys - (kept ? 2.0f : 0.0f)) < 0.01f ? 0 : 1;
      return weight;
    });
    EXPECT_EQ(wrong, 0) << Name(dtype);
  }
}

// On Hopper, the backward pass of these has kernels of its own.
TEST_P(Conformance, DropoutWithPlainScoresIsAccurateInBothPassesHoweverTheyAreCut) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int64_t d : {40, 72, 136}) {
      for (const bool causal : {false, true}) {
        if ((d > 40 && !GetParam().is_gpu) || !TakeNext()) continue;
        const Case c = RandomCase({dtype, 2, 200, 300, 4, 2, d},
                                  {.causal = causal, .dropout = 0.2, .seed = d});
        const BackwardCase both = WithAllGradients(MakeBackwardCase(c, RunDense(c)));
        ExpectAccurate(c, both.result);
        const Gradients gradients = RunAlone(backend(), both).value();
        EXPECT_EQ(GradientFailure(both, gradients, {.max_flops = 2e7}), "");
        EXPECT_EQ(BitDifference(both, gradients, RunInSlices(backend(), both, d).value()), "");
      }
    }
  }
}

TEST_P(Conformance, DropoutIsAccurateOverSplitKeysAndLeavesLseAlone) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    Case c = RandomCase({dtype, 1, 3, 5000, 4, 1, 32}, {.dropout = 0.9, .seed = 1});
    const Result some = RunDense(c);
    ExpectAccurate(c, some);
    c.spec.options.dropout = 1;
    const Result none = RunDense(c);
    EXPECT_EQ(ToFloats(dtype, none.out), std::vector<float>(3 * 4 * 32));
    EXPECT_EQ(none.lse, some.lse);
  }
}

struct Weight {
  uint64_t seed;
  int sequence, head, row, key;
};

bool IsDropped(double probability, const Weight& at) {
  const Dropout dropout = Dropout::Of(probability, at.seed, 0, 0);
  const HeadCodes codes = dropout.CodesOf(at.sequence, at.head);
  return !dropout.Keeps(codes.rows[at.row], codes.keys[at.key]);
}

// Takes a weight and its neighbours along two axes, at many places. Returns Pearson's statistic for
// the 16 patterns that the four can show, if each is dropped independently.
double ChiSquareOfFours(double probability, int Weight::*across, int Weight::*down,
                        uint64_t seed_step) {
  constexpr int kSide = 160;
  std::array<double, 16> counts = {};
  for (int n = 0; n < kSide * kSide; ++n) {
    int pattern = 0;
    for (int corner = 0; corner < 4; ++corner) {
      Weight at = {7 + seed_step * (corner / 2), 0, 0, 2 * (n / kSide), 2 * (n % kSide)};
      at.*across += corner % 2;
      if (down != nullptr) at.*down += corner / 2;
      pattern = 2 * pattern + (IsDropped(probability, at) ? 1 : 0);
    }
    ++counts[pattern];
  }
  double statistic = 0;
  for (unsigned pattern = 0; pattern < counts.size(); ++pattern) {
    const int dropped = std::popcount(pattern);
    const double expected =
        kSide * kSide * std::pow(probability, dropped) * std::pow(1 - probability, 4 - dropped);
    statistic += std::pow(counts[pattern] - expected, 2) / expected;
  }
  return statistic;
}

TEST(DropoutCodes, NeighboursAlongEveryAxisAreIndependentAtTheRateAskedFor) {
  constexpr double kLimit = 44.3;  // Chance passes this once in 10,000 at 15 degrees of freedom.
  for (const double probability : {0.15, 0.5}) {
    for (const auto axis : {&Weight::row, &Weight::head, &Weight::sequence}) {
      EXPECT_LT(ChiSquareOfFours(probability, &Weight::key, axis, 0), kLimit);
    }
    EXPECT_LT(ChiSquareOfFours(probability, &Weight::head, &Weight::sequence, 0), kLimit);
    for (const uint64_t seed_step : {uint64_t{1}, uint64_t{1} << 32}) {
      EXPECT_LT(ChiSquareOfFours(probability, &Weight::head, nullptr, seed_step), kLimit);
    }
  }
}

TEST(DropoutCodes, NoTwoRowsAgreeMoreThanChanceAllows) {
  constexpr int kSide = 256;
  std::vector<std::bitset<kSide>> rows(kSide);
  for (int n = 0; n < kSide * kSide; ++n) {
    rows[n / kSide][n % kSide] = IsDropped(0.5, {1, 0, 0, n / kSide, n % kSide});
  }
  double squares = 0, largest = 0;
  for (int a = 0; a < kSide; ++a) {
    for (int b = 0; b < a; ++b) {
      const double z =
          (2.0 * static_cast<double>((rows[a] ^ rows[b]).count()) - kSide) / std::sqrt(kSide);
      squares += z * z;
      largest = std::max(largest, std::abs(z));
    }
  }
  EXPECT_LT(largest, 5.5);
  EXPECT_NEAR(squares / (kSide * (kSide - 1) / 2.0), 1, 0.04);  // That is five standard errors.
}

}  // namespace
}  // namespace attnd::test
