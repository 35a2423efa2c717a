"""The logic that Client and AsyncClient share."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import grpc

from attnd import _attend
from attnd._deadline import Deadline, parse_clients_timeout
from attnd._errors import Error, closed, invalid
from attnd._result import Gradients, Result
from attnd.cache import _cache, _saved, _steps
from attnd.cache._batch_step import BatchStep
from attnd.cache._cache_state import CacheState
from attnd.cache._owner import Owners
from attnd.regions._gpu_placer import GpuPlacer
from attnd.regions._host_placer import HostPlacer
from attnd.regions._registration import NoRoomError
from attnd.transport import _address, _credentials, _retry, _runtime
from attnd.transport._blocking import BLOCKING
from attnd.transport._connection import Connection, Settings
from attnd.transport._credentials import FilePath, Tls
from attnd.v1.attention_pb2 import GetServerInfoRequest, GetServerInfoResponse
from attnd.v1.cache_pb2 import CreateCacheRequest
from attnd.wire import _options, _request
from attnd.wire._forms import Forms
from attnd.wire._reply import Reply
from attnd.wire._tensors import Array

_Code = grpc.StatusCode
_MAX_CONNECTIONS = 64
_CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_DEFAULT_CONNECTIONS = 8 if _CPUS >= 16 else 4  # Each keeps a thread busy at either end.


class BaseClient:
    """Holds a client's connections, regions and caches. Its coroutines run on either runtime."""

    _runtime: ClassVar[_runtime.Runtime]

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        timeout: float | None = None,
        connections: int = _DEFAULT_CONNECTIONS,
        shared_memory: bool = False,
        cuda_ipc: bool = False,
        max_retries: int = 8,
        retry_budget: int = 100,
        tls: Tls | None = None,
        token: str | None = None,
        token_file: FilePath | None = None,
        allow_token_without_tls: bool = False,
    ) -> None:
        if not isinstance(address, str) or not address:
            raise invalid("address", repr(address), "HOST:PORT or unix:PATH")
        for name, count in dict(max_retries=max_retries, retry_budget=retry_budget).items():
            if not isinstance(count, int) or count < 0:
                raise invalid(name, repr(count), "0 or more")
        self._timeout = parse_clients_timeout(timeout)
        count = _options.bounded("connections", connections, 1, _MAX_CONNECTIONS)
        _check_sharing("shared_memory", shared_memory, address)
        _check_sharing("cuda_ipc", cuda_ipc, address)
        source = _credentials.Source(tls, token, token_file, allow_token_without_tls)
        if source.exposes_token(address):
            problem = f"the token would travel to {address} unencrypted"
            raise Error(_Code.INVALID_ARGUMENT, f"{problem}: set tls, or allow_token_without_tls")
        budget = _retry.RetryBudget(retry_budget)
        self._shared = HostPlacer(self._runtime) if shared_memory else None
        cuda = GpuPlacer(self._runtime) if cuda_ipc else None
        self._placers = [each for each in (cuda, self._shared) if each]
        settings = Settings(
            self._runtime, address, source, max_retries, budget, cuda_ipc, self._timeout, count
        )
        credentials = source.read()
        self._connections = [Connection(settings, credentials) for _ in range(count)]
        self._connection = self._connections[0]
        # A direct link copies without the GIL, which helps where each part has a thread. But it
        # doesn't balance. The first connection serves every small call too, and stays with grpcio.
        is_one_server = _address.is_local(address) and len(_address.replicas(address)) <= 1
        settings.is_one_local_server = is_one_server
        for connection in self._connections[1:]:
            connection.prefers_direct = is_one_server and self._runtime is BLOCKING
        # A region is known to one server, so the calls that name it can't go to each in turn.
        self._region_connection = Connection(settings, credentials, pinned_to=address)
        self._owners = Owners(self._connection, self._placers)
        self._forms = Forms()

    def empty(self, shape: int | Sequence[int], dtype: object) -> Any:
        """Returns an uninitialized array in shared memory, which the server reads where it lies.

        It stays valid for as long as it is referenced, even after close().

        Args:
            shape: Its axes.
            dtype: float32, float16, bfloat16, float8_e4m3fn, int32 or bool. One of PyTorch's makes
                a tensor on the CPU, and a name or one of NumPy's a NumPy array.
        """
        if self._shared is None:
            message = "empty() needs a client with shared_memory=True"
            raise Error(_Code.FAILED_PRECONDITION, message)
        self._connection.settings.check_process()
        return self._shared.empty(shape, dtype)

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline.after(timeout, self._timeout)

    async def _close(self) -> None:
        if self._connection.settings.is_inherited():  # Its caches and calls are the parent's.
            return
        self._connection.settings.buffers.close()
        try:
            for connection in *self._connections, self._region_connection:
                await connection.close()
            await self._owners.close()
        finally:
            for placer in self._placers:
                placer.pool.close()

    async def _info(self, timeout: float | None) -> GetServerInfoResponse:
        return await self._connection.ask(
            "GetServerInfo", GetServerInfoRequest(), GetServerInfoResponse, self._deadline(timeout)
        )

    async def _attention(
        self, q: Array, k: Array, v: Array | None, options: Mapping[str, Any], timeout: float | None
    ) -> Result[Any]:
        reply, retries = await self._send(dict(q=q, k=k, v=v), options, timeout)
        return reply.to_result(q, retries)

    async def _attention_backward(
        self, tensors: Mapping[str, Array], options: Mapping[str, Any], timeout: float | None
    ) -> Gradients[Any]:
        reply, retries = await self._send(tensors, options, timeout)
        return reply.to_gradients(tensors["q"], retries)

    async def _send(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], timeout: float | None
    ) -> tuple[Reply, int]:
        if self._connection.settings.cuda_ipc:  # Beside such a call, its checks take long.
            check = functools.partial(_request.stateless, tensors, options, cuda_ipc=True)
            request = self._forms.request(tensors, options, check)
        else:
            request = _request.stateless(tensors, options)
        deadline = self._deadline(timeout)
        for placer in self._placers:
            if placer.applies_to(request):
                try:
                    connection = self._region_connection
                    return await _attend.send_in_regions(placer, connection, request, deadline)
                except NoRoomError as error:
                    placer.warn_of_no_room(error)
        return await _attend.send(self._connections, request, deadline)

    def _block_request(
        self, q: Array, k: Array, v: Array | None, options: Mapping[str, Any]
    ) -> _request.WireRequest:
        if options.get("transport") == "unary":
            raise invalid("transport", "'unary'", "'stream' or 'auto', since blocks are streamed")
        return _request.stateless(dict(q=q, k=k, v=v), options)

    async def _create_cache(self, request: CreateCacheRequest, deadline: Deadline) -> CacheState:
        return await CacheState.create(self._owners, request, deadline)

    async def _open_cache(self, name: str, lease: float, timeout: float | None) -> CacheState:
        request = _saved.open_request(name, lease)
        return await CacheState.open(self._owners, request, self._deadline(timeout))

    async def _attend_many(
        self, steps: Iterable[_steps.Step[Any]], return_exceptions: bool, timeout: float | None
    ) -> Sequence[Result[Any] | Error]:
        if self._connection.closed:
            raise closed()
        if type(steps) is not list and not isinstance(steps, Iterable):
            raise invalid("steps", type(steps).__name__, "a list of what a cache's step() returns")
        listed: list[Any] = list(steps)
        if len(listed) == 1 and isinstance(listed[0], BatchStep):  # From attend_batch().
            return [await listed[0].run()]
        outcomes = await _steps.run(self._runtime, listed, Deadline.after(timeout, self._timeout))
        return outcomes if return_exceptions else _runtime.raise_first(outcomes)

    def _batch_step(
        self,
        caches: object,
        layer: int,
        tensors: tuple[Any, Any, Any],
        options: Mapping[str, Any],
        return_exceptions: bool,
        timeout: float | None,
    ) -> Any:
        """Returns the one step that attend_batch() gives to attend_many()."""
        states = _cache.states_of(caches, self._runtime)
        return BatchStep(
            states, layer, tensors, options, self._deadline(timeout), raises=not return_exceptions
        )


def _check_sharing(option: str, wanted: object, address: str) -> None:
    if not isinstance(wanted, bool):
        raise invalid(option, repr(wanted), "True or False")
    if wanted and not _address.is_local(address):
        raise invalid("address", address, f"a loopback address or unix:PATH, with {option}")
    if wanted and not hasattr(os, "memfd_create"):
        raise Error(_Code.UNIMPLEMENTED, f"{option}: needs Linux, and os.memfd_create")
