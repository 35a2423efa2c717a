#include "server/traces/call_reporter.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "server/base/log.h"
#include "server/traces/span_exporter.h"

namespace attnd {
namespace {

// Returns a random number that is not 0, without a system call.
uint64_t RandomId() {
  thread_local std::mt19937_64 generator = [] {
    std::random_device device;
    std::seed_seq seed = {device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return std::max<uint64_t>(generator(), 1);
}

// Every replica decides alike for one trace. Only the last 56 bits of its id need be random.
bool IsAmong(const TraceId& trace, double ratio) {
  constexpr int kRandomBits = 56;
  const uint64_t random = trace.low & ((uint64_t{1} << kRandomBits) - 1);
  return random < static_cast<uint64_t>(std::ldexp(ratio, kRandomBits));
}

}  // namespace

CallReporter::CallReporter(const Options& options, Metrics& metrics, const Clock& clock)
    : slow_time_(options.slow_time),
      metrics_(metrics),
      recent_(clock.Now()),
      exporter_(options.traces ? std::make_unique<SpanExporter>(*options.traces, metrics, clock)
                               : nullptr) {}

CallReporter::~CallReporter() = default;

void CallReporter::Report(EndedCall call, const std::string& caller,
                          std::optional<TraceContext> parent) {
  recent_.Add(call);
  const bool sampled = Sample(parent);
  if (call.duration() >= slow_time_) LogSlowCall(call, caller, parent);
  if (sampled && parent) exporter_->Add({*std::move(parent), RandomId(), caller, std::move(call)});
}

bool CallReporter::Flush(absl::Duration patience) {
  return !exporter_ || exporter_->Flush(patience);
}

bool CallReporter::Sample(std::optional<TraceContext>& parent) const {
  if (!exporter_) return false;
  const TraceSettings& settings = exporter_->settings();
  if (parent) {
    return settings.follows_caller ? parent->sampled : IsAmong(parent->trace, settings.ratio);
  }
  const TraceId trace = {RandomId(), RandomId()};
  if (IsAmong(trace, settings.ratio)) parent = TraceContext{.trace = trace};
  return parent.has_value();
}

void CallReporter::LogSlowCall(const EndedCall& call, const std::string& caller,
                               const std::optional<TraceContext>& parent) {
  metrics_.CountSlowCall();
  {
    const absl::MutexLock lock(&mutex_);
    if (call.end >= end_of_second_) {
      end_of_second_ = call.end + absl::Seconds(1);
      lines_ = 0;
    }
    if (++lines_ > kMostLinesPerSecond) return;
  }
  std::vector<LogField> fields = {{"request_id", call.request_id},
                                  {"method", call.method},
                                  {"caller", caller},
                                  {"code", absl::StatusCodeToString(call.code)},
                                  {"seconds", absl::ToDoubleSeconds(call.duration())}};
  if (parent) fields.push_back({"trace_id", parent->trace.ToHex()});
  if (!call.reason.empty()) fields.push_back({"reason", call.reason});
  if (call.pages_time > absl::ZeroDuration()) {
    fields.push_back({"pages_seconds", absl::ToDoubleSeconds(call.pages_time)});
  }
  if (const std::optional<RequestStats>& stats = call.stats) {
    fields.insert(fields.end(), {{"queue_seconds", absl::ToDoubleSeconds(stats->queue_time)},
                                 {"upload_seconds", absl::ToDoubleSeconds(stats->upload_time)},
                                 {"kernel_seconds", absl::ToDoubleSeconds(stats->kernel_time)},
                                 {"download_seconds", absl::ToDoubleSeconds(stats->download_time)},
                                 {"device", stats->device},
                                 {"kernel", stats->kernel},
                                 {"batch_size", static_cast<double>(stats->batch_size)},
                                 {"launches", static_cast<double>(stats->launches)},
                                 {"input_bytes", static_cast<double>(stats->input_bytes)},
                                 {"flops", stats->flops}});
  }
  Log(LogLevel::kWarning, "slow call", fields);
}

}  // namespace attnd
