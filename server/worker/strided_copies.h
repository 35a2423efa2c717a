// A tensor's way into pages, or out of them, is a copy for each page. Starting such a copy takes
// longer than the copy does. But neighbouring pages lie at equal distances, so one call can start
// many of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "attnd/kernels/copy.h"
#include "server/worker/backend.h"

namespace attnd {

// Copies of one size that leave no gap on the host, and equal gaps on the device.
struct StridedCopies {
  // Fewer could be those of unrelated tensors, and one call can't span two allocations.
  static constexpr size_t kLeastCount = 8;
  static constexpr int64_t kLongestStride = 1 << 30;  // A GPU takes up to 2 GiB.

  // Returns as many of the first `copies` as are such. If too few are, the count is 1.
  static StridedCopies AtStartOf(Direction direction, std::span<const Copy> copies) {
    if (copies.size() < kLeastCount) return {};
    const auto distance = [](const void* from, const void* to) {
      return static_cast<int64_t>(reinterpret_cast<uintptr_t>(to) -
                                  reinterpret_cast<uintptr_t>(from));
    };
    const int64_t bytes = copies[0].bytes;
    StridedCopies rows = {.to_stride = distance(copies[0].to, copies[1].to),
                          .from_stride = distance(copies[0].from, copies[1].from)};
    const bool up = direction == Direction::kUpload;
    const int64_t on_host = up ? rows.from_stride : rows.to_stride;
    const int64_t on_device = up ? rows.to_stride : rows.from_stride;
    if (on_host != bytes || on_device <= bytes || on_device > kLongestStride) return {};
    for (; rows.count < copies.size(); ++rows.count) {
      const Copy &last = copies[rows.count - 1], &next = copies[rows.count];
      if (next.bytes != bytes || distance(last.to, next.to) != rows.to_stride ||
          distance(last.from, next.from) != rows.from_stride) {
        break;
      }
    }
    return rows.count >= kLeastCount ? rows : StridedCopies();
  }

  size_t count = 1;
  int64_t to_stride = 0;
  int64_t from_stride = 0;
};

}  // namespace attnd
