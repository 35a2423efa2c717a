"""A caller's GPU for the tests of CUDA IPC: the real one, or one that is made of host memory."""

import collections
import contextlib
import itertools
import threading

from attnd.regions import _cuda_driver, _gpu_placer, _gpu_regions
from attnd.regions._region import Region
from attnd.v1 import attention_pb2, region_pb2
from attnd.wire import _cuda_tensors, _tensors
from oracle import torch

SEGMENT_BYTES = 2 << 20


class RealGpu:
    device = "cuda"
    flags = ("--cuda-ipc", "--max-queue-bytes", "256MiB", "--cache-bytes", "64MiB")

    def put(self, tensor):
        return tensor.cuda()

    def holds(self, tensor):
        return tensor.is_cuda

    def empty_cache(self):
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def side_stream(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()

    def later(self, work, seconds=0.2):
        """Queues `work` on the current stream, behind a kernel that takes about so long."""
        torch.cuda._sleep(int(seconds * 2e9))
        work()

    def is_busy(self):
        return not torch.cuda.current_stream().query()


class _Stream:
    def __init__(self):
        self.timers = []

    def query(self):
        return not any(timer.is_alive() for timer in self.timers)

    def record_event(self):
        return self

    def synchronize(self):
        for timer in self.timers:
            timer.join()


class FakeGpu:
    """Its segments are memfds, which a real server on the CPU takes in place of IPC handles.

    That leaves out CUDA's own calls, and tests the rest of the client.
    """

    device = "cpu"
    flags = ()

    def __init__(self, monkeypatch):
        self._segments = {}  # By buffer id.
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._streams = collections.deque([_Stream()])

        def share(allocation, path, deadline):
            return self._segments[self._buffer_id(allocation.address)].share(path, deadline)

        for owner, name, value in [
            (_gpu_placer.GpuPlacer, "_FEATURE", attention_pb2.FEATURE_SHARED_REGIONS),
            (_cuda_driver, "buffer_id", self._buffer_id),
            (_cuda_driver, "export", self._export),
            (_gpu_regions.Allocation, "share", share),
            (_cuda_tensors, "empty", self._empty),
            (_cuda_tensors, "on", lambda _: contextlib.nullcontext()),
            (_cuda_tensors, "stream_of", lambda x: self._streams[-1] if self.holds(x) else None),
        ]:
            monkeypatch.setattr(owner, name, value)

    def put(self, tensor):
        name = {torch.bool: "mask", torch.int32: "key_ranges"}.get(tensor.dtype, "q")
        return self._empty(_tensors.spec_of(name, tensor)).copy_(tensor)

    def holds(self, tensor):
        if not isinstance(tensor, torch.Tensor):
            return False
        return not tensor.numel() or self._buffer_id(tensor.data_ptr()) is not None

    def empty_cache(self):
        with self._lock:
            self._segments = {key: x for key, x in self._segments.items() if not x.is_empty()}

    @contextlib.contextmanager
    def side_stream(self):
        self._streams.append(_Stream())
        yield
        self._streams.pop().synchronize()

    def later(self, work, seconds=0.2):
        self._streams[-1].timers.append(timer := threading.Timer(seconds, work))
        timer.start()

    def is_busy(self):
        return not self._streams[-1].query()

    def _empty(self, spec, device=None):
        with self._lock:
            blocks = (segment.take(spec.nbytes) for segment in self._segments.values())
            if (block := next((each for each in blocks if each is not None), None)) is None:
                segment = Region(-(-max(spec.nbytes, 1) // SEGMENT_BYTES) * SEGMENT_BYTES)
                self._segments = self._segments | {next(self._ids): segment}
                block = segment.take(spec.nbytes)
        return _tensors.of_kind(_tensors.HostTensor.within(block, *spec), torch.float32)

    def _buffer_id(self, address):
        segments = self._segments.items()
        return next((key for key, x in segments if 0 <= address - x.address < x.size), None)

    def _export(self, name, address):
        segment = self._segments[buffer_id := self._buffer_id(address)]
        return _cuda_driver.Export(
            buffer_id, segment.address, segment.size, region_pb2.CudaAllocation()
        )
