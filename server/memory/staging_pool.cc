#include "server/memory/staging_pool.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/functional/function_ref.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/kernels/streaming_copy.h"

namespace attnd {
namespace {

// The device fetches one piece while the host stages the next.
constexpr int64_t kUploadPieceBytes = 256 << 10;

// Cuts the copies into pieces and gives each a place in the buffer; a pinned one goes whole, and
// with none. Calls `drain` whenever the buffer is full, and at the end, even after a failure.
absl::Status ThroughBuffer(std::span<std::byte> buffer, std::span<const Copy> copies,
                           int64_t max_piece_bytes,
                           absl::FunctionRef<absl::Status(const Copy&, std::byte* place)> start,
                           absl::FunctionRef<absl::Status()> drain) {
  int64_t used = 0;
  for (const Copy& copy : copies) {
    for (int64_t done = 0; done < copy.bytes;) {
      if (used == std::ssize(buffer)) {
        ATTND_RETURN_IF_ERROR(drain());
        used = 0;
      }
      const int64_t room =
          copy.pinned ? copy.bytes : std::min(std::ssize(buffer) - used, max_piece_bytes);
      const Copy piece = {.to = static_cast<std::byte*>(copy.to) + done,
                          .from = static_cast<const std::byte*>(copy.from) + done,
                          .bytes = std::min(copy.bytes - done, room),
                          .pinned = copy.pinned};
      if (absl::Status status = start(piece, copy.pinned ? nullptr : buffer.data() + used);
          !status.ok()) {
        status.Update(drain());
        return status;
      }
      done += piece.bytes;
      used += copy.pinned ? 0 : piece.bytes;
    }
  }
  return drain();
}

// A tensor arrives in many small slices, which become one copy once they are staged.
absl::Status UploadOn(StagingLane& lane, std::span<const Copy> copies) {
  Copy staged;
  const auto flush = [&] {
    return staged.bytes > 0 ? lane.StartUpload(std::exchange(staged, {})) : absl::OkStatus();
  };
  const auto start = [&](const Copy& piece, std::byte* place) {
    if (piece.pinned) return lane.StartUpload(piece);
    if (!staged.Precedes(piece)) ATTND_RETURN_IF_ERROR(flush());
    if (staged.bytes == 0) staged = {.to = piece.to, .from = place, .pinned = true};
    StreamingCopier().Copy(place, piece.from, piece.bytes);
    staged.bytes += piece.bytes;
    return staged.bytes >= kUploadPieceBytes ? flush() : absl::OkStatus();
  };
  const auto drain = [&] {
    absl::Status status = flush();
    status.Update(lane.Wait());
    return status;
  };
  return ThroughBuffer(lane.buffer(), copies, kUploadPieceBytes, start, drain);
}

absl::Status DownloadOn(StagingLane& lane, std::span<const Copy> copies) {
  std::vector<Copy> staged;
  const auto start = [&](const Copy& piece, std::byte* place) {
    if (piece.pinned) return lane.StartDownload(piece);
    staged.push_back({piece.to, place, piece.bytes});
    return lane.StartDownload({place, piece.from, piece.bytes, /*pinned=*/true});
  };
  const auto drain = [&] {
    ATTND_RETURN_IF_ERROR(lane.Wait());
    for (const Copy& piece : staged) std::memcpy(piece.to, piece.from, piece.bytes);
    staged.clear();
    return absl::OkStatus();
  };
  return ThroughBuffer(lane.buffer(), copies, std::ssize(lane.buffer()), start, drain);
}

}  // namespace

StagingPool::StagingPool(std::vector<std::unique_ptr<StagingLane>> lanes)
    : idle_(std::move(lanes)) {
  for (const auto& lane : idle_) usage_.capacity_bytes += std::ssize(lane->buffer());
}

absl::Status StagingPool::Upload(std::span<const Copy> copies) {
  return OnIdleLane(UploadOn, copies);
}

absl::Status StagingPool::Download(std::span<const Copy> copies) {
  return OnIdleLane(DownloadOn, copies);
}

PoolUsage StagingPool::usage() const {
  const absl::MutexLock lock(&mutex_);
  return usage_;
}

absl::Status StagingPool::OnIdleLane(Transfer transfer, std::span<const Copy> copies) {
  std::unique_ptr<StagingLane> lane;
  {
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &StagingPool::HasIdleLane));
    lane = std::move(idle_.back());
    idle_.pop_back();
    usage_.used_bytes += std::ssize(lane->buffer());
    usage_.peak_bytes = std::max(usage_.peak_bytes, usage_.used_bytes);
  }
  absl::Status status = transfer(*lane, copies);
  const absl::MutexLock lock(&mutex_);
  usage_.used_bytes -= std::ssize(lane->buffer());
  idle_.push_back(std::move(lane));
  return status;
}

}  // namespace attnd
