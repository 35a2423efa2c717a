#include "server/grpc/exchange_call.h"

#include "absl/strings/str_cat.h"
#include "server/base/refusal.h"

namespace attnd {

// Unary calls that never overlap are as good as one stream.
const void* ExchangeCall::series() const {
  if (repeats_) return this;
  return environment_.unanswered_calls <= 1 ? &environment_ : nullptr;
}

void ExchangeCall::Start() {
  if (!repeats_) ++environment_.unanswered_calls;
  if (!Interruption().ok()) return;
  Read();
  if (repeats_) return EndExchange();
  give_up_at_ = environment_.clock.Now() + environment_.limits.stall_timeout;
  SetTimer(environment_.unreserved_time, [this] {
    if (phase_ == Phase::kReceiving && !end_) {
      const absl::Status reserved = ReserveBuffers(environment_.limits.max_message_bytes);
      if (!reserved.ok()) end_ = reserved;
    }
    WatchForStall();
  });
}

void ExchangeCall::Read() {
  stream_.Read(&message_, Tag([this](bool ok) { OnMessage(ok); }));
}

void ExchangeCall::OnMessage(bool ok) {
  grpc::ByteBuffer message;  // Queued work holds device memory only.
  message.Swap(&message_);
  if (phase_ != Phase::kReceiving) return;
  if (!ok) {
    may_be_gone_ = true;
    end_ = repeats_ ? absl::OkStatus()
                    : absl::InvalidArgumentError("the call's message: got none, expected one");
    return;
  }
  ReleaseBuffers();
  if (repeats_) BeginExchange();
  absl::Status status = Interruption();
  if (status.ok() && repeats_) status = Authenticate();  // Its token or CA may have been removed.
  if (status.ok()) status = Receive(message);
  if (status.ok()) {
    phase_ = Phase::kComputing;
  } else {
    end_ = status;
  }
}

void ExchangeCall::WatchForStall() {
  // A stream may stay idle for any time, and then causes no event at all.
  if (phase_ == Phase::kDone || (repeats_ && phase_ != Phase::kSending)) return;
  const absl::Duration timeout = environment_.limits.stall_timeout;
  if (phase_ == Phase::kComputing || environment_.clock.Now() < give_up_at_) {
    SetTimer(timeout / 8, [this] { WatchForStall(); });
  } else if (phase_ == Phase::kSending) {
    context_.TryCancel();
  } else if (!end_) {
    end_ = Refuse(reason::kCallStalled, "the call stalled: its message did not arrive within ",
                  absl::FormatDuration(timeout), "; use AttendStream");
  }
}

void ExchangeCall::Advance() {
  if (phase_ == Phase::kComputing) {
    const std::optional<Outcome> outcome = Poll(Interruption());
    if (outcome && outcome->ok() && repeats_) return Send(**outcome);
    if (outcome) Finish(*outcome);
  } else if (phase_ == Phase::kReceiving) {
    if (!end_ && !Interruption().ok()) end_ = Interruption();
    if (!end_ && repeats_ && environment_.registry.phase() >= ServingPhase::kClosing) {
      end_ = ServerStopping();
    }
    if (!end_) return;
    if (!may_be_gone_ && !end_->ok()) Record(*end_);
    Finish(end_->ok() ? Outcome(grpc::ByteBuffer()) : *end_);
  }
}

void ExchangeCall::Send(const grpc::ByteBuffer& reply) {
  EndExchange();
  phase_ = Phase::kSending;
  give_up_at_ = environment_.clock.Now() + environment_.limits.stall_timeout;
  if (!timing()) WatchForStall();
  stream_.Write(reply, Tag([this](bool sent) {
                  phase_ = Phase::kReceiving;
                  ReleaseBuffers();
                  if (sent) return Read();
                  end_ = ClientGone();
                }));
}

void ExchangeCall::Finish(const Outcome& outcome) {
  if (!repeats_) --environment_.unanswered_calls;
  phase_ = Phase::kSending;
  give_up_at_ = environment_.clock.Now() + environment_.limits.stall_timeout;
  if (repeats_ && !timing()) WatchForStall();
  void* const tag = FinishTag([this](bool sent) {
    phase_ = Phase::kDone;
    CancelTimer();
    if (may_be_gone_ && end_ && !end_->ok()) Record(sent ? *end_ : ClientGone());
  });
  if (outcome.ok() && !repeats_) {
    stream_.WriteAndFinish(*outcome, {}, grpc::Status::OK, tag);
  } else {
    stream_.Finish(ToGrpc(outcome.status()), tag);
  }
}

}  // namespace attnd
