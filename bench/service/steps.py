#!/usr/bin/env python3
"""Times what a model pays for attnd, and holds each ratio against its floor and its target.

  step    A decode step on a cache of --keys tokens from each client, back to back and after busy
          pauses of 700 us. Also the CPU that an idle server with open streams takes.
  traces  The same step on a server that exports a span for each call, and on one that does not.
  batch   The same step on --caches caches at once.
  large   A stateless request of --keys tokens over TCP and by CUDA IPC, and the same as a prompt.
  model   A model of Llama-3-8B's shape on the server's GPU: with local sdpa, over TCP and by IPC.
  shared  Several models of Llama-3.2-1B's shape on the CPU, which all go on from one long context.

Whatever is compared is timed in turns, and the median of the turns counts. The first answer of each
client is checked against float64, and a model's logits against those of local attention.

It needs the Python client's dependencies. `model`, `shared` and CUDA IPC also need PyTorch and
transformers, and `traces` needs opentelemetry-api. On a CPU, try: --device cpu --tiny
"""

import argparse
import contextlib
import functools
import json
import os
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import python_client
import step_report
from data_path import generator
from package import attnd
from processes import WARM_UP_SHARE, Child, ChildError, Figures, Load, Server, program, run_and_exit
from python_steps import Steps
from workloads import Workload, workloads

CPUS = len(os.sched_getaffinity(0))
CONNECTIONS = 8 if CPUS >= 16 else 4  # The clients' default.
PARTS = ("step", "traces", "batch", "large", "model", "shared")
PAUSE_US = 700
TURNS = 3
TRACED_TURNS = 9  # A few percent are to be told apart.
TRACE_ID, SPAN_ID = 0x4BF92F3577B34DA6A3CE929D0E0E4736, 0xF067AA0BA902B7
LEAST_COSINE = 0.5  # Rounding costs random weights a few hundredths, and wrong keys nearly all.
SIZES = dict(keys=8192, caches=64, prompt=4096, tokens=20, context=32768, processes=4, seconds=0.7)
TINY_SIZES = dict(keys=256, caches=8, prompt=64, tokens=5, context=256, processes=2, seconds=0.1)

Timer = Callable[[float], Figures]  # Runs for so many seconds.


