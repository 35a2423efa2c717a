// W3C Trace Context and the OTEL_ variables. tests/python/traces tests the export.
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/traces/trace_context.h"
#include "server/traces/trace_settings.h"

namespace attnd::test {
namespace {

TEST(TraceContext, ReadsEachField) {
  const TraceContext context =
      TraceContext::Parse("00-0123456789abcdeffedcba9876543210-00000000000000f1-03", "a=1,b=2")
          .value();
  EXPECT_EQ(context.trace.ToHex(), "0123456789abcdeffedcba9876543210");
  EXPECT_EQ(context.span, 0xf1);
  EXPECT_TRUE(context.sampled);
  EXPECT_EQ(context.state, "a=1,b=2");
}

TEST(TraceContext, IgnoresWhatIsNotValid) {
  const std::string trace(32, 'a'), span(16, 'b'), ids = "-" + trace + "-" + span;
  const std::string headers[] = {"",
                                 "00" + ids,
                                 "00" + ids + "-1",
                                 "00" + ids + "-0g",
                                 "00" + ids + "_01",
                                 "ff" + ids + "-01",
                                 "00" + ids + "-01-more",
                                 "01" + ids + "-01more",
                                 "00" + ids + "-01,00" + ids + "-01",
                                 "00-" + std::string(32, 'A') + "-" + span + "-01",
                                 "00-" + std::string(32, '0') + "-" + span + "-01",
                                 "00-" + trace + "-" + std::string(16, '0') + "-01"};
  for (const std::string& header : headers) {
    EXPECT_FALSE(TraceContext::Parse(header, "a=1")) << header;
  }
  EXPECT_FALSE(TraceContext::Parse("01" + ids + "-02-more", "").value().sampled);
  for (const std::string& state : {std::string(513, 'a'), std::string("a=\xff"), {"a=\n"}}) {
    EXPECT_EQ(TraceContext::Parse("00" + ids + "-01", state).value().state, "");
  }
}

class OtelVariables : public ::testing::Test {
 protected:
  // The names lack OTEL_.
  std::optional<TraceSettings> Read(const TraceSettings::Pairs& variables) {
    warnings_.clear();
    const auto find = [&](const char* name) {
      const auto found = variables.find(std::string(name).substr(5));
      return found != variables.end() ? found->second.c_str() : nullptr;
    };
    return TraceSettings::Read(find, warnings_);
  }

  std::string Endpoint(const TraceSettings::Pairs& variables) {
    return Read(variables).value_or(TraceSettings{.endpoint = "off"}).endpoint;
  }

  const TraceSettings::Pairs::value_type base_ = {"EXPORTER_OTLP_ENDPOINT", "http://c.test:1/a/"};
  const TraceSettings::Pairs::value_type grpc_ = {"EXPORTER_OTLP_PROTOCOL", "grpc"};
  std::vector<std::string> warnings_;
};

TEST_F(OtelVariables, TracesAreOffUntilAVariableAsksForThem) {
  EXPECT_EQ(Endpoint({{"SERVICE_NAME", "a"}, {"EXPORTER_OTLP_ENDPOINT", ""}}), "off");
  EXPECT_EQ(Endpoint({base_, {"SDK_DISABLED", "TRUE"}}), "off");
  EXPECT_EQ(Endpoint({base_, {"TRACES_EXPORTER", "none"}}), "off");
  EXPECT_EQ(Endpoint({{"TRACES_EXPORTER", "console,otlp"}}), "http://localhost:4318/v1/traces");
  EXPECT_EQ(Endpoint({{"TRACES_EXPORTER", "otlp"}, grpc_}), "http://localhost:4317");
}

TEST_F(OtelVariables, OnlyTheGeneralEndpointOfHttpGetsAPath) {
  EXPECT_EQ(Endpoint({base_}), "http://c.test:1/a/v1/traces");
  EXPECT_EQ(Endpoint({base_, {"EXPORTER_OTLP_TRACES_ENDPOINT", "https://d.test/b"}}),
            "https://d.test/b");
  EXPECT_EQ(Endpoint({grpc_, {"EXPORTER_OTLP_ENDPOINT", "c.test:1"}}), "https://c.test:1");
  EXPECT_EQ(
      Endpoint({grpc_, {"EXPORTER_OTLP_ENDPOINT", "c.test:1"}, {"EXPORTER_OTLP_INSECURE", "true"}}),
      "http://c.test:1");
}

TEST_F(OtelVariables, ABadValueCountsAsUnsetAndGetsAWarningThatNamesIt) {
  const TraceSettings::Pairs bad = {{"EXPORTER_OTLP_PROTOCOL", "http/json"},
                                    {"EXPORTER_OTLP_TIMEOUT", "10s"},
                                    {"EXPORTER_OTLP_HEADERS", "a=secret%0d%0aHost: b"},
                                    {"EXPORTER_OTLP_TRACES_HEADERS", "a b=secret"},
                                    {"EXPORTER_OTLP_CLIENT_KEY", "/no/certificate/with/it"},
                                    {"RESOURCE_ATTRIBUTES", "a=1,secret"},
                                    {"TRACES_SAMPLER", "jaeger_remote"},
                                    {"BSP_SCHEDULE_DELAY", "nan"},
                                    {"BSP_MAX_QUEUE_SIZE", "0"},
                                    {"BSP_MAX_EXPORT_BATCH_SIZE", "1e30"}};
  const auto fields = [](const TraceSettings& s) {
    return std::tuple(s.uses_grpc, s.timeout, s.headers, s.key_file, s.resource, s.ratio, s.delay,
                      s.most_queued_spans, s.most_batch_spans);
  };
  const auto usual = fields(Read({base_}).value());
  EXPECT_THAT(warnings_, ::testing::IsEmpty());
  for (const auto& variable : bad) {
    EXPECT_TRUE(fields(Read({base_, variable}).value()) == usual) << variable.first;
    ASSERT_THAT(warnings_, ::testing::ElementsAre(::testing::HasSubstr(variable.first)));
    EXPECT_EQ(warnings_[0].find("secret"), std::string::npos);
  }
  EXPECT_EQ(Endpoint({{"EXPORTER_OTLP_ENDPOINT", "c.test:1"}}), "off");
  EXPECT_THAT(warnings_, ::testing::ElementsAre(::testing::HasSubstr("http:// or https://")));
}

TEST_F(OtelVariables, TheGeneralValueTakesThePlaceOfABadOneForTraces) {
  const TraceSettings::Pairs good = {{"PROTOCOL", "grpc"},
                                     {"COMPRESSION", "gzip"},
                                     {"HEADERS", "a=1"},
                                     {"TIMEOUT", "7"},
                                     {"INSECURE", "true"}};
  TraceSettings::Pairs variables = {{"EXPORTER_OTLP_ENDPOINT", "c.test:1"}};
  for (const auto& [name, value] : good) {
    variables["EXPORTER_OTLP_" + name] = value;
    variables["EXPORTER_OTLP_TRACES_" + name] = "bad";
  }
  const TraceSettings settings = Read(variables).value();
  EXPECT_EQ(warnings_.size(), good.size());
  EXPECT_TRUE(settings.uses_grpc && settings.gzip);
  EXPECT_EQ(settings.endpoint, "http://c.test:1");
  EXPECT_EQ(settings.headers, (TraceSettings::Pairs{{"a", "1"}}));
  EXPECT_EQ(settings.timeout, absl::Milliseconds(7));
}

}  // namespace
}  // namespace attnd::test
