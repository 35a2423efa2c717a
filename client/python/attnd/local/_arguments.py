"""Divides a call's arguments into its form, which a plan depends on, and all the rest."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnd._errors import invalid
from attnd.local._memory import is_on_gpu, refuse_capture
from attnd.wire import _options, _roles, _tensors

_PLAIN = frozenset({bool, int, float, str, type(None)})
_TENSORS = frozenset({*_roles.BROADCAST, *_roles.OF_QUERIES, "dlse"})
_SCALES = ("q_scale", "k_scale", "v_scale")
_FOR_HEADS = ("alibi_slopes", "sinks")
LISTS = (*_FOR_HEADS, "scales")  # On a GPU, these options become tensors of float32.


def divide(tensors: dict[str, Any], options: dict[str, Any]) -> tuple[tuple[Any, ...], int]:
    """Returns the call's form, which can be hashed, and its seed.

    It moves the options that are tensors to `tensors`, and makes the others plain values.
    """
    form: list[Any] = []
    seed = 0
    if options.get("seed") is not None:
        seed = _take_seed(options)
    for name, value in tuple(options.items()):
        kind = type(value)
        if kind in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, value))):
            form += name, value, _types(value)
        elif name in _TENSORS:
            tensors[name] = value
        elif name in _FOR_HEADS and is_on_gpu(value) and is_on_gpu(tensors["q"]):
            tensors[name] = options.pop(name).detach().float()
        elif name in _SCALES and is_on_gpu(value) and is_on_gpu(tensors["q"]):
            tensors["scales"] = _take_scales(options, tensors["k"], tensors["q"].device)
            return divide(tensors, options)[0], seed
        else:
            options[name] = plain = _plain(name, value)
            form += name, plain, _types(plain)
    try:
        for name, x in tensors.items():
            if isinstance(x, np.ndarray):
                form += name, x.shape, x.strides, x.dtype, x.flags.aligned
            else:
                form += name, x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.layout
    except (AttributeError, RuntimeError):
        _tensors.shape_of(name, x)  # It says what is wrong.
        raise
    return tuple(form), seed


def _types(value: Any) -> object:
    """Tells 4 from 4.0, which are equal although an option may take only one of them."""
    return tuple(map(type, value)) if type(value) is tuple else type(value)


def _take_seed(options: dict[str, Any]) -> int:
    """Returns the seed, and leaves 0 in its place, so that all seeds share a plan."""
    seed: int = _options.FIELDS["seed"].convert("seed", _plain("seed", options["seed"]))
    options["seed"] = 0
    return seed


def _plain(name: str, value: Any) -> Any:
    """Turns arrays and lists into numbers and tuples."""
    if is_on_gpu(value):
        refuse_capture(name, "a tensor on the GPU", "numbers on the host")
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return value
    if _PLAIN.issuperset(map(type, value)):
        return tuple(value)
    return tuple(_plain(name, each) for each in value)


def _take_scales(options: dict[str, Any], k: Any, device: Any) -> Any:
    """Returns FP8's three scales as one tensor of [1 or batch, 3, kv_heads], without a wait."""
    torch = sys.modules["torch"]
    given = {name: options.pop(name, None) for name in _SCALES}
    if options.get("value_dim") is not None:
        if given["v_scale"] is not None:
            raise invalid("v_scale", "some", "none with value_dim, since k_scale applies")
        given["v_scale"] = given["k_scale"]
    kv_heads = (0, 0, *_tensors.shape_of("k", k))[-2]
    rows = []
    for name, value in given.items():
        scale = value
        if not is_on_gpu(value):
            numbers = _options.FIELDS[name].convert(name, 1 if value is None else value)
            if numbers.ndim == 0:
                scale = torch.full((), float(numbers), dtype=torch.float32, device=device)
            else:
                refuse_capture(name, "a list beside a scale on the GPU", "a tensor on the GPU")
                scale = torch.from_numpy(numbers).pin_memory()
        if scale.ndim > 2 or scale.shape[-1:] not in ((), (1,), (kv_heads,)):
            expected = f"a shape that broadcasts to [batch, kv_heads], with {kv_heads} KV heads"
            raise invalid(f"{name}.shape", list(scale.shape), expected)
        rows.append(torch.atleast_2d(scale.detach().to(device, torch.float32, non_blocking=True)))
    if len(batches := {len(row) for row in rows} - {1}) > 1:
        raise invalid("the scales' first axes", sorted(batches), "1 or the batch")
    batch = max(batches, default=1)
    return torch.stack([row.expand(batch, kv_heads) for row in rows], 1)
