"""The memory in which a call runs: NumPy's, or PyTorch's on the CPU or on one GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from attnd._errors import invalid, unimplemented
from attnd.wire import _tensors
from attnd.wire._tensors import Array, Spec


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured from PyTorch's current stream."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def refuse_capture(name: str, got: str, expected: str) -> None:
    """Raises while a graph is being captured, since a replay would leave out the host's work."""
    if is_capturing():
        raise unimplemented(
            f"{name}: got {got} while a CUDA graph is captured, expected {expected}"
        )


def refuse_tracers() -> None:
    """Raises while PyTorch records or transforms a call, since it would leave out the kernels."""
    if (torch := sys.modules.get("torch")) is None:
        return
    core = torch._C
    # make_fx and torch.export set a mode, and asking for those is quick.
    has_mode = core._len_torch_dispatch_stack() or core._is_torch_function_mode_enabled()
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor") if has_mode else None
    if (
        core._is_tracing()
        or core._are_functorch_transforms_active()
        or (proxies is not None and proxies.get_proxy_mode() is not None)
    ):
        raise unimplemented(
            "Local: got a call that PyTorch traces or transforms, expected a plain one. "
            "Use the drop-ins of attnd.torch, with set_client(attnd.Local())"
        )


def is_on_gpu(value: object) -> bool:
    return getattr(value, "is_cuda", False) is True


class NumpyMemory:
    """The host's memory, as NumPy's arrays.

    Attributes:
        gpu: The GPU's number. It is None for the host's memory.
    """

    gpu: int | None = None

    @staticmethod
    def address(array: Any) -> int:
        return int(array.ctypes.data)

    def allocator(self, spec: Spec) -> Callable[[], Any]:
        """Returns a function that makes a dense array."""
        return functools.partial(np.empty, spec.shape, _tensors.NUMPY_DTYPES[spec.dtype])

    def scratch(self, size: int) -> Any:
        return np.empty(size, np.uint8)

    def fill(self, array: Any, value: int) -> None:
        array.fill(value)

    def strides(self, value: Array) -> tuple[int, ...] | None:
        """Returns them in elements, or None if no kernel can read `value` where it lies."""
        if not (isinstance(value, np.ndarray) and value.dtype.isnative and value.flags.aligned):
            return None
        if any(stride < 0 or stride % value.itemsize for stride in value.strides):
            return None
        return tuple(stride // value.itemsize for stride in value.strides)

    def copy(self, name: str, value: Array, spec: Spec) -> Any:
        """Returns `value` as a dense array in this memory."""
        bits = _tensors.from_caller(value, spec.dtype).bits
        return np.array(bits, bits.dtype.newbyteorder("="), order="C")

    def sum_of_rows(self, rows: Any) -> Any:
        """Sums in float64, as a client sums what a server sends."""
        with np.errstate(invalid="ignore", over="ignore"):
            return rows.cumsum(0, np.float64)[-1:].sum(0).astype(np.float32)


class TorchMemory(NumpyMemory):
    """The memory of one of PyTorch's devices. PyTorch's allocator orders its reuse on streams."""

    def __init__(self, device: Any) -> None:
        if device.type not in ("cpu", "cuda"):
            raise invalid("q.device", device, "the CPU or a CUDA device")
        self._torch, self._device = sys.modules["torch"], device
        self.gpu = device.index if device.type == "cuda" else None
        self.address = self._torch.Tensor.data_ptr  # type: ignore[method-assign]

    def allocator(self, spec: Spec) -> Callable[[], Any]:
        dtype = getattr(self._torch, _tensors.NAMES[spec.dtype])
        return functools.partial(self._torch.empty, spec.shape, dtype=dtype, device=self._device)

    def scratch(self, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=self._device)

    def fill(self, array: Any, value: int) -> None:
        array.fill_(value)

    def strides(self, value: Array) -> tuple[int, ...] | None:
        if isinstance(value, np.ndarray) or value.device != self._device or value.is_neg():
            return None
        return tuple(value.stride())

    def copy(self, name: str, value: Array, spec: Spec) -> Any:
        tensor: Any = value
        if isinstance(value, np.ndarray):
            tensor = self._torch.from_numpy(super().copy(name, value, spec))
        tensor = tensor.detach().resolve_neg()
        if self.gpu is None or tensor.device == self._device:
            return tensor.to(self._device).contiguous()
        refuse_capture(name, f"a tensor on {tensor.device}", f"one on q's {self._device}")
        if not tensor.is_cuda:  # A copy from pageable memory may wait for the stream.
            pinned = self._torch.empty_like(
                tensor, pin_memory=True, memory_format=self._torch.contiguous_format
            )
            tensor = pinned.copy_(tensor)
        return tensor.to(self._device, non_blocking=True).contiguous()

    def sum_of_rows(self, rows: Any) -> Any:
        return rows.double().sum(0).float()


def memory_of(q: Array) -> NumpyMemory:
    return NumpyMemory() if isinstance(q, np.ndarray) else TorchMemory(q.device)
