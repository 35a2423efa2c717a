"""Encodes and decodes the messages that hold tensors, without the protobuf runtime.

That runtime would copy their data three times each way, under the GIL. Here the data is copied
once, without the GIL, and the bytes on the wire are the same.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd._errors import malformed_reply
from attnd.v1.attention_pb2 import (
    AttendRequest,
    AttendResponse,
    AttendStreamRequest,
    AttendStreamResponse,
    BatchRequest,
)
from attnd.v1.backward_pb2 import Backward, Gradients
from attnd.v1.cache_pb2 import CacheAccess, CacheBatch
from attnd.v1.tensor_pb2 import Tensor, TensorChunk
from attnd.wire import _roles, _tensors

_Piece = bytes | NDArray[Any]
# A serialized message in pieces that bytes.join() takes, and its size.
Message = tuple[list[Any], int]

_REQUESTS = BatchRequest.REQUESTS_FIELD_NUMBER
_ACCESS_FIELDS = {
    CacheAccess: AttendRequest.CACHE_FIELD_NUMBER,
    CacheBatch: AttendRequest.CACHES_FIELD_NUMBER,
}

_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.
_CHUNK_TAG = AttendStreamResponse.CHUNK_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_ROLE_TAG = TensorChunk.ROLE_FIELD_NUMBER << 3 | _VARINT
_OFFSET_TAG = TensorChunk.OFFSET_FIELD_NUMBER << 3 | _VARINT
_DATA_TAG = TensorChunk.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_MOST_HEAD_BYTES = 44  # Those four, each with a number.
SMALL_BYTES = 64 << 10  # Fewer are copied sooner than the GIL changes hands.

# gRPC takes only `bytes`. Python's C API makes one without filling it, for its maker to fill.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200  # PyBUF_WRITE


class Chunk(NamedTuple):
    role: int
    offset: int
    data: memoryview


class Landing(NamedTuple):
    """The memory into which the rest of a message is received, and what to call afterwards."""

    room: memoryview
    when_whole: Callable[[], None]


class InputChunk(NamedTuple):
    role: int
    offset: int
    bits: NDArray[Any]


def encode_chunk(role: int, offset: int, bits: NDArray[Any]) -> bytes:
    """Returns a serialized AttendStreamRequest that holds one chunk."""
    return _join([_chunk_head(role, offset, bits.nbytes), bits])


def chunk_message(chunk: InputChunk) -> Message:
    """Works as encode_chunk() does, but copies the data only if it is not dense."""
    head = _chunk_head(chunk.role, chunk.offset, size := chunk.bits.nbytes)
    return [head, _tensors.dense(chunk.bits)], len(head) + size


def _chunk_head(role: int, offset: int, size: int) -> bytes:
    head = _number_field(TensorChunk.ROLE_FIELD_NUMBER, role)
    head += _number_field(TensorChunk.OFFSET_FIELD_NUMBER, offset)
    head += _field_prefix(TensorChunk.DATA_FIELD_NUMBER, size)
    return _field_prefix(AttendStreamRequest.CHUNK_FIELD_NUMBER, len(head) + size) + head


def joined(pieces: list[memoryview]) -> memoryview:
    """Returns a message that has arrived in pieces. A large one has only one, and is not copied."""
    return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))


def encode_request(rest: AttendRequest, inputs: dict[str, _tensors.HostTensor]) -> bytes:
    """Returns `rest` with the tensors added, serialized. It changes `rest`."""
    pieces: list[_Piece] = []
    backward: list[_Piece] = []
    for name, tensor in inputs.items():
        head = tensor_head(name, _tensors.Spec(tensor.dtype, tensor.bits.shape))
        (backward if name in _roles.BACKWARD_INPUTS else pieces).extend((head, tensor.bits))
    if backward:
        backward.append(rest.backward.SerializeToString())
        rest.ClearField("backward")
        pieces += _field_prefix(AttendRequest.BACKWARD_FIELD_NUMBER, _size(backward)), *backward
    return _join([*pieces, rest.SerializeToString()])


def tensor_head(name: str, spec: _tensors.Spec) -> bytes:
    """Returns all that comes before the data in a request's field for the input `name`."""
    head = Tensor(dtype=spec.dtype, shape=spec.shape).SerializeToString()
    head += _field_prefix(Tensor.DATA_FIELD_NUMBER, spec.nbytes)
    holder = Backward if name in _roles.BACKWARD_INPUTS else AttendRequest
    number = holder.DESCRIPTOR.fields_by_name[name].number
    return _field_prefix(number, len(head) + spec.nbytes) + head


def batch_of_one(
    pieces: list[Any], size: int, access: CacheAccess | CacheBatch | None = None
) -> Message:
    """Returns the batch that holds one AttendRequest. It changes `pieces`.

    `pieces` and `size` are those of the serialized request, apart from `access`. Batches that are
    joined are one batch.
    """
    if access is not None:
        field = access.SerializeToString()
        field = _field_prefix(_ACCESS_FIELDS[type(access)], len(field)) + field
        pieces.append(field)
        size += len(field)
    prefix = _field_prefix(_REQUESTS, size)
    pieces.insert(0, prefix)
    return pieces, len(prefix) + size


