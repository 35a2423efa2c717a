// The page at the admin port's "/". That port has no authentication, so the page shows no tenant,
// no name of a cache or a saved context, no trace id and no error's message.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/metrics/metrics.h"
#include "server/metrics/recent_calls.h"

namespace attnd {

// Returns the page as HTML. It has no script, and loads nothing else. `now` is by the server's
// Clock.
std::string RenderStatusPage(const absl::Status& readiness, const ServerSnapshot& server,
                             const Metrics& metrics, const RecentCalls& recent, absl::Time now);

}  // namespace attnd
