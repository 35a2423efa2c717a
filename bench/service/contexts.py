#!/usr/bin/env python3
"""Times a long context on its way back from host memory and from a file store.

Each time is set against the plain copy or read of the same bytes, in the same run. Another process
decodes all the while, and its p99 in those moments is set against its p99 on the idle server. The
context has the shape of Llama-3-8B's, so 32,768 tokens take 4 GiB.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import multiprocessing.synchronize
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import ml_dtypes
import numpy as np

from package import attnd
from processes import Server, program
from workloads import DIM, HEADS, KV_HEADS

from attnd.v1.saved_pb2 import OpenCacheRequest  # isort: skip

PARTS = ("host", "store", "open")
LAYERS = 32
TOKEN_BYTES = 2 * KV_HEADS * DIM * 2  # Of one layer.
PIECE_BYTES = 8 << 20
Span = tuple[float, float]  # By time.monotonic(), which all processes share.


@functools.cache
def tensor(tokens: int, heads: int) -> Any:
    values = np.random.default_rng(heads).standard_normal((1, tokens, heads, DIM), np.float32)
    return values.astype(ml_dtypes.bfloat16)


def connect(address: str) -> attnd.Client:
    return attnd.Client(address, shared_memory=True)


def new_cache(client: attnd.Client, layers: int = LAYERS, reserve: int = 0) -> attnd.Cache:
    return client.create_cache(
        layers=layers, kv_heads=KV_HEADS, head_dim=DIM, dtype="bfloat16", reserve_tokens=reserve
    )


def filled(client: attnd.Client, tokens: int, layers: int = LAYERS, seed: int = 0) -> attnd.Cache:
    """The keys travel in shared memory, which is quickest. Decode steps are too small for it."""
    cache, values = new_cache(client, layers), tensor(tokens + 1024, KV_HEADS)
    keys = client.empty(values.shape, values.dtype)
    keys[...] = values
    for layer in range(layers):
        start = seed * LAYERS + layer
        cache.append(layer, keys[:, start : start + tokens], keys[:, :tokens])
    return cache


def token(cache: attnd.Cache) -> bytes:
    """Attends to each layer in turn, as a model does."""
    layers = range(len(cache.lengths))
    return b"".join(cache.attend(layer, tensor(1, HEADS)).out.tobytes() for layer in layers)


def timed(work: Callable[[], object]) -> Span:
    start = time.monotonic()
    work()
    return start, time.monotonic()


def seconds(spans: list[Span]) -> float:
    return statistics.median(end - start for start, end in spans)


def decode(
    address: str,
    tokens: int,
    ready: multiprocessing.synchronize.Event,
    stop: multiprocessing.synchronize.Event,
    to: Path,
) -> None:
    steps = []
    with connect(address) as client, filled(client, tokens, layers=1) as cache:
        ready.set()
        while not stop.is_set():
            steps.append(timed(lambda: token(cache)))
    np.save(to, steps)


@contextlib.contextmanager
def neighbour(address: str, tokens: int, busy: list[Span]) -> Iterator[None]:
    """Decodes in another process, and then prints its p99 within the spans that `busy` has."""
    processes = multiprocessing.get_context("spawn")
    ready, stop = processes.Event(), processes.Event()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "steps.npy"
        process = processes.Process(
            target=decode, args=(address, tokens, ready, stop, file), daemon=True
        )
        process.start()
        if not ready.wait(120):
            raise SystemExit("the decoding process did not start")
        idle = timed(lambda: time.sleep(1))
        yield
        stop.set()
        process.join()
        starts, ends = np.load(file).T

    def p99(spans: list[Span]) -> float:
        within = np.any([(starts < end) & (ends > start) for start, end in spans], axis=0)
        return float(np.quantile((ends - starts)[within], 0.99))

    ratio = p99(busy) / p99([idle])
    print(f"  others' decode p99: {1e6 * p99(busy):.0f} us, {ratio:.2f} x the idle server's")


def pinned_copy(device: str, size: int) -> Callable[[], None]:
    import torch

    host = torch.ones(size, dtype=torch.uint8, pin_memory=device != "cpu")
    target = host.to(device, copy=True)

    def copy() -> None:
        target.copy_(host, non_blocking=True)
        if device != "cpu":
            torch.cuda.synchronize()

    return copy


def parallel_read(path: Path) -> None:
    threads = len(os.sched_getaffinity(0))

    def read_share(first: int) -> None:
        piece = np.empty(PIECE_BYTES, np.uint8).data
        with path.open("rb", buffering=0) as file:
            for offset in range(first * PIECE_BYTES, path.stat().st_size, threads * PIECE_BYTES):
                os.preadv(file.fileno(), [piece], offset)

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_share, range(threads)))


@contextlib.contextmanager
def serving(args: argparse.Namespace, *flags: str) -> Iterator[tuple[str, attnd.Client]]:
    """Starts a server whose pool holds the context and a quarter of it more."""
    command = [program("attnd"), "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", *flags]
    command += [
        f"--device={args.device}",
        f"--cache-bytes={args.bytes * 5 // 4}",
        "--max-queue-bytes=2GiB",
    ]
    with contextlib.ExitStack() as stack:
        command += [f"--region-socket={stack.enter_context(tempfile.TemporaryDirectory())}/regions"]
        address = Server(stack, "attnd", command, timeout=120).address
        yield address, stack.enter_context(connect(address))


def push_out(client: attnd.Client, tokens: int) -> None:
    """Leaves the pool nearly empty, by asking for nearly all of it for a moment."""
    new_cache(client, reserve=tokens * 5 // 4 - tokens // 32).release()


def report(what: str, size: int, ours: float, plain: float, plain_name: str) -> None:
    print(f"{what}: {size / ours / 1e9:.1f} GB/s, {plain / ours:.2f} x {plain_name}", flush=True)


def from_host_memory(args: argparse.Namespace) -> None:
    copy = pinned_copy(args.device, args.bytes)
    busy: list[Span] = []
    with (
        serving(args, f"--host-cache-bytes={args.bytes * 5}") as (address, client),
        neighbour(address, args.tokens // 4, busy),
    ):
        context = filled(client, args.tokens)
        answer, resident, copies, moved = token(context), [], [], []
        for _ in range(args.rounds):
            resident.append(timed(lambda: token(context)))
            copies.append(timed(copy))
            push_out(client, args.tokens)
            before = client.info().devices[0].cache_used_bytes
            busy.append(timed(lambda: token(context)))
            moved.append(client.info().devices[0].cache_used_bytes - before)
        size = round(statistics.median(moved))
        plain = seconds(copies) * size / args.bytes
        report(
            "back from host memory", size, seconds(busy) - seconds(resident), plain, "a pinned copy"
        )

        contexts, answers = [context], [answer]
        for seed in range(1, 5):
            contexts.append(filled(client, args.tokens, seed=seed))
            answers.append(token(contexts[-1]))
        swaps = [timed(functools.partial(token, each)) for each in contexts]
        report(
            "  while another makes way",
            args.bytes,
            seconds(swaps) - seconds(resident),
            seconds(copies),
            "a pinned copy",
        )
        if [token(each) for each in contexts] != answers:
            raise SystemExit("a context gave other bits after it had moved")
        print("  four times the pool in live caches: the same bits")


def from_store(args: argparse.Namespace, folder: Path) -> None:
    busy: list[Span] = []
    with (
        serving(args, f"--store=file:{folder}") as (address, client),
        neighbour(address, args.tokens // 4, busy),
    ):
        with filled(client, args.tokens) as context:
            answer, saving = token(context), timed(lambda: context.save("context"))
        (file,) = folder.rglob("*.safetensors")
        reads = []
        for _ in range(args.rounds):
            push_out(client, args.tokens)
            reads.append(timed(lambda: parallel_read(file)))
            busy.append(timed(lambda: client.open_cache("context").release()))
        report(
            "from a file store", args.bytes, seconds(busy), seconds(reads), "a plain parallel read"
        )
        print(f"  saving it: {args.bytes / seconds([saving]) / 1e9:.1f} GB/s")
        if token(client.open_cache("context")) != answer:
            raise SystemExit("the context gave other bits after it was stored")


def open_resident(args: argparse.Namespace) -> None:
    """The server has no store. A call that does nothing stands for the time outside the server."""
    with serving(args) as (address, client), grpc.insecure_channel(address) as channel:
        with filled(client, args.tokens) as context:
            context.save("context")

        def median_time(method: str, message: bytes) -> float:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            call = channel.unary_unary(f"/attnd.v1.AttentionService/{method}")
            spans = []
            for _ in range(20):
                spans.append(timed(lambda: call(message)))
                time.sleep(0.02)  # The forks end with their leases.
            return seconds(spans)

        request = OpenCacheRequest(name="context", lease_seconds=0.1).SerializeToString()
        whole, outside = median_time("OpenCache", request), median_time("GetServerInfo", b"")
        print(
            f"opening a resident context: {1e6 * (whole - outside):.0f} us more than an empty call"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tokens", type=int, default=32768, help="at least 4096")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where the store goes (default: the temporary folder)")
    args = parser.parse_args()
    args.bytes = LAYERS * args.tokens * TOKEN_BYTES
    if "host" in args.parts:
        from_host_memory(args)
    if "store" in args.parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            from_store(args, Path(folder))
    if "open" in args.parts:
        open_resident(args)


if __name__ == "__main__":
    main()
