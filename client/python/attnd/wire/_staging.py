"""Moves a step's tensors between the caller's GPU and host memory.

A small step takes one copy each way, and one wait. A large one is copied in slices, so that the
wire is busy meanwhile.

The host's side is pinned memory from PyTorch's caching allocator. That allocator doesn't hand a
block out again while a copy that was queued on it is under way.
"""

from __future__ import annotations

import bisect
import functools
import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attnd.wire import _cuda_tensors, _tensors
from attnd.wire._roles import ROLES
from attnd.wire._tensors import HostTensor, Spec

if TYPE_CHECKING:
    import torch

# PyTorch never returns pinned memory to the system. So more than this takes ordinary copies.
_MOST_BYTES = 256 << 20
_LEAST_SLICED_BYTES = 4 << 20
_SLICES = 4
_ALIGNMENT = 256  # That of a tensor that has a block of its own.
_MOST_ARRANGEMENTS = 256


def to_host(values: Mapping[str, Any], specs: Mapping[str, Spec]) -> InputCopy | None:
    """Starts to copy those of q, k and v that lie on the first one's GPU, if any."""
    first = next(iter(values.values()))
    if not _is_on_gpu(first):
        return None
    device, dtype, tensors, size = first.device, first.dtype, {}, 0
    for name, x in values.items():
        is_alike = x is first or (_is_on_gpu(x) and x.device == device and x.dtype == dtype)
        if is_alike and name in ("q", "k", "v"):
            tensors[name] = x.detach() if x.requires_grad else x
            size += x.nbytes
    if not 0 < size <= _MOST_BYTES:
        return None
    kind = InputCopy if size < _LEAST_SLICED_BYTES else _SlicedCopy
    return kind(tensors, specs, _pinned(size), _stream_on(device))


