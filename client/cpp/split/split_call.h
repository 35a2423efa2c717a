// Sends the parts of a split request side by side, and joins their results.
#pragma once

#include <span>

#include "client/cpp/split/plan.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/thread_pool.h"

namespace attnd::client {

// Streams each part on a connection and a thread of its own. Parts for which the server has no room
// follow one by one. Any other failure ends them all, and so does `whole`.
absl::StatusOr<Reply> SendSplit(const WireRequest& request, const Problem& problem,
                                std::span<const Part> parts,
                                std::span<Connection* const> connections, ThreadPool& threads,
                                const CallOptions& options, const Deadline& whole);

}  // namespace attnd::client
