// Converts spans to OTLP's messages. docs/reference/traces.md lists their attributes.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/time/time.h"
#include "server/metrics/ended_call.h"
#include "server/traces/trace_context.h"
#include "server/traces/trace_settings.h"

namespace attnd {

// A Span is one call's part of a trace.
struct Span {
  TraceContext parent;  // Its `span` is 0 if the call starts the trace.
  uint64_t id = 0;
  std::string caller;  // As in Caller::name.
  EndedCall call;
};

// Returns a serialized ExportRequest. `to_real_time` is what the calls' times lack of the date.
std::string EncodeSpans(std::span<const Span> spans, const TraceSettings::Pairs& resource,
                        absl::Duration to_real_time);

struct Rejection {
  int64_t spans = 0;
  std::string reason;
};

// Returns what a serialized ExportResponse rejects.
Rejection ReadRejection(const std::string& reply);

}  // namespace attnd
