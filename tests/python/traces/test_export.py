"""How spans reach a collector, and what happens when they can't."""

import socket

import grpc
import pytest

import admin_port
import attnd
from caches import SPEC
from support import random_qkv, start_server, wait_until

collectors = pytest.importorskip("collectors")
trustme = pytest.importorskip("trustme")
QKV = random_qkv(q_len=1, kv_len=1)


@pytest.fixture(params=["HttpCollector", "GrpcCollector"])
def kind(request):
    return getattr(collectors, request.param)


def call(server, count=1, traceparent=None):
    """Makes `count` calls, and no other."""
    metadata = [("traceparent", traceparent)] if traceparent else None
    with grpc.insecure_channel(server.address) as channel:
        for _ in range(count):
            channel.unary_unary("/attnd.v1.AttentionService/GetServerInfo")(b"", None, metadata)


def outcomes(server):
    metrics = admin_port.metrics(server)
    return [
        metrics[f'attnd_spans_total{{outcome="{x}"}}'] for x in ("exported", "dropped", "failed")
    ]


def test_the_variables_set_tls_headers_compression_and_the_resource(kind, tmp_path):
    tls = attnd.Tls(ca_file=tmp_path / "ca", cert_file=tmp_path / "cert", key_file=tmp_path / "key")
    leaf = (ca := trustme.CA()).issue_cert("127.0.0.1")
    ca.cert_pem.write_to_path(tls.ca_file)
    leaf.cert_chain_pems[0].write_to_path(tls.cert_file)
    leaf.private_key_pem.write_to_path(tls.key_file)
    with kind(tls) as collector:
        variables = collector.variables(
            EXPORTER_OTLP_CERTIFICATE=tls.ca_file,
            EXPORTER_OTLP_CLIENT_CERTIFICATE=tls.cert_file,
            EXPORTER_OTLP_CLIENT_KEY=tls.key_file,
            EXPORTER_OTLP_HEADERS="Authorization=Basic%20c2VjcmV0==, team=search",
            EXPORTER_OTLP_COMPRESSION="gzip",
            RESOURCE_ATTRIBUTES="zone=a%2Cb",
            SERVICE_NAME="attention",
        )
        with start_server(env=variables) as server, attnd.Client(server.address) as client:
            collector.await_span(client.attention(*QKV).stats.request_id)
    expected = {"authorization": "Basic c2VjcmV0==", "team": "search"}
    if kind is collectors.HttpCollector:
        expected |= {":path": "/v1/traces", "content-type": "application/x-protobuf"}
        expected |= {"content-encoding": "gzip"}
    assert collector.headers[0].items() >= expected.items()
    (sent,) = collector.requests[0].resource_spans
    assert collectors.attributes(sent.resource) == {
        "service.name": "attention",
        "service.version": attnd.__version__,
        "host.name": socket.gethostname(),
        "zone": "a,b",
    }
    assert "c2VjcmV0" not in server.log


