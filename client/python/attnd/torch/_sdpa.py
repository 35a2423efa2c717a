"""torch.nn.functional.scaled_dot_product_attention, computed by attnd."""

import math
from typing import Any

import torch
from torch.nn.attention.bias import CausalBias, CausalVariant

from attnd._errors import invalid
from attnd.torch import _calls, _dropout, _operator
from attnd.torch._masks import mask_options
from attnd.torch._request import Request, packed_rows


def _plan(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    query_offsets: torch.Tensor | None = None,
    key_offsets: torch.Tensor | None = None,
    value_offsets: torch.Tensor | None = None,
    *,
    stays_on_gpu: bool,
    causal: bool = False,
    lower_right: bool = False,
    **options: Any,
) -> Request:
    """Takes [batch, length, heads, d], or with offsets [tokens, heads, d]."""
    if attn_mask is not None:
        return Request(options | mask_options(attn_mask, is_causal=causal, unread=stays_on_gpu))
    options |= dict(causal=causal, q_offset=None if lower_right else 0)
    if query_offsets is None or key_offsets is None or value_offsets is None:
        return Request(options)
    queries, options["cu_seqlens_q"] = packed_rows("query.offsets", query_offsets, len(query))
    if not torch.equal(key_offsets, value_offsets):
        raise invalid("value", f"offsets {value_offsets.tolist()}", f"key's {key_offsets.tolist()}")
    keys, options["cu_seqlens_k"] = packed_rows("key.offsets", key_offsets, len(key))
    return Request(options, queries, keys)


_ATTENTION = _operator.Attention(
    "masked_attention",
    _plan,
    ["query", "key", "value", "attn_mask", "query_offsets", "key_offsets", "value_offsets"],
    ["bool causal=False", "bool lower_right=False"],
    bias="attn_mask",
    per_sequence=["attn_mask"],
    read_by_host=["query_offsets"],
)


@_calls.unscriptable
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Works as PyTorch's function does, but without float64. It raises attnd.Error.

    Args:
        query: [..., heads, q_len, d]. The leading axes of query, key and value broadcast.
        key: [..., kv_heads, kv_len, d].
        value: [..., kv_heads, kv_len, dv].
        attn_mask: Boolean with true for visible, additive, or a CausalBias. A query that sees no
            key gets zeros. An additive mask may need a gradient.
        dropout_p: How likely a weight is to be dropped. PyTorch's generator gives the seed.
        is_causal: Query i sees the keys up to i, whatever the lengths.
        scale: Defaults to 1 / sqrt(d).
        enable_gqa: Lets kv_heads be any divisor of heads.

    Returns:
        [..., heads, q_len, dv], of query's dtype and on its device.
    """
    _calls.check_tensors(query=query, key=key, value=value)
    q, k, v = map(_calls.autocast, (query, key, value))
    is_causal, scale = _calls.flag("is_causal", is_causal), _calls.real("scale", scale)
    if q.is_nested or k.is_nested or v.is_nested:
        return _attend_jagged(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    _calls.check_dense(query=q, key=k, value=v)

    leading = _leading_shape(q, k, v, enable_gqa)
    scores = (*leading, q.shape[-2], k.shape[-2])
    mask, options = _masking(attn_mask, is_causal, scores, q.dtype)
    shape = (*scores[:-1], v.shape[-1])
    if any(axis == 0 for axis in shape):  # The inputs still get their gradients, of 0.
        inputs = [q, k, v] if mask is None else [q, k, v, mask]
        return sum((x[..., :0].sum().to(q) for x in inputs), q.new_empty(shape))
    if q.shape[-1] == 0:  # Every product is 0, as it is with one column of zeros.
        q, k = (torch.nn.functional.pad(x, (0, 1)) for x in (q, k))

    batch, heads = leading[:-1], math.prod(leading[-1:])
    kv_heads = _heads(k) if _heads(k) == _heads(v) else math.lcm(int(_heads(k)), int(_heads(v)))
    dropout = _dropout.draw("dropout_p", dropout_p, q)
    out, _ = _ATTENTION(
        _tokens_first(q, batch, heads),
        _tokens_first(k, batch, kv_heads),
        _tokens_first(v, batch, kv_heads),
        mask,
        seed=dropout.seed,
        dropout=dropout.probability,
        scale=scale,
        **options,
    )
    out = out.transpose(1, 2) if len(shape) == 4 else out.transpose(1, 2).reshape(shape)
    return out.contiguous() if q.is_contiguous() else out  # PyTorch follows query's layout too.


def _heads(tensor: torch.Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _leading_shape(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, enable_gqa: bool
) -> tuple[int, ...]:
    """Checks the inputs against each other, and returns the result's axes up to its heads."""
    leading = q.shape[:-2]
    for name, tensor in dict(query=q, key=k, value=v).items():
        if tensor.ndim < 2:
            raise invalid(f"{name}.shape", list(tensor.shape), "[..., length, d]")
        if tensor.dtype != q.dtype:
            raise invalid(f"{name}.dtype", tensor.dtype, f"query's {q.dtype}")
        own = tensor.shape[:-2]
        if enable_gqa and own and own[-1] > 0 and _heads(q) % own[-1] == 0:
            own = (*own[:-1], _heads(q))
        try:
            leading = leading if own == leading else torch.broadcast_shapes(leading, own)
        except RuntimeError:
            heads = "heads that divide query's" if enable_gqa else "enable_gqa=True for fewer heads"
            expected = f"leading axes that broadcast with {list(leading)}, or {heads}"
            raise invalid(f"{name}.shape", list(tensor.shape), expected) from None
    if k.shape[-1] != q.shape[-1]:
        raise invalid("key.shape", list(k.shape), f"query's last axis of {q.shape[-1]}")
    if v.shape[-2] != k.shape[-2]:
        raise invalid("value.shape", list(v.shape), f"key's length of {k.shape[-2]}")
    return tuple(leading)


