"""The logic that ShardedCache and AsyncShardedCache share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import grpc

from attnd._deadline import NEVER, Deadline
from attnd._errors import Error, invalid, reworded
from attnd._result import Result
from attnd.cache import _shard_plan, _spec, _steps
from attnd.cache._cache_state import CacheState
from attnd.cache._shard_plan import UNDO_TOKENS, Range, has_window
from attnd.split._merge import merge
from attnd.transport._runtime import Lock, Runtime, T, holding, raise_first
from attnd.v1.cache_pb2 import CacheSpec, CreateCacheRequest
from attnd.wire import _options
from attnd.wire._tensors import Array

_Code = grpc.StatusCode


class _CacheMaker(Protocol):
    """What a sharded cache needs of a Client or an AsyncClient."""

    _timeout: float

    async def _create_cache(
        self, request: CreateCacheRequest, deadline: Deadline
    ) -> CacheState: ...


@dataclasses.dataclass(eq=False)
class Shards:
    """One context, in pieces on several servers.

    `lengths` says what the context holds. A piece that holds more after a failure is cut back
    before its next use.

    A piece is one layer of one shard, and is a cache of its own. A server truncates all layers of a
    cache together, and taking back a step must not undo the earlier steps on other layers.
    """

    runtime: Runtime
    spec: CacheSpec
    ranges: list[Range]
    pieces: list[list[CacheState]]  # By shard, then by layer.
    _lengths: list[int]
    _peaks: list[int]  # The greatest length that each layer has had.
    _lock: Lock
    timeout: float  # The shortest of its clients'.

    @staticmethod
    async def create(
        runtime: Runtime,
        clients: Iterable[_CacheMaker],
        shard_tokens: object,
        options: Mapping[str, Any],
        timeout: float | None,
    ) -> Shards:
        clients = list(clients) if isinstance(clients, Iterable) else []
        if not clients or any(getattr(each, "_runtime", None) is not runtime for each in clients):
            expected = "a list of Clients, or of AsyncClients for an AsyncShardedCache"
            raise invalid("clients", "something else", expected)
        shortest = min(client._timeout for client in clients)
        deadline = Deadline.after(timeout, shortest)
        whole = _spec.encode(options)
        ranges = _shard_plan.ranges(shard_tokens, len(clients))
        layers = len(whole.spec.layers)

        def create_piece(shard: int, layer: int) -> Awaitable[CacheState]:
            request = _shard_plan.piece_request(whole, layer, ranges[shard])
            return clients[shard]._create_cache(request, deadline)

        pieces = await _make_pieces(runtime, len(ranges), layers, create_piece)
        zeros = [0] * layers
        return Shards(
            runtime, whole.spec, ranges, pieces, zeros, zeros.copy(), runtime.lock(), shortest
        )

    @property
    def lengths(self) -> list[int]:
        return list(self._lengths)

    @property
    def draining(self) -> bool:
        return any(piece.draining for shard in self.pieces for piece in shard)

    async def attend(
        self,
        layer: int,
        q: Array | None,
        k: Array | None,
        v: Array | None,
        options: Mapping[str, Any],
        deadline: Deadline,
    ) -> Result[Any]:
        _options.check_names(options, _options.StepOptions)
        layer = _options.bounded("layer", layer, 0, len(self._lengths) - 1)
        tensors = _spec.check_step(
            _spec.shape_of(self.spec, layer), q, k, v, value_in_key=self.spec.value_in_key
        )
        if k is None:  # Readers don't take turns, unless a writer gets in the way.
            try:
                return await self._step(layer, tensors, options, deadline)
            except Error as error:
                if error.code not in (_Code.FAILED_PRECONDITION, _Code.NOT_FOUND):
                    raise
        with await holding(self._lock, deadline):
            await self._repair([layer], deadline)
            return await self._step(layer, tensors, options, deadline)

    async def fork(self, deadline: Deadline) -> Shards:
        def fork(shard: int, layer: int) -> Awaitable[CacheState]:
            return self.pieces[shard][layer].fork(deadline)

        with await holding(self._lock, deadline):
            await self._repair(range(len(self._lengths)), deadline)
            pieces = await _make_pieces(self.runtime, len(self.ranges), len(self._lengths), fork)
            state = self.lengths, list(self._peaks), self.runtime.lock(), self.timeout
        return Shards(self.runtime, self.spec, self.ranges, pieces, *state)

    async def truncate(self, length: int, deadline: Deadline) -> None:
        with await holding(self._lock, deadline):
            self.pieces[0][0].check_usable()
            length = _options.bounded("length", length, 0, max(self._lengths))
            for layer, spec in enumerate(self.spec.layers):
                least = min(self._peaks[layer] - self.spec.rollback_tokens, self._lengths[layer])
                if has_window(spec) and length < least:
                    raise Error(
                        _Code.FAILED_PRECONDITION,
                        f"length: got {length}, expected at least {least}, since layer {layer} has "
                        f"a window and rollback_tokens is {self.spec.rollback_tokens}",
                        "CACHE_KEYS_FREED",
                    )
            self._lengths = [min(old, length) for old in self._lengths]
            await self._repair(range(len(self._lengths)), deadline)

    async def release(self, deadline: Deadline) -> None:
        await self.runtime.gather([_release(shard, deadline) for shard in self.pieces])

    async def _step(
        self,
        layer: int,
        tensors: Mapping[str, Array],
        options: Mapping[str, Any],
        deadline: Deadline,
    ) -> Result[Any]:
        length, spec = self._lengths[layer], self.spec.layers[layer]
        position = _options.integer("position", options.get("position"))
        if position not in (None, length):
            message = f"position: got {position}, expected layer {layer}'s length, {length}"
            raise Error(_Code.FAILED_PRECONDITION, message, "CACHE_WRONG_POSITION")
        parts = list(_shard_plan.parts(self.ranges, spec, length, tensors, options))
        steps = [
            self.pieces[shard][layer].step(0, tensors.get("q"), k, v, own)
            for shard, k, v, own in parts
        ]
        # A window frees keys as it passes them, so a long append can't be cut off again.
        backups = {
            part.shard: await self.pieces[part.shard][layer].fork(deadline)
            for part in parts
            if has_window(spec) and part.k is not None and part.k.shape[1] > UNDO_TOKENS
        }
        try:
            outcomes = await _steps.run(self.runtime, steps, deadline)
            results = raise_first(list(map(_with_shard, (part.shard for part in parts), outcomes)))
            result = merge(results)
            if "k" in tensors:
                self._lengths[layer] += tensors["k"].shape[1]
                self._peaks[layer] = max(self._peaks[layer], self._lengths[layer])
        except BaseException as error:
            for shard, backup in backups.items():
                backups[shard], self.pieces[shard][layer] = self.pieces[shard][layer], backup
            if "k" in tensors and isinstance(error, Error):
                with contextlib.suppress(Error):  # The shard that failed is asked before next use.
                    await self._repair([layer], deadline, doubtful=False)
            for replaced in backups.values():
                await replaced.release(deadline)
            raise
        for backup in backups.values():  # A cancellation while waiting would hide the success.
            backup.abandon()
        return result

    async def _repair(
        self, layers: Sequence[int], deadline: Deadline, *, doubtful: bool = True
    ) -> None:
        """Cuts back the pieces that hold too much, and if `doubtful` those that may."""

        async def repair(shard: int, cuts: dict[CacheState, int]) -> None:
            with _naming_shard(shard):
                for piece, length in cuts.items():
                    await piece.truncate(length, deadline)

        jobs = []
        for shard, held in enumerate(self.ranges):
            cuts = {}
            for layer in layers:
                piece, length = self.pieces[shard][layer], held.share(self._lengths[layer])
                if piece.lengths != [length] or (doubtful and piece.tracker.in_doubt(0)):
                    cuts[piece] = length
            if cuts:
                jobs.append(repair(shard, cuts))
        raise_first(await self.runtime.gather(jobs))


async def _make_pieces(
    runtime: Runtime, shards: int, layers: int, make: Callable[[int, int], Awaitable[CacheState]]
) -> list[list[CacheState]]:
    """Makes every piece. If one fails, it releases those that were made."""
    pieces: list[list[CacheState]] = [[] for _ in range(shards)]

    async def make_shard(shard: int) -> None:
        with _naming_shard(shard):
            for layer in range(layers):
                pieces[shard].append(await make(shard, layer))

    try:
        raise_first(await runtime.gather([make_shard(shard) for shard in range(shards)]))
    except Error:
        await runtime.gather([_release(made, NEVER) for made in pieces])
        raise
    return pieces


async def _release(pieces: Iterable[CacheState], deadline: Deadline) -> None:
    for piece in pieces:
        if not await piece.release(deadline):
            deadline = Deadline.after(0)  # Don't wait for a server again for each of its pieces.


def _with_shard(shard: int, outcome: T | Error) -> T | Error:
    if isinstance(outcome, Error):
        return reworded(outcome, f"shard {shard}: {outcome.message}")
    return outcome


@contextlib.contextmanager
def _naming_shard(shard: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _with_shard(shard, error) from None
