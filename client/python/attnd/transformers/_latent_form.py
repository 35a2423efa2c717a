"""Attention over a model's latents, which equals that over the K and V that they expand to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class LatentForm:
    """The new tokens of one layer before expand_kv(), and the weights that it would apply.

    A head's key is its `key_weight` times the compressed vector, followed by the rotary part. Its
    value is its `value_weight` times the compressed vector.
    """

    keys: torch.Tensor  # [batch, tokens, 1, rank + rotary]: the compressed vector comes first.
    key_weight: torch.Tensor  # [heads, d - rotary, rank]
    value_weight: torch.Tensor  # [heads, dv, rank]

    @staticmethod
    def of(module: torch.nn.Module, latents: Sequence[torch.Tensor]) -> LatentForm | None:
        """Returns None unless the module expands by a plain matrix, with no adapter or hook."""
        linear: Any = getattr(module, "kv_b_proj", None)
        sizes = [getattr(module, name, 0) for name in ("qk_nope_head_dim", "v_head_dim")]
        if type(linear) is not torch.nn.Linear or not all(sizes) or len(latents) != 2:
            return None
        is_hooked = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
        is_plain = type(linear.weight) is torch.nn.Parameter and linear.bias is None
        if is_hooked or not is_plain or any(x.shape[1] != 1 for x in latents):
            return None
        weight = linear.weight.detach().unflatten(0, (-1, sum(sizes)))
        keys = torch.cat(list(latents), -1).transpose(1, 2)
        return LatentForm(keys, weight[:, : sizes[0]], weight[:, sizes[0] :])

    @property
    def rank(self) -> int:
        return int(self.key_weight.shape[2])

    def queries(self, q: torch.Tensor) -> torch.Tensor:
        """Returns the [batch, length, heads, d] that give `keys` the scores that q gives K."""
        width = self.key_weight.shape[1]
        absorbed = torch.einsum("bthd,hdr->bthr", q[..., :width], self.key_weight.to(q.dtype))
        return torch.cat([absorbed, q[..., width:]], -1)

    def output(self, out: torch.Tensor) -> torch.Tensor:
        """Turns a weighted sum of compressed vectors into that of their values."""
        return torch.einsum("bthr,hvr->bthv", out, self.value_weight.to(out.dtype)).contiguous()
