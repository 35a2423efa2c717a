"""The logic that Cache and AsyncCache share."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import grpc

from attnd._deadline import Deadline
from attnd._errors import Error, malformed_reply
from attnd._result import Result
from attnd.cache import _residence, _saved, _step_forms, _steps
from attnd.cache._append_tracker import AppendTracker
from attnd.cache._owner import Owner, Owners
from attnd.cache._residence import Pursuit, Residence, ask_any_replica, establish
from attnd.transport import _runtime
from attnd.transport._credentials import Credentials
from attnd.v1 import cache_pb2 as pb
from attnd.v1 import saved_pb2
from attnd.wire import _options
from attnd.wire._reply import MessageT
from attnd.wire._tensors import Array

_Code = grpc.StatusCode


class CacheState:
    """One cache as its client knows it: where it lives, and the lengths of its layers."""

    def __init__(self, owners: Owners, owner: Owner, info: pb.CacheInfo) -> None:
        self.spec = info.spec
        self.settings = owner.connection.settings
        self.timeout = self.settings.timeout
        self.runtime = self.settings.runtime
        self.lock = self.runtime.lock()  # Held by each call that may change the tracker.
        self.tracker = AppendTracker(info)
        self.residence = Residence(owners, owner, info, self.tracker)
        self.forms = _step_forms.forms_of(info.spec, self.settings.cuda_ipc)
        self.opened_from: saved_pb2.SavedContext | None = None
        self.attachment = b""
        self._finalizer = weakref.finalize(self, self.residence.abandon)
        self._finalizer.atexit = False  # No call may start that late. The lease frees the cache.

    @staticmethod
    async def create(
        owners: Owners, request: pb.CreateCacheRequest, deadline: Deadline
    ) -> CacheState:
        async def make(key: str) -> tuple[pb.CreateCacheResponse, Credentials]:
            keyed, kind = pb.CreateCacheRequest(request_key=key), pb.CreateCacheResponse
            keyed.MergeFrom(request)
            try:
                return await ask_any_replica(owners, "CreateCache", keyed, kind, deadline)
            except Error as error:
                if error.code != _Code.UNIMPLEMENTED:  # attnd 0.1.0 knows no keys.
                    raise
            return await ask_any_replica(owners, "CreateCache", request, kind, deadline)

        owner, made = await establish(owners, make, deadline)
        return CacheState(owners, owner, made.cache)

    @staticmethod
    async def open(
        owners: Owners, request: saved_pb2.OpenCacheRequest, deadline: Deadline
    ) -> CacheState:
        async def make(key: str) -> tuple[saved_pb2.OpenCacheResponse, Credentials]:
            request.request_key, kind = key, saved_pb2.OpenCacheResponse
            with _saved.naming_old_servers():
                return await ask_any_replica(owners, "OpenCache", request, kind, deadline)

        owner, made = await establish(owners, make, deadline)
        cache = CacheState(owners, owner, made.cache)
        cache.opened_from, cache.attachment = made.saved, made.attachment
        return cache

    @property
    def id(self) -> str:
        return self.residence.place.id

    @property
    def owner(self) -> Owner:
        return self.residence.place.owner

    @property
    def lengths(self) -> list[int]:
        return list(self.tracker.lengths)

    @property
    def draining(self) -> bool:
        return self.owner.leases.draining

    def step(
        self,
        layer: int,
        q: Array | None,
        k: Array | None,
        v: Array | None,
        options: Mapping[str, Any],
    ) -> _steps.Step[Any]:
        layer = self.check_layer(layer)
        request = self.forms[layer].request(1, q, k, v, options)
        self.residence.place.owner.announce(request)
        position = (
            _options.integer("position", options["position"]) if "position" in options else None
        )
        return _steps.Step(self, layer, position, request)

    def attend(
        self,
        layer: int,
        q: Array | None,
        k: Array | None,
        v: Array | None,
        options: Mapping[str, Any],
        deadline: Deadline,
    ) -> _runtime.Job[Result[Any]]:
        return _steps.run_one(self.step(layer, q, k, v, options), deadline)

    def check_layer(self, layer: object) -> int:
        layers = len(self.tracker.lengths)
        if type(layer) is int and 0 <= layer < layers:
            return layer
        return _options.bounded("layer", layer, 0, layers - 1)

    async def fork(self, deadline: Deadline) -> CacheState:
        try:
            return await self._fork(deadline)
        except Error as error:
            # The fork has expired before its reply got through, and its key leads only to it.
            if error.reason != "CACHE_EXPIRED":
                raise
        return await self._fork(deadline)

    async def _fork(self, deadline: Deadline) -> CacheState:
        key = _residence.new_request_key() if self.tracker.ordered else None
        request, kind = pb.ForkCacheRequest(request_key=key), pb.ForkCacheResponse
        with await _runtime.holding(self.lock, deadline):
            reply, owner = await self._ask("ForkCache", request, kind, deadline)
            fork = CacheState(self.residence.owners, owner, reply.cache)
            fork.tracker.inherit_doubts(self.tracker)
        try:
            await _residence.claim(owner, reply.cache, deadline)
        except Error:
            fork.abandon()
            raise
        return fork

    async def truncate(self, length: int, deadline: Deadline) -> None:
        length = _options.bounded("length", length, 0)
        with await _runtime.holding(self.lock, deadline):
            request, kind = self.tracker.for_truncating(length), pb.TruncateCacheResponse
            try:
                reply, _ = await self._ask("TruncateCache", request, kind, deadline)
                self.tracker.confirm_truncation(request, reply.cache.lengths)
            except BaseException:
                self.tracker.doubt(range(len(self.spec.layers)))
                raise

    async def info(self, deadline: Deadline) -> pb.CacheInfo:
        with await _runtime.holding(self.lock, deadline):
            return await self._inspect(range(len(self.spec.layers)), deadline)

    async def refresh(self, layers: Iterable[int], deadline: Deadline) -> None:
        """Learns the lengths of `layers`, if the server tells. The caller holds the lock."""
        with contextlib.suppress(Error):
            await self._inspect(layers, deadline)

    async def save(
        self, request: saved_pb2.SaveCacheRequest, deadline: Deadline
    ) -> saved_pb2.SavedContext:
        with await _runtime.holding(self.lock, deadline), _saved.naming_old_servers():
            request.lengths.extend(self.tracker.lengths)
            request.sequence, kind = self.tracker.next_sequence(), saved_pb2.SaveCacheResponse
            try:
                reply, _ = await self._ask("SaveCache", request, kind, deadline)
            except Error as error:
                if error.reason == "CACHE_WRONG_POSITION":
                    await self.refresh(range(len(self.spec.layers)), deadline)
                raise
        return reply.saved

    async def read(self, layer: int, deadline: Deadline) -> _saved.LayerKeys:
        layer = _options.bounded("layer", layer, 0, len(self.spec.layers) - 1)
        request, replies = pb.ReadCacheRequest(layer=layer), []
        with await _runtime.holding(self.lock, deadline), _saved.naming_old_servers():
            length = self.tracker.lengths[layer]
            while True:
                reply, _ = await self._ask("ReadCache", request, pb.ReadCacheResponse, deadline)
                if reply.length != length:
                    await self.refresh([layer], deadline)
                    problem = f"the layer has {reply.length} tokens, and not {length}"
                    message = f"{problem}: an earlier call that got no answer has happened"
                    raise Error(_Code.FAILED_PRECONDITION, message, "CACHE_WRONG_POSITION")
                if not (tokens := _saved.tokens_of(reply)):
                    break
                if reply.first_token < request.first_token:
                    raise malformed_reply("it starts before the token that was asked for")
                replies.append(reply)
                request.first_token = reply.first_token + tokens
                if request.first_token >= length:
                    break
        return await self.runtime.compute(lambda: _saved.LayerKeys.join(self.spec, layer, replies))

    async def release(self, deadline: Deadline) -> bool:
        """Frees the cache. Returns False if the server did not answer."""
        self._finalizer.detach()
        return await self.residence.release(deadline)

    def abandon(self) -> None:
        """Has the cache released soon, without waiting for that."""
        self._finalizer()

    def check_usable(self) -> None:
        self.settings.check_process()
        if self.residence.ended:
            raise Error(_Code.NOT_FOUND, "the cache was released", "CACHE_RELEASED")

    async def _inspect(self, layers: Iterable[int], deadline: Deadline) -> pb.CacheInfo:
        request, kind = pb.InspectCacheRequest(), pb.InspectCacheResponse
        reply, owner = await self._ask("InspectCache", request, kind, deadline)
        self.tracker.observe(reply.cache.lengths, layers)
        owner.leases.draining |= reply.cache.draining
        return reply.cache

    async def _ask(
        self, method: str, request: Any, kind: type[MessageT], deadline: Deadline
    ) -> tuple[MessageT, Owner]:
        """Sends a message that has a cache_id to where the cache lives. Says who answered, too."""
        pursuit = Pursuit(self.residence)
        while True:
            self.check_usable()
            request.cache_id, owner = place = self.residence.place
            try:
                return await owner.connection.ask(method, request, kind, deadline), owner
            except Error as error:
                await pursuit.follow(place, error, deadline)
