// Every backend computes what the reference does.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <utility>

#include "tests/kernels/conformance.h"
#include "tests/support/draw.h"
#include "tests/support/hard_cases.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

constexpr DType kDTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};
constexpr std::pair<int, int> kTunedDims[] = {{64, 64},   {96, 96},   {128, 128},
                                              {192, 192}, {192, 128}, {256, 256}};
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Options that take a GPU to its general kernel.
AttentionOptions General(AttentionOptions options) {
  options.softcap = 20;
  return options;
}

std::vector<int64_t> EdgesOf(int64_t tile) {
  return {1, tile - 1, tile, tile + 1, 2 * tile - 1, 2 * tile, 2 * tile + 1};
}

TEST_P(Conformance, LengthsOnEachSideOfEveryTileEdgeAreAccurate) {
  std::vector<std::pair<int, int>> dims(std::begin(kTunedDims), std::end(kTunedDims));
  dims.insert(dims.end(), {{1, 1}, {37, 83}});
  Random random(1);
  for (const auto& [d, dv] : dims) {
    for (const DType dtype : kDTypes) {
      for (AttentionOptions options :
           {AttentionOptions{}, {.causal = true}, General({.causal = true})}) {
        Shape shape = {dtype, 1, 1000, 1000, 1, 1, d, dv};
        const KernelPlan plan = PlanOf(MakeSpec(shape, options));
        const std::vector<int64_t> q_lens = EdgesOf(plan.tile_rows);
        const std::vector<int64_t> kv_lens = EdgesOf(plan.tile_keys);
        // Each length comes once on its axis, with a partner that changes from round to round.
        const int64_t turn = random.Between(0, 6);
        for (size_t i = 0; i < q_lens.size(); ++i) {
          shape.q_len = q_lens[i];
          // A few keys may take another kernel than many.
          shape.kv_len =
              kv_lens[(i + turn) % kv_lens.size()] + random.OneOf({0, 4 * plan.tile_keys});
          shape.heads = random.OneOf({1, 1, 2});
          options.q_offset.clear();
          if (options.causal && random.Chance(0.5))
            options.q_offset = {random.OneOf({0, -1, 1, 65})};
          if (TakeNext()) ExpectAccurate(RandomCase(shape, options, random.Bits()));
        }
      }
    }
  }
}

TEST_P(Conformance, EmptyAxesAreComputed) {
  for (const auto& [d, dv] : kTunedDims) {
    for (const DType dtype : kDTypes) {
      ExpectAccurate(RandomCase({dtype, 2, 3, 0, 2, 1, d, dv}));
      ExpectAccurate(RandomCase({dtype, 2, 30, 0, 2, 1, d, dv}));
      ExpectAccurate(RandomCase({dtype, 2, 0, 3, 2, 1, d, dv}));
      ExpectAccurate(RandomCase({dtype, 0, 3, 3, 2, 1, d, dv}));
    }
  }
}

TEST_P(Conformance, BandEdgesOnEachSideOfATileEdgeAreAccurate) {
  for (const auto& [d, q_len] : {std::pair(64, 1000), {128, 1000}, {64, 50}, {128, 50}}) {
    Shape shape = {DType::kBFloat16, 1, q_len, 1000, 1, 1, d};
    const KernelPlan plan = PlanOf(MakeSpec(shape, {.causal = true, .window_left = 100}));
    shape.q_len = std::min(q_len, plan.tile_rows + 1);
    shape.kv_len = int64_t{3} * plan.tile_keys;
    for (const int64_t edge : {plan.tile_keys - 1, plan.tile_keys, plan.tile_keys + 1}) {
      ExpectAccurate(RandomCase(shape, {.causal = true, .q_offset = {edge}}));
      ExpectAccurate(RandomCase(shape, {.q_offset = {edge}, .window_left = 0, .window_right = 0}));
      ExpectAccurate(RandomCase(shape, {.q_offset = {0}, .window_right = edge}));
      ExpectAccurate(RandomCase(shape, {.causal = true, .window_left = edge}));
      ExpectAccurate(RandomCase(shape, {.causal = true, .window_left = 5, .sink_tokens = edge}));
    }
  }
}

TEST_P(Conformance, EveryHeadDimIsAccurate) {
  const int64_t most = GetParam().max_head_dim;
  for (int64_t d = 1; d <= most; ++d) {
    const int64_t dv = d % 5 == 0 ? d : most + 1 - d;
    const Shape shape = {kDTypes[d % 3], 1, d % 4 == 1 ? 1 : 19, 23, 2, 1, d, dv};
    if (TakeNext()) ExpectAccurate(RandomCase(shape, {.causal = true}, d));
  }
  for (const DType dtype : kDTypes) ExpectAccurate(RandomCase({dtype, 1, 130, 130, 1, 1, most}));
}

