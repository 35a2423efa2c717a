"""Runs the commands of docs/guides/write-a-client.md, as written, against the real server."""

import contextlib
import math
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import attnd
import pages
import support
from attnd.v1 import attention_pb2, saved_pb2, tensor_pb2
from proxies import CallProxy

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guides/write-a-client.md"
SERVICE = "attnd.v1.AttentionService"
GO_MODULES = [
    *(f"google.golang.org/{name}" for name in ["genproto", "grpc", "protobuf"]),
    *(f"golang.org/x/{name}" for name in ["net", "sys", "text"]),
    "github.com/golang/protobuf",
]


def section(heading):
    return GUIDE.read_text().split(f"# {heading}\n")[1].split("\n#")[0]


def commands(heading, language="sh"):
    return re.search(rf"```{language}\n(.*?)```", section(heading), re.DOTALL)[1]


def shell(script, address, folder=None):
    return subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"ATTND_SERVER": address},
        capture_output=True,
        text=True,
        check=False,
    )


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def address():
    """A server that has the guide's saved context."""
    with support.run_server() as address:
        code = commands("The two examples", "python")
        pages.run_python(code.replace(pages.ADDRESS_ON_THE_PAGE, address), {})
        yield address


class Example:
    """One language's programs, built and run once, away from the rest of the checkout."""

    def __init__(self, language, folder, address):
        for part in ["proto", "client/go", f"client/examples/{language.lower()}"]:
            built = shutil.ignore_patterns("build", "target")
            shutil.copytree(ROOT / part, folder / part, ignore=built)
        script = commands(f"{language} with Debian's packages")
        self.folder = folder
        self.first_lines = output(shell(script, address, folder)).splitlines()
        *set_up, self._request, self._decode = script.replace("\\\n", "").splitlines()
        self._set_up = [line for line in set_up if not line.startswith(("protoc", "javac"))]

    def request(self, address):
        return shell("\n".join([*self._set_up, self._request]), address, self.folder)

    def decode(self, address):
        return shell("\n".join([*self._set_up, self._decode]), address, self.folder)


@pytest.fixture(scope="session", params=["Go", "Java"])
def example(request, tmp_path_factory, address):
    return Example(request.param, tmp_path_factory.mktemp(request.param), address)


def add_to_last_value(message, amount):
    values = np.frombuffer(message.data, "<f4").copy()
    values[-1] += amount
    message.data = values.tobytes()


@contextlib.contextmanager
def faulty_proxy(address, fault):
    """Yields the address of a proxy that spoils the real server's answers in one way."""

    def attend(request, _):
        reply = attention_pb2.AttendResponse.FromString(
            channel.unary_unary(f"/{SERVICE}/Attend")(request)
        )
        add_to_last_value(reply.out, {"unary is off": 1e-3, "unary is NaN": np.nan}.get(fault, 0))
        return reply.SerializeToString()

    def attend_stream(requests, context):
        if fault == "stream is refused":
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "no room")
        for raw in channel.stream_stream(f"/{SERVICE}/AttendStream")(requests):
            reply = attention_pb2.AttendStreamResponse.FromString(raw)
            if fault == "stream is off" and reply.chunk.role == tensor_pb2.TENSOR_ROLE_OUT:
                add_to_last_value(reply.chunk, 1e-6)
            yield reply.SerializeToString()
        if fault == "stream fails last":
            context.abort(grpc.StatusCode.UNAVAILABLE, "the device failed")

    methods = {
        "Attend": grpc.unary_unary_rpc_method_handler(attend),
        "AttendStream": grpc.stream_stream_rpc_method_handler(attend_stream),
    }
    with grpc.insecure_channel(address) as channel, ThreadPoolExecutor(2) as threads:
        proxy = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, methods)])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            proxy.stop(None).wait()


def test_an_example_gets_the_right_answer_both_ways(example):
    unary, stream = example.first_lines[:2]
    assert re.fullmatch(r"unary: within \S+ of the reference, on cpu", unary)
    assert re.fullmatch(r"stream: the same bits, in \S+ ms", stream)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unary is off", "unary: got an error of 1.0e-03"),
        ("unary is NaN", "unary: got an error of NaN"),
        ("stream is off", "stream: got other bits"),
        ("stream is refused", "no room"),
        ("stream fails last", "the device failed"),
    ],
)
def test_an_example_notices_a_fault(example, address, fault, message):
    with faulty_proxy(address, fault) as proxy:
        done = example.request(proxy)
    assert done.returncode == 1
    assert message in done.stderr


def decoded_by_definition(address):
    """What the decode examples' loop gives in float64, from the saved keys."""
    with attnd.Client(address) as client, client.open_cache("prompt") as cache:
        layers = [np.concatenate(cache.read(layer), dtype=np.float64) for layer in range(2)]
    x = np.zeros(layers[0].shape[2:])
    for token in range(32):
        for layer in range(2):
            x += np.sin(token * np.arange(x.size)).reshape(x.shape) / 4
            k, v = layers[layer] = np.concatenate([layers[layer], [[x], [x]]], axis=1)
            weights = np.exp(np.einsum("hd,khd->kh", x, k) / np.sqrt(x.shape[1]))
            x = np.einsum("kh,khd->hd", weights / weights.sum(axis=0), v)
    return x[0, 0]


