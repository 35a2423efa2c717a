// Makes one AttendStream call, which carries a request and its result in chunks.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/transport/link.h"
#include "client/cpp/transport/thread_pool.h"
#include "client/cpp/wire/borrowed_slices.h"
#include "client/cpp/wire/request.h"
#include "grpcpp/client_context.h"

namespace attnd::client {

// The further connections on which a stream's chunks may travel, and what came of them. See
// AttendStream in proto/attnd/v1/attention.proto.
struct Lanes {
  std::vector<std::shared_ptr<const Link>> links;
  ThreadPool& threads;
  bool broke = false;  // A lane failed after it had joined.
  // The links that led to another server than the stream's.
  std::vector<std::shared_ptr<const Link>> astray;
};

// Uploads and downloads at the same time, on the calling thread. Each lane does so on a thread of
// its own. `slices` must outlive `context`.
absl::StatusOr<Reply> StreamCall(const Link& link, SharedContext& context,
                                 const WireRequest& request, const CallOptions& options,
                                 const Deadline& deadline, BorrowedSlices& slices,
                                 BufferPool& buffers, Lanes& lanes);

}  // namespace attnd::client
