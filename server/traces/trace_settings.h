// The standard OTEL_ variables. docs/reference/traces.md lists those that attnd reads.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace attnd {

struct TraceSettings {
  using Pairs = std::map<std::string, std::string>;
  // Returns a variable's value, or null. It works as getenv() does.
  using Environment = std::function<const char*(const char* name)>;

  // Returns nothing unless the variables ask for traces. As OpenTelemetry prescribes, a bad value
  // counts as unset. Each one adds a line to `warnings`.
  static std::optional<TraceSettings> Read(const Environment& environment,
                                           std::vector<std::string>& warnings);

  bool uses_grpc = false;
  std::string endpoint;   // A URL. With gRPC, only its scheme, host and port count.
  std::string address;    // Its HOST:PORT. Unlike the URL, that can't hold a password.
  bool is_local = false;  // The collector is on this machine, so no proxy is asked for it.
  Pairs headers;
  bool gzip = false;
  std::string ca_file, cert_file, key_file;
  absl::Duration timeout = absl::Seconds(10);  // For one batch, with its retries.

  Pairs resource;

  bool follows_caller = true;  // A call that names a trace has a span if that trace is sampled.
  double ratio = 1;            // This share of the other traces has spans.

  absl::Duration delay = absl::Seconds(5);  // A batch that is not full leaves after this long.
  int most_queued_spans = 2048;
  int most_batch_spans = 512;
};

}  // namespace attnd
