"""Where the tensors of one request lie in shared regions. Nothing here touches the network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from attnd import _reply, _roles
from attnd._errors import closed
from attnd._memory import Bytes
from attnd._region import Region
from attnd._region_pool import RegionPool
from attnd._registration import Registration
from attnd._reply import Reply
from attnd._request import Request
from attnd._tensors import HostTensor
from attnd.v1.attention_pb2 import AttendResponse
from attnd.v1.cache_pb2 import CacheAccess

_LEAST_KEPT_BYTES = 1 << 20  # Smaller outputs are copied, so that they don't keep a region.


class Placement:
    """Give assign() a block for each of sizes(), make the copies(), and set `registrations`."""

    def __init__(self, request: Request, pool: RegionPool) -> None:
        self.registrations: Mapping[Region, Registration] = {}
        self._request = request
        self._pool = pool
        self._tensors: dict[str, HostTensor] = {}
        self._places: dict[str, tuple[Region, int]] = {}
        self._wanting = dict(request.outputs)
        for name, tensor in request.inputs.items():
            if tensor.bits.size and (place := pool.locate(tensor.bits)):
                self._tensors[name], self._places[name] = tensor, place
            else:
                self._wanting[name] = request.specs[name]

    def sizes(self) -> list[int]:
        return [spec.nbytes for spec in self._wanting.values()]

    def assign(self, blocks: Iterator[Bytes]) -> None:
        for (name, (dtype, shape)), block in zip(self._wanting.items(), blocks, strict=False):
            if (place := self._pool.locate(block)) is None:
                raise closed()
            self._tensors[name], self._places[name] = HostTensor.within(block, dtype, shape), place

    def regions(self) -> list[Region]:
        return [region for region, _ in self._places.values()]

    def arrays(self) -> list[HostTensor]:
        """All that the server may read or write."""
        return list(self._tensors.values())

    def copies(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Each input that lies elsewhere, and its place."""
        inputs = self._request.inputs.items()
        return [(x.bits, self._tensors[name].bits) for name, x in inputs if name in self._wanting]

    def message(self, access: CacheAccess | None = None) -> bytes:
        message = self._request.header(access)
        for name, (region, offset) in self._places.items():
            if name in self._request.inputs:
                place = _roles.input_of(message, name).region
            else:
                place = _roles.output_region(message, name)
            place.region_id, place.offset = self.registrations[region].id, offset
        return message.SerializeToString()

    def read(self, response: AttendResponse) -> Reply:
        outputs = {name: self._tensors[name] for name in self._request.outputs}
        if max(x.bits.nbytes for x in outputs.values()) < _LEAST_KEPT_BYTES:
            outputs = {name: HostTensor(x.dtype, x.bits.copy()) for name, x in outputs.items()}
        return _reply.read_in_place(self._request, response, outputs)
