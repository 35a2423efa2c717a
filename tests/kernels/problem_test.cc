#include "attnd/kernels/problem.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "tests/support/case.h"

namespace attnd::test {
namespace {

using ::testing::ElementsAre;

constexpr Shape kShape = {DType::kBFloat16, 2, 5, 7, 4, 2, 16, 8};

void ExpectRefused(const ProblemSpec& spec, const std::string& start) {
  EXPECT_THAT(Problem::Create(spec).status().ToString(),
              testing::AllOf(testing::StartsWith("INVALID_ARGUMENT: " + start),
                             testing::HasSubstr(", expected ")));
}

void ExpectRefused(const AttentionOptions& options, const std::string& start) {
  ExpectRefused(MakeSpec(kShape, options), start);
}

ProblemSpec With(TensorSpec ProblemSpec::*tensor, TensorSpec value) {
  ProblemSpec spec = MakeSpec(kShape);
  spec.*tensor = std::move(value);
  return spec;
}

TEST(Problem, GivesTheShapesAndSizesOfItsOutputs) {
  const Problem problem = Problem::Create(MakeSpec(kShape)).value();
  EXPECT_EQ(problem.out_spec(), (TensorSpec{DType::kBFloat16, {2, 5, 4, 8}}));
  EXPECT_EQ(problem.lse_spec(), (TensorSpec{DType::kFloat32, {2, 5, 4}}));
  EXPECT_EQ(problem.bytes().inputs(), 2 * (2 * 5 * 4 * 16 + 2 * 7 * 2 * (16 + 8)));
  EXPECT_EQ(problem.bytes().outputs(), 2 * 5 * 4 * (2 * 8 + 4));
}

TEST(Problem, RefusesSparsePatternsThatDoNotFit) {
  const auto refused = [](auto pattern, TensorSpec tensor, const std::string& start) {
    ProblemSpec spec = MakeSpec(kShape, {.block_size = 2});
    spec.*pattern = std::move(tensor);
    ExpectRefused(spec, start);
  };
  using enum DType;
  using Spec = ProblemSpec;
  refused(&Spec::key_ranges, {kFloat32, {2, 5, 2}}, "key_ranges.dtype: got float32");
  refused(&Spec::key_ranges, {kInt32, {2, 5, 3}}, "key_ranges.shape: got [2, 5, 3]");
  refused(&Spec::key_ranges, {kInt32, {}}, "key_ranges.shape: got []");
  refused(&Spec::block_mask, {kInt32, {3, 4}}, "block_mask.dtype: got int32");
  refused(&Spec::block_mask, {kBool, {3, 3}}, "block_mask.shape: got [3, 3]");
  refused(&Spec::key_indices, {kInt32, {2, 5, 4, 9}}, "key_indices.shape: got [2, 5, 4, 9]");
  refused(&Spec::key_indices, {kInt32, {2, 5, 2, 0}}, "n (key_indices.shape): got 0");
  refused(&Spec::key_indices, {kInt32, {2, 5, 1, kMaxKeyIndices + 1}}, "n (key_indices.shape)");
  refused(&Spec::bias, {kInt32, {7}}, "bias.dtype: got int32");
  ExpectRefused(With(&Spec::q, {kInt32, {2, 5, 4, 16}}), "q.dtype: got int32");
  ExpectRefused({.block_size = 0}, "block_size: got 0");
  ExpectRefused({.block_size = 4, .block_offset = 4}, "block_offset: got 4");

  ProblemSpec huge = MakeSpec({.q_len = 1 << 16, .kv_len = 1 << 15}, {.block_size = 1});
  huge.block_mask = {kBool, {1 << 16, 1 << 15}};
  ExpectRefused(huge, "the elements of block_mask: got 2147483648");
}

TEST(Problem, RefusesTensorsThatDisagree) {
  constexpr DType kType = kShape.dtype;
  ExpectRefused(With(&ProblemSpec::q, {DType::kBool, {2, 5, 4, 16}}), "q.dtype: got bool");
  ExpectRefused(With(&ProblemSpec::k, {DType::kFloat16, {2, 7, 2, 16}}), "k.dtype: got float16");
  ExpectRefused(With(&ProblemSpec::v, {DType::kFloat32, {2, 7, 2, 8}}), "v.dtype: got float32");
  ExpectRefused(With(&ProblemSpec::q, {kType, {5, 4, 16}}), "q.shape: got [5, 4, 16]");
  ExpectRefused(With(&ProblemSpec::v, {kType, {}}), "v.shape: got []");
  ExpectRefused(With(&ProblemSpec::k, {kType, {2, 7, 2, 15}}), "k.shape: got [2, 7, 2, 15]");
  ExpectRefused(With(&ProblemSpec::k, {kType, {3, 7, 2, 16}}), "k.shape: got [3, 7, 2, 16]");
  ExpectRefused(With(&ProblemSpec::v, {kType, {2, 6, 2, 8}}), "v.shape: got [2, 6, 2, 8]");
  ExpectRefused(With(&ProblemSpec::q, {kType, {2, 5, 3, 16}}), "kv_heads (k.shape): got 2");
}

TEST(Problem, RefusesDimensionsPastTheLimits) {
  ExpectRefused(MakeSpec({.q_len = -1}), "q.shape: got [1, -1, 1, 64]");
  ExpectRefused(MakeSpec({.batch = int64_t{1} << 32, .q_len = int64_t{1} << 32}), "q.shape: got");
  ExpectRefused(MakeSpec({.batch = 0, .q_len = INT64_MAX}), "q.shape: got");
  ExpectRefused(MakeSpec({.kv_len = kMaxSequenceLength + 1}), "kv_len (k.shape): got 536870913");
  ExpectRefused(MakeSpec({.heads = 0}), "heads (q.shape): got 0");
  ExpectRefused(MakeSpec({.kv_heads = 0}), "kv_heads (k.shape): got 0");
  ExpectRefused(MakeSpec({.head_dim = 0}), "head dim (q.shape): got 0");
  ExpectRefused(MakeSpec({.value_dim = 577}), "head dim (v.shape): got 577");
  // The inputs are within the limit, and the output is not.
  ExpectRefused(MakeSpec({.batch = 1 << 20, .q_len = 1 << 20, .head_dim = 1, .value_dim = 512}),
                "out.shape: got");
}

TEST(Problem, RefusesBadOptions) {
  ExpectRefused({.scale = NAN}, "scale: got nan");
  ExpectRefused({.scale = 1e39}, "scale: got 1e+39");
  ExpectRefused({.q_offset = {1, 2, 3}}, "q_offset: got 3 values");
  ExpectRefused({.k_offset = {-kMaxOffset - 1}}, "k_offset: got -1099511627777");
  ExpectRefused({.window_left = -2}, "window.left: got -2");
  ExpectRefused({.window_right = -2}, "window.right: got -2");
  ExpectRefused({.sink_tokens = -1}, "sink_tokens: got -1");
  ExpectRefused({.softcap = -1}, "softcap: got -1");
  ExpectRefused({.softcap = NAN}, "softcap: got nan");
  ExpectRefused({.alibi_slopes = {1, 2}}, "alibi_slopes: got 2 values");
  ExpectRefused({.alibi_slopes = {1, 2, 3, INFINITY}}, "alibi_slopes: got inf");
  ExpectRefused({.sinks = {1}}, "sinks: got 1 values");
  ExpectRefused({.sinks = {1, 2, 3, NAN}}, "sinks: got nan");
  ExpectRefused({.dropout = 1.5, .seed = 1}, "dropout: got 1.5");
  ExpectRefused({.dropout = NAN, .seed = 1}, "dropout: got nan");
  ExpectRefused({.dropout = 0.1}, "seed: got nothing");
  ExpectRefused({.first_sequence = -1}, "first_sequence: got -1");
  ExpectRefused({.first_head = kMaxHeads - 1}, "first_head: got 65535");
}

TEST(Problem, RefusesBadCuSeqlens) {
  ExpectRefused({.cu_seqlens_q = {0, 5}, .cu_seqlens_k = {0, 3, 7}}, "cu_seqlens_q: got 2 entries");
  ExpectRefused({.cu_seqlens_q = {1, 5}, .cu_seqlens_k = {0, 7}}, "cu_seqlens_q[0]: got 1");
  ExpectRefused({.cu_seqlens_q = {0, 2, 5}, .cu_seqlens_k = {0, 9, 7}}, "cu_seqlens_k[2]: got 7");
  ProblemSpec spec = MakeSpec(kShape, {.cu_seqlens_q = {0, 5}, .cu_seqlens_k = {0, 7}});
  spec.options.cu_seqlens_q.back() = 6;
  ExpectRefused(spec, "cu_seqlens_q[1]: got 6");
  spec.options.cu_seqlens_q.clear();
  ExpectRefused(spec, "cu_seqlens_q: got 0 entries");
}

TEST(Problem, RefusesABiasOrMaskThatDoesNotBroadcast) {
  ProblemSpec spec = MakeSpec(kShape);
  spec.bias = {DType::kFloat32, {7, 5}};
  ExpectRefused(spec, "bias.shape: got [7, 5]");
  spec.bias = {DType::kFloat32, {1, 2, 4, 5, 7}};
  ExpectRefused(spec, "bias.shape: got [1, 2, 4, 5, 7]");
  spec.bias = {DType::kBool, {5, 7}};
  ExpectRefused(spec, "bias.dtype: got bool");
  spec.bias.reset();
  spec.mask = {DType::kFloat32, {5, 7}};
  ExpectRefused(spec, "mask.dtype: got float32");
}

TEST(Problem, MakesOneSegmentForEachSequenceOnlyWhereTheyDiffer) {
  const auto batches = [](const AttentionOptions& options) {
    std::vector<int> sizes;
    const Problem problem = Problem::Create(MakeSpec(kShape, options)).value();
    for (const Segment& segment : problem.Segments(PlaceholderBuffers()))
      sizes.push_back(segment.batch);
    return sizes;
  };
  EXPECT_THAT(batches({.q_offset = {3}}), ElementsAre(2));
  EXPECT_THAT(batches({.q_offset = {3, 4}}), ElementsAre(1, 1));
  EXPECT_THAT(batches({.cu_seqlens_q = {0, 2, 2, 5}, .cu_seqlens_k = {0, 0, 3, 7}}),
              ElementsAre(1, 1));
}

TEST(Flops, CountsVisiblePairsOnly) {
  const Problem problem = Problem::Create(MakeSpec(kShape, {.causal = true})).value();
  EXPECT_EQ(Flops(problem.Segments(PlaceholderBuffers()).at(0)),
            2 * 4 * (3 + 4 + 5 + 6 + 7) * 2 * (16 + 8));
}

}  // namespace
}  // namespace attnd::test
