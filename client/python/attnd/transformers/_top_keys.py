"""Lets the keys that a model's indexer picks, as DeepSeek-V3.2's does, go as key_indices.

Such a model turns its picks into a dense mask with a function of transformers. For attnd, that
function returns a stand-in instead, which builds the mask only for a model that reads it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from attnd.torch._library import is_traced
from attnd.transformers._stand_in import StandIn

BUILDER = "build_attention_mask_from_topk"


class TopKeys(StandIn):
    """Looks to a model like the additive mask of [batch, 1, q_len, kv_len] that shows the picks.

    Attributes:
        additive: Set once the model has read the mask. From then on nothing else counts.
    """

    additive: torch.Tensor | None = None
    _picks: torch.Tensor  # [batch, q_len, n]
    _build: Callable[[], torch.Tensor]

    def materialize(self) -> torch.Tensor:
        if self.additive is None:
            self.additive = self._build()
        return self.additive

    def key_indices(self) -> torch.Tensor:
        """Returns the indices that mean what the mask would: a pick counts once, if it is a key."""
        picks = self._picks.sort(-1).values
        is_new = torch.diff(picks, prepend=picks[..., :1] - 1) != 0
        counts = is_new & (picks >= 0) & (picks < self.shape[3])
        return torch.where(counts, picks, -1).to(torch.int32)[:, :, None]


@functools.cache
def deferring(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps transformers' BUILDER."""
    signature = inspect.signature(build)
    if list(signature.parameters) != ["config", "topk_indices", "query_states", "kv_length"]:
        return build

    @functools.wraps(build)
    def deferred(config: Any, topk_indices: Any, query_states: Any, kv_length: int) -> Any:
        is_ours = config._attn_implementation == "attnd" and not is_traced()
        if not is_ours or topk_indices.ndim != 3 or topk_indices.numel() == 0:
            return build(config, topk_indices, query_states, kv_length)
        shape = (len(topk_indices), 1, topk_indices.shape[1], kv_length)
        mask = TopKeys.shaped(shape, query_states.dtype, topk_indices.device)
        mask._picks = topk_indices
        mask._build = functools.partial(build, config, topk_indices, query_states, kv_length)
        return mask

    return deferred
