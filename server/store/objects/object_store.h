// An ObjectStore keeps objects under keys, in a place that several servers may share. An object
// appears whole or not at all, and never changes. No call needs a lock or a conditional write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace attnd {

// An ObjectWriter writes one new object in parts. Destroying it before Commit() leaves nothing.
class ObjectWriter {
 public:
  // These are S3's limits. The last part may be smaller.
  static constexpr int64_t kLeastPartBytes = 5 << 20;
  static constexpr int64_t kMostParts = 10'000;

  virtual ~ObjectWriter() = default;

  // Writes the part with this index, which starts at `offset`. Threads may write different parts at
  // once.
  virtual absl::Status WritePart(int64_t index, int64_t offset,
                                 std::span<const std::byte> data) = 0;
  // Makes the object appear, and returns once it would survive a power cut. After a failure, the
  // object may have appeared all the same.
  virtual absl::Status Commit() = 0;
};

// A key is a relative path of letters, digits, '-' and '.'. A failure has the reason STORE_FAILED
// or STORE_FULL, unless a function says otherwise. A store is thread-safe, and its functions wait.
class ObjectStore {
 public:
  struct Object {
    std::string key;
    int64_t bytes = 0;
  };

  using KeyTest = absl::FunctionRef<bool(const std::string& key)>;
  // A failure ends the read.
  using BlockVisitor = absl::FunctionRef<absl::Status(std::span<std::byte> block)>;

  // Returns whether `url` has the form file:DIR or s3://BUCKET/PREFIX.
  static bool IsUrl(const std::string& url);
  // Opens the store at such a URL.
  static absl::StatusOr<std::unique_ptr<ObjectStore>> Open(const std::string& url);

  virtual ~ObjectStore() = default;

  // Returns the objects whose keys start with `folder`, which ends in '/', in the order of the
  // keys.
  virtual absl::StatusOr<std::vector<Object>> List(const std::string& folder) = 0;
  // Fills all of `to`. The failure is NOT_FOUND if there is no such object, and DATA_LOSS if it is
  // too short.
  virtual absl::Status Read(const std::string& key, int64_t offset, std::span<std::byte> to) = 0;
  // Reads as Read() does, and shows `visit` all of `to`, in blocks of `block_bytes` and in order.
  // A store may show each block as soon as it has come, while it is still in the CPU's cache.
  virtual absl::Status ReadBlocks(const std::string& key, int64_t offset, std::span<std::byte> to,
                                  int64_t block_bytes, BlockVisitor visit);
  // Starts an object of `parts` parts, under a key that has never been used.
  virtual absl::StatusOr<std::unique_ptr<ObjectWriter>> Write(const std::string& key,
                                                              int64_t parts) = 0;
  // Returns once the object is durably gone. It is no failure if there was none.
  virtual absl::Status Delete(const std::string& key) = 0;
  // Frees the space of each unfinished object whose key is `abandoned`. The Commit() of its writer
  // then fails.
  virtual absl::Status AbandonWrites(KeyTest abandoned) = 0;

 protected:
  static absl::Status ForEachBlock(std::span<std::byte> bytes, int64_t block_bytes,
                                   BlockVisitor visit);
};

}  // namespace attnd
