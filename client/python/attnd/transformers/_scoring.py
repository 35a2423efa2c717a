"""What a layer asks for besides q, k and v, in one form whichever way the model said it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from attnd._errors import invalid
from attnd.torch._calls import compact, unsupported
from attnd.torch._library import is_recorded
from attnd.transformers._band import Band
from attnd.transformers._mask import Mask
from attnd.transformers._top_keys import TopKeys
from attnd.wire._request import check_broadcast
from attnd.wire._tensors import cut_scores, unbroadcast

_HIDDEN = torch.finfo(torch.float16).min / 2  # A masked score stays below this, even with a bias.


@dataclass
class Scoring:
    """How a layer scores its keys. A key is visible where band, keys and the rest allow it."""

    q_offset: int
    band: Band
    keys: torch.Tensor | None = None  # [batch, kv_len], false for padding.
    dense: torch.Tensor | None = None  # Boolean or additive. It includes the padding.
    bias: torch.Tensor | None = None
    options: dict[str, Any] = field(default_factory=dict)  # The same for every row.
    # key_ranges or key_indices, which has four axes. A scoring has at most one of this and `dense`.
    pattern: torch.Tensor | None = None

    def pattern_options(self, part: tuple[slice, ...] = ()) -> dict[str, Any]:
        """Returns the option for `pattern`, or for a part of its batch and queries."""
        if self.pattern is None:
            return {}
        return {"key_indices" if self.pattern.ndim == 4 else "key_ranges": self.pattern[part]}

    def simplify(self) -> None:
        """Drops padding and packing that hide nothing. A traced pass can't know that they don't."""
        self.q_offset = int(self.q_offset)
        if self.keys is not None:
            keys = self.keys.cpu()
            self.keys = None if keys.all() else keys
        if (ids := self.band.sequence_ids) is not None and (ids == ids[:, :1]).all():
            self.band = replace(self.band, sequence_ids=None)

    def add_bias(self, bias: torch.Tensor) -> None:
        self.bias = unbroadcast(bias)
        if self.dense is not None and self.dense.dtype != torch.bool:  # A request has one bias.
            self.bias, self.dense = self.bias + self.dense, None

    def leading_padding(self, row: int, kv_len: int) -> int:
        """Returns how many of the row's first keys no query sees."""
        if self.keys is not None:
            seen = self.keys[row]
        elif self.pattern is not None and self.pattern.ndim == 4:
            return int(torch.where(self.pattern[row] < 0, kv_len, self.pattern[row]).min())
        elif self.dense is not None:
            dense = _row(self.dense, row, 0, 0)
            if dense.dtype != torch.bool:
                dense = dense > torch.finfo(dense.dtype).min
            seen = dense.flatten(0, 2).any(0).expand(kv_len)
        else:
            return 0
        return int((seen.cumsum(0) == 0).sum())

    def widen(self, window: int, past: int, q_shape: torch.Size, kv_len: int) -> int:
        """Gives the band a left side, if the mask shows keys that a layer's `window` would hide.

        As in DynamicCache, the pass has its own keys, and the last `window` of the `past` ones.
        Returns how many keys beyond the window the band now reaches.
        """
        batch, q_len = q_shape[:2]
        oldest = past - window
        firsts = self._first_keys(oldest, kv_len)
        reach = int((torch.arange(kv_len - q_len, kv_len, device=firsts.device) - firsts).max())
        if reach <= window:
            return 0
        self.band = replace(self.band, left=reach)
        kept = torch.arange(kv_len) >= oldest
        if self.dense is not None:
            hidden = False if self.dense.dtype == torch.bool else -torch.inf
            self.dense = torch.where(kept.to(self.dense.device), self.dense, hidden)
        elif self.keys is not None:
            self.keys = self.keys & kept
        else:
            self.keys = kept.expand(batch, -1)
        return reach - window

    def _first_keys(self, oldest: int, kv_len: int) -> torch.Tensor:
        """Returns the first key from `oldest` on that the mask shows each query, or kv_len."""
        if (pattern := self.pattern) is not None:
            if pattern.ndim == 4:
                return torch.where(pattern < oldest, kv_len, pattern).amin((2, 3))
            firsts = pattern[..., 0].clamp(min=oldest)
            return torch.where(firsts < pattern[..., 1], firsts, kv_len)
        scores = self.bias if self.dense is None else self.dense  # A bias may include the mask.
        if scores is None:
            return torch.tensor(oldest)
        scores = scores.expand(-1, -1, -1, kv_len)[..., oldest:]
        visible = scores if scores.dtype == torch.bool else scores > _HIDDEN
        return torch.where(visible.any(-1), oldest + visible.byte().argmax(-1), kv_len)

    def for_row(self, row: int, *, first_query: int, first_key: int) -> dict[str, Any]:
        """Returns the options of a request for one row, from the given query and key on."""
        options = self.options | self.band.options()
        options["q_offset"] = self.q_offset + first_query - first_key
        if self.pattern is not None:  # Its positions count the padding that the cache lacks.
            options |= self.pattern_options((slice(row, row + 1), slice(first_query, None)))
            options |= dict(k_offset=first_key, q_offset=self.q_offset + first_query)
        if self.bias is not None:
            options["bias"] = _row(self.bias, row, first_query, first_key)
        if self.dense is not None:
            name = "mask" if self.dense.dtype == torch.bool else "bias"
            options[name] = _row(self.dense, row, first_query, first_key)
        elif self.keys is not None:
            reach = 0 if self.band.left is None else self.q_offset - self.band.left
            if not self.keys[row, max(first_key, reach) :].all():
                options["mask"] = self.keys[row, first_key:]
        return options

    def for_batch(self, first_keys: list[int], q_len: int, kv_len: int) -> dict[str, Any]:
        """Returns the options of one request for all rows, each from its own first key on."""
        options = self.options | self.band.options()
        if self.pattern is not None:
            options |= self.pattern_options() | dict(k_offset=first_keys, q_offset=self.q_offset)
        elif self.q_offset != kv_len - q_len:  # Otherwise the options are the same at each token.
            options["q_offset"] = [self.q_offset - first for first in first_keys]
        if self.bias is not None:
            options["bias"] = self.bias
        if self.dense is not None:
            options["mask" if self.dense.dtype == torch.bool else "bias"] = self.dense
        elif self.keys is not None:
            reach = 0 if self.band.left is None else max(0, self.q_offset - self.band.left)
            held = sum([kv_len - max(first, reach) for first in first_keys])
            if np.count_nonzero(self.keys.numpy()[:, reach:]) < held:
                options["mask"] = self.keys[:, None, None]
        return options


