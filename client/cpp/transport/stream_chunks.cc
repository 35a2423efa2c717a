#include "client/cpp/transport/stream_chunks.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "proto/cpp/payloads.h"

namespace attnd::client {
namespace {

absl::StatusOr<IncomingPayloads> ParseReply(const grpc::ByteBuffer& bytes,
                                            v1::AttendStreamResponse& message, bool first) {
  absl::StatusOr<IncomingPayloads> payloads = IncomingPayloads::Split(bytes, message);
  if (!payloads.ok()) return BadReply(std::string(payloads.status().message()));
  if (message.has_accepted() == first) return payloads;
  return BadReply(first ? "the first message is not `accepted`" : "a second `accepted`");
}

}  // namespace

Upload::Upload(const WireRequest& request, size_t chunk_bytes, BorrowedSlices& slices)
    : chunk_bytes_(chunk_bytes), slices_(slices) {
  for (const Input& input : request.inputs) {
    if (!input.data.empty()) sources_.push_back({input.role, input.data});
  }
}

double Upload::Source::Progress() const {
  if (Broadcasts(AxesOf(role))) return -1;
  return static_cast<double>(sent) / static_cast<double>(data.size());
}

bool Upload::done() const {
  const absl::MutexLock lock(&mutex_);
  return sources_.empty();
}

grpc::ByteBuffer Upload::Next() {
  Source from;
  size_t bytes = 0;
  if (const absl::MutexLock lock(&mutex_); !sources_.empty()) {
    const auto next = std::ranges::min_element(sources_, {}, &Source::Progress);
    from = *next;
    bytes = std::min(chunk_bytes_, from.data.size() - from.sent);
    next->sent += bytes;
    if (next->sent == next->data.size()) sources_.erase(next);
  }
  OutgoingPayloads payloads;
  v1::AttendStreamRequest message;
  message.mutable_chunk()->set_role(from.role);
  message.mutable_chunk()->set_offset(static_cast<int64_t>(from.sent));
  message.mutable_chunk()->set_data(payloads.Add(slices_.Borrow(from.data, from.sent, bytes)));
  return payloads.Join(message);
}

absl::Status Download::Add(const grpc::ByteBuffer& bytes) {
  if (stats_) return BadReply("a message follows the stats");
  v1::AttendStreamResponse message;
  ATTND_ASSIGN_OR_RETURN(const IncomingPayloads payloads, ParseReply(bytes, message, !accepted_));
  if (message.has_accepted()) return Accept(message.accepted());
  if (message.has_stats()) stats_ = ToStats(message.stats());
  // A newer server may send parts that this client doesn't know.
  if (!message.has_chunk()) return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(AddChunk(message.chunk(), payloads.Pieces(message.chunk().data())));
  if (options_.on_block) ReportWholeTokens();
  return absl::OkStatus();
}

absl::Status Download::AddFromLane(const grpc::ByteBuffer& bytes, bool first) {
  v1::AttendStreamResponse message;
  ATTND_ASSIGN_OR_RETURN(const IncomingPayloads payloads, ParseReply(bytes, message, first));
  if (!message.has_chunk()) return absl::OkStatus();
  return AddChunk(message.chunk(), payloads.Pieces(message.chunk().data()));
}

absl::Status Download::CheckWhole() const {
  const absl::MutexLock lock(&mutex_);
  for (const Sink& sink : sinks_) {
    if (std::cmp_equal(sink.received.prefix(), sink.bytes.size())) continue;
    return BadReply(absl::StrCat(NameOf(sink.role), ": got ", sink.received.prefix(),
                                 " bytes, expected ", sink.bytes.size()));
  }
  return absl::OkStatus();
}

absl::StatusOr<Reply> Download::Finish() {
  if (!stats_) return BadReply("the stream ended without stats");
  ATTND_RETURN_IF_ERROR(CheckWhole());
  reply_.stats = *std::move(stats_);
  return std::move(reply_);
}

absl::Status Download::Accept(const v1::AttendStreamResponse::Accepted& accepted) {
  accepted_ = true;
  reply_.cache = accepted.cache();
  for (const Output& output : request_.outputs) {
    ATTND_RETURN_IF_ERROR(request_.CheckOutput(output, OutputField(accepted, output.role)));
    ATTND_ASSIGN_OR_RETURN(reply_.tensors.emplace_back(), TensorFor(output, buffers_));
    const absl::MutexLock lock(&mutex_);
    sinks_.push_back(
        {output.role, output.into.empty() ? reply_.tensors.back().mutable_data() : output.into});
  }
  lane_key_ = accepted.lane_key();
  if (request_.on_accepted) request_.on_accepted();
  return absl::OkStatus();
}

absl::Status Download::AddChunk(const v1::TensorChunk& chunk,
                                std::span<const std::string_view> data) {
  OutputBytes to;
  {
    const absl::MutexLock lock(&mutex_);
    const auto sink = std::ranges::find(sinks_, chunk.role(), &Sink::role);
    if (sink == sinks_.end()) {
      return BadReply(absl::StrCat("a chunk of ", v1::TensorRole_Name(chunk.role())));
    }
    to = sink->bytes;
    const auto size = static_cast<int64_t>(TotalSize(data)),
               total = static_cast<int64_t>(to.size());
    const int64_t offset = chunk.offset(), next = sink->received.prefix();
    if (offset < next || (offset > next && !with_lanes_) || size > total - offset ||
        !sink->received.Add(offset, offset + size)) {
      return BadReply(absl::StrCat(NameOf(sink->role), ": got ", size, " bytes at offset ", offset,
                                   ", expected at most ", total - next, " at offset ", next,
                                   with_lanes_ ? ", or others that have not come yet" : ""));
    }
  }
  Scatter(data, to, chunk.offset());
  return absl::OkStatus();
}

// Only a forward request that is not split, and has no lanes, has on_block.
void Download::ReportWholeTokens() {
  const Tensor &out = reply_.tensors[0], &lse = reply_.tensors[1];
  const int64_t heads = lse.spec().shape.back();
  const int64_t out_stride = heads * out.spec().shape.back() * SizeOf(out.spec().dtype);
  const int64_t lse_stride = heads * SizeOf(DType::kFloat32);
  const int64_t first = reported_tokens_;
  {
    const absl::MutexLock lock(&mutex_);
    reported_tokens_ = std::min(sinks_[0].received.prefix() / out_stride,
                                sinks_[1].received.prefix() / lse_stride);
  }
  const int64_t tokens = reported_tokens_ - first;
  if (tokens == 0) return;
  options_.on_block({first, tokens, out.data().subspan(first * out_stride, tokens * out_stride),
                     lse.data().subspan(first * lse_stride, tokens * lse_stride)});
}

}  // namespace attnd::client
