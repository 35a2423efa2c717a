"""attnd.torch.scaled_dot_product_attention against PyTorch's, in float64."""

import math
import random
import subprocess
import sys

import grpc
import pytest

from drop_ins import is_unsupported, randn, record_calls
from oracle import torch
from support import fails, skip_without_gpu

# isort: split
import torch.nn.functional as F
from torch.nn.attention import bias

import attnd.torch
from attnd.torch import scaled_dot_product_attention as sdpa

SHAPES = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6)


@pytest.fixture(autouse=True)
def calls(cpu_client):
    attnd.torch.set_client(cpu_client)
    yield record_calls(cpu_client)
    attnd.torch.set_client(None)


def assert_as_pytorch(q, k, v, mask=None, **options):
    out = sdpa(q, k, v, mask, **options)
    assert (out.dtype, out.device) == (q.dtype, q.device)
    if mask is not None and options.pop("is_causal", False):  # Only some of its kernels take both.
        mask = mask & torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **options)
    # The project's bound, for scores and values below 8.
    bound = 8 * torch.finfo(q.dtype).eps if q.dtype != torch.float32 else 1e-5
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=bound)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", [(70, 70), (5, 90), (90, 5), (1, 9)], ids=str)
def test_causal_is_aligned_top_left(client, dtype, lengths):
    attnd.torch.set_client(client)
    q_len, kv_len = lengths
    qkv = randn((2, 4, q_len, 64), (2, 2, kv_len, 64), (2, 2, kv_len, 64), dtype=dtype)
    assert_as_pytorch(*qkv, is_causal=True, enable_gqa=True)


def test_random_ranks_broadcasts_strides_and_masks(calls):
    draw = random.Random(0)
    torch.manual_seed(0)

    def some_of(axes):
        return [draw.choice([1, axis, axis]) for axis in axes][draw.choice([0, 0, 0, 1, 2]) :]

    def tensor(*shape):
        order = draw.sample(range(len(shape)), len(shape))
        stored = torch.randn([2 * shape[axis] for axis in order])
        return stored[(slice(None, None, 2),) * len(shape)].movedim(list(range(len(shape))), order)

    for _ in range(200):
        leading = [draw.randint(1, 3) for _ in range(draw.randint(0, 4))]
        q_len, kv_len, d, dv = (draw.randint(1, 6) for _ in range(4))
        q, k = tensor(*some_of(leading), q_len, d), tensor(*some_of(leading), kv_len, d)
        v = tensor(*some_of(leading), kv_len, dv)
        scores = (q @ k.mT).shape
        mask = tensor(*some_of(scores[:-2]), draw.choice([1, q_len]), draw.choice([1, kv_len]))
        mask = draw.choice([None, mask, mask > 0, (mask > 0).expand(scores), mask.relu().log()])
        is_causal = (mask is None or mask.dtype == torch.bool) and draw.random() < 0.3
        scale = draw.choice([None, 0.0, 0.7, -0.5])
        assert_as_pytorch(q, k, v, mask, is_causal=is_causal, scale=scale)
    assert len(calls) == 200


@pytest.mark.parametrize(("k_heads", "v_heads"), [(3, 3), (1, 1), (2, 3), (12, 4), (1, 6)])
def test_key_and_value_may_each_have_fewer_heads(k_heads, v_heads):
    *qkv, mask = randn((2, 12, 5, 8), (2, k_heads, 7, 8), (1, v_heads, 7, 8), (12, 5, 7))
    assert_as_pytorch(*qkv, mask, enable_gqa=True)


@pytest.mark.parametrize("axis", ["batch", "heads", "q_len", "kv_len", "dv"])
def test_any_axis_may_be_empty(axis):
    sizes = dict(batch=2, heads=3, q_len=4, kv_len=5, d=6, dv=7) | {axis: 0}
    b, h, q_len, kv_len, d, dv = sizes.values()
    qkv = randn((b, h, q_len, d), (b, h, kv_len, d), (b, h, kv_len, dv))
    assert_as_pytorch(*qkv)
    assert_as_pytorch(*qkv, torch.ones(b, h, q_len, kv_len, dtype=torch.bool).tril())


def test_with_no_head_dim_all_keys_weigh_the_same():
    q, k, v = randn((2, 1, 0), (2, 5, 0), (2, 5, 7))
    torch.testing.assert_close(sdpa(q, k, v), v.mean(1, keepdim=True))


def test_a_hidden_row_is_zero_but_one_of_lowest_floats_is_the_mean(client):
    attnd.torch.set_client(client)
    q, k, v, mask = randn(*SHAPES, (5, 7))
    mask[1], mask[3] = -math.inf, torch.finfo(torch.float32).min
    out = assert_as_pytorch(q, k, v, mask)
    assert out[:, :, 1].count_nonzero() == 0
    torch.testing.assert_close(out[:, :, 3], v.mean(2))


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_a_band_with_padding_is_not_sent_dense(calls, padded, additive):
    qkv = randn((2, 2, 9, 8), (2, 2, 12, 8), (2, 2, 12, 8))
    keys = torch.arange(12) >= torch.tensor([0, 5 * padded])[:, None, None, None]
    for first in range(-10, 13, 2):
        for last in range(first - 1, 14, 3):
            mask = torch.ones(9, 12, dtype=torch.bool).triu(first).tril(last) & keys
            assert_as_pytorch(*qkv, mask.float().log() if additive else mask)
            assert_as_pytorch(*qkv, mask, is_causal=True)
    assert max(call.extra_bytes for call in calls) <= keys.nbytes


