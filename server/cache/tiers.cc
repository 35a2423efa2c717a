#include "server/cache/tiers.h"

#include <algorithm>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>

#include "absl/time/clock.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/in_parallel.h"

namespace attnd {
namespace {

using Kind = Obstacle::Kind;

// A call waits this long for running steps to give up their layers, and is then refused.
constexpr absl::Duration kPatienceWithSteps = absl::Seconds(2);
constexpr absl::Duration kPause = absl::Milliseconds(2);
// Other calls that need room wait for as long as this many bytes take to copy.
constexpr int64_t kMostBytesAhead = 1 << 30;

int64_t BytesOfLayer(const Cache& cache, size_t index, const Layer& layer) {
  const SlabLayout& layout = cache.account().layout();
  return layout.SlabsOf(index, layer.held_pages()) * layout.slab_bytes();
}

}  // namespace

// A live cache, or the cache of a snapshot. It keeps neither alive.
struct Tiers::Holder {
  std::weak_ptr<Cache> cache;
  uint64_t family = 0;
  absl::Time last_work;
  absl::Time last_work_of_family;
  std::optional<std::string> snapshot_key;
};

bool Tiers::MayOvercome(const absl::Status& failure) const {
  const std::optional<Obstacle> obstacle = ObstacleOf(failure);
  if (!obstacle) return false;
  if (obstacle->kind == Kind::kInHostMemory || obstacle->kind == Kind::kHandingOver) return true;
  return snapshots_.size() > 0 || (obstacle->kind == Kind::kDeviceFull && options_.has_host_tier);
}

absl::Status Tiers::Overcome(const Caller& caller, const Cancellation& cancelled, Attempt attempt) {
  const absl::Time give_up_at = absl::Now() + kPatienceWithSteps;
  for (;; absl::SleepFor(kPause)) {
    NeededLayer needed;
    absl::Status status = attempt(needed);
    if (!MayOvercome(status) || cancelled) return status;
    if (ObstacleOf(status)->kind == Kind::kHandingOver) continue;
    const absl::MutexLock lock(&turn_);
    if (!MakeRoomFor(caller, attempt, cancelled, status) && absl::Now() < give_up_at) continue;
    if (const auto left = ObstacleOf(status); !left || left->kind != Kind::kHandingOver)
      return status;
  }
}

bool Tiers::MakeRoomFor(const Caller& caller, Attempt attempt, const Cancellation& cancelled,
                        absl::Status& status) {
  for (std::vector<Holder> holders;;) {
    NeededLayer needed;
    status = attempt(needed);
    std::optional<Obstacle> obstacle = ObstacleOf(status);
    if (!obstacle || obstacle->kind == Kind::kHandingOver || cancelled) return true;
    const bool comes_back = obstacle->kind == Kind::kInHostMemory;
    if (comes_back) {
      status = Restore(needed);
      if (status.ok()) {
        RestoreAhead(needed, cancelled);
        continue;
      }
      obstacle = ObstacleOf(status);
      if (!obstacle) return true;
    }
    if (holders.empty()) holders = Holders();
    const auto may_take_from = [&](const Cache& cache) {
      return !(needed.whole_cache && &cache == needed.cache.get()) &&
             (!obstacle->own_limit || cache.caller().identity == caller.identity);
    };
    absl::StatusOr<Progress> progress = Progress::kNone;
    if (obstacle->kind == Kind::kDeviceFull && options_.has_host_tier) {
      progress = EvictOneLayer(obstacle->device, needed, holders, may_take_from);
    }
    if (!progress.ok()) {
      status = progress.status();
      return true;
    }
    if (*progress == Progress::kMade) continue;
    if (DropOneSnapshot(*obstacle, holders, may_take_from, /*even_if_shared=*/false)) continue;
    if (*progress == Progress::kPossibleLater) return false;
    // A shared snapshot may hold the twins of its forks' pages. That room goes to a layer that has
    // to come back, but not to new pages.
    if (!comes_back || !DropOneSnapshot(*obstacle, holders, may_take_from, /*even_if_shared=*/true))
      return true;
  }
}

std::vector<Tiers::Holder> Tiers::Holders() const {
  std::vector<Holder> holders;
  std::unordered_map<uint64_t, absl::Time> last_work_of_family;
  const auto add = [&](const std::shared_ptr<Cache>& cache, std::optional<std::string> key) {
    const Holder& holder = holders.emplace_back(
        Holder{cache, cache->family(), cache->last_work(), {}, std::move(key)});
    absl::Time& last_work = last_work_of_family[holder.family];
    last_work = std::max(last_work, holder.last_work);
  };
  for (const std::shared_ptr<Cache>& cache : options_.live_caches()) add(cache, std::nullopt);
  for (const auto& [key, snapshot] : snapshots_.All()) add(snapshot->cache, key);
  for (Holder& holder : holders) {
    holder.last_work_of_family =
        holder.family == 0 ? holder.last_work : last_work_of_family[holder.family];
  }
  std::ranges::sort(holders, {}, [](const Holder& holder) {
    return std::pair(holder.last_work_of_family, holder.last_work);
  });
  return holders;
}

absl::Status Tiers::Restore(const NeededLayer& needed) {
  Cache& cache = *needed.cache;
  const int64_t bytes = BytesOfLayer(cache, needed.layer, cache.keys(needed.layer).layer());
  const PoolUsage pool = cache.account().pool().usage();
  const int64_t left = pool.capacity_bytes - pool.used_bytes - bytes;
  // The cache's next layer will need room too. That room is made now, since a device copies in both
  // directions at once.
  TaskQueue beside(1);
  if (0 <= left && left < bytes && cache.usage().host_bytes > bytes) {
    beside.Add([&] {
      const auto is_another = [&](const Cache& each) { return &each != &cache; };
      EvictOneLayer(cache.device().name(), needed, Holders(), is_another).IgnoreError();
    });
  }
  return RestoreLayer(cache, needed.layer);
}

void Tiers::RestoreAhead(const NeededLayer& needed, const Cancellation& cancelled) const {
  Cache& cache = *needed.cache;
  std::vector<size_t> layers;
  const int64_t spare = cache.account().pool().spare_bytes();
  int64_t total = 0;
  for (size_t i = needed.layer + 1; i < cache.spec().layers.size(); ++i) {
    const Layer layer = cache.keys(i).layer();
    if (layer.tier() == Tier::kDevice) continue;
    const int64_t bytes = BytesOfLayer(cache, i, layer);
    total += bytes;
    // Room for one more stays free, so that Restore() can make the room for the next beside it.
    if (total > kMostBytesAhead || total + bytes > spare) break;
    layers.push_back(i);
  }
  // One thread's copies run while the other takes and frees pages. After a failure, each layer
  // comes back when a step needs it.
  InParallel(std::ssize(layers), /*threads=*/2, cancelled, [&](int64_t i) {
    return RestoreLayer(cache, layers[i]);
  }).IgnoreError();
}

absl::Status Tiers::RestoreLayer(Cache& cache, size_t layer) const {
  int64_t copied = 0;
  absl::Status status = cache.RestoreLayer(layer, copied);
  options_.on_move(Tier::kDevice, copied);
  return status;
}

absl::StatusOr<Tiers::Progress> Tiers::EvictOneLayer(const std::string& device,
                                                     const NeededLayer& needed,
                                                     const std::vector<Holder>& holders,
                                                     Filter may_take_from) const {
  Progress progress = Progress::kNone;
  for (const Holder& holder : holders) {
    const std::shared_ptr<Cache> cache = holder.cache.lock();
    if (!cache || !may_take_from(*cache) || cache->device().name() != device) continue;
    int64_t copied = 0;
    ATTND_ASSIGN_OR_RETURN(const Cache::Eviction eviction,
                           cache->EvictLayer(cache == needed.cache ? needed.layer : -1, copied));
    if (copied > 0) options_.on_move(Tier::kHost, copied);
    if (eviction == Cache::Eviction::kDone) return Progress::kMade;
    if (eviction == Cache::Eviction::kInUse) progress = Progress::kPossibleLater;
  }
  return progress;
}

bool Tiers::DropOneSnapshot(const Obstacle& obstacle, const std::vector<Holder>& holders,
                            Filter may_take_from, bool even_if_shared) {
  for (const Holder& holder : holders) {
    if (!holder.snapshot_key) continue;
    const std::shared_ptr<const Snapshot> snapshot = snapshots_.Find(*holder.snapshot_key);
    if (!snapshot || !snapshot->saved.durable || !may_take_from(*snapshot->cache)) continue;
    // A context on another device helps only by leaving room in the host tier.
    if (obstacle.kind == Kind::kDeviceFull && snapshot->cache->device().name() != obstacle.device &&
        snapshot->cache->usage().host_bytes == 0) {
      continue;
    }
    const auto uses_it = [&](const Holder& other) {
      if (other.snapshot_key || other.family != holder.family) return false;
      const std::shared_ptr<Cache> live = other.cache.lock();
      return live && live->HoldsEndOf(*snapshot->cache);
    };
    if (!even_if_shared && std::ranges::any_of(holders, uses_it)) continue;
    snapshots_.Remove(*holder.snapshot_key, *snapshot);
    return true;
  }
  return false;
}

}  // namespace attnd
