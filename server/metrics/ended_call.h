#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/metrics/request_stats.h"

namespace attnd {

// An EndedCall describes a call, or one request of a batch. It holds no text that a caller chose,
// so anyone may see it.
struct EndedCall {
  const char* method = "";  // It has static storage.
  std::string request_id;
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string reason;  // As in ErrorInfo. It is empty after a success.
  // The times are those of the server's Clock. A call starts when its metadata arrives, and a
  // request on BatchStream when its message does.
  absl::Time start, end;
  // How long a step waited for room, for its pages to leave the host tier, or for a hand-over.
  absl::Duration pages_time;
  std::optional<RequestStats> stats;  // Only a call that has computed something has them.
  int failed_rows = 0;                // In a batch of caches.

  absl::Duration duration() const { return end - start; }
};

}  // namespace attnd
