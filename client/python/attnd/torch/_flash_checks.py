"""Checks the types and shapes of FlashAttention's arguments. The operators check the values."""

import numbers
import reprlib
from typing import Any

import torch

from attnd._errors import invalid
from attnd.torch import _calls
from attnd.torch._kvcache import Layout, Rotary

_LARGEST = 2**62


def axes(name: str, tensor: torch.Tensor, *expected: Any) -> None:
    """Checks a tensor's shape. An axis that is given as a name may have any size."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.layout != torch.strided:
        _calls.check_dense(**{name: tensor})
    fits = tensor.ndim == len(expected)
    for size, want in zip(tensor.shape, expected, strict=False):
        fits = fits and (isinstance(want, str) or size == want)
    if not fits:
        listed = ", ".join(str(want) for want in expected)
        raise invalid(f"{name}.shape", list(tensor.shape), f"rank {len(expected)}: [{listed}]")


def indices(name: str, tensor: torch.Tensor, *expected: Any) -> None:
    axes(name, tensor, *expected)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise invalid(f"{name}.dtype", tensor.dtype, "int32 or int64")


def cu_seqlens(name: str, tensor: torch.Tensor) -> None:
    _calls.check_dense(**{name: tensor})
    if tensor.ndim != 1 or tensor.shape[0] == 0 or tensor.is_floating_point():
        raise invalid(name, f"{tensor.dtype} of shape {list(tensor.shape)}", "batch + 1 integers")


def unpack(name: str, packed: torch.Tensor, count: int, *tokens: str) -> tuple[torch.Tensor, ...]:
    """Returns views of the `count` tensors in one of [*tokens, count, heads, d]."""
    axes(name, packed, *tokens, count, "heads", "d")
    return tuple(packed.unbind(-3))


def window(window_size: Any) -> tuple[int, int]:
    """Returns the two sides, with -1 for one that is unbounded."""
    if window_size is None:
        return -1, -1
    sides = window_size
    if not isinstance(sides, (tuple, list)):
        sides = _calls.plain("window_size", sides)
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise invalid("window_size", reprlib.repr(window_size), "a pair (left, right)")
    return _side(sides[0]), _side(sides[1])


def _side(side: Any) -> Any:
    if side is None:
        return -1
    if not isinstance(side, (int, torch.SymInt)):
        side = _calls.plain("window_size", side)
    if not isinstance(side, (int, torch.SymInt)):
        raise invalid("window_size", reprlib.repr(side), "a pair of integers")
    return _clamped(side)


def _clamped(number: Any) -> Any:
    """Makes an integer fit an operator. All negative ones mean the same, as do all huge ones."""
    return number if isinstance(number, torch.SymInt) else min(max(number, -1), _LARGEST)


def caches(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, k: Any, v: Any
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Checks the tensors of flash_attn_with_kvcache, and returns k and v if there are any."""
    axes("q", q, "batch", "q_len", "heads", "d")
    batch, _, heads, d = q.shape
    axes("k_cache", k_cache, "rows or pages", "tokens", "kv_heads", d)
    axes("v_cache", v_cache, *k_cache.shape[:3], "dv")
    kv_heads = k_cache.shape[2]
    if kv_heads == 0 or heads % kv_heads != 0:
        raise invalid("k_cache.shape", list(k_cache.shape), f"heads that divide q's {heads}")
    new = None if k is None and v is None else (k, v)
    if new is not None:
        axes("k", k, batch, "new tokens", kv_heads, d)
        axes("v", v, *k.shape[:3], v_cache.shape[3])
    for name, tensor in dict(k_cache=k_cache, v_cache=v_cache, k=k, v=v).items():
        if tensor is not None and tensor.dtype != q.dtype:
            raise invalid(f"{name}.dtype", tensor.dtype, f"q's {q.dtype}")
    return new


def layout(
    batch: int,
    k_cache: torch.Tensor,
    appends: bool,
    seqlens: Any,
    batch_idx: torch.Tensor | None,
    leftpad: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> Layout:
    rows, room = k_cache.shape[:2]
    if block_table is not None:
        indices("block_table", block_table, batch, "each sequence's pages")
        room = room * block_table.shape[1]
        if batch_idx is not None:
            raise invalid("cache_batch_idx", "a tensor", "None with a block_table")
    elif batch_idx is not None:
        indices("cache_batch_idx", batch_idx, batch)
    elif rows < batch:
        raise invalid("k_cache.shape", list(k_cache.shape), f"a row for each of {batch} sequences")
    if leftpad is not None:
        indices("cache_leftpad", leftpad, batch)
    if seqlens is None:
        if appends:
            raise invalid("cache_seqlens", None, "the lengths to append k and v at")
        seqlens = room
    if isinstance(seqlens, (numbers.Integral, torch.SymInt)):
        seqlens = torch.full((batch,), _clamped(seqlens), dtype=torch.int64, device="cpu")
    elif isinstance(seqlens, torch.Tensor) and seqlens.ndim == 0:  # As torch.jit.trace has sizes.
        seqlens = seqlens.expand(batch)
    indices("cache_seqlens", seqlens, batch)
    return Layout(seqlens, batch_idx, leftpad, block_table)


def rotary(cos: Any, sin: Any, interleaved: object, d: int, appends: bool) -> Rotary | None:
    if cos is None and sin is None:
        return None
    axes("rotary_cos", cos, "positions", "rotary_dim / 2")
    axes("rotary_sin", sin, *cos.shape)
    if 2 * cos.shape[1] > d:
        raise invalid("rotary_cos.shape", list(cos.shape), f"a last axis of at most {d // 2}")
    if not appends:
        raise invalid("rotary_cos", "a tensor", "None without new k and v")
    return Rotary(cos, sin, _calls.flag("rotary_interleaved", interleaved))