class InputCopy:
    """Tensors on their way to pinned memory, where they lie side by side. Threads may share it."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        specs: Mapping[str, Spec],
        pinned: torch.Tensor,
        stream: torch.cuda.Stream,
    ) -> None:
        self.names = list(tensors)
        self._sizes = [tensor.nbytes for tensor in tensors.values()]
        self._specs = specs
        self._pinned = pinned
        self._stream = stream
        self._has_ended = False
        self._start(tensors)

    def tensors(self) -> dict[str, HostTensor]:
        """Returns the tensors, which may be read only after a wait."""
        memory, start, staged = self._pinned.numpy(), 0, {}
        for name in self.names:
            staged[name] = HostTensor.within(memory, *self._specs[name], start)
            start += staged[name].bits.nbytes
        return staged

    def data(self) -> list[memoryview]:
        """Waits, and returns the bytes of each tensor."""
        memory, start, pieces = self._pinned.numpy().data, 0, []
        for size in self._sizes:
            pieces.append(memory[start : start + size])
            start += size
        self.wait()
        return pieces

    def wait(self) -> None:
        if not self._has_ended:
            self._stream.synchronize()
            self._has_ended = True

    def wait_for(self, role: int, end: int) -> None:
        """Returns once the first `end` bytes of a tensor are there."""
        self.wait()

    def _start(self, tensors: Mapping[str, torch.Tensor]) -> None:
        flat = sys.modules["torch"]._utils._flatten_dense_tensors(list(tensors.values()))
        self._pinned.view(flat.dtype).copy_(flat, non_blocking=True)


class _SlicedCopy(InputCopy):
    """A copy in slices, each of which holds the next part of every tensor."""

    def wait(self) -> None:
        self._wait_for_slices(_SLICES)

    def wait_for(self, role: int, end: int) -> None:
        if role in self._ends:
            self._wait_for_slices(bisect.bisect_left(self._ends[role], end) + 1)

    def _start(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Waits for the first slice, so that no stream is open during the GPU's earlier work."""
        self._ends: dict[int, list[int]] = {}  # Of the slices of each role, in bytes.
        pairs, start = [], 0
        for name, tensor in tensors.items():
            ends = [tensor.numel() * (index + 1) // _SLICES for index in range(_SLICES)]
            self._ends[ROLES[name].number] = [end * tensor.itemsize for end in ends]
            target = self._pinned[start : start + tensor.nbytes].view(tensor.dtype)
            pairs.append([x.tensor_split(ends[:-1]) for x in (target, tensor.reshape(-1))])
            start += tensor.nbytes
        self._events = []
        for index in range(_SLICES):
            for targets, sources in pairs:
                targets[index].copy_(sources[index], non_blocking=True)
            self._events.append(self._stream.record_event())
        self._done = 0  # How many slices are known to be there.
        self._wait_for_slices(1)

    def _wait_for_slices(self, count: int) -> None:
        if count > self._done:
            self._events[count - 1].synchronize()
            self._done = count


def outputs_for(like: Any, specs: Mapping[str, Spec]) -> Outputs | None:
    """Returns the place for the outputs of a step, if they go to a GPU."""
    fits = _is_on_gpu(like) and 0 < _arrange(*specs.items())[2] <= _MOST_BYTES
    return Outputs(specs, like.device) if fits else None


class Outputs:
    """Tensors that lie side by side in pinned memory, on their way to a GPU.

    It takes the GPU's memory at once, since a caller that waits for a reply has time for that.
    """

    def __init__(self, specs: Mapping[str, Spec], device: torch.device) -> None:
        self._specs = specs
        self._device = device
        self._places, self._views, self._size = _arrange(*specs.items())
        self._pinned = _pinned(self._size)
        self._memory = self._pinned.numpy()
        self._allocate()

    def write(self, name: str, data: bytes) -> None:
        self._memory.data[self._places[name]] = data

    def tensors(self) -> dict[str, HostTensor]:
        """Returns the tensors, to write into."""
        places = self._places.items()
        return {
            name: HostTensor.within(self._memory[at], *self._specs[name]) for name, at in places
        }

    def note_progress(self, name: str, filled: int) -> None:
        """Has the slices of a large first tensor leave as they arrive. Any thread may call it."""
        is_due = (
            self._size >= _LEAST_SLICED_BYTES and filled >= self._copied + self._size // _SLICES
        )
        if is_due and self._places[name].start == 0:
            # Only in inference mode may a thread write to a tensor of either mode.
            with _cuda_tensors.on(self._stream), sys.modules["torch"].inference_mode():
                self._copy_until(filled)

    def to_device(self) -> dict[str, torch.Tensor]:
        """Queues the rest of the copy on the current stream, and doesn't wait for it."""
        is_inference = sys.modules["torch"].is_inference_mode_enabled()
        if self._stream is not _stream_on(self._device) or self._is_inference != is_inference:
            self._allocate()  # The first memory was taken by another thread or task.
        if self._copied:
            self._copy_until(self._size)
        else:
            self._target.copy_(self._pinned, non_blocking=True)
        return self._results

    def _allocate(self) -> None:
        module = sys.modules["torch"]
        self._stream = _stream_on(self._device)
        self._is_inference = module.is_inference_mode_enabled()
        self._target = target = module.empty(self._size, dtype=module.uint8, device=self._device)
        self._results = {name: target.view(x).as_strided(*view) for name, x, view in self._views}
        self._copied = 0

    def _copy_until(self, end: int) -> None:
        part = slice(self._copied, end)
        self._target[part].copy_(self._pinned[part], non_blocking=True)
        self._copied = end


@functools.lru_cache(_MOST_ARRANGEMENTS)
def _arrange(*specs: tuple[str, Spec]) -> tuple[dict[str, slice], list[Any], int]:
    """Returns the bytes that each tensor takes, how to view them, and the size of them all."""
    places, views, size = {}, [], 0
    for name, spec in specs:
        dtype, shape = getattr(sys.modules["torch"], _tensors.NAMES[spec.dtype]), spec.shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        views.append((name, dtype, (shape, strides, size // dtype.itemsize)))
        places[name] = place = slice(size, size + spec.nbytes)
        size = -(-place.stop // _ALIGNMENT) * _ALIGNMENT
    return places, views, size


def _is_on_gpu(value: object) -> bool:
    return getattr(value, "is_cuda", False) is True


def _stream_on(device: torch.device) -> torch.cuda.Stream:
    return _cuda_tensors.current_stream(device.index)


def _pinned(size: int) -> torch.Tensor:
    module = sys.modules["torch"]
    tensor: torch.Tensor = module.empty(size, dtype=module.uint8, device="cpu", pin_memory=True)
    return tensor
