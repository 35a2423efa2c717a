// Says which trace a call belongs to, so that the server's span joins it.
#pragma once

#include <string>

namespace attnd::client {

// A TraceContext names the caller's span, with the two headers of W3C Trace Context. A call never
// fails because of it. A header is not sent if it has over 512 bytes, or is not printable ASCII.
struct TraceContext {
  std::string traceparent;  // Empty for no trace.
  std::string tracestate;
};

// A TraceSource returns the current span of the thread that calls it.
using TraceSource = TraceContext (*)();

// Has every client of this process ask `source` at the start of each call that has no
// CallOptions::trace. Null turns that off. opentelemetry.h has a source. Thread-safe.
void SetTraceSource(TraceSource source);

}  // namespace attnd::client
