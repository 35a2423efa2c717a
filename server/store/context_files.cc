#include "server/store/context_files.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/available_cpus.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/in_parallel.h"
#include "server/base/log.h"
#include "server/base/refusal.h"
#include "server/store/checksum.h"

namespace attnd {
namespace {

constexpr int64_t kBlockBytes = ContextLayout::kBlockBytes;
constexpr int kLeastThreads = 4;  // They mostly wait for the store.
constexpr int64_t kUsualHeaderBytes = 32 << 10;

static_assert(PieceBuffers::kBytes % kBlockBytes == 0);
static_assert(PieceBuffers::kBytes >= ObjectWriter::kLeastPartBytes);

// Calls `visit(tensor, offset, bytes)` for each part of one tensor that lies in `piece`, which
// starts at `start` in the payload.
template <typename Visit>
absl::Status ForEachRun(const ContextLayout& layout, int64_t start, std::span<std::byte> piece,
                        Visit visit) {
  while (!piece.empty()) {
    const auto end = std::ranges::upper_bound(layout.starts, start);
    const int64_t bytes = std::min(std::ssize(piece), *end - start);
    ATTND_RETURN_IF_ERROR(
        visit(end - layout.starts.begin() - 1, start - end[-1], piece.first(bytes)));
    piece = piece.subspan(bytes);
    start += bytes;
  }
  return absl::OkStatus();
}

uint64_t ChecksumOf(const ContextLayout& layout, int64_t block, std::span<const std::byte> bytes) {
  return Checksum(bytes, layout.header_checksum + block);
}

// Returns how many bytes of the layer's part come before those that the file holds.
int64_t BorrowedBytes(const SavedContext& saved, size_t layer, PagePart part) {
  return saved.layers[layer].borrowed_tokens * saved.spec->format(layer).row_bytes(part);
}

std::span<std::byte> BytesOf(std::string& text) { return std::as_writable_bytes(std::span(text)); }

// Starts a write and drops it. A server that dies here leaves only what a sweep removes.
absl::Status TryStore(ObjectStore& store) {
  const StoredVersion trial = {FolderOf(kHandOversFolder, "", ""), NextVersion("")};
  ATTND_RETURN_IF_ERROR(store.List(trial.folder).status());
  return store.Write(trial.key(), /*parts=*/2).status();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ContextFiles>> ContextFiles::Open(const std::string& url,
                                                                 const Pinner& pinner,
                                                                 Metrics& metrics) {
  absl::StatusOr<std::unique_ptr<ObjectStore>> store = ObjectStore::Open(url);
  if (const absl::Status status = store.ok() ? TryStore(**store) : store.status(); !status.ok()) {
    return absl::Status(status.code(), absl::StrCat("--store ", url, ": ", status.message()));
  }
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<PieceBuffers> buffers, PieceBuffers::Create(pinner));
  return std::unique_ptr<ContextFiles>(
      new ContextFiles(*std::move(store), std::move(buffers), metrics));
}

ContextFiles::ContextFiles(std::unique_ptr<ObjectStore> store,
                           std::unique_ptr<PieceBuffers> buffers, Metrics& metrics)
    : store_(std::move(store)), buffers_(std::move(buffers)), metrics_(metrics) {}

absl::Status ContextFiles::InPieces(int64_t count, const Cancellation& cancelled,
                                    absl::FunctionRef<absl::Status(int64_t)> body) {
  static const int kThreads =
      std::clamp(AvailableCpus() * 3 / 4, kLeastThreads, PieceBuffers::kCount);
  absl::Status status = InParallel(count, std::max(2, kThreads / ++transfers_), cancelled, body);
  --transfers_;
  return status;
}

absl::Status ContextFiles::Report(const std::string& key, absl::Status status) {
  if (absl::IsDataLoss(status)) {
    status = Refuse(reason::kSavedDamaged, "the stored context is damaged: ", status.message());
    metrics_.Count(CacheEvent::kStoreDamaged);
  } else if (!status.ok() && ReasonOf(status) == reason::kStoreFull.name) {
    metrics_.Count(CacheEvent::kStoreFull);
  } else if (!status.ok() && ReasonOf(status) == reason::kStoreFailed.name) {
    metrics_.Count(CacheEvent::kStoreFailed);
  } else {
    return status;
  }
  const LogField fields[] = {{"key", key}, {"error", std::string(status.message())}};
  Log(LogLevel::kWarning, "a call on the store failed", fields);
  return status;
}

absl::StatusOr<std::vector<StoredVersion>> ContextFiles::List(const std::string& folder) {
  absl::StatusOr<std::vector<StoredVersion>> versions = ListVersions(*store_, folder);
  ATTND_RETURN_IF_ERROR(Report(folder, versions.status()));
  return versions;
}

absl::Status ContextFiles::Delete(std::span<const StoredVersion> versions) {
  for (const StoredVersion& stored : versions) {
    ATTND_RETURN_IF_ERROR(Report(stored.key(), store_->Delete(stored.key())));
    metrics_.Count(CacheEvent::kBytesReclaimed, stored.bytes);
  }
  return absl::OkStatus();
}

absl::Status ContextFiles::AbandonWrites(absl::Time time) {
  return Report("", store_->AbandonWrites([&](const std::string& key) {
    const std::optional<StoredVersion> stored = StoredVersion::Parse({key});
    return stored && stored->began() < time;
  }));
}

absl::Status ContextFiles::Write(const std::string& folder, const SavedContext& saved,
                                 const Cache& cache, const std::string& attachment,
                                 const Cancellation& cancelled) {
  const std::string key = StoredVersion{folder, saved.version, saved.expires_at}.key();
  return Report(key, WriteObject(key, saved, cache, attachment, cancelled));
}

// Each part is a piece of the payload. The first has the header too, and the last the checksums.
absl::Status ContextFiles::WriteObject(const std::string& key, const SavedContext& saved,
                                       const Cache& cache, const std::string& attachment,
                                       const Cancellation& cancelled) {
  std::string header;
  const ContextLayout layout = ContextLayout::Encode(saved, header);
  const int64_t piece_bytes = std::max(
      PieceBuffers::kBytes, CeilDiv(layout.blocks(), ObjectWriter::kMostParts) * kBlockBytes);
  const int64_t parts = std::max<int64_t>(1, CeilDiv(layout.payload_bytes(), piece_bytes));
  std::vector<uint64_t> checksums(layout.blocks());
  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> writer, store_->Write(key, parts));

