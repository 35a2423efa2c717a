"""Plans a layer's request without reading a value from the GPU, for attnd.Local.

A recorded pass has its padding, and a static cache's length, in tensors on the GPU. A request to
a server reads them, and so sends less. Here they become a mask and key ranges, which stay there.
"""

from typing import Any

import torch

from attnd.local._memory import is_capturing, is_on_gpu, refuse_capture
from attnd.torch._masks import mask_options
from attnd.transformers._packing import Packing
from attnd.transformers._ranges import runs_of
from attnd.transformers._scoring import Scoring


def suits(scoring: Scoring, packing: Packing) -> bool:
    """Whether options() should plan the request. If not, the caller may read what it needs."""
    position_ids, q_ends, k_ends = packing
    if q_ends is not None or k_ends is not None:
        if is_on_gpu(q_ends) or is_on_gpu(k_ends):
            refuse_capture("cu_seq_lens_q", "a tensor on the GPU", "one on the CPU")
        if any(map(is_on_gpu, (scoring.keys, scoring.q_offset, scoring.band.sequence_ids))):
            got = "one beside an attention_mask or a static cache"
            refuse_capture("cu_seq_lens_q", got, "only position_ids there")
        return False
    if scoring.pattern is not None:
        if scoring.pattern.ndim == 4:
            refuse_capture("key_indices", "a tensor", "none: the host has to see any bad index")
        return False
    if position_ids is not None or scoring.band.sequence_ids is not None:
        return is_capturing()  # A ragged request is quicker than ranges, and worth a wait.
    return isinstance(scoring.q_offset, torch.Tensor) or is_on_gpu(scoring.keys)


def options(
    scoring: Scoring, bias: torch.Tensor | None, packing: Packing, q: torch.Tensor, kv_len: int
) -> dict[str, Any]:
    """Returns the options of a request for all of q, k and v."""
    batch, q_len = q.shape[:2]
    band, offset = scoring.band, scoring.q_offset
    if bias is not None:
        scoring.add_bias(bias)
    chosen: dict[str, Any] = {} if scoring.bias is None else dict(bias=scoring.bias)
    if scoring.dense is not None:
        chosen |= mask_options(scoring.dense, unread=True)
    elif scoring.keys is not None:
        chosen["mask"] = scoring.keys[:, None, None]

    firsts, ends = [], []
    if isinstance(offset, torch.Tensor):
        positions = torch.arange(q_len, device=q.device) + offset
        if band.left is not None:
            firsts.append(positions - band.left)
        if (right := 0 if band.causal else band.right) is not None:
            ends.append(positions + right + 1)
    else:
        chosen |= band.options() | dict(q_offset=offset)

    ids, position_ids = band.sequence_ids, packing.position_ids
    is_cross_attention = kv_len != q_len and not band.causal and scoring.dense is None
    if ids is None and position_ids is not None and not is_cross_attention:
        ids = (position_ids == position_ids.min()).cumsum(1)
    if ids is not None:
        first, end = runs_of(ids)
        firsts.append(torch.where(first > 0, first + offset, 0))  # The first goes on from a cache.
        ends.append(end + offset)

    if firsts or ends:
        ranges = q.new_zeros((batch, q_len, 2), dtype=torch.int32)
        ranges[..., 1].fill_(kv_len)
        for first in firsts:
            ranges[..., 0] = torch.maximum(ranges[..., 0], first)
        for end in ends:
            ranges[..., 1] = torch.minimum(ranges[..., 1], end)
        chosen["key_ranges"] = ranges
    return chosen
