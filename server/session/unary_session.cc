#include "server/session/unary_session.h"

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/v1/attention.pb.h"
#include "server/base/refusal.h"
#include "server/wire/replies.h"
#include "server/wire/requests.h"

namespace attnd {

absl::Status UnarySession::Start(const v1::AttendRequest& request) {
  owner_address_ = CacheIds::OwnerAddress(request.cache().cache_id());
  ATTND_RETURN_IF_ERROR(error_);
  ATTND_ASSIGN_OR_RETURN(ParsedRequest parsed, ParseUnaryRequest(request, setup_.fields));
  return Begin(std::move(parsed));
}

absl::Status UnarySession::Proceed(ParsedRequest& parsed, BegunSteps steps) {
  ATTND_ASSIGN_OR_RETURN(const Operation operation, Open(parsed, std::move(steps)));
  ATTND_ASSIGN_OR_RETURN(
      slices_, RegionSlices::Find(parsed.regions, operation, setup_.regions, setup_.caller));
  transfer_ = RegionTransfer(slices_, operation.pass());
  ATTND_ASSIGN_OR_RETURN(const int64_t reply_bytes, ReplyBytes(operation));

  JobInputs inputs = {.in_one_write = transfer_.input_rounds() == 1};
  slices_.AddInPlace(inputs);
  ATTND_RETURN_IF_ERROR(Admit(operation, parsed.priority, reply_bytes, inputs));
  for (const Role role : OutputsOf(operation.pass())) {
    if (operation.has(role)) ToProto(operation.spec(role), OutputOf(response_, role));
  }
  if (!parsed.regions.empty()) setup_.expect_progress();
  uploading_ = !inputs.in_one_write;
  if (!uploading_) transfer_.TakeInput(parsed.data);
  return Timed(upload_time_, [&] { return job_->Write(parsed.data); });
}

absl::StatusOr<int64_t> UnarySession::ReplyBytes(const Operation& operation) const {
  int64_t bytes = 0;
  for (const Role role : OutputsOf(operation.pass())) {
    if (!slices_.holds(role)) bytes += operation.bytes(role);
  }
  const int64_t room = setup_.limits.max_message_bytes - kReplyOverheadBytes;
  if (bytes <= room) return bytes + kReplyOverheadBytes;
  return Refuse(reason::kMessageTooLarge,
                operation.pass() == Pass::kForward ? "out and lse" : "the gradients", ": got ",
                bytes, " bytes, expected at most the ", room,
                " that fit in one reply (max_message_bytes); use AttendStream");
}

absl::Status UnarySession::Timed(absl::Duration& total, absl::FunctionRef<absl::Status()> copy) {
  const absl::Time start = setup_.clock.Now();
  absl::Status status = copy();
  total += setup_.clock.Now() - start;
  return status;
}

std::optional<absl::Status> UnarySession::Poll() {
  if (PollSteps()) return std::nullopt;
  if (error_.ok() && uploading_) Abort(UploadRound());
  if (error_.ok()) Abort(DownloadRound());
  if (error_.ok() && !uploading_ && !transfer_.awaits_output() && job_->computed()) {
    Abort(Respond());
    if (error_.ok()) return Succeed();
  }
  return PollFailure();
}

absl::Status UnarySession::UploadRound() {
  std::vector<InputChunk> chunks;
  transfer_.TakeInput(chunks);
  uploading_ = !chunks.empty();
  ATTND_RETURN_IF_ERROR(
      Timed(upload_time_, [&] { return uploading_ ? job_->WriteAhead(chunks) : job_->Write({}); }));
  if (uploading_) setup_.on_progress();
  return absl::OkStatus();
}

absl::Status UnarySession::DownloadRound() {
  const std::vector<OutputChunk> chunks = transfer_.TakeOutput(*job_);
  if (chunks.empty()) return absl::OkStatus();
  const bool more = transfer_.awaits_output();
  ATTND_RETURN_IF_ERROR(
      Timed(download_time_, [&] { return more ? job_->ReadAhead(chunks) : job_->Read(chunks); }));
  if (more) setup_.on_progress();
  return absl::OkStatus();
}

absl::Status UnarySession::Respond() {
  ATTND_RETURN_IF_ERROR(CheckIndices());
  std::vector<OutputChunk> outputs;
  for (const Role role : OutputsOf(job_->pass())) {
    if (slices_.holds(role) || !Describes(response_, role)) continue;
    const DataFields::Room room =
        setup_.fields.MakeRoom(*OutputOf(response_, role).mutable_data(), job_->total_bytes(role));
    outputs.push_back({role, 0, room.bytes, room.pinned});
  }
  ATTND_RETURN_IF_ERROR(Timed(download_time_, [&] { return job_->Read(outputs); }));
  Complete(upload_time_, download_time_);
  if (is_step()) DescribeStep(*response_.mutable_cache());
  ToProto(stats(), setup_.request_id, *response_.mutable_stats());
  return absl::OkStatus();
}

}  // namespace attnd
