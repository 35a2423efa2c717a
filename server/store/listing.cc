#include "server/store/listing.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/in_parallel.h"
#include "server/base/refusal.h"

namespace attnd {
namespace {

constexpr size_t kPageEntries = 500;
constexpr int kHeadersAtOnce = 8;
// A saved context's handle is its folder. Those sort before the handles of live caches.
constexpr char kLivePrefix[] = "live/";

void AddUsage(const Cache& cache, const Clock& clock, ListedCache& to) {
  const Cache::Usage usage = cache.usage();
  to.tokens = std::ranges::max(usage.lengths);
  to.device_bytes = usage.resident_bytes - usage.host_bytes;
  to.host_bytes = usage.host_bytes;
  to.device = cache.device().name();
  to.idle_time = clock.Now() - cache.last_work();
}

// Leaves the entry without a handle if the context has been deleted meanwhile.
// NOLINTNEXTLINE(misc-no-recursion): only a replacement at that very moment makes it go deeper.
absl::Status DescribeStored(SavedContexts& saved, const StoredVersion& stored, ListedCache& to) {
  absl::StatusOr<SavedContext> context = saved.Describe(stored);
  if (absl::IsNotFound(context.status())) {
    ATTND_ASSIGN_OR_RETURN(const std::vector<StoredVersion> now, saved.List(stored.folder));
    const bool replaced = !now.empty() && now.front().version != stored.version;
    return replaced ? DescribeStored(saved, now.front(), to) : absl::OkStatus();
  }
  to.handle = stored.folder;
  to.stored_bytes = saved.files() != nullptr ? stored.bytes : 0;
  to.damaged = absl::IsDataLoss(context.status()) || absl::IsUnimplemented(context.status());
  if (to.damaged) return absl::OkStatus();
  ATTND_ASSIGN_OR_RETURN(to.saved, std::move(context));
  to.tenant = to.saved->tenant;
  to.tokens = std::ranges::max(to.saved->layers, {}, &LayerState::length).length;
  to.idle_time = absl::Now() - to.saved->saved_at;
  if (const auto resident = saved.InMemory(stored)) {
    AddUsage(*resident->cache, saved.caches().clock(), to);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ListingPage> ListCaches(SavedContexts& saved, const Caller& caller,
                                       const ListingRequest& request,
                                       const Cancellation& cancelled) {
  ATTND_ASSIGN_OR_RETURN(
      std::vector<StoredVersion> stored,
      saved.List(request.all_tenants ? kContextsFolder
                                     : TenantFolder(kContextsFolder, caller.identity)));
  std::erase_if(stored,
                [&](const StoredVersion& each) { return each.folder <= request.after_handle; });
  ListingPage page;
  page.entries.resize(std::min(stored.size(), kPageEntries));
  ATTND_RETURN_IF_ERROR(
      InParallel(std::ssize(page.entries), kHeadersAtOnce, cancelled,
                 [&](int64_t i) { return DescribeStored(saved, stored[i], page.entries[i]); }));
  std::erase_if(page.entries, [](const ListedCache& entry) { return entry.handle.empty(); });
  if (stored.size() > kPageEntries) page.last_handle = stored[kPageEntries - 1].folder;
  if (stored.size() > kPageEntries || !request.live_too) return page;

  std::vector<CacheStore::LiveCache> live = saved.caches().List();
  std::erase_if(live, [&](const CacheStore::LiveCache& each) {
    return kLivePrefix + each.handle <= request.after_handle ||
           !(request.all_tenants || each.cache->caller().identity == caller.identity);
  });
  std::ranges::sort(live, {}, &CacheStore::LiveCache::handle);
  for (size_t i = 0; i < std::min(live.size(), kPageEntries); ++i) {
    page.entries.push_back(
        {.handle = kLivePrefix + live[i].handle, .tenant = live[i].cache->caller().name});
    AddUsage(*live[i].cache, saved.caches().clock(), page.entries.back());
  }
  if (live.size() > kPageEntries) page.last_handle = page.entries.back().handle;
  return page;
}

absl::Status EvictCache(SavedContexts& saved, const std::string& handle, bool delete_stored) {
  CacheStore& caches = saved.caches();
  if (handle.starts_with(kLivePrefix)) {
    for (const CacheStore::LiveCache& live : caches.List()) {
      if (kLivePrefix + live.handle != handle) continue;
      caches.End(live.id, CacheEnd::kEvicted);
      return absl::OkStatus();
    }
    return Refuse(reason::kCacheUnknown,
                  "the cache is unknown: it has ended, or is another replica's");
  }
  // The handle is the caller's text, so it must have a folder's exact form before it names one.
  const auto form = StoredVersion::Parse({StoredVersion{handle, NextVersion("")}.key()});
  if (!form || form->folder != handle || !handle.starts_with(kContextsFolder)) {
    return absl::InvalidArgumentError(
        "handle: got another text, expected a handle from ListCaches");
  }
  ATTND_ASSIGN_OR_RETURN(const std::vector<StoredVersion> current, saved.List(handle));
  if (const auto resident = caches.snapshots().Find(handle))
    caches.snapshots().Remove(handle, *resident);
  if (current.empty()) return Refuse(reason::kSavedNotFound, "handle: nothing is saved under it");
  return delete_stored ? saved.Delete(handle).status() : absl::OkStatus();
}

}  // namespace attnd
