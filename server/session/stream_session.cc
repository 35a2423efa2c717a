#include "server/session/stream_session.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/v1/attention.pb.h"
#include "server/base/refusal.h"
#include "server/wire/replies.h"
#include "server/wire/requests.h"

namespace attnd {
namespace {

// Returns the memory for one chunk in each direction, both as a message and as bytes for the wire.
int64_t BufferBytes(const Operation& operation, const SessionLimits& limits) {
  const int64_t chunk = std::min(limits.output_chunk_bytes, limits.max_message_bytes / 2);
  return 2 * (std::min(operation.input_bytes(), chunk) +
              std::min(operation.output_bytes(), chunk)) +
         kReplyOverheadBytes;
}

}  // namespace

StreamSession::StreamSession(SessionSetup setup)
    : Session(std::move(setup)),
      stall_(setup_.limits.stall_timeout, setup_.limits.min_bytes_per_second, start_) {}

StreamSession::~StreamSession() {
  if (!transfer_ || is_lane_) return;
  if (!transfer_->Close(absl::CancelledError("the stream has ended"))) transfer_->AwaitCopies();
  if (!lane_key_.empty()) setup_.streams->Remove(lane_key_);
}

void StreamSession::Receive(const v1::AttendStreamRequest& message) {
  if (!error_.ok()) return;
  if (awaits_header()) {
    Abort(message.has_join() ? Join(message) : ReceiveHeader(message));
  } else {
    Abort(ReceiveChunk(message));
  }
  if (transfer_ && !is_lane_) CatchUp();
}

absl::Status StreamSession::ReceiveHeader(const v1::AttendStreamRequest& message) {
  start_ = setup_.clock.Now();
  owner_address_ = CacheIds::OwnerAddress(message.header().cache().cache_id());
  ATTND_ASSIGN_OR_RETURN(ParsedRequest parsed, ParseHeader(message, setup_.fields));
  with_lanes_ = message.with_lanes();
  return Begin(std::move(parsed));
}

absl::Status StreamSession::Proceed(ParsedRequest& parsed, BegunSteps steps) {
  ATTND_ASSIGN_OR_RETURN(const Operation operation, Open(parsed, std::move(steps)));
  const int64_t buffer_bytes = BufferBytes(operation, setup_.limits);
  ATTND_RETURN_IF_ERROR(Admit(operation, parsed.priority, buffer_bytes));
  phase_ = Phase::kAdmitted;
  for (const Role role : OutputsOf(operation.pass())) {
    if (operation.has(role)) output_specs_[role] = operation.spec(role);
  }
  stall_.Restart(setup_.clock.Now());
  transfer_ = std::make_shared<StreamTransfer>(
      *job_, setup_.clock,
      StreamTransfer::Options{
          .with_lanes = with_lanes_,
          .chunk_bytes = std::min(setup_.limits.output_chunk_bytes,
                                  setup_.limits.max_message_bytes - kReplyOverheadBytes),
          .buffer_bytes = buffer_bytes,
          .wake_stream = setup_.on_progress});
  if (with_lanes_ && setup_.streams != nullptr) {
    lane_key_ = setup_.streams->Add(setup_.caller, transfer_);
  }
  return transfer_->Write(parsed.data);
}

absl::Status StreamSession::Join(const v1::AttendStreamRequest& message) {
  ATTND_RETURN_IF_ERROR(CheckKnown(message, "the stream's first message"));
  if (message.with_lanes()) {
    return absl::InvalidArgumentError("with_lanes: got it with `join`, expected it with a header");
  }
  if (setup_.streams == nullptr) return absl::UnimplementedError("join: no stream takes lanes");
  ATTND_ASSIGN_OR_RETURN(std::shared_ptr<StreamTransfer> transfer,
                         setup_.streams->Find(setup_.caller, message.join()));
  ATTND_RETURN_IF_ERROR(setup_.reserve_buffers(transfer->buffer_bytes()));
  ATTND_RETURN_IF_ERROR(transfer->Join(setup_.on_progress));
  transfer_ = std::move(transfer);
  is_lane_ = true;
  phase_ = Phase::kAdmitted;
  return absl::OkStatus();
}

absl::Status StreamSession::ReceiveChunk(const v1::AttendStreamRequest& message) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<InputChunk> pieces,
                         ParseChunk(message, transfer_->pass(), setup_.fields));
  const Role role = pieces.front().role;
  const int64_t offset = pieces.front().offset;
  const int64_t bytes = pieces.back().offset + std::ssize(pieces.back().data) - offset;
  if (phase_ != Phase::kAnswered) return transfer_->Write(pieces);
  if (bytes == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("chunk.data of ", Name(role), ": got ", bytes,
                                                 " bytes at offset ", offset,
                                                 ", expected no more, since it is whole"));
}

