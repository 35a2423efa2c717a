#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/cache/pages/layer.h"

namespace attnd {

// KeptKeys shows each part of a layer's pages as a dense tensor, which leaves out the tokens that a
// window has freed. It keeps the layer's pages alive, in whichever tier they lie. Thread-safe.
class KeptKeys {
 public:
  KeptKeys(Layer layer, const PageFormat& format, Device& device)
      : layer_(std::move(layer)), format_(format), device_(device) {}

  const Layer& layer() const { return layer_; }

  // `offset` counts the bytes of the part's dense tensor. `pinned` is as in Copy.
  absl::Status Read(PagePart part, int64_t offset, std::span<std::byte> to, bool pinned) const;
  // Reads whole rows of k or v as the steps see them, in the cache's dtype. `first_row` counts the
  // rows of the dense tensor.
  absl::Status ReadValues(Role role, int64_t first_row, std::span<std::byte> to, bool pinned) const;

  // The next two fill a layer that no step can see yet.
  absl::Status Write(PagePart part, int64_t offset, std::span<const std::byte> from,
                     bool pinned) const;
  // Writes zeros to the freed rows of the pages that are still there. A kernel reads those rows,
  // and a NaN in one would reach the result although its weight is 0.
  absl::Status ClearFreedRows() const;

 private:
  // Returns where the bytes of the dense tensor lie in the pages.
  std::vector<std::span<std::byte>> Locate(PagePart part, int64_t offset, int64_t bytes) const;

  const Layer layer_;
  const PageFormat format_;
  Device& device_;
};

}  // namespace attnd
