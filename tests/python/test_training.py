"""Dropout, and the gradients of a bias and through lse, against PyTorch and on every transport."""

import grpc
import ml_dtypes
import numpy as np
import pytest

import attnd
import oracle
from attnd.v1 import attention_pb2
from proxies import CallProxy
from splits import SCORES, SHAPE, parts_of
from support import fails, random_qkv, sharing_server
from test_backward import NAMES, assert_same_bits, inputs_of
from test_backward_reference import draw

pytestmark = pytest.mark.filterwarnings("error:attnd")  # Going over the wire instead is a failure.


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def address(request):
    with sharing_server(device=request.param) as server:
        yield server.address


def random_like(lse):
    return np.random.default_rng(2).standard_normal(lse.shape, np.float32)


@pytest.mark.parametrize("seed", range(24))
def test_both_passes_agree_with_autograd_under_the_same_mask(client, seed):
    (dout, *qkv), options = draw(seed)
    if seed % 3:
        options |= dict(dropout=0.3, seed=2**64 - seed, first_sequence=seed % 2, first_head=seed)
    r = client.attention(*qkv, **options)
    oracle.assert_accurate(r.out, r.lse, *qkv, **options)
    options |= dict(dlse=random_like(r.lse), bias_gradient="bias" in options)
    g = client.attention_backward(dout, *qkv, r.out, r.lse, **options)
    assert (g.dbias is None) == ("bias" not in options)
    oracle.assert_accurate_gradients([getattr(g, name) for name in NAMES], dout, *qkv, **options)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "bias",
    [SCORES, SCORES[:1], SCORES[:, :1, :1], SCORES[0, 0], np.array(1.5, np.float32)],
    ids=lambda bias: str(bias.shape),
)
def test_dbias_has_the_same_bits_on_every_transport(address, monkeypatch, bias, dtype):
    monkeypatch.setattr("attnd.split._plan._LEAST_PART_BYTES", 1)
    monkeypatch.setattr("attnd.split._plan._MOST_GROWTH", 100)
    monkeypatch.setattr("attnd.regions._host_placer._LEAST_BYTES", 0)
    options = dict(bias=bias.astype(dtype), dropout=0.2, seed=5)
    with attnd.Client(address, connections=1) as client:
        tensors = inputs_of(client, random_qkv(dtype, **SHAPE), **options)
        options |= dict(dlse=random_like(tensors[-1]), bias_gradient=True)
        whole = client.attention_backward(*tensors, transport="unary", **options)
        assert_same_bits(client.attention_backward(*tensors, transport="stream", **options), whole)
    oracle.assert_accurate_gradients([getattr(whole, x) for x in NAMES], *tensors[:4], **options)
    with attnd.Client(address, shared_memory=True) as client:
        assert_same_bits(client.attention_backward(*tensors, **options), whole)
    with attnd.Client(address, connections=9) as client:
        split = client.attention_backward(*tensors, **options)
    assert_same_bits(split, whole)
    batch, heads = (1, 1, 1, 1, *bias.shape)[-4:-2]
    assert parts_of(split) == batch * min(heads, SHAPE["kv_heads"])  # No summed axis is cut.


def test_a_bias_that_repeats_one_slice_gets_a_gradient_for_each_element(cpu_client):
    bias = np.broadcast_to(SCORES[0, 0], SCORES.shape)
    tensors = inputs_of(cpu_client, random_qkv(**SHAPE), bias=bias)
    repeated, dense = (
        cpu_client.attention_backward(*tensors, bias=x, bias_gradient=True)
        for x in (bias, bias.copy())
    )
    assert_same_bits(repeated, dense)


def test_dbias_takes_no_more_scratch_than_the_bias_in_float32(client):
    bias = SCORES[0].astype(np.float16)
    tensors = inputs_of(client, random_qkv(**SHAPE), bias=bias)
    without, with_dbias = (
        client.attention_backward(*tensors, bias=bias, bias_gradient=x).stats.memory.scratch_bytes
        for x in (False, True)
    )
    assert 0 < with_dbias - without < 4 * bias.size + 256  # Scratch is aligned to 256 bytes.


