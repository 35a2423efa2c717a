"""Checks a step and makes its request, with the work done once for all steps of the same form.

A step's form is all but the contents of its tensors: their kinds, shapes and dtypes, and its
options. Each layer of a model has the same form at each token.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from attnd.cache import _spec
from attnd.v1.cache_pb2 import CacheSpec
from attnd.wire import _options
from attnd.wire._request import WireRequest
from attnd.wire._tensors import Array

_MOST_FORMS = 256
_MOST_SHAPES = 64
_CONSTANTS = (type(None), bool, int, float, str)


class StepForms:
    """The forms that steps have had lately, on all layers of the same shape."""

    def __init__(self, shape: _spec.LayerShape, value_in_key: bool, cuda_ipc: bool) -> None:
        self.shape = shape
        self._value_in_key = value_in_key
        self._cuda_ipc = cuda_ipc
        self._known: dict[object, WireRequest] = {}

    def request(self, rows: int, q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> WireRequest:
        """Returns the request of a step on `rows` caches. `position` is left to the caller."""
        if "position" in options:
            options = {name: value for name, value in options.items() if name != "position"}
        try:
            key: object = (
                rows,
                None if q is None else (type(q), q.shape, q.dtype),
                None if k is None else (type(k), k.shape, k.dtype),
                None if v is None else (type(v), v.shape, v.dtype),
                (*options.items(), *map(type, options.values())) if options else None,
            )
            form = self._known.get(key)
        except (AttributeError, RuntimeError, TypeError):  # An option is an array, or q is none.
            key = form = None
        if form is not None:
            if k is None:
                return form.with_values({"q": q})
            if v is None:
                return form.with_values({"k": k} if q is None else {"q": q, "k": k})
            return form.with_values({"k": k, "v": v} if q is None else {"q": q, "k": k, "v": v})
        request = self._check(rows, q, k, v, options)
        if key and all(_is_constant(*option) for option in options.items()):
            if len(self._known) >= _MOST_FORMS:
                self._known.clear()
            self._known[key] = request.without_values()
        return request

    def _check(
        self,
        rows: int,
        q: Array | None,
        k: Array | None,
        v: Array | None,
        options: Mapping[str, Any],
    ) -> WireRequest:
        _options.check_names(options, _options.StepOptions)
        tensors = _spec.check_step(self.shape, q, k, v, rows, value_in_key=self._value_in_key)
        q_len, heads = (0, self.shape.kv_heads) if q is None else q.shape[1:3]
        out_shape = (rows, q_len, heads, self.shape.value_dim)
        options = {"causal": True, **options}
        return WireRequest(tensors, out_shape, options, cuda_ipc=self._cuda_ipc, is_step=True)


def forms_of(spec: CacheSpec, cuda_ipc: bool) -> list[StepForms]:
    """Returns the forms of each layer."""
    first = _shared_forms(_spec.shape_of(spec, 0), spec.value_in_key, cuda_ipc)
    return [
        _shared_forms(_spec.shape_of(spec, index), spec.value_in_key, cuda_ipc)
        if layer.kv_heads
        else first
        for index, layer in enumerate(spec.layers)
    ]


_shared_forms = functools.lru_cache(_MOST_SHAPES)(StepForms)


def _is_constant(name: str, value: object) -> bool:
    """Whether an option can't change behind its form, as a tensor can, and suits any rows."""
    if isinstance(value, tuple) and not _options.FIELDS[name].one_for_each:
        return all(type(each) in _CONSTANTS for each in value)
    return type(value) in _CONSTANTS
