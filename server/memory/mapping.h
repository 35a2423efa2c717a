// Host memory that is mapped, and perhaps pinned.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace attnd {

// A Pin keeps host memory pinned for as long as it lives. It is null if the device has no use for
// pinning.
using Pin = std::shared_ptr<void>;
using Pinner = std::function<absl::StatusOr<Pin>(std::span<std::byte>)>;

// A Mapping owns memory from mmap(), and unmaps it when destroyed.
class Mapping {
 public:
  // Maps memory that costs nothing until it is written. `purpose` appears in the error message.
  static absl::StatusOr<Mapping> Private(size_t bytes, const char* purpose) {
    return Make(bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, purpose);
  }
  // Maps memory that will be pinned. It asks for huge pages, which are far quicker to pin, and
  // quicker for a CPU or a device to copy.
  static absl::StatusOr<Mapping> ForPinning(size_t bytes, const char* purpose) {
    absl::StatusOr<Mapping> mapping = Private(bytes, purpose);
    if (mapping.ok()) madvise(mapping->data_.get(), bytes, MADV_HUGEPAGE);
    return mapping;
  }
  static absl::StatusOr<Mapping> Shared(int file, size_t bytes, const char* purpose) {
    return Make(bytes, MAP_SHARED, file, purpose);
  }

  std::span<std::byte> span() const { return {data_.get(), data_.get_deleter().bytes}; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const { munmap(data, bytes); }
  };

  Mapping(void* data, size_t bytes) : data_(static_cast<std::byte*>(data), Unmap{bytes}) {}

  static absl::StatusOr<Mapping> Make(size_t bytes, int flags, int file, const char* purpose) {
    void* const data =
        bytes > 0 ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0) : nullptr;
    if (data != MAP_FAILED) return Mapping(data, bytes);
    return absl::ErrnoToStatus(errno, absl::StrCat("mapping ", bytes, " bytes for ", purpose));
  }

  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace attnd
