"""Converts the caller's arrays to and from the wire's bytes. It never imports PyTorch."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnd._errors import invalid
from attnd.v1 import tensor_pb2 as pb
from attnd.wire._roles import ROLES

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "NDArray[Any] | torch.Tensor"

# The table of dtypes. PyTorch has the same name for each as NumPy does.
NUMPY_DTYPES: dict[pb.DataType, np.dtype[Any]] = {
    pb.DATA_TYPE_FLOAT32: np.dtype(np.float32),
    pb.DATA_TYPE_FLOAT16: np.dtype(np.float16),
    pb.DATA_TYPE_BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    pb.DATA_TYPE_BOOL: np.dtype(np.bool_),
    pb.DATA_TYPE_FLOAT8_E4M3FN: np.dtype(ml_dtypes.float8_e4m3fn),
    pb.DATA_TYPE_INT32: np.dtype(np.int32),
}
BITS = {dtype: np.dtype(f"<i{each.itemsize}") for dtype, each in NUMPY_DTYPES.items()}
NAMES = {dtype: numpy_dtype.name for dtype, numpy_dtype in NUMPY_DTYPES.items()}
ANY = {name: dtype for dtype, name in NAMES.items()}
FP8 = NAMES[pb.DATA_TYPE_FLOAT8_E4M3FN]
FLOATS = {name: dtype for name, dtype in ANY.items() if name not in ("bool", "int32", FP8)}


class Spec(NamedTuple):
    """A tensor without its data."""

    dtype: pb.DataType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * NUMPY_DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class HostTensor:
    """A tensor in host memory, with any strides and either byte order."""

    dtype: pb.DataType
    bits: NDArray[Any]  # The elements as integers of their size, which no copy can round or quiet.

    @staticmethod
    def empty(dtype: pb.DataType, shape: tuple[int, ...]) -> HostTensor:
        """Returns a dense little-endian tensor to receive into."""
        return HostTensor(dtype, np.empty(shape, BITS[dtype]))

    @staticmethod
    def within(
        block: NDArray[np.uint8], dtype: pb.DataType, shape: tuple[int, ...], start: int = 0
    ) -> HostTensor:
        """Works as empty() does, in the memory of `block` from `start` on."""
        return HostTensor(dtype, np.ndarray(shape, BITS[dtype], block, start))


def wire_dtype(field: str, dtype: object, allowed: dict[str, pb.DataType]) -> pb.DataType:
    """Takes a name, or a dtype of NumPy or PyTorch. `allowed` is a part of ANY."""
    if (name := _name_of(dtype)) not in allowed:
        *others, last = allowed
        raise invalid(field, name, f"{', '.join(others)} or {last}")
    return allowed[name]


def spec_of(name: str, value: Array) -> Spec:
    """Checks that `value` suits the role called `name`."""
    shape, wanted = shape_of(name, value), ROLES[name].dtype
    dtype = value.dtype.type if isinstance(value, np.ndarray) else value.dtype
    if name in ("q", "k", "v") and _name_of(dtype) == FP8:
        return Spec(ANY[FP8], shape)
    if name in ("q", "k", "v") and _name_of(dtype).startswith("float8"):
        raise invalid(f"{name}.dtype", _name_of(dtype), f"{FP8}, which is attnd's only FP8")
    if wanted is None:
        return Spec(wire_dtype(f"{name}.dtype", dtype, FLOATS), shape)
    if (got := _name_of(dtype)) != wanted:
        hint = "; pass an additive mask as bias" if name == "mask" else ""
        raise invalid(f"{name}.dtype", got, wanted + hint)
    return Spec(ANY[wanted], shape)


def from_caller(value: Array, dtype: pb.DataType) -> HostTensor:
    """Views `value` without copying it, unless it lies on another device."""
    size = NUMPY_DTYPES[dtype].itemsize
    if isinstance(value, np.ndarray):
        integer = np.dtype(f"i{size}").newbyteorder(value.dtype.byteorder)
        return HostTensor(dtype, np.asarray(value).view(integer))
    integer = getattr(sys.modules["torch"], f"int{8 * size}")
    return HostTensor(dtype, value.detach().resolve_neg().cpu().view(integer).numpy())


def to_caller(tensor: HostTensor, like: Array) -> Any:
    """Hands `tensor`'s memory over as the kind of array that `like` is, on its device."""
    array = of_kind(tensor, like.dtype)
    return array if isinstance(like, np.ndarray) else array.to(like.device)