TEST_P(Conformance, WideHeadsAreAccurateWhereverTheyLie) {
  uint64_t seed = 0;
  for (const DType dtype : kDTypes) {
    for (const auto& [d, dv] :
         {std::pair{576, 512}, {512, 512}, {320, 256}, {64, 576}, {259, 301}}) {
      if (!TakeNext()) continue;
      ExpectAccurate(RandomCase({dtype, 2, 1, 2100, 20, 1, d, dv}, {}, ++seed));
      ProblemSpec spec =
          MakeSpec({dtype, 1, 70, 150, 4, 2, d, dv}, {.causal = true, .sinks = {1, 2, 3, 4}});
      spec.mask = {DType::kBool, {70, 150}};
      const Case c = RandomCase(spec, ++seed);
      ExpectAccurate(c);
      ExpectSameOverPages(c);
      ExpectSameBits(c, RunDense(c),
                     RunInParts(backend(), c, Layout::kUnaligned, Parts::kIsolated, seed));
    }
  }
}

TEST_P(Conformance, HeadDimsPastTheLimitAreRefused) {
  for (int32_t Segment::*dim : {&Segment::head_dim, &Segment::value_dim}) {
    Segment segment = Problem::Create(MakeSpec({}))->Segments(PlaceholderBuffers()).at(0);
    segment.*dim = static_cast<int32_t>(kMaxHeadDim + 1);
    const absl::Status status = backend().Plan(segment).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
    EXPECT_NE(status.message().find(std::to_string(segment.*dim)), std::string::npos) << status;
    EXPECT_EQ(backend().Run({&segment, 1}).code(), absl::StatusCode::kInvalidArgument);
  }
}

TEST_P(Conformance, DrawsOfPlainOptionsAreAccurate) {
  for (uint64_t seed = 0; seed < 300; seed += 2) {
    if (TakeNext()) ExpectAccurate(DrawCase(seed, {.max_head_dim = GetParam().max_head_dim}));
  }
}

TEST_P(Conformance, DrawsOfAllOptionsAreAccurate) {
  for (uint64_t seed = 1; seed < 300; seed += 2) {
    if (TakeNext()) ExpectAccurate(DrawCase(seed, {.max_head_dim = GetParam().max_head_dim}));
  }
}

TEST_P(Conformance, DrawsWithManyTilesAreAccurate) {
  for (uint64_t seed = 1000; seed < 1016; ++seed) {
    if (TakeNext()) ExpectAccurate(DrawCase(seed, {.max_length = 2000}));
  }
}

TEST_P(Conformance, FewQueriesAgainstManyKeysAreAccurate) {
  Random random(2);
  for (const int64_t group : {1, 2, 3, 4, 7, 8, 16, 17}) {
    for (const int64_t q_len : {1, 2, 5}) {
      const Shape shape = {kDTypes[random.Between(0, 2)], 2,     q_len,
                           random.Between(1500, 4000),    group, 1,
                           random.OneOf({20, 64, 128})};
      AttentionOptions options = {.causal = true};
      if (random.Chance(0.5)) options.sinks.assign(group, 6);
      if (random.Chance(0.3)) options.alibi_slopes.assign(group, 0.05f);
      if (TakeNext()) ExpectAccurate(RandomCase(shape, options));
    }
  }
}

// Each length of q that a GPU's decode kernel takes, with slots on each side of its warps' edges
// and keys on each side of its splits'.
TEST_P(Conformance, DecodeStepsWithEveryOptionAreAccurate) {
  Random random(5);
  for (int64_t q_len = 1; q_len <= 17; ++q_len) {
    for (const int64_t group : {1, 4, 9}) {
      const int64_t d = random.OneOf({40, 64, 128, 256});
      const Shape shape = {kDTypes[q_len % 2],
                           random.Between(1, 2),
                           q_len,
                           random.OneOf({511, 1024, 1025, 1536, 1537}),
                           2 * group,
                           2,
                           d,
                           random.OneOf({d, d, int64_t{24}})};
      ProblemSpec spec = MakeSpec(shape, {.causal = random.Chance(0.7),
                                          .window_left = random.OneOf({-1, -1, 700}),
                                          .sink_tokens = random.OneOf({0, 70}),
                                          .softcap = random.OneOf({0.0, 5.0})});
      const bool per_head = random.Chance(0.5);
      for (int64_t head = 0; per_head && head < shape.heads; ++head) {
        spec.options.alibi_slopes.push_back(0.002f * static_cast<float>(head));
        spec.options.sinks.push_back(static_cast<float>(head));
      }
      if (random.Chance(0.3)) spec.bias = {shape.dtype, {shape.heads, q_len, shape.kv_len}};
      if (random.Chance(0.3)) spec.mask = {DType::kBool, {shape.heads, q_len, shape.kv_len}};
      if (TakeNext()) ExpectAccurate(RandomCase(std::move(spec), random.Bits()));
    }
  }
}

