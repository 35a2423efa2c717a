"""Places the tensors of a call on the caller's GPU, where the server reads them by CUDA IPC."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING

import grpc

from attnd._deadline import NEVER, Deadline
from attnd._errors import Error
from attnd.regions._gpu_regions import GpuRegions
from attnd.regions._placer import Placement, RegionPlacer
from attnd.transport._runtime import Runtime
from attnd.v1.attention_pb2 import FEATURE_CUDA_IPC, GetServerInfoResponse
from attnd.wire import _cuda_tensors
from attnd.wire._request import WireRequest

if TYPE_CHECKING:
    import torch

_FIRST_POLL_SECONDS = 20e-6
_LONGEST_POLL_SECONDS = 1e-3


class _GpuPlacement(Placement):
    """The tensors of one attempt on a GPU.

    Each attempt has outputs of its own, since an attempt that was given up may still write.
    """

    def __init__(self, request: WireRequest, pool: GpuRegions) -> None:
        super().__init__(request)
        device, tensors = typing.cast("torch.Tensor", request.like).device, self.tensors
        with _cuda_tensors.on(request.stream):
            for name, spec in request.specs.items():
                tensors[name] = _cuda_tensors.dense(request.values[name], spec, device)
            for name, spec in request.outputs.items():
                tensors[name] = _cuda_tensors.empty(spec, device)
        self.places = pool.locate({name: x.data_ptr() for name, x in tensors.items() if x.numel()})


class GpuPlacer(RegionPlacer):
    _FEATURE = FEATURE_CUDA_IPC
    _NO_FEATURE = (
        "cuda_ipc: the server offers this client no CUDA IPC: start it on a GPU with --cuda-ipc "
        "and --region-socket, and call it over loopback or a Unix socket"
    )
    _MEMORY = "the server's regions"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.pool: GpuRegions = GpuRegions()

    def applies_to(self, request: WireRequest) -> bool:
        return request.stream is not None

    async def _place(
        self, requests: Sequence[WireRequest], offer: GetServerInfoResponse
    ) -> Sequence[Placement]:
        return [_GpuPlacement(request, self.pool) for request in requests]

    async def _fill(self, placements: Sequence[Placement], deadline: Deadline) -> None:
        """Waits for the stream, whose work writes the inputs and may use the outputs' memory."""
        for placement in placements:
            if (stream := placement.request.stream) is not None and not stream.query():
                await self._wait(stream.record_event(), deadline)

    async def _wait(self, event: torch.cuda.Event, deadline: Deadline) -> None:
        if deadline == NEVER:
            await self._runtime.compute(event.synchronize)
            return
        seconds = _FIRST_POLL_SECONDS
        while not event.query():
            if not deadline.allows(0):
                message = "the timeout passed behind earlier work on the CUDA stream"
                raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, message)
            await self._runtime.sleep(seconds)
            seconds = min(1.5 * seconds, _LONGEST_POLL_SECONDS)
