// AttendStream on gRPC: keeps one read, one write and one timer going for a StreamSession.
#include <algorithm>
#include <optional>
#include <utility>

#include "server/base/refusal.h"
#include "server/grpc/call.h"
#include "server/session/stream_session.h"

namespace attnd {
namespace {

class AttendStreamCall final : public Call {
 public:
  AttendStreamCall(CallEnvironment& environment, const Method& method)
      : Call(environment, method) {}

 private:
  void Start() override {
    session_.emplace(MakeSessionSetup(request_id()));
    if (Interruption().ok()) Read();
  }

  void Advance() override {
    if (!status_) AdvanceSession();
    if (read_is_due_ && (status_ || !(paused_ || session_->waits_for_steps()))) Read();
    if (status_ && !writing_) return Finish();
    if (!timing()) WatchForStall();
  }

  // Until its header, a stream is idle and not accepted work.
  bool takes_only_steps() const override { return draining(); }

  void AdvanceSession() {
    session_->Abort(Interruption());
    if (session_->awaits_header() && environment_.registry.phase() >= ServingPhase::kClosing) {
      session_->Abort(ServerStopping());
    }
    if (!writing_ && !paused_ && session_->NextReply(reply_)) Write();
    status_ = session_->Poll();
    if (!status_) return;
    // The lanes share the stream's deadline, and one of them may notice it first.
    if (ReasonOf(*status_) == reason::kLaneLost.name && absl::IsDeadlineExceeded(ClientGone())) {
      status_ = ClientGone();
    }
    give_up_at_ = environment_.clock.Now() + environment_.limits.stall_timeout;
    // A read also ends when the client goes away. Only sending the status tells that from a client
    // that closed its side too early.
    may_be_gone_ = input_ended_ && absl::IsInvalidArgument(*status_);
    if (!may_be_gone_) Record(*status_, &*session_);
  }

  // Reading goes on after a failure: a client that is blocked in a write would never get to read
  // the status.
  void Read() {
    read_is_due_ = false;
    stream_.Read(&request_, Tag([this](bool ok) {
      if (finished_) return;
      if (!ok) {
        input_ended_ = true;
        if (!status_) session_->EndInput();
        return;
      }
      Pace(request_);
      read_is_due_ = true;
      v1::AttendStreamRequest message;
      const absl::Status parsed = fields_.Parse(request_, message);
      request_.Clear();
      // The next message arrives while this one is copied to the device.
      if (!paused_ && !session_->awaits_header()) Read();
      if (!status_) session_->Abort(parsed);
      if (!status_) session_->Receive(message);
      fields_.DropMessage();
    }));
  }

  void Write() {
    writing_ = true;
    const grpc::ByteBuffer message = fields_.Serialize(reply_);
    Pace(message);
    stream_.Write(message, Tag([this](bool ok) {
                    writing_ = false;
                    if (!ok) session_->Abort(ClientGone());
                  }));
  }

  // Charges `message` to the pacer, which may delay the next read and the next write.
  void Pace(const grpc::ByteBuffer& message) {
    constexpr int64_t kLeastChargedBytes = 1 << 19;  // Small chunks don't each wait for a turn.
    unpaced_bytes_ += static_cast<int64_t>(message.Length());
    if (paused_ || unpaced_bytes_ < kLeastChargedBytes) return;
    const absl::Duration pause =
        environment_.pacer.Charge(environment_.clock.Now(), std::exchange(unpaced_bytes_, 0));
    paused_ = pause > absl::ZeroDuration();
    if (paused_) SetAlarm(pause_, pause, [this](bool) { paused_ = false; });
  }

  void WatchForStall() {
    // The floor keeps a stream that is close to stalling, but waits for the server, from spinning.
    const absl::Duration delay =
        std::max(status_ ? give_up_at_ - environment_.clock.Now() : session_->time_to_stall(),
                 environment_.limits.stall_timeout / 16);
    SetTimer(delay, [this] {
      // The status can't pass a write that the client doesn't read.
      if (writing_ && environment_.clock.Now() >= give_up_at_) context_.TryCancel();
    });
  }

  void Finish() {
    finished_ = true;
    CancelTimer();
    if (paused_) pause_.Cancel();
    stream_.Finish(ToGrpc(*status_), FinishTag([this](bool sent) {
                     if (may_be_gone_) Record(sent ? *status_ : ClientGone(), &*session_);
                   }));
  }

  grpc::ByteBuffer request_;
  v1::AttendStreamResponse reply_;
  std::optional<StreamSession> session_;
  std::optional<absl::Status> status_;  // The final status waits here for the write in flight.
  absl::Time give_up_at_ = absl::InfiniteFuture();
  grpc::Alarm pause_;
  int64_t unpaced_bytes_ = -Pacer::kLongBytes;
  bool paused_ = false;
  bool read_is_due_ = false;
  bool input_ended_ = false;
  bool may_be_gone_ = false;
  bool writing_ = false;
  bool finished_ = false;
};

}  // namespace

std::span<const Method> StreamMethods() {
  static constexpr Method kMethods[] = {
      {"AttendStream", MakeCall<AttendStreamCall>, /*lists_failures=*/true}};
  return kMethods;
}

}  // namespace attnd
