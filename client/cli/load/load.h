// attnctl load: a workload, measured at one or more concurrencies or rates.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/client/client.h"
#include "client/cli/inputs.h"
#include "client/cli/load/goals.h"
#include "client/cli/load/loop.h"
#include "client/cli/verification.h"

namespace attnd::cli {

inline constexpr double kLeastRate = 1e-3;
inline constexpr double kMostRate = 1e6;

enum class WorkloadKind : uint8_t { kPrefill, kMixed, kDecode, kBackward };

struct LoadOptions {
  WorkloadKind workload = WorkloadKind::kPrefill;
  InputOptions inputs;
  std::vector<WeightedLength> lengths;  // Of kMixed.
  int decode_steps = 128;               // Of kDecode.
  bool deterministic = true;            // Of kBackward.

  // A retry would hide a refusal inside a latency, and a request that is spread has no first block.
  client::ClientOptions connection = {.max_retries = 0, .connections = 1};
  client::CallOptions call;
  int max_clients = 8;  // No more are opened than there are callers.

  // One step for each concurrency, unless there are rates or a search.
  std::vector<int> concurrencies = {1};
  std::vector<double> rates;
  bool search = false;  // It starts at the first rate, or else at one that it estimates.
  Arrivals arrivals = Arrivals::kConstant;
  int max_in_flight = 256;
  double max_lag_seconds = 10;

  // For each step.
  double warmup_seconds = 0.5;
  double duration_seconds = 10;
  std::optional<int64_t> requests;  // Replaces the duration.
  int verified_answers = 8;
  std::vector<Goal> goals;

  std::string html_path;
  std::string csv_path;

  bool open_loop() const { return search || !rates.empty(); }
};

struct LoadStep {
  int callers = 0;
  std::optional<double> rate;  // Of an open loop.
  int clients = 0;
  Tally tally;
  double cpus_used = 0;  // By attnctl itself, on average.
  bool interrupted = false;
  std::vector<GoalResult> goals;  // None if it was interrupted.
  Verification verification;
  std::vector<std::string> warnings;  // Reasons to doubt the figures.

  bool missed_a_goal() const;
  bool met_goals() const { return !interrupted && !missed_a_goal(); }
};

struct LoadReport {
  LoadOptions options;
  std::string address;
  client::ServerInfo server;
  std::vector<RequestKind> kinds;
  std::vector<LoadStep> steps;  // In the order in which they ran.
  std::optional<RateSearch> search;
  bool interrupted = false;

  // Every step met the goals, or the search found a rate that does.
  bool met_goals() const;
};

// The warnings for a step, on a machine that gives attnctl this many CPUs.
std::vector<std::string> WarningsOf(const LoadStep& step, int cpus);

// SIGINT and SIGTERM end the load, and what was measured until then is reported. Call it before the
// process has other threads.
absl::StatusOr<LoadReport> Load(const std::string& server, const LoadOptions& options);

}  // namespace attnd::cli
