"""Tracks which servers know which of a client's memory, and when they have let go of it."""

import abc
import threading
import time
from collections.abc import Iterable, Mapping
from typing import ClassVar, Generic, TypeVar

from attnd._deadline import Deadline
from attnd._errors import closed
from attnd.regions._registration import Key, NoRoomError, Registration


class Shareable(abc.ABC):
    """Memory that a server can take as a region. Its registry's lock guards it."""

    def __init__(self) -> None:
        self.registrations: dict[Key, Registration] = {}
        self.registering = threading.Lock()  # So that callers who overlap register it once.
        self.used_at = time.monotonic()

    @abc.abstractmethod
    def share(self, path: str, deadline: Deadline) -> Registration:
        """Registers this memory with the server whose region socket is at `path`."""


RegionT = TypeVar("RegionT", bound=Shareable)


class Registry(abc.ABC, Generic[RegionT]):
    """The registrations of one kind of memory. Threads may share it.

    A registration ends in three steps. It is retired, so that no new call gets it. It is withdrawn
    once no call has it. It is forgotten once the server has let go.
    """

    _LET_GO_SECONDS: ClassVar[float]  # How long a server gets to make room.

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the rest, and all regions and registrations.
        self._retired: list[Registration] = []  # No new call uses them.
        self._closed = False

    def borrow(self, region: Shareable, key: Key) -> Registration | None:
        """Returns the region's registration, for one call that ends with give_back().

        Returns None if the region has to be registered, for the first time or again.
        """
        with self._lock:
            registration = region.registrations.get(key)
            if registration is None or registration.is_gone():
                self._retire(region, [key])
                return None
            registration.users += 1
            return registration

    def register(
        self, region: Shareable, key: Key, deadline: Deadline, busy: Iterable[Shareable]
    ) -> None:
        """Registers the region, and blocks meanwhile.

        If the server is full, this makes room by taking back the idle regions that are not `busy`.
        """
        with region.registering:
            if key in region.registrations:
                return
            try:
                registration = region.share(key[0], deadline)
            except NoRoomError:
                self._make_room(key, set(busy), deadline.capped(self._LET_GO_SECONDS))
                registration = region.share(key[0], deadline)
            with self._lock:
                if self._closed:
                    raise closed()
                region.registrations[key] = registration

    def give_back(self, borrowed: Mapping[Shareable, Registration], in_use: object = None) -> None:
        """Ends a call's use of its registrations.

        `in_use` is memory that the server may still touch. If it is given, the registrations are
        retired, and it is kept until the server has let go.
        """
        with self._lock:
            for region, registration in borrowed.items():
                registration.users -= 1
                if in_use is not None:
                    registration.held.append(in_use)
                    known = region.registrations.items()
                    self._retire(region, [key for key, each in known if each is registration])
            if self._retired:
                self._sweep()

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _all(self) -> Iterable[RegionT]: ...

    def _retire(self, region: Shareable, keys: Iterable[Key] | None = None) -> None:
        for key in list(region.registrations) if keys is None else keys:
            if registration := region.registrations.pop(key, None):
                self._retired.append(registration)

    def _sweep(self) -> None:
        for registration in [each for each in self._retired if each.users == 0]:
            registration.withdraw()
            if registration.is_gone():
                registration.close()
                registration.held.clear()
                self._retired.remove(registration)

    def _make_room(self, key: Key, busy: set[Shareable], deadline: Deadline) -> None:
        """Withdraws the idle regions. Their arrays stay valid, and are registered again on use."""
        with self._lock:
            for region in self._all():
                own = region.registrations.get(key)
                if own and own.users == 0 and region not in busy:
                    self._retire(region, [key])
            self._sweep()
            leaving = [each for each in self._retired if each.users == 0]
        for registration in leaving:
            registration.wait_until_gone(deadline)
