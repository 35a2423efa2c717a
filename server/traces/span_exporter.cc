#include "server/traces/span_exporter.h"

#include <algorithm>
#include <iterator>
#include <random>
#include <utility>

#include "absl/time/clock.h"
#include "server/base/log.h"

namespace attnd {
namespace {

constexpr absl::Duration kFirstRetryDelay = absl::Milliseconds(250);
constexpr absl::Duration kPauseBetweenWarnings = absl::Minutes(1);

}  // namespace

SpanExporter::SpanExporter(TraceSettings settings, Metrics& metrics, const Clock& clock)
    : settings_(std::move(settings)),
      metrics_(metrics),
      clock_(clock),
      collector_(settings_.uses_grpc ? MakeGrpcCollector(settings_) : MakeHttpCollector(settings_)),
      thread_(&SpanExporter::Run, this) {}

SpanExporter::~SpanExporter() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void SpanExporter::Add(Span span) {
  const absl::MutexLock lock(&mutex_);
  if (std::ssize(queue_) < settings_.most_queued_spans) return queue_.push_back(std::move(span));
  metrics_.Count(SpanFate::kDropped, 1);
}

bool SpanExporter::Flush(absl::Duration patience) {
  const absl::MutexLock lock(&mutex_);
  flushing_ = true;
  const auto done = [this] {
    mutex_.AssertReaderHeld();
    return queue_.empty() && !sending_;
  };
  return mutex_.AwaitWithTimeout(absl::Condition(&done), patience);
}

void SpanExporter::Run() {
  absl::Time next_warning = absl::InfinitePast();
  for (std::vector<Span> batch; !(batch = NextBatch()).empty();) {
    const Collector::Answer answer =
        Deliver(EncodeSpans(batch, settings_.resource, absl::Now() - clock_.Now()));
    const int64_t spans = std::ssize(batch);
    const Rejection rejection =
        answer.failure.empty() ? ReadRejection(answer.reply) : Rejection{spans, answer.failure};
    const int64_t lost = std::clamp<int64_t>(rejection.spans, 0, spans);
    if (lost > 0 && clock_.Now() >= next_warning) {
      next_warning = clock_.Now() + kPauseBetweenWarnings;
      const LogField fields[] = {{"spans", static_cast<double>(lost)},
                                 {"collector", settings_.address},
                                 {"protocol", settings_.uses_grpc ? "grpc" : "http/protobuf"},
                                 {"error", rejection.reason}};
      Log(LogLevel::kWarning, "the collector of traces did not take some spans", fields);
    }
    metrics_.Count(SpanFate::kExported, spans - lost);
    metrics_.Count(SpanFate::kFailed, lost);
  }
}

std::vector<Span> SpanExporter::NextBatch() {
  const absl::MutexLock lock(&mutex_);
  sending_ = false;
  const auto due = [this] {
    mutex_.AssertReaderHeld();
    return stopping_ || std::ssize(queue_) >= (flushing_ ? 1 : settings_.most_batch_spans);
  };
  do {
    mutex_.AwaitWithTimeout(absl::Condition(&due), settings_.delay);
    if (stopping_) return {};
  } while (queue_.empty());
  sending_ = true;
  const auto end =
      queue_.begin() + std::min<int64_t>(std::ssize(queue_), settings_.most_batch_spans);
  std::vector<Span> batch(std::move_iterator(queue_.begin()), std::move_iterator(end));
  queue_.erase(queue_.begin(), end);
  return batch;
}

Collector::Answer SpanExporter::Deliver(const std::string& request) {
  const absl::Time deadline = clock_.Now() + settings_.timeout;
  for (absl::Duration backoff = kFirstRetryDelay;; backoff *= 2) {
    Collector::Answer answer = collector_->Send(request, deadline - clock_.Now());
    if (!answer.may_retry) return answer;
    std::random_device random;  // Replicas must not all come back at once.
    const absl::Duration pause =
        std::max(answer.retry_delay, backoff * std::uniform_real_distribution(0.5, 1.0)(random));
    if (clock_.Now() + pause >= deadline) return answer;
    const absl::MutexLock lock(&mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), pause)) return answer;
  }
}

}  // namespace attnd
