#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <map>
#include <string_view>

#include "absl/time/clock.h"
#include "server/base/log.h"
#include "server/base/refusal.h"
#include "server/metrics/tenant_labels.h"

namespace attnd {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Registry;
using Buckets = Histogram::BucketBoundaries;

// The codes that the server itself gives.
constexpr std::array kUsualCodes = {
    absl::StatusCode::kOk,
    absl::StatusCode::kCancelled,
    absl::StatusCode::kInvalidArgument,
    absl::StatusCode::kDeadlineExceeded,
    absl::StatusCode::kNotFound,
    absl::StatusCode::kResourceExhausted,
    absl::StatusCode::kFailedPrecondition,
    absl::StatusCode::kUnimplemented,
    absl::StatusCode::kUnavailable,
    absl::StatusCode::kUnauthenticated,
};

// The label of attnd_refusals_total for each limit that may have no room.
constexpr std::pair<Reason, const char*> kRefusalLabels[] = {
    {reason::kTooManyStreams, "streams"}, {reason::kBuffersFull, "buffers"},
    {reason::kQueueFull, "queue"},        {reason::kQueueTooLong, "deadline"},
    {reason::kCachePoolFull, "cache"},    {reason::kCacheLayerBusy, "cache"},
    {reason::kTenantQuota, "quota"}};

Buckets Geometric(double first, double factor, int count) {
  Buckets buckets = {first};
  while (std::ssize(buckets) < count) buckets.push_back(buckets.back() * factor);
  return buckets;
}

template <typename Builder>
auto& Define(Builder builder, Registry& registry, const char* name, const char* help) {
  return builder.Name(name).Help(help).Register(registry);
}

Gauge& DefineGauge(Registry& registry, const char* name, const char* help) {
  return Define(prometheus::BuildGauge(), registry, name, help).Add({});
}

Counter& DefineCounter(Registry& registry, const char* name, const char* help) {
  return Define(prometheus::BuildCounter(), registry, name, help).Add({});
}

// Brings a counter up to a total that is kept elsewhere. Only one thread may do so at a time.
void RaiseTo(Counter& counter, double total) { counter.Increment(total - counter.Value()); }

struct Families {
  Registry registry;
  Family<Gauge>& build =
      Define(prometheus::BuildGauge(), registry, "attnd_build_info", "Always 1.");
  Gauge& unusable_gpus = DefineGauge(registry, "attnd_unusable_gpus",
                                     "GPUs that are there, but that the server could not open.");
  Counter& dropped_lines =
      DefineCounter(registry, "attnd_dropped_log_lines_total",
                    "Log lines that were lost because stderr was read too slowly.");
  Counter& cpu = DefineCounter(registry, "process_cpu_seconds_total",
                               "The process's CPU time, in user and system mode.");
  Gauge& resident = DefineGauge(registry, "process_resident_memory_bytes",
                                "The host memory that the process holds.");
  Gauge& virtual_memory =
      DefineGauge(registry, "process_virtual_memory_bytes", "The process's address space.");
  Gauge& start_time =
      DefineGauge(registry, "process_start_time_seconds", "When the server started, in Unix time.");
  Family<Gauge>& gpu_memory = Define(prometheus::BuildGauge(), registry, "attnd_gpu_memory_bytes",
                                     "The size of a GPU's memory.");
  Family<Gauge>& gpu_used =
      Define(prometheus::BuildGauge(), registry, "attnd_gpu_memory_used_bytes",
             "The part of a GPU's memory that all processes hold.");
  Family<Gauge>& gpu_busy =
      Define(prometheus::BuildGauge(), registry, "attnd_gpu_utilization_ratio",
             "The share of the time in which a GPU ran a kernel of any process.");
  Counter& slow_calls = DefineCounter(registry, "attnd_slow_calls_total",
                                      "Calls that took --slow-call-time or longer.");
  Family<Counter>& spans = Define(prometheus::BuildCounter(), registry, "attnd_spans_total",
                                  "Spans for the collector of traces, by what became of them.");
  Family<Counter>& calls =
      Define(prometheus::BuildCounter(), registry, "attnd_requests_total",
             "Calls that have ended, or requests of a batch, by method and gRPC status.");
  Family<Counter>& refusals = Define(prometheus::BuildCounter(), registry, "attnd_refusals_total",
                                     "Calls that were refused, by the limit that had no room.");
  Gauge& streams = DefineGauge(registry, "attnd_open_streams", "Open calls that compute.");
  Gauge& stream_capacity =
      DefineGauge(registry, "attnd_stream_capacity", "The most calls that may be open.");
  Gauge& buffered = DefineGauge(registry, "attnd_buffered_bytes",
                                "Host memory that calls have reserved for messages.");
  Gauge& buffer_capacity = DefineGauge(registry, "attnd_buffer_capacity_bytes",
                                       "The most that calls may reserve for messages.");
  Gauge& pooled_replies = DefineGauge(registry, "attnd_pooled_reply_bytes",
                                      "Pooled buffers that replies are being sent from.");
  Gauge& regions = DefineGauge(registry, "attnd_region_bytes",
                               "Host memory that callers share with the server.");
  Family<Histogram>& duration =
      Define(prometheus::BuildHistogram(), registry, "attnd_request_duration_seconds",
             "From a successful request's arrival until its result was complete.");
  Family<Histogram>& stages =
      Define(prometheus::BuildHistogram(), registry, "attnd_request_stage_seconds",
             "Time that a successful request spent in each stage. A stream's stages overlap.");
  Family<Histogram>& bills =
      Define(prometheus::BuildHistogram(), registry, "attnd_request_memory_bytes",
             "Device memory that a successful request held, by bill.");
  Family<Histogram>& batch = Define(prometheus::BuildHistogram(), registry, "attnd_batch_size",
                                    "Requests that shared a launch, for each launch.");
  Family<Counter>& bytes = Define(prometheus::BuildCounter(), registry, "attnd_tensor_bytes_total",
                                  "Tensor bytes of successful requests.");
  Family<Counter>& flops = Define(prometheus::BuildCounter(), registry, "attnd_flops_total",
                                  "Operations of successful requests, computed from their shapes.");
  Family<Histogram>& backward_duration =
      Define(prometheus::BuildHistogram(), registry, "attnd_backward_duration_seconds",
             "The part of attnd_request_duration_seconds that is of backward requests.");
  Family<Counter>& backward_flops =
      Define(prometheus::BuildCounter(), registry, "attnd_backward_flops_total",
             "The part of attnd_flops_total that is of backward requests.");
  Family<Counter>& tenant_requests =
      Define(prometheus::BuildCounter(), registry, "attnd_tenant_requests_total",
             "Successful requests, by tenant.");
  Family<Counter>& tenant_flops =
      Define(prometheus::BuildCounter(), registry, "attnd_tenant_flops_total",
             "attnd_flops_total, by tenant.");
  Family<Gauge>& queue = Define(prometheus::BuildGauge(), registry, "attnd_queue_depth",
                                "Requests that are ready to run and wait for a worker.");
  Family<Gauge>& caches =
      Define(prometheus::BuildGauge(), registry, "attnd_caches", "Caches that are alive.");
  Family<Counter>& cache_ends =
      Define(prometheus::BuildCounter(), registry, "attnd_caches_ended_total",
             "Caches that have ended, by the reason.");
  Family<Counter>& resumed =
      Define(prometheus::BuildCounter(), registry, "attnd_caches_resumed_total",
             "Caches that were taken over from another server.");
  Family<Counter>& moved =
      Define(prometheus::BuildCounter(), registry, "attnd_tier_moved_bytes_total",
             "Bytes of pages that were copied between a device and host memory.");
  Family<Counter>& opens = Define(prometheus::BuildCounter(), registry, "attnd_saved_opens_total",
                                  "Opens of saved contexts, by where the context was.");
  Gauge& saved_in_memory = DefineGauge(registry, "attnd_saved_in_memory",
                                       "Saved contexts on a device or in host memory.");
  Family<Counter>& store_bytes =
      Define(prometheus::BuildCounter(), registry, "attnd_store_bytes_total",
             "Bytes that were read from the store, written to it, or deleted from it.");
  Family<Counter>& store_failures =
      Define(prometheus::BuildCounter(), registry, "attnd_store_failures_total",
             "Calls on the store that failed, by the reason.");
  Family<Gauge>& tenant_bytes =
      Define(prometheus::BuildGauge(), registry, "attnd_tenant_cache_bytes",
             "Pages on devices and in host memory, by tenant.");
  Family<Gauge>& capacity = Define(prometheus::BuildGauge(), registry, "attnd_pool_capacity_bytes",
                                   "The size of a memory pool.");
  Family<Gauge>& used = Define(prometheus::BuildGauge(), registry, "attnd_pool_used_bytes",
                               "The part of a memory pool that is in use.");
  Family<Gauge>& peak = Define(prometheus::BuildGauge(), registry, "attnd_pool_peak_bytes",
                               "The most of a memory pool that was ever in use at once.");

