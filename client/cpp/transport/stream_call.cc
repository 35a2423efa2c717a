#include "client/cpp/transport/stream_call.h"

#include <atomic>
#include <chrono>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/transport/stream_chunks.h"
#include "client/cpp/wire/error_details.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/generic/generic_stub.h"

namespace attnd::client {
namespace {

constexpr const char* kMethod = "/attnd.v1.AttentionService/AttendStream";

// A call with a completion queue of its own. Its destructor ends whatever is still pending, so an
// exception from the caller's on_block leaves nothing behind.
class Stream {
 public:
  using Receive = absl::FunctionRef<absl::Status(const grpc::ByteBuffer&)>;

  Stream(const Link& link, SharedContext& context, Upload& upload)
      : context_(context),
        upload_(upload),
        call_(grpc::GenericStub(link.channel()).PrepareCall(&context, kMethod, queue_.get())) {}

  // gRPC completes no write while the socket is full, even one of a call that has ended. A server
  // that has stopped reading would so hold the caller past its deadline. A thread of its own waits
  // for such a write instead.
  ~Stream() {
    if (reading_ || writing_) context_.TryCancel();
    while (reading_) Await();
    queue_->Shutdown();
    constexpr std::chrono::milliseconds kPatience{100};
    if (Drain(*queue_, std::chrono::system_clock::now() + kPatience)) return;
    std::thread([context = context_.shared_from_this(), queue = std::move(queue_),
                 call = std::move(call_)]() mutable {
      Drain(*queue, std::chrono::system_clock::time_point::max());
      call.reset();  // It lies in memory that the context owns.
    }).detach();
  }

  // Keeps one read and one write in flight until the replies end. A lane takes no chunk before
  // its first reply, since it may be refused.
  absl::Status Run(const v1::AttendStreamRequest& first, Receive receive) {
    bool may_upload = !first.has_join();
    call_->StartCall(this);
    if (Await().ok) {
      const grpc::Slice bytes(first.SerializeAsString());
      Write({&bytes, 1}, /*last=*/may_upload && upload_.done());
      reading_ = true;
      call_->Read(&message_, &reading_);
    }
    absl::Status verdict;
    while (reading_) {
      if (const Event event = Await(); event.tag == &reading_) {
        if (event.ok) verdict = receive(message_);
        if (!verdict.ok()) context_.TryCancel();
        reading_ = may_upload = event.ok && verdict.ok();
        if (reading_) call_->Read(&message_, &reading_);
      }
      if (writing_ || closed_ || !may_upload) continue;
      const grpc::ByteBuffer chunk = upload_.Next();
      Write(chunk, /*last=*/upload_.done());
    }
    grpc::Status status;
    call_->Finish(&status, this);
    while (Await().tag != this) {
    }
    return verdict.ok() ? FromGrpc(status) : verdict;
  }

 private:
  struct Event {
    void* tag = nullptr;
    bool ok = false;
  };

  Event Await() {
    Event event;
    queue_->Next(&event.tag, &event.ok);
    if (event.tag == &reading_) reading_ = false;
    if (event.tag == &writing_) {
      writing_ = false;
      closed_ |= !event.ok;
    }
    return event;
  }

  // Returns whether a queue that was shut down has become empty in time.
  static bool Drain(grpc::CompletionQueue& queue, std::chrono::system_clock::time_point until) {
    for (Event event;;) {
      const auto next = queue.AsyncNext(&event.tag, &event.ok, until);
      if (next != grpc::CompletionQueue::GOT_EVENT) return next == grpc::CompletionQueue::SHUTDOWN;
    }
  }

  // The last message also closes this side. An empty frame of its own would make gRPC 1.51 reset
  // the stream, if the server had just shrunk its window.
  void Write(const grpc::ByteBuffer& message, bool last) {
    grpc::WriteOptions options;
    if (last) options.set_last_message();
    closed_ = last;
    writing_ = true;
    call_->Write(message, options, &writing_);
  }

  SharedContext& context_;
  Upload& upload_;
  std::unique_ptr<grpc::CompletionQueue> queue_ = std::make_unique<grpc::CompletionQueue>();
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::ByteBuffer message_;
  bool reading_ = false;  // The addresses of these two are the tags of their operations.
  bool writing_ = false;
  bool closed_ = false;
};

// Runs a stream and its lanes. The first failure of the stream, or of a lane that has joined, ends
// them all. A lane that can't join is left out.
class StreamWithLanes {
 public:
  StreamWithLanes(Upload& upload, Download& download, const Deadline& deadline, Lanes& lanes)
      : upload_(upload), download_(download), deadline_(deadline), lanes_(lanes) {}

