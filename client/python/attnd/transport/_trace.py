"""Finds the caller's OpenTelemetry span, so that the server's span joins it."""

import sys
from typing import Any, NamedTuple

from attnd.transport._runtime import Metadata
from attnd.v1.attention_pb2 import BatchRequest

_MOST_STATE_BYTES = 512  # The server drops a longer tracestate.


class Trace(NamedTuple):
    """A span's W3C Trace Context, in the two forms in which it travels."""

    metadata: Metadata
    batch_fields: bytes


_last: tuple[object, Trace | None] = None, None  # Many steps follow each other in one span.


def current() -> Trace | None:
    """Returns the span that is current in this thread or task, if any."""
    global _last  # noqa: PLW0603
    # A program that has not imported OpenTelemetry has no span, and must not pay for that import.
    api = sys.modules.get("opentelemetry.trace")
    if api is None or not hasattr(api, "get_current_span"):  # Its import may be under way.
        return None
    span, last = api.get_current_span().get_span_context(), _last
    if span is not last[0]:
        _last = last = span, _describe(span) if span.is_valid else None
    return last[1]


def metadata() -> Metadata:
    return trace.metadata if (trace := current()) else ()


def _describe(span: Any) -> Trace:
    headers = {"traceparent": f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"}
    if span.trace_state and len(state := span.trace_state.to_header()) <= _MOST_STATE_BYTES:
        headers["tracestate"] = state
    fields = BatchRequest(traceparent=headers["traceparent"], tracestate=headers.get("tracestate"))
    return Trace(tuple(headers.items()), fields.SerializeToString())
