#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/base/task_queue.h"

namespace attnd {

// Calls `body` for each index from 0 to count - 1, on up to `threads` threads, the caller's among
// them. It starts no more calls after a failure or a cancellation, and returns the first failure.
inline absl::Status InParallel(int64_t count, int threads, const Cancellation& cancelled,
                               absl::FunctionRef<absl::Status(int64_t index)> body) {
  std::atomic<int64_t> next = 0;
  absl::Mutex mutex;
  absl::Status first_failure;
  const auto work = [&] {
    for (int64_t index = next++; index < count; index = next++) {
      const absl::Status status = cancelled ? absl::CancelledError() : body(index);
      if (status.ok()) continue;
      next = count;
      const absl::MutexLock lock(&mutex);
      first_failure.Update(status);
    }
  };
  {
    TaskQueue helpers(threads);
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) helpers.Add(work);
    work();
  }
  return first_failure;
}

}  // namespace attnd