  absl::StatusOr<Reply> Run(const Link& link, SharedContext& context,
                            const v1::AttendStreamRequest& header) {
    const std::stop_callback forward(deadline_.stop, [&] { Fail(deadline_.Check()); });
    lanes_.threads.Run(lanes_.links.size() + 1, [&](size_t i) {
      i == 0 ? RunStream(link, context, header) : RunLane(lanes_.links[i - 1]);
    });
    const absl::MutexLock lock(&mutex_);
    const bool whole = stream_ok_ && download_.CheckWhole().ok();
    if (!whole && failure_.ok()) failure_ = refusal_;  // The server may have let that lane join.
    if (whole || failure_.ok()) {
      ATTND_ASSIGN_OR_RETURN(Reply reply, download_.Finish());
      reply.parts += joined_;
      return reply;
    }
    if (DetailsOf(failure_).reason != "LANE_LOST") return failure_;
    ATTND_RETURN_IF_ERROR(deadline_.Check());
    lanes_.broke = true;
    return WithDetails(absl::UnavailableError(failure_.message()), DetailsOf(failure_));
  }

 private:
  void RunStream(const Link& link, SharedContext& context, const v1::AttendStreamRequest& header) {
    const std::stop_callback cancel(failed_.get_token(), [&] { context.TryCancel(); });
    const auto tell_lanes = [&] {
      if (!answered_.HasBeenNotified()) answered_.Notify();
    };
    const absl::Status status = Stream(link, context, upload_).Run(header, [&](const auto& bytes) {
      absl::Status verdict = download_.Add(bytes);
      tell_lanes();
      return verdict;
    });
    tell_lanes();
    if (!status.ok()) return Fail(status);
    stream_ok_ = true;
    StopLatecomersIfWhole();
  }

  void RunLane(const std::shared_ptr<const Link>& link) {
    answered_.WaitForNotification();
    if (download_.lane_key().empty()) return;
    const auto owner = std::make_shared<SharedContext>();
    SharedContext& context = *owner;
    link->Prepare(context, deadline_);
    std::atomic<bool> joined = false;
    const std::stop_callback cancel(failed_.get_token(), [&] { context.TryCancel(); });
    const std::stop_callback too_late(finished_.get_token(), [&] {
      if (!joined) context.TryCancel();
    });
    v1::AttendStreamRequest join;
    join.set_join(download_.lane_key());
    const absl::Status status = Stream(*link, context, upload_).Run(join, [&](const auto& bytes) {
      return download_.AddFromLane(bytes, /*first=*/!joined.exchange(true));
    });
    if (joined && !status.ok()) Fail(status);
    StopLatecomersIfWhole();

    // The stream can't have ended while it still had input to send.
    const bool astray = DetailsOf(status).reason == "STREAM_NOT_FOUND" && !upload_.done();
    const absl::MutexLock lock(&mutex_);
    joined_ += joined;
    lanes_.broke |= joined && absl::IsUnavailable(status);
    if (!joined && absl::IsUnavailable(status)) refusal_ = status;
    if (astray) lanes_.astray.push_back(link);
  }

  void Fail(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_) {
    {
      const absl::MutexLock lock(&mutex_);
      failure_.Update(why);
    }
    failed_.request_stop();
  }

  // A lane that is still connecting must not hold up the result.
  void StopLatecomersIfWhole() {
    if (stream_ok_ && download_.CheckWhole().ok()) finished_.request_stop();
  }

  Upload& upload_;
  Download& download_;
  const Deadline& deadline_;
  Lanes& lanes_;
  absl::Notification answered_;  // The stream has its first reply, or has ended.
  std::stop_source failed_, finished_;
  std::atomic<bool> stream_ok_ = false;
  absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  int joined_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

absl::StatusOr<Reply> StreamCall(const Link& link, SharedContext& context,
                                 const WireRequest& request, const CallOptions& options,
                                 const Deadline& deadline, BorrowedSlices& slices,
                                 BufferPool& buffers, Lanes& lanes) {
  v1::AttendStreamRequest header;
  *header.mutable_header() = request.header;
  header.set_with_lanes(!lanes.links.empty());
  Upload upload(request, options.chunk_bytes, slices);
  Download download(request, options, buffers, header.with_lanes());
  if (header.with_lanes()) {
    return StreamWithLanes(upload, download, deadline, lanes).Run(link, context, header);
  }
  ATTND_RETURN_IF_ERROR(Stream(link, context, upload).Run(header, [&](const auto& bytes) {
    return download.Add(bytes);
  }));
  return download.Finish();
}

}  // namespace attnd::client
