// What an operator sees: stats, metrics, probes, flags and start-up failures.
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "tests/client/temp_dir.h"
#include "tests/e2e/requests.h"
#include "tests/e2e/server.h"

namespace attnd::e2e {
namespace {

using ::testing::AllOf;
using ::testing::Gt;
using ::testing::HasSubstr;
using ::testing::Le;
using ::testing::StartsWith;

// 2 x 100 x 4 rows over 100 keys.
test::Case SmallCase() {
  return test::RandomCase({DType::kBFloat16, 2, 100, 100, 4, 2, 64}, {.causal = true});
}
constexpr int64_t kInputBytes = int64_t{2} * 100 * (4 + 2 + 2) * 64 * 2;
constexpr int64_t kOutputBytes = int64_t{2} * 100 * 4 * (64 * 2 + 4);
constexpr int64_t kFlops = int64_t{2} * 4 * (100 * 101 / 2) * 2 * (64 + 64);
constexpr int64_t kScoresBytes = int64_t{2} * 4 * 100 * 100 * 2;

// The log of a server that must refuse to start.
std::string StartFailure(Words flags, const Words& environment = {}) {
  flags.insert(flags.begin(), ProgramPath("attnd"));
  Process process(flags, {.environment = environment});
  if (const auto ready = process.AwaitLine("attnd ready ")) return "it started";
  const Exit exit = process.Wait();
  EXPECT_THAT(exit.status, AllOf(Gt(0), Le(125)));
  return exit.err;
}

TEST_P(OnDevice, ServerInfoDescribesTheDevice) {
  const client::ServerInfo info = server().client().GetServerInfo().value();
  EXPECT_EQ(info.version, ATTND_VERSION);
  ASSERT_EQ(info.devices.size(), 1);
  EXPECT_EQ(info.devices[0].name, device());
  EXPECT_EQ(info.devices[0].kind, GetParam());
  EXPECT_EQ(info.devices[0].max_head_dim, 576);
  EXPECT_EQ(info.limits.max_request_bytes, info.devices[0].memory_budget_bytes);
  PrintFigure(info.devices[0].description);
}

TEST_P(OnDevice, StatsAreFilledAndAgreeWithTheRequest) {
  std::string last_id;
  for (const client::CallOptions& transport : {Unary(), Streamed()}) {
    const test::Case c = SmallCase();
    const auto sent = std::chrono::steady_clock::now();
    const client::Stats stats = Send(server().client(), c, transport).stats;
    const std::chrono::duration<double> round_trip = std::chrono::steady_clock::now() - sent;

    EXPECT_NE(stats.request_id, std::exchange(last_id, stats.request_id));
    EXPECT_EQ(stats.device, device());
    EXPECT_NE(stats.kernel, "");
    EXPECT_EQ(stats.batch_size, 1);
    EXPECT_GE(stats.launches, 1);

    const client::Timing& time = stats.timing;
    for (const double stage : {time.upload_seconds, time.kernel_seconds, time.download_seconds}) {
      EXPECT_THAT(stage, AllOf(Gt(0), Le(time.total_seconds)));
    }
    EXPECT_LE(time.queue_seconds + time.kernel_seconds, time.total_seconds);
    EXPECT_LE(time.total_seconds, round_trip.count());

    EXPECT_EQ(stats.memory.input_bytes, kInputBytes);
    EXPECT_EQ(stats.memory.output_bytes, kOutputBytes);
    EXPECT_EQ(stats.memory.resident_kv_bytes, 0);
    EXPECT_EQ(stats.computed.flops, kFlops);
    EXPECT_EQ(stats.computed.materialized_scores_bytes, kScoresBytes);
    EXPECT_EQ(stats.computed.materialized_probabilities_bytes, kScoresBytes);
    EXPECT_EQ(stats.computed.tiled_traffic_bytes, kInputBytes + kOutputBytes);
    EXPECT_EQ(stats.computed.materialized_traffic_bytes,
              kInputBytes + kOutputBytes + 4 * kScoresBytes);
  }
}

TEST(Metrics, CountWhatWasSent) {
  const Server server(ServerFlags("cpu", 4 * kMiB));
  int launches = 0;
  for (const client::CallOptions& transport : {Unary(), Unary(), Unary(), Streamed(), Streamed()}) {
    launches += Send(server.client(), SmallCase(), transport).stats.launches;
  }
  const test::Case too_large = test::RandomCase({.q_len = 10'000});
  EXPECT_FALSE(server.client().Attention(RequestOf(too_large), Streamed()).ok());

  const std::string unary = R"(method="Attend")";
  const std::string streamed = R"(method="AttendStream")";
  EXPECT_EQ(server.Metric("attnd_requests_total", {unary, R"(code="OK")"}), 3);
  EXPECT_EQ(server.Metric("attnd_requests_total", {streamed, R"(code="OK")"}), 2);
  EXPECT_EQ(server.Metric("attnd_requests_total", {streamed, "INVALID_ARGUMENT"}), 1);
  EXPECT_EQ(server.Metric("attnd_request_duration_seconds_count"), 5);
  EXPECT_EQ(server.Metric("attnd_request_stage_seconds_count", {R"(stage="kernel")"}), 5);
  EXPECT_EQ(server.Metric("attnd_request_memory_bytes_sum", {R"(bill="input")"}), 5 * kInputBytes);
  EXPECT_EQ(server.Metric("attnd_tensor_bytes_total", {R"(direction="out")"}), 5 * kOutputBytes);
  EXPECT_EQ(server.Metric("attnd_flops_total"), 5 * kFlops);
  EXPECT_EQ(server.Metric("attnd_batch_size_count"), launches);
  EXPECT_EQ(server.Metric("attnd_queue_depth"), 0);
  EXPECT_EQ(server.Metric("attnd_pool_capacity_bytes", {R"(pool="requests")"}), 4 * kMiB);
  EXPECT_EQ(server.Metric("attnd_pool_used_bytes"), 0);
}

TEST(Metrics, AreCleanUnderPromtool) {
  const Server& server = SharedServer("cpu");
  Send(server.client(), SmallCase());
  const HttpResponse page = server.Get("/metrics");
  ASSERT_THAT(page.body, HasSubstr("attnd_batch_size_bucket"));
  const TempDir dir;
  const Exit exit =
      Process({"promtool", "check", "metrics"}, {.input_path = dir.Write("page", page.body)})
          .Wait();
  if (exit.status == 127) GTEST_SKIP() << "promtool is not installed";
  EXPECT_EQ(exit.status, 0);
  EXPECT_EQ(exit.out + exit.err, "");
}

TEST(Probes, AnswerOnTheAdminPort) {
  const Server& server = SharedServer("cpu");
  EXPECT_EQ(server.Get("/healthz").status, 200);
  EXPECT_EQ(server.Get("/readyz").status, 200);
  EXPECT_EQ(server.Get("/other").status, 404);
}

TEST(StartUp, CudaWithoutAGpuIsAnErrorAndAutoIsTheCpu) {
  const Words no_gpu = {"CUDA_VISIBLE_DEVICES=-1"};
  EXPECT_THAT(StartFailure(ServerFlags("cuda"), no_gpu), HasSubstr("no usable GPU"));
  const Server server(ServerFlags("auto"), no_gpu);
  EXPECT_EQ(Send(server.client(), SmallCase()).stats.device, "cpu");
}

TEST(StartUp, AnUnknownDeviceIsNamed) {
  EXPECT_THAT(StartFailure(ServerFlags("tpu")), HasSubstr("tpu"));
}

TEST(StartUp, ASecondServerOnTheSameAddressFailsAndTheFirstGoesOn) {
  const TempDir dir;
  for (const std::string& listen : {std::string("127.0.0.1:0"), "unix:" + dir.Path("attnd.sock")}) {
    const auto flags = [](const std::string& address, const std::string& admin_address) {
      return Words{"--device", "cpu", "--listen", address, "--admin-listen", admin_address};
    };
    const Server first(flags(listen, "127.0.0.1:0"));
    EXPECT_THAT(StartFailure(flags(first.address(), "127.0.0.1:0")), HasSubstr(first.address()));
    EXPECT_THAT(StartFailure(flags("127.0.0.1:0", first.admin_address())),
                HasSubstr(first.admin_address()));
    EXPECT_EQ(client::Client::Connect(first.address()).status(), absl::OkStatus());
  }
}

TEST(StartUp, VariablesStandInForFlagsAndAUnixSocketServes) {
  const TempDir dir;
  const std::string socket = "unix:" + dir.Path("attnd.sock");
  const Server server({"--max-queue-bytes", "8388608"},
                      {"ATTND_LISTEN=" + socket, "ATTND_ADMIN_LISTEN=127.0.0.1:0",
                       "ATTND_DEVICE=cpu,cpu", "ATTND_MAX_QUEUE_BYTES=4194304"});
  EXPECT_EQ(server.address(), socket);
  EXPECT_THAT(server.admin_address(), StartsWith("127.0.0.1:"));
  const client::ServerInfo info = server.client().GetServerInfo().value();
  ASSERT_EQ(info.devices.size(), 2);
  EXPECT_EQ(info.devices[0].memory_budget_bytes, 8 * kMiB) << "a flag beats its variable";
  for (const client::CallOptions& transport : {Unary(), Streamed()}) {
    EXPECT_EQ(test::AccuracyFailure(SmallCase(), Send(server.client(), SmallCase(), transport)),
              "");
  }
}

TEST(Restart, TheClientSaysThatTheServerIsGoneAndFindsItAgain) {
  const TempDir dir;
  const std::string socket = "unix:" + dir.Path("attnd.sock");
  const Words flags = {"--device", "cpu", "--listen", socket, "--admin-listen", "127.0.0.1:0"};
  std::optional<Server> server(flags);
  const client::Client client = client::Client::Connect(socket, {.max_retries = 0}).value();
  const auto eventually = [&](const std::string& outcome) {
    const absl::Time deadline = absl::Now() + absl::Minutes(1);
    while (!client.GetServerInfo().status().ToString().starts_with(outcome)) {
      if (absl::Now() > deadline) return false;
    }
    return true;
  };
  server.reset();
  EXPECT_TRUE(eventually("UNAVAILABLE: no attnd server answers at " + socket));
  server.emplace(flags);
  EXPECT_TRUE(eventually("OK"));
}

}  // namespace
}  // namespace attnd::e2e
