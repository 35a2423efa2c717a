"""Runs a step on the same layer of many caches, whose tensors the caller has stacked.

It sends them as one request where it can. Otherwise, and for the rows that then fail, each row
becomes a step of its own, and takes the way of attend_many().
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
import numpy as np

from attnd._deadline import Deadline
from attnd._errors import Error, invalid
from attnd._result import BatchResult, Result
from attnd.cache import _batches, _pending, _spec, _steps
from attnd.cache._cache_state import CacheState
from attnd.cache._owner import Owner
from attnd.cache._pending import PendingStep
from attnd.cache._residence import Place
from attnd.split._merge import merge_stats
from attnd.v1.cache_pb2 import CacheAccess, CacheBatch, CacheBatchProgress
from attnd.v1.stats_pb2 import Stats
from attnd.wire import _options, _roles, _tensors
from attnd.wire._reply import Reply
from attnd.wire._tensors import Array, HostTensor

_ROW_BYTES = 1 << 10  # The room that the server keeps in its reply for each row's status.


class BatchStep:
    """One call of attend_batch(). It is run once."""

    def __init__(
        self,
        caches: list[CacheState],
        layer: int,
        tensors: tuple[Array | None, Array | None, Array | None],
        options: Mapping[str, Any],
        deadline: Deadline,
        *,
        raises: bool,
    ) -> None:
        """With `raises`, the first row that fails makes the step fail, once all have ended."""
        self._deadline = deadline
        self._raises = raises
        self._caches = caches
        self._rows = range(len(caches))
        self._sequences: Sequence[int] = ()  # Of the rows' appends.
        self._pending: PendingStep | None = None
        self._tensors = tensors
        self._options = options
        first = caches[0]
        self._layer = layer = first.check_layer(layer)
        forms = first.forms[layer]
        self._request = forms.request(len(caches), *tensors, options)
        first.owner.announce(self._request)
        for row, cache in enumerate(caches):
            if layer >= len(cache.forms) or cache.forms[layer] is not forms:
                cache.check_layer(layer)
                if (shape := cache.forms[layer].shape) != forms.shape:
                    got, expected = (f"[kv_heads, d, dv] {list(x)}" for x in (shape, forms.shape))
                    raise invalid(f"caches[{row}]", got, f"the first cache's {expected}")
                value_in_key = cache.forms[layer].value_in_key
                _spec.check_step(shape, *tensors, len(caches), value_in_key=value_in_key)
        if self._request.tokens and len(set(caches)) < len(caches):
            raise invalid("caches", "one cache twice", "each once in a step that appends")
        self._positions: list[int | None] = [None] * len(caches)
        if (positions := options.get("position")) is not None:
            each = _options.one_or_each("position", positions, len(caches), "caches")
            self._positions = [x if x is None else _options.bounded("position", x, 0) for x in each]
        if self._request.score_shapes:
            self._request.check_bias_and_mask(self._width())

    def _width(self) -> int:
        """Returns how many keys the bias and the masks have room for, or 1 if they broadcast."""
        request = self._request
        widths = {name: (shape or (1,))[-1] for name, shape in request.score_shapes.items()}
        columns, width = widths.pop("block_mask", 1), max(widths.values(), default=1)
        if width != 1 or columns == 1:
            return width
        size = request.options.block_size or _options.BLOCK_SIZE
        return max(0, columns * size - request.options.block_offset)

    def _outgrows_broadcast_scores(self) -> bool:
        """Returns whether a row has too many keys, in a way that the server could not see.

        It gets only one column of a last axis with a stride of 0. Such a row fails by itself.
        """
        request = self._request
        shapes = request.score_shapes.items()
        if all(shape[-1:] == request.specs[name].shape[-1:] for name, shape in shapes):
            return False
        return max(map(self._length_of, self._rows)) > self._width()

    def _length_of(self, row: int) -> int:
        """Returns how many keys a row attends to."""
        past = self._positions[row]
        past = self._caches[row].tracker.lengths[self._layer] if past is None else past
        return past + self._request.tokens

    async def run(self) -> BatchResult[Any]:
        result = await self._run()
        if result.errors and self._raises:
            raise result.errors[min(result.errors)]
        return result

    async def _run(self) -> BatchResult[Any]:
        with _steps.Turns() as turns:
            await turns.take(self._caches if self._request.tokens else (), self._deadline)
            if (packed := self._pack()) is None:
                return self._assemble(None, await self._run_rows(self._rows, turns))
            owner, pending = packed
            self._pending = pending
            try:
                await _batches.send(owner, [pending], self._deadline)
                return await self._conclude(owner, pending, turns)
            except BaseException as error:
                if error is not pending.outcome:
                    self.retract()
                raise

    def retract(self) -> None:
        """Notes that the caller learns of no success, and may repeat the step."""
        pending, self._pending = self._pending, None
        if pending:
            pending.outcome = _interrupted()
            self._settle_failures(pending, dict.fromkeys(self._rows, pending.outcome))

    def _pack(self) -> tuple[Owner, PendingStep] | None:
        """Returns the one request for all rows, or None if they can't share one."""
        request, layer, owner = self._request, self._layer, self._caches[0].owner
        room = owner.message_bytes - _ROW_BYTES * len(self._caches)
        if not owner.takes_batches or len(self._caches) > _batches.MAX_REQUESTS:
            return None
        if request.transport == "stream" or max(request.request_bytes, request.reply_bytes) > room:
            return None
        if request.score_shapes and self._outgrows_broadcast_scores():
            return None
        self._caches[0].settings.check_process()
        ids = []
        for cache in self._caches:
            cache_id, own = cache.residence.place
            if own is not owner or cache.residence.ended or cache.tracker.in_doubt(layer):
                return None
            ids.append(cache_id)
        if not request.tokens:
            positions = [-1 if position is None else position for position in self._positions]
            access = CacheBatch(layer=layer, cache_ids=ids, positions=positions)
            return owner, PendingStep(request, access)
        rows = zip(self._caches, self._positions, strict=True)
        stamps = [cache.tracker.stamp(layer, position, request) for cache, position in rows]
        at, append_ids, self._sequences = zip(*stamps, strict=True)
        access = CacheBatch(
            layer=layer,
            cache_ids=ids,
            positions=at,
            append_ids=append_ids,
            sequences=self._sequences,
        )
        return owner, PendingStep(request, access)

    async def _conclude(
        self, owner: Owner, pending: PendingStep, turns: _steps.Turns
    ) -> BatchResult[Any]:
        """Tells the trackers what came of the request, and runs the rows that failed again."""
        outcome = pending.outcome
        if isinstance(outcome, Error):
            self._settle_failures(pending, dict.fromkeys(self._rows, outcome))
            if not Place(pending.access.cache_ids[0], owner).may_have_moved(outcome):
                raise outcome
            return self._assemble(None, await self._run_rows(self._rows, turns))
        assert isinstance(outcome, Reply)
        assert isinstance(outcome.cache, CacheBatchProgress)
        failures = _pending.failed_rows(outcome.cache, len(self._caches))
        if outcome.cache.draining:
            owner.leases.draining = True
        if self._request.tokens:
            rows = zip(self._caches, outcome.cache.lengths[:], self._sequences, strict=True)
            for cache, length, sequence in rows:
                if length >= 0:
                    cache.tracker.confirm(self._layer, length, sequence)
        whole = outcome.to_result(self._request.like, pending.attempts - 1)
        if not failures:
            return BatchResult(whole.out, whole.lse, whole.stats, whole.retries)
        self._settle_failures(pending, {row: error.to_error() for row, error in failures.items()})
        return self._assemble(whole, await self._run_rows(list(failures), turns))

    def _settle_failures(self, pending: PendingStep, errors: Mapping[int, Error]) -> None:
        """Notes the appends that may have happened, so that their repeats get the same ids."""
        batch: CacheBatch = pending.access
        for row, error in errors.items() if self._request.tokens and pending.attempts else ():
            access = CacheAccess(
                layer=self._layer, position=batch.positions[row], append_id=batch.append_ids[row]
            )
            _, k, v = self._tensors_of(row)
            append = self._caches[row].step(self._layer, None, k, v, {})
            # A refusal answers only the last attempt, and the row's repeat may go to another owner.
            append._note_failure(access, error if pending.attempts == 1 else _interrupted())

    async def _run_rows(
        self, rows: Sequence[int], turns: _steps.Turns
    ) -> dict[int, Result[Any] | Error]:
        steps = {}
        for row in rows:
            options = self._options_of(row)
            steps[row] = self._caches[row].step(self._layer, *self._tensors_of(row), options)
        runtime = self._caches[0].runtime
        ends = await _steps.run_in_turn(runtime, list(steps.values()), turns, self._deadline)
        return dict(zip(steps, ends, strict=True))

    def _tensors_of(self, row: int) -> tuple[Any, Any, Any]:
        q, k, v = (None if x is None else x[row : row + 1] for x in self._tensors)
        return q, k, v

    def _options_of(self, row: int) -> dict[str, Any]:
        options = {**self._options, "position": self._positions[row]}
        for name, (convert, one_for_each) in _options.FIELDS.items():
            if one_for_each and options.get(name) is not None:
                values = convert(name, options[name])
                has_rows = one_for_each == "sequence" or values.ndim == 2
                if has_rows and len(values) == len(self._caches):
                    options[name] = values[row : row + 1]
        length = self._length_of(row)
        for name in filter(self._request.specs.__contains__, _roles.OF_QUERIES):
            options[name] = options[name][row : row + 1]
        for name, shape in self._request.score_shapes.items():
            if name == "block_mask":
                keys = slice(_options.blocks(self._request.options, 0, length)[1])
            else:
                keys = slice(max(0, (shape or (1,))[-1] - length), None)
            every = slice(None)
            options[name] = _tensors.cut_scores(
                options[name], slice(row, row + 1), every, every, keys
            )
        return options

    def _assemble(
        self, whole: Result[Any] | None, rows: Mapping[int, Result[Any] | Error]
    ) -> BatchResult[Any]:
        """Writes the rows that ran by themselves into the result. Those that failed are zeros."""
        results = [each for each in (whole, *rows.values()) if isinstance(each, Result)]
        empty = functools.partial(_empty, self._request.like)
        out, lse = (whole.out, whole.lse) if whole else map(empty, self._request.outputs.values())
        errors = {}
        for row, outcome in rows.items():
            if isinstance(outcome, Error):
                errors[row] = outcome
                out[row], lse[row] = 0, 0
            else:
                out[row], lse[row] = outcome.out[0], outcome.lse[0]
        # The rows of a stack share their stats.
        stats = list({id(each.stats): each.stats for each in results}.values())
        retries = max((each.retries for each in results), default=0)
        return BatchResult(out, lse, merge_stats(stats) if stats else Stats(), retries, errors)


def _interrupted() -> Error:
    return Error(grpc.StatusCode.CANCELLED, "the call was interrupted")


def _empty(like: Array, spec: _tensors.Spec) -> Any:
    if isinstance(like, np.ndarray):
        return _tensors.of_kind(HostTensor.empty(*spec), None)
    return like.new_empty(
        spec.shape, dtype=getattr(sys.modules["torch"], _tensors.NAMES[spec.dtype])
    )
