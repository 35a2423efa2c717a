"""attention_backward, against PyTorch's autograd and on every transport."""

import itertools

import grpc
import ml_dtypes
import numpy as np
import pytest

import attnd
import oracle
from proxies import CallProxy
from splits import OPTIONS, SHAPE, parts_of
from support import (
    fails,
    random_qkv,
    sharing_server,
)
from test_backward_reference import draw

Code = grpc.StatusCode
NAMES = "dq", "dk", "dv", "dsinks", "dbias"
pytestmark = pytest.mark.filterwarnings("error:attnd")  # Going over the wire instead is a failure.


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def address(request):
    with sharing_server(device=request.param) as server:
        yield server.address


def inputs_of(client, qkv, **options):
    r = client.attention(*qkv, **options)
    dout = np.random.default_rng(1).standard_normal(r.out.shape, np.float32).astype(r.out.dtype)
    return dout, *qkv, r.out, r.lse


def assert_same_bits(result, expected):
    for name in NAMES:
        ours, theirs = getattr(result, name), getattr(expected, name)
        if ours is not None or theirs is not None:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours.tobytes() == theirs.tobytes(), name


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_options_agree_with_autograd(client, seed):
    (dout, *qkv), options = draw(seed)
    r = client.attention(*qkv, **options)
    g = client.attention_backward(dout, *qkv, r.out, r.lse, deterministic=seed % 2 == 0, **options)
    assert (g.dsinks is None) == ("sinks" not in options)
    oracle.assert_accurate_gradients([getattr(g, name) for name in NAMES], dout, *qkv, **options)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_arrays_of_several_tiles_agree_with_autograd(client, dtype, d):
    qkv = random_qkv(dtype, q_len=150, kv_len=300, d=d)
    options = dict(causal=True, sinks=np.array([1, -2, 3, 0], np.float32))
    tensors = inputs_of(client, qkv, **options)
    g = client.attention_backward(*tensors, **options)
    gradients = [getattr(g, name) for name in NAMES]
    assert all(type(x) is np.ndarray and x.flags.writeable for x in gradients[:4])
    assert g.stats.kernel
    oracle.assert_accurate_gradients(gradients, *tensors[:4], **options)


def assert_same_on_every_transport(api, address, monkeypatch, qkv, options):
    monkeypatch.setattr("attnd.split._plan._LEAST_PART_BYTES", 1)
    monkeypatch.setattr("attnd.split._plan._MOST_GROWTH", 100)
    monkeypatch.setattr("attnd.regions._host_placer._LEAST_BYTES", 0)
    monkeypatch.setattr("attnd.wire._request._CHUNK_BYTES", 5000)
    with api.Client(address, connections=1) as client:
        tensors = inputs_of(client, qkv, **options)
        whole = client.attention_backward(*tensors, transport="unary", **options)
        assert_same_bits(client.attention_backward(*tensors, transport="stream", **options), whole)
    for connections, transport in itertools.product([2, 9], ["auto", "stream"]):
        with api.Client(address, connections=connections) as client:
            split = client.attention_backward(*tensors, transport=transport, **options)
        assert parts_of(split) > 1
        assert_same_bits(split, whole)
    with api.Client(address, shared_memory=True) as client:
        assert_same_bits(client.attention_backward(*tensors, **options), whole)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_transport_gives_the_same_bits(address, monkeypatch, name):
    assert_same_on_every_transport(attnd, address, monkeypatch, random_qkv(**SHAPE), OPTIONS[name])


def test_a_ragged_batch_gives_the_same_bits_on_every_transport(api, address, monkeypatch):
    q_ends, k_ends = [0, 70, 70, 71, 200, 205], [0, 5, 75, 75, 300, 301]
    options = dict(cu_seqlens_q=q_ends, cu_seqlens_k=k_ends, causal=True, sinks=[1, 2, 3, 4])
    qkv = [x[0] for x in random_qkv(ml_dtypes.bfloat16, batch=1, q_len=205, kv_len=301)]
    assert_same_on_every_transport(api, address, monkeypatch, qkv, options)


@pytest.mark.parametrize("transport", ["unary", "stream"])
@pytest.mark.parametrize("shape", [dict(batch=0), dict(q_len=0), dict(kv_len=0)], ids=str)
def test_empty_tensors_give_zeros(client, shape, transport):
    options = dict(sinks=[1, 2, 3, 4], transport=transport)
    qkv = random_qkv(**shape)
    g = client.attention_backward(*inputs_of(client, qkv, **options), **options)
    assert [getattr(g, name).shape for name in NAMES[:4]] == [*(x.shape for x in qkv), (4,)]
    assert not any(getattr(g, name).any() for name in NAMES[:4])


def test_dout_may_have_any_strides(cpu_client):
    _, *rest = inputs_of(cpu_client, random_qkv())
    dout = np.broadcast_to(np.arange(64, dtype=">f2"), rest[0].shape)
    expected = cpu_client.attention_backward(dout.astype(np.float16, order="C"), *rest)
    for transport in "unary", "stream":
        assert_same_bits(cpu_client.attention_backward(dout, *rest, transport=transport), expected)


def test_deterministic_is_sent(proxy):
    with attnd.Client(proxy.address) as client:
        tensors = inputs_of(client, random_qkv())
        client.attention_backward(*tensors)
        client.attention_backward(*tensors, deterministic=False)
    modes = [request.backward.deterministic for request in proxy.requests[1:]]
    assert modes == [True, False]


@pytest.mark.parametrize(
    ("index", "spoil", "cause"),
    [
        (0, lambda x: x[:, 1:], r"dout\.shape: got \[2, 36, 4, 64\], expected .*\[2, 37, 4, 64\]"),
        (0, lambda x: x.astype(np.float32), r"dout\.dtype"),
        (4, lambda x: None, "out: got NoneType"),
        (5, lambda x: x.swapaxes(1, 2), r"lse\.shape: got \[2, 4, 37\]"),
        (5, lambda x: x.astype(np.float16), r"lse\.dtype"),
    ],
)
def test_bad_input_is_named(cpu_client, index, spoil, cause):
    tensors = list(inputs_of(cpu_client, random_qkv()))
    tensors[index] = spoil(tensors[index])
    with fails(match=cause):
        cpu_client.attention_backward(*tensors)


def test_deterministic_is_a_flag_of_the_backward_pass(cpu_client):
    tensors = inputs_of(cpu_client, random_qkv())
    with fails(match="deterministic: got 'no'"):
        cpu_client.attention_backward(*tensors, deterministic="no")
    with pytest.raises(TypeError, match="'deterministic'"):
        cpu_client.attention(*tensors[1:4], deterministic=True)


@pytest.mark.parametrize("address", ["cpu"], indirect=True)
def test_a_server_without_the_feature_is_named(api, address, client):
    tensors = inputs_of(client, random_qkv(q_len=500))
    with CallProxy(address) as proxy:
        proxy.hidden_features.add(attnd.v1.attention_pb2.FEATURE_BACKWARD)
        for shared, transport in (False, "unary"), (False, "stream"), (True, "auto"):
            with (
                api.Client(proxy.address, shared_memory=shared) as old,
                fails(Code.UNIMPLEMENTED, "no backward pass"),
            ):
                old.attention_backward(*tensors, transport=transport)
        assert set(proxy.calls) == {"GetServerInfo"}
