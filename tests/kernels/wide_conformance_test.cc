// Head dims past 256 have GPU kernels of their own. On Hopper, they load a v that lies in k only
// once.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/kernels/conformance.h"
#include "tests/support/draw.h"
#include "tests/support/hard_cases.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

// Half of the draws have v in k. The CPU has no other code for wide heads, and takes only a few.
std::vector<Case> WideDraws(const BackendKind& kind, uint64_t first_seed, int count) {
  std::vector<Case> cases;
  for (uint64_t seed = first_seed; seed < first_seed + (kind.is_gpu ? count : 4); ++seed) {
    Case c = DrawCase(seed, {.max_length = kind.is_gpu ? 330 : 70, .wide = true});
    cases.push_back(seed % 4 < 2 ? WithValueInKey(std::move(c)) : std::move(c));
  }
  return cases;
}

// Lengthens a tensor's rows to `columns`. The old columns come last, after zeros.
void PadRows(TensorSpec& spec, Bytes& data, int64_t columns) {
  const int64_t old_bytes = spec.shape.back() * SizeOf(spec.dtype);
  const int64_t new_bytes = columns * SizeOf(spec.dtype), rows = std::ssize(data) / old_bytes;
  Bytes padded(rows * new_bytes);
  for (int64_t row = 0; row < rows; ++row)
    std::memcpy(&padded[(row + 1) * new_bytes - old_bytes], &data[row * old_bytes], old_bytes);
  spec.shape.back() = columns;
  data = std::move(padded);
}

TEST_P(Conformance, WideDrawsAreAccurateAndKeepTheirBitsInAnyLayout) {
  for (const Case& c : WideDraws(GetParam(), 5000, 48)) {
    if (!TakeNext()) continue;
    const Result dense = RunDense(c);
    ExpectAccurate(c, dense);
    // The second layout is repacked, which parts v from k.
    for (const Layout layout : {Layout::kHeadMajor, Layout::kUnaligned})
      ExpectSameBits(c, dense, RunAlone(backend(), c, layout));
    ExpectSameOverPages(c);
  }
}

TEST_P(Conformance, WideDrawsKeepTheirBitsTogetherAndInParts) {
  const std::vector<Case> cases = WideDraws(GetParam(), 5100, 32);
  const absl::StatusOr<std::vector<Result>> together = RunTogether(backend(), cases);
  ASSERT_TRUE(together.ok()) << together.status();
  for (size_t i = 0; i < cases.size(); ++i) {
    const Result alone = RunDense(cases[i]);
    ExpectSameBits(cases[i], alone, (*together)[i]);
    if (i % 3 > 0 || alone.out.empty()) continue;
    ExpectSameBits(cases[i], alone,
                   RunInParts(backend(), cases[i], Layout::kDense, Parts::kIsolated, i));
  }
}

// Each block then takes many short items in turn, of all kinds.
TEST_P(Conformance, WideItemsOfEveryKindFollowEachOther) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "only a GPU has items";
  Random random(10);
  std::vector<Case> cases;
  for (int i = 0; i < 16; ++i) {
    const auto [d, dv] = random.OneOf<std::pair<int, int>>({{576, 512}, {320, 256}, {384, 384}});
    const Shape shape = {DType::kBFloat16, 24, 1, random.LogUniform(260), 3, 3, d, dv};
    Case c = RandomCase(shape, {}, i);
    cases.push_back(i % 2 == 0 ? WithValueInKey(std::move(c)) : std::move(c));
  }
  const absl::StatusOr<std::vector<Result>> together = RunTogether(backend(), cases);
  ASSERT_TRUE(together.ok()) << together.status();
  for (size_t i = 0; i < cases.size(); ++i) ExpectAccurate(cases[i], (*together)[i]);
}

TEST_P(Conformance, WideHardCasesAreAccurate) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU has no other code for wide heads";
  for (const HardCases& kind : AllHardCases()) {
    if (kind.large) continue;
    SCOPED_TRACE(kind.name);
    for (Case& c : kind.make()) {
      if (c.spec.q.dtype == DType::kFloat32 || !TakeNext()) continue;
      c.spec.options.scale = c.spec.options.scale.value_or(1 / std::sqrt(c.spec.q.shape.back()));
      PadRows(c.spec.q, c.q, 576);
      PadRows(c.spec.k, c.k, 576);
      PadRows(c.spec.v, c.v, 288);  // Its old columns then straddle two warpgroups on Hopper.
      ExpectAccurate(c);
    }
  }
}

}  // namespace
}  // namespace attnd::test
