// Joins the server's spans to those of a program that uses OpenTelemetry's C++ API:
//
//   attnd::client::SetTraceSource(attnd::client::OpenTelemetrySpan);
//
// Only this header needs OpenTelemetry, so the client's library works with any version of it.
#pragma once

#include <opentelemetry/context/runtime_context.h>
#include <opentelemetry/trace/context.h>

#include "attnd/client/trace.h"

namespace attnd::client {

// Returns the span that is active on this thread, if any.
inline TraceContext OpenTelemetrySpan() {
  const opentelemetry::trace::SpanContext span =
      opentelemetry::trace::GetSpan(opentelemetry::context::RuntimeContext::GetCurrent())
          ->GetContext();
  if (!span.IsValid()) return {};
  char trace_id[32], span_id[16], flags[2];
  span.trace_id().ToLowerBase16(trace_id);
  span.span_id().ToLowerBase16(span_id);
  span.trace_flags().ToLowerBase16(flags);
  TraceContext context = {"00-", span.trace_state()->ToHeader()};
  context.traceparent.append(trace_id, sizeof(trace_id)).append("-");
  context.traceparent.append(span_id, sizeof(span_id)).append("-").append(flags, sizeof(flags));
  return context;
}

}  // namespace attnd::client
