// Cuts a streamed request into messages, and builds its result from the server's messages. Both
// classes are thread-safe, since a stream shares them with its lanes.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/wire/borrowed_slices.h"
#include "client/cpp/wire/request.h"
#include "grpcpp/support/byte_buffer.h"
#include "proto/cpp/byte_ranges.h"

namespace attnd::client {

// Cuts the inputs into chunks. The bias and the masks go first. After them, the next chunk is
// always of the input that is furthest behind, so that the inputs move through the tokens together.
class Upload {
 public:
  Upload(const WireRequest& request, size_t chunk_bytes, BorrowedSlices& slices);

  bool done() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the next chunk. Once none is left, it returns an empty one.
  grpc::ByteBuffer Next() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Source {
    Role role = v1::TENSOR_ROLE_Q;
    InputBytes data;
    size_t sent = 0;

    double Progress() const;
  };

  const size_t chunk_bytes_;
  BorrowedSlices& slices_;
  mutable absl::Mutex mutex_;
  std::vector<Source> sources_ ABSL_GUARDED_BY(mutex_);
};

// Builds the result from the server's messages, and holds them to the contract: `accepted`, then
// every byte of each output once, then `stats`. Without lanes, the bytes must come in order.
class Download {
 public:
  Download(const WireRequest& request, const CallOptions& options, BufferPool& buffers,
           bool with_lanes)
      : request_(request), options_(options), buffers_(buffers), with_lanes_(with_lanes) {}

  // Takes the stream's next message. Only the stream's own thread may call it.
  absl::Status Add(const grpc::ByteBuffer& bytes);
  // Takes a lane's next message. Call it only once lane_key() is known.
  absl::Status AddFromLane(const grpc::ByteBuffer& bytes, bool first);

  // Returns the key that `accepted` gave. It is empty until then.
  const std::string& lane_key() const { return lane_key_; }
  // Returns a failure that names the first output that is not whole, if there is one.
  absl::Status CheckWhole() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Call it once all calls have ended.
  absl::StatusOr<Reply> Finish();

 private:
  struct Sink {
    Role role;
    OutputBytes bytes;
    ByteRanges received;
  };

  absl::Status Accept(const v1::AttendStreamResponse::Accepted& accepted)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status AddChunk(const v1::TensorChunk& chunk, std::span<const std::string_view> data)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void ReportWholeTokens() ABSL_LOCKS_EXCLUDED(mutex_);

  const WireRequest& request_;
  const CallOptions& options_;
  BufferPool& buffers_;
  const bool with_lanes_;
  bool accepted_ = false;
  std::string lane_key_;
  int64_t reported_tokens_ = 0;
  std::optional<Stats> stats_;
  Reply reply_ = {.transport = Transport::kStream};
  mutable absl::Mutex mutex_;
  std::vector<Sink> sinks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd::client
