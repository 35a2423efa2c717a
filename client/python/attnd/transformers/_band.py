"""Reads a mask's rule off the function that transformers built for it.

transformers composes a mask from small closures. Knowing each by its maker is exact, and takes no
time or memory that grows with the length. Any other function is not a band.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

_COMPILER_READS_CLOSURES = torch.__version__ >= "2.14"  # It compares as a version.


@dataclass
class Band:
    """A query at p sees the keys of its own sequence from p - left to p + right."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    sequence_ids: torch.Tensor | None = None  # [batch, length], where rows are packed.

    def options(self) -> dict[str, Any]:
        return dict(causal=self.causal, window=(self.left, self.right))


def find_band(function: Any) -> Band | None:
    band, remapped, pending = Band(), False, [function]
    while pending:
        function = pending.pop()
        if function is masking_utils.causal_mask_function:
            band.causal = True
        elif function is masking_utils.bidirectional_mask_function:
            pass
        elif cells := made_by("and_masks", function):
            pending += cells["mask_functions"]
        elif band.left is None and (cells := made_by("sliding_window_overlay", function)):
            band.left = cells["sliding_window"] - 1
        elif band.left is None and (
            cells := made_by("sliding_window_bidirectional_overlay", function)
        ):
            band.left = band.right = cells["sliding_window"]
        elif band.sequence_ids is None and (
            cells := made_by("packed_sequence_mask_function", function)
        ):
            band.sequence_ids = cells["packed_sequence_mask"]
        elif cells := made_by("remap_positions_for_packed_sequence", function):
            pending.append(cells["mask_function"])
            remapped = True  # A shift of each packed sequence, which a band doesn't notice.
        else:
            return None
    if (band.left or 0) < 0 or (remapped and band.sequence_ids is None):
        return None
    return band


def made_by(factory: str, function: Any) -> dict[str, Any] | None:
    """Returns the variables that `function` closes over, if masking_utils' `factory` made it."""
    if not _COMPILER_READS_CLOSURES and torch.compiler.is_dynamo_compiling():
        return None
    made_here = getattr(function, "__module__", None) == masking_utils.__name__
    if made_here and function.__qualname__.startswith(f"{factory}.<locals>."):
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        return dict(zip(function.__code__.co_freevars, values, strict=True))
    return None
