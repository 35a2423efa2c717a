"""attnd.serve() runs a real server, and leaves none behind."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

import attnd
from support import PATIENCE_SECONDS, clean_environment, fails, program, wait_until

Code = grpc.StatusCode
GIB = 1 << 30


def serve(**keywords):
    defaults = dict(program=program("attnd"), env=clean_environment(), device="cpu")
    return attnd.serve(**defaults | keywords)


def info_of(address):
    with attnd.Client(address) as client:
        return client.info()


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_servers_run_side_by_side_with_small_pools_and_stop_cleanly():
    x = np.ones((1, 2, 1, 8), np.float32)
    with serve() as first, serve() as second, attnd.Client(first.address) as client:
        assert len({first.address, first.admin_address, second.address, second.admin_address}) == 4
        np.testing.assert_allclose(client.attention(x, x, x).out, 1, rtol=1e-6)
        (device,) = client.info().devices
        assert (device.memory_budget_bytes, device.cache_bytes) == (GIB, GIB)
    assert (first.process.returncode, second.process.returncode) == (0, 0)
    first.close()  # A second time does no harm.


def test_keywords_become_flags(tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    with serve(
        env=clean_environment() | {"ATTND_CACHE_BYTES": "2MiB", "ATTND_CUDA_IPC": "1"},
        cache_bytes=None,
        cuda_ipc=False,
        force_portable_kernels=True,
        max_queue_bytes="64MiB",
        max_streams=7.0,
        max_request_flops=1e9,
        store=f"file:{folder}",
        log_level="debug",
        log_format="json",
    ) as server:
        info = info_of(server.address)
    assert (info.limits.max_streams, info.limits.max_request_flops) == (7, 1e9)
    assert (info.limits.max_queue_bytes, info.devices[0].cache_bytes) == (64 << 20, 2 << 20)
    assert server.log.startswith("{")


@pytest.mark.parametrize(
    ("keywords", "code", "words"),
    [
        (dict(cash_bytes=1), Code.INVALID_ARGUMENT, "not expected: --cash-bytes=1"),
        (dict(cache_bytes="lots"), Code.INVALID_ARGUMENT, 'got "lots", expected a whole size'),
        (dict(device="gpu"), Code.INVALID_ARGUMENT, 'got "gpu", expected auto, cpu, cuda'),
        (dict(token_file=Path("/no/tokens")), Code.FAILED_PRECONDITION, "/no/tokens"),
        (dict(store=""), Code.INVALID_ARGUMENT, "store: got ''"),
        (dict(store="a\0b"), Code.INVALID_ARGUMENT, "has no NUL"),
        (dict(start_timeout=0), Code.INVALID_ARGUMENT, "start_timeout: got 0"),
        (dict(env={"A": 1}), Code.INVALID_ARGUMENT, "got 1, expected a text"),
        (dict(program="/no/attnd"), Code.INVALID_ARGUMENT, "program: got '/no/attnd'"),
    ],
)
def test_a_failed_start_names_its_cause(keywords, code, words):
    with fails(code, words):
        serve(**keywords)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with fails(Code.FAILED_PRECONDITION, f"(?s)status 1:.*{address}"):
            serve(listen=address)


def test_a_server_that_crashes_or_hangs_as_it_starts_is_reported(tmp_path):
    with fails(Code.FAILED_PRECONDITION, "signal 9:\nlast words"):
        serve(program=write_script(tmp_path / "crash", "echo last words >&2; kill -KILL $$"))
    with fails(Code.DEADLINE_EXCEEDED, "not ready after 0.1 s"):  # It returns once that is dead.
        serve(program=write_script(tmp_path / "hang", "exec sleep 100000"), start_timeout=0.1)


def test_the_wheels_server_comes_before_that_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setenv("PATH", str(tmp_path))
    with fails(Code.FAILED_PRECONDITION, "install the wheel attnd-server"):
        attnd.serve()
    write_script(tmp_path / "attnd", "echo from the PATH")
    with fails(Code.FAILED_PRECONDITION, "from the PATH"):
        attnd.serve()
    write_script(tmp_path / "wheel/attnd_server/bin/attnd", "echo from the wheel")
    (tmp_path / "wheel/attnd_server/__init__.py").touch()
    sys.path.append(str(tmp_path / "wheel"))
    with fails(Code.FAILED_PRECONDITION, "from the wheel"):
        attnd.serve()


def test_a_server_outlives_the_thread_that_asked_for_it():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        thread_id = pool.submit(os.readlink, "/proc/thread-self").result()
        server = pool.submit(serve).result()
    with server:
        wait_until(lambda: not Path("/proc", thread_id).exists())
        assert info_of(server.address).boot_id
    assert server.process.returncode == 0


PARENT = """if True:
    import os, signal, sys, attnd
    signal.signal(signal.SIGINT, lambda *_: None)
    server = attnd.serve(program=sys.argv[1], device="cpu")
    if (child := os.fork()) == 0:
        server.close()  # The server is not this process's to stop.
        os._exit(0)
    os.waitpid(child, 0)
    if os.fork() == 0:  # This one outlives the parent, and must not keep the server alive.
        signal.pause()
        signal.pause()
    print(server.process.pid, server.address, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("end", ["exit", "SIGKILL"])
def test_a_server_ends_with_its_parent_and_no_sooner(end):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, program("attnd")],
        env=clean_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            pid, address = parent.stdout.readline().split()
            os.killpg(parent.pid, signal.SIGINT)  # As Ctrl-C does.
            assert os.getpgid(int(pid)) != parent.pid
            assert info_of(address).boot_id
            if end == "exit":
                parent.stdin.close()
            else:
                parent.kill()
            assert parent.wait(PATIENCE_SECONDS) == (0 if end == "exit" else -signal.SIGKILL)
            wait_until(lambda: not is_running(pid))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
