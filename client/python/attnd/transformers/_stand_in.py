"""Tensors that have a shape and no data.

A model hands its mask, and what its cache returns, to the attention function as tensors, and may
look at them on the way. A stand-in passes through whatever leaves a tensor alone, and learns of
everything else.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.utils import _pytree


class StandIn(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # Results are plain tensors.

    @classmethod
    def shaped(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Self:
        tensor: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        return tensor

    def materialize(self) -> torch.Tensor:
        """Returns the data, for an operator that needs it."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        # Inference mode sends the likes of to() and contiguous() here, even if they do nothing.
        result = operator.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        with torch.overrides.enable_reentrant_dispatch():  # Building a mask may need torch.vmap.
            args, kwargs = _pytree.tree_map_only(StandIn, lambda x: x.materialize(), (args, kwargs))
        return operator(*args, **(kwargs or {}))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)})"
