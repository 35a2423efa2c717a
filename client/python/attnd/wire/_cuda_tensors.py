"""Handles PyTorch's tensors on a GPU, and the stream that orders the work on them."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np

from attnd._errors import Error
from attnd.wire import _tensors
from attnd.wire._tensors import Array, HostTensor, Spec

if TYPE_CHECKING:
    import torch

_AS_IT_IS = contextlib.nullcontext()
_MOST_STREAMS = 256


def stream_of(value: Array) -> torch.cuda.Stream | None:
    """Returns this thread's current stream on `value`'s GPU, or None if it lies on no GPU."""
    if isinstance(value, np.ndarray) or not value.is_cuda:
        return None
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        message = "cuda_ipc: a call cannot be captured in a CUDA graph"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
    return current_stream(value.get_device())


def on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[Any]:
    """Makes `stream` current, for a call that goes on in another thread or after an await."""
    if stream is None or current_stream(stream.device_index) is stream:
        return _AS_IT_IS
    context: contextlib.AbstractContextManager[Any] = sys.modules["torch"].cuda.stream(stream)
    return context


def current_stream(device: int) -> torch.cuda.Stream:
    """Works as PyTorch's does, but saves most of its time by returning the same object again."""
    return _stream(device, sys.modules["torch"]._C._cuda_getCurrentRawStream(device))


@functools.lru_cache(_MOST_STREAMS)
def _stream(device: int, handle: int) -> torch.cuda.Stream:
    stream: torch.cuda.Stream = sys.modules["torch"].cuda.current_stream(device)
    return stream


def empty(spec: Spec, device: torch.device) -> torch.Tensor:
    module = sys.modules["torch"]
    dtype = getattr(module, _tensors.NAMES[spec.dtype])
    tensor: torch.Tensor = module.empty(spec.shape, dtype=dtype, device=device)
    return tensor


def is_in_place(value: Array) -> bool:
    """Whether `value` is likely to need no copy from dense()."""
    return not isinstance(value, np.ndarray) and value.is_contiguous()


def dense(value: Array, spec: Spec, device: torch.device) -> torch.Tensor:
    """Returns `value` if a server can read it where it lies, or else a copy on `device`."""
    if isinstance(value, np.ndarray):
        bits = np.array(_tensors.from_caller(value, spec.dtype).bits, order="C")
        host = _tensors.of_kind(HostTensor(spec.dtype, bits), sys.modules["torch"].float32)
        return empty(spec, device).copy_(host)
    if value.device == device and value.is_contiguous() and not value.is_neg():
        return value
    return empty(spec, device).copy_(value.detach())
