#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/base/clock.h"
#include "server/metrics/ended_call.h"
#include "server/metrics/metrics.h"
#include "server/metrics/recent_calls.h"
#include "server/traces/trace_context.h"
#include "server/traces/trace_settings.h"

namespace attnd {

class SpanExporter;

// A CallReporter hears of each call that ends. It keeps the call for the status page, logs it if it
// was slow, and exports its span if its trace is sampled. It never waits for a log's reader or a
// collector. Thread-safe.
class CallReporter {
 public:
  // Under overload every call is slow, and their lines must not drown the others.
  static constexpr int kMostLinesPerSecond = 20;

  struct Options {
    absl::Duration slow_time = absl::Seconds(1);
    std::optional<TraceSettings> traces;  // Without them, no span is made.
  };

  // `metrics` and `clock` outlive the reporter.
  CallReporter(const Options& options, Metrics& metrics, const Clock& clock);
  ~CallReporter();

  // `caller` is a Caller's name, and `parent` is the span that the caller named.
  void Report(EndedCall call, const std::string& caller, std::optional<TraceContext> parent);

  // Has every span sent at once from now on. Waits until none is left, but for `patience` at most.
  // Returns whether none is left.
  bool Flush(absl::Duration patience);

  const RecentCalls& recent() const { return recent_; }

 private:
  // Decides whether a call gets a span. If it does and has no parent, this starts a trace for it.
  bool Sample(std::optional<TraceContext>& parent) const;
  void LogSlowCall(const EndedCall& call, const std::string& caller,
                   const std::optional<TraceContext>& parent) ABSL_LOCKS_EXCLUDED(mutex_);

  const absl::Duration slow_time_;
  Metrics& metrics_;
  RecentCalls recent_;
  const std::unique_ptr<SpanExporter> exporter_;

  absl::Mutex mutex_;
  absl::Time end_of_second_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  int lines_ ABSL_GUARDED_BY(mutex_) = 0;  // In that second.
};

}  // namespace attnd