def of_kind(tensor: HostTensor, kind: object) -> Any:
    """Views `tensor` as a PyTorch tensor if `kind` is a dtype of PyTorch, or else as NumPy's."""
    dtype = NUMPY_DTYPES[tensor.dtype]
    bits = tensor.bits.astype(tensor.bits.dtype.newbyteorder("="), copy=False)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(kind, torch.dtype):
        return bits.view(dtype)
    return torch.from_numpy(bits).view(getattr(torch, NAMES[tensor.dtype]))


def shape_of(name: str, value: Array) -> tuple[int, ...]:
    """Checks that `value` is an array that can be sent, and returns its shape."""
    if not isinstance(value, np.ndarray):
        torch = sys.modules.get("torch")  # Whoever holds a PyTorch tensor has imported it.
        if torch is None or not isinstance(value, torch.Tensor):
            got = "a NumPy scalar" if isinstance(value, np.generic) else type(value).__name__
            raise invalid(name, got, "a NumPy array or a PyTorch tensor")
        check_dense(name, value)
    return tuple(value.shape)


def check_dense(name: str, value: Array) -> None:
    if not isinstance(value, np.ndarray) and (
        value.is_meta or value.is_nested or value.layout != sys.modules["torch"].strided
    ):
        raise invalid(name, "a sparse, nested or meta tensor", "a dense one that holds data")


def unbroadcast(value: Array) -> Array:
    """Cuts each axis that only repeats one slice (its stride is 0) down to that slice."""
    strides = value.strides if isinstance(value, np.ndarray) else value.stride()
    return value[(..., *(slice(1) if stride == 0 else slice(None) for stride in strides))]


def cut_scores(scores: Any, *cuts: slice) -> Any:
    """Applies `cuts` to the last axes of a bias or a mask, and leaves those that broadcast."""
    axes = zip(scores.shape, cuts[len(cuts) - scores.ndim :], strict=True)
    return scores[(..., *(slice(None) if size == 1 else cut for size, cut in axes))]


def pieces(bits: NDArray[Any], max_bytes: int) -> Iterator[NDArray[Any]]:
    """Cuts `bits` into views of at most `max_bytes` that follow each other in row-major order."""
    if bits.size == 0:
        return
    if bits.flags.c_contiguous:
        bits = bits.reshape(-1)
    rows = max_bytes // (bits.nbytes // len(bits))
    if rows == 0:
        for row in bits:
            yield from pieces(row, max_bytes)
    else:
        for start in range(0, len(bits), rows):
            yield bits[start : start + rows]


def wire_bytes(bits: NDArray[Any]) -> memoryview:
    """Returns the row-major little-endian bytes of `bits`. It copies them only if it must."""
    return dense(bits).reshape(-1).view(np.uint8).data


def dense(bits: NDArray[Any]) -> NDArray[Any]:
    """Returns `bits` in row-major order and little-endian. It copies them only if it must."""
    return np.ascontiguousarray(bits, dtype=bits.dtype.newbyteorder("<"))


def scatter(data: memoryview, rows: NDArray[np.uint8], offset: int) -> None:
    """Writes `data` into `rows`, which need not adjoin. NumPy lets go of the GIL meanwhile."""
    rest, width = np.frombuffer(data, np.uint8), rows.shape[1]
    while len(rest):
        row, column = divmod(offset, width)
        if column == 0 and (count := len(rest) // width):
            size = count * width
            rows[row : row + count] = rest[:size].reshape(count, width)
        else:
            size = min(len(rest), width - column)
            rows[row, column : column + size] = rest[:size]
        rest, offset = rest[size:], offset + size


def _name_of(dtype: object) -> str:
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or str(dtype)
    return name.removeprefix("torch.").removesuffix("_")  # NumPy 1 says bool_.
