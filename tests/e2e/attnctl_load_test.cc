// attnctl load as a program: against the real server, and against one whose timing is known.
#include <csignal>
#include <mutex>

#include "absl/strings/str_split.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "tests/client/scripted_server.h"
#include "tests/e2e/attnctl_fixture.h"

namespace attnd::e2e {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

class AttnctlLoad : public AttnctlFixture {
 protected:
  // The flags for a request that `server` then answers in form, though wrongly.
  static std::string Script(client::ScriptedServer& server) {
    for (v1::Tensor* tensor :
         {server.unary_reply.mutable_out(), server.unary_reply.mutable_lse()}) {
      tensor->set_dtype(v1::DATA_TYPE_FLOAT32);
      tensor->mutable_shape()->Resize(3, 1);
      tensor->set_data("XXXX");
    }
    server.unary_reply.mutable_out()->add_shape(1);
    server.unary_reply.mutable_stats()->set_batch_size(1);
    return " --q-len 1 --heads 1 --head-dim 1 --dtype fp32 --server " + server.address();
  }

  const std::string load_ = "load --warmup 0 ";
};

TEST_F(AttnctlLoad, CountsWhatTheServerCounts) {
  const Server fresh(ServerFlags("cpu"));
  const Json report =
      CallJson(load_ + "--requests 20 --concurrency 1:4 --q-len 32 --server " + fresh.address());
  EXPECT_EQ(fresh.Metric("attnd_requests_total", {R"(method="Attend")"}), 60);
  ASSERT_EQ(report["steps"].size(), 3);
  const Json& step = report["steps"][2];
  EXPECT_EQ(step["concurrency"], 4);
  EXPECT_EQ(step["succeeded"], 20);
  EXPECT_EQ(step["failed"], 0);
  EXPECT_DOUBLE_EQ(step["requests_per_second"], 20 / step["elapsed_seconds"].get<double>());
  EXPECT_LE(step["latency_seconds"]["p50"], step["latency_seconds"]["p99.9"]);
  EXPECT_LT(step["server"]["kernel_seconds"]["mean"], step["latency_seconds"]["mean"]);
  EXPECT_EQ(step["server"]["largest_memory"]["input_bytes"], 3 * 32 * 8 * 128 * 2);
  EXPECT_EQ(report["steps"][0]["server"]["requests_by_batch_size"], Json::parse(R"({"1": 20})"));
  EXPECT_EQ(step["verification"]["checked"], 8);
}

TEST_F(AttnctlLoad, ReportsAsATableAsCsvAndAsAPage) {
  const Exit exit = Call(
      "load --warmup 0.05 --rate 100,50 --duration 0.2 --q-len 8 --transport stream "
      "--csv @load.csv --html @<load>.html");
  EXPECT_THAT(exit.out, AllOf(HasSubstr("p99.9"), HasSubstr("first block"), HasSubstr("passed")));
  EXPECT_EQ(exit.err, "");  // No progress, since it is no terminal.
  const Words lines = absl::StrSplit(dir_.Read("load.csv"), '\n', absl::SkipEmpty());
  ASSERT_EQ(lines.size(), 3);
  const Words names = absl::StrSplit(lines[0], ',');
  const Words cells = absl::StrSplit(lines[2], ',');
  ASSERT_EQ(cells.size(), names.size());
  std::map<std::string, std::string> row;
  for (size_t i = 0; i < names.size(); ++i) {
    row[names[i]] = cells[i];
    EXPECT_EQ(cells[i].empty(), names[i] == "concurrency") << names[i];
  }
  EXPECT_EQ(row["rate"], "100.0");
  EXPECT_EQ(row["succeeded"], "20");
  EXPECT_LT(std::stod(row["first_block_p50_seconds"]), std::stod(row["latency_max_seconds"]));
  EXPECT_THAT(dir_.Read("<load>.html"), AllOf(HasSubstr("<svg"), HasSubstr("&lt;load&gt;"),
                                              Not(HasSubstr("<load>")), Not(HasSubstr("://"))));
}

TEST_F(AttnctlLoad, SendsBackwardRequestsAndChecksTheirGradients) {
  const std::string backward = load_ + "--workload backward --heads 2 --kv-heads 1 --head-dim 16 ";
  for (const char* more : {"--q-len 40 --batch 2 --sinks 0.5,-1 --causal --transport stream",
                           "--cu-seqlens-q 0,9,30 --cu-seqlens-k 0,20,25 --nondeterministic"}) {
    const Json report = CallJson(backward + "--requests 6 --concurrency 2 " + more);
    EXPECT_EQ(report["workload"], "backward");
    const Json& verification = report["steps"][0]["verification"];
    EXPECT_EQ(verification["checked"], 6);
    EXPECT_GT(verification["worst_share"], 0);
  }
  EXPECT_THAT(Call(backward + "--requests 1 --q-len 8000 --causal --window-left 1").out,
              HasSubstr("No answer was verified"));
  EXPECT_THAT(Call(load_ + "--nondeterministic", 2).err, HasSubstr("--workload backward"));
}

TEST_F(AttnctlLoad, MixesLengthsByTheirWeights) {
  const Json report = CallJson(
      load_ +
      "--lengths 4=3,16 --heads 1 --rate 2000 --arrivals poisson --requests 400 --max-lag inf");
  EXPECT_EQ(report["workload"], "mixed");
  EXPECT_EQ(report["inputs"][1]["k"]["shape"], Json({1, 16, 1, 128}));
  const Json& step = report["steps"][0];
  EXPECT_NEAR(step["by_input"][0]["succeeded"], 300, 30);
  EXPECT_EQ(step["succeeded"], 400);
}

TEST_F(AttnctlLoad, DecodesOnACacheForEachCallerAndReleasesThem) {
  const Server fresh(ServerFlags("cpu"));
  const std::string decode = load_ +
                             "--workload decode --decode-steps 5 --heads 4 --kv-heads 2 "
                             "--head-dim 16 --requests 60 --verify-sample 60 --server " +
                             fresh.address();
  for (const char* flags :
       {" --concurrency 3 --kv-len 100",
        " --rate 1000 --max-lag inf --kv-len 0 --q-len 3 --window-left 4 --sink-tokens 1"}) {
    const Json step = CallJson(decode + flags)["steps"][0];
    EXPECT_EQ(step["succeeded"], 60);
    EXPECT_EQ(step["verification"]["checked"], 60);
    EXPECT_GT(step["server"]["largest_memory"]["resident_kv_bytes"], 0);
  }
  EXPECT_EQ(fresh.Metric("attnd_caches_ended_total", {R"(reason="released")"}), 3 + 16);
  EXPECT_EQ(fresh.Metric("attnd_caches"), 0);
}

// The server takes 2 ms for each request in turn, and stalls for 1 s before the 51st. At 100 a
// second, the j-th request after that one takes 1002 - 8 j ms. A busy machine can only add to that.
// tests/client has the exact figures, on a simulated clock.
TEST_F(AttnctlLoad, AnOpenLoopShowsAPlantedStall) {
  for (const std::string in_flight : {"1", "128"}) {
    client::ScriptedServer server;
    std::mutex mutex;
    int served = 0;
    absl::Time free_at = absl::InfinitePast();
    server.on_call = [&](grpc::ServerContext&) {
      std::unique_lock lock(mutex);
      const absl::Time done = free_at =
          std::max(free_at, absl::Now()) + absl::Milliseconds(served++ == 50 ? 1002 : 2);
      lock.unlock();
      absl::SleepFor(done - absl::Now());
      return grpc::Status::OK;
    };
    const Json step = CallJson(load_ +
                                   "--rate 100 --requests 200 --max-lag inf --verify-sample 0 "
                                   "--goal-p90 0.8 --max-in-flight " +
                                   in_flight + Script(server),
                               5)["steps"][0];
    const Json& latency = step["latency_seconds"];
    std::cout << in_flight << " in flight: " << latency << "\n";
    EXPECT_EQ(step["succeeded"], 200);
    EXPECT_GE(latency["mean"], 0.317);
    EXPECT_GE(latency["max"], 1.002);
    if (in_flight != "1") continue;  // Requests may then overtake each other.
    EXPECT_GE(latency["p50"], 0.202);
    EXPECT_GE(latency["p90"], 0.842);
    EXPECT_GE(latency["p99"], 0.986);
    EXPECT_THAT(step["warnings"].dump(), HasSubstr("--max-in-flight"));
  }
}

TEST_F(AttnctlLoad, SearchesForTheHighestRateThatMeetsTheGoals) {
  // A step of 10 ms at rate r has r / 100 requests, rounded up. The first three steps succeed.
  client::ScriptedServer server;
  server.on_call = [&](grpc::ServerContext&) {
    return server.calls <= 1 + 2 + 4 ? grpc::Status::OK
                                     : grpc::Status(grpc::RESOURCE_EXHAUSTED, "full");
  };
  const std::string search =
      load_ + "--search --duration 0.01 --max-in-flight 1 --max-lag inf --verify-sample 0 ";
  const Json report = CallJson(search + "--rate 100 --goal-p99 1000" + Script(server));
  EXPECT_EQ(report["search"]["highest_met"], 400);
  EXPECT_LE(report["search"]["lowest_missed"], 420);
  EXPECT_EQ(report["steps"][3]["errors"]["RESOURCE_EXHAUSTED"]["count"], 8);

  EXPECT_THAT(Call(search + "--q-len 8 --goal-p99 1e-6", 5).out, HasSubstr("No rate"));
}

TEST_F(AttnctlLoad, TheExitCodeTellsWhatWentWrong) {
  const std::string few = load_ + "--requests 3 ";
  EXPECT_THAT(Call(few + "--goal-p99.9 1000 --goal-errors 0").out,
              AllOf(HasSubstr("All goals were met"), HasSubstr("needs at least 1000")));
  EXPECT_EQ(CallJson(few + "--goal-p50 1e-6", 5)["steps"][0]["goodput_per_second"], 0);
  Call(few + "--goal-goodput 1e6", 5);

  const Server tiny(ServerFlags("cpu", kMiB));
  const Json refused = CallJson(few + "--html @load.html --server " + tiny.address(), 1);
  EXPECT_EQ(refused["steps"][0]["errors"]["INVALID_ARGUMENT"]["count"], 3);
  EXPECT_THAT(dir_.Read("load.html"), HasSubstr("No request succeeded"));

  client::ScriptedServer liar;
  EXPECT_THAT(Call(few + Script(liar), 4).out, HasSubstr("FAILED for 3 of 3"));
}

TEST_F(AttnctlLoad, BadFlagsAreNamedBeforeAnythingIsSent) {
  dir_.Write("old.csv", "precious");
  const std::tuple<std::string, int, std::string> failures[] = {
      {"--duration 1 --requests 1", 2, "excludes"},
      {"--concurrency 0", 2, "--concurrency: got 0"},
      {"--concurrency 2 --rate 5", 2, "excludes"},
      {"--rate nan", 2, "--rate: got nan"},
      {"--arrivals poisson", 2, "only with --rate"},
      {"--search", 2, "needs a goal"},
      {"--goal-p99 20ms", 2, "--goal-p99"},
      {"--goal-errors 5", 2, "expected 0 to 1"},
      {"--lengths 8=0", 2, "--lengths: got 8=0"},
      {"--lengths 8 --q-len 4", 2, "takes --lengths instead"},
      {"--workload decode --batch 2", 2, "--batch: got 2"},
      {"--html @old.csv", 2, "two reports"},
      {"--html @none/load.html", 1, "cannot write"},
      {"", 3, "no attnd server"}};
  for (const auto& [arguments, status, cause] : failures) {
    EXPECT_THAT(Call("load --csv @old.csv --server " + nowhere_ + " " + arguments, status).err,
                HasSubstr(cause));
  }
  EXPECT_EQ(dir_.Read("old.csv"), "precious");
  EXPECT_EQ(dir_.FileCount(), 1);
}

TEST_F(AttnctlLoad, StillReportsAfterCtrlC) {
  const Server fresh(ServerFlags("cpu"));
  Process load(
      Command(load_ +
              "--duration 1000 --concurrency 1,2 --q-len 8 --json --html @load.html --server " +
              fresh.address()),
      {});
  ASSERT_TRUE(fresh.AwaitMetric("attnd_requests_total", {R"(method="Attend")"}, 3));
  kill(load.pid(), SIGINT);
  const Exit exit = load.Wait();
  EXPECT_EQ(exit.status, 130);
  const Json report = Json::parse(exit.out);
  EXPECT_EQ(report["interrupted"], true);
  ASSERT_EQ(report["steps"].size(), 1);
  EXPECT_GE(report["steps"][0]["succeeded"], 2);
  EXPECT_EQ(report["steps"][0]["failed"], 0);
  EXPECT_THAT(dir_.Read("load.html"), HasSubstr("interrupted"));
}

TEST_F(AttnctlLoad, CtrlCOnAServerThatHangsIsNotAPass) {
  absl::Notification hung;
  client::ScriptedServer server;
  server.on_call = [&](grpc::ServerContext& context) {
    if (server.calls == 4) {
      hung.Notify();
      while (!context.IsCancelled()) absl::SleepFor(absl::Milliseconds(10));
    }
    return grpc::Status::OK;
  };
  Process load(
      Command(load_ + "--duration 1000 --goal-p99 1000 --verify-sample 0 --json --html @load.html" +
              Script(server)),
      {});
  ASSERT_TRUE(hung.WaitForNotificationWithTimeout(absl::Minutes(1)));
  kill(load.pid(), SIGINT);
  const Json report = Json::parse(load.Wait().out);
  EXPECT_EQ(report["steps"][0]["succeeded"], 3);
  EXPECT_EQ(report["steps"][0]["cancelled"], 1);
  EXPECT_EQ(report["met_goals"], false);
  EXPECT_THAT(dir_.Read("load.html"), AllOf(HasSubstr("The oldest had waited"),
                                            Not(HasSubstr("were met")), Not(HasSubstr("missed"))));
}

TEST_F(AttnctlLoad, ASecondCtrlCEndsAWaitThatTheFirstCannot) {
  absl::Notification hung, gone;
  client::ScriptedServer server;
  server.on_info = [&](grpc::ServerContext& context, v1::GetServerInfoResponse&) {
    hung.Notify();
    while (!context.IsCancelled()) absl::SleepFor(absl::Milliseconds(10));
    gone.Notify();
    return grpc::Status::OK;
  };
  Process load(Command(load_ + Script(server)), {});
  ASSERT_TRUE(hung.WaitForNotificationWithTimeout(absl::Minutes(1)));
  while (!gone.WaitForNotificationWithTimeout(absl::Milliseconds(50))) kill(load.pid(), SIGINT);
  const Exit exit = load.Wait();
  EXPECT_EQ(exit.status, 130);
  EXPECT_EQ(exit.out, "");
}

}  // namespace
}  // namespace attnd::e2e
