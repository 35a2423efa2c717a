"""FlashAttention-2's public functions, computed by attnd. It has their layout and alignment."""

from typing import Any

import torch

from attnd.torch import _calls, _dropout, _flash_checks, _kvcache
from attnd.torch._flash_operator import ATTENTION

# These keywords of FlashAttention are also options of attnd, with the same name and meaning. Models
# of transformers use FlashAttention's keywords, so attnd.transformers passes these on as they are.
SHARED_KEYWORDS = ("softcap",)


@_calls.unscriptable
def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Works as FlashAttention's function does. Failures raise attnd.Error.

    The tensors are [batch, length, heads, d], and the last query stands at the last key. The result
    is always deterministic, and with `deterministic` so are the gradients.

    Returns:
        out, or with return_attn_probs (out, lse, signs), where lse is [batch, heads, q_len].
        signs is None without dropout. Otherwise it is [batch, heads, q_len, kv_len], with -1 for
        each weight that was dropped and 1 elsewhere.
    """
    _flash_checks.axes("q", q, "batch", "q_len", "heads", "d")
    _flash_checks.axes("k", k, q.shape[0], "kv_len", "kv_heads", "d")
    _flash_checks.axes("v", v, q.shape[0], "kv_len", "kv_heads", "dv")
    dropout = _dropout.draw("dropout_p", dropout_p, q)
    out, lse = ATTENTION(
        q,
        k,
        v,
        _calls.as_tensor("alibi_slopes", alibi_slopes),
        seed=dropout.seed,
        dropout=dropout.probability,
        deterministic=bool(deterministic),
        lse_gradient=bool(return_attn_probs),
        **_keywords(softmax_scale, causal, window_size, softcap),
    )
    if not return_attn_probs:
        return out
    signs = _dropout.signs(dropout, q, q.shape[1], k.shape[1])
    return out, lse.transpose(-1, -2).contiguous(), signs


@_calls.unscriptable
def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func, with k and v in one tensor of [batch, kv_len, 2, kv_heads, d]."""
    k, v = _flash_checks.unpack("kv", kv, 2, "batch", "kv_len")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


@_calls.unscriptable
def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func, with q, k and v in one tensor of [batch, length, 3, heads, d]."""
    q, k, v = _flash_checks.unpack("qkv", qkv, 3, "batch", "length")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


@_calls.unscriptable
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """flash_attn_func for packed sequences: the tensors are [tokens, heads, d].

    Sequence b owns the rows from cu_seqlens[b] up to cu_seqlens[b + 1]. Queries outside every
    sequence get zeros. With `block_table`, which lists each sequence's pages, k and v are
    [pages, page_size, kv_heads, d].

    Returns:
        out, or with return_attn_probs (out, lse, signs), where lse is [heads, tokens]. signs is
        [batch, heads, max_seqlen_q, max_seqlen_k], and each sequence has its top-left corner.
    """
    _flash_checks.axes("q", q, "tokens", "heads", "d")
    _flash_checks.cu_seqlens("cu_seqlens_q", cu_seqlens_q)
    _flash_checks.cu_seqlens("cu_seqlens_k", cu_seqlens_k)
    if block_table is None:
        _flash_checks.axes("k", k, "tokens", "kv_heads", "d")
        _flash_checks.axes("v", v, "tokens", "kv_heads", "dv")
    else:
        _flash_checks.axes("k", k, "pages", "page_size", "kv_heads", "d")
        _flash_checks.axes("v", v, *k.shape[:3], "dv")
        _flash_checks.indices("block_table", block_table, "batch", "each sequence's pages")
    dropout = _dropout.draw("dropout_p", dropout_p, q)
    out, lse = ATTENTION(
        q,
        k,
        v,
        _calls.as_tensor("alibi_slopes", alibi_slopes),
        cu_seqlens_q,
        cu_seqlens_k,
        block_table,
        seed=dropout.seed,
        dropout=dropout.probability,
        deterministic=bool(deterministic),
        lse_gradient=bool(return_attn_probs),
        **_keywords(softmax_scale, causal, window_size, softcap),
    )
    if not return_attn_probs:
        return out
    signs = _dropout.signs(dropout, q, max_seqlen_q, max_seqlen_k, cu_seqlens_q, cu_seqlens_k)
    return out, lse.transpose(-1, -2).contiguous(), signs


@_calls.unscriptable
def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func, with k and v in one tensor of [tokens, 2, kv_heads, d]."""
    k, v = _flash_checks.unpack("kv", kv, 2, "tokens")
    packed = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*packed, *options, return_attn_probs=return_attn_probs)


@_calls.unscriptable
def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func, with q, k and v in one tensor of [tokens, 3, heads, d]."""
    q, k, v = _flash_checks.unpack("qkv", qkv, 3, "tokens")
    packed = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*packed, *options, return_attn_probs=return_attn_probs)


@_calls.unscriptable
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caller's cache, and attends to the cache. It has no backward pass.

    Each call sends the keys and values that it sees. An attnd.Cache keeps them on the server.

    Args:
        q: [batch, q_len, heads, d].
        k_cache: [rows, tokens, kv_heads, d], or with a block_table [pages, page_size, kv_heads, d].
        v_cache: The same, with a last axis of dv.
        k: [batch, new tokens, kv_heads, d]. They are written from cache_seqlens on.
        v: The same, with a last axis of dv.
        rotary_cos: [positions, rotary_dim / 2]. It turns k and q, from position cache_seqlens on.
            Without `causal` or a window, every query is turned as the first one is.
        rotary_sin: The same.
        cache_seqlens: Where each sequence ends before this call. By default the cache is full.
        cache_batch_idx: [batch]: each sequence's row of the cache.
        cache_leftpad: [batch]: where each sequence starts. cache_seqlens includes this padding.
        block_table: [batch, n]: each sequence's pages.
        softmax_scale: Defaults to 1 / sqrt(d).
        causal: The last query stands at the last key.
        window_size: (left, right). A negative side is unbounded.
        softcap: Caps the scores, if it is above 0.
        rotary_interleaved: Pairs column 2i with 2i + 1, and otherwise i with i + rotary_dim / 2.
        alibi_slopes: [heads] or [batch, heads].
        num_splits: Has no effect, since the server decides how to divide the keys.
        return_softmax_lse: Returns (out, lse), where lse is [batch, heads, q_len].
    """
    new = _flash_checks.caches(q, k_cache, v_cache, k, v)
    appends = new is not None
    where = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    out, lse = _kvcache.attend(
        q,
        (k_cache, v_cache),
        new,
        _flash_checks.rotary(rotary_cos, rotary_sin, rotary_interleaved, q.shape[3], appends),
        _flash_checks.layout(q.shape[0], k_cache, appends, *where),
        _calls.as_tensor("alibi_slopes", alibi_slopes),
        _keywords(softmax_scale, causal, window_size, softcap),
    )
    return (out, lse.transpose(-1, -2).contiguous()) if return_softmax_lse else out


def _keywords(scale: object, causal: object, window: object, softcap: object) -> dict[str, Any]:
    left, right = _flash_checks.window(window)
    cap = _calls.real("softcap", softcap)
    return dict(
        scale=_calls.real("softmax_scale", scale),
        causal=_calls.flag("causal", causal),
        window_left=left,
        window_right=right,
        softcap=None if cap is None or cap <= 0 else cap,  # FlashAttention takes these for none.
    )
