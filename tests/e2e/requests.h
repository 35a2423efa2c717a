// Sends the shared test cases through the client.
#pragma once

#include <cstdint>
#include <string>

#include "attnd/client/client.h"
#include "tests/support/backward_case.h"

namespace attnd::e2e {

// Points into `c`.
client::Request RequestOf(const test::Case& c);
client::BackwardRequest RequestOf(const test::BackwardCase& c);

client::CallOptions Unary();
client::CallOptions Streamed(int64_t chunk_bytes = client::CallOptions().chunk_bytes);

struct Answer : test::Result {
  client::Stats stats;
};

// A call that fails is a failure of the test, and gives an empty answer.
Answer ToAnswer(const test::Case& c, const absl::StatusOr<client::Result>& result);
Answer Send(const client::Client& client, const test::Case& c,
            const client::CallOptions& options = {});

// With out and lse from the server.
test::BackwardCase WithForwardPass(const client::Client& client, test::Case c);

// A call that fails is a failure of the test.
test::Gradients ToGradients(const test::BackwardCase& c,
                            const absl::StatusOr<client::Gradients>& gradients);
test::Gradients Send(const client::Client& client, const test::BackwardCase& c,
                     const client::CallOptions& options = {});

// The message must hold `text`.
void ExpectFailure(const absl::Status& status, absl::StatusCode code, const std::string& text = "");
template <typename T>
void ExpectFailure(const absl::StatusOr<T>& result, absl::StatusCode code,
                   const std::string& text = "") {
  ExpectFailure(result.status(), code, text);
}

// Holds answers to the accuracy rule, and in the end prints how close they came to its bounds.
class AccuracyJudge {
 public:
  ~AccuracyJudge();

  void Check(const test::Case& c, Answer answer, const AccuracyOptions& options = {});

 private:
  int cases_ = 0;
  double worst_out_ratio_ = 0;
  double worst_lse_ratio_ = 0;
};

// Prints a measured figure under the running test's name.
void PrintFigure(const std::string& text);

}  // namespace attnd::e2e
