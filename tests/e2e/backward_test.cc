// Gradients through the server. transport_test.cc has the large requests and the regions.
#include <latch>
#include <thread>

#include "tests/e2e/busy_workers.h"
#include "tests/e2e/requests.h"
#include "tests/e2e/server.h"
#include "tests/support/draw.h"

namespace attnd::e2e {
namespace {

TEST_P(OnDevice, BackwardResultsMeetTheAccuracyRuleUnaryAndStreamed) {
  const client::Client& client = server().client();
  for (uint64_t seed = 0; seed < 40; ++seed) {
    test::BackwardCase c = WithForwardPass(client, test::DrawCase(seed, {.max_length = 140}));
    if (seed % 3 > 0) c = test::WithAllGradients(std::move(c));
    const BackwardBytes bytes = c.problem().bytes();
    // Its chunks end inside elements.
    const test::Gradients streamed =
        Send(client, c, Streamed(std::min(kMiB, bytes.inputs() / 16) | 1));
    EXPECT_EQ(test::GradientFailure(c, streamed, {.max_flops = 2e7}), "");
    if (bytes.inputs() < 3 * kMiB) {
      EXPECT_EQ(test::BitDifference(c, streamed, Send(client, c, Unary())), "");
    }
  }
}

TEST_P(OnDevice, BackwardResultsThatNeedNotBeDeterministicAreAsAccurate) {
  const test::BackwardCase c = WithForwardPass(
      server().client(), test::RandomCase({DType::kBFloat16, 1, 300, 400, 2, 1}, {.causal = true}));
  client::BackwardRequest request = RequestOf(c);
  request.deterministic = false;
  EXPECT_EQ(test::GradientFailure(c, ToGradients(c, server().client().AttentionBackward(request))),
            "");
}

TEST_P(OnDevice, AVThatIsAPartOfKGetsItsGradientInDk) {
  const client::Client& client = server().client();
  const test::BackwardCase c = WithForwardPass(
      client, test::WithValueInKey(test::RandomCase({DType::kBFloat16, 2, 9, 70, 2, 1, 320, 256})));
  const test::Gradients unary = Send(client, c, Unary());
  EXPECT_EQ(test::GradientFailure(c, unary), "");
  EXPECT_EQ(test::BitDifference(c, unary, Send(client, c, Streamed(10'001))), "");

  client::BackwardRequest request = RequestOf(c);
  test::Bytes dv(8);
  request.into.dv = dv;
  ExpectFailure(client.AttentionBackward(request), absl::StatusCode::kInvalidArgument,
                "into.dv: got a place");
}

TEST_P(OnDevice, TheBackwardPassSumsTheSinksGradientOverTheBatch) {
  const client::Client& client = server().client();
  test::BackwardCase c = WithForwardPass(
      client,
      test::RandomCase({.batch = 3, .q_len = 20, .kv_len = 9, .heads = 2}, {.sinks = {1, 2}}));
  const client::Tensor dsinks = client.AttentionBackward(RequestOf(c)).value().dsinks;
  ASSERT_EQ(dsinks.spec(), (TensorSpec{DType::kFloat32, {2}}));
  const std::vector<double> shares = ComputeReferenceGradients(c.problem(), c.inputs()).dsinks;
  for (int head = 0; head < 2; ++head) {
    EXPECT_NEAR(test::ToFloats(DType::kFloat32, dsinks.data())[head],
                shares[head] + shares[2 + head] + shares[4 + head], 1e-4);
  }
  c.forward.spec.options.sinks.clear();
  EXPECT_EQ(client.AttentionBackward(RequestOf(c)).value().dsinks.spec().shape,
            std::vector<int64_t>{0});
}

TEST_P(OnDevice, BackwardAndForwardRequestsSideBySideKeepTheBitsThatTheyHaveAlone) {
  constexpr int kCases = 12;
  const client::Client& client = server().client();
  test::Random random(8);
  std::vector<test::BackwardCase> cases;
  std::vector<test::Gradients> alone;
  for (int i = 0; i < kCases; ++i) {
    const test::Shape shape = {DType::kBFloat16,       1, random.Between(1, 300),
                               random.Between(1, 400), 4, 2};
    cases.push_back(WithForwardPass(client, test::RandomCase(shape, {.causal = i % 3 > 0}, i)));
    alone.push_back(Send(client, cases.back()));
  }

  std::vector<int> batch_sizes(kCases);
  std::latch start(2 * kCases);
  const BusyWorkers busy(server(), on_gpu());
  std::vector<std::jthread> callers;
  for (int i = 0; i < kCases; ++i) {
    const test::BackwardCase& c = cases[i];
    callers.emplace_back([&, i] {
      start.arrive_and_wait();
      const auto got = client.AttentionBackward(RequestOf(c), i % 2 == 0 ? Unary() : Streamed());
      EXPECT_EQ(test::BitDifference(c, ToGradients(c, got), alone[i]), "");
      if (got.ok()) batch_sizes[i] = got->stats.batch_size;
    });
    callers.emplace_back([&] {
      start.arrive_and_wait();
      EXPECT_EQ(test::BitDifference(c.forward, Send(client, c.forward), c.result), "");
    });
  }
  callers.clear();
  EXPECT_GT(std::ranges::max(batch_sizes), 1);
}

TEST_P(OnDevice, SplitRequestsKeepTheBitsOfDropoutAndOfABiasGradient) {
  const client::Client& client = server().client();
  using Axes = std::vector<int64_t>;
  // The bias lets the client cut both axes, only the heads, only the sequences, and neither.
  for (const auto& [axes, parts] :
       {std::pair(Axes{2, 2, 1, 2}, 4), {{2, 1, 2}, 2}, {{2, 1, 1, 2}, 2}, {{2}, 1}}) {
    ProblemSpec spec =
        test::MakeSpec({DType::kFloat32, 2, 4200, 2, 2, 2, 128}, {.dropout = 0.3, .seed = 5});
    spec.bias = {DType::kFloat32, axes};
    const test::BackwardCase c =
        test::WithAllGradients(WithForwardPass(client, test::RandomCase(spec)));
    const auto split = client.AttentionBackward(RequestOf(c));
    ASSERT_TRUE(split.ok()) << split.status();
    EXPECT_EQ(split->parts, parts);
    const auto whole = client::Client::Connect(server().address(), {.connections = 1}).value();
    EXPECT_EQ(test::BitDifference(c, ToGradients(c, split), Send(whole, c)), "");
    EXPECT_EQ(test::BitDifference(c.forward, c.result, Send(whole, c.forward)), "");
  }
}

TEST(Backward, RefusesTensorsThatDoNotSuitTheForwardRequest) {
  const client::Client& client = SharedServer("cpu").client();
  const test::BackwardCase c = WithForwardPass(client, test::RandomCase({.q_len = 3, .kv_len = 2}));
  const auto expect_refusal = [&](const auto& damage, const std::string& text) {
    client::BackwardRequest request = RequestOf(c);
    damage(request);
    ExpectFailure(client.AttentionBackward(request), absl::StatusCode::kInvalidArgument, text);
  };
  expect_refusal([](auto& r) { r.dout = r.forward.k; }, "dout.shape: got [1, 2, 1, 64]");
  expect_refusal([](auto& r) { r.lse.data = r.lse.data.first(4); }, "lse.data: got 4 bytes");
  test::Bytes dq(5);
  expect_refusal([&](auto& r) { r.into.dq = dq; }, "into.dq: got 5 bytes");
  expect_refusal([&](auto& r) { r.into.dbias = dq; }, "into.dbias: got a place");
  expect_refusal([](auto& r) { r.bias_gradient = true; }, "bias: got nothing");
  ExpectFailure(client.AttentionBackward(RequestOf(c), {.on_block = [](const auto&) {}}),
                absl::StatusCode::kInvalidArgument, "on_block");
}

}  // namespace
}  // namespace attnd::e2e
