"""The servers and the load generators of service.py, as child processes."""

import contextlib
import ctypes
import functools
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workloads import Workload

Figures = dict[str, float]
WARM_UP_SHARE = 0.25
RESIDENT_SAMPLE_SECONDS = 0.01
_READY = r"\w+ ready listen=(\S+)(?: admin=(\S+))?"


class ChildError(Exception):
    pass


def run_and_exit(run: Callable[[contextlib.ExitStack], bool]) -> None:
    """Runs a benchmark, and ends the children on its stack. `run` returns whether it was whole."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # Ends the children too.
    try:
        with contextlib.ExitStack() as stack:
            complete = run(stack)
    except (ChildError, OSError) as error:
        sys.exit(str(error))
    sys.exit(0 if complete else 1)


def program(name: str) -> str:
    """From ATTND_BIN_DIR, the bundle that holds this file, or the checkout's build."""
    root = Path(__file__).resolve().parents[2]
    folders = [root / "bin", root / "build" / "bin"]
    if chosen := os.environ.get("ATTND_BIN_DIR"):
        folders.insert(0, Path(chosen))
    for folder in folders:
        if (folder / name).exists():
            return str(folder / name)
    raise ChildError(f"{name} is in none of {', '.join(map(str, folders))}: build it")


class Child:
    """A process that is spoken to in lines, and killed when `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack, command: Sequence[str], timeout: float) -> None:
        self._timeout = timeout
        self._log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        stack.callback(self.kill)
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(self._timeout)

    def send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # receive() then says why.
            print(line, file=self._process.stdin, flush=True)

    def receive(self, extra_seconds: float = 0) -> str:
        timeout = self._timeout + extra_seconds
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            raise ChildError(f"no answer within {timeout:g} s. {self.log()}") from None
        if line is None:
            self._lines.put(None)
            raise ChildError(f"exit status {self._process.wait()}. {self.log()}")
        return line

    def log(self) -> str:
        self._log.seek(0)
        return str(self._log.read()[-2000:]).strip()

    def cpu_seconds(self) -> float:
        """By the process's CPU clock. /proc counts in steps of 10 ms."""
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(self._process.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)

    @contextlib.contextmanager
    def resident_samples(self) -> Iterator[list[float]]:
        """Fills a list with MiB. Sampled, since a sandbox's kernel may keep no peak."""
        samples: list[float] = []
        over = threading.Event()

        def sample() -> None:
            pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
            samples.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)

        def watch() -> None:
            while not over.wait(RESIDENT_SAMPLE_SECONDS):
                sample()

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield samples
        finally:
            over.set()
            watcher.join()
        sample()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._lines.put(line)
        self._lines.put(None)


class Server(Child):
    def __init__(
        self, stack: contextlib.ExitStack, protocol: str, command: Sequence[str], timeout: float
    ) -> None:
        super().__init__(stack, command, timeout)
        self.protocol = protocol

    @functools.cached_property
    def address(self) -> str:
        """Waits until it has started. One that is late is killed, and so waited for only once."""
        try:
            while not (ready := re.match(_READY, line := self.receive())):
                print(line, end="", file=sys.stderr)
        except ChildError:
            self.kill()
            raise
        self._admin_address = ready[2]
        return ready[1]

    def metric(self, series: str) -> float:
        """Returns the value of one of attnd's series. Call it once `address` is known."""
        with urllib.request.urlopen(f"http://{self._admin_address}/metrics") as reply:
            return float(reply.read().decode().partition(f"\n{series} ")[2].partition("\n")[0])


class Load:
    """The clients of one workload on one server, spread over several generators."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        server: Server,
        workload: Workload,
        clients: int,
        processes: int,
        timeout: float,
        caller: list[str] | None = None,
    ) -> None:
        """`caller` is a command for one client. It replaces the generator for the protocol."""
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "inputs").write_bytes(b"".join(workload.inputs))
        command = [*(caller or [program("service_bench"), f"--protocol={server.protocol}"])]
        command += [*workload.flags(), f"--inputs={folder}/inputs", f"--address={server.address}"]
        self._server, self._processes = server, processes
        self._generators = []
        for i, share in enumerate(self._shares(clients)):
            flags = [f"--clients={share}", f"--answer={folder}/answer" if i == 0 else "--answer="]
            self._generators.append(Child(stack, command + flags, timeout))
        for generator in self._generators:
            generator.receive()
        if "--protocol=ping" not in command:  # Its bytes are not the workload's.
            workload.check((folder / "answer").read_bytes(), echoed=server.protocol == "echo")

    def run(self, clients: int, seconds: float) -> Figures:
        return self.start(clients, seconds)()

    def start(self, clients: int, seconds: float) -> Callable[[], Figures]:
        """Returns the function that waits for the end."""
        shares = self._shares(clients)
        cpu_before = self._server.cpu_seconds()
        for generator, share in zip(self._generators, shares, strict=False):
            generator.send(f"{share} {seconds}")

        def finish() -> Figures:
            lines = [generator.receive(seconds) for generator in self._generators[: len(shares)]]
            server_cpu = self._server.cpu_seconds() - cpu_before
            return summarize([json.loads(line) for line in lines], server_cpu)

        return finish

    def _shares(self, clients: int) -> list[int]:
        return [len(range(i, clients, self._processes)) for i in range(self._processes)][:clients]


def summarize(reports: list[dict[str, Any]], server_cpu_seconds: float) -> Figures:
    latencies = np.concatenate([report["latencies_us"] for report in reports])
    seconds = max(r["end"] for r in reports) - min(r["start"] for r in reports)
    means = {
        key: sum(r["sums"][key] for r in reports) / len(latencies) for key in reports[0]["sums"]
    }
    return {
        "requests": len(latencies),
        "per_second": len(latencies) / seconds,
        "p50_us": float(np.quantile(latencies, 0.5)),
        "p99_us": float(np.quantile(latencies, 0.99)),
        "server_cores": server_cpu_seconds / seconds,
        # Near 1, the figures are the generator's and not the server's.
        "busiest_generator": max(r["cpu_seconds"] for r in reports) / seconds,
        **means,
    }
