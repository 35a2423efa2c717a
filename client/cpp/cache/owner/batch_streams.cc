#include "client/cpp/cache/owner/batch_streams.h"

#include "client/cpp/transport/spin.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/generic/generic_stub.h"

namespace attnd::client {

class BatchStreams::OpenStream {
 public:
  explicit OpenStream(std::shared_ptr<const Link> link) : link_(std::move(link)) {
    link_->Prepare(context_, Deadline());
    context_.set_initial_metadata_corked(true);  // It leaves with the first message.
    call_ = grpc::GenericStub(link_->channel())
                .PrepareCall(&context_, "/attnd.v1.AttentionService/BatchStream", &queue_);
    call_->StartCall(nullptr);  // Corked, this completes nothing.
  }

  ~OpenStream() {
    Close();
    Await(closing_deadline_);
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  const std::shared_ptr<const Link>& link() const { return link_; }
  absl::Time last_use() const { return last_use_; }

  // After a failure, the stream is of no more use.
  Outcome RoundTrip(const grpc::ByteBuffer& message, grpc::ByteBuffer& response,
                    const Deadline& deadline) {
    const std::stop_callback cancel(deadline.stop, [this] { context_.TryCancel(); });
    call_->Write(message, Tag());
    call_->Read(&response, Tag());
    ReplySpinner().BeginWait();
    if (Await(deadline.time, /*spin=*/true)) {
      ReplySpinner().EndWait();
      last_use_ = absl::Now();
      return {};
    }
    finishing_ = true;
    call_->Finish(&status_, Tag());
    Await(deadline.time);
    if (timed_out_) return {absl::DeadlineExceededError("Deadline Exceeded")};
    if (status_.ok()) return {absl::UnavailableError("the server ended the stream")};
    return {FromGrpc(status_), Pushback(context_)};
  }

  // Starts an orderly end, so that the server doesn't count a cancelled call.
  void Close() {
    if (std::exchange(finishing_, true)) return;
    closing_deadline_ = absl::Now() + absl::Milliseconds(100);
    call_->WritesDone(Tag());
    call_->Finish(&status_, Tag());
  }

 private:
  void* Tag() {
    ++pending_;
    return this;
  }

  // Whether all pending operations succeed. At the deadline it cancels them.
  bool Await(absl::Time deadline, bool spin = false) {
    bool all_ok = true;
    for (; pending_ > 0; --pending_) {
      void* tag = nullptr;
      bool ok = false;
      // A spin must not run past the deadline.
      const bool spun = spin && deadline - absl::Now() > absl::FromChrono(Spinner::kLongSpin) &&
                        SpinForEvent(queue_, &tag, &ok);
      if (!spun && queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(deadline)) ==
                       grpc::CompletionQueue::TIMEOUT) {
        timed_out_ = true;
        context_.TryCancel();
        queue_.Next(&tag, &ok);
      }
      all_ok &= ok;
    }
    return all_ok && !timed_out_;
  }

  const std::shared_ptr<const Link> link_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::Status status_;
  int pending_ = 0;
  bool timed_out_ = false;
  bool finishing_ = false;
  absl::Time last_use_;
  absl::Time closing_deadline_;
};

BatchStreams::BatchStreams() = default;
BatchStreams::~BatchStreams() { CloseIdleSince(absl::InfiniteFuture()); }

Outcome BatchStreams::RoundTrip(const std::shared_ptr<const Link>& link,
                                const grpc::ByteBuffer& message, grpc::ByteBuffer& response,
                                const Deadline& deadline, bool& reuse) {
  std::unique_ptr<OpenStream> stream;
  if (const absl::MutexLock lock(&mutex_); reuse && !idle_.empty()) {
    stream = std::move(idle_.back());
    idle_.pop_back();
  }
  reuse = stream && stream->link() == link;
  if (!reuse) {
    link->AwaitReconnection(deadline.time);
    stream = std::make_unique<OpenStream>(link);
  }
  Outcome outcome = stream->RoundTrip(message, response, deadline);
  if (outcome.status.ok()) {
    const absl::MutexLock lock(&mutex_);
    idle_.push_back(std::move(stream));
  }
  return outcome;
}

void BatchStreams::CloseIdleSince(absl::Time time) {
  std::vector<std::unique_ptr<OpenStream>> closing;
  {
    const absl::MutexLock lock(&mutex_);
    for (std::unique_ptr<OpenStream>& stream : idle_) {
      if (stream->last_use() < time) closing.push_back(std::move(stream));
    }
    std::erase(idle_, nullptr);
  }
  for (const std::unique_ptr<OpenStream>& stream : closing) stream->Close();  // All at once.
}

}  // namespace attnd::client