  Counter& Calls(const char* method, absl::StatusCode code) {
    return calls.Add({{"method", method}, {"code", absl::StatusCodeToString(code)}});
  }

  const std::map<CacheEvent, Counter*> cache_events = {
      {CacheEvent::kReleased, &cache_ends.Add({{"reason", "released"}})},
      {CacheEvent::kExpired, &cache_ends.Add({{"reason", "expired"}})},
      {CacheEvent::kEvicted, &cache_ends.Add({{"reason", "evicted"}})},
      {CacheEvent::kHandedOver, &cache_ends.Add({{"reason", "handed_over"}})},
      {CacheEvent::kResumed, &resumed.Add({})},
      {CacheEvent::kBytesToHost, &moved.Add({{"to", "host"}})},
      {CacheEvent::kBytesToDevice, &moved.Add({{"to", "device"}})},
      {CacheEvent::kOpenedFromMemory, &opens.Add({{"source", "memory"}})},
      {CacheEvent::kOpenedFromStore, &opens.Add({{"source", "store"}})},
      {CacheEvent::kOpenedNothing, &opens.Add({{"source", "missing"}})},
      {CacheEvent::kBytesRead, &store_bytes.Add({{"direction", "read"}})},
      {CacheEvent::kBytesWritten, &store_bytes.Add({{"direction", "written"}})},
      {CacheEvent::kBytesReclaimed, &store_bytes.Add({{"direction", "reclaimed"}})},
      {CacheEvent::kStoreFailed, &store_failures.Add({{"reason", "failed"}})},
      {CacheEvent::kStoreFull, &store_failures.Add({{"reason", "full"}})},
      {CacheEvent::kStoreDamaged, &store_failures.Add({{"reason", "damaged"}})}};

