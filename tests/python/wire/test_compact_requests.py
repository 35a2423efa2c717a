"""Requests in FP8, and requests whose v is a part of k."""

import ml_dtypes
import numpy as np
import pytest

import attnd
from oracle import assert_accurate, torch
from splits import parts_of
from support import TRANSPORTS, assert_same_bits, fails, random_qkv, sharing_server

FP8 = ml_dtypes.float8_e4m3fn
SCALES = dict(q_scale=0.7, k_scale=[1.3, -0.4], v_scale=np.array([[3.0], [1e-3]]))


def widened(x, scale):
    """The products of an FP8 tensor, in bfloat16. Its batch is 2, and it has 2 KV heads."""
    factors = np.broadcast_to(np.float32(scale), (2, 2)).repeat(x.shape[2] // 2, 1)
    return (x.astype(np.float32) * factors[:, None, :, None]).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_fp8_is_attention_over_its_products(api, address, transport):
    qkv = random_qkv(FP8, dv=40)
    wide = list(map(widened, qkv, SCALES.values()))
    with api.Client(address) as client:
        result = client.attention(*qkv, causal=True, transport=transport, **SCALES)
        assert_same_bits(result, client.attention(*wide, causal=True))
    assert_accurate(result.out, result.lse, *wide, causal=True)
    assert result.stats.memory.input_bytes < 1.01 * sum(x.nbytes for x in qkv)


def test_fp8_from_pytorch(client):
    qkv = random_qkv(FP8)
    tensors = [torch.from_numpy(x.view(np.uint8)).view(torch.float8_e4m3fn) for x in qkv]
    out = client.attention(*tensors, k_scale=torch.full((2, 2), 0.5)).out
    assert out.dtype == torch.bfloat16
    assert (out.float().numpy() == client.attention(*qkv, k_scale=0.5).out).all()


@pytest.mark.parametrize(("mean", "bound"), [(1, 0.01), (0, 0.04)])
def test_fp8_is_right_over_131072_keys(client, mean, bound):
    q, k, v = random_qkv(np.float32, batch=1, q_len=16, kv_len=131_072, heads=1, kv_heads=1, d=16)
    q, k, v = ((x / 0.03).astype(FP8) for x in (q, k, v + mean))
    out = client.attention(q, k, v, q_scale=0.03, k_scale=0.03, v_scale=0.03).out[0, :, 0]
    q, k, v = (x[0, :, 0].astype(np.float64) * 0.03 for x in (q, k, v))
    weights = np.exp(q @ k.T / 4)
    exact = weights @ v / weights.sum(1, keepdims=True)
    assert np.linalg.norm(out.astype(np.float64) - exact) < bound * np.linalg.norm(exact)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("d", "dv"), [(576, 512), (512, 512), (320, 256), (20, 13)])
def test_v_as_a_part_of_k_is_sent_once(client, transport, d, dv):
    q, k, _ = random_qkv(kv_heads=1, d=d)
    result = client.attention(q, k, None, value_dim=dv, causal=True, transport=transport)
    assert_accurate(result.out, result.lse, q, k, k[..., :dv], causal=True)
    assert result.stats.memory.input_bytes == q.nbytes + k.nbytes


def test_the_gradient_of_a_part_of_k_is_in_dk_on_every_transport(device, monkeypatch):
    with (
        sharing_server(device=device) as server,
        attnd.Client(server.address, connections=4) as client,
        attnd.Client(server.address, shared_memory=True) as sharing,
    ):
        q, k, _ = random_qkv(np.float32, q_len=2, kv_len=2000, d=320)
        forward = client.attention(q, k, None, value_dim=256)
        dout, out, lse = forward.out[::-1].copy(), forward.out, forward.lse
        apart = client.attention_backward(dout, q, k, k[..., :256], out, lse)
        apart.dk[..., :256] += apart.dv

        def backward(of, **options):
            return of.attention_backward(dout, q, k, None, out, lse, value_dim=256, **options)

        joined = backward(client)
        assert joined.dv.shape == (*k.shape[:-1], 0)
        assert joined.stats.memory.output_bytes == q.nbytes + k.nbytes
        np.testing.assert_array_equal(joined.dq, apart.dq)
        np.testing.assert_allclose(joined.dk, apart.dk, rtol=0, atol=2**-22 * abs(apart.dk).max())
        monkeypatch.setattr("attnd._attend._LEAST_LANED_BYTES", 1 << 40)
        split = backward(client)
        assert parts_of(split) > 1
        for other in split, backward(client, transport="stream"), backward(sharing):
            assert (other.dq == joined.dq).all()
            assert (other.dk == joined.dk).all()


def test_splits_shared_memory_and_blocks_give_the_same_bits(device, monkeypatch):
    options = dict(value_dim=96, q_scale=[[0.5, 0.3], [0.2, 0.9]], k_scale=SCALES["k_scale"])
    with (
        sharing_server(device=device) as server,
        attnd.Client(server.address, connections=4) as client,
        attnd.Client(server.address, shared_memory=True) as sharing,
    ):
        q, k, _ = random_qkv(FP8, q_len=2, kv_len=700, d=128)
        k = np.tile(k, (1, 100, 1, 1))  # Enough for four parts.
        wide_q, wide_k = widened(q, options["q_scale"]), widened(k, options["k_scale"])
        wide = client.attention(wide_q, wide_k, wide_k[..., :96])
        expected = client.attention(q, k, None, **options)  # On lanes.
        if expected.stats.kernel.endswith("_fp8_scores"):
            out, wide_out = (x.out.astype(np.float64) for x in (expected, wide))
            assert np.linalg.norm(out - wide_out) < 0.01 * np.linalg.norm(wide_out)
        else:
            assert_same_bits(expected, wide)
        monkeypatch.setattr("attnd._attend._LEAST_LANED_BYTES", 1 << 40)
        split = client.attention(q, k, None, **options)
        assert parts_of(split) == 4
        assert_same_bits(split, expected)
        assert_same_bits(sharing.attention(q, k, None, **options), expected)
        blocks = [block.out for block in client.attention_blocks(q, k, None, **options)]
        assert np.concatenate(blocks).tobytes() == expected.out.tobytes()


Q, K, V = random_qkv(FP8)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(q=Q.astype(np.float16)), "k.dtype: got float8_e4m3fn, expected q's float16"),
        (dict(q_scale=[1.0] * 4), r"q_scale.shape: got \[4\], expected .* 2 KV heads"),
        (dict(k_scale=np.ones((3, 2))), "k_scale: got 6 values"),
        (dict(v_scale=np.nan), "v_scale: got nan"),
        (dict(bias=np.zeros(1, FP8)), "bias.dtype: got float8_e4m3fn"),
        (dict(value_dim=8), "v: got a tensor, expected None with value_dim"),
        (dict(v=None, value_dim=65), "value_dim: got 65, expected 1 to 64"),
        (dict(v=None, value_dim=8, v_scale=2), "v_scale: got some"),
        (dict(v=None), "v: got NoneType.* or else value_dim"),
        (dict(q=np.zeros((1, 1, 1, 8), ml_dtypes.float8_e5m2)), "expected float8_e4m3fn"),
    ],
)
def test_a_bad_request_is_named(cpu_client, changes, cause):
    with fails(match=cause):
        cpu_client.attention(**dict(q=Q, k=K, v=V) | changes)


def test_fp8_has_no_backward_pass(cpu_client):
    result = cpu_client.attention(Q, K, V)
    with fails(match="q.dtype: got float8_e4m3fn, expected .* in a backward request"):
        cpu_client.attention_backward(result.out, Q, K, V, result.out, result.lse)