def test_a_band_with_a_hole_is_sent_whole(calls):
    mask = torch.ones(5, 7, dtype=torch.bool).tril()
    mask[3, 1] = False
    assert_as_pytorch(*randn(*SHAPES), mask.expand(2, 4, 5, 7))
    assert calls[0].extra_bytes == mask.nbytes


@pytest.mark.parametrize(
    ("make", "last"), [(bias.causal_upper_left, 0), (bias.causal_lower_right, 2)]
)
def test_a_causal_bias_is_an_alignment(make, last):
    qkv = randn(*SHAPES)
    expected = F.scaled_dot_product_attention(*qkv, torch.ones(5, 7, dtype=torch.bool).tril(last))
    torch.testing.assert_close(sdpa(*qkv, make(5, 7)), expected)


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors_are_one_ragged_request(calls, is_causal):
    qs, ks = randn((3, 2, 8), (6, 2, 8)), randn((5, 2, 8), (4, 2, 8))
    q, k = (torch.nested.nested_tensor(x, layout=torch.jagged).transpose(1, 2) for x in (qs, ks))
    out = sdpa(q, k, k, is_causal=is_causal)
    assert (out.shape, len(calls)) == (q.shape, 1)
    for ours, one_q, one_k in zip(out.unbind(), q.unbind(), k.unbind(), strict=True):
        expected = F.scaled_dot_product_attention(one_q, one_k, one_k, is_causal=is_causal)
        torch.testing.assert_close(ours, expected)


def test_the_result_has_the_layout_of_query():
    q, k, v = randn(*SHAPES)
    assert sdpa(q, k, v).is_contiguous()
    assert (
        sdpa(q.transpose(1, 2).contiguous().transpose(1, 2), k, v).transpose(1, 2).is_contiguous()
    )


def test_autocast_applies():
    q, k, v, mask = randn(*SHAPES, (5, 7))
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(q, k, v.bfloat16(), mask)
    assert torch.equal(out, assert_as_pytorch(*(x.bfloat16() for x in (q, k, v, mask))))


def test_cuda_tensors_give_a_cuda_tensor():
    if not torch.cuda.is_available():
        skip_without_gpu("PyTorch sees none", built_for_one=bool(torch.version.cuda))
    qkv = [x.cuda() for x in randn(*SHAPES)]
    assert_as_pytorch(*qkv, torch.ones(5, 7, dtype=torch.bool, device="cuda").tril())


def test_it_runs_inside_a_compiled_function():
    qkv = randn(*SHAPES)
    compiled = torch.compile(lambda q, k, v: sdpa(2 * q, k, v) + 1, backend="eager")
    assert torch.equal(compiled(*qkv), sdpa(2 * qkv[0], *qkv[1:]) + 1)


@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask"])
def test_a_derivative_that_attnd_lacks_raises(name):
    inputs = dict(zip(["query", "key", "value", "attn_mask"], randn(*SHAPES, (5, 7)), strict=True))
    with torch.autograd.forward_ad.dual_level(), is_unsupported(f"{name}: .* no forward-mode"):
        sdpa(**inputs | {name: torch.autograd.forward_ad.make_dual(inputs[name], inputs[name])})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda q, k, v: (q.numpy(), k, v), "query: got ndarray"),
        (lambda q, k, v: (q.double(), k.double(), v.double()), "dtype: got float64"),
        (lambda *qkv: [x.to(torch.float8_e4m3fn) for x in qkv], "dtype: got float8_e4m3fn"),
        (lambda q, k, v: (q, k.half(), v), r"key\.dtype: got torch.float16"),
        (lambda q, k, v: (q[0, 0, 0], k, v), r"query\.shape: got \[8\]"),
        (lambda q, k, v: (q, k[:, :2], v[:, :2]), r"key\.shape: .* enable_gqa=True"),
        (lambda q, k, v: (q, k[:, :3], v, None, 0, False, None, True), "heads that divide"),
        (lambda q, k, v: (q, k[..., :4], v), r"key\.shape: .* last axis of 8"),
        (lambda q, k, v: (q, k, v[:, :, :3]), r"value\.shape: .* length of 7"),
        (lambda *qkv: (*qkv, torch.ones(2, 7)), r"attn_mask\.shape: got \[2, 7\]"),
        (lambda *qkv: (*qkv, torch.ones(5, 7).long()), r"attn_mask\.dtype: got torch.int64"),
        (lambda *qkv: (*qkv, bias.causal_lower_right(5, 9)), r"CausalBias of lengths \(5, 9\)"),
    ],
)
def test_bad_input_is_named(spoil, cause):
    with fails(match=cause):
        sdpa(*spoil(*randn(*SHAPES)))


def test_the_environment_names_the_server_unless_a_client_is_set(monkeypatch, cpu_address, calls):
    monkeypatch.setenv("ATTND_SERVER", cpu_address)
    assert_as_pytorch(*randn(*SHAPES))
    attnd.torch.set_client(None)
    assert_as_pytorch(*randn(*SHAPES))
    assert len(calls) == 1
    assert attnd.torch.get_client() is attnd.torch.get_client()

    monkeypatch.delenv("ATTND_SERVER")
    with fails(grpc.StatusCode.FAILED_PRECONDITION, "set_client.*ATTND_SERVER"):
        sdpa(*randn(*SHAPES))
    with fails(match="client: got .*, expected an attnd.Client"):
        attnd.torch.set_client(cpu_address)


def test_importing_attnd_imports_neither_torch_nor_transformers():
    code = "import attnd, sys; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
