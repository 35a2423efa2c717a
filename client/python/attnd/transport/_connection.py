"""Makes the calls to one address: it keeps their link, retries them and words their failures."""

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import grpc
from google.protobuf.message import Message

from attnd._deadline import NEVER, Deadline
from attnd._errors import Error, closed
from attnd.transport import _address, _credentials, _retry, _wording
from attnd.transport._call_error import CallError
from attnd.transport._credentials import Credentials
from attnd.transport._direct_links import Cancellation, DirectLinks
from attnd.transport._link import Link
from attnd.transport._runtime import Runtime, T
from attnd.v1.attention_pb2 import FEATURE_STREAM_LANES, GetServerInfoResponse
from attnd.wire import _reply
from attnd.wire._buffer_pool import BufferPool
from attnd.wire._reply import MessageT
from attnd.wire._request import MESSAGE_BYTES, WireRequest

_MOST_RECONNECTS = 64
_RECONNECT_SECONDS = 3.0
_PATIENT_SECONDS = 30.0

_pid = os.getpid()  # Each step checks it, and asking costs a system call.


def _note_fork() -> None:
    global _pid  # noqa: PLW0603
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Limits(NamedTuple):
    message_bytes: int  # The largest message to send or to ask for, which any proxy passes.
    unary_bytes: int  # The largest that is worth a try.


def limits_of(info: GetServerInfoResponse) -> Limits:
    limit = info.limits.max_message_bytes or MESSAGE_BYTES
    return Limits(min(limit, MESSAGE_BYTES), limit)


@dataclasses.dataclass
class Settings:
    """What the connections of a client share."""

    runtime: Runtime
    address: str
    source: _credentials.Source
    max_retries: int
    budget: _retry.RetryBudget
    cuda_ipc: bool
    timeout: float = math.inf
    connections: int = 1  # The most that one request may use.
    is_one_local_server: bool = False
    buffers: BufferPool = dataclasses.field(default_factory=BufferPool)
    was_reached: bool = False
    pid: int | None = None  # Of the process that first connected.

    def is_inherited(self) -> bool:
        return self.pid not in (None, _pid)

    def check_process(self) -> None:
        """In a forked process, gRPC would hang or mix its bytes with the parent's."""
        if self.pid != _pid and self.pid is not None:
            message = "this client was connected before a fork: make a new one in this process"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)


