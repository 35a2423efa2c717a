"""Places the tensors of a call in regions. Subclasses do so in host memory, or on a GPU."""

import abc
import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, ClassVar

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
from attnd.wire._request import Access, WireRequest

_Code = grpc.StatusCode
# Only the server gives these, and only once it has let go of the regions.
_ANSWERS = (_Code.INVALID_ARGUMENT, _Code.NOT_FOUND, _Code.UNAUTHENTICATED)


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

    def message(self, access: Access = None) -> bytes:
        message = self.request.header(access)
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
    """The memory of one attempt at a call.

    Attributes:
        placements: One for each request.
        offer: What the server has said of itself.
        is_stale: Whether the server has said that it doesn't know a region.
    """

    def __init__(self, placements: Sequence[Placement], offer: GetServerInfoResponse) -> None:
        self.placements = placements
        self.offer = offer
        self.is_stale = False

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

    @contextlib.asynccontextmanager
    async def place(
        self, link: Link, requests: Sequence[WireRequest], deadline: Deadline
    ) -> AsyncIterator[PlacedAttempt]:
        """Holds the places for one attempt. If it raises NoRoomError, nothing has been sent."""
        offer = await self.offer(link, deadline)
        for request in requests:
            if refusal := request.refusal_by(offer):
                self._offers.pop(link, None)  # The server may be replaced by a later one.
                raise refusal
        placed = PlacedAttempt(await self._place(requests, offer), offer)
        borrowed: dict[Shareable, Registration] = {}
        may_be_in_use = False
        try:
            await self._borrow(link, offer, placed, borrowed, deadline)
            await self._fill(placed.placements, deadline)
            for placement in placed.placements:
                placement.registrations = borrowed
            may_be_in_use = True
            yield placed
            may_be_in_use = False
        except CallError as error:
            may_be_in_use &= error.code not in _ANSWERS and error.retry_after is None
            raise placed.check_regions(error) from None
        finally:
            tensors = [each.tensors for each in placed.placements]
            self.pool.give_back(borrowed, tensors if may_be_in_use or placed.is_stale else None)

    @abc.abstractmethod
    async def _place(
        self, requests: Sequence[WireRequest], offer: GetServerInfoResponse
    ) -> Sequence[Placement]: ...

    @abc.abstractmethod
    async def _fill(self, placements: Sequence[Placement], deadline: Deadline) -> None:
        """Returns once the inputs are in their places, and nothing else uses the outputs'."""

    async def _borrow(
        self,
        link: Link,
        offer: GetServerInfoResponse,
        placed: PlacedAttempt,
        into: dict[Shareable, Registration],
        deadline: Deadline,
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
            into[region] = registration
