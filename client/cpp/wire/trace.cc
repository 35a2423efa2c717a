#include "attnd/client/trace.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/ascii.h"
#include "client/cpp/wire/attempt.h"

namespace attnd::client {
namespace {

std::atomic<TraceSource> trace_source = nullptr;

// gRPC aborts the process on metadata that is not printable.
bool CanBeSent(const std::string& header) {
  constexpr size_t kMostHeaderBytes = 512;
  return header.size() <= kMostHeaderBytes && std::ranges::all_of(header, absl::ascii_isprint);
}

}  // namespace

void SetTraceSource(TraceSource source) { trace_source = source; }

TraceContext TraceOf(const CallOptions& options) {
  const TraceSource source = trace_source;
  const bool asks = options.trace.traceparent.empty() && source != nullptr;
  TraceContext trace = asks ? source() : options.trace;
  if (trace.traceparent.empty() || !CanBeSent(trace.traceparent)) return {};
  if (!CanBeSent(trace.tracestate)) trace.tracestate.clear();
  return trace;
}

}  // namespace attnd::client
