"""The server's spans join the span that is current in the caller's OpenTelemetry."""

import subprocess
import sys
import time

import grpc
import numpy as np
import pytest

import attnd
from attnd.transport._direct_link import DirectLink
from attnd.v1.attention_pb2 import FEATURE_BATCH_TRACES, BatchRequest
from caches import SPEC, tokens
from splits import parts_of
from support import fails, random_qkv, sharing_server, start_server, wait_until

collectors = pytest.importorskip("collectors")
trace = pytest.importorskip("opentelemetry.trace")
TRACER = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider().get_tracer("test")
QKV = random_qkv()


@pytest.fixture(scope="module")
def collector():
    with collectors.HttpCollector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(collector):
    with sharing_server(env=collector.variables()) as server:
        yield server


def ids(span):
    """Returns a caller's span as OTLP names it."""
    context = span.get_span_context()
    return context.trace_id.to_bytes(16), context.span_id.to_bytes(8)


def parent_of(span):
    return span.trace_id, span.parent_span_id


def children(collector, parent, method=""):
    return [span for span in collector.spans(method) if parent_of(span) == ids(parent)]


def foreign_span(flags=1, **state):
    context = trace.SpanContext(
        2**127 + 5, 7, True, trace.TraceFlags(flags), trace.TraceState(list(state.items()))
    )
    return trace.use_span(trace.NonRecordingSpan(context))


@pytest.mark.parametrize(("transport", "method"), [("unary", "Attend"), ("stream", "AttendStream")])
def test_a_span_says_what_the_result_says(api, server, collector, transport, method):
    with api.Client(server.address) as client, TRACER.start_as_current_span("call") as parent:
        before = time.time_ns()
        stats = client.attention(*QKV, transport=transport).stats
        after = time.time_ns()
    span = collector.await_span(stats.request_id)
    assert parent_of(span) == ids(parent)
    assert len(span.span_id) == 8
    assert span.name == f"attnd.v1.AttentionService/{method}"
    assert (span.kind, span.status.code) == (span.SPAN_KIND_SERVER, span.status.STATUS_CODE_UNSET)
    assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 >= stats.timing.total_seconds
    assert before - 60e9 < span.start_time_unix_nano < after + 60e9
    stages = (f"{stage}_seconds" for stage in ("queue", "upload", "kernel", "download"))
    bills = (f"{bill}_bytes" for bill in ("input", "output", "scratch", "resident_kv"))
    assert collectors.attributes(span) == {
        "rpc.system": "grpc",
        "rpc.service": "attnd.v1.AttentionService",
        "rpc.method": method,
        "rpc.grpc.status_code": 0,
        "attnd.caller": "peer:127.0.0.1",
        "attnd.backward": False,
        "attnd.flops": stats.computed.flops,
        **{
            f"attnd.{name}": getattr(owner, name)
            for owner, names in (
                (stats, ("request_id", "device", "kernel", "batch_size", "launches")),
                (stats.timing, stages),
                (stats.memory, bills),
            )
            for name in names
        },
    }


@pytest.mark.parametrize("shared_memory", [False, True])
def test_each_step_on_one_stream_joins_its_own_trace(api, server, collector, shared_memory):
    with api.Client(server.address, shared_memory=shared_memory) as client:
        with TRACER.start_as_current_span("create") as creation:
            cache = client.create_cache(**SPEC)
        for position in range(3):
            with TRACER.start_as_current_span("token") as parent:
                result = cache.attend(0, *tokens(position, position + 1))
            span = collector.await_span(result.stats.request_id)
            assert (span.name.split("/")[1], parent_of(span)) == ("BatchStream", ids(parent))
        alone = collector.await_span(cache.attend(0, *tokens(3, 4)).stats.request_id)
    assert alone.parent_span_id == b""
    assert alone.trace_id not in (ids(parent)[0], bytes(16))
    assert len(children(collector, creation, "CreateCache")) == 1


def test_the_time_between_steps_is_in_no_span(server, collector):
    with attnd.Client(server.address) as client, client.create_cache(**SPEC) as cache:
        cache.attend(0, *tokens(0, 1))
        time.sleep(0.05)
        began = time.monotonic_ns()
        result = cache.attend(0, *tokens(1, 2))
        took = time.monotonic_ns() - began
    span = collector.await_span(result.stats.request_id)
    assert span.end_time_unix_nano - span.start_time_unix_nano <= took


def test_a_step_that_waits_for_its_pages_says_so(collector):
    flags = "--cache-bytes", "8MiB", "--host-cache-bytes", "32MiB", "--slow-call-time", "0"
    _, k, v = random_qkv(np.float32, batch=1, kv_len=6000)  # They take 6 MiB.
    with (
        start_server(*flags, env=collector.variables()) as server,
        attnd.Client(server.address) as client,
        client.create_cache(**SPEC) as first,
        client.create_cache(**SPEC) as second,
    ):
        first.append(0, k, v)
        second.append(0, k, v)
        waited, at_once = (first.attend(0, *tokens(0, 1)).stats for _ in range(2))
        told = collectors.attributes(collector.await_span(waited.request_id))
        assert 0 < told["attnd.pages_seconds"] < waited.timing.total_seconds
        assert "pages" not in str(collector.await_span(at_once.request_id))
    assert "pages_seconds=" in server.log


