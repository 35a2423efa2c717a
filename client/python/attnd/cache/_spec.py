"""Checks the options of a new cache and the tensors of its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Required, TypedDict

from attnd._errors import invalid
from attnd.v1.cache_pb2 import CacheSpec, CreateCacheRequest, LayerSpec
from attnd.wire import _options, _request, _tensors
from attnd.wire._options import bounded, integer, one_or_each
from attnd.wire._tensors import Array

_MAX_LAYERS = 1024
_MAX_INT32 = 2**31 - 1


class CacheOptions(TypedDict, total=False):
    """The keywords of Client.create_cache(), which describes them."""

    layers: Required[int]
    kv_heads: Required[int | Sequence[int]]
    head_dim: Required[int | Sequence[int]]
    dtype: Required[object]
    value_dim: int | Sequence[int | None] | None
    kv_dtype: object
    value_in_key: bool
    window: int | Sequence[int | None] | None
    sink_tokens: int | Sequence[int]
    rollback_tokens: int
    reserve_tokens: int
    lease: float


class LayerShape(NamedTuple):
    """The shape of one token's K and V in a layer. The names are those of the proto's fields."""

    kv_heads: int
    head_dim: int
    value_dim: int


def shape_of(spec: CacheSpec, layer: int) -> LayerShape:
    """Reads a spec that came from encode() or from the server. A layer has all its dims or none."""
    own = spec.layers[layer]
    source = own if own.kv_heads else spec
    return LayerShape(source.kv_heads, source.head_dim, source.value_dim)


def encode(options: Mapping[str, Any]) -> CreateCacheRequest:
    _options.check_names(options, CacheOptions)
    for name in "layers", "kv_heads", "head_dim", "dtype":
        if name not in options:
            raise TypeError(f"missing required keyword argument {name!r}")
    layers = bounded("layers", options["layers"], 1, _MAX_LAYERS)
    windows = one_or_each("window", options.get("window"), layers, "layers")
    sink_tokens = one_or_each("sink_tokens", options.get("sink_tokens", 0), layers, "layers")
    shapes = _shapes(options, layers)
    lease = _options.real("lease", options.get("lease", 60.0))
    if lease == 0:  # On the wire it would mean the default.
        raise invalid("lease", 0, "a positive number of seconds")
    layer_specs = [
        LayerSpec(
            window=integer("window", window),
            sink_tokens=bounded("sink_tokens", sinks, 0),
            **({} if shape == shapes[0] else shape._asdict()),  # An older server refuses them.
        )
        for window, sinks, shape in zip(windows, sink_tokens, shapes, strict=True)
    ]
    spec = CacheSpec(
        layers=layer_specs,
        **shapes[0]._asdict(),
        dtype=_tensors.wire_dtype("dtype", options["dtype"], _tensors.FLOATS),
        rollback_tokens=bounded("rollback_tokens", options.get("rollback_tokens", 0), 0),
        value_in_key=_options.flag("value_in_key", options.get("value_in_key", False)),
    )
    if options.get("kv_dtype") is not None:
        allowed = {name: _tensors.ANY[name] for name in (_tensors.NAMES[spec.dtype], _tensors.FP8)}
        if (
            kv_dtype := _tensors.wire_dtype("kv_dtype", options["kv_dtype"], allowed)
        ) != spec.dtype:
            spec.kv_dtype = kv_dtype  # An older server refuses the field.
    reserve_tokens = bounded("reserve_tokens", options.get("reserve_tokens", 0), 0)
    return CreateCacheRequest(spec=spec, lease_seconds=lease, reserve_tokens=reserve_tokens)


def _shapes(options: Mapping[str, Any], layers: int) -> list[LayerShape]:
    columns = [
        one_or_each(name, options.get(name), layers, "layers") for name in LayerShape._fields
    ]
    return [
        LayerShape(
            bounded("kv_heads", kv_heads, 1, _MAX_INT32),
            bounded("head_dim", head_dim, 1, _MAX_INT32),
            bounded("value_dim", head_dim if value_dim is None else value_dim, 1, _MAX_INT32),
        )
        for kv_heads, head_dim, value_dim in zip(*columns, strict=True)
    ]


def check_step(
    layer: LayerShape,
    q: Array | None,
    k: Array | None,
    v: Array | None,
    rows: int = 1,
    *,
    value_in_key: bool,
) -> dict[str, Array]:
    """Checks a step's shapes, and returns its tensors by name. The server checks their dtypes."""
    if value_in_key and v is not None:
        raise invalid(
            "v", "a tensor", "none, since this cache's v is a part of its k (value_in_key)"
        )
    if not value_in_key and (k is None) != (v is None):
        raise invalid("k and v", "one", "both or neither")
    tensors = {name: x for name, x in (("q", q), ("k", k), ("v", v)) if x is not None}
    if not tensors:
        raise invalid("q, k and v", "none", "q, or k and v, or all three")
    for name, value in tensors.items():
        batch, tokens, heads, dim = shape = _request.check_rank(name, value)
        wanted_dim = layer.value_dim if name == "v" else layer.head_dim
        if batch == rows and dim == wanted_dim and _are_heads(layer, name, heads):
            continue
        wanted_heads = f"a multiple of {layer.kv_heads}" if name == "q" else layer.kv_heads
        expected = f"[{rows}, tokens, {wanted_heads}, {wanted_dim}]"
        if not _are_heads(layer, name, heads) and _are_heads(layer, name, tokens):
            expected += "; if the heads come first, swap axes 1 and 2"
        raise invalid(f"{name}.shape", list(shape), expected)
    if k is not None and v is not None and k.shape[1] != v.shape[1]:
        raise invalid("v.shape", list(v.shape), f"k's {k.shape[1]} tokens")
    return tensors


def _are_heads(layer: LayerShape, name: str, count: int) -> bool:
    return count > 0 and count % layer.kv_heads == 0 if name == "q" else count == layer.kv_heads