  const std::map<SpanFate, Counter*> span_fates = {
      {SpanFate::kExported, &spans.Add({{"outcome", "exported"}})},
      {SpanFate::kDropped, &spans.Add({{"outcome", "dropped"}})},
      {SpanFate::kFailed, &spans.Add({{"outcome", "failed"}})}};

  void SetLoad(const std::string& device, const DeviceLoad& load) {
    const auto set = [&](Family<Gauge>& family, const auto& value) {
      if (value) family.Add({{"device", device}}).Set(static_cast<double>(*value));
    };
    set(gpu_memory, load.memory_bytes);
    set(gpu_used, load.used_memory_bytes);
    set(gpu_busy, load.utilization);
  }

  void SetPool(const std::string& device, const PoolUsage& pool) {
    const std::map<std::string, std::string> labels = {{"device", device}, {"pool", pool.name}};
    capacity.Add(labels).Set(static_cast<double>(pool.capacity_bytes));
    used.Add(labels).Set(static_cast<double>(pool.used_bytes));
    peak.Add(labels).Set(static_cast<double>(pool.peak_bytes));
  }
};

// The series of one device. They are looked up once, since that costs more than an update.
struct DeviceSeries {
  Families& all;
  const std::string device;
  const Buckets seconds = {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025,
                           0.05, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     25,   50,   100};
  const Buckets sizes = Geometric(4096, 4, 13);  // To 64 GiB.

