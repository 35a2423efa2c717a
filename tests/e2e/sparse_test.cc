// The sparse patterns, from the C++ client to a real server.
#include <array>
#include <cstring>

#include "attnd/client/sharded_cache.h"
#include "gmock/gmock.h"
#include "tests/e2e/cache_cases.h"
#include "tests/e2e/server.h"
#include "tests/support/patterns.h"

namespace attnd::e2e {
namespace {

// Returns the step that appends all of the case's keys, and attends with its patterns.
client::Step SparseStepOf(const test::Case& c) {
  const client::Request request = RequestOf(c);
  return {.q = request.q,
          .k = request.k,
          .v = request.v,
          .options = client::StepOptions::From(c.spec.options).value(),
          .key_ranges = request.key_ranges,
          .block_mask = request.block_mask,
          .key_indices = request.key_indices};
}

void SetLastIndex(test::Case& c, int32_t index) {
  std::memcpy(&*(c.key_indices.end() - sizeof(index)), &index, sizeof(index));
}

TEST_P(OnDevice, SparsePatternsHaveTheSameBitsUnaryAndStreamedInBothPasses) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const bool indexed = seed % 4 >= 2;
    const test::Case c =
        test::DrawSparseCase(seed, indexed, {.max_length = 150, .max_head_dim = 64});
    const Answer answer = Send(server().client(), c, Unary());
    EXPECT_EQ(test::AccuracyFailure(c, answer), "");
    EXPECT_EQ(test::BitDifference(c, answer, Send(server().client(), c, Streamed(3001))), "");
    if (indexed) continue;
    const test::BackwardCase both = WithForwardPass(server().client(), c);
    const test::Gradients gradients = Send(server().client(), both, Unary());
    EXPECT_EQ(test::GradientFailure(both, gradients), "");
    EXPECT_EQ(test::BitDifference(both, gradients, Send(server().client(), both, Streamed(3001))),
              "");
  }
}

TEST_P(OnDevice, ASplitRequestCutsItsSparsePatterns) {
  const client::Client one =
      client::Client::Connect(server().address(), {.connections = 1}).value();
  const client::Client four =
      client::Client::Connect(server().address(), {.connections = 4}).value();
  constexpr DType kHalf = DType::kBFloat16;
  const ProblemSpec specs[] = {
      test::MakeSpec({kHalf, 2, 40, 4200, 8, 8, 128}, {.k_offset = {5, 9}}),
      test::MakeSpec({.dtype = kHalf, .heads = 8, .kv_heads = 4, .head_dim = 128},
                     {.cu_seqlens_q = {0, 30, 30, 70}, .cu_seqlens_k = {0, 8000, 8100, 17000}})};
  test::Random random(1);
  for (const ProblemSpec& spec : specs) {
    test::Case c = test::RandomCase(spec);
    test::SetBlockMask(c, 16, 0, 0.7, random);
    test::SetKeyRanges(c, [](test::QueryPlace at) { return Range{at.row + at.sequence, 4000}; });
    test::SetKeyIndices(c, c.problem().ragged() ? 1 : 8, 30, [&](test::QueryPlace at, int32_t) {
      return static_cast<int32_t>(random.Between(0, at.kv_len - 1));
    });
    const absl::StatusOr<client::Result> split = four.Attention(RequestOf(c));
    EXPECT_EQ(test::BitDifference(c, Send(one, c), ToAnswer(c, split)), "");
    EXPECT_EQ(split->parts, 4);
  }
}

TEST_P(OnDevice, AShardedCacheCutsSparsePatternsAndChecksEveryIndex) {
  const std::array clients = {&server().client(), &server().client(), &server().client()};
  test::Random random(2);
  for (const bool indexed : {false, true}) {
    test::Case c = test::RandomCase({DType::kFloat32, 1, 70, 250, 4, 2, 16}, {.k_offset = {7}});
    test::SetBlockMask(c, 32, 1, 0.6, random);
    test::SetKeyRanges(c, [](test::QueryPlace at) { return Range{at.row, 180 + at.row}; });
    if (indexed)
      test::SetKeyIndices(c, 2, 50, [](test::QueryPlace, int32_t n) { return n * 7 % 250; });
    // The shards start inside blocks.
    auto cache =
        client::ShardedCache::Create(clients, 100, {.kv_heads = 2, .head_dim = 16}).value();
    if (test::Case bad = c; indexed) {
      SetLastIndex(bad, 257);
      ExpectFailure(cache.Attend(0, SparseStepOf(bad)), absl::StatusCode::kInvalidArgument,
                    "key_indices: got 257, expected a key's position, from 7 to 256");
    }
    EXPECT_EQ(test::AccuracyFailure(c, ToAnswer(c, cache.Attend(0, SparseStepOf(c)))), "");
  }
}

TEST_P(OnDevice, InABatchOfCachesOnlyTheRowWithAnIndexOutOfRangeFails) {
  test::Random random(3);
  test::Case c = test::RandomCase({DType::kFloat32, 3, 5, 90, 4, 2, 16});
  test::SetBlockMask(c, 4, 0, 0.7, random);
  test::SetKeyRanges(c, [](test::QueryPlace at) { return Range{9 * at.sequence, 80}; });
  test::SetKeyIndices(c, 2, 40, [&](test::QueryPlace, int32_t) {
    return static_cast<int32_t>(random.Between(0, 89));
  });
  // As streams, the rows go one by one.
  for (const client::CallOptions& options : {client::CallOptions(), Streamed()}) {
    const auto run = [&](const test::Case& each, const std::vector<int64_t>& lengths) {
      std::vector<client::Cache> owned;
      for (int i = 0; i < 3; ++i)
        owned.push_back(server().client().CreateCache({.kv_heads = 2, .head_dim = 16}).value());
      const std::array caches = {&owned[0], &owned[1], &owned[2]};
      client::BatchResult result =
          client::AttendBatch(caches, 0, SparseStepOf(each), options).value();
      for (int i = 0; i < 3; ++i) EXPECT_EQ(owned[i].Inspect()->lengths[0], lengths[i]);
      return result;
    };
    client::BatchResult good = run(c, {90, 90, 90});
    EXPECT_EQ(test::AccuracyFailure(c, ToAnswer(c, std::move(good))), "");
    test::Case bad = c;
    SetLastIndex(bad, 90);
    ExpectFailure(run(bad, {90, 90, 0}).statuses[2], absl::StatusCode::kInvalidArgument,
                  "key_indices: got 90");
  }
}

}  // namespace
}  // namespace attnd::e2e
