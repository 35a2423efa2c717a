"""Implements Runtime for Client, with threads and calls that block."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import queue
import select
import socket
import threading
import time
import typing
from collections.abc import Callable, Iterator, Sequence

import grpc

from attnd._deadline import Deadline, lock_timed_out
from attnd._errors import Error
from attnd.transport import _thread_pool
from attnd.transport._call_error import CallError
from attnd.transport._runtime import ChannelOptions, Job, Metadata, T, outcome, raise_first
from attnd.transport._spin import Spinner

_Starter: typing.TypeAlias = "grpc.StreamStreamMultiCallable[bytes, bytes]"


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.wanted: list[threading.RLock] = []  # The locks that the thread holds, or may hold.


_this_thread = _ThreadState()


def run(job: Job[T]) -> T:
    """Runs a coroutine that awaits only this runtime, and so ends without suspending."""
    wanted = _this_thread.wanted
    before = len(wanted)
    try:
        job.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    except BaseException:  # Ctrl-C may come just before a `try`, or at the start of a `finally`.
        while len(wanted) > before:
            with contextlib.suppress(RuntimeError):  # The thread doesn't hold it.
                wanted.pop().release()
        raise
    raise AssertionError("a blocking call was suspended")


def _call_error(error: grpc.RpcError | ValueError) -> CallError:
    if isinstance(error, ValueError):  # How a closed channel refuses a call.
        return CallError(grpc.StatusCode.CANCELLED, str(error))
    return CallError.from_status(error.code(), error.details(), error.trailing_metadata())


class _Unary:
    def __init__(self, call: grpc.Future[bytes]) -> None:
        self._call: grpc.Future[bytes] | None = call

    async def read(self) -> bytes | None:
        try:
            reply = self._call.result() if self._call else None
        except grpc.RpcError as error:
            raise _call_error(error) from None
        except grpc.FutureCancelledError:
            raise CallError(grpc.StatusCode.CANCELLED, "the call was cancelled") from None
        self._call = None
        return reply

    def cancel(self) -> None:
        if call := self._call:
            call.cancel()


class _Stream:
    def __init__(
        self, start: _Starter, messages: Iterator[bytes], metadata: Metadata, deadline: Deadline
    ) -> None:
        try:  # gRPC takes the messages on a thread of its own.
            self._call = start(messages, deadline.seconds_left(), metadata)
        except (grpc.RpcError, ValueError) as error:
            raise _call_error(error) from None

    async def read(self) -> bytes | None:
        try:
            return next(self._call, None)
        except (grpc.RpcError, ValueError) as error:
            raise _call_error(error) from None

    def cancel(self) -> None:
        self._call.cancel()


class _Waiter:
    def __init__(self, descriptor: int) -> None:
        self._spinner = Spinner()
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(descriptor, select.POLLIN)
        self._writable.register(descriptor, select.POLLIN | select.POLLOUT)

    def check_caller(self) -> None:
        pass

    async def wait(self, until: float, to_write: bool, *, spins: bool = True) -> None:
        poll = (self._writable if to_write else self._readable).poll
        if spins:
            self._spinner.wait(poll, until)
        else:
            poll(max(0, until - time.monotonic()) * 1000)


class _Channel:
    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel
        # With no serializers, these take and return bytes.
        self._unary = functools.cache(channel.unary_unary)
        self._streaming = functools.cache(channel.stream_stream)

    async def call(
        self, method: str, message: bytes, metadata: Metadata, deadline: Deadline
    ) -> bytes:
        try:
            reply: bytes = self._unary(method)(message, deadline.seconds_left(), metadata)
        except (grpc.RpcError, ValueError) as error:
            raise _call_error(error) from None
        return reply

    def start(self, method: str, message: bytes, metadata: Metadata, deadline: Deadline) -> _Unary:
        try:
            return _Unary(self._unary(method).future(message, deadline.seconds_left(), metadata))
        except (grpc.RpcError, ValueError) as error:
            raise _call_error(error) from None

    def stream(
        self, method: str, messages: Iterator[bytes], metadata: Metadata, deadline: Deadline
    ) -> _Stream:
        return _Stream(self._stream_method(method), messages, metadata, deadline)

    def waiter(self, descriptor: int) -> _Waiter:
        return _Waiter(descriptor)

    async def close(self) -> None:
        self._channel.close()

    def _stream_method(self, method: str) -> _Starter:
        try:
            return self._streaming(method)
        except ValueError as error:
            raise _call_error(error) from None


class _Lock:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # This kind knows its holder, which run() relies on.

    async def acquire(self, deadline: Deadline) -> None:
        wanted = _this_thread.wanted
        wanted.append(self._lock)
        if self._lock.acquire(False):
            return
        seconds = deadline.seconds_left()
        if not self._lock.acquire(timeout=-1 if seconds is None else seconds):
            wanted.pop()
            raise lock_timed_out()

    def release(self) -> None:
        self._lock.release()
        _this_thread.wanted.remove(self._lock)


class _Queue:
    def __init__(self) -> None:
        self._items = queue.SimpleQueue[str]()

    def post(self, item: str) -> None:
        self._items.put(item)

    async def take(self, deadline: Deadline) -> str | None:
        try:
            return self._items.get(timeout=deadline.seconds_left())
        except queue.Empty:
            return None


class BlockingRuntime:
    def open_channel(
        self, address: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> _Channel:
        if credentials is None:
            return _Channel(grpc.insecure_channel(address, options))
        return _Channel(grpc.secure_channel(address, credentials, options))

    def lock(self) -> _Lock:
        return _Lock()

    def queue(self) -> _Queue:
        return _Queue()

    def spawn(self, job: Job[None]) -> None:
        # An executor's threads would hold up the interpreter's exit.
        threading.Thread(target=run, args=(job,), name="attnd", daemon=True).start()

    async def gather(self, jobs: Sequence[Job[T]]) -> list[T | Error]:
        if not jobs:
            return []
        futures: list[concurrent.futures.Future[T | Error]]
        futures = [concurrent.futures.Future() for _ in jobs[1:]]
        for job, future in zip(jobs[1:], futures, strict=True):
            _thread_pool.start(functools.partial(run, _run_into(future, job)))
        return [await outcome(jobs[0]), *(future.result() for future in futures)]

    async def compute(self, work: Callable[[], T]) -> T:
        return work()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def resolve(self, host: str, deadline: Deadline) -> list[str]:
        async def look_up() -> list[str]:
            return [str(each[4][0]) for each in socket.getaddrinfo(host, 0, 0, socket.SOCK_STREAM)]

        # getaddrinfo() heeds neither a deadline nor Ctrl-C.
        future = concurrent.futures.Future[list[str] | Error]()
        _thread_pool.start(functools.partial(run, _run_into(future, look_up())))
        return raise_first([future.result(deadline.seconds_left())])[0]


async def _run_into(future: concurrent.futures.Future[T | Error], job: Job[T]) -> None:
    try:
        future.set_result(await outcome(job))
    except BaseException as error:
        future.set_exception(error)


BLOCKING = BlockingRuntime()
