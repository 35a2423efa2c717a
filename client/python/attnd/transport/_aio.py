"""Implements Runtime for AsyncClient, with tasks and grpc.aio."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import socket
import time
from collections.abc import Callable, Iterator, Sequence

import grpc

from attnd._deadline import NEVER, Deadline, lock_timed_out
from attnd._errors import Error
from attnd.transport._call_error import CallError
from attnd.transport._runtime import ChannelOptions, Job, Metadata, T, outcome

_tasks: set[asyncio.Task[None]] = set()  # The loop holds only weak references to them.


def _spawn(job: Job[None]) -> asyncio.Task[None]:
    task = asyncio.create_task(job, name="attnd")
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


@contextlib.contextmanager
def _call_errors() -> Iterator[None]:
    task = asyncio.current_task()
    cancellations = task.cancelling() if task else 0
    try:
        yield
    except grpc.aio.AioRpcError as error:
        trailers = error.trailing_metadata()
        raise CallError.from_status(error.code(), error.details(), trailers) from None
    except grpc.aio.UsageError as error:  # How a closed channel refuses a call.
        raise CallError(grpc.StatusCode.CANCELLED, str(error)) from None
    except asyncio.CancelledError:
        if task and task.cancelling() > cancellations:
            raise
        # gRPC says this of a call on a channel that is closed under it, too.
        raise CallError(grpc.StatusCode.CANCELLED, "the channel was closed") from None


class _Unary:
    def __init__(self, call: grpc.aio.UnaryUnaryCall[bytes, bytes]) -> None:
        self._call: grpc.aio.UnaryUnaryCall[bytes, bytes] | None = call

    async def read(self) -> bytes | None:
        with _call_errors():
            reply = await self._call if self._call else None
        self._call = None
        return reply

    def cancel(self) -> None:
        if self._call:
            self._call.cancel()


class _Stream:
    """A stream that sends only its header until that is answered, so no write hides a refusal."""

    def __init__(
        self, channel: grpc.aio.Channel, method: str, metadata: Metadata, deadline: Deadline
    ) -> None:
        self._call: grpc.aio.StreamStreamCall[bytes, bytes]
        with _call_errors():
            start: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(method)
            self._call = start(timeout=deadline.seconds_left(), metadata=metadata)
        self._replies = aiter(self._call)  # Its read() drops what is unread when the status comes.

    def start(self, messages: Iterator[bytes]) -> None:
        self._answered = asyncio.Event()
        self._failure: Exception | None = None
        self._upload = _spawn(self._send(messages))

    async def read(self) -> bytes | None:
        try:
            with _call_errors():
                message = await anext(self._replies, None)
        except CallError as error:
            raise self._failure or error from None
        self._answered.set()
        return message

    def cancel(self) -> None:
        # A finalizer may call this, on any thread.
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._upload.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        self._call.cancel()
        self._upload.cancel()

    async def _send(self, messages: Iterator[bytes]) -> None:
        try:
            for message in messages:
                # If a write fails, the next read() says why.
                with contextlib.suppress(CallError, asyncio.InvalidStateError), _call_errors():
                    await self._call.write(message)
                await self._answered.wait()
                if self._call.done():
                    return
        except Exception as error:  # Such as no memory for a chunk.
            self._failure = error
            self._call.cancel()
        with contextlib.suppress(grpc.aio.BaseError):
            await self._call.done_writing()


class _Waiter:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._loop = asyncio.get_running_loop()

    def check_caller(self) -> None:
        _check_loop(self._loop)

    async def wait(self, until: float, to_write: bool, *, spins: bool = True) -> None:
        loop = self._loop
        ready = loop.create_future()
        (loop.add_writer if to_write else loop.add_reader)(self._descriptor, _wake, ready)
        timer = loop.call_later(until - time.monotonic(), _wake, ready)
        try:
            await ready
        finally:
            timer.cancel()
            (loop.remove_writer if to_write else loop.remove_reader)(self._descriptor)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _check_loop(own: asyncio.AbstractEventLoop) -> None:
    if asyncio.get_running_loop() is not own:
        message = "an AsyncClient belongs to the event loop that first used it"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)


class _Channel:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()

    async def call(
        self, method: str, message: bytes, metadata: Metadata, deadline: Deadline
    ) -> bytes:
        with _call_errors():
            return await self._start(method, message, metadata, deadline)

    def start(self, method: str, message: bytes, metadata: Metadata, deadline: Deadline) -> _Unary:
        with _call_errors():
            return _Unary(self._start(method, message, metadata, deadline))

    def stream(
        self, method: str, messages: Iterator[bytes], metadata: Metadata, deadline: Deadline
    ) -> _Stream:
        stream = _Stream(self._on_own_loop(), method, metadata, deadline)
        stream.start(messages)
        return stream

    def waiter(self, descriptor: int) -> _Waiter:
        _check_loop(self._loop)
        return _Waiter(descriptor)

    async def close(self) -> None:
        await self._channel.close(None)

    def _start(
        self, method: str, message: bytes, metadata: Metadata, deadline: Deadline
    ) -> grpc.aio.UnaryUnaryCall[bytes, bytes]:
        start: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        start = self._on_own_loop().unary_unary(method)
        return start(message, timeout=deadline.seconds_left(), metadata=metadata)

    def _on_own_loop(self) -> grpc.aio.Channel:
        _check_loop(self._loop)
        return self._channel


class _Lock:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def acquire(self, deadline: Deadline) -> None:
        if deadline is NEVER:
            await self._lock.acquire()
            return
        try:
            async with asyncio.timeout(deadline.seconds_left()):
                await self._lock.acquire()
        except TimeoutError:
            raise lock_timed_out() from None

    def release(self) -> None:
        self._lock.release()


class _Queue:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._items = asyncio.Queue[str]()

    def post(self, item: str) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._items.put_nowait, item)

    async def take(self, deadline: Deadline) -> str | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline.seconds_left()):
                return await self._items.get()
        return None


class AioRuntime:
    def open_channel(
        self, address: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> _Channel:
        if credentials is None:
            return _Channel(grpc.aio.insecure_channel(address, options))
        return _Channel(grpc.aio.secure_channel(address, credentials, options))

    def lock(self) -> _Lock:
        return _Lock()

    def queue(self) -> _Queue:
        return _Queue()

    def spawn(self, job: Job[None]) -> None:
        contextvars.Context().run(_spawn, job)

    async def gather(self, jobs: Sequence[Job[T]]) -> list[T | Error]:
        if len(jobs) == 1:  # Saves a task.
            return [await outcome(jobs[0])]
        return await asyncio.gather(*map(outcome, jobs))

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def resolve(self, host: str, deadline: Deadline) -> list[str]:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(deadline.seconds_left()):
            addresses = await loop.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        return [str(found[4][0]) for found in addresses]


AIO = AioRuntime()
