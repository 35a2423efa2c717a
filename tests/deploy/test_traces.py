"""The chart's values for traces."""

import http.server

import pytest
from chart import CHART, container, render, server_pod
from kubelet import start_server

from processes import PATIENCE_SECONDS, CommandError, run

ENDPOINT = "traces.endpoint=http://collector.test:4318"


def test_a_pod_exports_its_spans_with_its_name_and_the_secrets_headers(tmp_path):
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers["x-key"], b"attnd-0" in body))
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.timeout = PATIENCE_SECONDS
        settings = [
            f"traces.endpoint=http://127.0.0.1:{collector.server_port}",
            "traces.ratio=1,traces.headersSecretName=otlp",
            'extraEnv=[{"name": "OTEL_BSP_SCHEDULE_DELAY", "value": "1"}]',
        ]
        pod = server_pod(render("cpu", *settings))
        with start_server(pod, {"otlp": {"headers": "x-key=secret\n"}}, tmp_path) as server:
            run("attnctl", f"--server={server.address('grpc')}", "info")
            collector.handle_request()
    assert received == [("/v1/traces", "secret", True)]


def test_the_policy_lets_the_server_reach_the_collector():
    policy = render("default", "networkPolicy.enabled=true", ENDPOINT)["NetworkPolicy"]
    (rule,) = policy["spec"]["egress"]
    assert [each["port"] for each in rule["ports"]] == [53, 53, 4318]


def test_traces_are_off_by_default_and_with_the_values_of_an_older_release():
    assert "OTEL_" not in str(container(server_pod(render("default"))))
    assert "OTEL_" not in run("helm", "template", "attnd", CHART, "--set=traces=null")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("traces.endpoint=collector:4317", "endpoint"),
        ("traces.protocol=http/json", "protocol"),
        ("traces.ratio=2", "ratio"),
        ('extraEnv=[{"name": "OTEL_TRACES_SAMPLER", "value": "always_on"}]', "sets from traces"),
    ],
)
def test_bad_values_are_refused(setting, message):
    with pytest.raises(CommandError, match=message):
        render("default", ENDPOINT, setting)