  const auto write_part = [&](int64_t part) -> absl::Status {
    const int64_t start = part * piece_bytes;
    const int64_t bytes = std::min(piece_bytes, layout.payload_bytes() - start);
    const auto before = std::as_bytes(std::span(header.data(), part == 0 ? header.size() : 0));
    const auto after =
        std::as_bytes(std::span(checksums).first(part == parts - 1 ? layout.blocks() : 0));
    const size_t total = before.size() + bytes + after.size();
    const std::shared_ptr<std::byte> buffer = buffers_->Borrow();
    std::vector<std::byte> larger(total > PieceBuffers::kBytes ? total : 0);
    const std::span<std::byte> whole = larger.empty() ? std::span(buffer.get(), total) : larger;
    const std::span<std::byte> piece = whole.subspan(before.size(), bytes);
    ATTND_RETURN_IF_ERROR(ForEachRun(
        layout, start, piece, [&](int64_t tensor, int64_t offset, std::span<std::byte> to) {
          if (tensor == std::ssize(layout.tensors)) {
            std::memcpy(to.data(), attachment.data() + offset, to.size());
            return absl::OkStatus();
          }
          const auto [layer, held] = layout.tensors[tensor];
          return cache.keys(layer).Read(held, BorrowedBytes(saved, layer, held) + offset, to,
                                        larger.empty());
        }));
    for (int64_t at = 0; at < bytes; at += kBlockBytes) {
      const int64_t block = (start + at) / kBlockBytes;
      checksums[block] =
          ChecksumOf(layout, block, piece.subspan(at, std::min(kBlockBytes, bytes - at)));
    }
    std::ranges::copy(before, whole.begin());
    std::ranges::copy(after, whole.last(after.size()).begin());
    return writer->WritePart(part, part == 0 ? 0 : layout.header_bytes + start, whole);
  };
  ATTND_RETURN_IF_ERROR(InPieces(parts - 1, cancelled, write_part));
  ATTND_RETURN_IF_ERROR(write_part(parts - 1));
  if (cancelled) return absl::CancelledError();
  ATTND_RETURN_IF_ERROR(writer->Commit());
  metrics_.Count(CacheEvent::kBytesWritten, layout.file_bytes());
  return absl::OkStatus();
}

absl::StatusOr<ContextFiles::Header> ContextFiles::ReadHeader(const StoredVersion& stored) {
  Header header = {.key = stored.key()};
  ATTND_RETURN_IF_ERROR(Report(header.key, ReadHeaderInto(stored, header)));
  return header;
}

absl::Status ContextFiles::ReadHeaderInto(const StoredVersion& stored, Header& header) {
  std::string text(std::min(stored.bytes, kUsualHeaderBytes), '\0');
  ATTND_RETURN_IF_ERROR(store_->Read(header.key, 0, BytesOf(text)));
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, ContextLayout::HeaderBytes(text));
  const int64_t have = std::min(std::ssize(text), bytes);
  text.resize(bytes);
  ATTND_RETURN_IF_ERROR(store_->Read(header.key, have, BytesOf(text).subspan(have)));
  ATTND_ASSIGN_OR_RETURN(header.layout, ContextLayout::Decode(text, header.saved));
  if (header.saved.bytes != stored.bytes) {
    return absl::DataLossError(
        absl::StrCat("it has ", stored.bytes, " bytes, and its header says ", header.saved.bytes));
  }
  if (header.saved.version != stored.version) return absl::DataLossError("it is another save's");
  header.saved.expires_at = stored.expires_at;
  header.saved.durable = true;
  return absl::OkStatus();
}

