"""Assembles the outputs from the messages of any call. Nothing here touches the network."""

from __future__ import annotations

import abc
import functools
import heapq
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from attnd._errors import Error, malformed_reply, no_backward
from attnd._result import Gradients, Result
from attnd.v1 import attention_pb2, cache_pb2, stats_pb2, tensor_pb2
from attnd.wire import _framing, _roles, _staging, _tensors
from attnd.wire._request import WireRequest
from attnd.wire._step_layout import StepLayout
from attnd.wire._tensors import Array, HostTensor, Spec

MessageT = TypeVar("MessageT", bound=Message)
Progress = Callable[[str, int], None]  # Is told of an output how many of its first bytes are there.


class Reply(NamedTuple):
    """What came back for a WireRequest."""

    tensors: Mapping[str, HostTensor | Array]  # An Array is already what the caller gets.
    stats: stats_pb2.Stats
    cache: cache_pb2.CacheProgress | cache_pb2.CacheBatchProgress
    deliver: Callable[[], Mapping[str, Array]] | None = None  # If set, it makes the tensors.

    def to_result(self, like: Array, retries: int) -> Result[Any]:
        """Must run on the caller's thread, whose current stream takes the copy to a GPU."""
        tensors = self.deliver() if self.deliver else self.tensors
        out: Any
        lse: Any
        out, lse = tensors["out"], tensors["lse"]
        if isinstance(out, HostTensor) and isinstance(lse, HostTensor):
            out, lse = _tensors.to_caller(out, like), _tensors.to_caller(lse, like)
        return Result(out, lse, self.stats, retries)

    def to_gradients(self, like: Array, retries: int) -> Gradients[Any]:
        dq, dk = self._give("dq", like), self._give("dk", like)
        dv = self._give("dv", like) if "dv" in self.tensors else dk[..., :0]
        shares, dsinks = self.tensors["dsinks"], None
        if (shares.bits if isinstance(shares, HostTensor) else shares).shape[1]:
            dsinks = _tensors.to_caller(_sum_of_rows(shares), like)
        dbias = self._give("dbias", like) if "dbias" in self.tensors else None
        return Gradients(dq, dk, dv, dsinks, self.stats, retries, dbias)

    def _give(self, name: str, like: Array) -> Any:
        tensor = self.tensors[name]
        return _tensors.to_caller(tensor, like) if isinstance(tensor, HostTensor) else tensor


def _sum_of_rows(rows: HostTensor | Array) -> HostTensor:
    """Sums on the host, from first row to last, so that every transport gives the same bits."""
    if not isinstance(rows, HostTensor):
        rows = _tensors.from_caller(rows, tensor_pb2.DATA_TYPE_FLOAT32)
    values = _tensors.of_kind(rows, None)
    with np.errstate(invalid="ignore", over="ignore"):
        sums = values.cumsum(0, np.float64)[-1:].sum(0)  # The last row, or zeros.
        return _tensors.from_caller(sums.astype(np.float32), rows.dtype)


def parse(kind: type[MessageT], message: bytes) -> MessageT:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise malformed_reply(f"a message is not a valid {kind.__name__}") from None


def batch_results(message: bytes, count: int) -> Sequence[attention_pb2.BatchResult]:
    results = parse(attention_pb2.BatchResponse, message).results
    if len(results) != count:
        raise malformed_reply(f"a batch of {count} requests has {len(results)} results")
    return results


def read_message(
    request: WireRequest, message: bytes | memoryview, into: Mapping[str, HostTensor] | None = None
) -> Reply:
    """Reads a serialized AttendResponse. The outputs go into `into`, if that is given."""
    rest, data = _framing.split_response(message)
    response = parse(attention_pb2.AttendResponse, rest)
    check_announced(request, response)
    outputs = _wholes(request, into)
    for name, output in outputs.items():
        output.write(0, data.get(name) or memoryview(_roles.output_of(response, name).data))
        output.check_complete()
    return reply_of({name: output.tensor for name, output in outputs.items()}, response)


def read_step(
    layout: StepLayout, staged: _staging.Outputs | None, response: attention_pb2.AttendResponse
) -> Reply:
    """Reads the answer to a step whose tensors have travelled in its message."""
    tensors: dict[str, Any] = {}
    for name, dtype, shape, size, numpy_dtype in layout.expected:
        tensor = getattr(response, name)
        data = tensor.data
        # A step without q has no heads to compare.
        if len(data) != size or (size and (tensor.dtype != dtype or tensor.shape[:] != shape)):
            if not has_only_failures(response):
                raise malformed_reply(f"{name} has another dtype, shape or size than was asked for")
            data = bytes(size)
        if staged:
            staged.write(name, data)
        else:
            array = np.ndarray(shape, numpy_dtype, bytearray(data))
            tensors[name] = array if layout.is_numpy else HostTensor(dtype, array)
    return reply_of(tensors, response, staged.to_device if staged else None)


