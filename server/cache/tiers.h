// Tiers makes room on a full device. It has two means, and takes the least recently used first:
//
// 1. It moves a layer that no step is using to the host tier.
// 2. It drops a saved context that is also in the store, unless a live cache shares all of it.
//
// Caches that began with the same page count as recently used as the latest of them, since moving
// only some of them would free little.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/task_queue.h"
#include "server/cache/cache.h"
#include "server/cache/pages/obstacle.h"
#include "server/cache/snapshots.h"

namespace attnd {

// Thread-safe.
class Tiers {
 public:
  struct Options {
    bool has_host_tier = false;
    std::function<std::vector<std::shared_ptr<Cache>>()> live_caches;
    std::function<void(Tier to, int64_t bytes)> on_move;
  };

  // An attempt of a step names its layer here, so that the layer comes to its device and stays.
  struct NeededLayer {
    std::shared_ptr<Cache> cache;
    int64_t layer = 0;
    bool whole_cache = false;  // None of its other layers may leave either.
  };
  using Attempt = absl::FunctionRef<absl::Status(NeededLayer&)>;

  // `snapshots` outlives this.
  Tiers(Options options, Snapshots& snapshots)
      : options_(std::move(options)), snapshots_(snapshots) {}

  // Returns whether Overcome() might get past this failure.
  bool MayOvercome(const absl::Status& failure) const;

  // Makes `attempt` again and again, and removes its obstacle each time. Returns the first status
  // that has no obstacle, or whose obstacle stays. It waits for copies and hand-overs, and briefly
  // for running steps. Attempts that make room take turns, so an attempt must not wait itself.
  absl::Status Overcome(const Caller& caller, const Cancellation& cancelled, Attempt attempt)
      ABSL_LOCKS_EXCLUDED(turn_);

  // Does the same for an attempt that is no step, and has a result.
  template <typename T>
  absl::StatusOr<T> Overcome(const Caller& caller, const Cancellation& cancelled,
                             absl::FunctionRef<absl::StatusOr<T>()> attempt) {
    absl::StatusOr<T> result;
    ATTND_RETURN_IF_ERROR(Overcome(caller, cancelled, [&](NeededLayer&) {
      result = attempt();
      return result.status();
    }));
    return result;
  }

 private:
  struct Holder;
  enum class Progress { kMade, kPossibleLater, kNone };
  using Filter = absl::FunctionRef<bool(const Cache&)>;

  // Makes attempts and room, and leaves the last failure or success in `status`. Returns false if
  // more room may come when running steps end.
  bool MakeRoomFor(const Caller& caller, Attempt attempt, const Cancellation& cancelled,
                   absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  // Returns all that hold pages, the least recently used first.
  std::vector<Holder> Holders() const;
  absl::Status Restore(const NeededLayer& needed);
  // A model's next steps need the layers after this one. This brings back those that fit into the
  // pool's spare room.
  void RestoreAhead(const NeededLayer& needed, const Cancellation& cancelled) const;
  absl::Status RestoreLayer(Cache& cache, size_t layer) const;
  // These two take the first of `holders` that passes the filter, and that has something to give
  // up.
  absl::StatusOr<Progress> EvictOneLayer(const std::string& device, const NeededLayer& needed,
                                         const std::vector<Holder>& holders,
                                         Filter may_take_from) const;
  bool DropOneSnapshot(const Obstacle& obstacle, const std::vector<Holder>& holders,
                       Filter may_take_from, bool even_if_shared);

  const Options options_;
  Snapshots& snapshots_;
  absl::Mutex turn_;
};

}  // namespace attnd