absl::StatusOr<std::string> ContextFiles::Read(const Header& header, const Cache& cache,
                                               const Cancellation& cancelled) {
  std::string attachment(header.saved.attachment_bytes, '\0');
  ATTND_RETURN_IF_ERROR(Report(header.key, ReadPayload(header, cache, attachment, cancelled)));
  metrics_.Count(CacheEvent::kBytesRead, header.saved.bytes);
  return attachment;
}

absl::Status ContextFiles::ReadPayload(const Header& header, const Cache& cache,
                                       std::string& attachment, const Cancellation& cancelled) {
  const ContextLayout& layout = header.layout;
  const SavedContext& saved = header.saved;
  std::vector<uint64_t> checksums(layout.blocks());
  ATTND_RETURN_IF_ERROR(store_->Read(header.key, layout.header_bytes + layout.payload_bytes(),
                                     std::as_writable_bytes(std::span(checksums))));
  const auto read_piece = [&](int64_t index) -> absl::Status {
    const int64_t start = index * PieceBuffers::kBytes;
    const std::shared_ptr<std::byte> buffer = buffers_->Borrow();
    const std::span piece(buffer.get(),
                          std::min(PieceBuffers::kBytes, layout.payload_bytes() - start));
    int64_t block = start / kBlockBytes;
    const auto check = [&](std::span<std::byte> bytes) {
      if (ChecksumOf(layout, block, bytes) != checksums[block]) {
        return absl::DataLossError(absl::StrCat("the checksum of block ", block, " is wrong"));
      }
      ++block;
      return absl::OkStatus();
    };
    ATTND_RETURN_IF_ERROR(
        store_->ReadBlocks(header.key, layout.header_bytes + start, piece, kBlockBytes, check));
    return ForEachRun(
        layout, start, piece, [&](int64_t tensor, int64_t offset, std::span<std::byte> from) {
          if (tensor == std::ssize(layout.tensors)) {
            std::memcpy(attachment.data() + offset, from.data(), from.size());
            return absl::OkStatus();
          }
          const auto [layer, part] = layout.tensors[tensor];
          return cache.keys(layer).Write(part, BorrowedBytes(saved, layer, part) + offset, from,
                                         /*pinned=*/true);
        });
  };
  ATTND_RETURN_IF_ERROR(
      InPieces(CeilDiv(layout.payload_bytes(), PieceBuffers::kBytes), cancelled, read_piece));
  for (size_t i = 0; i < saved.layers.size(); ++i) {
    ATTND_RETURN_IF_ERROR(cache.keys(i).ClearFreedRows());
  }
  return absl::OkStatus();
}

}  // namespace attnd
