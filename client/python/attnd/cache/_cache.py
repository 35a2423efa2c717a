"""The public classes for a cache. The sharded caches share most of their methods."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar, Unpack

from attnd._deadline import Deadline
from attnd._errors import invalid
from attnd._result import ArrayT, Result
from attnd.cache._cache_state import CacheState
from attnd.cache._saved import LayerKeys, save_request
from attnd.cache._steps import Step
from attnd.transport._blocking import BLOCKING, run
from attnd.transport._runtime import Job, Runtime
from attnd.v1.cache_pb2 import CacheInfo
from attnd.v1.saved_pb2 import SavedContext
from attnd.v1.stats_pb2 import Stats
from attnd.wire._options import StepOptions
from attnd.wire._tensors import Array


class _Store(Protocol):
    """What a cache's public class calls: a CacheState, or the Shards of a sharded cache."""

    @property
    def lengths(self) -> list[int]: ...

    @property
    def draining(self) -> bool: ...

    @property
    def timeout(self) -> float: ...

    def attend(
        self,
        layer: int,
        q: Array | None,
        k: Array | None,
        v: Array | None,
        options: Mapping[str, Any],
        deadline: Deadline,
    ) -> Job[Result[Any]]: ...

    async def fork(self, deadline: Deadline) -> Self: ...

    async def truncate(self, length: int, deadline: Deadline) -> None: ...

    async def release(self, deadline: Deadline) -> object: ...


_StoreT = TypeVar("_StoreT", bound=_Store)


class _Handle(Generic[_StoreT]):
    _store: _StoreT

    @classmethod
    def _of(cls, store: _StoreT) -> Self:
        handle = cls.__new__(cls)
        handle._store = store
        return handle

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline.after(timeout, self._store.timeout)

    def __reduce__(self) -> str:
        raise TypeError("a cache lives on its server, and can't be copied or pickled: fork it")

    @property
    def lengths(self) -> list[int]:
        """The tokens of each layer, freed ones included. It doesn't ask the server."""
        return self._store.lengths

    @property
    def draining(self) -> bool:
        """Whether the server has said that it is stopping.

        If it has a store, the cache moves to another replica by itself. Otherwise finish, or build
        the cache again.
        """
        return self._store.draining


