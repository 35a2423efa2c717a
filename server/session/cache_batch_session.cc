#include "server/session/cache_batch_session.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/v1/attention.pb.h"
#include "server/base/refusal.h"
#include "server/wire/replies.h"

namespace attnd {
namespace {

// Adds the bytes of one tensor from `begin` up to `end`, as if the tensor started at `begin`.
void AddPart(std::span<const InputChunk> chunks, int64_t begin, int64_t end,
             std::vector<InputChunk>& to) {
  const auto end_of = [](const InputChunk& c) { return c.offset + std::ssize(c.data); };
  for (auto chunk = std::ranges::upper_bound(chunks, begin, {}, end_of);
       chunk != chunks.end() && chunk->offset < end; ++chunk) {
    const int64_t first = std::max(begin, chunk->offset), last = std::min(end, end_of(*chunk));
    to.push_back({chunk->role, first - begin,
                  chunk->data.substr(first - chunk->offset, last - first), chunk->pinned});
  }
}

std::span<char> AsChars(std::span<std::byte> bytes) {
  return {reinterpret_cast<char*>(bytes.data()), bytes.size()};
}

absl::Status CheckRow(const CacheBatch& batch, const Cache::Step& step, const Problem* first) {
  ATTND_RETURN_IF_ERROR(batch.CheckWidth(step.length()));
  // Without a v in the request, nothing else makes the rows of out alike.
  const TensorSpec& out = step.problem().out_spec();
  if (first == nullptr || out == first->out_spec()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("out: this cache gives ", ShapeText(out.shape),
                                                 ", expected the first row's ",
                                                 ShapeText(first->out_spec().shape)));
}

}  // namespace

absl::Status CacheBatchSession::Start(const v1::AttendRequest& request) {
  ATTND_RETURN_IF_ERROR(error_);
  ATTND_ASSIGN_OR_RETURN(ParsedRequest parsed, ParseUnaryRequest(request, setup_.fields));
  return Begin(std::move(parsed));
}

absl::Status CacheBatchSession::Proceed(ParsedRequest& parsed, BegunSteps steps) {
  const CacheBatch& batch = parsed.batch.value();
  const Problem* const first = TakeRows(batch, std::move(steps));
  if (first == nullptr) return ReserveReply();
  const Problem like = *first;  // That row may yet fail.
  ATTND_ASSIGN_OR_RETURN(tensors_, batch.TensorsOf({0, batch.size()}, like));
  ATTND_ASSIGN_OR_RETURN(
      slices_, RegionSlices::Find(parsed.regions, *tensors_, setup_.regions, setup_.caller));
  ATTND_ASSIGN_OR_RETURN(const PerRole<Input> inputs, FindInputs(parsed));
  ATTND_RETURN_IF_ERROR(ReserveReply());
  if (!parsed.regions.empty()) setup_.expect_progress();
  StartRuns(parsed, like, inputs);
  return absl::OkStatus();
}

const Problem* CacheBatchSession::TakeRows(const CacheBatch& batch, BegunSteps steps) {
  const Problem* first = nullptr;
  rows_.resize(batch.size());
  for (int i = 0; i < batch.size(); ++i) {
    Row& row = rows_[i];
    row.cache_id = batch.cache_id(i);
    row.failure = steps[i].ok() ? CheckRow(batch, **steps[i], first) : steps[i].status();
    if (!row.failure.ok()) continue;
    row.step = *std::move(steps[i]);
    if (first == nullptr) first = &row.step->problem();
  }
  return first;
}

absl::StatusOr<PerRole<CacheBatchSession::Input>> CacheBatchSession::FindInputs(
    const ParsedRequest& parsed) const {
  PerRole<Input> inputs;
  PerRole<int64_t> bytes;
  int64_t copied_bytes = 0;
  const auto add = [&](const InputChunk& chunk) {
    inputs[chunk.role].chunks.push_back(chunk);
    bytes[chunk.role] += std::ssize(chunk.data);
    copied_bytes += std::ssize(chunk.data);
  };
  std::ranges::for_each(parsed.data, add);
  for (const RegionSlices::Entry& entry : slices_.entries()) {
    if (!IsInput(entry.role, Pass::kForward)) continue;
    const std::span<char> data = AsChars(entry.slice.bytes);
    if (entry.on_gpu()) {
      inputs[entry.role].on_gpu = entry.slice.bytes.data();
      bytes[entry.role] = std::ssize(data);
    } else {
      add({entry.role, 0, {data.data(), data.size()}, /*pinned=*/true});
    }
  }
  for (const Role role : InputsOf(Pass::kForward)) {
    if (bytes[role] == 0 || !HasRows(role, Operation(tensors_.value()).spec(role))) continue;
    inputs[role].row_bytes = bytes[role] / std::ssize(rows_);
  }
  // They are copied in one go, which must not keep a polling thread for long.
  if (copied_bytes <= setup_.limits.max_message_bytes) return inputs;
  return Refuse(reason::kMessageTooLarge, "the inputs of a batch of caches: got ", copied_bytes,
                " bytes, expected at most ", setup_.limits.max_message_bytes,
                " (max_message_bytes); split the batch, or send single steps");
}

absl::Status CacheBatchSession::ReserveReply() const {
  const int64_t overhead = (std::ssize(rows_) + 1) * kReplyOverheadBytes;
  int64_t copied = overhead, sent = overhead;
  for (const Role role : OutputsOf(Pass::kForward)) {
    const RegionSlices::Entry* const region = slices_.Get(role);
    const int64_t bytes = tensors_ ? Operation(*tensors_).bytes(role) : 0;
    if (region == nullptr) sent += bytes;
    if (region == nullptr || !region->on_gpu()) copied += bytes;
  }
  if (copied <= setup_.limits.max_message_bytes) return setup_.reserve_buffers(sent);
  return Refuse(reason::kMessageTooLarge, "out, lse and the statuses of a batch of caches: got ",
                copied, " bytes, expected at most ", setup_.limits.max_message_bytes,
                " (max_message_bytes); split the batch, or send single steps");
}

void CacheBatchSession::StartRuns(const ParsedRequest& parsed, const Problem& like,
                                  const PerRole<Input>& inputs) {
  for (int i = 0; i < std::ssize(rows_); ++i) {
    const Cache::Step* const step = rows_[i].step.get();
    if (step == nullptr) continue;
    const Cache::Step* const before = i > 0 ? rows_[i - 1].step.get() : nullptr;
    if (before == nullptr || &before->device() != &step->device() ||
        before->keys().format != step->keys().format)
      runs_.push_back({{i, i}});
    ++runs_.back().rows.end;
    runs_.back().pages.push_back(step->keys());
  }
  TaskOptions task = MakeTaskOptions(parsed.priority);
  std::optional<LaunchHold> hold;
  if (!task.held && runs_.size() > 1) task.held = hold.emplace(setup_.scheduler).flag();
  const absl::Time start = setup_.clock.Now();
  for (Run& run : runs_) {
    const absl::Status status = StartRun(run, parsed.batch.value(), like, inputs, task);
    if (!status.ok()) Fail(run, status);
  }
  upload_time_ = setup_.clock.Now() - start;
}

absl::Status CacheBatchSession::StartRun(Run& run, const CacheBatch& batch, const Problem& like,
                                         const PerRole<Input>& inputs, const TaskOptions& task) {
  const auto [begin, end] = run.rows;
  ATTND_ASSIGN_OR_RETURN(const Problem tensors, batch.TensorsOf(run.rows, like));
  std::vector<const Problem*> problems;
  for (int i = begin; i < end; ++i) problems.push_back(&rows_[i].step->problem());

  JobInputs job_inputs = {.in_one_write = true, .pages = run.pages};
  slices_.AddInPlace(job_inputs);
  std::vector<InputChunk> chunks;
  for (const Role role : InputsOf(Pass::kForward)) {
    const auto& [all, on_gpu, row_bytes] = inputs[role];
    if (on_gpu != nullptr) job_inputs.in_place[role] = on_gpu + begin * row_bytes;
    AddPart(all, begin * row_bytes, row_bytes > 0 ? end * row_bytes : INT64_MAX, chunks);
  }
  for (const Role role : OutputsOf(Pass::kForward)) {
    if (job_inputs.in_place[role] == nullptr) continue;
    job_inputs.in_place[role] += begin * Operation(like).bytes(role);
  }
  ATTND_ASSIGN_OR_RETURN(run.job, Job::Admit(rows_[begin].step->device(),
                                             Operation(tensors, problems), task, job_inputs));
  return run.job->Write(chunks);
}

void CacheBatchSession::Fail(Run& run, const absl::Status& why) {
  run.job.reset();
  for (int i = run.rows.begin; i < run.rows.end; ++i) {
    rows_[i].step.reset();
    rows_[i].failure = why;
  }
}

bool CacheBatchSession::SettleRuns() {
  bool settled = true;
  for (Run& run : runs_) {
    if (!run.job) continue;
    if (!error_.ok()) run.job->Cancel(error_);
    const TaskProgress progress = run.job->progress();
    if (progress.status.ok() || progress.running) {
      settled &= progress.status.ok() && run.job->computed();
    } else {
      Fail(run, progress.status);
    }
  }
  return settled;
}

std::optional<absl::Status> CacheBatchSession::Poll() {
  if (PollSteps() || !SettleRuns()) return std::nullopt;
  if (error_.ok()) {
    Respond();
    return absl::OkStatus();
  }
  if (!rows_.empty()) owner_address_ = CacheIds::OwnerAddress(rows_.front().cache_id);
  rows_.clear();
  return PollFailure();
}

void CacheBatchSession::FailRowsWithBadIndices(Run& run) {
  const absl::StatusOr<Job::Refusals> refusals = run.job->RefusedIndices();
  if (!refusals.ok()) return Fail(run, refusals.status());
  for (const auto& [sequence, why] : *refusals) {
    Row& row = rows_[run.rows.begin + sequence];
    row.step.reset();
    row.failure = why;
  }
  if (std::ssize(*refusals) == run.rows.size()) run.job.reset();
}

void CacheBatchSession::ReadOutputs() {
  const Operation whole(tensors_.value());
  const auto part = [&](std::span<char> all, Range rows) {
    const size_t row_bytes = all.size() / rows_.size();
    return all.subspan(rows.begin * row_bytes, rows.size() * row_bytes);
  };
  std::vector<OutputChunk> outputs;
  for (const Role role : OutputsOf(Pass::kForward)) {
    v1::Tensor& tensor = OutputOf(response_, role);
    ToProto(whole.spec(role), tensor);
    if (const RegionSlices::Entry* const region = slices_.Get(role); region == nullptr) {
      const auto room = setup_.fields.MakeRoom(*tensor.mutable_data(), whole.bytes(role));
      outputs.push_back({role, 0, room.bytes, room.pinned});
    } else if (!region->on_gpu()) {
      outputs.push_back({role, 0, AsChars(region->slice.bytes), /*pinned=*/true});
    }
  }
  for (Run& run : runs_) {
    if (!run.job) continue;
    std::vector<OutputChunk> chunks = outputs;
    for (OutputChunk& chunk : chunks) chunk.data = part(chunk.data, run.rows);
    if (const absl::Status status = run.job->Read(chunks); !status.ok()) Fail(run, status);
  }
  // A reply's buffer still holds what an earlier caller was sent.
  for (int i = 0; i < std::ssize(rows_); ++i) {
    if (rows_[i].step) continue;
    for (const OutputChunk& output : outputs) {
      if (!slices_.holds(output.role)) std::ranges::fill(part(output.data, {i, i + 1}), '\0');
    }
  }
}

void CacheBatchSession::Respond() {
  const absl::Time start = setup_.clock.Now();
  for (Run& run : runs_) {
    if (run.job) FailRowsWithBadIndices(run);
  }
  if (std::ranges::any_of(runs_, [](const Run& run) { return run.job != nullptr; })) ReadOutputs();
  const absl::Time now = setup_.clock.Now();
  for (Run& run : runs_) {
    if (!run.job) continue;
    RequestStats stats = run.job->stats();
    stats.upload_time = upload_time_;
    stats.download_time = now - start;
    stats.total_time = now - start_;
    for (int i = run.rows.begin; i < run.rows.end; ++i) {
      if (rows_[i].step) stats.resident_bytes += rows_[i].step->resident_bytes();
    }
    run.job.reset();
    AddPartResult(std::move(stats));
  }
  v1::CacheBatchProgress& progress = *response_.mutable_caches();
  progress.set_draining(setup_.caches.draining());
  for (int i = 0; i < std::ssize(rows_); ++i) {
    auto& [step, failure, cache_id] = rows_[i];
    progress.add_lengths(step ? step->length() : -1);
    if (step) {
      Cache::Step::Commit(std::move(step));
      continue;
    }
    v1::CacheBatchProgress::Failure& reported = *progress.add_failures();
    reported.set_row(i);
    DescribeFailure(WithOwnerAddress(failure, CacheIds::OwnerAddress(cache_id)), request_id(),
                    reported);
    AddPartResult(failure);
  }
  ToProto(stats(), request_id(), *response_.mutable_stats());
}

}  // namespace attnd