  Histogram& duration = all.duration.Add({{"device", device}}, seconds);
  Histogram& queue = all.stages.Add({{"device", device}, {"stage", "queue"}}, seconds);
  Histogram& upload = all.stages.Add({{"device", device}, {"stage", "upload"}}, seconds);
  Histogram& kernel = all.stages.Add({{"device", device}, {"stage", "kernel"}}, seconds);
  Histogram& download = all.stages.Add({{"device", device}, {"stage", "download"}}, seconds);
  Histogram& input = all.bills.Add({{"device", device}, {"bill", "input"}}, sizes);
  Histogram& output = all.bills.Add({{"device", device}, {"bill", "output"}}, sizes);
  Histogram& scratch = all.bills.Add({{"device", device}, {"bill", "scratch"}}, sizes);
  Histogram& resident = all.bills.Add({{"device", device}, {"bill", "resident"}}, sizes);
  Histogram& batch = all.batch.Add({{"device", device}}, Geometric(1, 2, 9));
  Counter& bytes_in = all.bytes.Add({{"device", device}, {"direction", "in"}});
  Counter& bytes_out = all.bytes.Add({{"device", device}, {"direction", "out"}});
  Counter& flops = all.flops.Add({{"device", device}});
  Histogram& backward_duration = all.backward_duration.Add({{"device", device}}, seconds);
  Counter& backward_flops = all.backward_flops.Add({{"device", device}});
};

// The series of one value of the label `tenant`.
struct TenantSeries {
  Families& all;
  const std::string label;

  Counter& requests = all.tenant_requests.Add({{"tenant", label}});
  Counter& flops = all.tenant_flops.Add({{"tenant", label}});
  Gauge& cache_bytes = all.tenant_bytes.Add({{"tenant", label}});
};

}  // namespace

struct Metrics::Series {
  const TenantSeries& Tenant(const std::string& identity) ABSL_LOCKS_EXCLUDED(mutex) {
    const std::string label = tenant_labels.Of(identity);
    const absl::MutexLock lock(&mutex);
    auto found = tenants.find(label);
    if (found == tenants.end()) found = tenants.emplace(label, TenantSeries{all, label}).first;
    return found->second;
  }

  Families all;
  std::map<std::string_view, Counter*> successes;  // By method.
  std::map<std::string, DeviceSeries> devices;
  TenantLabels tenant_labels;
  absl::Mutex mutex;
  std::map<std::string, TenantSeries> tenants ABSL_GUARDED_BY(mutex);  // By label.
};

