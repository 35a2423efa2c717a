"""Makes one AttendStream call on the client's own connections, with lanes if it is large.

Each connection has a thread or a task. They take the request's chunks from one queue, send them
from where they lie, and receive each chunk of the output in its place.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator

import grpc

from attnd._deadline import Deadline
from attnd._errors import malformed_reply
from attnd.transport._call_error import BrokenStreamError, CallError
from attnd.transport._direct_link import DirectLink
from attnd.transport._direct_links import DirectLinks
from attnd.transport._link import Link
from attnd.transport._runtime import Runtime, raise_first
from attnd.v1.attention_pb2 import AttendStreamRequest
from attnd.v1.cache_pb2 import CacheAccess
from attnd.wire import _buffer_pool, _framing
from attnd.wire._framing import Message
from attnd.wire._reply import LaneReader, Reply
from attnd.wire._request import WireRequest

# This counts inputs and outputs together. Fewer bytes would not earn a thread and a call.
_LEAST_LANE_BYTES = 8 << 20
# Each chunk costs its thread some turns with the GIL. With more threads than this, or with smaller
# chunks, they spend more time waking each other than they gain.
_MOST_CONNECTIONS = 4
_CHUNK_SCALE = 2


class LanedStream:
    """One attempt at a request. A stream of one connection is one that has no lanes."""

    def __init__(
        self,
        pool: DirectLinks,
        request: WireRequest,
        access: CacheAccess | None,
        reader: LaneReader,
        deadline: Deadline,
    ) -> None:
        self._pool = pool
        self._request = request
        self._access = access
        self._deadline = deadline
        self._reader = reader
        self._connections: list[DirectLink] = []  # The stream's own comes first.
        self._lane_failure: CallError | None = None  # Of a lane that the server had taken.
        self._lock = threading.Lock()  # Guards the next two.
        self._running: set[DirectLink] = set()  # Only its own thread or task may close such a lane.
        self._has_failed = False

    async def run(
        self, runtime: Runtime, link: Link, most: int, message_bytes: int
    ) -> Reply | None:
        """Uses at most `most` connections. Returns None, and sends nothing, if it can have none."""
        earned = self._request.tensor_bytes // _LEAST_LANE_BYTES
        wanted = max(1, min(most, _MOST_CONNECTIONS, earned))
        try:
            while len(self._connections) < wanted:
                if (connection := await self._pool.borrow_spare(link, self._deadline)) is None:
                    break
                self._connections.append(connection)
            if not self._connections:
                return None
            await self._transfer(runtime, message_bytes)
        except BaseException:  # Ctrl-C reaches only one of the threads.
            with self._lock:
                self._has_failed = True
                unused = [each for each in self._connections if each not in self._running]
            self._interrupt()
            for connection in unused:
                self._pool.discard(connection)
            raise
        for connection in self._connections:
            self._pool.return_spare(connection)
        return self._reader.finish()

    async def _transfer(self, runtime: Runtime, message_bytes: int) -> None:
        _buffer_pool.keep_heap()
        chunks = collections.deque(self._request.chunks(message_bytes, _CHUNK_SCALE))
        own, *lanes = self._connections
        header = self._request.header(self._access)
        first = AttendStreamRequest(header=header, with_lanes=bool(lanes))
        try:
            self._reader.read(await self._start(own, first))
            key = self._reader.lane_key
            jobs = [self._run_lane(lane, key, chunks) for lane in lanes if key]
            raise_first(await runtime.gather([self._carry(own, chunks), *jobs]))
        except CallError as error:
            if error.reason == "LANE_LOST":
                raise _lane_lost(error) from None
            if own.has_status():
                raise
            raise self._lane_failure or error from None
        if self._lane_failure:  # The lane may have lost output that the server counts as sent.
            raise _lane_lost(self._lane_failure)

    async def _start(self, connection: DirectLink, first: AttendStreamRequest) -> bytes:
        """Starts a call, and returns the server's first message."""
        connection.start_call("AttendStream", self._deadline)
        message = first.SerializeToString()
        connection.send(([message], len(message)))
        if (payloads := await connection.receive(self._deadline)) is None:
            raise malformed_reply("the stream ended early")
        return b"".join(payloads)

    async def _run_lane(
        self, lane: DirectLink, key: str, chunks: collections.deque[_framing.InputChunk]
    ) -> None:
        with self._lock:
            if self._has_failed:
                return
            self._running.add(lane)
        has_joined = False
        try:
            await self._start(lane, AttendStreamRequest(join=key))
            has_joined = True
            await self._carry(lane, chunks)
        except CallError as error:
            if has_joined or not lane.has_status():  # A lane that is refused does no harm.
                self._lane_failure = self._lane_failure or error
            if not lane.has_status():  # The server may never learn that the lane has gone.
                self._interrupt()
        except BaseException:
            self._interrupt()
            raise
        finally:
            with self._lock:
                self._running.remove(lane)
                is_left_to_it = self._has_failed
            if is_left_to_it:
                self._pool.discard(lane)

    async def _carry(
        self, connection: DirectLink, chunks: collections.deque[_framing.InputChunk]
    ) -> None:
        outgoing = self._messages(chunks)
        connection.offer_messages(self._reader.landing)
        while (payloads := await connection.receive(self._deadline, outgoing)) is not None:
            self._reader.read(_framing.joined(payloads))

    def _messages(
        self, chunks: collections.deque[_framing.InputChunk]
    ) -> Iterator[tuple[Message, bool]]:
        """Yields one connection's messages, and with each whether it is the last.

        gRPC 1.51 may reset a stream that closes without a message, so the last is an empty chunk.
        """
        with contextlib.suppress(IndexError):
            while True:
                self._request.wait_for(chunk := chunks.popleft())
                yield _framing.chunk_message(chunk), False
        yield _framing.chunk_message(self._request.empty_chunk()), True

    def _interrupt(self) -> None:
        for connection in self._connections:
            connection.interrupt()


def _lane_lost(error: CallError) -> BrokenStreamError:
    return BrokenStreamError(grpc.StatusCode.UNAVAILABLE, f"a lane was lost: {error.message}")