def test_an_example_decodes_what_the_definition_and_the_page_give(example, address):
    shown = re.findall(r"```text\n(.*?)```", section("The two examples"), re.DOTALL)[-1]
    expected = pytest.approx(decoded_by_definition(address), abs=2e-6)
    for text in [shown.strip(), "\n".join(example.first_lines[2:])]:
        words, _, number = text.rpartition(" ")
        assert (words, float(number)) == (shown.rpartition(" ")[0], expected)


class Replica(CallProxy):
    """Also names the owner of an opened cache, and can refuse a step within its batch."""

    def __init__(self, server_address):
        super().__init__(server_address)
        self.faulty.add("OpenCache")
        self.refusals = {}  # The result that takes the place of each batch's, by its number.

    def _rewrite(self, method, reply):
        if method == "OpenCache":
            response = saved_pb2.OpenCacheResponse.FromString(reply)
            response.cache.owner_address = self.owner_address
            return response.SerializeToString()
        if method == "BatchStream" and (result := self.refusals.get(len(self.batches))):
            return attention_pb2.BatchResponse(results=[result]).SerializeToString()
        return reply


def live_caches(address):
    command = [support.program("attnctl"), "caches", "--json", "--server", address]
    return subprocess.check_output(command, text=True).count('"live"')


def full(retry_delay_ms):
    code = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
    return attention_pb2.BatchResult(code=code, message="no room", retry_delay_ms=retry_delay_ms)


def test_an_example_decodes_the_same_through_faults_and_on_the_owner(example, address):
    with Replica(address) as front, Replica(address) as owner:
        front.owner_address = owner.address
        front.faults += ["full", "lose reply"]
        for fault in ["lose request", "lose reply", "reset", "full"]:
            owner.faults += [fault, None]
        owner.refusals = {20: full(retry_delay_ms=1)}
        done = example.decode(front.address)
    assert output(done).splitlines() == example.first_lines[2:]
    assert done.stderr.count("retrying after") == 7
    assert front.calls == {"OpenCache": 3}
    assert owner.calls == {"BatchStream": 5, "ReleaseCache": 1}
    assert live_caches(address) == 0  # The lost reply to OpenCache left none behind.


def test_an_example_gives_up_where_a_retry_is_pointless(example, address):
    with Replica(address) as proxy:
        proxy.refusals = {3: full(retry_delay_ms=0)}
        done = example.decode(proxy.address)
    assert (done.returncode, len(proxy.batches)) == (1, 3)
    assert "no room" in done.stderr
    assert live_caches(address) == 0


@pytest.mark.parametrize("project", ["the examples", "another project"])
def test_go_resolves_the_module_of_the_stubs(tmp_path, project):
    """Debian's sources stand in for the modules that Go would download."""
    for part in ["client/go", "client/examples/go"]:
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("build"))
    script = f"export GOPROXY=off GOSUMDB=off GOFLAGS=-mod=mod ATTND_CHECKOUT={tmp_path}\n"
    if project == "the examples":
        script += "cd client/examples/go\n"
    else:
        script += "cp -r client/examples/go/decode other && cd other && go mod init other\n"
        script += commands("The stubs in your own module")
    for module in GO_MODULES:
        folder = shutil.copytree(
            f"/usr/share/gocode/src/{module}", tmp_path / module, copy_function=os.symlink
        )
        (folder / "go.mod").unlink(missing_ok=True)
        (folder / "go.mod").write_text(f"module {module}\ngo 1.19\n")
        script += f"go mod edit -replace={module}={folder}\n"
    script += "go list -deps -f '{{.ImportPath}} {{.Dir}}' ./..."
    assert f"attnd/v1 {tmp_path}/client/go/v1\n" in output(shell(script, "", tmp_path))


def test_the_page_names_the_packages_that_the_script_installs():
    script = (ROOT / "scripts/test-examples").read_text()
    for language in ["Go", "Java"]:
        named = re.search(r"Install `(.*?)`", section(f"{language} with Debian's packages"), re.S)
        installed = re.search(rf"{language.upper()}_PACKAGES=\((.*?)\)", script, re.S)
        assert named[1].split() == [entry.split(":")[0] for entry in installed[1].split()]


def test_grpcurl_looks_around(address):
    text = output(shell(commands("Look around"), address))
    assert "rpc AttendStream (" in text
    assert '"DEVICE_KIND_CPU"' in text


@pytest.mark.parametrize("heading", ["A unary call", "A streamed call"])
def test_grpcurl_gets_the_answer_that_the_page_gives(address, heading):
    answer = float(output(shell(commands(heading), address)))
    assert answer == pytest.approx(math.e / (1 + math.e), abs=1e-6)
    assert f"{answer:.6f}" in section("A unary call")
