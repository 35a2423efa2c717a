"""Speaks gRPC over HTTP/2, one call at a time. Nothing here touches the network.

The h2 library runs the connection: its settings, headers, pings and resets. The messages go around
h2, and so does their flow control, with the pings by which gRPC measures a connection. h2 copies
each byte five times, and its work on the frames of one step takes longer than all else that the
client does. GOAWAY goes around h2 too, because h2 ends the calls that the server has promised to
finish.
"""

import base64
import collections
import contextlib
import contextvars
import functools
import logging
import math
import struct
import urllib.parse
from collections.abc import Callable, Iterable, Iterator

import grpc
import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import h2.settings
import numpy as np
from hyperframe.exceptions import HyperframeError
from hyperframe.frame import DataFrame, Frame, GoAwayFrame, PingFrame, WindowUpdateFrame

from attnd._errors import malformed_reply, status_code
from attnd.transport._call_error import BrokenStreamError, CallError
from attnd.transport._runtime import Metadata
from attnd.wire._framing import SMALL_BYTES, Landing, Message

_Code = grpc.StatusCode
_Setting = h2.settings.SettingCodes
# Is given the start of a message, and the number of its other bytes. It may take the message.
Sink = Callable[[memoryview, int], Landing | None]

_DATA, _GOAWAY, _WINDOW_UPDATE = DataFrame.type, GoAwayFrame.type, WindowUpdateFrame.type
# A frame's head holds its length and type in one word, then its flags and its stream.
_FRAME_HEAD = struct.Struct(">IBI")
# A message's head says whether it is compressed, and then its length.
_MESSAGE_HEAD = struct.Struct(">BI")
_BOTH_HEADS = struct.Struct(">IBIBI")
_WORD = struct.Struct(">I")
_FRAME_HEAD_BYTES, _MESSAGE_HEAD_BYTES = _FRAME_HEAD.size, _MESSAGE_HEAD.size
_WORD_BYTES = _WORD.size
_31_BITS = 2**31 - 1

_FIRST_WINDOW_BYTES = 65_535  # Every connection starts with these two.
_FIRST_FRAME_BYTES = 16_384
_WINDOW_BYTES = 1 << 30  # A reply is read as it comes, so the server need never wait.
_FRAME_BYTES = 1 << 20
_END_STREAM = _ACK = 1
_PING_WORD = 8 << 8 | PingFrame.type
_PING_ANSWER = _FRAME_HEAD.pack(_PING_WORD, _ACK, 0)
# A message of fewer bytes, or of more pieces, is joined sooner than each piece is looked at.
_MOST_JOINED_BYTES = 256 << 10
_MOST_PIECES = 16

# The client's headers are right as they are, and it reads only a few of the server's.
_CONFIG = h2.config.H2Configuration(
    header_encoding="latin-1",
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)
# gRPC's codes for these resets. Any other says nothing about the server.
_RESET_CODES: dict[int, grpc.StatusCode] = {
    h2.errors.ErrorCodes.CANCEL: _Code.CANCELLED,
    h2.errors.ErrorCodes.ENHANCE_YOUR_CALM: _Code.RESOURCE_EXHAUSTED,
}
# What gRPC makes of a proxy's own answer: see its doc/http-grpc-status-mapping.md.
_HTTP_CODES = {
    "400": _Code.INTERNAL,
    "401": _Code.UNAUTHENTICATED,
    "403": _Code.PERMISSION_DENIED,
    "404": _Code.UNIMPLEMENTED,
    **dict.fromkeys(("429", "502", "503", "504"), _Code.UNAVAILABLE),
}


