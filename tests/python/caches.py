"""The sequence that the tests of caches share, and the options that they try on it."""

import ml_dtypes
import numpy as np

import attnd
from support import random_qkv

SPEC = dict(layers=1, kv_heads=2, head_dim=64, dtype="float32")
LENGTH = 150  # More than two pages.
Q, K, V = random_qkv(np.float32, batch=1, q_len=LENGTH, kv_len=LENGTH)

_random = np.random.default_rng(1)
_BIAS = _random.standard_normal((1, 4, LENGTH, LENGTH), np.float32)
_MASK = _random.random((LENGTH, LENGTH)) < 0.7
SLOPES = [0.5, 0.25, 0.125, 0.0625]
SINKS = [1.0, -2.0, 6.0, -np.inf]
OPTIONS = {
    "causal": {},
    "not_causal": dict(causal=False),
    "scale": dict(scale=-0.3),
    "q_offset": dict(q_offset=-2),
    "k_offset": dict(k_offset=2**39),
    "both_offsets": dict(q_offset=[90], k_offset=np.array(20)),
    "window": dict(causal=False, window=(70, 3)),
    "sink_tokens": dict(window=(5, None), sink_tokens=3),
    "softcap": dict(softcap=1.5),
    "alibi": dict(alibi_slopes=SLOPES),
    "bias": dict(bias=_BIAS),
    "bias_per_head": dict(bias=_BIAS[0, :, :1, :1].astype(ml_dtypes.bfloat16)),
    "bias_scalar": dict(bias=np.array(2.5, np.float32)),
    "mask": dict(mask=_MASK),
    "mask_of_padding": dict(mask=np.broadcast_to(np.arange(LENGTH) >= 60, (LENGTH, LENGTH))),
    "sinks": dict(sinks=SINKS),
    "all_together": dict(
        scale=0.2,
        window=(40, 4),
        sink_tokens=4,
        softcap=3.0,
        alibi_slopes=SLOPES,
        bias=_BIAS,
        mask=_MASK,
        sinks=SINKS,
    ),
}


def tokens(start, end=None):
    """q, k and v of these tokens, or of the one."""
    return [x[:, start : start + 1 if end is None else end] for x in (Q, K, V)]


def cut(options, start, end):
    """The options for the queries from `start` to `end`, and the keys up to `end`."""
    return options | {
        name: options[name][..., start:end, :end]
        for name in ("bias", "mask")
        if np.shape(options.get(name))[-1:] == (LENGTH,)
    }


def join(results):
    out, lse = zip(*((result.out, result.lse) for result in results), strict=True)
    return attnd.Result(np.concatenate(out, axis=1), np.concatenate(lse, axis=1))


def assert_close(result, expected):
    """For float32 results on the shared sequence. One key more or less moves them by over 1e-3."""
    np.testing.assert_allclose(result.out, expected.out, rtol=0, atol=1e-5)
    np.testing.assert_allclose(result.lse, expected.lse, rtol=0, atol=1e-5)


def assert_holds(cache, client, length, layer=0, **options):
    """The layer holds the first `length` tokens of the shared sequence, once each."""
    assert cache.lengths[layer] == length
    q, k, v = tokens(0, length)
    expected = client.attention(q[:, -1:], k, v, causal=True, **options)
    assert_close(cache.attend(layer, q[:, -1:], position=length), expected)


def used_bytes(client):
    return sum(device.cache_used_bytes for device in client.info().devices)


def as_stored_in_fp8(x):
    """What an FP8 cache keeps of x, whose finite values are far from the ends of their range."""
    wide = np.where(np.isfinite(x), x, np.nan).astype(np.float64)
    largest = np.abs(np.nan_to_num(wide)).max(-1, keepdims=True, initial=2.0**-100)
    scale = np.exp2(np.ceil(np.log2(largest / 448)))
    codes = (wide / scale).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
    return (codes.astype(np.float64) * scale).astype(np.float32).astype(x.dtype)
