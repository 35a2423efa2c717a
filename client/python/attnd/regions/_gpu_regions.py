"""Registers the caller's allocations on a GPU with the server, so that calls can name them."""

import threading
import time
from collections.abc import Iterable, Mapping

from attnd._deadline import Deadline
from attnd._errors import closed
from attnd.regions import _cuda_driver
from attnd.regions._registration import Key, Registration
from attnd.regions._registry import Registry, Shareable
from attnd.v1.region_pb2 import RegisterRegionRequest

_MOST_ALLOCATIONS = 128  # Each takes a descriptor, and one of the server's 256 regions.
_IDLE_SECONDS = 60.0
_WATCH_SECONDS = 0.25


class Allocation(Shareable):
    def __init__(self, export: _cuda_driver.Export) -> None:
        super().__init__()
        self.address, self.size = export.address, export.size
        self._request = RegisterRegionRequest(size_bytes=export.size, cuda=export.handle)

    def share(self, path: str, deadline: Deadline) -> Registration:
        return Registration(path, self._request, None, deadline)


class GpuRegions(Registry[Allocation]):
    """The registered allocations of one client.

    Freed memory returns to the GPU only once the server has let go of it, and nothing tells the
    client of a cudaFree(). So a thread looks for freed allocations while any are registered.
    """

    _LET_GO_SECONDS = 2.0

    def __init__(self) -> None:
        super().__init__()
        self._allocations: dict[int | None, Allocation] = {}  # By buffer id.
        self._is_watched = False

    def locate(self, addresses: Mapping[str, int]) -> dict[str, tuple[Shareable, int]]:
        """Returns the allocation and the offset of each tensor. The caller must keep them alive."""
        places: dict[str, tuple[Shareable, int]] = {}
        allocation = None  # The last tensor keeps it alive, so the driver need not be asked again.
        for name, address in addresses.items():
            if allocation is None or not 0 <= address - allocation.address < allocation.size:
                buffer_id = _cuda_driver.buffer_id(address)
                allocation = self._allocations.get(buffer_id) or self._add(name, address)
                allocation.used_at = time.monotonic()
            places[name] = allocation, address - allocation.address
        return places

    def register(
        self, region: Shareable, key: Key, deadline: Deadline, busy: Iterable[Shareable]
    ) -> None:
        # CUDA may refuse to map an allocation while it has an earlier one of the same address.
        self.free_unused()
        with self._lock:
            leaving = [each for each in self._retired if not each.users and not each.held]
        patience = deadline.capped(self._LET_GO_SECONDS)
        for registration in leaving:
            registration.wait_until_gone(patience)
        super().register(region, key, deadline, busy)

    def give_back(self, borrowed: Mapping[Shareable, Registration], in_use: object = None) -> None:
        super().give_back(borrowed, in_use)
        if self._retired:
            with self._lock:
                self._start_watching()

    def free_unused(self) -> None:
        """Withdraws the allocations that have been freed, or unused for long."""
        idle_since = time.monotonic() - _IDLE_SECONDS
        gone = [
            buffer_id
            for buffer_id, each in self._allocations.copy().items()
            if each.used_at < idle_since or _cuda_driver.buffer_id(each.address) != buffer_id
        ]
        with self._lock:
            self._drop(gone)

    def close(self) -> None:
        """Withdraws all. Memory that a given-up call may write is held until the server lets go."""
        with self._lock:
            self._closed = True
            self._drop(list(self._allocations))

    def _all(self) -> Iterable[Allocation]:
        return self._allocations.values()

    def _add(self, name: str, address: int) -> Allocation:
        export = _cuda_driver.export(name, address)
        with self._lock:
            if self._closed:
                raise closed()
            by_age = sorted(self._allocations, key=lambda key: self._allocations[key].used_at)
            self._drop(by_age[: max(0, len(by_age) + 1 - _MOST_ALLOCATIONS)])
            self._start_watching()
            return self._allocations.setdefault(export.buffer_id, Allocation(export))

    def _drop(self, buffer_ids: Iterable[int | None]) -> None:
        for buffer_id in buffer_ids:
            if allocation := self._allocations.pop(buffer_id, None):
                self._retire(allocation)
        self._sweep()

    def _start_watching(self) -> None:
        if not self._is_watched:
            threading.Thread(target=self._watch, name="attnd", daemon=True).start()
            self._is_watched = True

    def _watch(self) -> None:
        """Runs on the watching thread, which keeps the held memory even if the client is gone."""
        while True:
            time.sleep(_WATCH_SECONDS)
            self.free_unused()
            with self._lock:
                if not self._allocations and not self._retired:
                    self._is_watched = False
                    return
