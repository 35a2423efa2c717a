#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/metrics/ended_call.h"

namespace attnd {

// RecentCalls adds up the calls of the last few minutes, and keeps the slowest of them. It forgets
// one period at a time, so its memory does not grow with the load. Thread-safe.
class RecentCalls {
 public:
  static constexpr absl::Duration kMemory = absl::Minutes(5);
  static constexpr absl::Duration kPeriod = absl::Seconds(10);
  static constexpr size_t kSlowestCalls = 20;

  struct Totals {
    void Add(const Totals& other);

    int64_t calls = 0;
    int64_t refused = 0;   // These got RESOURCE_EXHAUSTED.
    int64_t failed = 0;    // These got any other failure.
    int64_t computed = 0;  // These have stats, which the remaining fields add up.
    int64_t batch_sizes = 0, input_bytes = 0, output_bytes = 0;
    double flops = 0;
    absl::Duration pages_time, queue_time, upload_time, kernel_time, download_time, total_time;
  };

  struct Window {
    absl::Duration length;
    Totals totals;
    std::vector<EndedCall> slowest;  // The slowest comes first.
  };

  explicit RecentCalls(absl::Time start) : start_(start) {}

  void Add(const EndedCall& call) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns the calls that ended in about the last `length`, which is at most kMemory. The window
  // starts with a period, so it may be up to kPeriod longer. It never starts before the server did.
  Window Last(absl::Duration length, absl::Time now) const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Period {
    absl::Time start;
    Totals totals;
    std::vector<EndedCall> slowest;
  };

  absl::Time PeriodOf(absl::Time time) const;

  const absl::Time start_;
  mutable absl::Mutex mutex_;
  std::deque<Period> periods_ ABSL_GUARDED_BY(mutex_);  // Those that had calls, oldest first.
};

}  // namespace attnd
