"""A batch's K and V on the server: one cache for each row.

A row's leading padding is never stored, so its server cache counts from the row's `start`. Padding
that comes later, as between chat turns, is stored and masked, since a window counts it.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import grpc
import numpy as np
import torch

import attnd
from attnd._errors import invalid
from attnd.cache._spec import LayerShape, shape_of
from attnd.torch._default_client import server_client
from attnd.transformers._scoring import Scoring
from attnd.transformers._shapes import Shapes, shape_of_tokens
from attnd.v1.attention_pb2 import FEATURE_VALUE_IN_KEY
from attnd.v1.tensor_pb2 import DATA_TYPE_FLOAT8_E4M3FN
from attnd.wire._tensors import Array


@dataclass
class _Row:
    start: int = 0
    cache: attnd.Cache | None = None  # None while there is only padding.
    in_doubt: bool = False  # Whether an append may have happened whose answer never came.

    def release(self) -> None:
        cache, self.cache = self.cache, None
        if cache is not None:
            cache.release()

    def truncate(self, length: int) -> None:
        if length <= self.start:
            self.release()
            self.start = length
        elif self.cache is not None:
            held = self.cache.info().lengths if self.in_doubt else self.cache.lengths
            if max(held) > length - self.start:
                self.cache.truncate(length - self.start)
        self.in_doubt = False


class Rows:
    """The server's caches for all rows of a batch.

    `lengths` says what the batch holds. What a server's cache holds beyond that is cut off before
    the next pass.
    """

    def __init__(
        self,
        windows: Sequence[int | None],
        shapes: Shapes,
        widest_latent: int | None,
        **cache_options: Any,
    ) -> None:
        self.lengths = [0] * len(windows)  # Of each layer, padding included.
        self.mid_step = False  # Whether a layer was given tokens that it has not attended to.
        self.keeps_latents = False  # Whether each v is a part of its k, and is not sent.
        self._widest_latent = widest_latent  # Over all layers. With None, no latents are kept.
        self._windows = windows
        self._shapes = shapes
        self._made: list[LayerShape] = []  # What the server's caches are made with.
        self._cache_options = cache_options
        self._rows: list[_Row] = []
        self._client: attnd.Client | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __deepcopy__(self, memo: object) -> Rows:
        twin = copy.copy(self)
        twin.lengths = list(self.lengths)
        twin._shapes = copy.deepcopy(self._shapes)
        twin._rows = _fork(self._rows)
        return twin

    def caches(self) -> list[attnd.Cache | None]:
        return [row.cache for row in self._rows]

    def add_like(self, layer: int) -> int:
        """Gives an empty batch one more layer, with the window of `layer`. Returns its index."""
        self._windows = [*self._windows, self._windows[layer]]
        self._shapes.add_like(layer)
        self.lengths.append(0)
        return len(self.lengths) - 1

    def key_shape(self, layer: int) -> tuple[int, ...]:
        kv_heads, head_dim, _ = self._made[layer]
        return len(self), kv_heads, self.lengths[layer], head_dim

    def only_row(self) -> tuple[attnd.Cache, int]:
        """Returns the cache of a batch of one, with no more than `lengths`, and its padding."""
        if len(self._rows) > 1:
            expected = "one; choose it with batch_select_indices(), on a copy.deepcopy()"
            raise invalid("the cache's rows", len(self._rows), expected)
        if len(set(self.lengths)) > 1:
            message = "the cache's layers differ in length, as after an interrupted pass: crop() it"
            raise attnd.Error(grpc.StatusCode.FAILED_PRECONDITION, message)
        self.truncate(self.lengths[0])
        if not self._rows or self._rows[0].cache is None:
            message = "the cache is empty: first run the model with it as past_key_values"
            raise attnd.Error(grpc.StatusCode.FAILED_PRECONDITION, message)
        return self._rows[0].cache, self._rows[0].start

    def adopt(self, client: attnd.Client, opened: attnd.Cache, padding: int) -> None:
        """Makes this empty batch a batch of one, from what open_cache() returned."""
        assert opened.opened_from is not None
        spec = opened.opened_from.spec
        if len(spec.layers) != len(self._windows):
            raise invalid("the saved layers", len(spec.layers), f"the model's {len(self._windows)}")
        self.lengths = [padding + length for length in opened.lengths]
        self._rows = [_Row(padding, opened)]
        self.keeps_latents = spec.value_in_key
        # The rows that are made later, as after a reset, keep K and V in the same way.
        kv_dtype = "float8_e4m3fn" if spec.kv_dtype == DATA_TYPE_FLOAT8_E4M3FN else None
        self._cache_options |= dict(kv_dtype=kv_dtype, rollback_tokens=spec.rollback_tokens)
        self._client = client
        self._made = [shape_of(spec, layer) for layer in range(len(spec.layers))]
        self._shapes.seen = dict(enumerate(self._made))

    def has_window(self) -> bool:
        return any(window is not None for window in self._windows)

    def release(self) -> None:
        self.lengths = [0] * len(self.lengths)
        self.mid_step = False
        for row in self._rows:
            row.release()
        self._rows = []

    def select(self, indices: Sequence[int]) -> None:
        """Row i becomes what row indices[i] was. Only a row that is taken again is forked."""
        first = {source: i for i, source in reversed(list(enumerate(indices)))}
        forks = iter(_fork([self._rows[s] for i, s in enumerate(indices) if first[s] != i]))
        old = self._rows
        self._rows = [old[s] if first[s] == i else next(forks) for i, s in enumerate(indices)]
        for source, row in enumerate(old):
            if source not in first:
                row.release()

    def truncate(self, length: int) -> None:
        # The longest row is the one that a window may forbid. If it does, nothing has changed.
        for row in sorted(self._rows, key=lambda row: row.start):
            row.truncate(length)
            self.lengths = [min(own, length) for own in self.lengths]

    def choose_form(
        self, client: attnd.Client | attnd.Local | None, latent_dim: int | None
    ) -> None:
        """Decides what an empty batch will keep. Without latents, `latent_dim` is None."""
        kept, self.keeps_latents = self.keeps_latents, False
        if latent_dim is not None and self._widest_latent is not None:
            info = server_client(client).info()
            widest = max(latent_dim, self._widest_latent)
            fits = all(widest <= device.max_head_dim for device in info.devices)
            self.keeps_latents = fits and FEATURE_VALUE_IN_KEY in info.features
        if self.keeps_latents != kept:
            self._shapes.seen = {}

    def begin_pass(
        self,
        client: attnd.Client | attnd.Local | None,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
    ) -> None:
        """Prepares the first layer's step. k and v are its new [batch, tokens, kv_heads, d]."""
        past = self.lengths[0]
        self.truncate(past)
        if past == 0:
            self._rows = [_Row() for _ in k]
            self._client = server_client(client)
            self._shapes.seen[0] = shape_of_tokens(k, v)
            self._made = self._shapes.guess()
        assert self._client is not None
        if len(k) != len(self._rows):
            expected = f"the cache's {len(self._rows)}; see batch_repeat_interleave() and reset()"
            raise invalid("batch size", len(k), expected)
        for index, row in enumerate(self._rows):
            padding = scoring.leading_padding(index, past + k.shape[1])
            if padding < row.start:
                got = f"{padding} leading pads in row {index}"
                raise invalid("attention_mask", got, f"the {row.start} that it had before")
            if row.cache is None:
                row.start = padding
                if padding < past + k.shape[1]:
                    row.cache = self._create(k.dtype)

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Appends k and v, which have q's tokens or none, and attends, in one round trip."""
        assert self._client is not None
        if self.lengths[layer] == 0:
            self._learn(layer, shape_of_tokens(k, v), k.dtype)
        end = self.lengths[layer] + k.shape[1]
        starts = [row.start for row in self._rows]
        caches = [row.cache for row in self._rows if row.cache is not None]
        try:
            if len(caches) < len(starts) or max(starts) > end - q.shape[1]:
                out, lse = self._attend_by_rows(layer, q, k, v, scoring)
            elif starts == [0]:
                options = scoring.for_batch(starts, q.shape[1], end)
                step = caches[0].step(layer, q, k, self._sent(v), **options)
                result = self._client.attend_many([step])[0]
                out, lse = result.out, result.lse
            else:
                options = scoring.for_batch(starts, q.shape[1], end)
                result = self._client.attend_batch(caches, layer, q, k, self._sent(v), **options)
                out, lse = result.out, result.lse
        except BaseException:
            for row in self._rows:
                row.in_doubt = True
            raise
        self.lengths[layer] = end
        self.mid_step = False
        return out, lse

    def _sent(self, v: Array) -> Array | None:
        return None if self.keeps_latents else v

    def _create(self, dtype: torch.dtype) -> attnd.Cache:
        assert self._client is not None
        kv_heads, head_dim, value_dim = zip(*self._made, strict=True)
        return self._client.create_cache(
            layers=len(self._windows),
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            dtype=str(dtype).removeprefix("torch."),
            window=self._windows,
            value_in_key=self.keeps_latents,
            **self._cache_options,
        )

    def _learn(self, layer: int, shape: LayerShape, dtype: torch.dtype) -> None:
        """Notes a layer's shape in the first pass. After a wrong guess, it makes the rows again."""
        self._shapes.seen[layer] = shape
        if shape == self._made[layer]:
            return
        self._made = self._shapes.guess()
        try:
            for row in self._rows:
                if row.cache is not None:
                    held = {i: row.cache.read(i) for i, n in enumerate(row.cache.lengths) if n}
                    row.release()
                    row.cache = self._create(dtype)
                    for index, (k, v) in held.items():
                        # A query at the first key keeps a window from freeing any. A later layer of
                        # this pass may share them.
                        row.cache.attend(
                            index, np.zeros_like(k[:, :1]), k, self._sent(v), q_offset=0
                        )
        except BaseException:
            self.lengths = [0] * len(self.lengths)
            raise

    def _attend_by_rows(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Serves a pass in which some rows start with padding, and so have fewer tokens."""
        assert self._client is not None
        first_query = self.lengths[layer] + k.shape[1] - q.shape[1]
        steps, places = [], []
        for index, row in enumerate(self._rows):
            if row.cache is not None:
                skip = max(0, row.start - first_query)
                place = (slice(index, index + 1), slice(skip, None))
                options = scoring.for_row(index, first_query=skip, first_key=row.start)
                steps.append(
                    row.cache.step(layer, q[place], k[place], self._sent(v[place]), **options)
                )
                places.append(place)
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
        for place, result in zip(places, self._client.attend_many(steps), strict=True):
            out[place], lse[place] = result.out, result.lse
        return out, lse


def _fork(rows: Sequence[_Row]) -> list[_Row]:
    """Forks every row. If one fails, it releases the forks that were made."""
    forks: list[_Row] = []
    with contextlib.ExitStack() as undo:
        for row in rows:
            forks.append(replace(row, cache=None if row.cache is None else row.cache.fork()))
            undo.callback(forks[-1].release)
        undo.pop_all()
    return forks
