// Treats some columns of a row-major array as one sequence of bytes, without copying them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <type_traits>

namespace attnd::client {

// A view of `count` runs of `length` bytes each, whose starts lie `stride` bytes apart.
template <typename Byte>
class Runs {
 public:
  Runs() = default;
  Runs(std::span<Byte> whole)  // NOLINT(google-explicit-constructor)
      : Runs(whole.data(), 1, whole.size(), whole.size()) {}
  Runs(Byte* first, size_t count, size_t length, size_t stride)
      : first_(first),
        size_(count * length),
        length_(length == stride ? size_ : length),
        stride_(stride) {}

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  size_t run_length() const { return length_; }
  // Returns the first run. That is all of the bytes, unless there are gaps.
  std::span<Byte> front() const { return {first_, std::min(length_, size_)}; }

  // Calls `visit` with each span of the `bytes` that start at `offset`, in order. With `prefetch`,
  // it has the CPU fetch the spans ahead of time.
  template <typename Visit>
  void ForEach(size_t offset, size_t bytes, Visit visit, bool prefetch = true) const {
    if (bytes == 0) return;
    for (size_t run = offset / length_, skip = offset % length_; bytes > 0; ++run, skip = 0) {
      const std::span<Byte> piece(first_ + run * stride_ + skip, std::min(bytes, length_ - skip));
      if (prefetch) Prefetch(run);
      visit(piece);
      bytes -= piece.size();
    }
  }

  // Copies the `bytes` that start at `offset`, and returns the end of the copy.
  std::byte* CopyTo(std::byte* to, size_t offset, size_t bytes) const {
    ForEach(offset, bytes,
            [&](std::span<Byte> run) { to = std::copy_n(run.data(), run.size(), to); });
    return to;
  }

 private:
  // A CPU's own prefetching is poor at short runs that lie pages apart.
  void Prefetch(size_t run) const {
    constexpr size_t kBytesAhead = 4096, kLineBytes = 64;
    constexpr int kIntoL2 = 2;  // That cache can wait for more lines at once than the first can.
    if (length_ >= kBytesAhead || length_ == size_) return;
    const size_t later = run + kBytesAhead / length_;
    if (later * length_ >= size_) return;
    for (size_t at = 0; at < length_; at += kLineBytes) {
      __builtin_prefetch(first_ + later * stride_ + at, /*rw=*/!std::is_const_v<Byte>, kIntoL2);
    }
  }

  Byte* first_ = nullptr;
  size_t size_ = 0;
  size_t length_ = 0;
  size_t stride_ = 0;
};

using InputBytes = Runs<const std::byte>;
using OutputBytes = Runs<std::byte>;

}  // namespace attnd::client