def join_batches(batches: Sequence[Message]) -> Message:
    return [x for pieces, _ in batches for x in pieces], sum([size for _, size in batches])


def with_timeout(batch: Message, seconds: float | None) -> Message:
    field = BatchRequest(timeout_seconds=seconds).SerializeToString()
    return [*batch[0], field], batch[1] + len(field)


def decode_chunk(message: bytes | memoryview) -> Chunk | None:
    """Returns a view of the chunk in a serialized AttendStreamResponse, or None if it has none."""
    chunk = dict(_fields(memoryview(message))).get(AttendStreamResponse.CHUNK_FIELD_NUMBER)
    if not isinstance(chunk, memoryview):
        return None
    fields = dict(_fields(chunk))
    role = fields.get(TensorChunk.ROLE_FIELD_NUMBER, 0)
    offset = fields.get(TensorChunk.OFFSET_FIELD_NUMBER, 0)
    data = fields.get(TensorChunk.DATA_FIELD_NUMBER, memoryview(b""))
    if not (isinstance(role, int) and isinstance(offset, int) and isinstance(data, memoryview)):
        raise malformed_reply("a chunk's field has the wrong type")
    return Chunk(role, offset, data)


def decode_chunk_start(start: memoryview, missing: int) -> Chunk | None:
    """Works as decode_chunk() does, on a message that still lacks its last `missing` bytes.

    Returns None unless those are all the chunk's data.
    """
    if len(start) < _MOST_HEAD_BYTES or start[0] != _CHUNK_TAG:
        return None
    size, at = _varint_at(start, 1)
    if at + size != len(start) + missing:
        return None
    numbers = {_ROLE_TAG: 0, _OFFSET_TAG: 0}
    for tag in numbers:
        if start[at] == tag:
            numbers[tag], at = _varint_at(start, at + 1)
    if start[at] != _DATA_TAG:
        return None
    size, at = _varint_at(start, at + 1)
    if at + size != len(start) + missing:
        return None
    return Chunk(numbers[_ROLE_TAG], numbers[_OFFSET_TAG], start[at:])


def split_response(message: bytes | memoryview) -> tuple[bytes, dict[str, memoryview]]:
    """Takes the data of the tensors out of a large serialized AttendResponse.

    Returns the rest of the message, and a view of each tensor's data by its name.
    """
    if len(message) < SMALL_BYTES:
        return bytes(message), {}
    data: dict[str, memoryview] = {}
    return _without_data(memoryview(message), AttendResponse.DESCRIPTOR, "", data), data


def _without_data(message: memoryview, kind: Any, name: str, data: dict[str, memoryview]) -> bytes:
    rest = b""
    for number, value in _fields(message):
        if (field := kind.fields_by_number.get(number)) is None:
            continue
        if isinstance(value, int):
            rest += _encode_varint(number << 3 | _VARINT) + _encode_varint(value)
        elif kind is Tensor.DESCRIPTOR and number == Tensor.DATA_FIELD_NUMBER:
            data[name] = value
        elif field.message_type in (Tensor.DESCRIPTOR, Gradients.DESCRIPTOR):
            inner = _without_data(value, field.message_type, field.name, data)
            rest += _field_prefix(number, len(inner)) + inner
        else:
            rest += _field_prefix(number, len(value)) + value
    return rest


def _size(pieces: Sequence[_Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _join(pieces: Sequence[_Piece]) -> bytes:
    """Joins the pieces into one message. The arrays may have any strides."""
    if (size := _size(pieces)) < SMALL_BYTES:
        return b"".join(x if isinstance(x, bytes) else _tensors.wire_bytes(x) for x in pieces)
    message: bytes = _new_bytes(None, size)
    view, start = _view_of(message, size, _WRITABLE), 0
    for piece in pieces:
        if isinstance(piece, bytes):
            view[start : start + len(piece)] = piece
            start += len(piece)
        else:
            np.ndarray(piece.shape, piece.dtype.newbyteorder("<"), view, start)[...] = piece
            start += piece.nbytes
    return message


def _number_field(number: int, value: int) -> bytes:
    return _encode_varint(number << 3 | _VARINT) + _encode_varint(value) if value else b""


@functools.lru_cache(1024)
def _field_prefix(number: int, length: int) -> bytes:
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(length)


def _encode_varint(value: int) -> bytes:
    encoded = []
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))


def _varint_at(message: memoryview, start: int) -> tuple[int, int]:
    """Returns the value of the varint at `start`, and the offset of its end."""
    value = shift = 0
    for byte in message[start : start + 10]:
        start += 1
        if byte < 0x80:
            return value | byte << shift, start
        value |= (byte & 0x7F) << shift
        shift += 7
    raise malformed_reply("a message ends inside a number")


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yields each field's number and value."""
    start, end = 0, len(message)
    while start < end:
        tag, start = _varint_at(message, start)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            value, start = _varint_at(message, start)
            yield number, value
            continue
        size = _FIXED_SIZES.get(wire_type)
        if wire_type == _LENGTH_DELIMITED:
            size, start = _varint_at(message, start)
        if size is None or start + size > end:
            raise malformed_reply("a message is not protobuf")
        yield number, message[start : start + size]
        start += size
