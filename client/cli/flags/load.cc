#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/cli/flags/flags.h"

namespace attnd::cli {
namespace {

constexpr int kMostCallers = 4096;  // Each is a thread.

std::vector<WeightedLength> ParseLengths(const std::string& text) {
  std::vector<WeightedLength> lengths;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::vector<std::string> parts = absl::StrSplit(item, '=');
    WeightedLength& added = lengths.emplace_back();
    if (parts.size() > 2 || !absl::SimpleAtoi(parts[0], &added.length) || added.length < 1 ||
        (parts.size() == 2 && !absl::SimpleAtod(parts[1], &added.weight)) ||
        !(added.weight > 0 && added.weight <= 1e9)) {
      throw CLI::ValidationError(
          "--lengths", "got " + text + ", expected a list of LENGTH or LENGTH=WEIGHT, all above 0");
    }
  }
  return lengths;
}

void AddWorkloadFlags(CLI::App& command, LoadOptions& options) {
  CLI::App& group = *command.add_option_group("Workload");
  AddChoice(group, "--workload", options.workload,
            {{"prefill", WorkloadKind::kPrefill},
             {"mixed", WorkloadKind::kMixed},
             {"decode", WorkloadKind::kDecode},
             {"backward", WorkloadKind::kBackward}},
            "One shape (the default), several lengths, steps on caches, or gradients");
  group
      .add_option_function<std::string>(
          "--lengths", [&](const std::string& text) { options.lengths = ParseLengths(text); },
          "LENGTH[=WEIGHT],... for mixed, which it implies (default: 64=6,256=3,1024=1)")
      ->type_name("LIST");
  group.add_option("--decode-steps", options.decode_steps, "Steps before a cache is cut back")
      ->check(Count(1 << 20))
      ->capture_default_str();
  AddKvDTypeFlag(group, options.inputs.kv_dtype, "Keep the caches of decode in this");
  group.add_flag_callback(
      "--nondeterministic", [&] { options.deterministic = false; },
      "Let a GPU sum a backward request's dq in any order");
}

void AddPaceFlags(CLI::App& command, LoadOptions& options) {
  CLI::App& group = *command.add_option_group(
      "Pace", "A LIST has N, FIRST:LAST (doubling) or FIRST:LAST:STEP, separated by commas");
  CLI::Option* concurrency =
      AddSweep(group, "--concurrency", options.concurrencies, {.most = kMostCallers},
               "A closed loop: requests in flight (default: 1)");
  AddSweep(group, "--rate", options.rates, {kLeastRate, kMostRate, /*whole=*/false},
           "An open loop: requests a second")
      ->excludes(concurrency);
  CLI::Option* search =
      group.add_flag("--search", options.search, "Find the highest rate that meets the goals")
          ->excludes(concurrency);
  AddChoice(group, "--arrivals", options.arrivals,
            {{"constant", Arrivals::kConstant}, {"poisson", Arrivals::kPoisson}},
            "Of an open loop (default: constant)");
  group
      .add_option("--max-in-flight", options.max_in_flight,
                  "Of an open loop (default: 256, and 16 for decode)")
      ->check(Count(kMostCallers));
  group.add_option("--max-lag", options.max_lag_seconds, "Give up on a request that is this late")
      ->check(Seconds(1e-3))
      ->capture_default_str();
  group
      .add_option("--clients", options.max_clients,
                  "The most that callers are dealt to; each has its own connections")
      ->check(Count(kMostCallers))
      ->capture_default_str();
  CLI::Option* duration =
      group.add_option("--duration", options.duration_seconds, "How long to measure each step")
          ->check(Seconds(1e-3))
          ->capture_default_str();
  group.add_option("--requests", options.requests, "Measure this many requests instead")
      ->check(Count(int64_t{1} << 40))
      ->excludes(duration, search);
  group.add_option("--warmup", options.warmup_seconds, "How long to send before each step")
      ->check(Seconds(0))
      ->capture_default_str();
}

void AddGoalFlags(CLI::App& command, LoadOptions& options) {
  CLI::App& group = *command.add_option_group("Goals", "The exit code is 5 if one is missed");
  const auto add = [&](const Goal& goal, const std::string& help) {
    const auto set = [&options, goal](double limit) {
      options.goals.emplace_back(goal).limit = limit;
    };
    return group.add_option_function<double>("--goal-" + goal.name, set, help);
  };
  for (const auto& [name, fraction] : kPercentiles) {
    add({.name = name, .fraction = fraction}, "The longest latency")->check(Seconds(1e-6));
  }
  add({"errors", Goal::Kind::kErrors}, "The largest fraction that fails")->check(Number(0, 1));
  add({"goodput", Goal::Kind::kGoodput}, "The fewest requests a second that succeed in time")
      ->check(Number(0, kMostRate))
      ->excludes(command.get_option("--search"));
}

// Fills in the defaults that depend on the workload, and refuses flags that would have no effect.
void FinishLoadFlags(const CLI::App& command, LoadOptions& options) {
  const auto given = [&](const char* flag) { return command.count(flag) > 0; };
  const auto refuse = [&](std::initializer_list<const char*> flags, const char* reason) {
    for (const char* flag : flags) {
      if (given(flag)) throw CLI::ValidationError(flag, reason);
    }
  };
  if (given("--lengths") && !given("--workload")) options.workload = WorkloadKind::kMixed;
  if (options.workload == WorkloadKind::kMixed || options.workload == WorkloadKind::kDecode) {
    refuse({"--cu-seqlens-q", "--cu-seqlens-k"}, "only for --workload prefill or backward");
  }
  if (options.workload != WorkloadKind::kBackward) {
    refuse({"--nondeterministic"}, "only for --workload backward");
  }
  if (options.workload == WorkloadKind::kMixed) {
    refuse({"--q-len"}, "the mixed workload takes --lengths instead");
    if (!given("--lengths")) options.lengths = {{64, 6}, {256, 3}, {1024, 1}};
  } else {
    refuse({"--lengths"}, "only for --workload mixed");
  }
  if (options.workload == WorkloadKind::kDecode) {
    if (!given("--q-len")) options.inputs.random->q_len = 1;
    if (!given("--kv-len")) options.inputs.random->kv_len = 1024;
    if (!given("--max-in-flight")) options.max_in_flight = 16;  // Each has a cache.
  } else {
    refuse({"--decode-steps", "--kv-dtype"}, "only for --workload decode");
  }
  if (!options.open_loop()) {
    refuse({"--arrivals", "--max-in-flight", "--max-lag"}, "only with --rate or --search");
  }
  if (options.goals.empty()) refuse({"--search"}, "it needs a goal, such as --goal-p99");
  if (options.search && options.rates.size() > 1) refuse({"--rate"}, "a search starts at one rate");
}

}  // namespace

void AddLoadFlags(CLI::App& command, LoadOptions& options) {
  AddWorkloadFlags(command, options);
  AddPaceFlags(command, options);
  AddGoalFlags(command, options);
  command
      .add_option("--verify-sample", options.verified_answers,
                  "Answers of each step to check against the float64 reference")
      ->check(Number(0, 10'000))
      ->capture_default_str();
  command.add_option("--html", options.html_path, "Save a page with plots")->type_name("FILE");
  command.add_option("--csv", options.csv_path, "Save a line for each step")->type_name("FILE");
  AddRequestFlags(command, options.inputs, options.call, options.connection);
  AddShapeFlags(command, options.inputs.random.emplace());
  command.callback([&] { FinishLoadFlags(command, options); });
}

}  // namespace attnd::cli
