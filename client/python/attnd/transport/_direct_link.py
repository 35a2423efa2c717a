"""A connection on a socket of the client's own, which the calling thread or task drives itself.

grpcio passes each message between threads, and that takes longer than a whole step. It also copies
each message while it holds the GIL.
"""

import contextlib
import errno
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from attnd._deadline import Deadline
from attnd._errors import Error, malformed_reply
from attnd.transport import _trace
from attnd.transport._call_error import BrokenStreamError, CallError, timed_out
from attnd.transport._http2 import Http2Client, Sink
from attnd.transport._link import KEEPALIVE_SECONDS, SERVICE, Link
from attnd.transport._route import Endpoint
from attnd.transport._runtime import Job
from attnd.v1.attention_pb2 import GetServerInfoResponse
from attnd.wire import _framing, _reply
from attnd.wire._framing import Message

_Code = grpc.StatusCode
_READ_BYTES = 120 << 10  # For a larger buffer, glibc may ask the kernel each time.
_MOST_READ_BYTES = 4 << 20  # At a time, so that sending and the deadline get their turns.
_MOST_WRITTEN_PIECES = 256  # The kernel takes up to 1024.
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class DirectLink:
    """A connection that carries one call at a time. After a failure it is of no more use.

    One caller uses it at a time. Any thread may call interrupt().

    Attributes:
        link: The link whose route and credentials it has.
    """

    def __init__(self, link: Link, endpoint: Endpoint) -> None:
        """Raises OSError if the process has no socket to spare."""
        self.link = link
        self._endpoint = endpoint
        scheme = "http" if link.route.server_name is None else "https"
        self._http = Http2Client(scheme, link.route.authority, link.authorization())
        self._heard_at = time.monotonic()
        self._pinged_at: float | None = None
        self._closing = threading.Lock()  # Keeps interrupt() from a descriptor's next owner.
        self._socket = socket.socket(endpoint.family)
        try:
            self._socket.setblocking(False)
            self._waiter = link.channel.waiter(self._socket.fileno())
        except BaseException:
            self._socket.close()
            raise

    async def open(self, boot_id: str | None, deadline: Deadline) -> bool:
        """Connects, and returns whether the server has `boot_id`, if that is given.

        A balancer may give each connection to another replica. Raises CallError, OSError or
        ValueError if no server answers.
        """
        await self._connect(deadline)
        if (name := self.link.route.server_name) is not None:
            await self._shake_hands(name, deadline)
        if boot_id is None:
            return True
        reply = await self.call("GetServerInfo", b"", deadline)
        return _reply.parse(GetServerInfoResponse, bytes(reply)).boot_id == boot_id

    async def call(self, method: str, message: bytes, deadline: Deadline) -> memoryview:
        """Makes a unary call. Raises CallError."""
        self.start_call(method, deadline)
        self.send(([message], len(message)), is_last=True)
        if (pieces := await self.receive(deadline)) is None or await self.receive(deadline):
            raise malformed_reply("a unary call has not exactly one answer")
        return _framing.joined(pieces)

    def start_call(self, method: str, deadline: Deadline) -> None:
        self._http.start_call(SERVICE + method, deadline.seconds_left(), _trace.metadata())

    def start_batch_stream(self) -> None:
        """The stream outlives its caller's deadline and trace, so each batch names its own."""
        self._http.start_call(SERVICE + "BatchStream", None)

    def offer_messages(self, sink: Sink) -> None:
        """Lets `sink` take the call's large messages, which receive() then doesn't return."""
        self._http.sink = sink

    def send(self, message: Message, is_last: bool = False) -> None:
        """Queues a message, once the last has been answered. receive() sends it."""
        self._http.send(message, is_last)
        self._heard_at = time.monotonic()  # The server has owed no answer so far.

    def announce(self) -> None:
        """Sends an empty batch now, unless the last is unanswered. Its reply is passed over."""
        if not self._http.awaits_empty:
            self._http.awaits_empty = True
            self._http.send(([], 0))
            with contextlib.suppress(OSError):  # The next batch meets the same failure.
                self._write()

    async def receive(
        self,
        deadline: Deadline,
        outgoing: Iterator[tuple[Message, bool]] | None = None,
        when_sent: Callable[[], object] | None = None,
    ) -> list[memoryview] | None:
        """Returns the pieces of the server's next message, or None if the call has ended with OK.

        Meanwhile it sends the messages of `outgoing`, each with whether it is the last. It takes
        one only when the one before has gone. It calls `when_sent` before it first waits with
        nothing left to send. Raises CallError.
        """
        self._waiter.check_caller()
        http = self._http
        try:
            while not http.messages:
                if http.ended:
                    if http.failure:
                        raise http.failure
                    return None
                to_write = not self._write()
                if outgoing and not (to_write or http.unsent) and (item := next(outgoing, None)):
                    http.send(*item)
                    to_write = not self._write() or not http.unsent
                if when_sent and not (to_write or http.unsent):
                    when_sent()
                    when_sent = None
                await self._wait(deadline, to_write)
                self._read()
            if http.outbox:  # Such as the answer to a ping.
                self._write()
        except OSError as error:
            raise _lost(error) from None
        return http.messages.popleft()

    def awaits_request(self) -> bool:
        """Whether its call is open, with each message so far sent and answered once."""
        http = self._http
        return not (http.ended or http.messages or http.missing_bytes or http.unsent)

    def takes_call(self) -> bool:
        """Whether its call has ended well, and another may follow."""
        http = self._http
        return http.ended and http.takes_calls and not (http.failure or http.unsent)

    def has_status(self) -> bool:
        return self._http.has_status

    def tend(self) -> bool:
        """Does what keeps an idle connection alive, without waiting. Returns whether it is."""
        try:
            self._read()
            if not self._http.ended:  # A proxy takes a ping that comes with no call amiss.
                self._keep_alive(time.monotonic())
            self._write()
        except (CallError, Error, OSError):
            return False
        return True

    def interrupt(self) -> None:
        """Ends the connection, and so wakes whoever waits on it."""
        with self._closing, contextlib.suppress(OSError):
            # An SSLSocket's own shutdown() would let a write that races with it go out unencrypted.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the socket. The server cancels the batch that is under way."""
        self.interrupt()  # A forked process may hold the socket too.
        with self._closing:
            self._socket.close()

    async def _connect(self, deadline: Deadline) -> None:
        if self._endpoint.family != socket.AF_UNIX:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        code = self._socket.connect_ex(self._endpoint.address)
        while code in (errno.EINPROGRESS, errno.EALREADY):
            await self._wait_for_setup(deadline, to_write=True)
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            code = code or self._socket.connect_ex(self._endpoint.address)
        if code not in (0, errno.EISCONN):
            raise OSError(code, os.strerror(code))

    async def _shake_hands(self, server_name: str, deadline: Deadline) -> None:
        self._socket = secure = self.link.route.tls_context.wrap_socket(
            self._socket, server_hostname=server_name, do_handshake_on_connect=False
        )
        while True:
            try:
                secure.do_handshake()
                break
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                to_write = isinstance(error, ssl.SSLWantWriteError)
            await self._wait_for_setup(deadline, to_write=to_write)
        if secure.selected_alpn_protocol() != "h2":
            raise ConnectionError("the server did not agree to HTTP/2")

    async def _wait_for_setup(self, deadline: Deadline, *, to_write: bool) -> None:
        if not deadline.allows(0):
            raise timed_out()
        await self._waiter.wait(deadline.at, to_write)

    def _wait(self, deadline: Deadline, to_write: bool) -> Job[None]:
        now = time.monotonic()
        if now >= deadline.at:
            raise timed_out()
        until = self._heard_at + KEEPALIVE_SECONDS
        if now >= until:
            until = self._keep_alive(now)
            to_write |= not self._write()
        until = until if until < deadline.at else deadline.at
        # A call with a sink has lanes, whose threads need the GIL that a spinner would keep taking.
        return self._waiter.wait(until, to_write, spins=self._http.sink is None)

    def _keep_alive(self, now: float) -> float:
        """Pings a server that is silent, and gives up on one that stays so.

        Returns when this has to be called next.
        """
        if now < self._heard_at + KEEPALIVE_SECONDS:
            return self._heard_at + KEEPALIVE_SECONDS
        if self._pinged_at is None or self._pinged_at < self._heard_at:
            self._http.ping()
            self._pinged_at = now
        if now >= self._pinged_at + KEEPALIVE_SECONDS:
            raise CallError(_Code.UNAVAILABLE, "the server did not answer a keepalive ping")
        return self._pinged_at + KEEPALIVE_SECONDS

    def _write(self) -> bool:
        """Sends what the socket takes now. Returns whether that was all."""
        outbox = self._http.outbox
        while outbox:
            try:
                if len(outbox) == 1 or self.link.route.server_name:
                    sent = self._socket.send(outbox[0])
                else:
                    sent = self._socket.sendmsg(outbox[:_MOST_WRITTEN_PIECES])
            except _NOT_NOW:
                return False
            while outbox and sent >= len(outbox[0]):
                sent -= len(outbox.pop(0))
            if sent:
                outbox[0] = memoryview(outbox[0])[sent:]
                self._heard_at = time.monotonic()  # A slow upload is no silence.
        return True

    def _read(self) -> None:
        """Takes what has arrived, until a message is whole or the call has ended."""
        http, had_ended, left = self._http, self._http.ended, _MOST_READ_BYTES
        while not http.messages and http.ended == had_ended and left > 0:
            try:
                if room := http.missing_bytes and http.room():
                    http.filled(size := self._socket.recv_into(room))
                else:
                    http.receive(data := self._socket.recv(_READ_BYTES))
                    size = len(data)
            except _NOT_NOW:
                return
            if not size:
                raise _lost("the server closed it")
            self._heard_at, left = time.monotonic(), left - size
            # TLS may hold more than it gives. A plain socket has given all, and the caller may have
            # more to send.
            is_drained = size < (len(room) if room else _READ_BYTES)
            if is_drained and (room or http.sink) and self.link.route.server_name is None:
                return


def _lost(cause: object) -> BrokenStreamError:
    return BrokenStreamError(_Code.UNAVAILABLE, f"the connection was lost: {cause}")
