"""The real server, and the inputs that several test files share."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import attnd

BIN_DIR = Path(os.environ.get("ATTND_BIN_DIR") or Path(__file__).resolve().parents[2] / "build/bin")
LIBRARY = BIN_DIR.parent / "lib" / "libattnd_kernels.so"
TRANSPORTS = ["unary", "stream"]
PATIENCE_SECONDS = 120


def program(name):
    path = BIN_DIR / name
    if not path.exists():
        pytest.fail(f"{path} does not exist: build it, or set ATTND_BIN_DIR", pytrace=False)
    return str(path)


def clean_environment():
    """Without the variables that stand for flags, and those that set up traces."""
    return {key: x for key, x in os.environ.items() if not key.startswith(("ATTND_", "OTEL_"))}


def as_keywords(flags):
    """Turns a command line's flags into those of attnd.serve()."""
    keywords = {}
    for word in map(str, flags):
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            name = flag.replace("-", "_")
            keywords[name] = value if equals else True
        else:
            keywords[name] = word
    return keywords


@contextlib.contextmanager
def run_server(*flags, **options):
    """Yields the address of a new attnd, and checks that it stops cleanly afterwards."""
    with start_server(*flags, **options) as server:
        yield server.address


@contextlib.contextmanager
def start_server(*flags, device="cpu", listen="127.0.0.1:0", stop=signal.SIGTERM, env=None):
    """Like run_server(), but yields an attnd.Server. A test that stops it must use `stop`.

    `env` adds to its environment. With device="cuda", it skips the test if the machine or the
    build has no GPU support.
    """
    keywords = dict(device=device, listen=listen, cache_bytes="512MiB", max_queue_bytes="3GiB")
    keywords |= dict(cache_drain_time=None) | as_keywords(flags)
    try:
        server = attnd.serve(
            program=program("attnd"), env=clean_environment() | (env or {}), **keywords
        )
    except attnd.Error as error:
        text = error.message
        if device == "cuda" and "exited with status 1:" in text and "no usable GPU" in text:
            reason = text.splitlines()[-1]
            skip_without_gpu(reason, built_for_one="built without CUDA" not in text)
        raise
    try:
        yield server
        server.process.send_signal(stop)
        expected = 0 if stop == signal.SIGTERM else -stop
        assert server.process.wait(PATIENCE_SECONDS) == expected, server.log
    finally:
        server.process.kill()
        server.close()


@contextlib.contextmanager
def sharing_server(*flags, **options):
    """Like start_server(), with a socket for regions."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for a socket.
        flags = "--region-socket", f"{folder}/regions", "--cache-drain-time", "1ms", *flags
        with start_server(*flags, **options) as server:
            yield server


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def machine_has_gpu():
    """CUDA is not asked, so this is true even if the driver or attnd's use of it is broken."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0")[:1] in ("", "-")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def skip_without_gpu(reason, *, built_for_one):
    """Ends a test that could not open a GPU. It fails if the GPU should have worked."""
    if os.environ.get("ATTND_TEST_REQUIRE_GPU") == "1":
        pytest.fail(f"ATTND_TEST_REQUIRE_GPU is set, but: {reason}", pytrace=False)
    if built_for_one and machine_has_gpu():
        pytest.fail(f"this machine has a GPU, but: {reason}", pytrace=False)
    pytest.skip(f"needs a GPU: {reason}")


def random_qkv(
    dtype=np.float16, *, batch=2, q_len=37, kv_len=53, heads=4, kv_heads=2, d=64, dv=None
):
    random = np.random.default_rng(0)
    shapes = [
        (batch, q_len, heads, d),
        (batch, kv_len, kv_heads, d),
        (batch, kv_len, kv_heads, dv or d),
    ]
    return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def assert_same_bits(result, expected):
    for ours, theirs in [(result.out, expected.out), (result.lse, expected.lse)]:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(ours.view(np.uint8), theirs.view(np.uint8))


@contextlib.contextmanager
def fails(code=grpc.StatusCode.INVALID_ARGUMENT, match=None):
    with pytest.raises(attnd.Error, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value
