"""Works out once all that calls of the same shapes, strides and options have in common."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from attnd._errors import invalid
from attnd.local import _library
from attnd.local._arguments import LISTS
from attnd.local._memory import NumpyMemory, refuse_capture
from attnd.v1 import options_pb2, tensor_pb2
from attnd.wire import _options, _request, _roles, _tensors
from attnd.wire._tensors import Spec

_FLOAT32 = tensor_pb2.DATA_TYPE_FLOAT32
_NO_KEY = -1
_STRIDED = frozenset({"q", "k", "v", "out", "dout", *_roles.OF_SCORES})


class Form:
    """A checked and planned call, without its tensors. Threads may share it."""

    def __init__(
        self,
        device: _library.Device,
        memory: NumpyMemory,
        tensors: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        is_backward = "dout" in tensors
        _options.check_names(options, _options.BackwardOptions if is_backward else _options.Options)
        out_shape = _request.check_shapes(tensors, options)
        _request.check_delivery(options)
        message = _options.encode(options, out_shape[-2], tensors["k"].shape[-2])
        if message.dropout > 0 and options.get("seed") is None:
            raise invalid("seed", "nothing", "one with dropout, and the same one in both passes")
        specs = _input_specs(tensors, options, out_shape[-2])
        bias_gradient = _options.flag("bias_gradient", options.get("bias_gradient", False))
        if bias_gradient and "bias" not in specs:
            raise invalid("bias", None, "one with bias_gradient")

        self._memory, self._address = memory, memory.address
        self._copies: list[tuple[str, Spec, bool]] = []
        described = {
            name: self._place(name, tensors[name], spec, bias_gradient and name == "bias")
            for name, spec in specs.items()
        }
        outputs = _output_specs(specs, out_shape, message, bias_gradient)
        described |= {name: _dense(spec) for name, spec in outputs.items()}
        listed = listed_options(message)
        listed["deterministic"] = [
            _options.flag("deterministic", options.get("deterministic", True))
        ]
        self._plan = _library.Plan(device, described, listed)
        self._allocators = [memory.allocator(spec) for spec in outputs.values()]
        self._has_indices, self._drops = "key_indices" in specs, message.dropout > 0
        self.outputs = list(outputs)
        self.sum_of_rows = memory.sum_of_rows

    def _place(self, name: str, value: Any, spec: Spec, dense: bool) -> _library.Tensor:
        """Describes an input where it lies if the kernels can read it there, or else its copy."""
        whole, strides = _dense(spec), self._memory.strides(value)
        broadcasts = name in _roles.OF_SCORES and not dense
        if strides is not None:
            # The stride of an axis of length 1 doesn't matter, and no stride of an empty tensor.
            axes = zip(spec.shape, strides, whole.strides, strict=True)
            if 0 in spec.shape or all(size == 1 or own == other for size, own, other in axes):
                return whole
            has_rows = spec.shape[-1] == 1 or strides[-1] == 1 or (broadcasts and strides[-1] == 0)
            if name in _STRIDED and has_rows and not dense:
                return whole._replace(strides=strides)
        self._copies.append((name, spec, broadcasts))
        if not broadcasts:
            return whole
        cut = _dense(Spec(spec.dtype, tuple(_tensors.unbroadcast(value).shape)))
        steps = zip(cut.shape, cut.strides, strict=True)
        return whole._replace(strides=[0 if size == 1 else stride for size, stride in steps])

    def run(self, tensors: dict[str, Any], seed: int) -> list[Any]:
        """Returns the results, in the order of `outputs`."""
        if (gpu := self._memory.gpu) is None:
            return self._run(tensors, seed, 0)
        torch = sys.modules["torch"]
        if self._drops:
            refuse_capture("dropout", "some", "0: each replay would drop the same weights")
        if self._has_indices:
            refuse_capture("key_indices", "a tensor", "none: the host has to see any bad index")
        stream = torch._C._cuda_getCurrentRawStream(gpu)
        if torch._C._cuda_getDevice() == gpu:
            return self._run(tensors, seed, stream)
        with torch.cuda.device(gpu):  # Otherwise the run would leave that device current.
            return self._run(tensors, seed, stream)

    def _run(self, tensors: dict[str, Any], seed: int, stream: int) -> list[Any]:
        for name, spec, broadcasts in self._copies:
            value = _tensors.unbroadcast(tensors[name]) if broadcasts else tensors[name]
            tensors[name] = self._memory.copy(name, value, spec)
        results = [allocate() for allocate in self._allocators]
        if self._has_indices:
            self._memory.fill(results[-1], _NO_KEY)
        plan, address = self._plan, self._address
        data = plan.pack(*map(address, tensors.values()), *map(address, results))
        size = plan.scratch_bytes
        scratch = self._memory.scratch(size) if size else None
        if not plan.run(data, address(scratch) if size else 0, size, stream, seed):
            size = plan.scratch_bytes_for(data)  # An input is misaligned, and gets repacked.
            scratch = self._memory.scratch(size)
            has_run = plan.run(data, address(scratch), size, stream, seed)
            assert has_run
        del scratch, tensors  # torch.compile may free them at their last use, before the run.
        if self._has_indices:
            plan.check_indices(results.pop().tolist())
        return results


def _input_specs(
    tensors: Mapping[str, Any], options: Mapping[str, Any], heads: int
) -> dict[str, Spec]:
    for name in options.keys() & _roles.ROLES.keys() - tensors.keys():
        if options[name] is not None:
            _tensors.shape_of(name, options[name])  # It is no array, and so this raises.
    specs = {}
    for name, value in tensors.items():
        if name not in LISTS:
            specs[name] = _tensors.spec_of(name, value)
        elif name == "scales" or (value.ndim in (1, 2) and value.shape[-1] == heads):
            specs[name] = Spec(_FLOAT32, tuple(value.shape))
        else:
            raise invalid(f"{name}.shape", list(value.shape), f"a last axis of q's {heads} heads")
    return specs


def _output_specs(
    inputs: Mapping[str, Spec],
    out_shape: tuple[int, ...],
    options: options_pb2.AttentionOptions,
    bias_gradient: bool,
) -> dict[str, Spec]:
    batch = out_shape[0] if len(out_shape) == 4 else len(options.cu_seqlens_q[1:])
    if "dout" in inputs:
        outputs = {f"d{name}": inputs[name] for name in "qkv" if name in inputs}
        if options.sinks or "sinks" in inputs:
            outputs["dsinks"] = Spec(_FLOAT32, (batch, out_shape[-2]))
        if bias_gradient:
            outputs["dbias"] = inputs["bias"]
        return outputs
    dtype = inputs["q"].dtype
    if dtype == tensor_pb2.DATA_TYPE_FLOAT8_E4M3FN:
        dtype = tensor_pb2.DATA_TYPE_BFLOAT16
    outputs = dict(out=Spec(dtype, out_shape), lse=Spec(_FLOAT32, out_shape[:-1]))
    if "key_indices" in inputs:
        outputs["refused_indices"] = Spec(tensor_pb2.DATA_TYPE_INT32, (batch,))
    return outputs


def _dense(spec: Spec) -> _library.Tensor:
    return _library.Tensor(_tensors.NAMES[spec.dtype], spec.shape, dense_strides(spec.shape))


def dense_strides(shape: Sequence[int]) -> list[int]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return strides[::-1]


def listed_options(message: Any, prefix: str = "") -> dict[str, Sequence[float]]:
    """Returns the options as the C interface takes them. It has the wire's names."""
    listed: dict[str, Sequence[float]] = {}
    for field, value in message.ListFields():
        if field.message_type is not None:
            listed |= listed_options(value, f"{field.name}_")
        elif field.name != "seed":  # Each run brings its own.
            listed[prefix + field.name] = [value] if isinstance(value, int | float) else list(value)
    return listed