void StreamSession::EndInput() {
  if (std::exchange(input_ended_, true) || !error_.ok()) return;
  if (awaits_header()) {
    Abort(absl::InvalidArgumentError("the stream's first message: got none, expected a header"));
    return;
  }
  transfer_->EndInput();
  if (!is_lane_) CatchUp();
}

bool StreamSession::NextReply(v1::AttendStreamResponse& reply) {
  if (!error_.ok() || !transfer_ || phase_ == Phase::kAnswered) return false;
  if (phase_ == Phase::kAdmitted) {
    FillAccepted(reply);
    phase_ = Phase::kRunning;
    return true;
  }
  const absl::StatusOr<bool> has_chunk = transfer_->Read(setup_.fields, reply);
  Abort(has_chunk.status());
  if (is_lane_) return has_chunk.value_or(false);
  const StreamTransfer::Progress progress = CatchUp();
  if (has_chunk.value_or(false)) return true;
  if (error_.ok() && progress.done) Abort(CheckIndices());
  if (!error_.ok() || !progress.done || !transfer_->Close(absl::OkStatus())) return false;
  Complete(progress.last_input_at - start_, progress.download_time);
  ToProto(stats(), setup_.request_id, *reply.mutable_stats());
  phase_ = Phase::kAnswered;
  return true;
}

void StreamSession::FillAccepted(v1::AttendStreamResponse& reply) const {
  v1::AttendStreamResponse::Accepted& accepted = *reply.mutable_accepted();
  if (is_lane_) return;
  for (const Role role : OutputsOf(transfer_->pass())) {
    if (const auto& spec = output_specs_[role]) ToProto(*spec, OutputOf(accepted, role));
  }
  if (is_step()) DescribeStep(*accepted.mutable_cache());
  accepted.set_lane_key(lane_key_);
}

StreamTransfer::Progress StreamSession::CatchUp() {
  StreamTransfer::Progress progress = transfer_->progress();
  if (phase_ != Phase::kAnswered) Abort(progress.failure);
  stall_.RecordBytes(setup_.clock.Now(),
                     progress.moved_bytes - std::exchange(moved_bytes_, progress.moved_bytes));
  return progress;
}

// A lane can't stall by itself, since it ends when its stream does.
std::optional<absl::Status> StreamSession::PollLane() {
  stall_.Restart(setup_.clock.Now());
  if (error_.ok()) return transfer_->outcome();
  transfer_->FailLane(error_);
  return error_;
}

std::optional<absl::Status> StreamSession::Poll() {
  if (is_lane_) return PollLane();
  if (waits_for_steps()) {
    stall_.Restart(setup_.clock.Now());
    if (PollSteps()) return std::nullopt;
    setup_.on_progress();  // `accepted` is due.
  }
  if (error_.ok() && phase_ == Phase::kAnswered && input_ended_) return Succeed();
  if (transfer_) CatchUp();
  const TaskProgress progress = job_ ? job_->progress() : TaskProgress();
  Abort(progress.status);
  stall_.Update(setup_.clock.Now(), /*server_is_working=*/progress.queued || progress.running);
  if (error_.ok() && stall_.left() <= absl::ZeroDuration()) {
    Abort(Refuse(reason::kCallStalled, "the stream stalled: its client fell ",
                 absl::FormatDuration(setup_.limits.stall_timeout), " behind the least rate of ",
                 setup_.limits.min_bytes_per_second, " bytes a second, sent and read together"));
  }
  if (error_.ok()) {
    if (transfer_) transfer_->OfferOutput();
    return std::nullopt;
  }
  if (transfer_ && !transfer_->Close(error_)) return std::nullopt;
  return PollFailure();
}

}  // namespace attnd
