"""The operators' rule for torch.vmap: one larger batch where possible, or else a call for each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnd.torch import _library


def register(
    operator: Any,
    shapes: Callable[..., Sequence[torch.Tensor]],
    foldable: Sequence[bool] = (),
    batched_results: int = 2,
) -> None:
    """Registers the rule for an operator whose positional arguments are all tensors or None.

    Args:
        operator: It returns a tuple of tensors.
        shapes: Returns its empty results.
        foldable: For each tensor, whether its first axis is the batch or broadcasts to it. If a
            call has only such tensors, the mapped axis joins the batch.
        batched_results: How many of the first results have the batch as their first axis. The
            others must be empty in a call that can be folded.
    """

    def rule(size: int, in_dims: Sequence[int | None], *tensors: Any, **keywords: Any) -> Any:
        mapped = [_mapped_first(x, dim, size) for x, dim in zip(tensors, in_dims, strict=True)]
        if size == 0:
            example = (None if x is None else x.new_empty(x.shape[1:]) for x in mapped)
            results = [x.new_empty((0, *x.shape)) for x in shapes(*example, **keywords)]
        # A bias that the calls share would get the sum of their gradients.
        elif foldable and _can_fold(mapped, foldable) and not keywords.get("bias_gradient"):
            batch = mapped[0].shape[1]
            folded = (_fold(x, dim, batch) for x, dim in zip(mapped, in_dims, strict=True))
            results = [
                x.unflatten(0, (size, batch)) if i < batched_results else x.new_empty((size, 0))
                for i, x in enumerate(operator(*folded, **keywords))
            ]
        else:
            calls = ((None if x is None else x[i] for x in mapped) for i in range(size))
            each = [operator(*call, **keywords) for call in calls]
            results = [torch.stack(parts) for parts in zip(*each, strict=True)]
        return tuple(results)

    _library.register_vmap(operator, rule)


def _mapped_first(tensor: torch.Tensor | None, dim: int | None, size: int) -> Any:
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _can_fold(mapped: Sequence[Any], foldable: Sequence[bool]) -> bool:
    return all(x is None or can for x, can in zip(mapped, foldable, strict=False))


def _fold(mapped: torch.Tensor | None, dim: int | None, batch: int) -> torch.Tensor | None:
    if mapped is None:
        return None
    if dim is None and mapped.shape[1] != batch:  # It broadcasts to the larger batch too.
        return mapped[0]
    return mapped.expand(-1, batch, *mapped.shape[2:]).flatten(0, 1)
