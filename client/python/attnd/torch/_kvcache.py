"""The operators behind flash_attn_with_kvcache, whose cache lies in the caller's own tensors.

One operator checks every index, and says where the new tokens go. PyTorch's own operators then
rotate and write them, so that compilers see an ordinary write. A second operator attends.
"""

from typing import Any, NamedTuple

import torch

from attnd._errors import invalid
from attnd.local._memory import refuse_capture
from attnd.torch import _flash_operator, _library, _operator, _pages, _vmap
from attnd.torch._request import Request, Rows, moved


class Layout(NamedTuple):
    """Says where each sequence lies in the cache, with FlashAttention's arguments."""

    cache_seqlens: torch.Tensor
    cache_batch_idx: torch.Tensor | None = None
    cache_leftpad: torch.Tensor | None = None
    block_table: torch.Tensor | None = None

    def spans(self, cache: torch.Size, new: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Checks the values, and returns where each sequence starts and ends with `new` tokens."""
        for name, tensor in zip(self._fields, self, strict=True):
            if tensor is not None and tensor.is_cuda:
                refuse_capture(name, "a tensor on the GPU", "none: the host plans by its values")
        rows, room = cache[:2]
        holder = "a row of k_cache"
        if self.block_table is not None:
            room, holder = room * self.block_table.shape[1], "a row of block_table"
        lengths = self.cache_seqlens.to("cpu", torch.int64)
        expected = f"0 to {room - new}: {holder} holds {room} tokens, and {new} are new"
        _check_range("cache_seqlens", lengths, room - new, expected)
        if self.cache_batch_idx is not None:
            _check_range("cache_batch_idx", self.cache_batch_idx, rows - 1, f"0 to {rows - 1}")
        if self.cache_leftpad is None:
            return torch.zeros_like(lengths), lengths + new
        starts = self.cache_leftpad.to("cpu", torch.int64)
        _check_range("cache_leftpad", starts, lengths + new, "0 to the end of its sequence")
        return starts, lengths + new

    def find(self, cache: torch.Size, starts: torch.Tensor, ends: torch.Tensor) -> Rows:
        got, expected = "tokens to append or to gather", "one int, and no new k and v"
        refuse_capture("cache_seqlens", got, expected)
        if self.block_table is not None:
            return _pages.find("block_table", self.block_table, cache, starts, ends)
        rows = self.cache_batch_idx  # A row of the cache is one large page.
        rows = torch.arange(len(ends), device="cpu") if rows is None else rows
        return _pages.find("cache_batch_idx", rows[:, None], cache, starts, ends)


class Rotary(NamedTuple):
    """A rotary embedding. cos and sin are [positions, half of the columns that turn]."""

    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool

    def apply(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Turns x of [batch, length, heads, d] in float32. `positions` is [batch, length or 1]."""
        half = self.cos.shape[1]
        cos, sin = (
            t[moved(positions, t)][:, :, None].to(x.device, torch.float32)
            for t in (self.cos, self.sin)
        )
        pairs, axis = ((half, 2), -1) if self.interleaved else ((2, half), -2)
        a, b = x[..., : 2 * half].float().unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)