@pytest.mark.parametrize("shape", [dict(batch=0), dict(q_len=0)], ids=str)
def test_a_bias_that_meets_no_score_gets_zeros(client, shape):
    options = dict(bias=SCORES[0, 0, 0], sinks=[1, 2, 3, 4])
    tensors = inputs_of(client, random_qkv(kv_len=53, **shape), **options)
    for transport in "unary", "stream":
        g = client.attention_backward(*tensors, bias_gradient=True, transport=transport, **options)
        assert g.dbias.tolist() == [0] * 53


def test_shards_of_the_keys_drop_what_the_whole_would(client):
    q, k, v = random_qkv(np.float32, q_len=20, kv_len=50)
    options = dict(causal=True, q_offset=30, dropout=0.5, seed=9)
    shards = [
        client.attention(q, k[:, keys], v[:, keys], k_offset=keys.start, **options)
        for keys in (slice(0, 33), slice(33, 50))
    ]
    merged = attnd.merge(shards)
    oracle.assert_accurate(merged.out, merged.lse, q, k, v, **options)


def test_the_rate_holds_and_heads_rows_sequences_and_seeds_are_independent(client):
    n, rate = 128, 0.1
    zeros, identity = np.zeros((2, n, 4, 8), np.float32), np.eye(n, dtype=np.float32)
    v = np.broadcast_to(identity[:, None], (2, n, 4, n))  # So out holds the weights.
    weights = np.stack(
        [client.attention(zeros, zeros, v, dropout=rate, seed=x).out for x in (0, 1)]
    )
    np.testing.assert_allclose(weights[weights != 0], 1 / n / (1 - rate), rtol=1e-5)
    # If all is as it should be, these are independent, with mean 0 and variance 1.
    z = ((weights == 0) - rate) / np.sqrt(rate * (1 - rate))
    assert abs(z.sum()) < 4 * np.sqrt(z.size)
    for axis in range(
        z.ndim
    ):  # The axes are the seed, the sequence, the row, the head and the key.
        along = np.moveaxis(z, axis, 0)
        neighbours = along[1:] * along[:-1]
        assert abs(neighbours.sum()) < 4 * np.sqrt(neighbours.size), axis
        sums = along.sum(0) / np.sqrt(len(along))
        assert abs(sums.var() - 1) < 4 * np.sqrt(5 / sums.size), axis


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(dropout=0.1), "seed: got nothing"),
        (dict(dropout=1.5, seed=1), "dropout: got 1.5"),
        (dict(dropout=0.1, seed=-1), "seed: got -1"),
        (dict(dropout=0.1, seed=1, first_head=-1), "first_head: got -1"),
        (dict(bias_gradient=True), "bias: got None"),
        (dict(dlse=np.zeros((2, 4, 37), np.float32)), r"dlse\.shape: got \[2, 4, 37\]"),
        (dict(dlse=np.zeros((2, 37, 4), np.float16)), r"dlse\.dtype"),
    ],
)
def test_bad_input_is_named(cpu_client, options, cause):
    with fails(match=cause):
        cpu_client.attention_backward(*inputs_of(cpu_client, random_qkv()), **options)


def test_an_older_server_is_named_and_gets_no_field_that_changes_nothing(cpu_client, cpu_address):
    tensors = inputs_of(cpu_client, random_qkv())
    with CallProxy(cpu_address) as proxy, attnd.Client(proxy.address) as old:
        proxy.hidden_features.add(attention_pb2.FEATURE_DROPOUT)
        proxy.hidden_features.add(attention_pb2.FEATURE_BIAS_AND_LSE_GRADIENTS)
        with fails(grpc.StatusCode.UNIMPLEMENTED, "no dropout"):
            old.attention(*tensors[1:4], dropout=0.1, seed=1)
        with fails(grpc.StatusCode.UNIMPLEMENTED, "no gradient of a bias or through lse"):
            old.attention_backward(*tensors, dlse=tensors[-1])
        old.attention(*tensors[1:4], dropout=0.0, seed=1, first_head=2)
        assert [request.options.ListFields() for request in proxy.requests] == [[]]
