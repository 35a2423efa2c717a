"""The log of slow calls, the status page, and the metrics of the process and its GPU."""

import html
import json
import os
import re
import time
from pathlib import Path

import grpc
import pytest

import admin_port
import attnd
from attnd.v1.attention_pb2 import BatchRequest
from caches import SPEC, tokens
from support import fails, random_qkv, start_server

QKV = random_qkv()
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
EVERY_CALL = "--slow-call-time", "0", "--log-format", "json"


def slow_lines(server):
    lines = (json.loads(line) for line in server.log.splitlines() if line.startswith("{"))
    return [line for line in lines if line["message"] == "slow call"]


def tables(server):
    """Returns the rows of each table on the status page, by its title."""
    found = {}
    for title, table in re.findall(
        r"(?s)<h2>(.*?)</h2>(.*?)</table>", admin_port.page(server, "/")
    ):
        rows = table.split("<tr>")[1:]
        found[title] = [re.findall(r"<t[dh][^>]*>([^<\n]*)", html.unescape(x)) for x in rows][1:]
    return found


def test_a_slow_call_is_logged_with_its_stages_and_its_tenant(tmp_path):
    (tmp_path / "tokens").write_text("# attnd-tenant: search\nsecret\n")
    with (
        start_server(*EVERY_CALL, "--token-file", tmp_path / "tokens") as server,
        attnd.Client(server.address, token="secret") as client,
    ):
        stats = client.attention(*QKV).stats
    (line,) = (x for x in slow_lines(server) if x["request_id"] == stats.request_id)
    assert (line["level"], line["caller"], line["code"]) == ("warning", "tenant:search", "OK")
    assert (line["kernel"], line["batch_size"]) == (stats.kernel, 1)
    for stage in "queue_seconds", "upload_seconds", "kernel_seconds", "download_seconds":
        assert line[stage] == pytest.approx(getattr(stats.timing, stage), rel=1e-5)
    assert line["seconds"] >= line["kernel_seconds"]
    assert "trace_id" not in line


def test_the_line_names_a_valid_trace_even_without_a_collector():
    with start_server(*EVERY_CALL) as server, grpc.insecure_channel(server.address) as channel:
        for traceparent in f"00-{TRACE}-00f067aa0ba902b7-00", 'x" code="FORGED':
            call = channel.unary_unary("/attnd.v1.AttentionService/GetServerInfo")
            call(b"", metadata=[("traceparent", traceparent)])
    assert [line.get("trace_id") for line in slow_lines(server)] == [TRACE, None]


def test_a_flood_of_slow_calls_is_counted_whole_and_logged_in_part():
    with start_server(*EVERY_CALL) as server, grpc.insecure_channel(server.address) as channel:
        began, batch = time.monotonic(), BatchRequest(requests=[{}] * 1000)
        channel.unary_unary("/attnd.v1.AttentionService/Batch")(batch.SerializeToString())
        seconds = time.monotonic() - began
        assert admin_port.metrics(server)["attnd_slow_calls_total"] == 1000
    assert 20 <= len(slow_lines(server)) <= 20 * (int(seconds) + 1)
    assert slow_lines(server)[0]["reason"]


def test_a_call_under_the_threshold_is_not_logged():
    with start_server("--slow-call-time", "1h") as server, attnd.Client(server.address) as client:
        client.attention(*QKV)
        assert admin_port.metrics(server)["attnd_slow_calls_total"] == 0
    assert "slow call" not in server.log


def test_the_page_shows_the_server_and_nothing_that_a_caller_chose(tmp_path):
    (tmp_path / "tokens").write_text("# attnd-tenant: chosen-tenant\nchosen-token\n")
    flags = "--token-file", tmp_path / "tokens", "--store", f"file:{tmp_path}/chosen-store"
    with (
        start_server(*flags, "--host-cache-bytes", "16MiB") as server,
        attnd.Client(server.address, token="chosen-token") as client,
        client.create_cache(**SPEC) as cache,
        grpc.insecure_channel(server.address) as channel,
    ):
        stats = cache.attend(0, *tokens(0, 3)).stats
        cache.save("chosen-name", metadata={"chosen-key": "chosen-value"})
        with fails(grpc.StatusCode.NOT_FOUND):
            client.open_cache("<b>chosen-missing")
        call = channel.unary_unary("/attnd.v1.AttentionService/GetServerInfo")
        with pytest.raises(grpc.RpcError):
            call(b"", metadata=[("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01")])
        page, shown = admin_port.page(server, "/"), tables(server)
        cache_id, (device,) = cache.info().cache_id, client.info().devices

    for text in "chosen", cache_id, TRACE, "127.0.0.1":
        assert text not in page
    assert "is <span class=good>ready" in page
    assert shown["Devices"][0][:3] == ["cpu", device.description, "0"]
    sizes = {(row[0], row[1]): row[4] for row in shown["Pools"]}
    assert (sizes["cpu", "cache"], sizes["host", "host_cache"]) == ("512 MiB", "16 MiB")
    on_devices, in_host, in_store = shown["Tiers"]
    assert (on_devices[1] != "0 B", in_host[1], in_store[2] != "0 B") == (True, "0 B", True)
    assert float(shown["Rates, per second"][-1][1]) > 0
    slowest = {row[0]: row[1:5] for row in shown["The slowest recent calls"]}
    assert slowest[stats.request_id] == ["BatchStream", "OK", "cpu", stats.kernel]
    assert ["OpenCache", "SAVED_NOT_FOUND", "", ""] in slowest.values()


def test_the_metrics_of_the_process_are_those_of_the_kernel():
    def cpu_seconds():
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    began = time.time()
    with start_server() as server, attnd.Client(server.address) as client:
        while (before := cpu_seconds()) < 0.2:
            client.attention(*random_qkv(q_len=512, kv_len=512))
        metrics = admin_port.metrics(server)
        assert before - 0.1 <= metrics["process_cpu_seconds_total"] <= cpu_seconds() + 0.1
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    resident = int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10
    assert metrics["process_resident_memory_bytes"] == pytest.approx(resident, rel=0.5)
    assert metrics["process_virtual_memory_bytes"] > 3 << 30  # The pool for requests.
    assert began - 1 <= metrics["process_start_time_seconds"] <= time.time() + 1
    assert not [series for series in metrics if series.startswith("attnd_gpu_")]


def test_the_metrics_tell_of_the_gpu():
    with start_server(device="cuda") as server:
        metrics = admin_port.metrics(server)
        assert " of " in tables(server)["Devices"][0][-1]
    size, used = (
        metrics[f'attnd_gpu_memory_{x}{{device="cuda:0"}}'] for x in ("bytes", "used_bytes")
    )
    assert 3 << 30 < used <= size
    assert 0 <= metrics.get('attnd_gpu_utilization_ratio{device="cuda:0"}', 0) <= 1
