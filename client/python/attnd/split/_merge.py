"""Joins the results of the same queries over disjoint keys."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from attnd._errors import invalid
from attnd._result import ArrayT, Result
from attnd.v1.stats_pb2 import Stats
from attnd.wire import _tensors


def merge(results: Iterable[Result[ArrayT]]) -> Result[ArrayT]:
    """Returns what one call on all the keys would have returned, within rounding.

    A row whose lse is -inf counts for nothing. `sinks` counts in lse, so give it to exactly one of
    the calls. The sums are made in float32, or in float64 for float64 arrays.

    Autograd follows the merge of PyTorch tensors, through both out and lse.

    The stats hold the longest of each time, and the sums of the rest.
    """
    parts = list(results) if isinstance(results, Iterable) else []
    _check(parts)
    first = parts[0]
    xp: Any = np if isinstance(first.out, np.ndarray) else sys.modules["torch"]
    wide = xp.promote_types(first.lse.dtype, xp.float32)
    if first.out.dtype == xp.float64:
        wide = xp.float64
    with np.errstate(divide="ignore", invalid="ignore", over="ignore", under="ignore"):
        lses = xp.stack([_cast(part.lse, wide) for part in parts])
        largest = xp.amax(lses, 0)
        largest = xp.where(largest == -math.inf, xp.zeros_like(largest), largest)
        weights = xp.exp(lses - largest)
        total = weights.sum(0)
        unseen = total == 0
        total = xp.where(unseen, xp.ones_like(total), total)  # Autograd would make NaN of 0 / 0.
        out = xp.zeros_like(first.out, dtype=wide)
        for part, lse, weight in zip(parts, lses, weights, strict=True):
            share = _cast(part.out, wide) * (weight / total)[..., None]
            share[lse == -math.inf] = 0  # Whatever its out holds.
            out += share
        lse = xp.where(unseen, xp.full_like(total, -math.inf), largest + xp.log(total))
    return Result(
        _cast(out, first.out.dtype),
        _cast(lse, first.lse.dtype),
        merge_stats([part.stats for part in parts]),
        sum(part.retries for part in parts),
    )


def _cast(array: Any, dtype: Any) -> Any:
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array.to(dtype)


def _describe(name: str, array: Any) -> str:
    shape = list(_tensors.shape_of(name, array))
    if isinstance(array, np.ndarray):
        return f"a NumPy {array.dtype.name} array of shape {shape}"
    return f"a {array.dtype} tensor of shape {shape} on {array.device}"


def _check(parts: Sequence[Any]) -> None:
    if not parts:
        raise invalid("results", "none", "a list of at least one Result")
    for index, part in enumerate(parts):
        if not isinstance(part, Result):
            raise invalid(f"results[{index}]", type(part).__name__, "a Result")
        for field in "out", "lse":
            name = f"results[{index}].{field}"
            got, first = (_describe(name, getattr(each, field)) for each in (part, parts[0]))
            if got != first:
                raise invalid(name, got, f"{first}, like the first")
    out, lse = parts[0].out, parts[0].lse
    if isinstance(out, np.ndarray) != isinstance(lse, np.ndarray) or lse.shape != out.shape[:-1]:
        expected = f"out's kind of array, of shape {list(out.shape[:-1])}"
        raise invalid("results[0].lse", _describe("lse", lse), expected)


def merge_stats(parts: Sequence[Stats]) -> Stats:
    whole = Stats(
        batch_size=max(part.batch_size for part in parts),
        launches=sum(part.launches for part in parts),
    )
    for name in "request_id", "device", "kernel":
        values = dict.fromkeys(getattr(part, name) for part in parts)
        setattr(whole, name, ",".join(filter(None, values)))
    for group in "timing", "memory", "computed":
        into = getattr(whole, group)
        for name in into.DESCRIPTOR.fields_by_name:
            figures = [getattr(getattr(part, group), name) for part in parts]
            setattr(into, name, max(figures) if group == "timing" else sum(figures))
    return whole
