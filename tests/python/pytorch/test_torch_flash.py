"""The drop-ins for FlashAttention's functions."""

import pytest

import oracle
from drop_ins import randn
from oracle import torch
from support import fails

# isort: split
import attnd.torch
from attnd.torch import flash_attn_func, flash_attn_varlen_func

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
Q_ENDS, K_ENDS = (torch.tensor(x, dtype=torch.int32) for x in ([0, 3, 3, 20], [0, 9, 11, 25]))
# As FlashAttention's arguments, and as the oracle's.
OPTIONS = [
    ({}, {}),
    (dict(causal=True, softmax_scale=0.3), dict(causal=True, scale=0.3)),
    (dict(window_size=(4, 2), softcap=-1.0), dict(window=(4, 2))),
    (dict(causal=True, window_size=(4, 2)), dict(window=(4, 0))),
    (dict(window_size=(-2, 2)), dict(window=(None, 2))),
    (dict(window_size=(4, -(2**70))), dict(window=(4, None))),
    (dict(softcap=2.0, alibi_slopes=SLOPES), dict(softcap=2.0, alibi_slopes=SLOPES)),
]


@pytest.fixture(autouse=True)
def _use(client):
    attnd.torch.set_client(client)
    yield
    attnd.torch.set_client(None)


def packed():
    return randn((20, 4, 32), (25, 2, 32), (25, 2, 32), dtype=torch.float16)


@pytest.mark.parametrize(("options", "meaning"), OPTIONS)
def test_a_batch(options, meaning):
    qkv = randn((2, 11, 4, 32), (2, 19, 2, 32), (2, 19, 2, 32), dtype=torch.bfloat16)
    out, lse, dropped = flash_attn_func(*qkv, **options, return_attn_probs=True)
    oracle.assert_accurate(out, lse.transpose(1, 2), *qkv, **meaning)
    assert dropped is None
    assert torch.equal(flash_attn_func(*qkv, **options), out)


@pytest.mark.parametrize(("options", "meaning"), OPTIONS)
def test_packed_sequences(options, meaning):
    qkv = packed()
    out, lse, _ = flash_attn_varlen_func(
        *qkv, Q_ENDS, K_ENDS, 17, 14, **options, return_attn_probs=True
    )
    oracle.assert_accurate(out, lse.T, *qkv, cu_seqlens_q=Q_ENDS, cu_seqlens_k=K_ENDS, **meaning)


def test_the_arguments_have_flashattentions_order():
    qkv = packed()
    ordered = (0.0, 0.3, True, (4, -1), 2.0, SLOPES, True, True)
    meaning = dict(scale=0.3, causal=True, window=(4, -1), softcap=2.0, alibi_slopes=SLOPES)
    out, lse, _ = flash_attn_varlen_func(*qkv, Q_ENDS, K_ENDS, 17, 14, *ordered, None)
    oracle.assert_accurate(out, lse.T, *qkv, cu_seqlens_q=Q_ENDS, cu_seqlens_k=K_ENDS, **meaning)
    batch = [x[None] for x in qkv]
    out, lse, _ = flash_attn_func(*batch, *ordered)
    oracle.assert_accurate(out, lse.mT, *batch, **meaning)


def test_rows_past_the_last_sequence_are_zero():
    qkv = packed()
    whole = flash_attn_varlen_func(*qkv, Q_ENDS, K_ENDS, 17, 14)
    out = flash_attn_varlen_func(*qkv, Q_ENDS[:-1], K_ENDS[:-1], 3, 9)
    assert torch.equal(out, torch.cat([whole[:3], torch.zeros_like(whole[3:])]))


