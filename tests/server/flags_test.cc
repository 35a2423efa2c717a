#include "server/flags.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <vector>

namespace attnd::test {
namespace {

std::variant<Flags, int> Parse(std::vector<const char*> arguments) {
  arguments.insert(arguments.begin(), "attnd");
  return ParseFlags(static_cast<int>(arguments.size()), arguments.data());
}

TEST(Flags, TakeSizesAndTimesWithUnits) {
  const auto flags = std::get<Flags>(
      Parse({"--max-queue-bytes", "3GiB", "--max-message-bytes=2MB", "--stream-stall-timeout",
             "250ms", "--shutdown-grace", "1.5", "--max-request-flops", "1e15"}));
  EXPECT_EQ(flags.backend.memory_bytes, int64_t{3} << 30);
  EXPECT_EQ(flags.server.rpc.limits.max_message_bytes, 2'000'000);
  EXPECT_EQ(flags.server.rpc.limits.stall_timeout, absl::Milliseconds(250));
  EXPECT_EQ(flags.server.shutdown_grace, absl::Milliseconds(1500));
  EXPECT_EQ(flags.backend.max_request_flops, 1e15);
}

TEST(Flags, AVariableCountsUnlessItsFlagIsGivenAndIsCheckedToo) {
  setenv("ATTND_CPU_THREADS", "3", 1);
  setenv("ATTND_FORCE_PORTABLE_KERNELS", "true", 1);
  EXPECT_EQ(std::get<Flags>(Parse({})).backend.cpu_threads, 3);
  EXPECT_TRUE(std::get<Flags>(Parse({})).backend.force_portable_kernels);
  EXPECT_EQ(std::get<Flags>(Parse({"--cpu-threads", "5"})).backend.cpu_threads, 5);
  setenv("ATTND_FORCE_PORTABLE_KERNELS", "0", 1);
  EXPECT_FALSE(std::get<Flags>(Parse({})).backend.force_portable_kernels);
  setenv("ATTND_CPU_THREADS", "many", 1);
  EXPECT_EQ(std::get<int>(Parse({})), 2);
  unsetenv("ATTND_CPU_THREADS");
  unsetenv("ATTND_FORCE_PORTABLE_KERNELS");
}

TEST(Flags, ABadValueIsAUsageErrorThatNamesItsFlag) {
  for (const std::string argument :
       {"--max-queue-bytes=-1", "--max-queue-bytes=0", "--max-queue-bytes=lots",
        "--max-queue-bytes=99999999999EiB", "--max-message-bytes=2GiB", "--workers-per-device=0",
        "--max-request-flops=nan", "--shutdown-grace=inf", "--stream-stall-timeout=0",
        "--log-level=loud", "--log-format=xml", "--max-streams=0", "--max-buffer-bytes=255MiB",
        "--listen=50051", "--listen=127.0.0.1:70000", "--listen=unix:", "--admin-listen=unix:/a",
        "--cuda-ipc", "--no-such-flag=1"}) {
    ::testing::internal::CaptureStderr();
    const auto parsed = Parse({argument.c_str()});
    const std::string message = ::testing::internal::GetCapturedStderr();
    ASSERT_TRUE(std::holds_alternative<int>(parsed)) << argument;
    EXPECT_EQ(std::get<int>(parsed), 2);
    EXPECT_NE(message.find(argument.substr(0, argument.find('='))), std::string::npos) << message;
  }
}

}  // namespace
}  // namespace attnd::test
