#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/report/report.h"
#include "client/cli/terminal/format.h"

namespace attnd::cli {
namespace {

std::string Row(const std::string& label, const std::string& value) {
  return absl::StrFormat("  %-22s %s\n", Printable(label), Printable(value));
}

template <typename Number>
std::string Bytes(Number bytes) {
  return FormatBytes(static_cast<double>(bytes));
}

std::string RequestRows(const ProblemSpec& spec) {
  return absl::StrCat(
      spec.options.causal ? "Request (causal)\n" : "Request\n", Row("q", FormatSpec(spec.q)),
      Row("k", FormatSpec(spec.k)),
      Row("v", spec.options.value_dim == 0
                   ? FormatSpec(spec.v)
                   : absl::StrCat("the first ", spec.options.value_dim, " columns of k")),
      spec.bias ? Row("bias", FormatSpec(*spec.bias)) : "",
      spec.mask ? Row("mask", FormatSpec(*spec.mask)) : "",
      spec.key_ranges ? Row("key_ranges", FormatSpec(*spec.key_ranges)) : "",
      spec.block_mask ? Row("block_mask", FormatSpec(*spec.block_mask)) : "",
      spec.key_indices ? Row("key_indices", FormatSpec(*spec.key_indices)) : "");
}

std::string StageRows(const client::Timing& timing) {
  return absl::StrCat(Row("queue", FormatTime(timing.queue_seconds)),
                      Row("upload", FormatTime(timing.upload_seconds)),
                      Row("kernel", FormatTime(timing.kernel_seconds)),
                      Row("download", FormatTime(timing.download_seconds)),
                      Row("server total", FormatTime(timing.total_seconds)));
}

std::string MemoryRows(const client::Stats& stats) {
  const client::MemoryBills& memory = stats.memory;
  const client::ComputedCosts& costs = stats.computed;
  return absl::StrCat(
      "Memory held on the device\n", Row("inputs", Bytes(memory.input_bytes)),
      Row("outputs", Bytes(memory.output_bytes)), Row("scratch", Bytes(memory.scratch_bytes)),
      Row("resident K/V", Bytes(memory.resident_kv_bytes)),
      "Computed from the shape, not measured\n", Row("work", FormatFlops(costs.flops)),
      Row("never stored",
          absl::StrCat(Bytes(costs.materialized_scores_bytes), " of scores, ",
                       Bytes(costs.materialized_probabilities_bytes), " of probabilities")),
      Row("memory traffic",
          absl::StrCat(Bytes(costs.tiled_traffic_bytes), " tiled, ",
                       Bytes(costs.materialized_traffic_bytes), " if materialized")));
}

std::string AccuracyRows(const AccuracyReport& accuracy) {
  const auto error = [](double value, double bound) {
    return absl::StrFormat("%.3g (at most %.3g allowed)", value, bound);
  };
  return absl::StrCat(
      "Verification against the float64 reference: ", accuracy.ok() ? "passed\n" : "FAILED\n",
      Row("rows checked",
          accuracy.rows_checked < accuracy.rows_total
              ? absl::StrCat("a sample of ", accuracy.rows_checked, " of ", accuracy.rows_total)
              : absl::StrCat("all ", accuracy.rows_total)),
      accuracy.huge_rows == 0
          ? ""
          : Row("only loosely checked",
                absl::StrCat(accuracy.huge_rows, " of them, whose scores are past ", kHugeScore,
                             " in magnitude")),
      Row("largest out error", error(accuracy.out_error, accuracy.out_bound)),
      Row("largest lse error", error(accuracy.lse_error, accuracy.lse_bound)),
      accuracy.ok() ? "" : Row("cause", accuracy.failure));
}

}  // namespace

std::string ToText(const client::ServerInfo& info) {
  std::string text =
      absl::StrCat("attnd ", Printable(info.version), "\n", Row("boot id", info.boot_id));
  for (const client::DeviceInfo& device : info.devices) {
    absl::StrAppend(&text, "Device ", Printable(device.name), "\n",
                    Row("description", device.description),
                    Row("memory budget", Bytes(device.memory_budget_bytes)),
                    Row("cache pool", absl::StrCat(Bytes(device.cache_bytes), ", of which ",
                                                   Bytes(device.cache_used_bytes), " used")),
                    Row("workers", absl::StrCat(device.workers)),
                    Row("largest head dim", absl::StrCat(device.max_head_dim)));
  }
  absl::StrAppend(&text, "Limits\n", Row("message", Bytes(info.limits.max_message_bytes)),
                  Row("request", Bytes(info.limits.max_request_bytes)),
                  Row("work of a request", FormatFlops(info.limits.max_request_flops)),
                  Row("sequence length", absl::StrCat(info.limits.max_sequence_length)),
                  Row("calls open at once", absl::StrCat(info.limits.max_streams)),
                  Row("queue of each device", Bytes(info.limits.max_queue_bytes)));
  if (!info.features.empty()) {
    absl::StrAppend(&text, "Features: ", absl::StrJoin(info.features, ", "), "\n");
  }
  return text;
}

std::string ToText(const RunReport& report) {
  const client::Stats& stats = report.stats;
  return absl::StrCat(
      RequestRows(report.request), "Result\n", Row("out", FormatSpec(report.out)),
      Row("request id", stats.request_id), Row("transport", Name(report.transport)),
      report.parts > 1 ? Row("parts", absl::StrCat(report.parts)) : "", Row("device", stats.device),
      Row("kernel", stats.kernel), Row("batch size", absl::StrCat(stats.batch_size)),
      Row("launches", absl::StrCat(stats.launches)),
      report.transport == client::Transport::kStream ? "Latency (a stream's stages overlap)\n"
                                                     : "Latency\n",
      StageRows(stats.timing), Row("round trip", FormatTime(report.round_trip_seconds)),
      MemoryRows(stats), report.accuracy ? AccuracyRows(*report.accuracy) : "");
}

std::string ToText(const absl::Status& error) {
  return absl::StrCat("attnctl: ", absl::StatusCodeToString(error.code()), ": ",
                      Printable(std::string(error.message())), "\n");
}

}  // namespace attnd::cli