def test_a_block_table_picks_the_pages():
    q, k, v = randn((20, 4, 32), (6, 8, 2, 32), (6, 8, 2, 32), dtype=torch.float16)
    table = torch.tensor([[4, 0], [2, -1], [5, 1]], dtype=torch.int32)
    flat = [torch.cat([x[4], x[0, :1], x[2, :2], x[5], x[1, :6]]) for x in (k, v)]
    expected = flash_attn_varlen_func(q, *flat, Q_ENDS, K_ENDS, 17, 14)
    out = flash_attn_varlen_func(q, k, v, Q_ENDS, K_ENDS, 17, 14, block_table=table)
    assert torch.equal(out, expected)
    for wrong, cause in [(table + 1, "got page 6, expected 0 to 5"), (table[:, :1], r"\[3, 1\]")]:
        with fails(match=f"block_table.*{cause}"):
            flash_attn_varlen_func(q, k, v, Q_ENDS, K_ENDS, 17, 14, block_table=wrong)


def test_what_cannot_be_computed_raises():
    q, k, v = packed()
    with fails(match="max_seqlen_q: got 1, expected at least"):
        flash_attn_varlen_func(q, k, v, Q_ENDS, K_ENDS, 1, 14, 0.1, return_attn_probs=True)
    with fails(match=r"q\.shape: .* rank 3"):
        flash_attn_varlen_func(q[None], k, v, Q_ENDS, K_ENDS, 17, 14)
    with fails(match="cu_seqlens_k"):
        flash_attn_varlen_func(q, k, v, Q_ENDS, 2 * K_ENDS, 17, 14)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("count", [2, 3], ids=["kv", "qkv"])
def test_a_packed_form_is_the_plain_form_on_its_parts(count, ragged):
    (qkv,) = randn((20, 3, 4, 32) if ragged else (2, 10, 3, 4, 32))
    qkv.requires_grad_()
    ordered = (0.0, 0.3, True, (4, -1), 2.0, SLOPES, True, True)
    lengths = (Q_ENDS, Q_ENDS, 17, 17) if ragged else ()
    prefix = "flash_attn_varlen" if ragged else "flash_attn"
    plain = getattr(attnd.torch, f"{prefix}_func")(*qkv.unbind(-3), *lengths, *ordered)
    if count == 3:
        ours = getattr(attnd.torch, f"{prefix}_qkvpacked_func")(qkv, *lengths[1:3], *ordered)
    else:
        function = getattr(attnd.torch, f"{prefix}_kvpacked_func")
        ours = function(qkv[..., 0, :, :], qkv[..., 1:, :, :], *lengths, *ordered)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    gradients = (torch.autograd.grad(x[0].sin().sum(), qkv) for x in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_packed_form_names_a_wrong_shape():
    with fails(match=r"qkv\.shape: got \[1, 5, 2, 4, 8\], .*\[batch, length, 3, heads, d\]"):
        attnd.torch.flash_attn_qkvpacked_func(torch.ones(1, 5, 2, 4, 8))


def test_gradients_reach_shared_pages_and_skip_rows_outside_the_sequences():
    q, k, v = (x.requires_grad_() for x in randn((9, 4, 8), (3, 4, 2, 8), (3, 4, 2, 8)))
    q_ends, k_ends = torch.tensor([1, 3, 8]), torch.tensor([0, 6, 11])
    table = torch.tensor([[2, 0], [2, 1]])
    ours = flash_attn_varlen_func(q, k, v, q_ends, k_ends, 5, 6, block_table=table)
    flat = [torch.cat([x[2], x[0, :2], x[2], x[1, :1]]) for x in (k, v)]
    expected = flash_attn_varlen_func(q[1:8], *flat, q_ends - 1, k_ends, 5, 6)
    assert torch.equal(ours, torch.nn.functional.pad(expected, (0, 0, 0, 0, 1, 1)))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (q, k, v)) for x in (ours, expected)))


@pytest.mark.parametrize(("options", "meaning"), OPTIONS)
def test_a_kvcache_takes_the_same_options(options, meaning):
    q, k, v = randn((2, 3, 4, 32), (2, 19, 2, 32), (2, 19, 2, 32), dtype=torch.float16)
    out, lse = attnd.torch.flash_attn_with_kvcache(q, k, v, **options, return_softmax_lse=True)
    oracle.assert_accurate(out, lse.mT, q, k, v, **meaning)
