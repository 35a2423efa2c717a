#include "server/session/session.h"

#include "attnd/kernels/status_macros.h"
#include "attnd/v1/attention.pb.h"
#include "server/session/cache_batch_session.h"
#include "server/session/unary_session.h"

namespace attnd {

void Session::Abort(const absl::Status& why) {
  error_.Update(why);
  if (job_ && !error_.ok()) job_->Cancel(error_);
}

absl::Status Session::Begin(ParsedRequest request) {
  std::vector<StepRequest> rows;
  if (request.batch) {
    rows.reserve(request.batch->size());
    for (int i = 0; i < request.batch->size(); ++i) rows.push_back(request.batch->Row(i));
  }
  const std::span<const StepRequest> requests =
      request.step ? std::span(&*request.step, 1) : std::span(rows);
  BegunSteps steps = BeginSteps(setup_.caches, setup_.caller, requests);
  if (!MustWait(setup_.caches, steps)) return Proceed(request, std::move(steps));

  int64_t bytes = 0;
  for (const InputChunk& chunk : request.data) bytes += std::ssize(chunk.data);
  if (bytes > 0) ATTND_RETURN_IF_ERROR(setup_.reserve_inputs(bytes));
  Pending<BegunSteps> pending =
      BeginWaitingSteps(setup_.caches, setup_.caller, {requests.begin(), requests.end()},
                        std::move(steps), setup_.on_progress);
  waiting_ = std::make_unique<Waiting>(Waiting{std::move(request), {}, std::move(pending)});
  std::string& inputs = waiting_->inputs;
  inputs.reserve(bytes);
  for (InputChunk& chunk : waiting_->request.data) {
    const size_t start = inputs.size();
    chunk.data = std::string_view(inputs.append(chunk.data)).substr(start);
  }
  return absl::OkStatus();
}

bool Session::PollSteps() {
  if (waiting_) pages_time_ = setup_.clock.Now() - start_;
  if (!error_.ok()) waiting_.reset();
  if (!waiting_) return false;
  std::optional<BegunSteps> steps = waiting_->steps.Take();
  if (!steps) return true;
  const std::unique_ptr<Waiting> waited = std::move(waiting_);
  Abort(Proceed(waited->request, *std::move(steps)));
  return false;
}

absl::StatusOr<Operation> Session::Open(const ParsedRequest& request, BegunSteps steps) {
  if (!request.step) {
    if (setup_.takes_only_steps()) return ServerStopping();
    return request.operation();
  }
  ATTND_ASSIGN_OR_RETURN(step_, std::move(steps.front()));
  return Operation(step_->problem());
}

absl::Status Session::Admit(const Operation& operation, Priority priority, int64_t buffer_bytes,
                            JobInputs inputs) {
  ATTND_RETURN_IF_ERROR(setup_.reserve_buffers(buffer_bytes));
  const TaskOptions task = MakeTaskOptions(priority);
  if (step_) inputs.pages = {&step_->keys(), 1};
  ATTND_ASSIGN_OR_RETURN(job_, step_ ? Job::Admit(step_->device(), operation, task, inputs)
                                     : Job::Admit(setup_.scheduler, operation, task, inputs));
  return absl::OkStatus();
}

TaskOptions Session::MakeTaskOptions(Priority priority) const {
  return {.deadline = setup_.deadline,
          .priority = priority,
          .caller = setup_.caller.name,
          .on_progress = setup_.on_progress,
          .held = setup_.held};
}

void Session::AddPartResult(absl::StatusOr<RequestStats> part) {
  if (part.ok()) stats_.Add(*part);
  parts_.push_back(std::move(part));
}

void Session::DescribeStep(v1::CacheProgress& to) const {
  to.set_length(step_->length());
  to.set_draining(setup_.caches.draining());
}

std::optional<absl::Status> Session::PollFailure() {
  if (job_) Abort(job_->progress().status);
  if (error_.ok() || (job_ && job_->progress().running)) return std::nullopt;
  job_.reset();
  step_.reset();
  return WithOwnerAddress(error_, owner_address_);
}

absl::Status Session::CheckIndices() const {
  ATTND_ASSIGN_OR_RETURN(const Job::Refusals refusals, job_->RefusedIndices());
  return refusals.empty() ? absl::OkStatus() : refusals.front().second;
}

void Session::Complete(absl::Duration upload_time, absl::Duration download_time) {
  stats_ = job_->stats();
  stats_.upload_time = upload_time;
  stats_.download_time = download_time;
  stats_.total_time = setup_.clock.Now() - start_;
  if (step_) stats_.resident_bytes = step_->resident_bytes();
  job_.reset();
}

absl::Status Session::Succeed() {
  if (step_) Cache::Step::Commit(std::move(step_));
  return absl::OkStatus();
}

std::unique_ptr<OneReplySession> OneReplySession::For(const v1::AttendRequest& request,
                                                      SessionSetup setup,
                                                      v1::AttendResponse& response) {
  if (request.has_caches()) return std::make_unique<CacheBatchSession>(std::move(setup), response);
  return std::make_unique<UnarySession>(std::move(setup), response);
}

}  // namespace attnd
