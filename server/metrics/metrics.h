// The server's Prometheus metrics. docs/reference/metrics.md lists them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/base/device_load.h"
#include "server/memory/pool_usage.h"
#include "server/metrics/process_usage.h"
#include "server/metrics/request_stats.h"

namespace attnd {

// The state of the gRPC port at the time of a scrape.
struct PortSnapshot {
  int64_t open_streams = 0;
  int64_t stream_capacity = 0;
  int64_t buffered_bytes = 0;
  int64_t buffer_capacity_bytes = 0;
  int64_t pooled_reply_bytes = 0;
  int64_t region_bytes = 0;
};

// The state of one device at the time of a scrape.
struct DeviceSnapshot {
  std::string device;
  std::string description;
  int64_t queue_depth = 0;
  int64_t caches = 0;
  std::vector<PoolUsage> pools;
  DeviceLoad load;
};

// The state of the caches at the time of a scrape, beside what each device says.
struct CacheSnapshot {
  int64_t device_bytes = 0;  // The pages on all devices.
  std::optional<PoolUsage> host_tier;
  bool has_store = false;
  int64_t saved_in_memory = 0;
  std::map<std::string, int64_t> tenant_bytes;  // By Caller::identity.
};

// The state of the whole server at the time of a scrape.
struct ServerSnapshot {
  absl::Duration uptime;
  ProcessUsage process;
  PortSnapshot port;
  CacheSnapshot caches;
  std::vector<DeviceSnapshot> devices;
};

// What can happen to caches and saved contexts. Each has a counter.
enum class CacheEvent {
  kReleased,
  kExpired,
  kEvicted,
  kHandedOver,
  kResumed,
  kBytesToHost,
  kBytesToDevice,
  kOpenedFromMemory,
  kOpenedFromStore,
  kOpenedNothing,
  kBytesRead,
  kBytesWritten,
  kBytesReclaimed,
  kStoreFailed,
  kStoreFull,
  kStoreDamaged,
};

// What can become of a span. It is dropped if too many wait, and fails if the collector won't take
// it.
enum class SpanFate { kExported, kDropped, kFailed };

// Metrics counts what the server does. No label holds text that a client chose. Thread-safe.
class Metrics {
 public:
  // Every series of these devices exists from the start, at zero.
  Metrics(std::span<const std::string> devices, int unusable_gpus);
  ~Metrics();

  // Creates a method's series of successes, and with `failures` those of the usual failures too.
  // Call it for each method before any call is recorded. `method` has static storage.
  void AddMethod(const char* method, bool failures);

  // Counts one call that has ended, or one request of a batch.
  void RecordCall(const char* method, absl::StatusCode code);
  void RecordRefusal(const absl::Status& status);
  void Count(CacheEvent event, int64_t amount = 1);
  void Count(SpanFate fate, int64_t spans);
  void CountSlowCall();
  // Records the times and sizes of one request that succeeded. `identity` is its caller's.
  void RecordResult(const RequestStats& stats, const std::string& identity);
  void RecordLaunch(const std::string& device, int requests);

  int64_t Total(CacheEvent event) const;

  // Returns all metrics in Prometheus's text format.
  std::string Render(const ServerSnapshot& server);

 private:
  struct Series;
  const std::unique_ptr<Series> series_;
};

}  // namespace attnd
