"""Turns a request or a step into the messages of any call. Nothing here touches the network."""

from __future__ import annotations

import copy
import functools
import heapq
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd._errors import Error, invalid, no_backward, no_feature
from attnd.v1 import attention_pb2, cache_pb2, options_pb2, tensor_pb2
from attnd.wire import _buffer_pool, _cuda_tensors, _framing, _options, _roles, _staging, _tensors
from attnd.wire._step_layout import StepLayout
from attnd.wire._tensors import Array, HostTensor, Spec

if TYPE_CHECKING:
    import torch

Access = cache_pb2.CacheAccess | cache_pb2.CacheBatch | None

MESSAGE_BYTES = 4 << 20  # gRPC's default limit, which proxies keep too.
_CHUNK_BYTES = 1 << 20
_OVERHEAD_BYTES = 2 << 10  # Room in a message for framing, shapes, stats or an error.
_PRIORITIES = {
    "low": attention_pb2.PRIORITY_LOW,
    "normal": attention_pb2.PRIORITY_UNSPECIFIED,
    "high": attention_pb2.PRIORITY_HIGH,
}


class _Piece(NamedTuple):
    progress: float  # The fraction of its tensor that comes before it. Bias and masks have -1.
    role: int
    offset: int
    bits: NDArray[Any]


_AXES = {"q": "q_len, heads, d", "k": "kv_len, kv_heads, d", "v": "kv_len, kv_heads, dv"}


def check_rank(name: str, value: Array, *, ragged: bool = False) -> tuple[int, ...]:
    """Checks the number of axes of q, k or v, and returns its shape."""
    shape, axes = _tensors.shape_of(name, value), _AXES[name]
    if len(shape) != (3 if ragged else 4):
        expected = f"rank 3 with cu_seqlens: [{axes}]" if ragged else f"rank 4: [batch, {axes}]"
        raise invalid(f"{name}.shape", list(shape), expected)
    return shape


def check_broadcast(name: str, shape: Sequence[int], scores: Sequence[int]) -> None:
    last = "blocks of queries, blocks of keys" if name == "block_mask" else "q_len, kv_len"
    axes = zip(reversed(shape), reversed(scores), strict=False)
    if len(shape) > len(scores) or any(axis not in (1, whole) for axis, whole in axes):
        expected = f"a shape that broadcasts to [batch, heads, {last}] = {list(scores)}"
        raise invalid(f"{name}.shape", list(shape), expected)


def check_row_for_each_query(name: str, value: Array, queries: Sequence[int]) -> None:
    """Checks key_ranges or key_indices. `queries` holds the axes of q before its heads."""
    shape, is_ranges = _tensors.shape_of(name, value), name == "key_ranges"
    row = shape[len(queries) :]
    if shape[: len(queries)] != tuple(queries) or not (row == (2,) if is_ranges else len(row) == 2):
        axes = ", ".join([*map(str, queries), "2" if is_ranges else "kv_heads or 1, n"])
        raise invalid(f"{name}.shape", list(shape), f"[{axes}], with a row for each query")


