"""The library's float64 gradients against PyTorch's autograd."""

import itertools
import math
import random
from pathlib import Path

import pytest

import oracle
from oracle import torch


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench" / "kernels")
    import attnd_kernels

    return attnd_kernels


def draw(seed):
    """Returns dout, q, k and v, and the options."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    batch, kv_heads, d, dv = rng.randint(1, 3), rng.randint(1, 2), *rng.sample(range(1, 20), 2)
    heads = kv_heads * rng.randint(1, 3)
    q_len, kv_len = rng.randint(1, 12), rng.randint(1, 12)
    q_axes, k_axes, options = (batch, q_len), (batch, kv_len), {}
    if seed % 3 == 0:
        for name, longest in ("cu_seqlens_q", q_len), ("cu_seqlens_k", kv_len):
            lengths = [rng.choice([0, rng.randint(0, longest)]) for _ in range(batch - 1)]
            lengths.insert(rng.randrange(batch), longest)
            options[name] = list(itertools.accumulate(lengths, initial=0))
        q_axes, k_axes = options["cu_seqlens_q"][-1:], options["cu_seqlens_k"][-1:]

    bias = torch.randn(heads, q_len, kv_len)
    bias[..., 1::3] = -math.inf
    choices = dict(
        causal=True,
        scale=rng.choice([0, -0.3, 0.7]),
        window=(rng.randint(-1, 5), rng.randint(-1, 5)),
        sink_tokens=2,
        softcap=rng.choice([0.5, 4]),
        q_offset=[rng.randint(-3, 8) for _ in range(batch)],
        k_offset=rng.randint(-2, 2),
        alibi_slopes=torch.rand(rng.choice([1, batch]), heads),
        sinks=torch.randn(heads),
        bias=bias,
        mask=torch.rand(batch, 1, q_len, kv_len) < 0.7,
    )
    options |= {name: value for name, value in choices.items() if rng.random() < 0.4}
    if "bias" in options:  # Autograd gives NaN to a row that has only scores of -inf.
        options["sinks"] = choices["sinks"]
    shapes = (*q_axes, heads, dv), (*q_axes, heads, d), (*k_axes, kv_heads, d)
    tensors = [torch.randn(shape).to(dtype) for shape in (*shapes, (*k_axes, kv_heads, dv))]
    return tensors, options


@pytest.mark.parametrize("seed", range(90))
def test_reference_gradients_agree_with_autograd(kernels, seed):
    (dout, *qkv), options = draw(seed)
    exact = kernels.reference_gradients(dout, *qkv, **options)

    got = [exact["dq"], exact["dk"], exact["dv"]]
    leaves = [tensor.double().requires_grad_() for tensor in qkv]
    if "sinks" in options:
        options["sinks"] = options["sinks"].double().requires_grad_()
        got.append(exact["dsinks"].sum(dim=0))
        leaves.append(options["sinks"])
    out = oracle.materialize(*leaves[:3], options).out
    expected = torch.autograd.grad(out, leaves, dout.double())
    torch.testing.assert_close(got, list(expected), rtol=1e-12, atol=1e-12)
