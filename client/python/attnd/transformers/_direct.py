"""Hands a layer that has only a band straight to attnd.Local, where no gradient is needed.

The request is the one that the operator would make, in less than half of the host's time.
"""

from typing import Any

import torch

from attnd import Local
from attnd.torch._default_client import chosen_client
from attnd.torch._library import are_plain
from attnd.transformers import _operator
from attnd.transformers._mask import Mask

_PLAIN = frozenset({float, type(None)})


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Mask,
    scores: tuple[int, int, int, int],
    options: dict[str, Any],
) -> torch.Tensor | None:
    """Takes [batch, heads, length, d]. Returns None if the call needs the operator."""
    client, band = _operator.registered_client or chosen_client(), mask.band
    batch, _, q_len, kv_len = scores
    if (
        not isinstance(client, Local)
        or band is None
        or not (band.sequence_ids is mask.keys is mask.additive is None)
        or mask.sizes != (batch, 1, q_len, kv_len)
        or mask.q_offset != kv_len - q_len
        or not _PLAIN.issuperset(map(type, options.values()))
        or query.itemsize == 1  # The operator refuses FP8.
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or not are_plain((query, key, value))
    ):
        return None
    return client._attend_for_model(query, key, value, band.options() | options)
