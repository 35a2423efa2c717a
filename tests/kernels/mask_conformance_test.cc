// Every backend skips what a mask hides, and that changes no bit of a result.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "tests/kernels/backward_runs.h"
#include "tests/kernels/conformance.h"

namespace attnd::test {
namespace {

// Whether a row sees a key. `matrix` counts through the mask's sequences and heads.
using Shows = std::function<bool(int64_t matrix, int64_t row, int64_t key)>;

// `axes` ends with those of the rows and the keys.
Case WithMask(Case c, const std::string& name, std::vector<int64_t> axes, const Shows& shows) {
  c.name = name;
  c.spec.mask = {DType::kBool, std::move(axes)};
  Fill(*c.spec.mask, c.mask, 0);
  Edit(*c.spec.mask, c.mask, [&](Place at, float) { return shows(at.token, at.head, at.column); });
  return c;
}

// Masks with hidden, partly visible and wholly visible tiles. The shapes have 2 sequences.
std::vector<Case> PatternsOf(const Shape& shape, const AttentionOptions& options) {
  const Case c = RandomCase(shape, options);
  const int64_t rows = shape.q_len;
  const int64_t keys = shape.kv_len;
  return {
      WithMask(c, "padding", {2, 1, 1, keys},
               [=](int64_t sequence, int64_t, int64_t key) {
                 return sequence == 0 ? key < 97 : key >= keys - 191;
               }),
      WithMask(
          c, "scattered keys", {2, 1, 1, keys},
          [](int64_t sequence, int64_t, int64_t key) { return (key + sequence) % 67 % 5 < 2; }),
      WithMask(c, "blocks", {rows, keys},
               [](int64_t, int64_t row, int64_t key) { return (row / 50 + key / 128) % 4 == 0; }),
      WithMask(c, "one key for each head and row", {2, shape.heads, rows, keys},
               [=](int64_t matrix, int64_t row, int64_t key) {
                 return key == (matrix * 389 + row) % keys;
               }),
      WithMask(c, "one hole in each row", {rows, keys},
               [=](int64_t, int64_t row, int64_t key) { return key != (row + 1500) % keys; }),
      WithMask(c, "whole rows", {2, 1, rows, 1},
               [](int64_t sequence, int64_t row, int64_t) { return sequence == 0 && row < 70; })};
}

// The same pattern as a bias, of -inf where it hides and mostly 0 where it shows.
Case AsBias(Case c, DType dtype) {
  c.name += ", as a bias";
  std::vector<float> values(c.mask.size());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = c.mask[i] == std::byte{0} ? -INFINITY : i % 9973 == 0 ? 1.5f : 0;
  c.spec.bias = {dtype, c.spec.mask->shape};
  c.bias = FromFloats(dtype, values);
  c.spec.mask.reset();
  c.mask.clear();
  return c;
}

class MaskConformance : public Conformance {
 protected:
  BackwardCase Prepare(const Case& c) const { return MakeBackwardCase(c, RunDense(c)); }

  Gradients Differentiate(const BackwardCase& c) const { return RunAlone(backend(), c).value(); }

  void ExpectSameBitsInBothPasses(const Case& expected, const Case& c) const {
    ExpectSameBits(c, RunDense(expected), RunAlone(backend(), c));
    const BackwardCase prepared = Prepare(c);
    EXPECT_EQ(BitDifference(prepared, Differentiate(Prepare(expected)), Differentiate(prepared)),
              "");
  }

