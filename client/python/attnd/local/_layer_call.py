"""The forward call that a model's layers repeat on tensors of one layout.

A model's token waits for the host, and each token has a new length. So both planning this call and
running it take as little Python as they can. The library checks the plan.
"""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from attnd.local import _library
from attnd.local._form import dense_strides, listed_options
from attnd.wire import _options

_FLOAT_BYTES = 4


class LayerCall:
    """Takes PyTorch's q, k and v as [batch, heads, length, d]. Sinks in float32 may follow them.

    All must lie on one device, and none may be a negated view.
    """

    def __init__(
        self, device: _library.Device, tensors: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        q, k, v, *sinks = tensors
        batch, heads, q_len, _ = q.shape
        self._shape = batch, q_len, heads, v.shape[3]
        described = {"q": _tokens_first(q), "k": _tokens_first(k), "v": _tokens_first(v)}
        if sinks:
            described["sinks"] = _dense("float32", sinks[0].shape)
        described["out"] = _dense(described["q"].dtype, self._shape)
        described["lse"] = _dense("float32", self._shape[:3])
        listed = _listed(tuple(options.items()), heads, k.shape[1])
        self._plan = _library.Plan(device, described, listed)
        self._lse_bytes = _FLOAT_BYTES * math.prod(self._shape[:3])
        self._gpu = q.device.index if q.is_cuda else None
        self._torch = sys.modules["torch"]

    def run(self, tensors: Sequence[Any]) -> Any:
        """Returns out as [batch, length, heads, dv].

        It returns None, and runs nothing, if a tensor is misaligned or another GPU is current.
        """
        core, plan, gpu = self._torch._C, self._plan, self._gpu
        out = tensors[0].new_empty(self._shape)
        size = self._lse_bytes + plan.scratch_bytes
        if gpu is None:
            memory = out.new_empty(size, dtype=self._torch.uint8)
            stream, lse = 0, memory.data_ptr()
        elif core._cuda_getDevice() == gpu:
            # PyTorch's allocator lends bare memory in a fraction of the time that a tensor takes.
            stream = core._cuda_getCurrentRawStream(gpu)
            lse = core._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        else:
            return None
        try:
            data = plan.pack(*map(core.TensorBase.data_ptr, tensors), out.data_ptr(), lse)
            has_run = plan.run(data, lse + self._lse_bytes, plan.scratch_bytes, stream, 0)
        finally:
            if gpu is None:
                # torch.compile would free these at their last use, which is before the run.
                del memory, tensors
            else:
                core._cuda_cudaCachingAllocator_raw_delete(lse)
        return out if has_run else None


@functools.lru_cache(64)
def _listed(
    options: tuple[tuple[str, Any], ...], heads: int, kv_heads: int
) -> dict[str, Sequence[float]]:
    return listed_options(_options.encode(dict(options), heads, kv_heads))


def _tokens_first(tensor: Any) -> _library.Tensor:
    (batch, heads, length, d), (across, head, token, column) = tensor.shape, tensor.stride()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _library.Tensor(dtype, (batch, length, heads, d), (across, token, head, column))


def _dense(dtype: str, shape: Sequence[int]) -> _library.Tensor:
    return _library.Tensor(dtype, shape, dense_strides(shape))