def test_a_collector_on_this_machine_is_reached_without_the_proxy(kind):
    with kind() as collector, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It never listens.
        variables = collector.variables() | dict(no_proxy="other.test")
        variables["http_proxy"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with start_server(env=variables) as server:
            call(server)
            wait_until(collector.spans)


@pytest.mark.parametrize("bad", [dict(RESOURCE_ATTRIBUTES="a=%ff"), dict(SERVICE_NAME="\udcff")])
def test_a_resource_that_is_not_utf8_costs_no_span(bad):
    with collectors.HttpCollector() as collector:
        with start_server(env=collector.variables(**bad)) as server:
            call(server)
            wait_until(collector.spans)
        assert f"OTEL_{next(iter(bad))} is ignored" in server.log


@pytest.mark.parametrize("url", ["me:secret@127.0.0.1:1", "http://me:secret@127.0.0.1:port"])
def test_a_bad_endpoint_leaves_traces_off_and_stays_out_of_the_log(url):
    with start_server(env=dict(OTEL_EXPORTER_OTLP_ENDPOINT=url)) as server:
        pass
    assert "OTEL_EXPORTER_OTLP_ENDPOINT is ignored" in server.log
    assert "secret" not in server.log
    assert "traces are exported" not in server.log


def test_a_busy_collector_gets_the_span_again_and_one_that_refuses_does_not(kind):
    with kind() as collector, start_server(env=collector.variables()) as server:
        for fault, expected in (
            ("busy", [1, 0, 0]),
            ("refuse", [1, 0, 1]),
            ("reject one", [1, 0, 2]),
        ):
            collector.faults.append(fault)
            call(server)
            wait_until(lambda: outcomes(server) == expected)  # noqa: B023
    assert (len(collector.headers), len(collector.spans())) == (4, 1)
    assert server.log.count("did not take some spans") == 1


def warning_of(variables):
    """Returns the warning of a server that loses its first span."""
    with start_server(env=variables) as server:
        call(server)
        wait_until(lambda: "did not take some spans" in server.log)
    return next(line for line in server.log.splitlines() if "did not take some spans" in line)


def test_the_warning_names_the_collector_and_quotes_its_reason_but_no_password(kind):
    with kind() as collector:
        collector.faults.append("reject one")
        address = collector.url.removeprefix("http://")
        user = "me:secret@" if kind is collectors.HttpCollector else ""
        warning = warning_of(collector.variables(EXPORTER_OTLP_ENDPOINT=f"http://{user}{address}"))
    assert f'collector="{address}" protocol="{collector.protocol}"' in warning
    assert "too old" in warning
    assert "secret" not in warning


def test_the_warning_names_a_missing_file(kind):
    with kind() as collector:
        variables = collector.variables(
            EXPORTER_OTLP_ENDPOINT=collector.url.replace("http", "https"),
            EXPORTER_OTLP_CERTIFICATE="/no/ca",
            EXPORTER_OTLP_TIMEOUT=2000,
        )
        assert "/no/ca" in warning_of(variables)


def test_the_warning_names_the_variable_that_a_collector_of_grpc_needs():
    with collectors.GrpcCollector() as collector:
        variables = collector.variables(EXPORTER_OTLP_PROTOCOL="", EXPORTER_OTLP_TIMEOUT=2000)
        assert "OTEL_EXPORTER_OTLP_PROTOCOL=grpc" in warning_of(variables)


def test_calls_go_on_while_the_collector_hangs_and_the_queue_stays_bounded(kind):
    with kind() as collector, start_server(env=collector.variables(BSP_MAX_QUEUE_SIZE=8)) as server:
        collector.awake.clear()
        call(server)
        wait_until(lambda: collector.headers)
        call(server, 30)
        assert outcomes(server) == [0, 22, 0]
        collector.awake.set()
        wait_until(lambda: outcomes(server) == [9, 22, 0])


def test_a_dead_collector_costs_only_the_spans(kind):
    with kind() as collector, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It never listens.
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = collector.variables(EXPORTER_OTLP_ENDPOINT=url, EXPORTER_OTLP_TIMEOUT=50)
        with start_server(env=variables) as server:
            call(server, 3)
            wait_until(lambda: outcomes(server) == [0, 0, 3])
    assert "did not take some spans" in server.log


def test_a_server_that_stops_sends_its_spans_but_does_not_wait_for_a_collector_that_hangs():
    with collectors.HttpCollector() as collector:
        variables = collector.variables(BSP_SCHEDULE_DELAY=3_600_000)
        with (
            start_server("--shutdown-grace", "10m", env=variables) as server,
            attnd.Client(server.address) as client,
            client.create_cache(**SPEC),  # It keeps the server draining.
        ):
            server.process.terminate()
            wait_until(lambda: collector.spans("CreateCache"))
            collector.awake.clear()


def test_a_server_that_stops_warns_of_the_spans_that_it_could_not_send():
    with collectors.HttpCollector() as collector:
        collector.awake.clear()
        with (
            start_server(env=collector.variables(EXPORTER_OTLP_TIMEOUT=600_000)) as server,
            attnd.Client(server.address) as client,
        ):
            client.create_cache(**SPEC).release()
        assert "did not take the last spans" in server.log


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("parentbased_always_off", ["low, sampled", "high, sampled"]),
        ("traceidratio", ["low, sampled", "low, not sampled"]),
    ],
)
def test_a_sampler_chooses_the_traces(sampler, expected):
    low, high = "ff" * 9 + "3f" + "ff" * 6, "00" * 9 + "40" + "00" * 6  # Just by a quarter.
    traces = {
        "high, not sampled": (high, "00"),
        "low, sampled": (low, "01"),
        "low, not sampled": (low, "00"),
        "high, sampled": (high, "01"),
        "last": (low, "01"),
    }
    with collectors.HttpCollector() as collector:
        variables = collector.variables(TRACES_SAMPLER=sampler, TRACES_SAMPLER_ARG=0.25)
        with start_server(env=variables) as server:
            for number, (trace_id, flags) in enumerate(traces.values(), 1):
                call(server, traceparent=f"00-{trace_id}-{number:016x}-{flags}")

            def exported():
                return [list(traces)[span.parent_span_id[-1] - 1] for span in collector.spans()]

            wait_until(lambda: "last" in exported())
    assert exported() == [*expected, "last"]
