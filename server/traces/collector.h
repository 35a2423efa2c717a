#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "server/traces/trace_settings.h"

namespace attnd {

// A Collector is the connection to a receiver of OTLP. One thread uses it at a time.
class Collector {
 public:
  struct Answer {
    std::string failure;  // It is empty after a success.
    std::string reply;    // After a success, the serialized ExportResponse.
    bool may_retry = false;
    absl::Duration retry_delay;  // The least that the collector has asked for.
  };

  virtual ~Collector() = default;

  // Makes one attempt to deliver a serialized ExportRequest.
  virtual Answer Send(const std::string& request, absl::Duration timeout) = 0;
};

// Neither function connects. The settings outlive the collector.
std::unique_ptr<Collector> MakeHttpCollector(const TraceSettings& settings);
std::unique_ptr<Collector> MakeGrpcCollector(const TraceSettings& settings);

}  // namespace attnd
