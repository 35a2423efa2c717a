#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "attnd/kernels/status_macros.h"
#include "server/memory/arena.h"
#include "server/memory/mapping.h"

namespace attnd {

// A ReplyPool holds pinned buffers. A device writes an output into one, and gRPC sends it from
// there. A slow client keeps its buffer for long, so Take() never waits for one. The pool is
// thread-safe, and lives until its last buffer is gone.
class ReplyPool : public std::enable_shared_from_this<ReplyPool> {
 public:
  struct Buffer {
    std::shared_ptr<ReplyPool> pool;
    Arena::Block block;

    std::byte* data() const { return pool->memory_.span().data() + block.offset(); }
  };

  static absl::StatusOr<std::shared_ptr<ReplyPool>> Create(int64_t bytes, const Pinner& pinner) {
    ATTND_ASSIGN_OR_RETURN(Mapping memory, Mapping::ForPinning(bytes, "replies"));
    ATTND_ASSIGN_OR_RETURN(Pin pin, pinner(memory.span()));
    return std::shared_ptr<ReplyPool>(new ReplyPool(std::move(memory), std::move(pin)));
  }

  // Returns null if there is no room.
  std::unique_ptr<Buffer> Take(int64_t bytes) {
    std::optional<Arena::Block> block = arena_.Allocate(bytes);
    if (!block) return nullptr;
    return std::make_unique<Buffer>(Buffer{shared_from_this(), *std::move(block)});
  }

  PoolUsage usage() const { return arena_.usage(); }

 private:
  ReplyPool(Mapping memory, Pin pin)
      : memory_(std::move(memory)),
        pin_(std::move(pin)),
        arena_("replies", std::ssize(memory_.span())) {}

  const Mapping memory_;
  const Pin pin_;
  Arena arena_;
};

}  // namespace attnd