def has_only_failures(response: attention_pb2.AttendResponse) -> bool:
    """Whether it answers a step on many caches whose rows have all failed. It has no outputs."""
    return 0 < len(response.caches.failures) == len(response.caches.lengths)


def reply_of(
    tensors: Mapping[str, HostTensor | Array],
    response: attention_pb2.AttendResponse,
    deliver: Callable[[], Mapping[str, Array]] | None = None,
) -> Reply:
    stats = stats_pb2.Stats()
    stats.CopyFrom(response.stats)  # A part of a message would keep all its memory alive.
    progress = response.caches if response.HasField("caches") else response.cache
    return Reply(tensors, stats, progress, deliver)


def check_announced(request: WireRequest, answer: _roles.Answer) -> None:
    """Raises unless the answer's outputs have the dtypes and shapes that were asked for."""
    if request.is_backward and not answer.HasField("gradients"):
        raise no_backward()  # An older replica passes over the field, and attends.
    for name, spec in request.outputs.items():
        tensor = _roles.output_of(answer, name)
        shape = tuple(tensor.shape[:])
        # A step without q has no heads to compare.
        if (tensor.dtype, shape) != spec and not (0 in shape and 0 in spec.shape):
            raise malformed_reply(f"{name} has another dtype or shape than was asked for")


class _Output(abc.ABC):
    """A tensor whose bytes arrive front to back."""

    def __init__(self, name: str, spec: Spec) -> None:
        self._name = name
        self._dtype, self._shape = spec
        self._size = spec.nbytes
        self._filled = 0

    def write(self, offset: int, data: memoryview) -> None:
        end = offset + len(data)
        if offset != self._filled or end > self._size:
            raise self._out_of_place(offset, end)
        self._store(data)
        self._filled = end

    def check_complete(self) -> None:
        if self._filled != self._size:
            raise malformed_reply(f"{self._name} has {self._filled} of {self._size} bytes")

    def _out_of_place(self, offset: int, end: int) -> Error:
        return malformed_reply(f"bytes {offset} to {end} of {self._name} are out of place")

    @abc.abstractmethod
    def _store(self, data: memoryview) -> None: ...


class _Whole(_Output):
    """An output that is kept whole: in new memory, or in a tensor whose rows are dense."""

    def __init__(self, name: str, spec: Spec, into: HostTensor | None) -> None:
        super().__init__(name, spec)
        self.tensor = into or HostTensor.empty(*spec)
        first, *rest = self.tensor.bits.shape or (1,)
        self._rows = self.tensor.bits.reshape(first, math.prod(rest)).view(np.uint8)

    def _store(self, data: memoryview) -> None:
        _tensors.scatter(data, self._rows, self._filled)


class _Scattered(_Whole):
    """A whole output whose chunks come in any order, from any thread."""

    def __init__(self, name: str, spec: Spec, into: HostTensor, progress: Progress | None) -> None:
        super().__init__(name, spec, into)
        self._progress = progress
        self._lock = threading.Lock()  # Guards the next, and how much is filled.
        self._early: list[tuple[int, int]] = []  # A heap of the chunks that lie behind a gap.

    def write(self, offset: int, data: memoryview) -> None:
        if (end := offset + len(data)) > self._size:
            raise self._out_of_place(offset, end)
        if data:
            _tensors.scatter(data, self._rows, offset)
            self._note(offset, end)

    def landing(self, offset: int, start: memoryview, missing: int) -> _framing.Landing | None:
        """Writes the start of a chunk, if its place is dense, and has its rest arrive there."""
        end = offset + len(start) + missing
        if end > self._size or not self._rows.flags.c_contiguous:
            return None
        memory = self._rows.data.cast("B")[offset:end]
        memory[: len(start)] = start
        return _framing.Landing(memory[len(start) :], functools.partial(self._note, offset, end))

    def check_complete(self) -> None:
        if self._early:
            raise self._out_of_place(*self._early[0])
        super().check_complete()

    def _note(self, offset: int, end: int) -> None:
        with self._lock:
            heapq.heappush(self._early, (offset, end))
            while self._early and self._early[0][0] == self._filled:
                _, self._filled = heapq.heappop(self._early)
            if self._progress:
                self._progress(self._name, self._filled)