  // Many rows; a decode step whose keys are split; a band beside the mask; and then rows of the
  // mask that a GPU reads 16 bytes at a time, under packed heads and at each width of its kernels.
  std::vector<Case> Patterns() {
    std::vector<Case> cases;
    for (const std::vector<Case>& patterns :
         {PatternsOf({DType::kBFloat16, 2, 140, 1700, 2, 1, 16}, {}),
          PatternsOf({DType::kFloat32, 2, 1, 3300, 4, 2, 16}, {.sinks = {0, 1, 2, 3}}),
          PatternsOf({DType::kFloat16, 2, 200, 600, 1, 1, 16},
                     {.causal = true, .window_left = 250, .sink_tokens = 7, .softcap = 5}),
          PatternsOf({DType::kBFloat16, 2, 3, 4112, 14, 2, 72}, {.causal = true}),
          PatternsOf({DType::kFloat16, 2, 330, 784, 1, 1, 24}, {}),
          PatternsOf({DType::kBFloat16, 2, 130, 1040, 1, 1, 136, 8}, {})}) {
      for (const Case& c : patterns) {
        if (!TakeNext()) continue;
        cases.push_back(c);
        if (GetParam().is_gpu || cases.size() % 5 == 0)
          cases.push_back(AsBias(c, cases.size() % 3 == 0 ? DType::kFloat32 : c.spec.q.dtype));
      }
    }
    return cases;
  }
};

INSTANTIATE_TEST_SUITE_P(, MaskConformance, testing::ValuesIn(AllBackends()),
                         testing::PrintToStringParamName());

TEST_P(MaskConformance, PatternsAreAccurateInBothPasses) {
  for (const Case& c : Patterns()) {
    ExpectAccurate(c);
    const BackwardCase prepared = Prepare(c);
    EXPECT_EQ(GradientFailure(prepared, Differentiate(prepared), {.max_flops = 2e7}), "");
  }
}

TEST_P(MaskConformance, BitsDoNotDependOnNeighboursPartsOrPages) {
  const std::vector<Case> cases = Patterns();
  const std::vector<Result> together = RunTogether(backend(), cases).value();
  for (size_t i = 0; i < cases.size(); ++i) {
    const Case& c = cases[i];
    ExpectSameBits(c, together[i], RunAlone(backend(), c));
    ExpectSameBits(c, together[i], RunInParts(backend(), c, Layout::kPadded, Parts::kIsolated, i));
    ExpectSameOverPages(c);
    const BackwardCase prepared = MakeBackwardCase(c, together[i]);
    EXPECT_EQ(BitDifference(prepared, Differentiate(prepared),
                            RunInSlices(backend(), prepared, i).value()),
              "");
  }
}

// 0 times NaN is NaN, so a hidden key that took part in a product would show.
TEST_P(MaskConformance, PaddingAndHiddenTilesAreSkippedInBothPasses) {
  // The CPU trims a tile to the key, and a GPU skips whole tiles.
  const Range gap = GetParam().is_gpu ? Range{1024, 1792} : Range{1000, 1700};
  const Range shown = GetParam().is_gpu ? Range{128, 2048} : Range{101, 2001};
  const auto hidden = [&](int64_t key) {
    return !shown.contains(static_cast<int32_t>(key)) || gap.contains(static_cast<int32_t>(key));
  };
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    // A GPU does not look for tiles to skip in the smallest requests.
    for (const int64_t q_len : {GetParam().is_gpu ? 60 : 1, 70}) {
      const Case clean =
          WithMask(RandomCase({dtype, 1, q_len, 2300, 2, 1, 16}), "gaps", {q_len, 2300},
                   [&](int64_t, int64_t, int64_t key) { return !hidden(key); });
      Case spoiled = clean;
      const auto spoil = [&](Place at, float x) { return hidden(at.token) ? NAN : x; };
      Edit(spoiled.spec.k, spoiled.k, spoil);
      Edit(spoiled.spec.v, spoiled.v, spoil);
      ExpectSameBitsInBothPasses(clean, spoiled);
    }
  }
}

TEST_P(MaskConformance, AMaskThatEqualsABandGivesItsBits) {
  const Shape shape = {DType::kBFloat16, 1, 300, 300, 2, 1, 16};
  // On a GPU, an option takes both sides to the kernel that also reads masks.
  const double softcap = GetParam().is_gpu ? 50 : 0;
  const Case plain = RandomCase(shape, {.softcap = softcap});
  ExpectSameBitsInBothPasses(
      plain, WithMask(plain, "all", {300, 300}, [](int64_t, int64_t, int64_t) { return true; }));
  ExpectSameBitsInBothPasses(
      RandomCase(shape, {.causal = true, .window_left = 110, .softcap = softcap}),
      WithMask(plain, "window", {300, 300},
               [](int64_t, int64_t row, int64_t key) { return row - 110 <= key && key <= row; }));
}

// The even rows have the same tiles skipped in one run, and computed for their neighbours' sake in
// the other.
TEST_P(MaskConformance, ARowKeepsItsBitsWhateverTheOtherRowsSee) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const Case c = RandomCase({dtype, 1, 200, 2000, 1, 1, 16});
    const auto run = [&](bool odd_rows_see_all) {
      return RunDense(WithMask(c, "stripes", {200, 2000}, [=](int64_t, int64_t row, int64_t key) {
        return key / 150 % 2 == 0 || (odd_rows_see_all && row % 2 == 1);
      }));
    };
    const Result skipped = run(false);
    Result computed = run(true);
    const int64_t row_bytes = 16 * SizeOf(dtype);
    for (int64_t odd = 1; odd < 200; odd += 2) {
      std::copy_n(&skipped.out[odd * row_bytes], row_bytes, &computed.out[odd * row_bytes]);
      computed.lse[odd] = skipped.lse[odd];
    }
    ExpectSameBits(c, skipped, computed);
  }
}

}  // namespace
}  // namespace attnd::test