// Several times more blocks of rows than a GPU has multiprocessors, so each takes many in turn.
TEST_P(Conformance, MoreWorkThanTheDeviceHoldsAtOnceIsAccurate) {
  for (const auto& [d, dv] : kTunedDims) {
    const Shape shape = {kDTypes[d / 32 % 2], 5, 390, 390, 32, 8, d, dv};
    const AttentionOptions options = d == 96 || dv == 192 ? AttentionOptions{}
                                     : d == dv            ? AttentionOptions{.causal = true}
                                               : General({.q_offset = {-200}, .window_right = 0});
    if (TakeNext()) ExpectAccurate(RandomCase(shape, options));
  }
}

TEST_P(Conformance, NanInAVisibleInputShows) {
  const Shape shape = {.q_len = 140, .kv_len = 270, .head_dim = 40};
  for (const DType dtype : kDTypes) {
    for (const AttentionOptions& options : {AttentionOptions{}, {.causal = true}, General({})}) {
      for (const int64_t token : {0, 139}) {
        for (const char tensor : {'q', 'k', 'v', 'b'}) {
          ProblemSpec spec = MakeSpec(shape, options);
          spec.q.dtype = spec.k.dtype = spec.v.dtype = dtype;
          if (tensor == 'b') spec.bias = {dtype, {shape.q_len, 1}};
          if (!TakeNext()) continue;
          Case c = RandomCase(spec);
          c.name = tensor + (" is NaN at token " + std::to_string(token));
          const auto spoil = [&](Place at, float x) {
            return at.token == token && at.column == 7 ? kNan : x;
          };
          if (tensor == 'q') Edit(spec.q, c.q, spoil);
          if (tensor == 'k') Edit(spec.k, c.k, spoil);
          if (tensor == 'v') Edit(spec.v, c.v, spoil);
          if (tensor == 'b') {
            Edit(*spec.bias, c.bias,
                 [&](Place at, float x) { return at.head == token ? kNan : x; });
          }
          const Result result = RunDense(c);
          ExpectAccurate(c, result);
          if (result.out.empty()) continue;
          // The row at `token` sees the key at `token` under each of the options.
          EXPECT_TRUE(std::isnan(ToFloats(dtype, result.out)[token * shape.value_dim + 7]))
              << c.Describe();
        }
      }
    }
  }
}

// Without a visible key a row is 0, and a NaN that hides the maximum must not look the same.
TEST_P(Conformance, NanInTheOnlyVisibleKeyShows) {
  for (const int64_t kv_len : {1, 3000}) {
    for (const int64_t q_len : {1, 20}) {
      Case c = RandomCase({DType::kBFloat16, 1, q_len, kv_len});
      Fill(c.spec.k, c.k, kNan);
      ExpectAccurate(c);
    }
  }
}

TEST_P(Conformance, OffsetsPastTwoToThe31ElementsAreAccurate) {
  for (const Axis axis : {Axis::kBatch, Axis::kToken, Axis::kHead}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      const Case c =
          RandomCase({dtype, 3, 140, 140, 3}, {.causal = true}, static_cast<int>(axis) + 1);
      const Case few = RandomCase({dtype, 3, 9, 9, 3});
      SCOPED_TRACE(testing::Message() << "axis " << static_cast<int>(axis));
      ExpectAccurate(c, RunWithHugeStride(backend(), c, axis));
      ExpectAccurate(few, RunWithHugeStride(backend(), few, axis));
    }
  }
}

TEST_P(Conformance, HardCasesAreAccurate) {
  for (const HardCases& kind : AllHardCases()) {
    SCOPED_TRACE(kind.name);
    int failures_left = 4;  // So that one kind's failures don't bury the next one's.
    for (const Case& c : kind.make()) {
      if (!ExpectAccurate(c) && --failures_left == 0) break;
    }
  }
}

}  // namespace
}  // namespace attnd::test