class Run:
    """The server, and the figures so far. Each part is the method of its name."""

    def __init__(self, stack: contextlib.ExitStack, args: argparse.Namespace) -> None:
        self.figures: dict[str, Figures] = {}
        self._args = args
        self._known = workloads(args.keys, None)
        self._device = "cuda:0" if args.device == "cuda" else args.device
        self._has_gpu = self._device != "cpu"
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [program("attnd"), "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]
        command += [f"--device={self._device}", f"--region-socket={folder}/regions"]
        command += [f"--store=file:{folder}"] * ("shared" in args.parts)
        if self._has_gpu:  # The model needs the rest of the GPU.
            command += ["--cuda-ipc", "--cache-bytes=12GiB", "--max-queue-bytes=8GiB"]
        command += shlex.split(args.attnd_flags)
        self.server = Server(stack, "attnd", command, args.timeout)

    def step(self, stack: contextlib.ExitStack) -> None:
        decode = self._known["decode"]
        python = Steps(stack, self.server.address, decode)
        self._in_turns(
            {
                "step cpp": self._cpp(stack, decode),
                "step python": python.run,
                "paused cpp": self._cpp(stack, decode, f"--pause_us={PAUSE_US}"),
                "paused python": functools.partial(python.run, pause_us=PAUSE_US),
            }
        )
        seconds = 5 * self._args.seconds
        time.sleep(0.1)
        before = self.server.cpu_seconds()
        time.sleep(seconds)
        self._record(
            "idle server", {"percent": 100 * (self.server.cpu_seconds() - before) / seconds}
        )

    def traces(self, stack: contextlib.ExitStack) -> None:
        from opentelemetry import trace

        decode, timeout = self._known["decode"], self._args.timeout
        command = [sys.executable, str(Path(__file__).with_name("collector.py"))]
        collector = Server(stack, "collector", command, timeout)
        command = [program("attnd"), "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]
        command += [f"--device={self._device}", "--cache-bytes=1GiB", "--max-queue-bytes=1GiB"]
        command += shlex.split(self._args.attnd_flags)
        endpoint = f"OTEL_EXPORTER_OTLP_ENDPOINT=http://{collector.address}"
        plain = Server(stack, "attnd", command, timeout)
        traced = Server(stack, "attnd", ["env", endpoint, *command], timeout)
        python = Steps(stack, traced.address, decode)

        def in_a_span(seconds: float) -> Figures:
            context = trace.SpanContext(TRACE_ID, SPAN_ID, False, trace.TraceFlags(1))
            with trace.use_span(trace.NonRecordingSpan(context)):
                return python.run(seconds)

        traceparent = f"--traceparent=00-{TRACE_ID:032x}-{SPAN_ID:016x}-01"
        timers = {
            "untraced cpp": self._cpp(stack, decode, server=plain),
            "traced cpp": self._cpp(stack, decode, traceparent, server=traced),
            "untraced python": Steps(stack, plain.address, decode).run,
            "traced python": in_a_span,
        }
        self._in_turns(timers, TRACED_TURNS)
        outcomes = "exported", "dropped", "failed"
        spans = {x: traced.metric(f'attnd_spans_total{{outcome="{x}"}}') for x in outcomes}
        self._record("spans", spans)
        if spans["dropped"] or spans["failed"]:
            raise ValueError("some spans were lost, so not every call was traced")

    def batch(self, stack: contextlib.ExitStack) -> None:
        decode, caches = self._known["decode"], self._args.caches
        self._in_turns(
            {
                "batch cpp": self._cpp(stack, decode, f"--caches={caches}"),
                "batch python": Steps(stack, self.server.address, decode, caches).run,
                "many python": Steps(stack, self.server.address, decode, caches, singly=True).run,
            }
        )

    def large(self, stack: contextlib.ExitStack) -> None:
        large, timeout = self._known["large"], self._args.timeout
        command = [program("service_bench"), f"--echo_threads={max(2, min(CPUS // 2, 8))}"]
        caller = generator("spread_echo", f"--connections={CONNECTIONS}")
        bare = Load(stack, Server(stack, "echo", command, timeout), large, 1, 1, timeout, caller)

        def python(seconds: float, *, cuda_ipc: bool = False) -> Figures:
            ((_, figures),) = python_client.measure(
                self.server.address,
                large,
                connections=[] if cuda_ipc else [CONNECTIONS],
                shared_memory=False,
                cuda_ipc=cuda_ipc,
                seconds=seconds,
            )
            return figures

        self._in_turns(
            {
                "large bare": functools.partial(bare.run, 1),
                "large cpp": self._cpp(stack, large),
                "large python": python,
                "prompt cpp": self._cpp(stack, large, "--prompt"),
                "prompt python": Steps(stack, self.server.address, large).run,
            }
        )
        if self._has_gpu:
            self._record("large python ipc", python(self._args.seconds, cuda_ipc=True))

    def model(self, stack: contextlib.ExitStack) -> None:
        args, ways = self._args, ["tcp", "ipc"] if self._has_gpu else ["tcp"]
        model = self._start_model(stack, "8b", self._device, CPUS // 2)
        model.receive()
        for batch in 1, 8:
            sizes = dict(batch=batch, prompt=args.prompt, tokens=args.tokens, turns=TURNS)
            (by_way,) = _ask([model], "generate", ways=["local", *ways], **sizes)
            for way, figures in by_way.items():
                self._record(f"model {batch} {way}", figures)
                if not figures["cosine"] >= LEAST_COSINE:
                    raise ValueError(f"{way}: the logits are not those of local attention")
        for way in ways:
            self._record(
                f"us by tokens {way}", *_ask([model], "step_sizes", way=way, keys=args.keys)
            )

    def shared(self, stack: contextlib.ExitStack) -> None:
        args = self._args
        writer = self._start_model(stack, "1b", self._device, CPUS // 4)
        threads = (CPUS - 4) // args.processes  # The rest is the server's.
        models = [self._start_model(stack, "1b", "cpu", threads) for _ in range(args.processes)]
        for model in writer, *models:
            model.receive()
        context = dict(name="context", length=args.context)
        with attnd.Client(self.server.address) as client:

            def used_bytes() -> int:
                return sum(device.cache_used_bytes for device in client.info().devices)

            before = used_bytes()
            _ask([writer], "save_context", **context)
            writer.kill()
            for way in "tcp", "local":
                opened = _ask(models, "take_context", way=way, **context)
                decoded = _ask(models, "decode", tokens=max(3, args.tokens // 4))
                local_bytes = sum(each["context_bytes"] for each in opened)
                held = local_bytes if way == "local" else used_bytes() - before
                token_ms = statistics.median(each["token_ms"] for each in decoded)
                self._record(f"shared {way}", {"token_ms": token_ms, "context_mib": held / 2**20})

    def _cpp(
        self,
        stack: contextlib.ExitStack,
        workload: Workload,
        *flags: str,
        server: Server | None = None,
    ) -> Timer:
        caller = generator("client", f"--connections={CONNECTIONS}", *flags)
        load = Load(stack, server or self.server, workload, 1, 1, self._args.timeout, caller)
        return functools.partial(load.run, 1)

    def _start_model(
        self, stack: contextlib.ExitStack, shape: str, device: str, threads: int
    ) -> Child:
        command = [sys.executable, str(Path(__file__).with_name("model.py")), f"--device={device}"]
        command += [f"--shape={'tiny' if self._args.tiny else shape}"]
        command += [f"--address={self.server.address}", f"--threads={max(1, threads)}"]
        return Child(stack, command, self._args.timeout)

    def _in_turns(self, timers: Mapping[str, Timer], count: int = TURNS) -> None:
        for timer in timers.values():
            timer(WARM_UP_SHARE * self._args.seconds)
        turns = [[timer(self._args.seconds) for timer in timers.values()] for _ in range(count)]
        for name, runs in zip(timers, zip(*turns, strict=True), strict=True):
            self._record(name, {key: statistics.median(x[key] for x in runs) for key in runs[0]})

    def _record(self, name: str, figures: Figures) -> None:
        self.figures[name] = figures
        print(step_report.row(name, figures), flush=True)


def _ask(models: list[Child], method: str, **keywords: Any) -> list[Any]:
    """Has all the models run the method at once."""
    for model in models:
        model.send(json.dumps([method, keywords]))
    return [json.loads(model.receive()) for model in models]


def run(args: argparse.Namespace, stack: contextlib.ExitStack) -> bool:
    """Returns whether every part ran. A part that fails doesn't stop the others."""
    began, failures = time.monotonic(), {}
    measured = Run(stack, args)
    print(f"{args.device}, {CPUS} CPUs, {args.keys} keys, server at {measured.server.address}")
    for part in args.parts:
        try:
            with contextlib.ExitStack() as own:
                getattr(measured, part)(own)
        except (ChildError, ImportError, OSError, ValueError, attnd.Error) as error:
            failures[part] = f"{error}\n{measured.server.log()}".strip()
            print(f"{part} FAILED: {failures[part]}")
        print(f"({part} ended after {time.monotonic() - began:.0f} s)", flush=True)
        report = {"options": vars(args), "figures": measured.figures, "failures": failures}
        args.json.write_text(json.dumps(report, indent=2, default=str) + "\n")
    print("", *step_report.profile(measured.figures), sep="\n")
    print("", *step_report.ratios(measured.figures), sep="\n")
    return not failures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--device", default="cuda", help="cuda, cuda:N or cpu")
    add("--attnd-flags", default="", help="such as --attnd-flags='--workers-per-device 4'")
    add("--tiny", action="store_true", help="small models, and small defaults for the next seven")
    add("--keys", type=int, help="in step, traces, batch and large: 8192")
    add("--caches", type=int, help="in batch: 64")
    add("--prompt", type=int, help="its tokens, in model: 4096")
    add("--tokens", type=int, help="that are timed in model: 20")
    add("--context", type=int, help="its tokens, in shared: 32768")
    add("--processes", type=int, help="in shared: 4")
    add("--seconds", type=float, help="for each turn: 0.7")
    add("--timeout", type=float, default=120, help="seconds for a start, a set-up or a reply")
    add("--json", type=Path, default=Path("steps.json"), help="where to write the figures")
    args = parser.parse_args()
    for name, default in (TINY_SIZES if args.tiny else SIZES).items():
        if getattr(args, name) is None:
            setattr(args, name, default)
    for name in *SIZES, "timeout":
        if not 0 < (value := getattr(args, name)) < float("inf"):
            parser.error(f"--{name}: got {value}, expected a positive number")
    return args


def main() -> None:
    args = parse_arguments()
    run_and_exit(lambda stack: run(args, stack))


if __name__ == "__main__":
    main()