def check_shapes(tensors: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[int, ...]:
    """Checks the axes of a stateless request's tensors, and returns the shape of its out."""
    ragged = options.get("cu_seqlens_q") is not None or options.get("cu_seqlens_k") is not None
    q, k = (check_rank(name, tensors[name], ragged=ragged) for name in "qk")
    if options.get("value_dim") is None:
        if tensors.get("v") is None:
            raise invalid("v", "NoneType", "a NumPy array or a PyTorch tensor, or else value_dim")
        value_dim = check_rank("v", tensors["v"], ragged=ragged)[-1]
    elif "v" not in tensors:
        value_dim = _options.bounded("value_dim", options["value_dim"], 1, k[-1])
    else:
        raise invalid("v", "a tensor", "None with value_dim")
    out_shape = (*q[:-1], value_dim)
    for name in filter(tensors.__contains__, _roles.BACKWARD_INPUTS):
        wanted = out_shape[:-1] if name in ("lse", "dlse") else out_shape
        if (shape := _tensors.shape_of(name, tensors[name])) != wanted:
            raise invalid(f"{name}.shape", list(shape), f"the forward pass's {list(wanted)}")
    return out_shape


def check_delivery(options: Mapping[str, Any]) -> tuple[str, str]:
    """Checks the transport and the priority, and returns them."""
    transport, priority = options.get("transport", "auto"), options.get("priority", "normal")
    if transport not in ("auto", "unary", "stream"):
        raise invalid("transport", repr(transport), "'auto', 'unary' or 'stream'")
    if not isinstance(priority, str) or priority not in _PRIORITIES:
        raise invalid("priority", repr(priority), "'low', 'normal' or 'high'")
    return transport, priority


def stateless(
    given: Mapping[str, Any], options: Mapping[str, Any], *, cuda_ipc: bool = False
) -> WireRequest:
    """Checks a stateless request. `given` holds q, k and v, and for gradients dout, out, lse."""
    tensors = dict(given)
    is_backward = "dout" in tensors
    _options.check_names(options, _options.BackwardOptions if is_backward else _options.Options)
    if tensors["v"] is None:
        del tensors["v"]
    if options.get("dlse") is not None:
        tensors["dlse"] = options["dlse"]
    out_shape = check_shapes(tensors, options)
    request = WireRequest(tensors, out_shape, options, cuda_ipc=cuda_ipc)
    request.check_bias_and_mask(kv_len=tensors["k"].shape[-3])
    return request


class WireRequest:
    """A request or a step that is ready for any transport, and can be sent any number of times.

    It views the caller's tensors, and doesn't copy them. `tensors` holds q, k and v first, or those
    of them that a step has. They must have passed check_rank().

    Attributes:
        values: The inputs, as the caller gave them.
        specs: Of the inputs.
        outputs: out and lse, or the gradients.
        stream: For a request that goes by CUDA IPC, the caller's.
        tokens: Of k, which a step appends.
        layout: For a step, what is the same in the messages of every step of its form.
        region_messages: Those that requests of its form have had lately, by their tensors' places.
    """

    def __init__(
        self,
        tensors: Mapping[str, Array],
        out_shape: tuple[int, ...],
        options: Mapping[str, Any],
        *,
        cuda_ipc: bool,
        is_step: bool = False,
    ) -> None:
        self.transport, priority = check_delivery(options)
        self._priority = _PRIORITIES[priority]
        self.is_backward = "dout" in tensors
        self._deterministic = _options.flag("deterministic", options.get("deterministic", True))
        self._bias_gradient = _options.flag("bias_gradient", options.get("bias_gradient", False))
        if self._bias_gradient and options.get("bias") is None:
            raise invalid("bias", None, "one with bias_gradient")
        kv_heads = tensors["k"].shape[-2] if "k" in tensors else 1
        self.options = _options.encode(options, out_shape[-2], kv_heads)
        values = dict(tensors)
        self._out_shape = out_shape
        self.score_shapes = {}
        for name in _roles.BROADCAST:
            if (value := options.get(name)) is not None:
                self.score_shapes[name] = _tensors.shape_of(name, value)
                keeps_shape = name == "bias" and self._bias_gradient  # Each element gets its own.
                values[name] = value if keeps_shape else _tensors.unbroadcast(value)
        for name in _roles.OF_QUERIES:
            if (value := options.get(name)) is not None:
                check_row_for_each_query(name, value, out_shape[:-2])
                values[name] = value
        self.specs = {name: _tensors.spec_of(name, value) for name, value in values.items()}
        self._measure()
        if self.transport == "unary" and self.request_bytes >= 2**31:
            inputs = self.request_bytes - self.header_bytes
            raise invalid("transport", f"'unary' for {inputs} bytes", "'stream' from 2 GiB up")
        self._in_place = cuda_ipc and self.transport == "auto"
        self._is_step = is_step
        # A step on many caches that fits no message is never sent as it is, and so needs no copy.
        self._goes_by_rows = is_step and out_shape[0] > 1 and self.request_bytes > MESSAGE_BYTES
        self.tokens = self.specs["k"].shape[-3] if "k" in self.specs else 0
        self._is_numpy = sys.byteorder == "little" and all(map(_is_native_array, values.values()))
        self.region_messages: dict[object, bytes] = {}
        self._take(values)

    def without_values(self) -> WireRequest:
        """Returns a copy that refers to no tensor. Only its with_values() may be used."""
        if self._is_step:
            _ = self.layout
        form = copy.copy(self)
        del form.values, form.like, form.stream, form._inputs, form._copying
        return form

    def with_values(self, values: dict[str, Array]) -> WireRequest:
        """Returns this request for other tensors of the same kinds, shapes and dtypes."""
        request = object.__new__(WireRequest)
        request.__dict__ = self.__dict__.copy()
        if not self._is_numpy:
            for name, value in values.items():
                _tensors.check_dense(name, value)
        request._take(values)
        return request

    def _take(self, values: dict[str, Array]) -> None:
        self.values = values
        self.like: Array = next(iter(values.values()))  # The results are of its kind.
        self.stream: torch.cuda.Stream | None = None
        self._inputs: dict[str, HostTensor] | None = None
        self._copying: _staging.InputCopy | None = None  # If some of them are still on their way.
        if not self._is_numpy:
            self.stream = _cuda_tensors.stream_of(self.like) if self._in_place else None
            if self.stream is None and not self._goes_by_rows:
                self._start_copying()

    @functools.cached_property
    def layout(self) -> StepLayout:
        rest = self._without_tensors(None).SerializeToString()
        return StepLayout(
            self.specs, rest, self.outputs, is_numpy=isinstance(self.like, np.ndarray)
        )

    @property
    def inputs(self) -> dict[str, HostTensor]:
        """The inputs in host memory. Those on a GPU are copied at the first use of this."""
        inputs = self._arriving_inputs()
        if self._copying:
            self._copying.wait()
        return inputs

    def renew(self) -> None:
        """Takes the current CUDA stream again, since a step may run long after it was made."""
        if self.stream is not None:
            self.stream = _cuda_tensors.stream_of(self.like)
            self._inputs = self._copying = None

    def is_done_with_gpu(self) -> bool:
        """Whether its tensors lie on a GPU, on which sending it will start no further kernel."""
        if self.stream is None:
            return self._copying is not None
        return all(map(_cuda_tensors.is_in_place, self.values.values()))

    def refusal_by(self, info: attention_pb2.GetServerInfoResponse) -> Error | None:
        """Says why the server can't compute this. A proxy may have withheld `info`."""
        if not info.version:
            return None
        if self.is_backward and attention_pb2.FEATURE_BACKWARD not in info.features:
            return no_backward()
        if self.options.dropout and attention_pb2.FEATURE_DROPOUT not in info.features:
            return no_feature("dropout", "FEATURE_DROPOUT")
        has_more = attention_pb2.FEATURE_BIAS_AND_LSE_GRADIENTS in info.features
        if (self._bias_gradient or "dlse" in self.specs) and not has_more:
            return no_feature("gradient of a bias or through lse", "FEATURE_BIAS_AND_LSE_GRADIENTS")
        is_sparse = not self.specs.keys().isdisjoint(_roles.PATTERNS)
        if is_sparse and attention_pb2.FEATURE_SPARSE_PATTERNS not in info.features:
            return no_feature("sparse patterns", "FEATURE_SPARSE_PATTERNS")
        return None

    def with_inputs(
        self, inputs: dict[str, HostTensor], options: options_pb2.AttentionOptions
    ) -> WireRequest:
        """Returns a copy of this stateless request with the inputs and options of one part."""
        part = copy.copy(self)
        part._inputs, part.options = inputs, options
        part.specs = {name: Spec(x.dtype, x.bits.shape) for name, x in inputs.items()}
        part._out_shape = (*part.specs["q"].shape[:-1], self._out_shape[-1])
        part._measure()
        return part

    def check_bias_and_mask(self, kv_len: int) -> None:
        """Checks their shapes here, since the server sees only one slice of a broadcast axis."""
        for name, shape in self.score_shapes.items():
            whole = self._scores_shape(kv_len)
            if name == "block_mask":
                whole[2:] = _options.blocks(self.options, *whole[2:])
            check_broadcast(name, shape, whole)

    def is_streamed(self, message_bytes: int) -> bool:
        if self.transport == "auto":
            return max(self.request_bytes, self.reply_bytes) > message_bytes
        return bool(self.transport == "stream")

    def unary_message(self) -> bytes:
        return _framing.encode_request(self._without_tensors(None), self.inputs)

    def data(self) -> list[Any]:
        """Returns the bytes of each input, as objects that bytes.join() takes."""
        if self._is_numpy and self.tensor_bytes < _framing.SMALL_BYTES:
            return list(map(np.ndarray.tobytes, self.values.values()))
        if self._copying and self._inputs is None:
            return self._copying.data()
        return [_tensors.dense(tensor.bits) for tensor in self.inputs.values()]

    def stream_messages(
        self, message_bytes: int, access: cache_pb2.CacheAccess | None = None
    ) -> Iterator[bytes]:
        """Yields the header, the bias and the masks, and then chunks of the other inputs in turn.

        The inputs move through the tokens together, so that the server can start on the first rows.
        Each chunk is made when it is asked for, so no copy of a whole tensor ever exists.
        """
        yield attention_pb2.AttendStreamRequest(header=self.header(access)).SerializeToString()
        _buffer_pool.keep_heap()
        for chunk in self.chunks(message_bytes):
            self.wait_for(chunk)
            yield _framing.encode_chunk(*chunk)

    def chunks(self, message_bytes: int, scale: int = 1) -> Iterator[_framing.InputChunk]:
        """Yields views of the inputs, in the order of stream_messages(). See wait_for().

        They are up to `scale` times as large as those of stream_messages().
        """
        chunk_bytes = min(scale * _CHUNK_BYTES, message_bytes - _OVERHEAD_BYTES)
        inputs = (self._pieces(name, chunk_bytes) for name in _roles.ROLES if name in self.specs)
        for piece in heapq.merge(*inputs, key=lambda piece: piece.progress):
            yield _framing.InputChunk(piece.role, piece.offset, piece.bits)

    def wait_for(self, chunk: _framing.InputChunk) -> None:
        """Returns once the chunk may be read. It may still have been on its way from a GPU."""
        if self._copying:
            self._copying.wait_for(chunk.role, chunk.offset + chunk.bits.nbytes)

    def empty_chunk(self) -> _framing.InputChunk:
        name, spec = next(iter(self.specs.items()))
        return _framing.InputChunk(_roles.ROLES[name].number, spec.nbytes, np.empty(0, np.uint8))

    def header(self, access: Access) -> attention_pb2.AttendRequest:
        """Returns the whole message, apart from the tensors' data."""
        header = self._without_tensors(access)
        for name, spec in self.specs.items():
            tensor = _roles.input_of(header, name)
            tensor.dtype = spec.dtype
            tensor.shape.extend(spec.shape)
        return header

    def _arriving_inputs(self) -> dict[str, HostTensor]:
        if self._inputs is None and self._copying is None:
            with _cuda_tensors.on(self.stream):
                self._start_copying()
        if self._inputs is None:
            self._inputs = self._on_host()
        return self._inputs

    def _start_copying(self) -> None:
        """Does all that needs the stream of the tensors to be the current one."""
        self._copying = _staging.to_host(self.values, self.specs) if self._is_step else None
        if self._copying is None or len(self._copying.names) < len(self.values):
            self._inputs = self._on_host()

    def _on_host(self) -> dict[str, HostTensor]:
        staged = self._copying.tensors() if self._copying else {}
        return {
            name: staged.get(name) or _tensors.from_caller(value, self.specs[name].dtype)
            for name, value in self.values.items()
        }

    def _without_tensors(self, access: Access) -> attention_pb2.AttendRequest:
        message = attention_pb2.AttendRequest(options=self.options, priority=self._priority)
        if isinstance(access, cache_pb2.CacheBatch):
            message.caches.CopyFrom(access)
        elif access is not None:
            message.cache.CopyFrom(access)
        if self.is_backward:
            message.backward.deterministic = self._deterministic
            message.backward.bias_gradient = self._bias_gradient
        return message

    def _measure(self) -> None:
        """Sets upper bounds for the sizes of a unary message, of its header and of its reply."""
        self.outputs = self._output_specs()
        self.header_bytes = self.options.ByteSize() + _OVERHEAD_BYTES
        sent, received = (sum([x.nbytes for x in xs.values()]) for xs in (self.specs, self.outputs))
        self.request_bytes = self.header_bytes + sent
        self.reply_bytes = _OVERHEAD_BYTES + received
        self.tensor_bytes = sent + received

    def _output_specs(self) -> dict[str, Spec]:
        dtype, shape = next(iter(self.specs.values())).dtype, self._out_shape
        if dtype == tensor_pb2.DATA_TYPE_FLOAT8_E4M3FN:
            dtype = tensor_pb2.DATA_TYPE_BFLOAT16
        if not self.is_backward:
            return dict(out=Spec(dtype, shape), lse=Spec(tensor_pb2.DATA_TYPE_FLOAT32, shape[:-1]))
        batch = shape[0] if len(shape) == 4 else len(self.options.cu_seqlens_q[1:])
        dsinks = Spec(tensor_pb2.DATA_TYPE_FLOAT32, (batch, shape[-2] if self.options.sinks else 0))
        outputs = {f"d{name}": self.specs[name] for name in "qkv" if name in self.specs}
        outputs["dsinks"] = dsinks
        return outputs | dict(dbias=self.specs["bias"]) if self._bias_gradient else outputs

    def _pieces(self, name: str, chunk_bytes: int) -> Iterator[_Piece]:
        bits, offset = self._arriving_inputs()[name].bits, 0
        for piece in _tensors.pieces(bits, chunk_bytes):
            progress = -1 if name in _roles.BROADCAST else offset / bits.nbytes
            yield _Piece(progress, _roles.ROLES[name].number, offset, piece)
            offset += piece.nbytes

    def _scores_shape(self, kv_len: int) -> list[int]:
        *batch, q_len, heads = self._out_shape[:-1]
        if batch:
            return [*batch, heads, q_len, kv_len]
        q_lens, kv_lens = (
            [end - start for start, end in itertools.pairwise(ends)]
            for ends in (self.options.cu_seqlens_q, self.options.cu_seqlens_k)
        )
        return [len(q_lens), heads, max(q_lens, default=0), max(kv_lens, default=0)]


def _is_native_array(value: Array) -> bool:
    return type(value) is np.ndarray and value.dtype.isnative
