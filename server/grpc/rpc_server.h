// The gRPC port: AttentionService, health and reflection.
//
// A few threads poll one completion queue, so an idle stream costs no thread. They parse, copy to
// and from the device, and serialize. They never wait for a kernel, and workers never touch a
// socket.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/base/clock.h"
#include "server/metrics/metrics.h"
#include "server/regions/region_socket.h"
#include "server/scheduler/scheduler.h"
#include "server/security/security.h"
#include "server/session/session.h"
#include "server/store/hand_over.h"
#include "server/traces/call_reporter.h"

namespace attnd {

class RpcServer {
 public:
  static constexpr int64_t kLeastBufferedMessages = 4;

  struct Options {
    std::string listen = "127.0.0.1:50051";  // HOST:PORT or unix:PATH
    // The address for CacheInfo.owner_address. If it is empty, the server uses the address that it
    // bound, unless that is a wildcard.
    std::string advertise_address;
    SessionLimits limits;
    int64_t max_streams = 8192;  // The limit on open calls that compute.
    // The host memory for messages. Calls reserve from one half, and are refused when it is used
    // up. The other half is gRPC's quota for what it has received, past which gRPC resets streams
    // at random. It must hold kLeastBufferedMessages of the largest size. The default is that much,
    // or 2 GiB if that is more.
    std::optional<int64_t> max_buffer_bytes;
    absl::Duration max_connection_age = absl::InfiniteDuration();
    Security::Options security;
    RegionSocket::Options regions;  // Regions are off unless this has a path.
  };

  // Returns once the server listens. The arguments outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Create(
      const Options& options, Scheduler& scheduler, SavedContexts& saved, HandOver& hand_over,
      Metrics& metrics, CallReporter& reporter, const Clock& clock);

  // Ends the calls that are left with UNAVAILABLE, and waits for their running launches.
  virtual ~RpcServer() = default;

  // Returns the address, with the port that was really bound.
  virtual std::string address() const = 0;

  virtual PortSnapshot snapshot() const = 0;

  // Returns how long the polling threads have had work in hand without making any progress.
  virtual absl::Duration stuck_time() const = 0;

  // Stops serving, in three stages:
  //
  // - Health turns to NOT_SERVING, and only requests on existing caches are taken. Caches whose
  //   clients can follow are handed over.
  // - Once no cache is left, or after `cache_time`, those requests are refused too.
  // - After `timeout`, the accepted requests that have not ended get UNAVAILABLE.
  //
  // The port stays open. gRPC's own shutdown would answer the calls that race it with CANCELLED,
  // which clients don't retry. A process that just exits leaves them UNAVAILABLE.
  virtual void Drain(absl::Duration cache_time, absl::Duration timeout) = 0;

  // The destructor waits at most this long for clients, and so does Drain() after its timeout.
  static constexpr absl::Duration kCloseTime = absl::Milliseconds(500);
};

// Sends gRPC's own messages through Log(), in the versions of gRPC that allow it.
void CaptureGrpcLog();

}  // namespace attnd
