#include "server/store/hand_over.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/in_parallel.h"
#include "server/base/refusal.h"

namespace attnd {
namespace {

constexpr absl::Duration kPauseBetweenRounds = absl::Milliseconds(20);
constexpr absl::Duration kPauseAfterFailure = absl::Milliseconds(500);
constexpr absl::Duration kPatienceWithAppends = absl::Milliseconds(500);
constexpr int kCachesAtOnce = 8;
constexpr int kMostFailuresOfBases = 3;  // After these, each cache is stored whole.

absl::Status NoCopy() {
  return Refuse(reason::kCacheUnknown,
                "the cache is unknown: it has not been handed over, or its lease has run out");
}

}  // namespace

void HandOver::Start(absl::Duration time) {
  if (saved_.files() == nullptr) return;
  end_ = absl::Now() + time;
  bases_.emplace(*saved_.files(), saved_.caches().clock());
  rounds_.emplace(kPauseBetweenRounds, [this] {
    if (absl::Now() < end_ && !HandOverAll()) absl::SleepFor(kPauseAfterFailure);
  });
}

bool HandOver::HandOverAll() {
  std::map<uint64_t, std::vector<CacheStore::LiveCache>> families;
  for (CacheStore::LiveCache& live : saved_.caches().List()) {
    if (live.can_resume) families[live.cache->family()].push_back(std::move(live));
  }
  // Caches without relatives go first, since they need wait for no base.
  std::vector<CacheStore::LiveCache> alone;
  for (const auto& [family, members] : families) {
    if (members.size() == 1) alone.push_back(members.front());
  }
  bool all_stored = StoreCaches(alone);
  for (const auto& [family, members] : families) {
    if (members.size() == 1) continue;
    std::vector<std::shared_ptr<Cache>> caches;
    absl::Duration longest_lease;
    for (const CacheStore::LiveCache& live : members) {
      caches.push_back(live.cache);
      longest_lease = std::max(longest_lease, live.cache->lease());
    }
    const bool ready = bases_->Store(caches, end_ + longest_lease, stopping_).ok() ||
                       ++failures_of_bases_ > kMostFailuresOfBases;
    all_stored &= ready && StoreCaches(members);
  }
  return all_stored;
}

bool HandOver::StoreCaches(std::span<const CacheStore::LiveCache> caches) {
  std::atomic<bool> all_stored = true;
  const absl::Status finished =
      InParallel(std::ssize(caches), kCachesAtOnce, stopping_, [&](int64_t i) {
        if (!StoreCache(caches[i]).ok()) all_stored = false;
        return absl::OkStatus();
      });
  return finished.ok() && all_stored;
}

absl::Status HandOver::StoreCache(const CacheStore::LiveCache& live) {
  Cache& cache = *live.cache;
  if (!cache.Freeze(kPatienceWithAppends)) return absl::UnavailableError("an append is under way");
  absl::Cleanup thaw = [&] { cache.Thaw(); };
  const SavedContext saved = bases_->Describe(cache, cache.lease());
  const StoredVersion stored = {FolderOf(kHandOversFolder, cache.caller().identity, live.id),
                                saved.version, saved.expires_at};
  absl::Status written = saved_.files()->Write(stored.folder, saved, cache, "", stopping_);
  if (written.ok() && saved_.caches().End(live.id, CacheEnd::kHandedOver)) {
    std::move(thaw).Cancel();
    any_handed_over_ = true;
    return absl::OkStatus();
  }
  std::move(thaw).Invoke();
  // A write that failed may have taken effect. Or the cache was released or evicted meanwhile.
  saved_.files()->Delete({&stored, 1}).IgnoreError();
  return written;
}

absl::StatusOr<CacheStore::Named> HandOver::Resume(const Caller& caller, const std::string& id,
                                                   uint64_t sequence, const std::string& key,
                                                   const Cancellation& cancelled) {
  ContextFiles* const files = saved_.files();
  if (files == nullptr) return NoCopy();
  CacheStore& caches = saved_.caches();
  const auto make = [&]() -> absl::StatusOr<CacheStore::NewCache> {
    ATTND_ASSIGN_OR_RETURN(std::vector<StoredVersion> versions,
                           files->List(FolderOf(kHandOversFolder, caller.identity, id)));
    const std::vector<StoredVersion> current = CurrentVersions(versions);
    if (current.empty()) return NoCopy();
    ATTND_ASSIGN_OR_RETURN(const ContextFiles::Header header, files->ReadHeader(current.front()));
    const SavedContext& saved = header.saved;
    if (saved.history.applied_sequence < sequence) return NoCopy();
    ATTND_ASSIGN_OR_RETURN(
        std::shared_ptr<Cache> cache,
        saved_.Rebuild(saved, {caller, saved.lease, 0, /*claimed=*/key.empty()}, cancelled));
    cache->SetHistory(saved.history);
    ATTND_RETURN_IF_ERROR(files->Read(header, *cache, cancelled).status());
    metrics_.Count(CacheEvent::kResumed);
    // The copy stays until the client shows that it has heard of the new cache.
    const auto delete_copy = [&calls = saved_.calls(), files, versions = std::move(versions)] {
      calls.Add([files, versions] { files->Delete(versions).IgnoreError(); });
    };
    return CacheStore::NewCache{
        .cache = std::move(cache), .can_resume = true, .on_claim = delete_copy};
  };
  absl::StatusOr<CacheStore::Named> resumed = caches.Add(caller, key, make);
  // The store gives a bare NOT_FOUND for an object that has gone since it was listed.
  return absl::IsNotFound(resumed.status()) ? NoCopy() : resumed;
}

}  // namespace attnd
