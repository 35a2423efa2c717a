// The HostTier is pinned host memory for the pages that don't fit on their devices.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "attnd/kernels/status_macros.h"
#include "server/memory/arena.h"
#include "server/memory/mapping.h"

namespace attnd {

// All devices share one tier. Thread-safe.
class HostTier {
 public:
  static absl::StatusOr<std::unique_ptr<HostTier>> Create(int64_t bytes, const Pinner& pinner) {
    ATTND_ASSIGN_OR_RETURN(Mapping memory, Mapping::ForPinning(bytes, "--host-cache-bytes"));
    ATTND_ASSIGN_OR_RETURN(Pin pin, pinner(memory.span()));
    return std::unique_ptr<HostTier>(new HostTier(std::move(memory), std::move(pin)));
  }

  Arena& arena() { return arena_; }
  std::byte* data() const { return memory_.span().data(); }
  PoolUsage usage() const { return arena_.usage(); }

  // Notes that a layer of `bytes` is about to come here.
  void NoteLayer(int64_t bytes) {
    largest_layer_ = usage().used_bytes == 0 ? bytes : std::max<int64_t>(largest_layer_, bytes);
  }

  // Returns the size of the largest layer that may have to come back, or 0 if the tier is empty.
  int64_t largest_layer() const { return usage().used_bytes == 0 ? 0 : largest_layer_.load(); }

 private:
  HostTier(Mapping memory, Pin pin)
      : memory_(std::move(memory)),
        pin_(std::move(pin)),
        arena_("host_cache", std::ssize(memory_.span())) {}

  const Mapping memory_;
  const Pin pin_;
  Arena arena_;
  std::atomic<int64_t> largest_layer_ = 0;  // Since the tier was last empty.
};

}  // namespace attnd
