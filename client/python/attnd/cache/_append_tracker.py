"""Tracks what a cache's layers hold, and numbers the calls that change them. It makes no calls."""

from __future__ import annotations

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attnd.v1.cache_pb2 import CacheAccess, CacheInfo, TruncateCacheRequest
from attnd.wire import _tensors
from attnd.wire._request import WireRequest


class _Append(NamedTuple):
    position: int
    append_id: int


class AppendTracker:
    """The lengths that the server has confirmed, and the calls that are in doubt.

    Every append and truncation gets the next sequence number, so the server refuses a copy that
    comes after a later call. A call that failed may still take effect. So each step has the length
    of its layers checked, until a later change has succeeded.

    An append that gets no answer may have happened. The next one with the same k and v is taken as
    its repeat, and gets the same position and id, so it happens once either way. One with other
    data gets a new id, so the server refuses it if the first did happen.

    Attributes:
        ordered: Whether the server knows request keys and sequence numbers.
        confirmed_sequence: The highest number of a change that is known to have succeeded.
    """

    def __init__(self, info: CacheInfo) -> None:
        self.lengths = list(info.lengths)
        self.ordered = info.at_most_once
        self.confirmed_sequence = 0
        self._append_ids = itertools.count(1 + secrets.randbits(62))
        self._sequence = itertools.count(1) if self.ordered else itertools.repeat(0)
        # Has each layer that is in doubt, with its unanswered appends by digest.
        self._doubts: dict[int, dict[bytes, _Append]] = {}

    def in_doubt(self, layer: int) -> bool:
        return layer in self._doubts

    def has_unanswered(self, layer: int) -> bool:
        return bool(self._doubts.get(layer))

    def is_contested(self, layer: int) -> bool:
        """Whether different appends at the layer's end got no answer.

        A length can't tell which of them happened, so the tracker takes no greater one.
        """
        appends = self._doubts.get(layer, {}).values()
        return sum(append.position == self.lengths[layer] for append in appends) > 1

    def for_reading(self, layer: int, position: int | None) -> CacheAccess:
        if position is None and self.in_doubt(layer):  # Don't attend to unconfirmed keys unawares.
            position = self.lengths[layer]
        return CacheAccess(layer=layer, position=position)

    def for_appending(self, layer: int, position: int | None, request: WireRequest) -> CacheAccess:
        position, append_id, sequence = self.stamp(layer, position, request)
        return CacheAccess(
            layer=layer,
            position=position,
            append_id=append_id,
            sequence=sequence,
        )

    def stamp(self, layer: int, position: int | None, request: WireRequest) -> tuple[int, int, int]:
        """Returns the position, the id and the sequence number of the layer's next append."""
        unanswered = self._doubts.get(layer)
        append = unanswered.get(_digest(request)) if unanswered else None
        if append and position in (None, append.position):
            return *append, next(self._sequence)
        position = self.lengths[layer] if position is None else position
        return position, next(self._append_ids), next(self._sequence)

    def for_truncating(self, length: int) -> TruncateCacheRequest:
        return TruncateCacheRequest(length=length, sequence=self.next_sequence())

    def next_sequence(self) -> int:
        return next(self._sequence)

    def confirm(self, layer: int, length: int, sequence: int) -> None:
        self.lengths[layer] = length
        if sequence > self.confirmed_sequence:
            self.confirmed_sequence = sequence
        if self._doubts:
            self._doubts.pop(layer, None)

    def confirm_truncation(self, request: TruncateCacheRequest, lengths: Sequence[int]) -> None:
        length, self.confirmed_sequence = request.length, request.sequence
        self.observe(lengths, range(len(lengths)))
        for layer, appends in list(self._doubts.items()):
            # An append that the truncation has spared can still be repeated.
            self._doubts[layer] = {key: x for key, x in appends.items() if x.position < length}
            if not self._doubts[layer]:
                del self._doubts[layer]

    def doubt(self, layers: Iterable[int]) -> None:
        """Notes that a call which would change these layers has failed."""
        for layer in layers:
            self._doubts.setdefault(layer, {})

    def doubt_append(self, access: CacheAccess, request: WireRequest) -> None:
        """Notes that the caller won't hear whether an append has happened."""
        self.lengths[access.layer] = min(self.lengths[access.layer], access.position)
        append = _Append(access.position, access.append_id)
        self._doubts.setdefault(access.layer, {})[_digest(request)] = append

    def observe(self, lengths: Sequence[int], layers: Iterable[int]) -> None:
        """Takes the server's lengths. The doubts stay, since a call may still be on its way."""
        for layer in layers:
            if lengths[layer] < self.lengths[layer] or not self.is_contested(layer):
                self.lengths[layer] = lengths[layer]

    def inherit_doubts(self, parent: AppendTracker) -> None:
        """Makes this the tracker of a new fork of `parent`. Its doubts are the parent's."""
        for layer, appends in parent._doubts.items():
            if self.lengths[layer] != parent.lengths[layer]:
                self.lengths[layer] = parent.lengths[layer]
                self._doubts[layer] = dict(appends)


def _digest(request: WireRequest) -> bytes:
    """Hashes k and v. The caller may overwrite them, so they can't be kept to compare with."""
    digest = hashlib.sha256()
    for name in filter(request.specs.__contains__, "kv"):
        for piece in _tensors.pieces(request.inputs[name].bits, 1 << 20):
            digest.update(_tensors.wire_bytes(piece))
    return digest.digest()