class Connection:
    """A connection to all replicas at the client's address, or to the one at `pinned_to`.

    Attributes:
        direct: Its own sockets. They know no health, and don't take the replicas in turn.
        prefers_direct: Whether its unary calls for the parts of a request take those sockets.
    """

    def __init__(
        self, settings: Settings, credentials: Credentials, pinned_to: str | None = None
    ) -> None:
        self.settings = settings
        self.closed = False
        self.direct = DirectLinks(settings.runtime)
        self._address = pinned_to or settings.address
        self.is_local = _address.is_local(self._address)
        # Over a network, a stream's sending while it receives is worth more.
        self.passes_large_messages = self.is_local
        self.prefers_direct = False
        self._pinned = pinned_to is not None
        self._tls = tls = settings.source.tls
        if tls and not tls.server_name and self._address != settings.address:
            # The certificate is for the service's name, and not for a replica's address.
            self._tls = dataclasses.replace(tls, server_name=_address.tls_name(settings.address))
        self._first_credentials = credentials
        self._patient_until = NEVER  # From then on, a server that is out of reach gets no retry.
        self._info: GetServerInfoResponse | None = None
        self._lock = threading.Lock()  # Held to make, replace or close the link.
        self._link: Link | None = None  # Made on first use, when asyncio's loop is running.

    def fail_fast(self) -> None:
        """Has calls fail without a retry when the server is out of reach."""
        self._patient_until = Deadline.after(0)

    def be_patient(self) -> None:
        """Suspends fail_fast() for long enough that a call gets all of its retries."""
        self._patient_until = Deadline.after(_PATIENT_SECONDS)

    async def close(self) -> None:
        """Cancels the calls that are under way."""
        with self._lock:
            self.closed = True
            link, self._link = self._link, None
        self.direct.close()
        if link:
            await link.channel.close()

    async def ask(
        self,
        method: str,
        request: Message,
        kind: type[MessageT],
        deadline: Deadline,
        max_retries: int | None = None,
    ) -> MessageT:
        """Makes a unary call that may be repeated."""
        message = request.SerializeToString()
        reply, _ = await self.call(
            lambda link: link.call(method, message, deadline), deadline, max_retries
        )
        return _reply.parse(kind, reply)

    async def call(
        self,
        attempt: Callable[[Link], Awaitable[T]],
        deadline: Deadline,
        max_retries: int | None = None,
    ) -> tuple[T, int]:
        """Runs `attempt` until it succeeds or fails for good. Returns the number of retries too."""
        settings, retries, searches = self.settings, 0, 0
        max_retries = settings.max_retries if max_retries is None else max_retries
        while True:
            link = self._current_link()
            try:
                result = await attempt(link)
            except CallError as error:
                if error.reason == "CACHE_ON_OTHER_REPLICA" and searches < _MOST_RECONNECTS:
                    searches += 1
                    if await self.reconnect_to_owner(link, deadline):
                        continue
                if not self._pinned and error.retry_after is None:
                    self._info = None  # The server may have restarted with another limit.
                refused = error.code == grpc.StatusCode.UNAUTHENTICATED
                if _wording.could_not_connect(error.code, error.message) or refused:
                    bad_token = refused and error.reason != "CERTIFICATE_REJECTED"
                    await self._read_credentials_again(link, bad_token)
                if self.closed or retries >= max_retries:
                    raise self.explain(error) from None
                delay = 0 if link is not self._link else self._delay(error, retries, deadline)
                if delay is None:
                    raise self.explain(error) from None
            else:
                settings.was_reached = True
                settings.budget.record_success()
                return result, retries
            await settings.runtime.sleep(delay)
            retries += 1

    async def call_direct(
        self,
        link: Link,
        method: str,
        message: bytes,
        deadline: Deadline,
        cancellation: Cancellation | None = None,
    ) -> bytes | memoryview | None:
        """Makes one attempt at a unary call. Returns None if the call is left to grpcio."""
        if not self.prefers_direct:
            return None
        return await self.direct.call(link, method, message, deadline, cancellation)

    async def limits(self, link: Link, request: WireRequest, deadline: Deadline) -> Limits:
        """Returns the server's limits on messages, within an attempt at `request`.

        Raises if the server can't do what `request` asks.
        """
        info = self._info
        if info is None or request.refusal_by(info):
            try:
                reply = await self.call_direct(link, "GetServerInfo", b"", deadline)
                if reply is None:
                    reply = await link.call("GetServerInfo", b"", deadline)
            except CallError as error:
                if error.code != grpc.StatusCode.UNIMPLEMENTED:  # A proxy may pass only some calls.
                    raise
                reply = b""
            self._info = info = _reply.parse(GetServerInfoResponse, bytes(reply))
            if refusal := request.refusal_by(info):
                raise refusal
        limits = limits_of(info)
        return limits if self.passes_large_messages else Limits(limits[0], limits[0])

    def takes_lanes(self) -> bool:
        """Whether the server is known to have lanes, and one device. limits() finds that out."""
        info = self._info
        return info is not None and FEATURE_STREAM_LANES in info.features and len(info.devices) == 1

    async def reconnect_to_owner(self, misrouted: Link, deadline: Deadline) -> bool:
        """Replaces a link that leads to another replica than the owner. Returns whether it could.

        A balancer may give a connection that is made again to any replica.
        """
        if self.direct.boot_id is None:
            return False
        for _ in range(_MOST_RECONNECTS):
            if self._link is not misrouted or not deadline.allows(0):
                break
            candidate = self._open(misrouted.credentials)
            try:
                if await self.reaches_owner(candidate, deadline):
                    with self._lock:
                        if self._link is misrouted:
                            self._link, candidate = candidate, misrouted
            finally:
                await candidate.channel.close()  # Calls that it cancels are retried.
        return self._link not in (misrouted, None)

    def explain(self, error: CallError) -> Error:
        """Turns the last failure of a call into the Error that the user gets."""
        if self.closed:
            return closed()
        code, message = error.code, error.message or "no details"
        unreachable = _wording.could_not_connect(code, message)
        if unreachable and (hint := _wording.handshake_hint(message, self._tls)):
            code, message = grpc.StatusCode.UNAVAILABLE, f"{hint} ({message})"
        if code == grpc.StatusCode.UNAVAILABLE:
            message = f"no attnd is serving at {self._address}: {message}"
        return CallError(code, message, info=error.info).to_error()

    async def reaches_owner(self, link: Link, deadline: Deadline) -> bool:
        """Whether the server at the end of `link` is the owner, by `direct.boot_id`."""
        with contextlib.suppress(CallError):
            reply = await link.call("GetServerInfo", b"", deadline.capped(_RECONNECT_SECONDS))
            return _reply.parse(GetServerInfoResponse, reply).boot_id == self.direct.boot_id
        return False

    def _current_link(self) -> Link:
        self.settings.check_process()
        if link := self._link:
            return link
        with self._lock:
            if self.closed:
                raise closed()
            self._link = self._link or self._open(self._first_credentials)
            return self._link

    def _open(self, credentials: Credentials) -> Link:
        runtime, self.settings.pid = self.settings.runtime, _pid
        return Link.open(runtime, self._address, self._tls, credentials, pinned=self._pinned)

    def _delay(self, error: CallError, retries: int, deadline: Deadline) -> float | None:
        """Charges the budget and returns the seconds to wait, or returns None to give up."""
        # If no server has ever answered, a wrong address is likelier than a restart.
        patient = self.settings.was_reached and self._patient_until.allows(0)
        if not patient and _wording.could_not_connect(error.code, error.message):
            return None
        delay = _retry.retry_delay(error, retries)
        in_time = delay is not None and deadline.allows(delay)
        return delay if in_time and self.settings.budget.try_spend() else None

    async def _read_credentials_again(self, failed: Link, bad_token: bool) -> None:
        """Replaces the link if the credentials have changed."""
        try:
            credentials = self.settings.source.read()
        except Error:  # A file may be halfway through its rotation.
            return
        if self._pinned and not bad_token:  # Caches belong to the token that made them.
            credentials = dataclasses.replace(credentials, token=failed.credentials.token)
        with self._lock:
            if self._link is not failed or credentials == failed.credentials:
                return
            if failed.differs_only_in_token(credentials):
                self._link = dataclasses.replace(failed, credentials=credentials)
                return
            self._link = self._open(credentials)
        await failed.channel.close()  # Calls that it cancels are retried.
