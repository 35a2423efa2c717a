"""The operator behind FlashAttention's functions that have a backward pass."""

from typing import Any

import torch

from attnd.local._memory import refuse_capture
from attnd.torch import _operator, _pages
from attnd.torch._request import Request, packed_rows, read_ends

KEYWORDS = ["bool causal=False", "SymInt window_left=-1", "SymInt window_right=-1"]


def to_options(
    alibi_slopes: torch.Tensor | None, window_left: int = -1, window_right: int = -1, **others: Any
) -> dict[str, Any]:
    """Turns an operator's keywords into attnd's options. Any negative side is unbounded."""
    window = tuple(None if side < 0 else side for side in (window_left, window_right))
    return dict(others, window=window, alibi_slopes=alibi_slopes)


def plan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    alibi_slopes: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    *,
    stays_on_gpu: bool,
    **keywords: Any,
) -> Request:
    options = to_options(alibi_slopes, **keywords)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return Request(options)
    queries, options["cu_seqlens_q"] = packed_rows("cu_seqlens_q", cu_seqlens_q, len(q))
    if block_table is None:
        keys, options["cu_seqlens_k"] = packed_rows("cu_seqlens_k", cu_seqlens_k, len(k))
    else:
        refuse_capture("block_table", "a tensor", "none: the host reads it")
        ends = torch.tensor(read_ends("cu_seqlens_k", cu_seqlens_k, None), device="cpu")
        lengths = ends.diff()
        keys = _pages.find("block_table", block_table, k.shape, torch.zeros_like(lengths), lengths)
        options["cu_seqlens_k"] = ends - ends[0]
    return Request(options, queries, keys)


ATTENTION = _operator.Attention(
    "flash_attention",
    plan,
    ["q", "k", "v", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "block_table"],
    KEYWORDS,
    read_by_host=["cu_seqlens_q"],
)
