#include "tests/e2e/requests.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "gtest/gtest.h"

namespace attnd::e2e {

client::Request RequestOf(const test::Case& c) {
  client::Request request{
      .q = {c.spec.q, c.q}, .k = {c.spec.k, c.k}, .v = {c.spec.v, c.v}, .options = c.spec.options};
  if (c.spec.bias) request.bias = {*c.spec.bias, c.bias};
  if (c.spec.mask) request.mask = {*c.spec.mask, c.mask};
  if (c.spec.key_ranges) request.key_ranges = {*c.spec.key_ranges, c.key_ranges};
  if (c.spec.block_mask) request.block_mask = {*c.spec.block_mask, c.block_mask};
  if (c.spec.key_indices) request.key_indices = {*c.spec.key_indices, c.key_indices};
  return request;
}

client::BackwardRequest RequestOf(const test::BackwardCase& c) {
  const BackwardSpec spec = test::MakeBackwardSpec(c.forward.spec);
  return {
      .forward = RequestOf(c.forward),
      .dout = {spec.dout, c.dout},
      .out = {spec.out, c.result.out},
      .lse = {spec.lse, std::as_bytes(std::span(c.result.lse))},
      .dlse = c.dlse.empty() ? std::nullopt : std::optional(client::TensorRef{spec.lse, c.dlse}),
      .bias_gradient = c.bias_gradient};
}

client::CallOptions Unary() { return {.transport = client::Transport::kUnary}; }

client::CallOptions Streamed(int64_t chunk_bytes) {
  return {.transport = client::Transport::kStream, .chunk_bytes = chunk_bytes};
}

Answer ToAnswer(const test::Case& c, const absl::StatusOr<client::Result>& result) {
  if (!result.ok()) {
    ADD_FAILURE() << c.Describe() << "\n" << result.status();
    return {};
  }
  const std::span<const std::byte> out = result->out.data();
  return {{.out = {out.data(), out.data() + out.size()},
           .lse = test::ToFloats(DType::kFloat32, result->lse.data())},
          result->stats};
}

Answer Send(const client::Client& client, const test::Case& c, const client::CallOptions& options) {
  return ToAnswer(c, client.Attention(RequestOf(c), options));
}

test::BackwardCase WithForwardPass(const client::Client& client, test::Case c) {
  Answer answer = Send(client, c);
  return test::MakeBackwardCase(std::move(c), {std::move(answer.out), std::move(answer.lse)});
}

test::Gradients ToGradients(const test::BackwardCase& c,
                            const absl::StatusOr<client::Gradients>& gradients) {
  if (!gradients.ok()) {
    ADD_FAILURE() << c.forward.Describe() << "\n" << gradients.status();
    return {};
  }
  const auto bytes = [](const client::Tensor& tensor) {
    return test::Bytes(tensor.data().data(), tensor.data().data() + tensor.data().size());
  };
  return {bytes(gradients->dq), bytes(gradients->dk), bytes(gradients->dv),
          bytes(gradients->dsinks_shares),
          gradients->dbias ? bytes(*gradients->dbias) : test::Bytes()};
}

test::Gradients Send(const client::Client& client, const test::BackwardCase& c,
                     const client::CallOptions& options) {
  return ToGradients(c, client.AttentionBackward(RequestOf(c), options));
}

void ExpectFailure(const absl::Status& status, absl::StatusCode code, const std::string& text) {
  EXPECT_EQ(status.code(), code) << status;
  EXPECT_NE(status.message().find(text), std::string::npos) << status << " lacks " << text;
}

AccuracyJudge::~AccuracyJudge() {
  PrintFigure(absl::StrFormat("%d cases; worst error / bound: out %.3f, lse %.3f", cases_,
                              worst_out_ratio_, worst_lse_ratio_));
}

void AccuracyJudge::Check(const test::Case& c, Answer answer, const AccuracyOptions& options) {
  const Problem problem = c.problem();
  ASSERT_EQ(std::ssize(answer.out), problem.bytes().out) << c.Describe();
  Buffers buffers = c.inputs();
  buffers.out = answer.out.data();
  buffers.lse = answer.lse.data();
  const AccuracyReport report = CheckAccuracy(problem, buffers, options);
  if (!report.ok() || c.max_out_error) {
    EXPECT_EQ(test::AccuracyFailure(c, answer, options), "");
  }

  const auto ratio = [](double error, double bound) { return error > 0 ? error / bound : 0; };
  ++cases_;
  worst_out_ratio_ = std::max(worst_out_ratio_, ratio(report.out_error, report.out_bound));
  worst_lse_ratio_ = std::max(worst_lse_ratio_, ratio(report.lse_error, report.lse_bound));
}

void PrintFigure(const std::string& text) {
  std::cout << "[  FIGURE  ] " << ::testing::UnitTest::GetInstance()->current_test_info()->name()
            << ": " << text << '\n'
            << std::flush;
}

}  // namespace attnd::e2e