Metrics::Metrics(std::span<const std::string> devices, int unusable_gpus)
    : series_(std::make_unique<Series>()) {
  Families& all = series_->all;
  all.unusable_gpus.Set(unusable_gpus);
  all.start_time.Set(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  all.build.Add({{"version", ATTND_VERSION}}).Set(1);
  for (const auto& [why, label] : kRefusalLabels) all.refusals.Add({{"reason", label}});
  series_->Tenant("");
  for (const std::string& device : devices) {
    series_->devices.emplace(device, DeviceSeries{all, device});
  }
}

Metrics::~Metrics() = default;

void Metrics::AddMethod(const char* method, bool failures) {
  series_->successes[method] = &series_->all.Calls(method, absl::StatusCode::kOk);
  if (!failures) return;
  for (const absl::StatusCode code : kUsualCodes) series_->all.Calls(method, code);
}

void Metrics::RecordCall(const char* method, absl::StatusCode code) {
  const bool ok = code == absl::StatusCode::kOk;
  (ok ? *series_->successes.at(method) : series_->all.Calls(method, code)).Increment();
}

void Metrics::RecordRefusal(const absl::Status& status) {
  const std::string name = ReasonOf(status);
  for (const auto& [why, label] : kRefusalLabels) {
    if (name == why.name) series_->all.refusals.Add({{"reason", label}}).Increment();
  }
}

void Metrics::Count(CacheEvent event, int64_t amount) {
  series_->all.cache_events.at(event)->Increment(static_cast<double>(amount));
}

int64_t Metrics::Total(CacheEvent event) const {
  return static_cast<int64_t>(series_->all.cache_events.at(event)->Value());
}

void Metrics::Count(SpanFate fate, int64_t spans) {
  series_->all.span_fates.at(fate)->Increment(static_cast<double>(spans));
}

void Metrics::CountSlowCall() { series_->all.slow_calls.Increment(); }

void Metrics::RecordResult(const RequestStats& stats, const std::string& identity) {
  const TenantSeries& tenant = series_->Tenant(identity);
  tenant.requests.Increment();
  tenant.flops.Increment(stats.flops);
  const DeviceSeries& series = series_->devices.at(stats.device);
  series.duration.Observe(absl::ToDoubleSeconds(stats.total_time));
  series.queue.Observe(absl::ToDoubleSeconds(stats.queue_time));
  series.upload.Observe(absl::ToDoubleSeconds(stats.upload_time));
  series.kernel.Observe(absl::ToDoubleSeconds(stats.kernel_time));
  series.download.Observe(absl::ToDoubleSeconds(stats.download_time));
  series.input.Observe(static_cast<double>(stats.input_bytes));
  series.output.Observe(static_cast<double>(stats.output_bytes));
  series.scratch.Observe(static_cast<double>(stats.scratch_bytes));
  if (stats.resident_bytes > 0) series.resident.Observe(static_cast<double>(stats.resident_bytes));
  series.bytes_in.Increment(static_cast<double>(stats.input_bytes));
  series.bytes_out.Increment(static_cast<double>(stats.output_bytes));
  series.flops.Increment(stats.flops);
  if (!stats.backward) return;
  series.backward_duration.Observe(absl::ToDoubleSeconds(stats.total_time));
  series.backward_flops.Increment(stats.flops);
}

void Metrics::RecordLaunch(const std::string& device, int requests) {
  series_->devices.at(device).batch.Observe(requests);
}

std::string Metrics::Render(const ServerSnapshot& server) {
  Families& all = series_->all;
  const PortSnapshot& port = server.port;
  const CacheSnapshot& caches = server.caches;
  all.resident.Set(static_cast<double>(server.process.resident_bytes));
  all.virtual_memory.Set(static_cast<double>(server.process.virtual_bytes));
  all.streams.Set(static_cast<double>(port.open_streams));
  all.stream_capacity.Set(static_cast<double>(port.stream_capacity));
  all.buffered.Set(static_cast<double>(port.buffered_bytes));
  all.buffer_capacity.Set(static_cast<double>(port.buffer_capacity_bytes));
  all.pooled_replies.Set(static_cast<double>(port.pooled_reply_bytes));
  all.regions.Set(static_cast<double>(port.region_bytes));
  for (const DeviceSnapshot& snapshot : server.devices) {
    all.SetLoad(snapshot.device, snapshot.load);
    all.queue.Add({{"device", snapshot.device}}).Set(static_cast<double>(snapshot.queue_depth));
    all.caches.Add({{"device", snapshot.device}}).Set(static_cast<double>(snapshot.caches));
    for (const PoolUsage& pool : snapshot.pools) all.SetPool(snapshot.device, pool);
  }
  if (caches.host_tier) all.SetPool("host", *caches.host_tier);
  all.saved_in_memory.Set(static_cast<double>(caches.saved_in_memory));
  std::map<const TenantSeries*, int64_t> tenant_bytes;  // Several tenants may share a label.
  for (const auto& [identity, bytes] : caches.tenant_bytes)
    tenant_bytes[&series_->Tenant(identity)] += bytes;
  {
    const absl::MutexLock lock(&series_->mutex);
    RaiseTo(all.dropped_lines, static_cast<double>(DroppedLogLines()));
    RaiseTo(all.cpu, server.process.cpu_seconds);
    for (const auto& [label, tenant] : series_->tenants) {
      tenant.cache_bytes.Set(static_cast<double>(tenant_bytes[&tenant]));
    }
  }
  return prometheus::TextSerializer().Serialize(all.registry.Collect());
}

}  // namespace attnd
