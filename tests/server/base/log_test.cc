#include "server/base/log.h"

#include <gtest/gtest.h>

namespace attnd::test {
namespace {

std::string Line(LogFormat format) {
  const LogField fields[] = {{"caller", "a\" code=\"OK\n\x1b[2J\\\xff{}%s"}, {"seconds", 0.25}};
  return FormatLogLine({absl::UnixEpoch(), LogLevel::kWarning, "two\nlines", fields}, format);
}

TEST(Log, AClientsTextStaysInItsFieldAsText) {
  EXPECT_EQ(Line(LogFormat::kText),
            R"(1970-01-01T00:00:00.000Z warning two\x0alines )"
            R"(caller="a\" code=\"OK\\x0a\\x1b[2J\\\\xff{}%s" seconds=0.25)");
}

TEST(Log, AClientsTextStaysInItsFieldAsJson) {
  EXPECT_EQ(Line(LogFormat::kJson),
            R"({"time":"1970-01-01T00:00:00.000Z","level":"warning","message":"two\\x0alines",)"
            R"("caller":"a\" code=\"OK\\x0a\\x1b[2J\\\\xff{}%s","seconds":0.25})");
}

TEST(Log, ACountKeepsAllItsDigits) {
  const LogField fields[] = {{"bytes", 1572864.0}, {"flops", 1e30}};
  EXPECT_EQ(FormatLogLine({absl::UnixEpoch(), LogLevel::kInfo, "call", fields}, LogFormat::kText),
            "1970-01-01T00:00:00.000Z info call bytes=1572864 flops=1e+30");
}

}  // namespace
}  // namespace attnd::test
