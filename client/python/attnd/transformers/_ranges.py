"""Reads each query's range of keys off the function that transformers built for a mask.

Chunks, image spans and their mixtures with causal masks and windows show each query one run of
keys. Finding those runs takes time and memory in proportion to the length.
"""

import functools
from typing import Any

import torch
from transformers import masking_utils

from attnd.transformers._band import made_by

# The first key and the end of the keys. Both broadcast to [batch, q_len].
_Ranges = tuple[torch.Tensor, torch.Tensor]
_FAR = 2**30  # No key is this far from position 0.


class _NoRangesError(Exception):
    """The function is unknown, or shows some query keys that have a gap between them."""


def find_ranges(function: Any, batch: int, queries: torch.Tensor) -> torch.Tensor | None:
    """Returns [batch, q_len, 2] positions for the queries at the positions `queries`, or None."""
    try:
        ranges = _ranges_of(function, queries)
    except _NoRangesError:
        return None
    return torch.stack([each.expand(batch, len(queries)) for each in ranges], -1)


def runs_of(ids: torch.Tensor) -> _Ranges:
    """Returns the run of equal ids that each token of [batch, length] lies in."""
    starts = torch.diff(ids, prepend=ids[:, :1] - 1) != 0
    numbers = starts.cumsum(1)
    return torch.searchsorted(numbers, numbers), torch.searchsorted(numbers, numbers, right=True)


def _ranges_of(function: Any, p: torch.Tensor) -> _Ranges:
    least, most = torch.full_like(p, -_FAR), torch.full_like(p, _FAR)
    if function is masking_utils.causal_mask_function:
        return least, p + 1
    if function is masking_utils.bidirectional_mask_function:
        return least, most
    for factory, join in ("and_masks", _intersection), ("or_masks", _union):
        if (cells := made_by(factory, function)) and cells["mask_functions"]:
            return functools.reduce(join, [_ranges_of(x, p) for x in cells["mask_functions"]])
    if cells := made_by("sliding_window_overlay", function):
        return p + 1 - min(cells["sliding_window"], _FAR), most
    if cells := made_by("sliding_window_bidirectional_overlay", function):
        reach = min(cells["sliding_window"], _FAR)
        return p - reach, p + reach + 1
    if cells := made_by("chunked_overlay", function):
        size = min(cells["chunk_size"], _FAR)
        first = p - (p - cells["left_padding"].cpu()[:, None]) % size
        return first, first + size
    if cells := made_by("blockwise_overlay", function):
        ids = cells["block_sequence_ids"].cpu()
        return _groups(ids, ids >= 0, p)
    if cells := made_by("packed_sequence_mask_function", function):
        ids = cells["packed_sequence_mask"].cpu()
        return _groups(ids, torch.ones_like(ids, dtype=torch.bool), p)
    raise _NoRangesError


def _groups(ids: torch.Tensor, counts: torch.Tensor, p: torch.Tensor) -> _Ranges:
    """Returns the tokens with each query's id, or none where `counts` is false for the query."""
    if ids.shape[1] <= p[-1]:
        raise _NoRangesError
    first, end = runs_of(ids)
    starts = counts & (first == torch.arange(ids.shape[1]))
    if any(len(row[own].unique()) < own.sum() for row, own in zip(ids, starts, strict=True)):
        raise _NoRangesError  # An id has two runs.
    return first[:, p], torch.where(counts, end, first)[:, p]


def _intersection(a: _Ranges, b: _Ranges) -> _Ranges:
    return torch.maximum(a[0], b[0]), torch.minimum(a[1], b[1])


def _union(a: _Ranges, b: _Ranges) -> _Ranges:
    a = _unless_empty(a, b)
    b = _unless_empty(b, a)
    if ((a[0] < a[1]) & ((a[1] < b[0]) | (b[1] < a[0]))).any():
        raise _NoRangesError
    return torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])


def _unless_empty(ranges: _Ranges, others: _Ranges) -> _Ranges:
    is_empty = ranges[1] <= ranges[0]
    return torch.where(is_empty, others[0], ranges[0]), torch.where(is_empty, others[1], ranges[1])
