"""Places the tensors of a call in regions. Subclasses do so in host memory, or on a GPU."""

import abc
import functools
import itertools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import grpc

from attnd._deadline import Deadline
from attnd._errors import Error
from attnd.regions._registration import NoRoomError, Registration
from attnd.regions._registry import Registry, Shareable
from attnd.transport._call_error import CallError
from attnd.transport._link import Link
from attnd.transport._runtime import Runtime
from attnd.v1.attention_pb2 import AttendResponse, Feature, GetServerInfoResponse
from attnd.wire import _reply, _roles
from attnd.wire._reply import Reply
from attnd.wire._request import WireRequest

_Code = grpc.StatusCode
# Only the server gives these, and only once it has let go of the regions.
_ANSWERS = (_Code.INVALID_ARGUMENT, _Code.NOT_FOUND, _Code.UNAUTHENTICATED)
_MOST_MESSAGES = 64  # For each form.


class Placement:
    """Where the tensors of one request lie. Nothing here touches the network.

    Attributes:
        tensors: All that the server may read or write, by name.
        places: The region and the offset of each. An empty one needs none.
    """

    def __init__(self, request: WireRequest) -> None:
        self.request = request
        self.tensors: dict[str, Any] = {}
        self.places: dict[str, tuple[Shareable, int]] = {}
        self.registrations: Mapping[Shareable, Registration] = {}

    def message(self) -> bytes:
        """Returns the request, without a cache. A model's tensors come to the same places again."""
        known, registrations = self.request.region_messages, self.registrations
        key = tuple([(name, registrations[x].id, at) for name, (x, at) in self.places.items()])
        if (message := known.get(key)) is None:
            if len(known) >= _MOST_MESSAGES:
                known.clear()
            known[key] = message = self._encode()
        return message

    def _encode(self) -> bytes:
        message = self.request.header(None)
        for name in self.request.specs.keys() - self.places.keys():
            _roles.input_of(message, name).data = b""
        for name, (region, offset) in self.places.items():
            if name in self.request.specs:
                place = _roles.input_of(message, name).region
            else:
                place = _roles.output_region(message, name)
            place.region_id, place.offset = self.registrations[region].id, offset
        return message.SerializeToString()

    def read(self, response: AttendResponse) -> Reply:
        outputs = {name: self.tensors[name] for name in self.request.outputs}
        if not _reply.has_only_failures(response):
            _reply.check_announced(self.request, response)
        return _reply.reply_of(self._results(outputs), response)

    def _results(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Returns what the caller gets of the outputs. By default they stay where they lie."""
        return outputs


class PlacedAttempt:
    """The memory of one attempt at a call. The server may use it until the end of a `with`.

    Attributes:
        placements: One for each request.
        offer: What the server has said of itself.
        borrowed: The registrations that the placements name.
        is_stale: Whether the server has said that it doesn't know a region.
    """

    def __init__(
        self, pool: Registry[Any], placements: Sequence[Placement], offer: GetServerInfoResponse
    ) -> None:
        self._pool = pool
        self.placements = placements
        self.offer = offer
        self.borrowed: dict[Shareable, Registration] = {}
        self.is_stale = False
        for placement in placements:
            placement.registrations = self.borrowed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        may_be_in_use, failure = error is not None, None
        if isinstance(error, CallError):
            may_be_in_use = error.code not in _ANSWERS and error.retry_after is None
            failure = self.check_regions(error)
        held = [x.tensors for x in self.placements] if may_be_in_use or self.is_stale else None
        self._pool.give_back(self.borrowed, held)
        if failure and failure is not error:
            raise failure from None

    def check_regions(self, error: CallError) -> CallError:
        """Makes an unknown region, as after a restart, worth another attempt."""
        if error.reason != "REGION_NOT_FOUND":
            return error
        self.is_stale = True
        return CallError(_Code.UNAVAILABLE, error.message, info=error.info)


class RegionPlacer(abc.ABC):
    """Finds each tensor of an attempt a place in a region that the server knows."""

    _FEATURE: ClassVar[Feature]
    _NO_FEATURE: ClassVar[str]  # What to say of a server that lacks it.
    _MEMORY: ClassVar[str]  # Its name in a warning.

    pool: Registry[Any]

    def __init__(self, runtime: Runtime) -> None:
        self.calls = itertools.count()  # Counts the stateless calls.
        self._runtime = runtime
        self._offers = weakref.WeakKeyDictionary[Link, GetServerInfoResponse]()

    @abc.abstractmethod
    def applies_to(self, request: WireRequest) -> bool: ...

    def pays_for(self, request: WireRequest) -> bool:
        """Whether this placer applies to the request, and is quicker than the wire."""
        return self.applies_to(request)

    def check_offer(self, info: GetServerInfoResponse) -> None:
        if self._FEATURE not in info.features:
            raise Error(_Code.UNIMPLEMENTED, self._NO_FEATURE)

    def warn_of_no_room(self, error: NoRoomError) -> None:
        cause = str(error).partition(":")[0]  # Without its figures, so that it is shown once.
        message = f"attnd: no room in {self._MEMORY} ({cause}), so a call goes over the wire"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    async def offer(self, link: Link, deadline: Deadline) -> GetServerInfoResponse:
        if (info := self._offers.get(link)) is None:
            reply = await link.call("GetServerInfo", b"", deadline)
            self.check_offer(info := _reply.parse(GetServerInfoResponse, reply))
            self._offers[link] = info
        return info

    async def place(
        self, link: Link, requests: Sequence[WireRequest], deadline: Deadline
    ) -> PlacedAttempt:
        """Takes the places for one attempt, for use as `with await placer.place(...):`.

        If it raises NoRoomError, nothing has been sent.
        """
        offer = self._offers.get(link) or await self.offer(link, deadline)
        for request in requests:
            if refusal := request.refusal_by(offer):
                self._offers.pop(link, None)  # The server may be replaced by a later one.
                raise refusal
        placed = PlacedAttempt(self.pool, await self._place(requests, offer), offer)
        try:
            await self._borrow(link, offer, placed, deadline)
            await self._fill(placed.placements, deadline)
        except BaseException:
            self.pool.give_back(placed.borrowed)
            raise
        return placed

    @abc.abstractmethod
    async def _place(
        self, requests: Sequence[WireRequest], offer: GetServerInfoResponse
    ) -> Sequence[Placement]: ...

    @abc.abstractmethod
    async def _fill(self, placements: Sequence[Placement], deadline: Deadline) -> None:
        """Returns once the inputs are in their places, and nothing else uses the outputs'."""

    async def _borrow(
        self, link: Link, offer: GetServerInfoResponse, placed: PlacedAttempt, deadline: Deadline
    ) -> None:
        regions = {region for each in placed.placements for region, _ in each.places.values()}
        key = offer.region_socket, link.credentials.token
        for region in regions:
            if (registration := self.pool.borrow(region, key)) is None:
                self._offers.pop(link, None)  # The server may have restarted with other flags.
                key = (await self.offer(link, deadline)).region_socket, link.credentials.token
                register = functools.partial(self.pool.register, region, key, deadline, regions)
                await self._runtime.compute(register)
                if (registration := self.pool.borrow(region, key)) is None:
                    raise NoRoomError("other calls took the room")
            placed.borrowed[region] = registration
