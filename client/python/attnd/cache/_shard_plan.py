"""Cuts a cache and its steps into those of its shards. Nothing here touches the network."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd._errors import invalid
from attnd.cache._spec import shape_of
from attnd.v1.cache_pb2 import CreateCacheRequest, LayerSpec
from attnd.wire import _options, _request, _roles, _tensors
from attnd.wire._tensors import Array

# A layer with a window can take back a failed append of this many tokens, on top of its rollback.
UNDO_TOKENS = 64


class Range(NamedTuple):
    """The tokens that a shard holds."""

    start: int
    end: int

    def share(self, length: int) -> int:
        """Returns how many of the first `length` tokens the shard holds."""
        return max(0, min(length, self.end) - self.start)


class Part(NamedTuple):
    """What one shard does of a step."""

    shard: int
    k: Array | None
    v: Array | None
    options: dict[str, Any]


class _Patterns:
    """Cuts a step's block mask and key indices along the keys. Key ranges need no cut.

    It checks them first, since no shard sees all keys.
    """

    def __init__(self, options: Mapping[str, Any], k_offset: int, scores: list[int]) -> None:
        self._k_offset = k_offset
        self._block_mask = options.get("block_mask")
        self._indices: NDArray[np.int64] | None = None
        if self._block_mask is not None:
            own = {name: options.get(name) for name in ("block_mask", "block_size", "block_offset")}
            self._sizes = _options.encode(own, 1, 1)
            shape = _tensors.shape_of("block_mask", self._block_mask)
            blocks = _options.blocks(self._sizes, *scores[2:])
            _request.check_broadcast("block_mask", shape, [*scores[:2], *blocks])
        if (indices := options.get("key_indices")) is not None:
            dtype = _tensors.spec_of("key_indices", indices).dtype
            self._indices = _tensors.from_caller(indices, dtype).bits.astype(np.int64)
            bad = self._indices[(self._indices != -1) & ~self._within(0, scores[3])]
            if bad.size:
                last = k_offset + scores[3] - 1
                expected = f"a key's position, from {k_offset} to {last}, or -1 for none"
                raise invalid("key_indices", int(bad[0]), expected)

    def of_keys(self, start: int, count: int) -> dict[str, Any]:
        """Returns the options for the shard that holds `count` keys from `start` on."""
        own: dict[str, Any] = {}
        if self._block_mask is not None:
            size = self._sizes.block_size or _options.BLOCK_SIZE
            first, own["block_offset"] = divmod(start + self._sizes.block_offset, size)
            columns = slice(first, -(-(start + self._sizes.block_offset + count) // size))
            own["block_mask"] = _tensors.cut_scores(self._block_mask, *[slice(None)] * 3, columns)
        if self._indices is not None:
            kept = np.where(self._within(start, count), self._indices, -1)
            own["key_indices"] = kept.astype(np.int32)
        return own

    def _within(self, start: int, count: int) -> NDArray[np.bool_]:
        assert self._indices is not None
        first = self._k_offset + start
        return (first <= self._indices) & (self._indices < first + count)


def ranges(shard_tokens: object, shards: int) -> list[Range]:
    sizes = _options.one_or_each("shard_tokens", shard_tokens, shards - 1, "shards before the last")
    ends = itertools.accumulate(_options.bounded("shard_tokens", size, 0, 2**40) for size in sizes)
    return [Range(*pair) for pair in itertools.pairwise([0, *ends, 2**63])]


def piece_request(whole: CreateCacheRequest, layer: int, held: Range) -> CreateCacheRequest:
    """Returns the request for the cache that holds one shard of one layer."""
    request = CreateCacheRequest()
    request.CopyFrom(whole)
    request.reserve_tokens = held.share(whole.reserve_tokens)
    request.spec.rollback_tokens = min(whole.spec.rollback_tokens + UNDO_TOKENS, 2**63 - 1)
    del request.spec.layers[layer + 1 :], request.spec.layers[:layer]
    for name, size in shape_of(whole.spec, layer)._asdict().items():
        setattr(request.spec, name, size)
        request.spec.layers[0].ClearField(name)
    request.spec.layers[0].sink_tokens = held.share(whole.spec.layers[layer].sink_tokens)
    return request


def has_window(layer: LayerSpec) -> bool:
    return layer.HasField("window") and layer.window >= 0


def parts(
    shards: list[Range],
    layer: LayerSpec,
    length: int,
    tensors: Mapping[str, Array],
    options: Mapping[str, Any],
) -> Iterator[Part]:
    """Yields a part for each shard that has work, or else for the first shard.

    The layer has `length` tokens before the step.
    """
    q, k, v = map(tensors.get, "qkv")
    total = length + (0 if k is None else k.shape[1])
    q_len, heads = (0, 1) if q is None else q.shape[1:3]
    k_offset = _one("k_offset", options, default=0)
    common = dict(options)
    common["q_offset"] = _one("q_offset", options, default=k_offset + total - q_len)
    if not _options.encode(dict(window=options.get("window")), 1, 1).window.HasField("left"):
        # The layer's window applies, with its sink tokens. A shard's layer counts only its own, but
        # this option counts positions in the whole context.
        common["sink_tokens"] = options.get("sink_tokens") or layer.sink_tokens
    scores = {name: options[name] for name in _roles.OF_SCORES if options.get(name) is not None}
    for name, value in scores.items():
        _request.check_broadcast(name, _tensors.shape_of(name, value), [1, heads, q_len, total])
    patterns = _Patterns(options, k_offset, [1, heads, q_len, total])

    needed = [
        shard
        for shard, held in enumerate(shards)
        if held.share(total) > (0 if q_len else held.share(length))
    ]
    for shard in needed or [0]:
        held = shards[shard]
        before, after = held.share(length), held.share(total)
        own = common | dict(k_offset=k_offset + held.start, position=before)
        own |= patterns.of_keys(held.start, after)
        for name, value in scores.items():
            if value.shape[-1:] == (total,):
                own[name] = value[..., held.start : held.start + after]
        if k is not None and (after > before or q is None):
            new = slice(held.start + before - length, held.start + after - length)
            yield Part(shard, k[:, new], None if v is None else v[:, new], own)
        else:
            yield Part(shard, None, None, own)
        common.pop("sinks", None)  # They count in lse, so only one shard has them.


def _one(name: str, options: Mapping[str, Any], default: int) -> int:
    values = _options.integers(name, options.get(name))
    if len(values) > 1:
        raise invalid(name, f"{len(values)} values", "one")
    return values[0] if values else default
