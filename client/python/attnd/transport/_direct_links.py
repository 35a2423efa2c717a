"""Keeps the client's own connections to one server open from one call to the next."""

import collections
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import grpc

from attnd._deadline import NEVER, Deadline
from attnd._errors import closed
from attnd.transport import _trace
from attnd.transport._call_error import CallError, timed_out
from attnd.transport._direct_link import DirectLink
from attnd.transport._link import KEEPALIVE_SECONDS, Link
from attnd.transport._route import Endpoint
from attnd.transport._runtime import Runtime
from attnd.v1.attention_pb2 import (
    FEATURE_BATCH_TIMEOUT,
    FEATURE_BATCH_TRACES,
    GetServerInfoResponse,
)
from attnd.wire import _framing
from attnd.wire._framing import Message

_MOST_LINKS = 128  # Each takes a descriptor at either end.
_MOST_BATCH_STREAMS = 16  # Each holds one of the server's max_streams, even while it is idle.
_MOST_CONNECTIONS_TRIED = 64  # A balancer may give each new connection to another replica.
# After a search for the owner has failed, searches take at most this share of the time.
_SEARCH_SHARE = 0.1
_LEAST_PAUSE_SECONDS = 1.0

_log = logging.getLogger("attnd")


class Cancellation:
    """Lets any thread end the calls that it is given to, and those that it will be given to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Keeps a late cancel() from a link's next borrower.
        self._links: list[DirectLink] = []
        self._cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for direct in self._links:
                direct.interrupt()

    @contextlib.contextmanager
    def of(self, direct: DirectLink) -> Iterator[None]:
        with self._lock:
            self._links.append(direct)
            if self._cancelled:
                direct.interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._links.remove(direct)


class DirectLinks:
    """The direct links to one server. Each caller borrows its own.

    A link for batches keeps a BatchStream call open. A spare link has no call, and serves any
    other.

    Work that can have no direct link takes a call on the connection's grpcio link. That link may
    still reach a server that new connections don't, and otherwise its failure names the cause.

    Attributes:
        boot_id: Of the server that the links must reach, if any.
        takes_timeouts: Whether that server takes a batch's deadline from its message.
        takes_traces: Whether it takes a batch's trace from there.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.boot_id: str | None = None
        self.takes_timeouts = self.takes_traces = False
        self._runtime = runtime
        self._closed = False
        self._lock = threading.Lock()  # Guards the links.
        self._for_batches: list[DirectLink] = []
        self._spare: list[DirectLink] = []
        self._all: set[DirectLink] = set()  # The borrowed ones too.
        self._with_batch_streams: set[DirectLink] = set()  # Likewise.
        self._owners_endpoint: Endpoint | None = None
        self._paused: tuple[Link | None, float] = None, 0.0  # No search on this link until then.
        _every.add(self)

    def note_features(self, server: GetServerInfoResponse) -> None:
        self.takes_timeouts = FEATURE_BATCH_TIMEOUT in server.features
        self.takes_traces = FEATURE_BATCH_TRACES in server.features

    async def exchange(
        self,
        link: Link,
        batch: Message,
        deadline: Deadline,
        meanwhile: Callable[[], object] | None = None,
    ) -> bytes:
        """Sends a serialized batch, and returns its reply. It may call `meanwhile` in between."""
        if deadline is not NEVER and not deadline.allows(0):
            raise timed_out()
        direct = None
        # The server must know the deadline to drop late work. An older one needs a call for that.
        if self.takes_timeouts or deadline == NEVER:
            direct = self._take(self._for_batches, link, DirectLink.awaits_request)
            direct = direct or await self._open_batch_stream(link, deadline)
        if direct is None:
            return await link.call("Batch", b"".join(batch[0]), deadline)
        try:
            if deadline is not NEVER:
                batch = _framing.with_timeout(batch, deadline.seconds_left())
            if self.takes_traces and (trace := _trace.current()):
                batch = [*batch[0], trace.batch_fields], batch[1] + len(trace.batch_fields)
            direct.send(batch)
            if (payloads := await direct.receive(deadline, None, meanwhile)) is None:
                raise CallError(grpc.StatusCode.UNAVAILABLE, "the server ended the stream")
        except BaseException:  # A late reply must not go to the next borrower.
            self.discard(direct)
            raise
        with self._lock:
            self._for_batches.append(direct)
        return b"".join(payloads)

    def announce(self) -> None:
        """Tells the server that a batch is about to come, if a link for it is idle."""
        with self._lock:
            if not self._for_batches:
                return
            direct = self._for_batches.pop()
        try:
            if direct.awaits_request():
                direct.announce()
        except BaseException:
            self.discard(direct)
            raise
        with self._lock:
            self._for_batches.append(direct)

    async def call(
        self,
        link: Link,
        method: str,
        message: bytes,
        deadline: Deadline,
        cancellation: Cancellation | None = None,
    ) -> bytes | memoryview | None:
        """Makes a unary call. Returns None, and sends nothing, if it can have no direct link."""
        if not deadline.allows(0):
            raise timed_out()
        if (direct := await self.borrow_spare(link, deadline)) is None:
            return None
        try:
            with cancellation.of(direct) if cancellation else contextlib.nullcontext():
                reply = await direct.call(method, message, deadline)
        except BaseException:
            self.discard(direct)
            raise
        self.return_spare(direct)
        return reply

    async def borrow_spare(self, link: Link, deadline: Deadline) -> DirectLink | None:
        """Returns a link that has no call, if one can be had. return_spare() takes it back."""
        spare = self._take(self._spare, link, _takes_call)
        return spare or await self._open(link, deadline)

    def return_spare(self, direct: DirectLink) -> None:
        with self._lock:
            self._spare.append(direct)

    def discard(self, direct: DirectLink) -> None:
        with self._lock:
            self._all.discard(direct)
            self._with_batch_streams.discard(direct)
        direct.close()

    def tend_idle(self) -> None:
        """Keeps the idle links alive, and closes those that have ended. It never waits."""
        with self._lock:
            ended = [x for x in self._for_batches if not (x.tend() and x.awaits_request())]
            ended += [x for x in self._spare if not _takes_call(x)]
            for idle in self._for_batches, self._spare:
                idle[:] = [direct for direct in idle if direct not in ended]
        for direct in ended:
            self.discard(direct)

    def close_idle(self) -> None:
        with self._lock:
            idle = [*self._for_batches, *self._spare]
            self._for_batches.clear()
            self._spare.clear()
        for direct in idle:
            self.discard(direct)

    def close(self) -> None:
        """Ends the calls that are under way too."""
        with self._lock:
            self._closed = True
            for direct in self._all:
                direct.interrupt()
        self.close_idle()

    def _take(
        self, idle: list[DirectLink], link: Link, is_usable: Callable[[DirectLink], bool]
    ) -> DirectLink | None:
        while True:
            with self._lock:
                if not idle:
                    return None
                direct = idle.pop()
            if direct.link is link and is_usable(direct):
                return direct
            self.discard(direct)

    async def _open_batch_stream(self, link: Link, deadline: Deadline) -> DirectLink | None:
        if len(self._with_batch_streams) >= _MOST_BATCH_STREAMS:
            return None
        if (direct := await self.borrow_spare(link, deadline)) is None:
            return None
        with self._lock:  # Others may have opened the last ones meanwhile.
            if len(self._with_batch_streams) >= _MOST_BATCH_STREAMS:
                self._spare.append(direct)
                return None
            self._with_batch_streams.add(direct)
        try:
            direct.start_batch_stream()
        except BaseException:
            self.discard(direct)
            raise
        return direct

    async def _open(self, link: Link, deadline: Deadline) -> DirectLink | None:
        began, (paused_link, paused_until) = time.monotonic(), self._paused
        if not link.route.is_direct or (link is paused_link and began < paused_until):
            return None
        # Half of the time is left for grpcio's call.
        patience = Deadline.after(min(KEEPALIVE_SECONDS, (deadline.at - began) / 2))
        try:
            return await self._search(link, patience)
        except (CallError, OSError, ValueError) as error:
            _log.info(
                "calls go through grpcio for now, since the client could not connect by itself: %s",
                error,
            )
            pause = max(_LEAST_PAUSE_SECONDS, (time.monotonic() - began) / _SEARCH_SHARE)
            self._paused = link, began + pause
            return None

    async def _search(self, link: Link, deadline: Deadline) -> DirectLink | None:
        """Connects to the server's addresses in turn, until a connection reaches the owner."""
        found = await link.route.endpoints(self._runtime, deadline)
        endpoints = collections.deque(sorted(found, key=lambda x: x != self._owners_endpoint))
        for _ in range(_MOST_CONNECTIONS_TRIED):
            endpoint = endpoints.popleft()
            # An address that is silent may not take the time of all the others.
            share = deadline.capped((deadline.at - time.monotonic()) / (2 if endpoints else 1))
            if (direct := self._add(link, endpoint)) is None:
                return None
            with contextlib.ExitStack() as undo:
                undo.callback(self.discard, direct)
                try:
                    if await direct.open(self.boot_id, share):
                        self._owners_endpoint = endpoint
                        undo.pop_all()
                        return direct
                    endpoints.append(endpoint)
                except (CallError, OSError):
                    if not endpoints:
                        raise
        raise ConnectionError("each new connection has reached another server than the owner")

    def _add(self, link: Link, endpoint: Endpoint) -> DirectLink | None:
        """Returns a link that is not yet open, or None if there are too many."""
        with self._lock:
            if self._closed:
                raise closed()
            if len(self._all) == _MOST_LINKS:
                return None
            self._all.add(direct := DirectLink(link, endpoint))
            return direct


def _takes_call(spare: DirectLink) -> bool:
    return spare.tend() and spare.takes_call()


_every = weakref.WeakSet[DirectLinks]()


def _close_idle_links() -> None:
    """Runs before a fork. A child would keep the connections open after its parent has gone."""
    for links in list(_every):
        links.close_idle()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_idle_links, after_in_child=_every.clear)
