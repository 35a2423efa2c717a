// The C++ client's trace context, as the server's log of slow calls shows it.
#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "tests/e2e/cache_cases.h"
#include "tests/e2e/relay.h"
#include "tests/e2e/requests.h"
#include "tests/e2e/server.h"

#if __has_include(<opentelemetry/trace/scope.h>)
#include <opentelemetry/trace/default_span.h>
#include <opentelemetry/trace/scope.h>

#include "attnd/client/opentelemetry.h"
#endif

namespace attnd::e2e {
namespace {

// The log takes 20 slow calls a second, so no test makes more. gRPC may reset a stream, whose
// retry then has a line too.
class Traces : public ::testing::Test {
 protected:
  // Returns a trace whose id repeats `digit`.
  static client::TraceContext Trace(char digit) {
    return {"00-" + std::string(32, digit) + "-00f067aa0ba902b7-01", "a=1"};
  }

  // Stops the server. Returns the digit of each call of `methods`, or '-' if it had no trace.
  std::string TracesOf(const std::string& methods) {
    std::string digits;
    const std::vector<std::string> lines = absl::StrSplit(server_.Stop(SIGTERM).err, '\n');
    for (const std::string& text : lines) {
      const auto line = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
      if (line.is_object() &&
          ::testing::Value(line.value("method", ""), ::testing::MatchesRegex(methods))) {
        digits += line.value("trace_id", "-")[0];
      }
    }
    return digits;
  }

  absl::Status Step(client::Cache& cache, const client::CallOptions& options) {
    const StepCase step = mirror_.Next({}, random_);
    return cache.Attend(0, step.step(), options).status();
  }

  Server server_{ServerFlags("cpu"),
                 {"ATTND_SLOW_CALL_TIME=0", "ATTND_LOG_FORMAT=json", "ATTND_CACHE_DRAIN_TIME=0"}};
  const test::Case small_ = test::RandomCase({.q_len = 4, .kv_len = 4});
  Mirror mirror_{{.kv_heads = 1, .head_dim = 16}};
  test::Random random_{7};
};

TEST_F(Traces, EachCallAndEachStepOnAStreamHasItsOwn) {
  const client::Client& client = server_.client();
  Send(client, small_, {.trace = Trace('1')});
  Send(client, small_, {.transport = client::Transport::kStream, .trace = Trace('2')});
  client::Cache cache = client.CreateCache(mirror_.options(), {.trace = Trace('3')}).value();
  for (const client::TraceContext& trace : {Trace('4'), Trace('5'), client::TraceContext()}) {
    ASSERT_EQ(Step(cache, {.trace = trace}), absl::OkStatus());
  }
  ASSERT_EQ(cache.Release(), absl::OkStatus());
  EXPECT_THAT(TracesOf("Attend.*|CreateCache|BatchStream"), ::testing::MatchesRegex("12+345-.*"));
}

TEST_F(Traces, TheSourceIsAskedOnTheCallersThreadUnlessTheCallNamesATrace) {
  static thread_local char digit = '0';
  digit = '6';
  client::SetTraceSource([] { return Trace(digit); });
  const absl::Cleanup reset = [] { client::SetTraceSource(nullptr); };
  const test::Case large =
      test::RandomCase({.batch = 4, .q_len = 1, .kv_len = 16384, .head_dim = 64});
  const client::Result split = server_.client().Attention(RequestOf(large)).value();
  ASSERT_GT(split.parts, 1);
  Send(server_.client(), small_, {.trace = Trace('7')});
  EXPECT_THAT(TracesOf("Attend.*"), ::testing::MatchesRegex(std::string(split.parts, '6') + "+7"));
}

TEST_F(Traces, AContextThatCannotBeSentFailsNoCall) {
  client::Cache cache = server_.client().CreateCache(mirror_.options()).value();
  const std::string parent = Trace('8').traceparent;
  for (const client::TraceContext& trace :
       {client::TraceContext{"\xff\n"}, {parent, "a=\xff"}, {parent, std::string(100'000, 'a')}}) {
    Send(server_.client(), small_, {.trace = trace});
    EXPECT_EQ(Step(cache, {.trace = trace}), absl::OkStatus());
  }
  ASSERT_EQ(cache.Release(), absl::OkStatus());
  EXPECT_THAT(TracesOf("Attend|BatchStream"), ::testing::StartsWith("--8888"));
}

TEST_F(Traces, AnOlderServerGetsNoFieldThatItWouldRefuse) {
  {
    Relay relay(server_.address());
    relay.hidden_feature = v1::FEATURE_BATCH_TRACES;
    const client::Client client = client::Client::Connect(relay.address()).value();
    client::Cache cache = client.CreateCache(mirror_.options()).value();
    ASSERT_EQ(Step(cache, {.trace = Trace('9')}), absl::OkStatus());
  }
  EXPECT_THAT(TracesOf("Batch.*"), ::testing::StartsWith("-"));
}

// scripts/test-conda has OpenTelemetry's headers. Debian 12 does not.
#if __has_include(<opentelemetry/trace/scope.h>)
TEST(OpenTelemetry, GivesTheActiveSpan) {
  namespace otel = opentelemetry::trace;
  EXPECT_EQ(client::OpenTelemetrySpan().traceparent, "");
  const uint8_t trace[16] = {0xab, 1}, span[8] = {0xcd, 2};
  const otel::SpanContext context(otel::TraceId(trace), otel::SpanId(span), otel::TraceFlags(1),
                                  /*is_remote=*/false, otel::TraceState::FromHeader("a=1,b=2"));
  const otel::Scope scope(
      opentelemetry::nostd::shared_ptr<otel::Span>(new otel::DefaultSpan(context)));
  EXPECT_EQ(client::OpenTelemetrySpan().traceparent,
            "00-ab010000000000000000000000000000-cd02000000000000-01");
  EXPECT_EQ(client::OpenTelemetrySpan().tracestate, "a=1,b=2");
}
#endif

}  // namespace
}  // namespace attnd::e2e
