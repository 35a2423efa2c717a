"""The asyncio client."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, Self, Unpack, cast, overload

from attnd._base_client import BaseClient
from attnd._blocks import AsyncBlocks
from attnd._errors import Error
from attnd._result import ArrayT, BatchResult, Gradients, Result
from attnd.cache import _saved, _spec
from attnd.cache._cache import AsyncCache, Cache
from attnd.cache._spec import CacheOptions
from attnd.cache._steps import Step
from attnd.transport._aio import AIO
from attnd.v1.attention_pb2 import GetServerInfoResponse
from attnd.v1.saved_pb2 import SavedContext
from attnd.wire._options import BackwardOptions, BatchOptions, Options
from attnd.wire._tensors import Array


class AsyncClient(BaseClient):
    """The client for asyncio. It has the same arguments and calls as Client.

    It belongs to the loop that first uses it. Cancelling a task cancels its call. Leases are
    renewed by a task, so a loop that is blocked for three quarters of a lease may lose its caches.
    """

    _runtime = AIO

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Releases the caches, closes the connections, and cancels the calls that are under way."""
        await self._close()

    async def info(self, *, timeout: float | None = None) -> GetServerInfoResponse:
        """See Client.info()."""
        return await self._info(timeout)

    async def attention(
        self,
        q: ArrayT,
        k: Array,
        v: Array | None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Result[ArrayT]:
        """See Client.attention()."""
        return await self._attention(q, k, v, options, timeout)

    async def attention_backward(
        self,
        dout: Array,
        q: ArrayT,
        k: Array,
        v: Array | None,
        out: Array,
        lse: Array,
        *,
        timeout: float | None = None,
        **options: Unpack[BackwardOptions],
    ) -> Gradients[ArrayT]:
        """See Client.attention_backward()."""
        tensors = dict(q=q, k=k, v=v, dout=dout, out=out, lse=lse)
        return await self._attention_backward(tensors, options, timeout)

    def attention_blocks(
        self,
        q: ArrayT,
        k: Array,
        v: Array | None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> AsyncBlocks[ArrayT]:
        """See Client.attention_blocks()."""
        request = self._block_request(q, k, v, options)
        return AsyncBlocks(self._connection, request, self._deadline(timeout))

    async def create_cache(
        self, *, timeout: float | None = None, **options: Unpack[CacheOptions]
    ) -> AsyncCache:
        """See Client.create_cache()."""
        request = _spec.encode(options)
        return AsyncCache._of(await self._create_cache(request, self._deadline(timeout)))

    async def open_cache(
        self, name: str, *, lease: float = 60.0, timeout: float | None = None
    ) -> AsyncCache:
        """See Client.open_cache()."""
        return AsyncCache._of(await self._open_cache(name, lease, timeout))

    async def list_saved(self, *, timeout: float | None = None) -> list[SavedContext]:
        """See Client.list_saved()."""
        return await _saved.list_all(self._connection, self._deadline(timeout))

    async def delete_saved(self, name: str, *, timeout: float | None = None) -> bool:
        """See Client.delete_saved()."""
        return await _saved.delete(self._connection, name, self._deadline(timeout))

    @overload
    async def attend_many(
        self,
        steps: Iterable[Step[ArrayT]],
        *,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
    ) -> list[Result[ArrayT]]: ...

    @overload
    async def attend_many(
        self,
        steps: Iterable[Step[ArrayT]],
        *,
        return_exceptions: bool,
        timeout: float | None = None,
    ) -> list[Result[ArrayT] | Error]: ...

    async def attend_many(
        self,
        steps: Iterable[Step[ArrayT]],
        *,
        return_exceptions: bool = False,
        timeout: float | None = None,
    ) -> Sequence[Result[ArrayT] | Error]:
        """See Client.attend_many()."""
        return await self._attend_many(steps, return_exceptions, timeout)

    async def attend_batch(
        self,
        caches: Sequence[Cache | AsyncCache],
        layer: int,
        q: ArrayT | None,
        k: Array | None = None,
        v: Array | None = None,
        *,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[BatchOptions],
    ) -> BatchResult[ArrayT]:
        """See Client.attend_batch()."""
        step = self._batch_step(caches, layer, (q, k, v), options, return_exceptions, timeout)
        result = (await self.attend_many([step]))[0]
        return cast("BatchResult[ArrayT]", result)