def _masking(
    mask: torch.Tensor | None, is_causal: bool, scores: tuple[int, ...], dtype: torch.dtype
) -> tuple[torch.Tensor | None, dict[str, bool]]:
    """Returns the operator's mask, with four axes, and its keywords."""
    if mask is None:
        return None, dict(causal=is_causal)
    if isinstance(mask, CausalBias):  # A tensor in name only.
        lengths = (mask.seq_len_q, mask.seq_len_kv)
        if is_causal or lengths != scores[-2:]:
            expected = f"one of lengths {scores[-2:]}, without is_causal"
            raise invalid("attn_mask", f"a CausalBias of lengths {lengths}", expected)
        return None, dict(causal=True, lower_right=mask.variant == CausalVariant.LOWER_RIGHT)

    _calls.check_dense(attn_mask=mask)
    last = range(-mask.ndim, 0)
    if mask.ndim > len(scores) or any(mask.shape[i] not in (scores[i], 1) for i in last):
        raise invalid("attn_mask.shape", list(mask.shape), f"one that broadcasts to {list(scores)}")
    mask = _calls.autocast(_calls.compact(mask))
    if mask.dtype not in (torch.bool, torch.float32, dtype):
        raise invalid("attn_mask.dtype", mask.dtype, f"bool, float32 or query's {dtype}")
    mask = mask[(None,) * (max(len(scores), 4) - mask.ndim)]
    if mask.ndim > 4 and math.prod(mask.shape[:-3]) != 1:
        mask = mask.expand(*scores[:-3], -1, -1, -1)
    return mask.flatten(0, -4), dict(causal=is_causal)


def _tokens_first(tensor: torch.Tensor, batch: tuple[int, ...], heads: int) -> torch.Tensor:
    """Turns [..., heads or a divisor, length, d] into [batch, length, heads, d]."""
    if tensor.ndim == 4 and tensor.shape[:2] == (*batch, heads):
        return tensor.transpose(1, 2)
    if 1 < _heads(tensor) < heads:
        tensor = tensor.repeat_interleave(heads // _heads(tensor), dim=-3)
    shape = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *shape).reshape(math.prod(batch), *shape).transpose(1, 2)


def _attend_jagged(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """Sends nested tensors of [batch, heads, length, d] as one ragged request."""
    if mask is not None:
        raise _calls.unsupported("attn_mask", "a mask", "None with nested tensors")
    for name, x in dict(query=q, key=k, value=v).items():
        if x.layout != torch.jagged or x.ndim != 4 or x._ragged_idx != 2:
            expected = "no nested tensor, or three jagged ones of [batch, heads, length, d]"
            raise _calls.unsupported(name, f"layout {x.layout} and rank {x.ndim}", expected)
    if k.shape[1] not in (1, q.shape[1]) and not enable_gqa:
        raise invalid("key.shape", list(k.shape), f"query's {q.shape[1]} heads, or enable_gqa=True")
    (q_rows, q_ends), (k_rows, k_ends), (v_rows, v_ends) = map(_pack, (q, k, v))
    dropout = _dropout.draw("dropout_p", dropout_p, q_rows)
    tensors = q_rows, k_rows, v_rows, None, q_ends, k_ends, v_ends
    out, _ = _ATTENTION(
        *tensors, seed=dropout.seed, dropout=dropout.probability, causal=is_causal, scale=scale
    )
    # With query's own offsets, PyTorch knows that the two have the same lengths.
    return torch.nested.nested_tensor_from_jagged(out, q_ends).transpose(1, 2)


def _pack(nested: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the sequences as one tensor of [tokens, heads, d], and their offsets."""
    tokens_first, lengths = nested.transpose(1, 2), nested.lengths()
    if lengths is None:
        return tokens_first.values(), nested.offsets()
    return torch.cat(tokens_first.unbind()), torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
