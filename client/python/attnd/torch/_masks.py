"""Replaces a dense mask by cheaper options, where they mean exactly the same.

Most masks are a band less some padded keys. As options they take no bytes, and the server skips the
tiles outside the band.
"""

import math
from typing import Any

import torch

from attnd.wire._tensors import unbroadcast


def mask_options(
    mask: torch.Tensor, *, is_causal: bool = False, unread: bool = False
) -> dict[str, Any]:
    """Returns the options that mean `mask`, and top-left causality too if `is_causal`.

    `mask` is boolean or additive, and [..., q_len or 1, kv_len or 1]. With `unread` it stays as it
    is, since to look at its values would wait for its GPU.
    """
    mask = unbroadcast(mask)
    options: dict[str, Any] = dict(causal=True, q_offset=0) if is_causal else {}
    if unread:
        return options | {"mask" if mask.dtype == torch.bool else "bias": mask}
    if mask.dtype != torch.bool:
        # Only -inf hides a key: a row that is all finfo.min sees every one.
        visible = mask == 0
        if not (visible | (mask == -math.inf)).all():
            return options | dict(bias=mask)
        mask = visible
    nothing = dict(mask=mask.new_zeros(1))
    if not mask.any():
        return nothing
    if min(mask.shape[-2:]) > 1 and (band := _find_band(mask)):
        first, last, mask = band
        last = min(last, 0) if is_causal else last
        if first > last:
            return nothing
        options = dict(causal=True, q_offset=last, window=(last - first, None))
    return options if mask.all() else options | dict(mask=mask)


def _find_band(mask: torch.Tensor) -> tuple[int, int, torch.Tensor] | None:
    """Returns (first, last, keys) if the mask is a band with some keys left out, or else None.

    Query i then sees key j exactly where first <= j - i <= last and keys[j] is true.
    """
    q_len, kv_len = mask.shape[-2:]
    seen = mask.reshape(-1, q_len, kv_len).any(0)
    rows = seen.any(1).nonzero()[:, 0]
    seen = seen[rows].view(torch.uint8)  # argmax finds the first of equals.
    first = int((seen.argmax(1) - rows).min())
    last = int((kv_len - 1 - seen.flip(1).argmax(1) - rows).max())
    keys = mask.any(-2, keepdim=True)
    band = mask.new_ones(q_len, kv_len).triu_(first).tril_(last)
    return (first, last, keys) if torch.equal(mask, band & keys) else None
