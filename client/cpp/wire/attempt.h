// The two types that every attempt at a call has: when it must end, and how it ended.
#pragma once

#include <optional>
#include <stop_token>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "attnd/client/client.h"

namespace attnd::client {

// Returns the trace of a call that starts now on this thread, as far as it can be sent.
TraceContext TraceOf(const CallOptions& options);

// Says when the caller gives up: at a time, or when a stop is requested. It goes with a call to
// each of its attempts and threads, and so it also carries the call's trace.
struct Deadline {
  absl::Time time = absl::InfiniteFuture();
  std::stop_token stop;
  TraceContext trace;

  // Returns the deadline of a call that starts now.
  static Deadline Of(const CallOptions& options, absl::Duration clients_timeout) {
    const bool has_own = options.timeout != absl::InfiniteDuration();
    return {absl::Now() + (has_own ? options.timeout : clients_timeout), options.stop,
            TraceOf(options)};
  }

  // Fails once the caller has given up. The messages are the ones that gRPC uses.
  absl::Status Check() const {
    if (stop.stop_requested()) return absl::CancelledError("Cancelled");
    return absl::Now() < time ? absl::OkStatus() : absl::DeadlineExceededError("Deadline Exceeded");
  }
};

// How one attempt ended.
struct Outcome {
  absl::Status status;
  std::optional<absl::Duration> pushback;  // The delay that the server asked for.
  bool final = false;                      // If true, the call must not be retried.
};

}  // namespace attnd::client
