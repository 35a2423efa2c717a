// PieceBuffers lends pinned buffers to the threads that move contexts between a device and a store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnd/kernels/status_macros.h"
#include "server/memory/mapping.h"

namespace attnd {

// The number of buffers bounds the memory of all saves and loads together. Thread-safe.
class PieceBuffers {
 public:
  static constexpr int64_t kBytes = 8 << 20;
  static constexpr int kCount = 16;

  static absl::StatusOr<std::unique_ptr<PieceBuffers>> Create(const Pinner& pinner) {
    ATTND_ASSIGN_OR_RETURN(Mapping memory,
                           Mapping::ForPinning(kCount * kBytes, "the store's buffers"));
    ATTND_ASSIGN_OR_RETURN(Pin pin, pinner(memory.span()));
    return std::unique_ptr<PieceBuffers>(new PieceBuffers(std::move(memory), std::move(pin)));
  }

  // Waits for a buffer of kBytes. It comes back when the result is destroyed.
  std::shared_ptr<std::byte> Borrow() ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &PieceBuffers::HasIdle));
    std::byte* const buffer = idle_.back();
    idle_.pop_back();
    return {buffer, [this](std::byte* returned) {
              const absl::MutexLock relock(&mutex_);
              idle_.push_back(returned);
            }};
  }

 private:
  PieceBuffers(Mapping memory, Pin pin) : memory_(std::move(memory)), pin_(std::move(pin)) {
    for (int i = 0; i < kCount; ++i) idle_.push_back(memory_.span().data() + i * kBytes);
  }

  bool HasIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !idle_.empty(); }

  const Mapping memory_;
  const Pin pin_;
  absl::Mutex mutex_;
  std::vector<std::byte*> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd
