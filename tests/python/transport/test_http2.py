"""The client's end of an HTTP/2 connection, against the h2 library as the server."""

import base64
import random
import struct

import grpc
import h2.config
import h2.connection
import h2.events
import h2.settings
import numpy as np
import pytest
from hyperframe.frame import DataFrame, GoAwayFrame

from attnd.transport import _http2
from attnd.transport._call_error import BrokenStreamError, CallError
from attnd.v1.error_pb2 import ErrorInfo, StatusDetails
from attnd.wire._framing import Landing
from support import fails

Code = grpc.StatusCode
Setting = h2.settings.SettingCodes
RESPONSE = [(":status", "200"), ("content-type", "application/grpc")]


class Pair:
    """Both ends. h2 raises if the client passes a window or a frame's size."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.client = _http2.Http2Client("http", "attnd.test", (("authorization", "Bearer x"),))
        config = h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
        self.server = h2.connection.H2Connection(config)
        self.server.initiate_connection()
        self.received = b""
        self.events = []

    def start(self, seconds=None):
        self.client.start_call("/a/b", seconds)
        self.settle()
        *_, self.request = (x for x in self.events if isinstance(x, h2.events.RequestReceived))
        self.stream = self.request.stream_id

    def settle(self):
        """Moves bytes both ways, cut anywhere, until neither end has more."""
        while (down := self.server.data_to_send()) or self.client.outbox:
            while down:
                size = self.random.choice([1, 2, 7, 100, 5000, 1 << 20])
                self.client.receive(down[:size])
                down = down[size:]
            up = b"".join(self.client.outbox)
            self.client.outbox.clear()
            for event in self.server.receive_data(up):
                self.events.append(event)
                if isinstance(event, h2.events.DataReceived):
                    self.received += event.data
                    self.server.acknowledge_received_data(len(event.data), event.stream_id)

    def answer(self, data):
        while data:
            room = self.server.local_flow_control_window(self.stream) - 256
            size = min(self.random.choice([1, 3, 1000, 16_000]), room)
            padding = self.random.choice([None, None, 0, 255])
            self.server.send_data(self.stream, data[:size], pad_length=padding)
            data = data[size:]
            if self.random.random() < 0.5 or room < 40_000:
                self.settle()
        self.settle()


def framed(message):
    return struct.pack(">BI", 0, len(message)) + message


@pytest.mark.parametrize("seed", range(8))
def test_messages_arrive_whole_however_their_bytes_are_cut(seed, monkeypatch):
    monkeypatch.setattr(_http2, "_WINDOW_BYTES", 100_000)  # So that it has to be topped up.
    pair = Pair(seed)
    draw = pair.random
    pair.server.update_settings({Setting.MAX_CONCURRENT_STREAMS: 1})
    for _ in range(3):
        pair.start()
        pair.server.send_headers(pair.stream, RESPONSE)
        for left in reversed(range(4)):
            window, frame = draw.choice([3000, 70_000, 1 << 20]), draw.choice([1 << 14, 1 << 20])
            pair.server.update_settings({Setting.MAX_FRAME_SIZE: frame})
            pair.server.ping(bytes(8))
            pair.settle()
            pair.server.update_settings({Setting.INITIAL_WINDOW_SIZE: window})
            pair.settle()
            pair.server.increment_flow_control_window(1 << 20, pair.stream)
            sizes = draw.choices([0, 2, 500, 40_000], k=draw.choice([0, 1, 3, 20]))
            pieces = [draw.randbytes(size) for size in sizes]
            arrays = [np.frombuffer(piece, np.int16) for piece in pieces]
            pair.received = b""
            pair.client.send((arrays, sum(sizes)), is_last=left == 0)
            pair.settle()
            assert pair.received == framed(b"".join(pieces))

            replies = [draw.randbytes(draw.choice([0, 1, 9000, 70_000])) for _ in range(2)]
            pair.answer(b"".join(map(framed, replies)))
            assert [b"".join(pair.client.messages.popleft()) for _ in range(2)] == replies
        pair.server.send_headers(pair.stream, [("grpc-status", "0")], end_stream=True)
        pair.settle()
        assert (pair.client.ended, pair.client.failure) == (True, None)
    kinds = [type(event) for event in pair.events]
    assert (kinds.count(h2.events.PingAckReceived), kinds.count(h2.events.StreamEnded)) == (12, 3)


@pytest.mark.parametrize("seed", range(4))
def test_a_sink_gets_the_large_messages_that_it_takes_in_its_own_memory(seed):
    def sink(start, missing):
        if start[0] % 2:
            return None
        memory = bytearray(start) + bytes(missing)
        return Landing(memoryview(memory)[len(start) :], lambda: taken.append(memory))

    pair, taken = Pair(seed), []
    pair.start()
    pair.server.send_headers(pair.stream, RESPONSE)
    pair.settle()
    pair.client.sink = sink
    replies = [bytes([index]) + pair.random.randbytes(400_000) for index in range(4)]
    whole = b"".join(map(framed, replies))
    frames = (whole[at : at + 300_000] for at in range(0, len(whole), 300_000))
    data = b"".join(DataFrame(pair.stream, frame).serialize() for frame in frames)
    while data:
        size = pair.random.choice([1, 7, 5000, 100_000])
        if room := pair.client.room():
            size = min(size, len(room))
            room[:size] = data[:size]
            pair.client.filled(size)
        else:
            pair.client.receive(data[:size])
        data = data[size:]
    assert taken == replies[::2]
    assert [b"".join(pieces) for pieces in pair.client.messages] == replies[1::2]


def test_a_call_may_not_end_well_inside_a_message():
    pair = Pair()
    pair.start()
    pair.server.send_headers(pair.stream, RESPONSE)
    pair.answer(framed(b"cut short")[:-1])
    pair.server.send_headers(pair.stream, [("grpc-status", "0")], end_stream=True)
    with fails(Code.INTERNAL, "inside a message"):
        pair.settle()


@pytest.mark.parametrize(("seconds", "header"), [(None, None), (1e-9, "1m"), (9e7, "90000000S")])
def test_a_call_has_grpcs_headers(seconds, header):
    pair = Pair()
    pair.start(seconds)
    headers = dict(pair.request.headers)
    assert (headers[":path"], headers[":authority"]) == ("/a/b", "attnd.test")
    assert (headers["authorization"], headers.get("grpc-timeout")) == ("Bearer x", header)


def test_a_refusal_keeps_its_words_its_reason_and_its_delay():
    status = StatusDetails()
    info = ErrorInfo(domain="attnd", reason="TOO_MANY_STREAMS").SerializeToString()
    status.details.add(type_url="type.googleapis.com/google.rpc.ErrorInfo", value=info)
    details = base64.b64encode(status.SerializeToString()).rstrip(b"=")
    trailers = [("grpc-status", "8"), ("grpc-message", "100%25 f%C3%BCll")]
    trailers += [("grpc-retry-pushback-ms", "250"), ("grpc-status-details-bin", details)]
    pair = Pair()
    pair.start()
    pair.server.send_headers(pair.stream, RESPONSE + trailers, end_stream=True)
    pair.server.reset_stream(pair.stream)
    pair.settle()
    error = pair.client.failure
    assert (error.code, error.message) == (Code.RESOURCE_EXHAUSTED, "100% füll")
    assert (error.reason, error.retry_after) == ("TOO_MANY_STREAMS", 0.25)


@pytest.mark.parametrize(("status", "code"), [("502", Code.UNAVAILABLE), ("413", Code.UNKNOWN)])
def test_a_proxys_own_answer_is_no_message(status, code):
    pair = Pair()
    pair.start()
    pair.server.send_headers(pair.stream, [(":status", status)])
    with pytest.raises(CallError) as caught:
        pair.answer(b"<html>")
    assert (caught.value.code, caught.value.message) == (code, f"HTTP status {status}")


@pytest.mark.parametrize("end", ["reset", "no status", "goaway"])
def test_a_call_that_ends_without_a_status_is_worth_a_retry(end):
    pair = Pair()
    pair.start()
    pair.server.send_headers(pair.stream, RESPONSE)
    if end == "reset":
        pair.server.reset_stream(pair.stream, 2)
    elif end == "no status":
        pair.server.end_stream(pair.stream)
    else:
        pair.client.receive(GoAwayFrame(last_stream_id=0).serialize())
    pair.settle()
    assert isinstance(pair.client.failure, BrokenStreamError)


def test_a_call_goes_on_after_a_goaway_that_spares_it():
    pair = Pair()
    pair.start()
    pair.client.receive(GoAwayFrame(last_stream_id=pair.stream).serialize())
    pair.server.send_headers(pair.stream, RESPONSE)
    pair.answer(framed(b"still here"))
    assert b"".join(pair.client.messages.popleft()) == b"still here"
    assert (pair.client.ended, pair.client.takes_calls) == (False, False)


def test_bytes_that_are_not_grpc_are_named():
    with pytest.raises(BrokenStreamError, match="not HTTP/2"):
        Pair().client.receive(b"HTTP/1.1 400 Bad Request\r\n")
    pair = Pair()
    pair.start()
    pair.server.send_headers(pair.stream, RESPONSE)
    with fails(Code.INTERNAL, "compressed"):
        pair.answer(b"\1\0\0\0\1x")
