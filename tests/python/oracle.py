"""Materialized attention in PyTorch. It shares no code with the server or its reference."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # The tensors are tiny, and its spinning threads would starve the server.


class Materialized(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    magnitude: float  # The largest entry of P |V|.
    largest_score: float
    weights: list  # Of each sequence: [heads, q_len, kv_len + 1], with the sink's last.
    factors: list  # Of each sequence: [heads, q_len, kv_len], what dropout multiplies them by.


def to_torch(array):
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.as_tensor(array.copy() if isinstance(array, np.ndarray) else array).cpu()


def _largest(values):
    return values.abs().max().item() if values.numel() else 0.0


def _mix(x, bits, steps):
    """Each step is a shift and a multiplier."""
    x %= 2**bits
    for shift, multiplier in steps:
        x = (x ^ x >> shift) * multiplier % 2**bits
    return x


def _dropout_factors(index, heads, p, j, options):
    """Follows options.proto, in Python's own integers."""
    factors = torch.ones(heads, len(p), len(j), dtype=torch.float64)
    if not (rate := options.get("dropout")):
        return factors
    splitmix = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
    murmur = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)
    origin = _mix(options["seed"] + 0x9E3779B97F4A7C15, 64, splitmix)
    origin += 2**32 * (options.get("first_sequence", 0) + index) + options.get("first_head", 0)
    for head in range(heads):
        high, low = divmod(_mix(origin + head, 64, splitmix), 2**32)
        rows, keys = (
            np.array([_mix(start + n, 32, murmur) | 1 for n in positions.tolist()], np.uint64)
            for start, positions in [(low, p), (high, j)]
        )
        kept = np.outer(rows, keys) % 2**32 > int(rate * 2**32)
        factors[head] *= torch.from_numpy(kept / (1 - rate))
    return factors


