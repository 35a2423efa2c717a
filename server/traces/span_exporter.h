#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/base/clock.h"
#include "server/metrics/metrics.h"
#include "server/traces/collector.h"
#include "server/traces/span_encoding.h"
#include "server/traces/trace_settings.h"

namespace attnd {

// A SpanExporter sends spans to a collector in batches. A thread of its own encodes and sends them,
// so no call waits for the collector. When too many spans wait, it drops the new ones. Thread-safe.
class SpanExporter {
 public:
  // `metrics` and `clock` outlive the exporter.
  SpanExporter(TraceSettings settings, Metrics& metrics, const Clock& clock);
  // Waits for the attempt that is under way, and drops the spans that are left.
  ~SpanExporter();

  const TraceSettings& settings() const { return settings_; }

  void Add(Span span) ABSL_LOCKS_EXCLUDED(mutex_);

  // Has every span sent at once from now on. Waits until none is left, but for `patience` at most.
  // Returns whether none is left.
  bool Flush(absl::Duration patience) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void Run();
  // Waits until a batch is due. Returns no spans once the exporter is being destroyed.
  std::vector<Span> NextBatch() ABSL_LOCKS_EXCLUDED(mutex_);
  // Sends a request, and again after a failure that may pass. Returns the last answer.
  Collector::Answer Deliver(const std::string& request) ABSL_LOCKS_EXCLUDED(mutex_);

  const TraceSettings settings_;
  Metrics& metrics_;
  const Clock& clock_;
  const std::unique_ptr<Collector> collector_;

  absl::Mutex mutex_;
  std::deque<Span> queue_ ABSL_GUARDED_BY(mutex_);
  bool sending_ ABSL_GUARDED_BY(mutex_) = false;
  bool flushing_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace attnd