def _row(scores: torch.Tensor, row: int, first_query: int, first_key: int) -> torch.Tensor:
    """Returns one row of a bias or a mask, from the given query and key on."""
    parts = (slice(row, row + 1), slice(None), slice(first_query, None), slice(first_key, None))
    part: torch.Tensor = cut_scores(scores, *parts)
    return part


def from_mask(
    mask: object,
    scores: tuple[int, int, int, int],
    *,
    takes_patterns: Callable[[], bool],
    trains: bool,
) -> Scoring:
    """Reads a model's mask.

    Args:
        mask: What the model passed.
        scores: [batch, heads, q_len, kv_len]
        takes_patterns: Says whether a sparse pattern may be sent. It is asked only if one could be.
        trains: Whether there is dropout or a backward pass, which rule out key indices.
    """
    batch, _, q_len, kv_len = scores
    scoring = Scoring(kv_len - q_len, Band())
    if isinstance(mask, TopKeys):
        is_intact = mask.additive is None and mask.shape == (batch, 1, q_len, kv_len)
        if is_intact and not trains and takes_patterns():
            scoring.pattern = mask.key_indices()
            return scoring
        mask = mask.materialize()
    if isinstance(mask, Mask):
        if mask.additive is None and mask.sizes == (batch, 1, q_len, kv_len):
            scoring.keys = mask.keys
            band = mask.band
            if band is not None and (band.sequence_ids is None or mask.keys is None):
                scoring.band, scoring.q_offset = band, mask.q_offset
                return scoring
            # Finding ranges reads values, which a traced pass can't.
            if (
                not is_recorded()
                and q_len > 0
                and (ranges := mask.ranges()) is not None
                and takes_patterns()
            ):
                scoring.pattern, scoring.q_offset = ranges, int(mask.q_offset)
                # The flag hides nothing more, but lets a stream's first rows start early.
                ends = torch.arange(q_len) + scoring.q_offset + 1
                scoring.band = Band(causal=bool((ranges[..., 1] <= ends).all()))
                return scoring
        mask = mask.visible() if mask.additive is None else mask.additive
    if not isinstance(mask, torch.Tensor):
        raise unsupported("attention_mask", type(mask).__name__, "a tensor, or None")
    scoring.dense = compact(check_broadcasts("attention_mask", mask, scores))
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise invalid("attention_mask.dtype", mask.dtype, "bool, or a floating-point one")
    return scoring


def without_mask(causal: bool, sliding_window: int | None, q_len: int, kv_len: int) -> Scoring:
    """Reads the keywords of a model that makes no mask, as FlashAttention would."""
    reach = None if sliding_window is None else sliding_window - 1
    return Scoring(kv_len - q_len, Band(causal, left=reach, right=reach))


def check_broadcasts(name: str, tensor: torch.Tensor, scores: tuple[int, ...]) -> torch.Tensor:
    """Returns `tensor` with four axes."""
    check_broadcast(name, tensor.shape, scores)
    return tensor[(None,) * (4 - tensor.ndim)]
