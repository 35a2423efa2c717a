"""Finds the replica that holds a cache, which is called its owner."""

import contextlib
import threading
import time
import weakref
from collections.abc import Sequence

import grpc

from attnd._deadline import Deadline
from attnd._errors import Error, closed
from attnd.cache._lease_keeper import LeaseKeeper
from attnd.regions._placer import RegionPlacer
from attnd.transport import _address
from attnd.transport._connection import Connection, Settings, limits_of
from attnd.transport._credentials import Credentials, Source
from attnd.transport._runtime import Lock, holding
from attnd.v1.attention_pb2 import (
    DEVICE_KIND_CUDA,
    FEATURE_CACHE_BATCHES,
    FEATURE_STORE,
    FEATURE_STREAM_LANES,
    GetServerInfoRequest,
    GetServerInfoResponse,
)
from attnd.v1.cache_pb2 import CacheInfo
from attnd.wire._request import WireRequest

_PROBE_SECONDS = 3.0  # An address behind NAT may drop what is sent to it.
_BALANCER_TRIES = 16  # A balancer may give each new connection to another replica.
_UNUSED_SECONDS = 300.0
_MOST_ANNOUNCED_BYTES = 1 << 20  # Before a larger step, the caller's GPU tends to be still busy.

_Key = tuple[str, str | None]  # A boot id, and the token that the caches there belong to.


class Owner:
    """One server that holds caches under one token. After a restart it is another owner."""

    def __init__(
        self, connection: Connection, placers: Sequence[RegionPlacer], info: GetServerInfoResponse
    ) -> None:
        self.connection = connection
        self.placers = placers
        self.direct = connection.direct
        self.direct.boot_id = info.boot_id
        self.direct.note_features(info)
        self.hands_over = FEATURE_STORE in info.features
        if self.hands_over:
            connection.fail_fast()  # Asking another replica for the cache beats retrying here.
        self.message_bytes = limits_of(info).message_bytes
        self.takes_batches = FEATURE_CACHE_BATCHES in info.features
        has_lanes = FEATURE_STREAM_LANES in info.features
        self.stream_connections = connection.settings.connections if has_lanes else 1
        has_gpu = any(device.kind == DEVICE_KIND_CUDA for device in info.devices)
        self._may_share_gpu = has_gpu and self.takes_batches and connection.is_local
        self.leases = LeaseKeeper(connection, self.message_bytes)
        self.caches = weakref.WeakSet[object]()  # Lost ones too, which still have to learn why.
        self.found_at = time.monotonic()

    def announce(self, request: WireRequest) -> None:
        """Has a GPU that the caller shares with the server start its switch to the server.

        That takes about as long as the client's remaining work on a small step.
        """
        is_small = request.tensor_bytes < _MOST_ANNOUNCED_BYTES
        if self._may_share_gpu and is_small and request.is_done_with_gpu():
            self.direct.announce()

    def is_unused(self) -> bool:
        idle_seconds = time.monotonic() - self.found_at
        return not self.caches and not self.leases and idle_seconds > _UNUSED_SECONDS

    async def close(self) -> None:
        try:
            await self.leases.close()
        finally:
            await self.connection.close()


class Owners:
    """The owners that a client has found, so that it looks for each only once.

    Attributes:
        origin: The client's connection to all replicas.
    """

    def __init__(self, origin: Connection, placers: Sequence[RegionPlacer]) -> None:
        self.origin = origin
        self._settings = origin.settings
        self._placers = placers
        self._lock = threading.Lock()  # Guards the rest.
        self._by_key: dict[_Key, Owner] = {}
        self._searches: dict[_Key, Lock] = {}  # So that callers who overlap search once.
        self._closed = False

    async def find(self, cache: CacheInfo, credentials: Credentials, deadline: Deadline) -> Owner:
        """Returns the owner of a new cache. `credentials` are those that made the cache."""
        key = cache.boot_id, credentials.token
        with self._lock:
            search = self._searches.setdefault(key, self._settings.runtime.lock())
        with await holding(search, deadline):
            with self._lock:
                if owner := self._by_key.get(key):
                    owner.found_at = time.monotonic()
                    return owner
            owner = await _search(self._settings, self._placers, cache, credentials, deadline)
            await self._add(key, owner)
            return owner

    async def close(self) -> None:
        """Releases every cache."""
        with self._lock:
            self._closed = True
            owners, self._by_key = self._by_key.values(), {}
        await self._settings.runtime.gather([owner.close() for owner in owners])

    async def _add(self, key: _Key, owner: Owner) -> None:
        """Adds an owner. It also drops those long unused, since each restart brings a new one."""
        with self._lock:
            unused = [old_key for old_key, old in self._by_key.items() if old.is_unused()]
            to_close = [self._by_key.pop(old_key) for old_key in unused]
            for old_key in unused:
                self._searches.pop(old_key, None)
            if self._closed:
                to_close.append(owner)
            else:
                self._by_key[key] = owner
        for old in to_close:
            await old.close()
        if self._closed:
            raise closed()


def follows(own: str, advertised: str, source: Source, uses_regions: bool) -> bool:
    """Whether a client of the address `own` looks for an owner at the address that it gave."""
    if uses_regions and not _address.is_local(advertised):
        return False  # At its pod's address, the server doesn't see that the caller is local.
    return _address.may_follow(own, advertised) and not source.exposes_token(advertised)


async def _search(
    settings: Settings,
    placers: Sequence[RegionPlacer],
    cache: CacheInfo,
    credentials: Credentials,
    deadline: Deadline,
) -> Owner:
    async def ask(address: str, deadline: Deadline) -> Owner | None:
        """Returns the owner if it answers at `address`, or None if another server does."""
        connection, owner = Connection(settings, credentials, pinned_to=address), None
        try:
            request, kind = GetServerInfoRequest(), GetServerInfoResponse
            info = await connection.ask("GetServerInfo", request, kind, deadline, max_retries=0)
            if info.boot_id == cache.boot_id:
                for placer in placers:
                    placer.check_offer(info)
                owner = Owner(connection, placers, info)
        finally:
            if owner is None:
                await connection.close()
        return owner

    async def probe(address: str, seconds: float = _PROBE_SECONDS) -> Owner | None:
        with contextlib.suppress(Error):
            return await ask(address, deadline.capped(seconds))
        return None

    own, advertised = settings.address, cache.owner_address
    is_news = advertised != own and follows(own, advertised, settings.source, bool(placers))
    patience = min(_PROBE_SECONDS, (deadline.at - time.monotonic()) / 2)  # The rest is for `own`.
    if owner := (is_news and await probe(advertised, patience)) or await ask(own, deadline):
        return owner
    replicas = await _replicas(settings, deadline)
    for address in replicas if len(replicas) > 1 else [own] * _BALANCER_TRIES:
        if not settings.source.exposes_token(address) and (owner := await probe(address)):
            return owner
    raise Error(
        grpc.StatusCode.UNAVAILABLE,
        f"the replica that made the cache was not found at {own}, nor at the address that it "
        f"gave ({advertised!r}): it has stopped, or needs an --advertise-address that this "
        "client may use",
    )


async def _replicas(settings: Settings, deadline: Deadline) -> list[str]:
    """Returns each HOST:PORT that the client's own address stands for."""
    listed = _address.replicas(settings.address)
    if len(listed) == 1:
        host, port = _address.split(listed[0])
        with contextlib.suppress(OSError, UnicodeError):
            found = await settings.runtime.resolve(host, deadline)
            return [_address.join(ip, port) for ip in dict.fromkeys(found)]
    return listed
