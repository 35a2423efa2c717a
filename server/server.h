// A Server is all of attnd except its flags, its signals and its HTTP port.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/base/clock.h"
#include "server/base/ticker.h"
#include "server/cache/cache_store.h"
#include "server/grpc/rpc_server.h"
#include "server/metrics/metrics.h"
#include "server/scheduler/scheduler.h"
#include "server/store/hand_over.h"
#include "server/store/saved_contexts.h"
#include "server/traces/call_reporter.h"
#include "server/worker/backend.h"

namespace attnd {

class Server {
 public:
  struct Options {
    RpcServer::Options rpc;
    int64_t max_request_bytes = INT64_MAX;  // See Device::Options.
    absl::Duration launch_timeout = absl::Minutes(2);
    // The time from RequestStop() until Wait() returns, including some to spare for exiting.
    absl::Duration shutdown_grace = absl::Seconds(25);
    // Existing caches are served for this much of the grace. The default is four fifths.
    std::optional<absl::Duration> cache_drain_time;
    // The server is unhealthy while the gRPC port has been stuck for this long.
    absl::Duration stuck_time = absl::Seconds(10);
    int64_t host_cache_bytes = 0;
    int64_t tenant_cache_bytes = INT64_MAX;
    std::string store;  // A URL for ObjectStore::Open(), or empty.
    SavedContexts::Options saved;
    CallReporter::Options reports;
    int unusable_gpus = 0;  // For the metrics. See OpenBackends().
  };

  // Returns once the gRPC port is serving. There must be at least one backend.
  static absl::StatusOr<std::unique_ptr<Server>> Create(
      const Options& options, std::vector<std::unique_ptr<Backend>> backends);

  const std::string& address() const { return address_; }

  // Marks the server as not ready, and lets Wait() begin the drain. Thread-safe.
  void RequestStop() ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns after RequestStop() or a device's failure. Thread-safe.
  void AwaitStopRequest() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Serves until a stop is requested or a device fails, and then lets the accepted work finish.
  // Returns the device's failure, if any, even if the device is stuck. Only the destructor waits
  // for a stuck device, and closes the port. Call it at most once.
  absl::Status Wait() ABSL_LOCKS_EXCLUDED(mutex_);

  // These give the answers of /healthz, /readyz, /metrics and /. Thread-safe.
  absl::Status Health() const ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Readiness() const ABSL_LOCKS_EXCLUDED(mutex_);
  std::string RenderMetrics();
  std::string RenderStatus();

 private:
  Server(const Options& options, const std::vector<std::string>& names,
         std::vector<std::unique_ptr<Backend>> backends);

  // Makes the parts that can fail to start.
  absl::Status Start(const Options& options);
  std::vector<std::unique_ptr<Device>> MakeDevices(const Options& options,
                                                   const std::vector<std::string>& names,
                                                   std::vector<std::unique_ptr<Backend>> backends);
  void OnDeviceFailure(const std::string& device, const absl::Status& why)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status DeviceFailure() const ABSL_LOCKS_EXCLUDED(mutex_);
  void MeasureLoads() ABSL_LOCKS_EXCLUDED(mutex_);
  ServerSnapshot TakeSnapshot() ABSL_LOCKS_EXCLUDED(mutex_);

  const absl::Duration stuck_time_;
  const absl::Duration shutdown_grace_;
  const absl::Duration cache_drain_time_;
  const bool has_store_;
  std::string address_;

  mutable absl::Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<DeviceLoad> loads_ ABSL_GUARDED_BY(mutex_);  // One for each device.

  // Each of these members uses those above it.
  const SteadyClock clock_;
  const absl::Time start_ = clock_.Now();
  Metrics metrics_;
  CallReporter reporter_;
  Scheduler scheduler_;
  Ticker watchdog_;
  std::optional<Ticker> load_meter_;  // A scrape that asked the driver could keep a probe waiting.
  std::unique_ptr<CacheStore> caches_;
  std::optional<Ticker> sweeper_;
  std::optional<SavedContexts> saved_;
  std::optional<HandOver> hand_over_;
  std::unique_ptr<RpcServer> rpc_;
};

}  // namespace attnd
