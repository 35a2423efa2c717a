#include "server/server.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/descriptor_reserve.h"
#include "server/base/log.h"
#include "server/metrics/status_page.h"
#include "server/worker/worker.h"

namespace attnd {
namespace {

constexpr absl::Duration kPauseBetweenLoads = absl::Seconds(5);
// This fits in what a drain leaves of the grace period.
constexpr absl::Duration kTimeForLastSpans = absl::Milliseconds(400);

// A second "cpu" becomes "cpu#2".
std::vector<std::string> UniqueNames(const std::vector<std::unique_ptr<Backend>>& backends) {
  std::map<std::string, int> seen;
  std::vector<std::string> names;
  for (const auto& backend : backends) {
    const std::string& name = backend->traits().name;
    const int count = ++seen[name];
    names.push_back(count == 1 ? name : absl::StrCat(name, "#", count));
  }
  return names;
}

CacheEvent EventOf(CacheEnd end) {
  switch (end) {
    case CacheEnd::kReleased:
      return CacheEvent::kReleased;
    case CacheEnd::kEvicted:
      return CacheEvent::kEvicted;
    case CacheEnd::kHandedOver:
      return CacheEvent::kHandedOver;
    case CacheEnd::kExpired:
      break;
  }
  return CacheEvent::kExpired;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Create(
    const Options& options, std::vector<std::unique_ptr<Backend>> backends) {
  const std::vector<std::string> names = UniqueNames(backends);
  std::unique_ptr<Server> server(new Server(options, names, std::move(backends)));
  ATTND_RETURN_IF_ERROR(server->Start(options));
  return server;
}

absl::Status Server::Start(const Options& options) {
  const Backend& backend = scheduler_.devices().front()->backend();
  const Pinner pinner = [&backend](std::span<std::byte> host) { return backend.PinMemory(host); };
  CacheStore::Options caches = {
      .tenant_quota = options.tenant_cache_bytes,
      .on_end = [this](CacheEnd end) { metrics_.Count(EventOf(end)); },
      .on_move =
          [this](Tier to, int64_t bytes) {
            metrics_.Count(
                to == Tier::kHost ? CacheEvent::kBytesToHost : CacheEvent::kBytesToDevice, bytes);
          }};
  if (options.host_cache_bytes > 0) {
    ATTND_ASSIGN_OR_RETURN(caches.host_tier, HostTier::Create(options.host_cache_bytes, pinner));
  }
  caches_ = std::make_unique<CacheStore>(std::move(caches), scheduler_, clock_);
  sweeper_.emplace(absl::Milliseconds(250), [this] { caches_->Sweep(); });
  MeasureLoads();
  load_meter_.emplace(kPauseBetweenLoads, [this] { MeasureLoads(); });

  std::unique_ptr<ContextFiles> files;
  if (!options.store.empty()) {
    ATTND_ASSIGN_OR_RETURN(files, ContextFiles::Open(options.store, pinner, metrics_));
  }
  SavedContexts& saved = saved_.emplace(options.saved, std::move(files), *caches_, metrics_);
  ATTND_ASSIGN_OR_RETURN(
      rpc_, RpcServer::Create(options.rpc, scheduler_, saved, hand_over_.emplace(saved, metrics_),
                              metrics_, reporter_, clock_));
  address_ = rpc_->address();
  return absl::OkStatus();
}

Server::Server(const Options& options, const std::vector<std::string>& names,
               std::vector<std::unique_ptr<Backend>> backends)
    : stuck_time_(options.stuck_time),
      shutdown_grace_(options.shutdown_grace),
      cache_drain_time_(options.cache_drain_time.value_or(shutdown_grace_ * 4 / 5)),
      has_store_(!options.store.empty()),
      metrics_(names, options.unusable_gpus),
      reporter_(options.reports, metrics_, clock_),
      scheduler_(MakeDevices(options, names, std::move(backends))),
      watchdog_(std::min(options.launch_timeout / 4, absl::Seconds(1)), [this] {
        for (const auto& device : scheduler_.devices()) device->batcher().CheckLaunches();
      }) {}

std::vector<std::unique_ptr<Device>> Server::MakeDevices(
    const Options& options, const std::vector<std::string>& names,
    std::vector<std::unique_ptr<Backend>> backends) {
  std::vector<std::unique_ptr<Device>> devices;
  for (std::unique_ptr<Backend>& backend : backends) {
    const std::string& name = names[devices.size()];
    const DeviceTraits& traits = backend->traits();
    Log(LogLevel::kInfo, absl::StrCat("device ", name, ": ", traits.description, "; ",
                                      backend->memory().size() >> 20, " MiB for requests, ",
                                      backend->cache_memory().size() >> 20, " MiB for caches"));
    std::vector<std::unique_ptr<Worker>> workers(traits.workers);
    for (int i = 0; i < traits.workers; ++i)
      workers[i] = std::make_unique<ThreadWorker>(*backend, i);
    const Device::Options device = {
        .name = name,
        .max_request_bytes = options.max_request_bytes,
        .launch_timeout = options.launch_timeout,
        .on_launch = [this, name](int tasks) { metrics_.RecordLaunch(name, tasks); },
        .on_failure = [this, name](const absl::Status& why) { OnDeviceFailure(name, why); }};
    devices.push_back(
        std::make_unique<Device>(device, clock_, std::move(backend), std::move(workers)));
  }
  return devices;
}

void Server::RequestStop() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
}

void Server::OnDeviceFailure(const std::string& device, const absl::Status& why) {
  const std::string message = absl::StrCat("device ", device, " failed: ", why.message());
  Log(LogLevel::kError, message);
  const absl::MutexLock lock(&mutex_);
  failure_.Update(absl::UnavailableError(message));
  stopping_ = true;
}

void Server::AwaitStopRequest() const {
  const absl::MutexLock lock(&mutex_, absl::Condition(&stopping_));
}

absl::Status Server::Wait() {
  AwaitStopRequest();
  Log(LogLevel::kInfo, "stopping: no new requests are taken");
  reporter_.Flush(absl::ZeroDuration());
  rpc_->Drain(DeviceFailure().ok() ? cache_drain_time_ : absl::ZeroDuration(),
              std::max(shutdown_grace_ - 2 * RpcServer::kCloseTime, shutdown_grace_ / 2));
  if (!reporter_.Flush(std::min(kTimeForLastSpans, shutdown_grace_ / 8)))
    Log(LogLevel::kWarning, "the collector of traces did not take the last spans in time");
  return DeviceFailure();
}

absl::Status Server::DeviceFailure() const {
  const absl::MutexLock lock(&mutex_);
  return failure_;
}

absl::Status Server::Health() const {
  ATTND_RETURN_IF_ERROR(DeviceFailure());
  const absl::Duration stuck = rpc_->stuck_time();
  if (stuck < stuck_time_) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the gRPC port has been stuck for ", absl::FormatDuration(stuck)));
}

absl::Status Server::Readiness() const {
  ATTND_RETURN_IF_ERROR(Health());
  if (const absl::MutexLock lock(&mutex_); stopping_) {
    return absl::UnavailableError("the server is stopping");
  }
  return CheckRoomForConnection();
}

void Server::MeasureLoads() {
  std::vector<DeviceLoad> loads;
  for (const auto& device : scheduler_.devices()) loads.push_back(device->backend().MeasureLoad());
  const absl::MutexLock lock(&mutex_);
  loads_ = std::move(loads);
}

ServerSnapshot Server::TakeSnapshot() {
  const PagePool::Shared& shared = caches_->shared_memory();
  ServerSnapshot server = {.uptime = clock_.Now() - start_,
                           .process = ProcessUsage::Measure(),
                           .port = rpc_->snapshot(),
                           .caches = {.has_store = has_store_,
                                      .saved_in_memory = caches_->snapshots().size(),
                                      .tenant_bytes = shared.tenants.All()}};
  if (shared.host_tier) server.caches.host_tier = shared.host_tier->usage();
  for (const auto& device : scheduler_.devices()) {
    const PagePool& pages = caches_->pool(server.devices.size());
    server.devices.push_back({device->name(), device->traits().description,
                              device->batcher().queue_depth(), pages.accounts(), device->pools()});
    server.caches.device_bytes +=
        server.devices.back().pools.emplace_back(pages.usage()).used_bytes;
  }
  const absl::MutexLock lock(&mutex_);
  for (size_t i = 0; i < loads_.size(); ++i) server.devices[i].load = loads_[i];
  return server;
}

std::string Server::RenderMetrics() { return metrics_.Render(TakeSnapshot()); }

std::string Server::RenderStatus() {
  return RenderStatusPage(Readiness(), TakeSnapshot(), metrics_, reporter_.recent(), clock_.Now());
}

}  // namespace attnd
