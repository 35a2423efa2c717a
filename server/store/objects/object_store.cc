#include "server/store/objects/object_store.h"

#include <algorithm>
#include <string_view>

#include "attnd/kernels/status_macros.h"
#include "server/store/objects/file_store.h"
#include "server/store/objects/s3_store.h"

namespace attnd {
namespace {

constexpr std::string_view kFileScheme = "file:";
constexpr std::string_view kS3Scheme = "s3://";

}  // namespace

bool ObjectStore::IsUrl(const std::string& url) {
  if (url.starts_with(kFileScheme)) return url.size() > kFileScheme.size();
  return url.starts_with(kS3Scheme) && IsS3Location(url.substr(kS3Scheme.size()));
}

absl::StatusOr<std::unique_ptr<ObjectStore>> ObjectStore::Open(const std::string& url) {
  return url.starts_with(kFileScheme) ? OpenFileStore(url.substr(kFileScheme.size()))
                                      : OpenS3Store(url.substr(kS3Scheme.size()));
}

absl::Status ObjectStore::ReadBlocks(const std::string& key, int64_t offset,
                                     std::span<std::byte> to, int64_t block_bytes,
                                     BlockVisitor visit) {
  ATTND_RETURN_IF_ERROR(Read(key, offset, to));
  return ForEachBlock(to, block_bytes, visit);
}

absl::Status ObjectStore::ForEachBlock(std::span<std::byte> bytes, int64_t block_bytes,
                                       BlockVisitor visit) {
  for (int64_t at = 0; at < std::ssize(bytes); at += block_bytes) {
    ATTND_RETURN_IF_ERROR(visit(bytes.subspan(at, std::min(block_bytes, std::ssize(bytes) - at))));
  }
  return absl::OkStatus();
}

}  // namespace attnd
