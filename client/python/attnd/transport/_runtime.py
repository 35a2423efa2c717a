"""Declares everything that the client waits for, as an interface.

The logic is written once, as coroutines that await only a Runtime. _aio.py implements it on the
event loop. _blocking.py implements it with calls that block, so that its coroutines never suspend,
and need no loop.
"""

import contextlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import grpc

from attnd._deadline import Deadline
from attnd._errors import Error

T = TypeVar("T")
Job: TypeAlias = Coroutine[Any, Any, T]
Metadata: TypeAlias = tuple[tuple[str, str], ...]
ChannelOptions: TypeAlias = Sequence[tuple[str, Any]]


class Stream(Protocol):
    async def read(self) -> bytes | None:
        """Returns the next message, or None once the call has ended with OK."""

    def cancel(self) -> None: ...


class Waiter(Protocol):
    """Waits on one socket that doesn't block."""

    def check_caller(self) -> None:
        """Raises Error if this caller may not wait here. Ask before sending anything."""

    async def wait(self, until: float, to_write: bool, *, spins: bool = True) -> None:
        """Returns once the socket may be ready, or at `until` by time.monotonic().

        With `spins`, it may keep the CPU for a while before it sleeps.
        """


class Channel(Protocol):
    """Carries serialized messages. A call that fails raises CallError."""

    async def call(
        self, method: str, message: bytes, metadata: Metadata, deadline: Deadline
    ) -> bytes: ...

    def start(self, method: str, message: bytes, metadata: Metadata, deadline: Deadline) -> Stream:
        """Works as call() does, but returns a stream of one reply that any thread can cancel."""

    def stream(
        self, method: str, messages: Iterator[bytes], metadata: Metadata, deadline: Deadline
    ) -> Stream:
        """Sends `messages` in the background."""

    def waiter(self, descriptor: int) -> Waiter:
        """Returns a waiter for a socket that the channel's callers use."""

    async def close(self) -> None:
        """Cancels the calls that are under way."""


class Lock(Protocol):
    async def acquire(self, deadline: Deadline) -> None:
        """Raises Error once the deadline has passed."""

    def release(self) -> None: ...


class Queue(Protocol):
    def post(self, item: str) -> None:
        """Adds an item. It takes no lock, so a finalizer may call it, on any thread."""

    async def take(self, deadline: Deadline) -> str | None:
        """Returns the oldest item, or None at the deadline."""


class Runtime(Protocol):
    def open_channel(
        self, address: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> Channel: ...

    def lock(self) -> Lock: ...

    def queue(self) -> Queue: ...

    def spawn(self, job: Job[None]) -> None:
        """Runs `job` in the background. It is no part of the caller's trace."""

    async def gather(self, jobs: Sequence[Job[T]]) -> list[T | Error]:
        """Runs the jobs side by side, each to its result or its Error."""

    async def compute(self, work: Callable[[], T]) -> T:
        """Runs what blocks for a while. If the caller is cancelled, it still runs to its end."""

    async def sleep(self, seconds: float) -> None: ...

    async def resolve(self, host: str, deadline: Deadline) -> list[str]:
        """Returns the IP addresses of `host`. Raises OSError."""


async def holding(lock: Lock, deadline: Deadline) -> contextlib.ExitStack[bool | None]:
    """Acquires the lock, for use as `with await holding(lock, deadline):`."""
    await lock.acquire(deadline)
    held = contextlib.ExitStack()
    held.callback(lock.release)
    return held


async def outcome(job: Job[T]) -> T | Error:
    """Returns the job's result, or the Error that it raised."""
    try:
        return await job
    except Error as error:
        return error


def raise_first(outcomes: Sequence[T | Error]) -> list[T]:
    """Raises the first Error among the outcomes. If there is none, it returns them."""
    results = []
    for each in outcomes:
        if isinstance(each, Error):
            raise each
        results.append(each)
    return results
