#include "server/job/job.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/refusal.h"

namespace attnd {
namespace {

// Rounding a byte to FP8 takes about as long as this many FLOPs of attention.
constexpr double kQuantizingFlopsPerByte = 100;

// Takes `bytes` from one of the device's arenas. `what` says what they are for.
absl::StatusOr<SharedArena::Reservation> Reserve(Device& device, SharedArena& arena,
                                                 const std::string& caller, int64_t bytes,
                                                 const char* what) {
  absl::StatusOr<SharedArena::Reservation> reservation = arena.Reserve(caller, bytes);
  if (reservation.ok()) return reservation;
  const absl::Status& why = reservation.status();
  if (absl::IsInvalidArgument(why)) {
    return Refuse(reason::kRequestTooLarge, what, ": ", why.message());
  }
  const auto delay = arena.ChooseDelay(caller, bytes, device.batcher().backlog());
  return WithRetryDelay(Refuse(reason::kQueueFull, what, ": ", why.message()),
                        delay.value_or(kRetryDelay));
}

absl::Status CheckBytes(int64_t bytes, int64_t max_bytes) {
  if (bytes <= max_bytes) return absl::OkStatus();
  return Refuse(reason::kRequestTooLarge, "inputs, outputs and scratch (max_request_bytes): got ",
                bytes, " bytes, expected at most ", max_bytes, "; split the request");
}

absl::Status CheckCost(const WorkPlan& plan, double max_flops) {
  const double cost = plan.Cost({0, plan.blocks()});
  if (cost <= max_flops) return absl::OkStatus();
  return Refuse(reason::kRequestTooLarge, "FLOPs (max_request_flops): got ", plan.flops(),
                cost > plan.flops() ? absl::StrCat(", or ", cost, " in whole tiles") : "",
                ", expected at most ", max_flops, "; split the request");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Job>> Job::Admit(Device& device, const Operation& operation,
                                                const TaskOptions& options,
                                                const JobInputs& inputs) {
  if (!device.Reaches(inputs.gpu)) {
    return absl::InvalidArgumentError(
        absl::StrCat("regions: got one on another GPU, expected one on ", device.name(),
                     ", where the request has to run"));
  }
  ATTND_ASSIGN_OR_RETURN(
      SharedArena::Reservation host,
      Reserve(device, device.plan_memory(), options.caller, WorkPlan::HostBytes(operation),
              "plans for the sequences in cu_seqlens, q_offset or k_offset"));
  ATTND_ASSIGN_OR_RETURN(WorkPlan plan,
                         WorkPlan::Create(operation, device.backend(), BuffersToPlanWith(inputs)));
  ATTND_RETURN_IF_ERROR(CheckCost(plan, device.traits().max_request_flops));
  const JobLayout layout(operation, inputs, plan.scratch_bytes());
  if (inputs.quantizes() && plan.blocks() == 0) {
    const int64_t bytes = layout.tensors[Role::kK].bytes + layout.tensors[Role::kV].bytes;
    plan.AddEmptyBlock("quantize", kQuantizingFlopsPerByte * static_cast<double>(bytes));
  }
  ATTND_RETURN_IF_ERROR(CheckBytes(layout.total_bytes, device.max_request_bytes()));
  ATTND_ASSIGN_OR_RETURN(
      SharedArena::Reservation memory,
      Reserve(device, device.request_memory(), options.caller, layout.total_bytes,
              "inputs, outputs and scratch (max_queue_bytes)"));
  std::unique_ptr<Job> job(new Job(device, {std::move(host), std::move(memory)}, operation,
                                   std::move(plan), options, inputs.pages));
  ATTND_RETURN_IF_ERROR(job->progress().status);
  // A job without a block has no launch that could fetch its inputs.
  if (inputs.in_one_write && job->plan_.blocks() > 0) job->TakeIoBuffer(layout, inputs);
  ATTND_RETURN_IF_ERROR(job->Bind(operation, layout, inputs));
  ATTND_RETURN_IF_ERROR(job->TakeInPlaceInputs(inputs));
  if (inputs.quantizes()) job->PlanQuantizations();
  return job;
}

absl::StatusOr<std::unique_ptr<Job>> Job::Admit(Scheduler& scheduler, const Operation& operation,
                                                const TaskOptions& options,
                                                const JobInputs& inputs) {
  absl::Status refusal;
  for (Device* device : scheduler.RankDevices(inputs.gpu)) {
    absl::StatusOr<std::unique_ptr<Job>> job = Admit(*device, operation, options, inputs);
    if (job.ok()) return job;
    if (refusal.ok() || absl::IsInvalidArgument(refusal)) refusal = job.status();
  }
  return refusal;
}

Job::Job(Device& device, Reservation reservation, const Operation& operation, WorkPlan plan,
         const TaskOptions& options, std::span<const PagedKeys> pages)
    : device_(device),
      reservation_(std::move(reservation)),
      pass_(operation.pass()),
      pages_(pages),
      input_bytes_(operation.input_bytes()),
      output_bytes_(operation.output_bytes()),
      plan_(std::move(plan)),
      task_(device.batcher(), plan_, options) {}

void Job::TakeIoBuffer(const JobLayout& layout, const JobInputs& inputs) {
  int64_t bytes = layout.total_bytes - Arena::RoundUp(layout.scratch.bytes);
  int64_t unaligned_pieces = 0;
  for (const Role role : {Role::kK, Role::kV}) {
    if (!copied_to_pages(role) || inputs.in_place[role] != nullptr) continue;
    bytes += layout.tensors[role].bytes;
    unaligned_pieces += std::ssize(pages_) * (pages_.front().sent.size() / kPageTokens + 2);
  }
  if (bytes > PinnedIoBuffer::kMaxBytes * std::max<int64_t>(1, std::ssize(pages_))) return;
  std::optional<PinnedIoBuffer> buffer =
      PinnedIoBuffer::Take(device_.mailbox(), device_.backend().mailbox(), bytes, unaligned_pieces);
  if (buffer) io_buffer_.emplace(*std::move(buffer));
}

absl::Status Job::Bind(const Operation& operation, const JobLayout& layout,
                       const JobInputs& inputs) {
  std::byte* const block = device_.backend().memory().data() + reservation_.device.block.offset();
  PerRole<std::byte*> places = inputs.in_place;
  for (const RoleInfo& info : kRoles) {
    const Role role = info.role;
    if (UseOf(role, pass_) == Use::kNone) continue;
    const auto [offset, bytes] = layout.tensors[role];
    if (places[role] == nullptr) {
      places[role] =
          io_buffer_ && !IsInput(role, pass_) ? io_buffer_->Place(bytes) : block + offset;
    }
    tensors_[role] = {places[role], bytes, operation.row_bytes(role)};
  }
  const auto [refused_offset, refused_bytes] = layout.refused_indices;
  refused_indices_ = {reinterpret_cast<int32_t*>(io_buffer_ ? io_buffer_->Place(refused_bytes)
                                                            : block + refused_offset),
                      refused_bytes / sizeof(int32_t)};
  const int32_t* const table =
      layout.page_table.bytes > 0 ? PagedKeys::Table(pages_, page_table_).data() : nullptr;
  BackwardBuffers buffers = MakeBuffers(places, layout, block, pages_);
  buffers.forward.page_table.host_pages = table;
  buffers.forward.refused_indices = refused_indices_.data();
  plan_.Bind(operation, buffers, block + layout.scratch.offset);
  const AttentionOptions& options = operation.forward().spec().options;
  const auto to = [&](const JobLayout::Extent& extent, const void* from) {
    return Copy{block + extent.offset, from, extent.bytes};
  };
  const Copy copies[] = {
      to(layout.alibi_slopes, options.alibi_slopes.data()), to(layout.sinks, options.sinks.data()),
      to(layout.scales, operation.forward().scales().data()), to(layout.page_table, table)};
  ATTND_RETURN_IF_ERROR(Upload(copies));
  return ClearRefusedIndices();
}

absl::Status Job::ClearRefusedIndices() const {
  if (io_buffer_ || refused_indices_.empty()) {
    std::ranges::fill(refused_indices_, kNoKey);
    return absl::OkStatus();
  }
  const std::vector<int32_t> none(refused_indices_.size(), kNoKey);
  const Copy copy = {refused_indices_.data(), none.data(),
                     std::ssize(std::as_bytes(std::span(none)))};
  return device_.Upload({&copy, 1});
}

absl::StatusOr<Job::Refusals> Job::RefusedIndices() const {
  if (refused_indices_.empty()) return Refusals();
  std::vector<int32_t> indices(refused_indices_.size());
  if (io_buffer_) {
    std::ranges::copy(refused_indices_, indices.begin());
  } else {
    const Copy copy = {indices.data(), refused_indices_.data(),
                       std::ssize(std::as_bytes(refused_indices_))};
    ATTND_RETURN_IF_ERROR(device_.Download({&copy, 1}));
  }
  Refusals refusals;
  // A stateless request needs only one, and may have far more sequences than a batch has caches.
  const size_t most = std::max<size_t>(1, pages_.size());
  for (const Segment& segment : plan_.forward_segments()) {
    const int64_t first = segment.patterns.key_indices.refused - refused_indices_.data();
    for (int64_t n = first; n < first + segment.batch && refusals.size() < most; ++n) {
      if (indices[n] == kNoKey) continue;
      refusals.emplace_back(
          n, IndexOutOfRange(indices[n], segment.patterns.first_key, segment.kv_len));
    }
  }
  return refusals;
}

absl::Status Job::TakeInPlaceInputs(const JobInputs& inputs) {
  std::vector<Copy> appends;
  for (const Role role : InputsOf(pass_)) {
    if (inputs.in_place[role] == nullptr) continue;
    Tensor& tensor = tensors_[role];
    tensor.written_bytes = tensor.bytes;
    if (!copied_to_pages(role)) continue;
    const std::string_view data(reinterpret_cast<char*>(tensor.data), tensor.bytes);
    AddCopies({role, 0, data, /*pinned=*/true}, appends);
  }
  if (plan_.blocks() == 0) return device_.Upload(appends);
  fetches_.insert(fetches_.end(), appends.begin(), appends.end());
  task_.SetUploads(fetches_);
  return absl::OkStatus();
}

void Job::PlanQuantizations() {
  for (const Role role : {Role::kK, Role::kV}) {
    const std::byte* data = tensors_[role].data;
    for (const PagedKeys& row : pages_) {
      row.AddQuantizations(role, data, quantizations_);
      data += row.SentBytes(role);
    }
  }
  task_.SetQuantizations(quantizations_);
}

absl::Status Job::Write(std::span<const InputChunk> chunks) {
  const absl::StatusOr<std::vector<Copy>> copies = Route(chunks);
  absl::Status status = copies.ok() ? Upload(*copies) : copies.status();
  status.Update(device_.Finish(std::move(upload_)));
  return Release(BlocksWritten(), status);
}

absl::Status Job::Store(std::span<const InputChunk> chunks) const {
  std::vector<Copy> copies;
  for (const InputChunk& chunk : chunks) AddCopies(chunk, copies);
  return device_.Upload(copies);
}

void Job::SetWritten(const PerRole<int64_t>& bytes) {
  for (const Role role : InputsOf(pass_)) tensors_[role].written_bytes = bytes[role];
  task_.SetReady(BlocksWritten());
}

absl::Status Job::WriteAhead(std::span<const InputChunk> chunks) {
  const int64_t blocks_before = BlocksWritten();
  const auto upload = [&] {
    ATTND_ASSIGN_OR_RETURN(const std::vector<Copy> copies, Route(chunks));
    return device_.CopyAhead(Direction::kUpload, copies, upload_);
  };
  return Release(blocks_before, upload());
}

absl::Status Job::Release(int64_t blocks, const absl::Status& upload) {
  if (upload.ok()) {
    task_.SetReady(blocks);
  } else {
    task_.Cancel(upload);
  }
  return upload;
}

absl::StatusOr<std::vector<Copy>> Job::Route(std::span<const InputChunk> chunks) {
  std::vector<Copy> copies;
  for (const auto& [role, offset, data, pinned] : chunks) {
    int64_t& written = tensors_[role].written_bytes;
    if (offset != written) {
      return absl::InvalidArgumentError(
          absl::StrCat("chunk.offset of ", Name(role), ": got ", offset, ", expected ", written,
                       "; a tensor's chunks come in order, without gap or overlap"));
    }
    if (std::ssize(data) > total_bytes(role) - written) {
      return absl::InvalidArgumentError(
          absl::StrCat("chunk.data of ", Name(role), ": got ", offset + std::ssize(data),
                       " bytes so far, expected no more than the ", total_bytes(role),
                       " bytes that the header gives it"));
    }
    AddCopies({role, offset, data, pinned}, copies);
    written += std::ssize(data);
  }
  return copies;
}

void Job::AddCopies(const InputChunk& chunk, std::vector<Copy>& to) const {
  auto [role, offset, data, pinned] = chunk;
  if (!copied_to_pages(role)) {
    return to.push_back({tensors_[role].data + offset, data.data(), std::ssize(data), pinned});
  }
  for (const int64_t row_bytes = pages_.front().SentBytes(role); !data.empty();) {
    const std::string_view part = data.substr(0, row_bytes - offset % row_bytes);
    pages_[offset / row_bytes].AddCopies(role, offset % row_bytes, part, pinned, to);
    data.remove_prefix(part.size());
    offset += std::ssize(part);
  }
}

absl::Status Job::Upload(std::span<const Copy> copies) {
  if (!io_buffer_) return device_.Upload(copies);
  io_buffer_->Add(copies, fetches_);
  task_.SetUploads(fetches_);
  return absl::OkStatus();
}

int64_t Job::BlocksWritten() const {
  Rows present = {.queries = INT64_MAX, .keys = INT64_MAX};
  for (const Role role : InputsOf(pass_)) {
    const Tensor& tensor = tensors_[role];
    if (tensor.written_bytes == tensor.bytes) continue;
    if (tensor.row_bytes == 0 || paged(role) != copied_to_pages(role)) return 0;
    const int64_t stored = paged(role) ? pages_.front().sent.begin : 0;
    int64_t& rows = present.*InfoOf(role).rows;
    rows = std::min(rows, stored + tensor.written_bytes / tensor.row_bytes);
  }
  return plan_.BlocksWithin(present);
}

absl::Status Job::Read(std::span<const OutputChunk> chunks) {
  const std::vector<Copy> copies = Route(chunks);
  if (!io_buffer_) {
    ATTND_RETURN_IF_ERROR(device_.Download(copies));
    return download_ ? device_.Finish(std::move(download_)) : absl::OkStatus();
  }
  for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
  return absl::OkStatus();
}

absl::Status Job::ReadAhead(std::span<const OutputChunk> chunks) {
  return io_buffer_ ? Read(chunks)
                    : device_.CopyAhead(Direction::kDownload, Route(chunks), download_);
}

std::vector<Copy> Job::Route(std::span<const OutputChunk> chunks) const {
  std::vector<Copy> copies;
  for (const auto& [role, offset, data, pinned] : chunks) {
    if (data.empty()) continue;
    copies.push_back({data.data(), tensors_[role].data + offset, std::ssize(data), pinned});
  }
  return copies;
}

int64_t Job::filled_bytes(Role role) const {
  if (IsInput(role, pass_)) return tensors_[role].written_bytes;
  const int64_t blocks = progress().blocks_done;
  if (blocks == plan_.blocks()) return tensors_[role].bytes;
  const auto rows = InfoOf(role).rows;
  return rows == nullptr ? 0 : tensors_[role].row_bytes * (plan_.RowsOf(blocks).*rows);
}

RequestStats Job::stats() const {
  const TaskProgress done = progress();
  int64_t sent_bytes = input_bytes_, read_bytes = input_bytes_;
  for (const PagedKeys& row : pages_) {
    sent_bytes -= row.BytesBefore(Role::kK) + row.BytesBefore(Role::kV);
    const PageFormat& format = row.format;
    read_bytes -= row.sent.end * (format.sent_row_bytes(Role::kK) +
                                  format.sent_row_bytes(Role::kV) - format.token_bytes());
  }
  return {.device = device_.name(),
          .kernel = plan_.kernel(),
          .backward = pass_ == Pass::kBackward,
          .batch_size = std::max(1, done.largest_batch),
          .launches = done.launches,
          .queue_time = done.queue_time,
          .kernel_time = done.kernel_time,
          .input_bytes = sent_bytes,
          .output_bytes = output_bytes_,
          .scratch_bytes = plan_.scratch_bytes() + plan_.workspace_bytes(),
          .traffic_bytes = (output_bytes_ > 0 ? read_bytes : sent_bytes) + output_bytes_,
          .flops = plan_.flops(),
          .materialized_scores_bytes = plan_.scores_bytes()};
}

}  // namespace attnd
