"""Calls libattnd_kernels.so. kernels/c/include/attnd/kernels.h describes each function."""

import ctypes
import functools
import importlib.util
import os
import shutil
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from attnd._errors import Error, invalid, status_code

_FILE = "libattnd_kernels.so"
_SCRATCH_TOO_SMALL = grpc.StatusCode.OUT_OF_RANGE.value[0]
_MOST_AXES = 4


class Tensor(NamedTuple):
    """A tensor without its address. The strides count elements."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_char_p),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * _MOST_AXES),
        ("strides", ctypes.c_int64 * _MOST_AXES),
    )


class _Option(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("count", ctypes.c_int64),
        ("integers", ctypes.c_char_p),
        ("reals", ctypes.c_char_p),
    )


def find(path: str | os.PathLike[str] | None) -> str:
    """Returns the library's path: that of the wheel attnd-server, or else of the PATH's attnd."""
    if path is not None:
        if not Path(path).is_file():
            got = f"{os.fspath(path)!r}, which is no file"
            raise invalid("library", got, f"the path of {_FILE}")
        return str(Path(path).resolve())
    package = importlib.util.find_spec("attnd_server")
    if package and package.origin:
        return str(Path(package.origin).with_name("lib") / _FILE)
    program = shutil.which("attnd")
    if program and (beside := Path(program).resolve().parents[1] / "lib" / _FILE).is_file():
        return str(beside)
    raise Error(
        grpc.StatusCode.FAILED_PRECONDITION,
        f"found no {_FILE}: install the wheel attnd-server, put an installed attnd on the PATH, "
        "or pass library=",
    )


@functools.cache
def load(path: str) -> ctypes.CDLL:
    pointer, text, integer = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "attnd_open": [text, integer, pointer],
        "attnd_plan_create": [pointer, pointer, integer, pointer, integer, pointer],
        "attnd_plan_destroy": [pointer],
        "attnd_scratch_bytes": [pointer, text, pointer],
        "attnd_run": [pointer, text, pointer, integer, pointer, ctypes.c_uint64],
        "attnd_check_indices": [pointer, text],
        "attnd_run_reference": [pointer, text, ctypes.c_uint64],
    }
    try:
        library = ctypes.CDLL(path)
        library.attnd_error.restype = text
        for name, arguments in signatures.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        message = f"can't use {path} as attnd's kernels: {error}"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message) from None
    return library


class Device:
    """An open device. It is never closed, since a CUDA graph may hold its work at any time."""

    def __init__(self, path: str, kind: str, number: int) -> None:
        self.library, self.handle = load(path), ctypes.c_void_p()
        # Opening a GPU makes it current.
        with sys.modules["torch"].cuda.device(number) if kind == "cuda" else nullcontext():
            self.check(self.library.attnd_open(kind.encode(), number, ctypes.byref(self.handle)))

    def check(self, code: int) -> None:
        if code != 0:
            raise Error(status_code(code), self.library.attnd_error().decode(errors="replace"))


open_device = functools.cache(Device)
os.register_at_fork(after_in_child=open_device.cache_clear)  # A child lacks the CPU's threads.


class Plan:
    """One form of call, checked and planned. Threads may share it.

    Attributes:
        pack: Takes the tensors' addresses in their order, and returns the `data` of a run.
        scratch_bytes: What a run needs if its tensors are well aligned.
    """

    _handle = None

    def __init__(
        self, device: Device, tensors: Mapping[str, Tensor], options: Mapping[str, Sequence[float]]
    ) -> None:
        self._device, self._library = device, device.library
        for name, tensor in tensors.items():
            if len(tensor.shape) > _MOST_AXES:
                raise invalid(f"{name}.shape", list(tensor.shape), f"at most {_MOST_AXES} axes")
        described: list[Any] = [
            (name.encode(), x.dtype.encode(), len(x.shape), tuple(x.shape), tuple(x.strides))
            for name, x in tensors.items()
        ]
        listed: list[Any] = [(name.encode(), len(x), *_packed(x)) for name, x in options.items()]
        handle = ctypes.c_void_p()
        device.check(
            self._library.attnd_plan_create(
                device.handle,
                (_Tensor * len(described))(*described),
                len(described),
                (_Option * len(listed))(*listed),
                len(listed),
                ctypes.byref(handle),
            )
        )
        self._handle = handle
        self.pack = struct.Struct(f"{len(described)}P").pack
        self.scratch_bytes = self.scratch_bytes_for(None)

    def __del__(self) -> None:
        if self._handle is not None:
            self._library.attnd_plan_destroy(self._handle)

    def scratch_bytes_for(self, data: bytes | None) -> int:
        size = ctypes.c_int64()
        self._device.check(
            self._library.attnd_scratch_bytes(self._handle, data, ctypes.byref(size))
        )
        return size.value

    def run(self, data: bytes, scratch: int, scratch_bytes: int, stream: int, seed: int) -> bool:
        """Returns False, and runs nothing, if the scratch is too small."""
        code = self._library.attnd_run(self._handle, data, scratch, scratch_bytes, stream, seed)
        if code not in (0, _SCRATCH_TOO_SMALL):
            self._device.check(code)
        return not code

    def check_indices(self, refused_indices: Sequence[int]) -> None:
        packed = struct.pack(f"{len(refused_indices)}i", *refused_indices)
        self._device.check(self._library.attnd_check_indices(self._handle, packed))

    def run_reference(self, data: bytes, seed: int) -> None:
        self._device.check(self._library.attnd_run_reference(self._handle, data, seed))


def _packed(values: Sequence[float]) -> tuple[bytes | None, bytes | None]:
    """Returns an option's integers and its reals. One of the two is None."""
    if len(values) > 0 and isinstance(values[0], float):
        return None, struct.pack(f"{len(values)}d", *values)
    return struct.pack(f"{len(values)}q", *values), None
