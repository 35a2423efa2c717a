"""Finds the sequences in rows that hold several, so that none of them sees another."""

import dataclasses
from typing import Any, NamedTuple

import torch

from attnd.torch._calls import unsupported
from attnd.torch._library import is_recorded
from attnd.transformers._mask import EagerMask, Mask
from attnd.transformers._ranges import runs_of
from attnd.transformers._scoring import Scoring


class Packing(NamedTuple):
    """What a model says of its sequences, besides its mask."""

    position_ids: torch.Tensor | None = None  # Only where a restart of them starts a sequence.
    cu_seq_lens_q: torch.Tensor | None = None
    cu_seq_lens_k: torch.Tensor | None = None


def restarting(position_ids: object, mask: object, batch: int, q_len: int) -> torch.Tensor | None:
    """Returns position_ids where transformers' flash_attention_2 would pack by them.

    That is in a batch of one row that has no padding. transformers' own masks pack only a pass
    without a cache or an attention_mask.
    """
    if batch != 1 or q_len < 2:
        return None
    if not isinstance(position_ids, torch.Tensor) or position_ids.shape != (1, q_len):
        return None
    if not isinstance(mask, Mask):
        return position_ids if mask is None else None
    if not is_recorded() and isinstance(mask, EagerMask):  # Only padding gives it keys.
        return mask.on_host(position_ids) if mask.keys is None else None
    if mask.keys is None:
        return position_ids
    rising = torch.arange(q_len, device=position_ids.device)
    return torch.where(mask.keys.all().to(position_ids.device), position_ids, rising)


def complete(
    scoring: Scoring, bias: torch.Tensor | None, packing: Packing, kv_len: int
) -> dict[str, Any]:
    """Adds the packing and the bias to `scoring`. Returns a ragged request's options, or none."""
    position_ids, q_ends, k_ends = packing
    unpacked = q_ends is None and k_ends is None and scoring.band.sequence_ids is None
    if unpacked and position_ids is not None:
        _pack_at_restarts(scoring, position_ids, kv_len)
    if bias is not None:
        scoring.add_bias(bias)
    return _ragged_options(scoring, q_ends, k_ends)


def _pack_at_restarts(scoring: Scoring, position_ids: torch.Tensor, kv_len: int) -> None:
    """Starts a sequence at each return of `position_ids` to their least value."""
    q_len = position_ids.shape[1]
    starts = (position_ids == position_ids.min()).cpu()
    if not starts[0, 1:].any():
        return
    ids = starts.cumsum(1)
    # A static cache returns all its slots, but a causal first pass sees only its own keys.
    sees_other_keys = kv_len != q_len and not (scoring.band.causal and scoring.q_offset == 0)
    if sees_other_keys:
        # Without any of these it is cross-attention.
        if scoring.band.causal or scoring.dense is not None or scoring.pattern is not None:
            got = "a restart, in a pass that also attends to a cache"
            raise unsupported("position_ids", got, "packed sequences only in the first pass")
    elif (pattern := scoring.pattern) is not None:
        first, end = (x[..., None].to(pattern) for x in runs_of(ids))
        if pattern.ndim == 4:
            is_own = (first[..., None] <= pattern) & (pattern < end[..., None])
            scoring.pattern = torch.where(is_own, pattern, -1)
        else:
            scoring.pattern = pattern.clamp(first, end)
    elif scoring.dense is None:
        scoring.band = dataclasses.replace(scoring.band, sequence_ids=ids)
    else:
        together = (ids == ids.T).to(scoring.dense.device)
        hidden = False if scoring.dense.dtype == torch.bool else -torch.inf
        scoring.dense = torch.where(together, scoring.dense, hidden)


def _ragged_options(
    scoring: Scoring, q_ends: torch.Tensor | None, k_ends: torch.Tensor | None
) -> dict[str, Any]:
    """Returns the options of one ragged request over all rows, if rows hold several sequences."""
    if q_ends is None and k_ends is None:
        if (ids := scoring.band.sequence_ids) is None:
            return {}
        starts = torch.diff(ids, prepend=ids[:, :1] - 1).flatten().nonzero()[:, 0]
        q_ends = k_ends = torch.cat([starts, starts.new_tensor([ids.numel()])])
    if any(x is not None for x in (scoring.keys, scoring.dense, scoring.pattern, scoring.bias)):
        got = "padding, a dense mask, a sparse pattern or a position bias"
        raise unsupported("packed sequences", got, "only a causal mask or a window")
    return dict(cu_seqlens_q=q_ends, cu_seqlens_k=k_ends)