def _one_sequence(q, k, v, index, options):
    """q is [q_len, heads, d]; k and v are [kv_len, kv_heads, d]."""
    (q_len, heads, d), (kv_len, kv_heads, _) = q.shape, k.shape

    def own(name, default):
        values = torch.as_tensor(options.get(name, default)).reshape(-1)
        return int(values[index if len(values) > 1 else 0])

    def own_scores(name):
        tensor = to_torch(options[name])
        tensor = tensor.reshape((1,) * (4 - tensor.ndim) + tensor.shape)
        return tensor[index if len(tensor) > 1 else 0, :, :q_len, :kv_len]

    def own_rows(name):
        tensor, ends = to_torch(options[name]).long(), options.get("cu_seqlens_q")
        return tensor[index] if ends is None else tensor[ends[index] : ends[index + 1]]

    k_offset = own("k_offset", 0)
    p = torch.arange(q_len)[:, None] + own("q_offset", k_offset + kv_len - q_len)
    j = torch.arange(kv_len)[None, :] + k_offset
    k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))

    scores = torch.einsum("qhd,khd->hqk", q, k) * options.get("scale", 1 / math.sqrt(d))
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    if "alibi_slopes" in options:
        slopes = to_torch(options["alibi_slopes"]).reshape(-1, heads)
        slopes = slopes[index if len(slopes) > 1 else 0].double()
        scores = scores - (slopes[:, None, None] * (p - j).abs()).to(q.dtype)
    if "bias" in options:
        scores = scores + own_scores("bias").to(q.dtype)

    visible = torch.ones(heads, q_len, kv_len, dtype=torch.bool)
    left, right = options.get("window", (-1, -1))
    if options.get("causal"):
        visible &= j <= p
    if left not in (None, -1):
        sink_tokens = options.get("sink_tokens", 0)
        visible &= (j >= p - left) | ((j < sink_tokens) & (sink_tokens > 0))
    if right not in (None, -1):
        visible &= j <= p + right
    if "mask" in options:
        visible &= own_scores("mask")
    if "key_ranges" in options:
        first, end = own_rows("key_ranges").T[..., None]
        visible &= (first <= j) & (j < end)
    if "block_mask" in options:
        size, blocks = options.get("block_size", 128), own_scores("block_mask")
        rows = (torch.arange(q_len) // size).clamp(max=blocks.shape[1] - 1)
        keys = (torch.arange(kv_len) + options.get("block_offset", 0)) // size
        visible &= blocks[:, rows][..., keys.clamp(max=blocks.shape[2] - 1)]
    if "key_indices" in options:
        lists = own_rows("key_indices")[..., None]
        counts = ((lists == j) & (lists != -1)).sum(2).transpose(0, 1)
        counts = counts.repeat_interleave(heads // len(counts), dim=0)
        visible &= counts > 0
        scores = scores + counts.clamp(min=1).double().log().to(q.dtype)
    scores = scores.masked_fill(~visible, -math.inf)

    sinks = to_torch(options.get("sinks", [-math.inf] * heads)).to(q.dtype)
    scores = torch.cat([scores, sinks[:, None, None].expand(heads, q_len, 1)], dim=-1)
    unseen = (scores == -math.inf).all(dim=-1, keepdim=True)
    safe = scores.masked_fill(unseen, 0)  # Or the gradients of those rows would be NaN.
    with_sink = safe.softmax(dim=-1).masked_fill(unseen, 0).nan_to_num(nan=0.0)
    factors = _dropout_factors(index, heads, p[:, 0], j[0], options)
    weights = with_sink[..., :-1] * factors.to(q.dtype)
    has_weight = scores.isfinite() & (scores >= scores.amax(dim=-1, keepdim=True) - 104)
    return Materialized(
        out=torch.einsum("hqk,khd->qhd", weights, v),
        lse=safe.logsumexp(dim=-1).masked_fill(unseen[..., 0], -math.inf).T,
        magnitude=_largest(torch.einsum("hqk,khd->qhd", weights, v.abs())),
        largest_score=_largest(scores[has_weight]),
        weights=[with_sink.detach()],
        factors=[factors],
    )


def _sequences(options, name, *tensors):
    if name not in options:
        return tensors
    return [[x[start:end] for start, end in itertools.pairwise(options[name])] for x in tensors]


def materialize(q, k, v, options, dtype=torch.float64):
    q, k, v = (to_torch(x).to(dtype) for x in (q, k, v))
    join = torch.cat if "cu_seqlens_q" in options else torch.stack
    (q,), (k, v) = _sequences(options, "cu_seqlens_q", q), _sequences(options, "cu_seqlens_k", k, v)
    parts = [_one_sequence(*qkv, b, options) for b, qkv in enumerate(zip(q, k, v, strict=True))]
    outs, lses, magnitudes, scores, *lists = zip(*parts, strict=True)
    weights, factors = ([each for (each,) in one] for one in lists)
    return Materialized(join(outs), join(lses), max(magnitudes), max(scores), weights, factors)


def assert_accurate(out, lse, q, k, v, **options):
    """Holds out to twice the error of materialized attention in q's dtype, plus rounding."""
    out, lse, dtype = to_torch(out), to_torch(lse), to_torch(q).dtype
    exact = materialize(q, k, v, options)
    assert (out.dtype, out.shape) == (dtype, exact.out.shape)
    assert (lse.dtype, lse.shape) == (torch.float32, exact.lse.shape)

    plain_error = _largest(materialize(q, k, v, options, dtype).out.double() - exact.out)
    assert math.isfinite(plain_error)
    rounding = torch.finfo(dtype).eps + 2**-21 * (1 + exact.largest_score)
    out_bound = 2 * plain_error + rounding * exact.magnitude
    lse_bound = 2**-18 * (1 + exact.largest_score)
    torch.testing.assert_close(out.double(), exact.out, rtol=0, atol=out_bound)
    torch.testing.assert_close(lse.double(), exact.lse, rtol=0, atol=lse_bound)


def _gradients(dout, qkv, options, dtype):
    """Returns the forward pass, and each gradient that `options` asks for by its tensor's name."""
    leaves = {name: to_torch(x).detach().to(dtype) for name, x in zip("qkv", qkv, strict=True)}
    if "sinks" in options:
        leaves["sinks"] = to_torch(options["sinks"]).detach().double()
    if options.get("bias_gradient"):
        leaves["bias"] = to_torch(options["bias"]).detach().double()
    leaves = {name: x.requires_grad_() for name, x in leaves.items()}
    forward = materialize(leaves["q"], leaves["k"], leaves["v"], options | leaves, dtype)
    results, seeds = [forward.out], [dout.to(dtype)]
    if "dlse" in options:
        results.append(forward.lse)
        seeds.append(to_torch(options["dlse"]).to(dtype))
    gradients = torch.autograd.grad(results, list(leaves.values()), seeds)
    return forward, {name: x.double() for name, x in zip(leaves, gradients, strict=True)}


def _gradient_magnitudes(forward, tensors, options):
    """The largest entries of each gradient, by their formulas on absolute values."""
    dout, q, k, v = (to_torch(x).detach().double().abs() for x in tensors)
    dlse = to_torch(options.get("dlse", torch.zeros(q.shape[:-1]))).double().abs()
    ratio = q.shape[-2] // k.shape[-2]
    scale = abs(options.get("scale", 1 / math.sqrt(q.shape[-1])))
    k, v = (x.repeat_interleave(ratio, dim=-2) for x in (k, v))
    sides = (
        *_sequences(options, "cu_seqlens_q", dout, q, dlse),
        *_sequences(options, "cu_seqlens_k", k, v),
    )
    largest, dsinks = [], 0
    lengths = [max(x.shape[axis] for x in forward.factors) for axis in (1, 2)]
    dscores = torch.zeros(len(forward.factors), q.shape[-2], *lengths, dtype=torch.float64)
    for own, with_sink, factors, dout, q, dlse, k, v in zip(
        dscores, forward.weights, forward.factors, *sides, strict=True
    ):
        p, dp = with_sink[..., :-1], factors * torch.einsum("qhd,khd->hqk", dout, v)
        delta = (p * dp).sum(-1, keepdim=True) + dlse.T[..., None]
        own[:, : len(q), : len(k)] = p * (dp + delta)
        ds = scale * p * (dp + delta)
        dk, dv = (
            torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (-1, ratio)).sum(2)
            for pair in [(ds, q), (p * factors, dout)]
        )
        largest.append([_largest(x) for x in (torch.einsum("hqk,khd->qhd", ds, k), dk, dv)])
        dsinks += (with_sink[..., -1:] * delta).sum((1, 2))
    dbias = dscores.sum_to_size(options["bias"].shape) if options.get("bias_gradient") else dscores
    return [*map(max, zip(*largest, strict=True)), _largest(dsinks), _largest(dbias)]


def assert_accurate_gradients(gradients, dout, q, k, v, **options):
    """Holds dq, dk, dv, dsinks and dbias to thrice autograd's error in q's dtype, plus rounding."""
    dout, dtype = to_torch(dout).detach(), to_torch(q).dtype
    forward, exact = _gradients(dout, (q, k, v), options, torch.float64)
    _, plain = _gradients(dout, (q, k, v), options, dtype)
    magnitudes = _gradient_magnitudes(forward, (dout, q, k, v), options)
    dtypes = dict(q=dtype, k=dtype, v=dtype, sinks=torch.float32)
    dtypes["bias"] = to_torch(options.get("bias", 0.0)).dtype
    for i, name in enumerate(dtypes):
        if name not in exact:
            continue
        ours = to_torch(gradients[i])
        assert (ours.dtype, ours.shape) == (dtypes[name], exact[name].shape), name
        eps = max(torch.finfo(dtype).eps, torch.finfo(ours.dtype).eps)
        rounding = eps + 2**-21 * (1 + forward.largest_score)
        plain_error = _largest(plain[name] - exact[name])
        bound = 3 * (plain_error if math.isfinite(plain_error) else 0) + rounding * magnitudes[i]
        error = _largest(ours.double() - exact[name])
        assert error <= bound, f"d{name} is off by {error:.3g}, and may be by {bound:.3g}"