def test_a_stream_that_runs_out_of_time_is_one_span_with_all_its_lanes(collector):
    x = np.ones((1, 131072, 1, 64), np.float32)  # One head is not split, and takes long.
    with (
        start_server("--cpu-threads", "1", env=collector.variables()) as server,
        attnd.Client(server.address) as client,
        TRACER.start_as_current_span("call") as parent,
        fails(grpc.StatusCode.DEADLINE_EXCEEDED),
    ):
        client.attention(x, x, x, timeout=2)
    spans = children(collector, parent, "AttendStream")
    assert [collectors.attributes(span)["attnd.reason"] for span in spans] == ["DEADLINE_PASSED"]


def test_a_batch_of_caches_is_one_span(server, collector):
    with attnd.Client(server.address) as client, TRACER.start_as_current_span("token") as parent:
        caches = [client.create_cache(**SPEC) for _ in range(3)]
        result = client.attend_batch(caches, 0, *(np.concatenate([x] * 3) for x in tokens(0, 1)))
    span = collector.await_span(result.stats.request_id)
    assert parent_of(span) == ids(parent)
    assert collectors.attributes(span)["attnd.input_bytes"] == result.stats.memory.input_bytes


def test_the_parts_of_a_split_request_join_the_trace_from_their_threads(api, server, collector):
    qkv = random_qkv(np.float32, batch=4, q_len=1, kv_len=6000)
    with api.Client(server.address, connections=4) as client:
        with TRACER.start_as_current_span("call") as parent:
            result = client.attention(*qkv)
        assert parts_of(result) > 1

    def computed():
        return [
            x for x in children(collector, parent) if "attnd.kernel" in collectors.attributes(x)
        ]

    wait_until(lambda: len(computed()) >= parts_of(result))  # A part may be retried.


def test_a_failed_step_gives_its_reason_but_not_its_message(server, collector):
    with attnd.Client(server.address) as client, client.create_cache(**SPEC) as cache:
        with TRACER.start_as_current_span("token") as parent, pytest.raises(attnd.Error) as caught:
            cache.attend(0, tokens(0, 1)[0], position=5)
        cache_id = cache.info().cache_id
    span = collector.await_span(caught.value.request_id)
    assert parent_of(span) == ids(parent)
    told = collectors.attributes(span)
    assert (told["rpc.grpc.status_code"], told["attnd.reason"]) == (9, "CACHE_WRONG_POSITION")
    assert not [x for x in collector.spans() if cache_id in str(x)]


def test_a_fault_of_the_server_marks_its_span(server, collector):
    with grpc.insecure_channel(server.address) as channel, TRACER.start_as_current_span("x") as own:
        trace_id, span_id = ids(own)
        batch = BatchRequest(traceparent=f"00-{trace_id.hex()}-{span_id.hex()}-01")
        unknown_field = b"\x78\x01"
        call = channel.unary_unary("/attnd.v1.AttentionService/Batch")
        with pytest.raises(grpc.RpcError):
            call(batch.SerializeToString() + unknown_field)
    wait_until(lambda: children(collector, own))
    (span,) = children(collector, own)
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert span.status.message == collectors.attributes(span)["attnd.reason"]


def test_the_trace_state_travels_unless_it_is_too_long(server, collector):
    long = {f"key{i}": "v" * 250 for i in range(32)}
    with attnd.Client(server.address) as client, client.create_cache(**SPEC) as cache:
        for state, expected in ({"a": "1", "b": "2"}, "a=1,b=2"), (long, ""):
            with foreign_span(**state) as parent:
                results = client.attention(*QKV), cache.attend(0, *tokens(0, 1))
            for span in (collector.await_span(each.stats.request_id) for each in results):
                assert (parent_of(span), span.trace_state) == (ids(parent), expected)


def test_a_trace_that_the_caller_does_not_sample_gets_no_span(server, collector):
    with attnd.Client(server.address) as client, client.create_cache(**SPEC) as cache:
        with foreign_span(flags=0):
            results = client.attention(*QKV), cache.attend(0, *tokens(0, 1))
        collector.await_span(client.attention(*QKV).stats.request_id)
    exported = {collectors.attributes(span)["attnd.request_id"] for span in collector.spans()}
    assert not exported & {each.stats.request_id for each in results}


def test_renewals_in_the_background_are_no_part_of_the_trace_that_made_the_cache(
    api, server, collector
):
    with api.Client(server.address) as client:
        collector.await_span(client.attention(*QKV).stats.request_id)
        earlier = len(collector.spans("RenewCaches"))
        with TRACER.start_as_current_span("create"), client.create_cache(**SPEC, lease=1):
            wait_until(
                lambda: b"" in [x.parent_span_id for x in collector.spans("RenewCaches")[earlier:]]
            )


def test_an_older_server_gets_no_field_that_it_would_refuse(proxy, monkeypatch):
    sent, send = [], DirectLink.send

    def watched(link, message, is_last=False):
        sent.append(b"".join(message[0]))
        send(link, message, is_last)

    monkeypatch.setattr(DirectLink, "send", watched)
    for hidden in set(), {FEATURE_BATCH_TRACES}:
        proxy.hidden_features = hidden
        with attnd.Client(proxy.address) as client, client.create_cache(**SPEC) as cache:
            with TRACER.start_as_current_span("token"):
                cache.attend(0, *tokens(0, 1))
            batch = BatchRequest.FromString(sent[-1])
            assert (len(batch.requests), bool(batch.traceparent)) == (1, not hidden)


def test_the_client_does_not_import_opentelemetry(server):
    code = f"import attnd, sys\nwith attnd.Client({server.address!r}) as client: client.info()\n"
    code += "print(*sys.modules)"
    assert "opentelemetry" not in subprocess.check_output([sys.executable, "-c", code], text=True)
