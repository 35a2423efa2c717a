"""Checks the steps on a layer and makes their requests, once for all steps of the same form."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from attnd.cache import _spec
from attnd.v1.cache_pb2 import CacheSpec
from attnd.wire import _options
from attnd.wire._forms import Forms
from attnd.wire._request import WireRequest
from attnd.wire._tensors import Array

_MOST_SHAPES = 64


class StepForms:
    """The forms that steps have had lately, on all layers of the same shape."""

    def __init__(self, shape: _spec.LayerShape, value_in_key: bool, cuda_ipc: bool) -> None:
        self.shape = shape
        self.value_in_key = value_in_key
        self._cuda_ipc = cuda_ipc
        self._known = Forms()

    def request(self, rows: int, q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> WireRequest:
        """Returns the request of a step on `rows` caches. `position` is left to the caller."""
        if "position" in options:
            options = {name: value for name, value in options.items() if name != "position"}
        tensors = {"q": q, "k": k, "v": v}
        return self._known.request(
            tensors, options, lambda: self._check(rows, q, k, v, options), rows
        )

    def _check(
        self,
        rows: int,
        q: Array | None,
        k: Array | None,
        v: Array | None,
        options: Mapping[str, Any],
    ) -> WireRequest:
        _options.check_names(options, _options.StepOptions)
        tensors = _spec.check_step(self.shape, q, k, v, rows, value_in_key=self.value_in_key)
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
