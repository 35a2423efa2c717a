"""Attention in the caller's own process."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Self, Unpack, cast

import numpy as np

from attnd._result import ArrayT, Gradients, Result
from attnd.local import _library
from attnd.local._arguments import divide
from attnd.local._form import Form
from attnd.local._memory import memory_of, refuse_tracers
from attnd.wire import _options
from attnd.wire._options import BackwardOptions, Options
from attnd.wire._tensors import Array, shape_of

_MOST_FORMS = 1024
_MOST_THREADS = 4096


class Local:
    """Runs the server's kernels in this process, on the device where q lies. Threads may share it.

    Its two calls work as a Client's do, and give the same bits as a server of the same build on
    the same kind of device. It reads strided tensors where they lie. On a GPU it queues its work
    on PyTorch's current stream and doesn't wait, so a CUDA graph may capture it.

    A call does wait if it has `key_indices`, or if its lengths or offsets lie on the GPU. Such
    calls, and those with dropout, are refused while a graph is being captured.

    Args:
        threads: For tensors on the CPU. By default it uses all the CPUs that it may.
        library: The path of libattnd_kernels.so. By default it is that of the package
            attnd-server, or else the one that was installed with the attnd on the PATH.
    """

    def __init__(
        self, *, threads: int | None = None, library: str | os.PathLike[str] | None = None
    ) -> None:
        self._threads = 0
        if threads is not None:
            self._threads = _options.bounded("threads", threads, 1, _MOST_THREADS)
        self._path = _library.find(library)
        _library.load(self._path)
        self._forms: dict[object, Form] = {}
        _all.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<attnd.Local of {self._path}>"

    def close(self) -> None:
        """Forgets the plans of earlier calls. It holds nothing else, and may be used again."""
        self._forms.clear()

    def attention(
        self, q: ArrayT, k: Array, v: Array | None, **options: Unpack[Options]
    ) -> Result[ArrayT]:
        """Works as Client.attention() does. The result's stats are empty."""
        tensors = {"q": q, "k": k} if v is None else {"q": q, "k": k, "v": v}
        form, seed = self._form(tensors, cast("dict[str, Any]", options))
        out, lse = form.run(tensors, seed)
        return Result(out, lse)

    def attention_backward(
        self,
        dout: Array,
        q: ArrayT,
        k: Array,
        v: Array | None,
        out: Array,
        lse: Array,
        **options: Unpack[BackwardOptions],
    ) -> Gradients[ArrayT]:
        """Works as Client.attention_backward() does. The result's stats are empty."""
        tensors = {"q": q, "k": k} if v is None else {"q": q, "k": k, "v": v}
        tensors |= {"dout": dout, "out": out, "lse": lse}
        form, seed = self._form(tensors, cast("dict[str, Any]", options))
        results = dict(zip(form.outputs, form.run(tensors, seed), strict=True))
        if "dsinks" in results:
            results["dsinks"] = form.sum_of_rows(results["dsinks"])
        if v is None:
            results["dv"] = results["dk"][..., :0]
        return Gradients(**results)

    def _form(self, tensors: dict[str, Any], options: dict[str, Any]) -> tuple[Form, int]:
        """Returns the call's form and its seed. It adds the other inputs to `tensors`."""
        if not isinstance(tensors["q"], np.ndarray):
            refuse_tracers()
        key, seed = divide(tensors, options)
        try:
            form = self._forms.get(key)
        except TypeError:  # An option can't be hashed.
            return _uncompiled(self._make_form)(tensors, options), seed
        if form is None:
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            form = self._forms[key] = _uncompiled(self._make_form)(tensors, options)
        return form, seed

    def _make_form(self, tensors: dict[str, Any], options: dict[str, Any]) -> Form:
        shape_of("q", tensors["q"])
        memory = memory_of(tensors["q"])
        return Form(self._device_of(tensors["q"]), memory, tensors, options)

    def _device_of(self, q: Array) -> _library.Device:
        if (gpu := memory_of(q).gpu) is None:
            return _library.open_device(self._path, "cpu", self._threads)
        return _library.open_device(self._path, "cuda", gpu)


def _uncompiled(function: Callable[..., Form]) -> Callable[..., Form]:
    """Keeps torch.compile out of the planning. PyTorch 2.11 would misread a protobuf message."""
    dynamo = sys.modules.get("torch._dynamo")
    return function if dynamo is None else cast("Callable[..., Form]", dynamo.disable(function))


def _forget_plans() -> None:
    for local in _all:
        local.close()


_all: weakref.WeakSet[Local] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_plans)  # They belong to the parent's devices.
