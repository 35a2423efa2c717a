"""Runs a server as a child of this process."""

import collections
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Self

import grpc

from attnd._errors import Error, invalid

Flag = str | int | float | bool | os.PathLike[str] | None

_DEFAULT_FLAGS: dict[str, Flag] = {
    "listen": "127.0.0.1:0",
    "admin_listen": "127.0.0.1:0",
    # By itself, a server takes three quarters of a GPU.
    "max_queue_bytes": "1GiB",
    "cache_bytes": "1GiB",
    "cache_drain_time": "1ms",  # A cache that was left open must not hold up close().
}
_READY = re.compile(r"attnd ready listen=(.+) admin=(\S+)")
_LOG_LINES = 10_000
_MAX_START_SECONDS = 86_400
_EXIT_STATUS_OF_A_BAD_FLAG = 2


def serve(
    *,
    program: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    start_timeout: float = 300,
    **flags: Flag,
) -> "Server":
    """Starts attnd on a free port of this machine, and returns once it is ready for calls.

    Args:
        program: The server to run. By default it is that of the package attnd-server, or else the
            attnd on the PATH.
        env: The server's whole environment. By default it is this process's.
        start_timeout: How many seconds the start may take.
        **flags: The server's flags, as in cache_bytes="4GiB" for --cache-bytes. Both memory pools
            are 1 GiB by default. None leaves a flag out, so that the server's own default applies.

    Raises:
        Error: The server did not start. The message holds what the server printed.
    """
    if not isinstance(start_timeout, int | float) or not 0 < start_timeout <= _MAX_START_SECONDS:
        raise invalid(
            "start_timeout", repr(start_timeout), f"over 0 and at most {_MAX_START_SECONDS} seconds"
        )
    for name, text in (env or {}).items():
        if not isinstance(text, str | bytes | os.PathLike):
            raise invalid(f"env[{name!r}]", repr(text), "a text")
    command = [_find_program(program)]
    for name, value in (_DEFAULT_FLAGS | flags).items():
        if value is not None:
            command.append(_argument(name, value))
    return Server(command, env, start_timeout)


class Server:
    """A server that serve() has started. It runs until it is closed, or until this process ends.

    Attributes:
        address: What to give to a Client.
        admin_address: The HOST:PORT of its admin port.
        process: The server's process.
    """

    def __init__(self, command: list[str], env: Mapping[str, str] | None, timeout: float) -> None:
        self.address = self.admin_address = ""
        self._lines: collections.deque[str] = collections.deque(maxlen=_LOG_LINES)
        self._ready_or_ended = threading.Event()
        started: Future[subprocess.Popen[bytes]] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(command, env, started), name="attnd server", daemon=True
        )
        self._thread.start()
        self.process = started.result()
        try:
            self._await_ready(timeout)
        except BaseException:
            self._kill()
            raise

    @property
    def log(self) -> str:
        """The last 10,000 lines that the server has logged."""
        return "".join(self._lines.copy())

    def close(self) -> None:
        """Stops the server, and waits until it has finished the requests that it has accepted."""
        try:
            self.process.terminate()
            self.process.wait()
        finally:  # The wait may have been interrupted.
            self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<attnd.Server at {self.address}, pid {self.process.pid}>"

    def _kill(self) -> None:
        self.process.kill()
        self.process.wait()
        # The thread still reads the last lines. A wrapper's children might hold its pipe for ever.
        self._thread.join(timeout=10)

    def _await_ready(self, timeout: float) -> None:
        if not self._ready_or_ended.wait(timeout):
            code, what = grpc.StatusCode.DEADLINE_EXCEEDED, f"was not ready after {timeout} s"
        elif self.address:
            return
        elif (status := self.process.wait()) < 0:
            code, what = grpc.StatusCode.FAILED_PRECONDITION, f"died of signal {-status}"
        elif status == _EXIT_STATUS_OF_A_BAD_FLAG:
            code, what = grpc.StatusCode.INVALID_ARGUMENT, "refused its flags"
        else:
            code, what = grpc.StatusCode.FAILED_PRECONDITION, f"exited with status {status}"
        raise Error(code, f"attnd {what}:\n{self.log.strip() or '(it printed nothing)'}")

    def _run(
        self,
        command: list[str],
        env: Mapping[str, str] | None,
        started: "Future[subprocess.Popen[bytes]]",
    ) -> None:
        """Starts the server, and reads its output until it exits.

        The tether ties the server to the thread that starts it. The caller's thread may end long
        before its process does, so this has a thread of its own.
        """
        tether = [sys.executable, "-P", "-S", str(Path(__file__).with_name("_tether.py"))]
        try:
            process = subprocess.Popen(
                [*tether, str(os.getpid()), *command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C in a notebook or a shell is not for the server.
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with process:
            assert process.stdout
            for raw in process.stdout:
                line = raw.decode(errors="replace")
                if not self.address and (ready := _READY.match(line)):
                    self.address, self.admin_address = ready.groups()
                    self._ready_or_ended.set()
                else:
                    self._lines.append(line)
        self._ready_or_ended.set()


def _find_program(program: str | os.PathLike[str] | None) -> str:
    if program is not None:
        if found := shutil.which(os.fspath(program)):
            return found
        raise invalid("program", repr(os.fspath(program)), "a program that can be run")
    package = importlib.util.find_spec("attnd_server")
    if package and package.origin:
        return str(Path(package.origin).with_name("bin") / "attnd")
    if found := shutil.which("attnd"):
        return found
    raise Error(
        grpc.StatusCode.FAILED_PRECONDITION,
        "found no server: install the wheel attnd-server, put attnd on the PATH, or pass program=",
    )


def _argument(name: str, value: Flag) -> str:
    if isinstance(value, bool):
        text = str(value).lower()
    elif isinstance(value, float) and value.is_integer():  # A size, such as 4e9, must be whole.
        text = str(int(value))
    else:
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not text or "\0" in text:  # After "--name=", the server would take the next flag as a value.
        raise invalid(name, repr(text), "a text that is not empty and has no NUL, or None")
    return f"--{name.replace('_', '-')}={text}"