class Http2Client:
    """The client's end of one connection.

    Its owner takes bytes from `outbox` to the server, and gives receive() the server's bytes.

    Attributes:
        outbox: What waits to be sent, in order.
        messages: Those that have arrived whole, each in pieces. The owner takes them out.
        missing_bytes: Of the message that is arriving.
        awaits_empty: Whether the next message is an empty one that nobody wants.
        sink: Is offered each large message of this call. One that it takes is not in `messages`.
        unsent: The part of a message that the server's windows hold back.
        ended: Whether the call has ended.
        has_status: Whether it has ended with a status from the server.
        failure: Why it has ended, unless with OK.
        takes_calls: Whether the server will take another call on this connection.
    """

    def __init__(self, scheme: str, authority: str, metadata: Metadata) -> None:
        self._target = [(":method", "POST"), (":scheme", scheme), (":authority", authority)]
        self._headers = [("content-type", "application/grpc"), ("te", "trailers"), *metadata]
        self._h2 = h2.connection.H2Connection(_CONFIG)
        self._h2.initiate_connection()
        self._h2.update_settings(
            {
                _Setting.ENABLE_PUSH: 0,
                _Setting.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
                _Setting.MAX_FRAME_SIZE: _FRAME_BYTES,
            }
        )
        self.outbox: list[bytes | memoryview] = [self._h2.data_to_send()]
        self.outbox.append(WindowUpdateFrame(0, _WINDOW_BYTES).serialize())
        self.messages = collections.deque[list[memoryview]]()
        self.missing_bytes = 0
        self.awaits_empty = False
        self.sink: Sink | None = None
        self.unsent = collections.deque[memoryview]()
        self.ended = self.has_status = False
        self.failure: CallError | None = None
        self.takes_calls = True
        self._stream = 0
        # How much the server lets the client send: in a frame, on the connection, and on the call.
        self._frame_bytes = _FIRST_FRAME_BYTES
        self._connection_window = self._call_window = _FIRST_WINDOW_BYTES
        self._unsent_bytes = 0
        self._last_flags = 0  # Of the last frame of `unsent`.
        self._unacknowledged = 0  # Bytes received since the server's windows were last topped up.
        self._part_of_frame = b""
        self._frame_rest = 0  # The bytes that are still to come of a frame of the call's data.
        self._part_of_head = b""  # Of the next message.
        self._pieces: list[memoryview] = []  # Of the message that is arriving.
        self._room: memoryview | None = None  # For its missing bytes, if they are many.
        self._when_whole: Callable[[], None] | None = None  # Is set together with the room.

    def start_call(self, path: str, seconds: float | None, metadata: Metadata = ()) -> None:
        """Starts a call with a time limit and metadata of its own, once the last has ended."""
        headers = [*self._target, (":path", path), *self._headers, *metadata]
        if seconds is not None:
            headers.append(("grpc-timeout", _timeout_header(seconds)))
        try:
            if self._stream:  # h2 has not seen the last call's messages, and so not their end.
                with contextlib.suppress(h2.exceptions.StreamClosedError):
                    self._h2.end_stream(self._stream)
                self._h2.clear_outbound_data_buffer()
            self._stream = self._h2.get_next_available_stream_id()
            with _unlogged():
                self._h2.send_headers(self._stream, headers)
        except h2.exceptions.H2Error as error:
            raise _broken(f"HTTP/2 refused the call: {error}") from None
        self._call_window = self._h2.remote_settings.initial_window_size
        self.ended, self.has_status, self.failure, self.sink = False, False, None, None
        self.outbox.append(self._h2.data_to_send())

    def send(self, message: Message, is_last: bool = False) -> None:
        """Puts as much of the message into `outbox` as the server allows. The rest follows.

        A large message is not copied, so its memory must stay as it is until it has been sent.
        """
        pieces, size = message
        total, flags = size + _MESSAGE_HEAD_BYTES, _END_STREAM * is_last
        fits = self._frame_bytes >= total <= self._call_window and total <= self._connection_window
        if fits and total < _MOST_JOINED_BYTES:
            self._call_window -= total
            self._connection_window -= total
            heads = _BOTH_HEADS.pack(total << 8, flags, self._stream, 0, size)
            self.outbox.append(b"".join([heads, *pieces]))
            return
        pieces = [_MESSAGE_HEAD.pack(0, size), *pieces]
        if len(pieces) > _MOST_PIECES:
            pieces = [b"".join(pieces)]
        views = [memoryview(piece) for piece in pieces]
        self.unsent.extend(view.cast("B") for view in views if view.nbytes)
        self._unsent_bytes, self._last_flags = total, flags
        self._send_more()

    def ping(self) -> None:
        self._h2.ping(bytes(8))
        self.outbox.append(self._h2.data_to_send())

    def room(self) -> memoryview | None:
        """Returns where the server's next bytes belong, if they are many. See filled()."""
        if self._room is None or self._frame_rest < SMALL_BYTES:
            return None
        return self._room[: self._frame_rest]

    def filled(self, size: int) -> None:
        """Works as receive() does, for bytes that have been written to the start of room()."""
        self._frame_rest -= size
        self._unacknowledged += size
        self._count(size)

    def receive(self, data: bytes) -> None:
        """Takes the server's next bytes."""
        if self._part_of_frame:
            data = self._part_of_frame + data
        view, start, end = memoryview(data), 0, len(data)
        if self._frame_rest:
            start = min(self._frame_rest, end)
            self._frame_rest -= start
            self._receive_data(view[:start])
        while (body := start + _FRAME_HEAD_BYTES) <= end:
            word, flags, stream = _FRAME_HEAD.unpack_from(data, start)
            kind, stop = word & 0xFF, body + (word >> 8)
            if kind == _DATA and not flags and stream == self._stream:
                self._receive_data(view[body:stop])
                if stop > end:
                    self._frame_rest = stop - end
            elif stop - body > _FRAME_BYTES:
                raise _broken("the server's bytes are not HTTP/2")
            elif stop > end:
                break
            elif kind == _WINDOW_UPDATE and stop - body == _WORD_BYTES:
                if stream == 0:
                    self._connection_window += _WORD.unpack_from(data, body)[0] & _31_BITS
                elif stream == self._stream:
                    self._call_window += _WORD.unpack_from(data, body)[0] & _31_BITS
            elif word == _PING_WORD and not flags and not stream:
                self.outbox.append(_PING_ANSWER + data[body:stop])
            else:
                self._receive_other(kind, view[start:stop])
            start = stop
        self._part_of_frame = data[start:]
        if self.unsent:
            self._send_more()
        if self._unacknowledged > _WINDOW_BYTES // 2:
            for stream in 0, self._stream:
                self.outbox.append(WindowUpdateFrame(stream, self._unacknowledged).serialize())
            self._unacknowledged = 0

    def _receive_data(self, data: memoryview) -> None:
        """Cuts the call's bytes into messages."""
        self._unacknowledged += len(data)
        while data:
            if not self.missing_bytes:
                wanted = _MESSAGE_HEAD_BYTES - len(self._part_of_head)
                head, data = self._part_of_head + data[:wanted], data[wanted:]
                if len(head) < _MESSAGE_HEAD_BYTES:
                    self._part_of_head = head
                    return
                self._part_of_head = b""
                is_compressed, self.missing_bytes = _MESSAGE_HEAD.unpack(head)
                if is_compressed:
                    raise malformed_reply("a message is compressed, which the client did not allow")
                if self.awaits_empty and not self.missing_bytes:
                    self.awaits_empty = False
                    continue
            piece, data = data[: self.missing_bytes], data[self.missing_bytes :]
            if self._room is not None:
                self._room[: len(piece)] = piece
            elif self.missing_bytes - len(piece) < SMALL_BYTES:
                self._pieces.append(piece)
            elif piece:
                self._find_room(piece)
                continue
            self._count(len(piece))

    def _find_room(self, start: memoryview) -> None:
        """Has a large message arrive in one piece of memory, so that nothing need join it."""
        if not (landing := self.sink and self.sink(start, self.missing_bytes - len(start))):
            whole = np.empty(self.missing_bytes, np.uint8).data
            whole[: len(start)] = start
            landing = Landing(whole[len(start) :], functools.partial(self.messages.append, [whole]))
        self._room, self._when_whole = landing
        self.missing_bytes -= len(start)

    def _count(self, size: int) -> None:
        """Notes that more of the message has arrived."""
        self.missing_bytes -= size
        if self.missing_bytes:
            self._room = self._room and self._room[size:]
        elif when_whole := self._when_whole:
            self._room = self._when_whole = None
            when_whole()
        else:
            self.messages.append(self._pieces)
            self._pieces = []

    def _send_more(self) -> None:
        unsent, outbox = self.unsent, self.outbox
        while unsent:
            windows = self._call_window, self._connection_window
            if (size := min(self._unsent_bytes, self._frame_bytes, *windows)) <= 0:
                return
            self._unsent_bytes -= size
            self._call_window -= size
            self._connection_window -= size
            flags = 0 if self._unsent_bytes else self._last_flags
            outbox.append(_FRAME_HEAD.pack(size << 8, flags, self._stream))
            while size:
                piece = unsent.popleft()
                if len(piece) > size:
                    unsent.appendleft(piece[size:])
                outbox.append(piece := piece[:size])
                size -= len(piece)

    def _receive_other(self, kind: int, data: memoryview) -> None:
        try:
            if kind in (_DATA, _GOAWAY):
                frame, _ = Frame.parse_frame_header(data[:_FRAME_HEAD_BYTES])
                frame.parse_body(data[_FRAME_HEAD_BYTES:])
                self._receive_around_h2(frame)
            else:
                with _unlogged():
                    events = self._h2.receive_data(bytes(data))
                self._handle(events)
        except (h2.exceptions.H2Error, HyperframeError) as error:
            raise _broken(f"the server broke the rules of HTTP/2: {error}") from None
        if answer := self._h2.data_to_send():
            self.outbox.append(answer)

    def _receive_around_h2(self, frame: Frame) -> None:
        if isinstance(frame, GoAwayFrame):
            self.takes_calls = False
            if frame.last_stream_id < self._stream:
                self._end(_broken("the server takes no more calls on this connection"))
        elif isinstance(frame, DataFrame) and frame.stream_id == self._stream:
            self._receive_data(memoryview(frame.data))
            self._unacknowledged += frame.body_len - len(frame.data)  # Its padding.
            if "END_STREAM" in frame.flags:
                self._end(_broken("the call ended without a status"))

    def _handle(self, events: Iterable[h2.events.Event]) -> None:
        for event in events:
            if isinstance(event, h2.events.RemoteSettingsChanged):
                self._frame_bytes = self._h2.remote_settings.max_frame_size
                if change := event.changed_settings.get(_Setting.INITIAL_WINDOW_SIZE):
                    self._call_window += change.new_value - (change.original_value or 0)
            elif getattr(event, "stream_id", None) != self._stream:
                pass
            elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                self._read_headers({str(name): str(value) for name, value in event.headers})
            elif isinstance(event, h2.events.StreamEnded) and not self.ended:
                self._end(_broken("the call ended without a status"))
            elif isinstance(event, h2.events.StreamReset):
                cause = f"the stream was reset with code {int(event.error_code)}"
                code = _RESET_CODES.get(event.error_code)
                self._end(CallError(code, cause) if code else _broken(cause))

    def _read_headers(self, headers: dict[str, str]) -> None:
        if "grpc-status" in headers:
            self.has_status = not self.ended
            self._end(_failure_in(headers))
        elif (status := headers.get(":status", "200")) != "200":
            raise CallError(_HTTP_CODES.get(status, _Code.UNKNOWN), f"HTTP status {status}")

    def _end(self, failure: CallError | None) -> None:
        if not self.ended:  # A server may reset a stream after it has sent the status.
            if self.missing_bytes and not failure:
                raise malformed_reply("a call has ended inside a message")
            self.ended, self.failure, self.sink = True, failure, None


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Keeps the token out of the log: h2's header coder writes every header there, at DEBUG."""
    before = _is_unlogged.set(True)
    try:
        yield
    finally:
        _is_unlogged.reset(before)


_is_unlogged = contextvars.ContextVar("is_unlogged", default=False)
for _logger in "hpack.hpack", "hpack.table":
    logging.getLogger(_logger).addFilter(lambda _: not _is_unlogged.get())


def _timeout_header(seconds: float) -> str:
    """It may have 8 digits."""
    return f"{math.ceil(seconds * 1000)}m" if seconds < 1e4 else f"{int(seconds)}S"


def _failure_in(trailers: dict[str, str]) -> CallError | None:
    try:
        code = status_code(int(trailers["grpc-status"]))
        details = base64.b64decode(trailers.get("grpc-status-details-bin", "") + "==")
    except ValueError:
        raise malformed_reply("a call's status can't be read") from None
    if code == _Code.OK:
        return None
    message = urllib.parse.unquote(trailers.get("grpc-message", ""))
    decoded = trailers | {"grpc-status-details-bin": details}
    return CallError.from_status(code, message, decoded.items())


def _broken(cause: str) -> BrokenStreamError:
    return BrokenStreamError(_Code.UNAVAILABLE, cause)
