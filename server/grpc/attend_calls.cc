// Attend, Batch and BatchStream on gRPC.
#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "server/grpc/exchange_call.h"
#include "server/session/batch_session.h"

namespace attnd {
namespace {

class AttendCall final : public ExchangeCall {
 public:
  AttendCall(CallEnvironment& environment, const Method& method)
      : ExchangeCall(environment, method) {}

 private:
  bool serves_steps() const override { return true; }

  absl::Status Receive(const grpc::ByteBuffer& message) override {
    v1::AttendRequest request;
    ATTND_RETURN_IF_ERROR(fields_.Parse(message, request));
    session_ = OneReplySession::For(request, MakeSessionSetup(request_id()), response_);
    session_->Receive(request);
    fields_.DropMessage();  // Queued work holds device memory only.
    environment_.pacer.NoteShortCall(environment_.clock.Now());
    return absl::OkStatus();
  }

  std::optional<Outcome> Poll(const absl::Status& interruption) override {
    session_->Abort(interruption);
    const std::optional<absl::Status> status = session_->Poll();
    if (!status) return std::nullopt;
    Record(*status, session_.get());
    session_.reset();
    return status->ok() ? Outcome(fields_.Serialize(response_)) : *status;
  }

  v1::AttendResponse response_;
  std::unique_ptr<OneReplySession> session_;
};

absl::StatusOr<absl::Duration> ParseTimeout(const v1::BatchRequest& batch) {
  constexpr double kLongestSeconds = 1e8;
  const double seconds = batch.timeout_seconds();
  if (seconds == 0) return absl::InfiniteDuration();
  if (seconds > 0 && seconds <= kLongestSeconds) return absl::Seconds(seconds);
  return absl::InvalidArgumentError(
      absl::StrCat("timeout_seconds: got ", seconds, ", expected 0 to ", kLongestSeconds));
}

class BatchCall final : public ExchangeCall {
 public:
  BatchCall(CallEnvironment& environment, const Method& method, bool repeats)
      : ExchangeCall(environment, method, repeats) {}

 private:
  bool serves_steps() const override { return true; }

  absl::Status Receive(const grpc::ByteBuffer& message) override {
    v1::BatchRequest batch;
    const auto bytes = static_cast<int64_t>(message.Length());
    ATTND_RETURN_IF_ERROR(fields_.Parse(message, batch));
    JoinTrace(batch.traceparent(), batch.tracestate());
    ATTND_RETURN_IF_ERROR(CheckKnown(batch, "the batch"));
    ATTND_RETURN_IF_ERROR(WithReason(reason::kMessageTooLarge,
                                     CheckRange("requests", batch.requests_size(), 0,
                                                BatchSession::MostRequests(environment_.limits))));
    ATTND_ASSIGN_OR_RETURN(const absl::Duration timeout, ParseTimeout(batch));
    if (batch.requests().empty()) WakeLastDevice();
    const auto make_session = [this, deadline = environment_.clock.Now() + timeout] {
      SessionSetup setup = MakeSessionSetup(NewRequestId());
      setup.deadline = std::min(setup.deadline, deadline);
      return setup;
    };
    session_.emplace(
        BatchSession::Setup{
            .make_session = make_session,
            .record = [this](const auto& status,
                             const Session* session) { Record(status, session); },
            .hold_message = [this, bytes](int64_t more) { return ReserveBuffers(bytes + more); }},
        std::move(batch));
    environment_.pacer.NoteShortCall(environment_.clock.Now());
    return absl::OkStatus();
  }

  std::optional<Outcome> Poll(const absl::Status& interruption) override {
    const bool done = session_->Poll(interruption);
    if (!session_->needs_message()) fields_.DropMessage();
    if (!done) return std::nullopt;
    const auto& results = session_->response().results();
    if (!results.empty()) last_device_ = results[0].response().stats().device();
    Outcome reply = fields_.Serialize(session_->response());
    session_.reset();
    return reply;
  }

  void WakeLastDevice() const {
    for (const auto& device : environment_.scheduler.devices()) {
      if (device->traits().name == last_device_) device->backend().Wake();
    }
  }

  std::optional<BatchSession> session_;
  std::string last_device_;  // The one that ran the first request of the last batch.
};

}  // namespace

std::span<const Method> AttendMethods() {
  static constexpr Method kMethods[] = {
      {"Attend", MakeCall<AttendCall>, /*lists_failures=*/true},
      {"Batch", MakeCall<BatchCall, /*repeats=*/false>, /*lists_failures=*/true},
      {"BatchStream", MakeCall<BatchCall, /*repeats=*/true>, /*lists_failures=*/true}};
  return kMethods;
}

}  // namespace attnd