class _Rows(_Output):
    """An output that is handed on row by row. It holds only the rows that were not yet taken."""

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._held = bytearray()

    def whole_rows(self, tokens: int) -> int:
        """Returns how many whole rows are held. The whole tensor has `tokens` rows."""
        return len(self._held) * tokens // self._size if self._held else 0

    def take(self, rows: int, row_rank: int) -> HostTensor:
        tensor = HostTensor.empty(self._dtype, (rows, *self._shape[-row_rank:]))
        size = tensor.bits.nbytes
        _tensors.wire_bytes(tensor.bits)[:] = memoryview(self._held)[:size]
        del self._held[:size]
        return tensor

    def _store(self, data: memoryview) -> None:
        self._held += data


def _wholes(request: WireRequest, into: Mapping[str, HostTensor] | None) -> dict[str, _Whole]:
    specs = request.outputs.items()
    return {name: _Whole(name, spec, into[name] if into else None) for name, spec in specs}


class _Reader:
    """Takes a stream's messages in order. Call finish() once the call has ended with OK."""

    def __init__(self, request: WireRequest, outputs: Mapping[str, _Output]) -> None:
        self._request = request
        self._by_role = {int(_roles.ROLES[name].number): each for name, each in outputs.items()}
        self._accepted: attention_pb2.AttendStreamResponse.Accepted | None = None
        self._stats: stats_pb2.Stats | None = None

    @property
    def lane_key(self) -> str:
        return self._accepted.lane_key if self._accepted else ""

    def read(self, message: bytes | memoryview) -> None:
        if chunk := _framing.decode_chunk(message):
            if self._accepted is None or chunk.role not in self._by_role:
                raise malformed_reply(f"a chunk of role {chunk.role} was not announced")
            self._by_role[chunk.role].write(chunk.offset, chunk.data)
            return
        response = parse(attention_pb2.AttendStreamResponse, bytes(message))
        if response.HasField("accepted"):
            self._accepted = response.accepted
            check_announced(self._request, response.accepted)
        elif response.HasField("stats"):
            self._stats = response.stats

    def _end(self) -> tuple[stats_pb2.Stats, cache_pb2.CacheProgress]:
        if self._accepted is None or self._stats is None:
            raise malformed_reply("the stream ended early")
        for output in self._by_role.values():
            output.check_complete()
        return self._stats, self._accepted.cache


class StreamReader(_Reader):
    """Reads a stream into whole tensors."""

    def __init__(self, request: WireRequest, into: Mapping[str, HostTensor] | None = None) -> None:
        self._outputs = _wholes(request, into)
        super().__init__(request, self._outputs)

    def finish(self) -> Reply:
        return Reply({name: each.tensor for name, each in self._outputs.items()}, *self._end())


class LaneReader(_Reader):
    """Reads a stream and its lanes into whole tensors. Each may have a thread of its own."""

    def __init__(
        self, request: WireRequest, into: Mapping[str, HostTensor], progress: Progress | None = None
    ) -> None:
        self._into = into
        specs = request.outputs.items()
        super().__init__(request, {x: _Scattered(x, spec, into[x], progress) for x, spec in specs})

    def landing(self, start: memoryview, missing: int) -> _framing.Landing | None:
        """Takes a message in place of read(), if its missing bytes can arrive in an output."""
        chunk = _framing.decode_chunk_start(start, missing)
        if (
            chunk
            and self._accepted
            and isinstance(own := self._by_role.get(chunk.role), _Scattered)
        ):
            return own.landing(chunk.offset, chunk.data, missing)
        return None

    def finish(self) -> Reply:
        return Reply(self._into, *self._end())


class BlockReader(_Reader):
    """Reads a stream of the forward pass, and hands on each token as soon as it is whole."""

    def __init__(self, request: WireRequest) -> None:
        self._out, self._lse = (_Rows(*each) for each in request.outputs.items())
        super().__init__(request, dict(out=self._out, lse=self._lse))
        self._tokens = math.prod(request.outputs["lse"].shape[:-1])
        self._taken = 0

    def take_rows(self) -> tuple[int, HostTensor, HostTensor] | None:
        """Returns the new whole tokens, if any: the index of the first, their out and their lse."""
        rows = min(self._out.whole_rows(self._tokens), self._lse.whole_rows(self._tokens))
        if rows == 0:
            return None
        self._taken += rows
        out, lse = self._out.take(rows, row_rank=2), self._lse.take(rows, row_rank=1)
        return self._taken - rows, out, lse

    def finish(self) -> stats_pb2.Stats:
        return self._end()[0]