class BlockingCalls(_Handle[_StoreT]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def attend(
        self,
        layer: int,
        q: ArrayT,
        k: Array | None = None,
        v: Array | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[StepOptions],
    ) -> Result[ArrayT]:
        """Appends k and v to a layer, if they are given, and then attends to all that it holds.

        The append happens whole or not at all. If the call gets no answer, as when its timeout
        passes, repeat it: the same k and v are not appended twice.

        Args:
            layer: From 0.
            q: [1, q_len, heads, head_dim], in the cache's dtype.
            k: [1, tokens, kv_heads, head_dim].
            v: [1, tokens, kv_heads, value_dim]. A cache with value_in_key takes none.
            timeout: Seconds for the whole call, retries included. Defaults to the client's.
            **options: Those of Client.attention(), as if k and v were the whole layer, but for
                cu_seqlens. `causal` defaults to True. The layer's window applies unless `window`
                has a left side. Its sink tokens come with it, unless `sink_tokens` is positive.
                `position` is the length that the layer must have before the call.
        """
        return run(self._store.attend(layer, q, k, v, options, self._deadline(timeout)))

    def append(
        self,
        layer: int,
        k: Array,
        v: Array | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[StepOptions],
    ) -> Stats:
        """Appends k and v without attending. `position`, `priority` and `transport` apply."""
        return run(self._store.attend(layer, None, k, v, options, self._deadline(timeout))).stats

    def fork(self, *, timeout: float | None = None) -> Self:
        """Returns a copy that may outlive this cache. They share memory until either changes."""
        return self._of(run(self._store.fork(self._deadline(timeout))))

    def truncate(self, length: int, *, timeout: float | None = None) -> None:
        """Cuts each layer that is longer to `length`. With a window, see rollback_tokens."""
        run(self._store.truncate(length, self._deadline(timeout)))

    def release(self) -> None:
        """Frees the cache. It never fails: a server that is out of reach waits for the lease."""
        run(self._store.release(self._deadline(None)))


class AsyncCalls(_Handle[_StoreT]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()

    async def attend(
        self,
        layer: int,
        q: ArrayT,
        k: Array | None = None,
        v: Array | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[StepOptions],
    ) -> Result[ArrayT]:
        """See Cache.attend(). A call that is cancelled can be repeated like one that timed out."""
        return await self._store.attend(layer, q, k, v, options, self._deadline(timeout))

    async def append(
        self,
        layer: int,
        k: Array,
        v: Array | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[StepOptions],
    ) -> Stats:
        """See Cache.append()."""
        return (await self._store.attend(layer, None, k, v, options, self._deadline(timeout))).stats

    async def fork(self, *, timeout: float | None = None) -> Self:
        """See Cache.fork()."""
        return self._of(await self._store.fork(self._deadline(timeout)))

    async def truncate(self, length: int, *, timeout: float | None = None) -> None:
        """See Cache.truncate()."""
        await self._store.truncate(length, self._deadline(timeout))

    async def release(self) -> None:
        """See Cache.release()."""
        await self._store.release(self._deadline(None))


class _OnOneServer(_Handle[CacheState]):
    @property
    def id(self) -> str:
        """The cache's id on its present server. A hand-over to another replica changes it."""
        return self._store.id

    @property
    def opened_from(self) -> SavedContext | None:
        """The saved context, if open_cache() returned this cache."""
        return self._store.opened_from

    @property
    def attachment(self) -> bytes:
        """What was given to save(), if open_cache() returned this cache."""
        return self._store.attachment

    def step(
        self,
        layer: int,
        q: ArrayT | None,
        k: Array | None = None,
        v: Array | None = None,
        **options: Unpack[StepOptions],
    ) -> Step[ArrayT]:
        """Describes a call of attend(), or of append() if q is None, for attend_many()."""
        return self._store.step(layer, q, k, v, options)


class Cache(_OnOneServer, BlockingCalls[CacheState]):
    """The K and V of one sequence, on a server. Client.create_cache() makes one.

    Threads may share it: the calls that change it take turns. It is released by release(), at the
    end of a `with`, when it is garbage-collected, or when its client is closed.
    """

    def info(self, *, timeout: float | None = None) -> CacheInfo:
        """Asks the server for the cache's state, and brings `lengths` up to date."""
        return run(self._store.info(self._deadline(timeout)))

    def save(
        self,
        name: str,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        *,
        attachment: bytes = b"",
        timeout: float | None = None,
    ) -> SavedContext:
        """Saves a snapshot that Client.open_cache() can open, and replaces any of the same name.

        With a store, it returns once the snapshot is durable. Without one, the snapshot lasts as
        long as this server, and the result's `durable` is False.

        Args:
            name: Any text of 1 to 1024 bytes.
            ttl: The seconds after which the snapshot ends. By default it never does.
            metadata: Notes that list_saved() shows. At most 256 entries and 64 KiB.
            attachment: Up to 16 MiB of your own, which an opened cache has as its `attachment`.
            timeout: Seconds for the whole call, retries included. Defaults to the client's.
        """
        request = save_request(name, ttl, metadata, attachment)
        return run(self._store.save(request, self._deadline(timeout)))

    def read(self, layer: int, *, timeout: float | None = None) -> LayerKeys:
        """Returns the layer's (k, v) as NumPy arrays, without the tokens that a window freed."""
        return run(self._store.read(layer, self._deadline(timeout)))


class AsyncCache(_OnOneServer, AsyncCalls[CacheState]):
    """Cache, for asyncio. AsyncClient.create_cache() makes one."""

    async def info(self, *, timeout: float | None = None) -> CacheInfo:
        """See Cache.info()."""
        return await self._store.info(self._deadline(timeout))

    async def save(
        self,
        name: str,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        *,
        attachment: bytes = b"",
        timeout: float | None = None,
    ) -> SavedContext:
        """See Cache.save()."""
        request = save_request(name, ttl, metadata, attachment)
        return await self._store.save(request, self._deadline(timeout))

    async def read(self, layer: int, *, timeout: float | None = None) -> LayerKeys:
        """See Cache.read()."""
        return await self._store.read(layer, self._deadline(timeout))


def states_of(caches: object, runtime: Runtime) -> list[CacheState]:
    """Checks that `caches` lists some caches of a client of this kind."""
    if not (type(caches) is list or isinstance(caches, Sequence)) or not caches:
        raise invalid("caches", reprlib.repr(caches), "a list of at least one cache")
    kind = Cache if runtime is BLOCKING else AsyncCache
    for index, cache in enumerate(caches):
        if not isinstance(cache, kind):
            raise invalid(f"caches[{index}]", type(cache).__name__, f"an attnd.{kind.__name__}")
    return [cache._store for cache in caches]