def attend(
    q: torch.Tensor,
    caches: tuple[torch.Tensor, torch.Tensor],
    new: tuple[torch.Tensor, torch.Tensor] | None,
    rotary: Rotary | None,
    layout: Layout,
    alibi_slopes: torch.Tensor | None,
    keywords: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes the new k and v into the caches, and returns out and lse. It trusts the shapes."""
    k = v = None
    if new is not None:
        k, v = new
        # Without a causal mask or a window, FlashAttention puts all queries at one position.
        spread = keywords["causal"] or keywords["window_left"] >= 0 or keywords["window_right"] >= 0
        sized = q if spread else q[:, :1], caches[0], k, None if rotary is None else rotary.cos
        page, slot, q_positions, k_positions = _SLOTS(
            *(None if x is None else x.detach() for x in sized), *layout
        )
        if rotary is not None:
            q, k = rotary.apply(q, q_positions), rotary.apply(k, k_positions)
        for cache, tokens in zip(caches, (k, v), strict=True):
            index = moved(page, cache), moved(slot, cache)
            cache.detach()[index] = tokens.detach().to(cache.device)
    out, lse = _ATTENTION(q, *caches, layout[0], k, v, *layout[1:], alibi_slopes, **keywords)
    return out, lse


def _check_range(name: str, values: torch.Tensor, most: int | torch.Tensor, expected: str) -> None:
    if len(wrong := values[(values < 0) | (values > most)]):
        raise invalid(name, int(wrong[0]), expected)


def _slots(
    q: torch.Tensor, k_cache: torch.Tensor, k: torch.Tensor, cos: torch.Tensor | None, *where: Any
) -> tuple[torch.Tensor, ...]:
    """Returns the new tokens' pages and slots, and the positions of the queries and the new keys.

    Of the first four tensors it reads only the shapes, which as numbers torch.jit.trace would fix.
    """
    layout, shape, queries, new = Layout(*where), k_cache.shape, q.shape[1], k.shape[1]
    starts, ends = layout.spans(shape, new)
    lengths = ends - new
    if layout.block_table is not None:
        layout.find(shape, starts, ends)  # A table that attention would refuse writes nothing.
    needed = max(lengths.tolist(), default=0) + max(queries, new)
    if cos is not None and needed > len(cos):
        raise invalid("rotary_cos", f"{len(cos)} positions", f"at least {needed}")
    places = (
        torch.as_tensor(x).view(len(ends), new) for x in layout.find(shape, lengths, ends).where
    )
    positions = (lengths[:, None] + torch.arange(n, device="cpu") for n in (queries, new))
    return tuple(x.to(layout.cache_seqlens.device) for x in (*places, *positions))


def _slots_shapes(
    q: torch.Tensor, k_cache: Any, k: torch.Tensor, cos: Any, cache_seqlens: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, ...]:
    shapes = (x.shape[:2] for x in (k, k, q, k))
    return tuple(cache_seqlens.new_empty(shape, dtype=torch.int64) for shape in shapes)


def _plan(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    cache_seqlens: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    *,
    stays_on_gpu: bool,
    **keywords: Any,
) -> Request:
    """The caches already hold k and v. They are arguments so that autograd sees their use."""
    options = _flash_operator.to_options(alibi_slopes, **keywords)
    layout = Layout(cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    starts, ends = layout.spans(k_cache.shape, 0 if k is None else k.shape[1])
    batch, q_len = q.shape[:2]
    if (left := options["window"][0]) is not None:  # Keys before every query's window needn't go.
        starts = torch.maximum(starts, (ends - q_len).clamp(min=0) - left)
    spans = set(zip(starts.tolist(), ends.tolist(), strict=True))
    if len(spans) == 1 and cache_batch_idx is None and block_table is None:  # It needs no copy.
        return Request(options, keys=Rows((slice(batch), slice(*spans.pop()))))
    options["cu_seqlens_q"] = [row * q_len for row in range(batch + 1)]
    options["cu_seqlens_k"] = [0, *(ends - starts).cumsum(0).tolist()]
    return Request(options, Rows(flatten=True), layout.find(k_cache.shape, starts, ends))


_SLOTS = _library.define(
    "kvcache_slots",
    "(Tensor q, Tensor k_cache, Tensor k, Tensor? rotary_cos, Tensor cache_seqlens, "
    "Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table) "
    "-> (Tensor pages, Tensor slots, Tensor q_positions, Tensor k_positions)",
    _slots,
    _slots_shapes,
)
_vmap.register(_SLOTS, _slots_shapes)
_ATTENTION = _operator.Attention(
    "kvcache_attention",
    _plan,
    ["q", "k_cache", "v_cache", "cache_seqlens", "k", "v", *Layout._fields[1:], "alibi_slopes"],
    _flash_operator.KEYWORDS,
    no_gradients="flash_attn_with_kvcache has no backward pass",
)
