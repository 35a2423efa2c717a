"""Gradients through the drop-ins and through Hugging Face models."""

import pytest

import oracle
from drop_ins import is_unsupported, randn
from oracle import torch

# isort: split
import torch.nn.functional as F

import attnd.torch
from attnd.torch import flash_attn_func, flash_attn_varlen_func
from attnd.torch import scaled_dot_product_attention as sdpa

SHAPES = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6)
MASK, BIAS = randn((2, 1, 5, 7))[0] > -1, randn((4, 5, 7))[0]


@pytest.fixture(autouse=True)
def _use(client):
    attnd.torch.set_client(client)
    yield
    attnd.torch.set_client(None)


def leaves(*shapes, dtype=torch.float32):
    return [x.requires_grad_() for x in randn(*shapes, dtype=dtype)]


def assert_as_pytorch(loss, inputs):
    """`loss` takes a function like PyTorch's, and the inputs."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(loss(F.scaled_dot_product_attention, *wide), wide)
    ours = torch.autograd.grad(loss(sdpa, *inputs), inputs)
    torch.testing.assert_close(ours, [x.float() for x in expected], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_drop_in_meets_the_accuracy_rule(dtype):
    dout, *qkv = leaves((2, 70, 4, 64), (2, 70, 4, 64), (2, 90, 2, 64), (2, 90, 2, 64), dtype=dtype)
    slopes, ends = torch.tensor([0.5, 0.25, 0.125, 0]), torch.arange(3, dtype=torch.int32)
    flash = dict(causal=True, window_size=(30, 0), softcap=4.0, alibi_slopes=slopes)
    meant = dict(causal=True, window=(30, 0), softcap=4.0, alibi_slopes=slopes)
    packed = *(x.flatten(0, 1) for x in qkv), 70 * ends, 90 * ends, 70, 90
    heads_first = sdpa(*(x.transpose(1, 2) for x in qkv), is_causal=True, enable_gqa=True)
    for out, options in [
        (flash_attn_func(*qkv, **flash), meant),
        (flash_attn_varlen_func(*packed, **flash, deterministic=True).view_as(dout), meant),
        (heads_first.transpose(1, 2), dict(causal=True, q_offset=0)),
    ]:
        gradients = torch.autograd.grad(out, qkv, dout.detach())
        oracle.assert_accurate_gradients([*gradients, None], dout, *qkv, **options)


def test_a_latent_k_gets_the_gradient_of_the_v_that_views_it():
    def loss(attend, q, k):
        return attend(q, k, k[..., :512], is_causal=True, enable_gqa=True).sin().sum()

    assert_as_pytorch(loss, leaves((1, 2, 7, 576), (1, 1, 7, 576)))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (SHAPES, dict(attn_mask=MASK, scale=0.7)),
        (SHAPES, dict(attn_mask=BIAS)),
        (SHAPES, dict(attn_mask=torch.ones(5, 7, dtype=torch.bool).tril(1))),
        (((3, 2, 4, 5, 8), (2, 1, 7, 8), (3, 1, 4, 7, 6)), {}),
        (((5, 8), (2, 4, 7, 8), (7, 6)), dict(is_causal=True)),
        (((2, 12, 5, 8), (2, 2, 7, 8), (2, 3, 7, 6)), dict(enable_gqa=True)),
        (((2, 4, 0, 8), *SHAPES[1:]), {}),
        (((2, 4, 5, 0), (2, 4, 7, 0), SHAPES[2]), dict(scale=1.0)),
    ],
)
def test_masks_and_broadcast_inputs_agree_with_pytorch(shapes, options):
    def loss(function, q, k, v):
        own = {name: x.to(q.dtype) if x is BIAS else x for name, x in options.items()}
        return function(q, k, v, **own).sin().sum()

    assert_as_pytorch(loss, leaves(*shapes))


@pytest.mark.parametrize("reduce", [torch.sum, lambda x: x.mT[..., ::2].square().mean()])
def test_dout_may_be_expanded_or_strided_and_inputs_may_be_one(reduce):
    assert_as_pytorch(lambda f, x: reduce(f(x, x, x.detach())), leaves(SHAPES[0]))


def test_a_mask_that_was_kept_from_an_evaluation_serves_training():
    with torch.inference_mode():
        mask = MASK.clone()
    assert_as_pytorch(lambda attend, *qkv: attend(*qkv, mask).square().sum(), leaves(*SHAPES))


def test_jagged_tensors_agree_with_pytorch():
    offsets = torch.tensor([0, 3, 10])

    def loss(function, *rows):
        if function is sdpa:
            nested = [torch.nested.nested_tensor_from_jagged(x, offsets) for x in rows]
            return sdpa(*(x.transpose(1, 2) for x in nested)).values().sin().sum()
        sequences = zip(*(x.transpose(0, 1).split([3, 7], 1) for x in rows), strict=True)
        return sum(function(*qkv).sin().sum() for qkv in sequences)

    assert_as_pytorch(loss, leaves(*[(10, 2, 8)] * 3))


def test_it_works_compiled_checkpointed_and_under_torch_func():
    from torch.utils.checkpoint import checkpoint

    def loss(q, k, v):
        return sdpa(2 * q, k, v, MASK).sin().sum()

    qkv = leaves(*SHAPES)
    expected = torch.autograd.grad(loss(*qkv), qkv)
    for ours in [
        torch.autograd.grad(torch.compile(loss, backend="eager")(*qkv), qkv),
        torch.autograd.grad(checkpoint(loss, *qkv, use_reentrant=False), qkv),
        torch.func.grad(lambda *qkv: sdpa(2 * qkv[0], *qkv[1:], MASK).sin().sum(), (0, 1, 2))(*qkv),
    ]:
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_deterministic_reaches_the_server(client, monkeypatch):
    modes, backward = [], client.attention_backward

    def recorded(*tensors, **options):
        modes.append(options["deterministic"])
        return backward(*tensors, **options)

    monkeypatch.setattr(client, "attention_backward", recorded)
    (x,) = leaves(SHAPES[0])
    for out in (
        sdpa(x, x, x),
        flash_attn_func(x, x, x),
        flash_attn_func(x, x, x, deterministic=True),
    ):
        out.sum().backward()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    flash_attn_func(x, x, x).sum().backward()
    assert modes == [True, False, True, True]


def test_no_gradient_is_silently_wrong():
    (x,) = leaves(SHAPES[0])
    with is_unsupported("alibi_slopes: .* needs a gradient"):
        flash_attn_func(x, x, x, alibi_slopes=torch.ones(5, requires_grad=True))
    (first,) = torch.autograd.grad(sdpa(x, x, x).sum(), x, create_graph=True)
    with is_unsupported("no second derivatives"):
        (first.square().sum() + x.sum()).backward()
    out = sdpa(x, x, x, bias := BIAS[..., :5].clone())
    bias.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.fixture
def tiny_models(client):
    import tiny_models

    # isort: split
    import attnd.transformers

    attnd.transformers.register(client)
    return tiny_models


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_a_models_gradients_agree_with_eager_attention(tiny_models, name, packed):
    inputs = tiny_models.prompts(20, 9, side="right")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    if packed:
        positions = torch.arange(20).expand(2, 20) % 8
        inputs = dict(input_ids=inputs["input_ids"], position_ids=positions, use_cache=False)
    gradients = []
    for model in tiny_models.pair.__wrapped__(name):
        model(**inputs, labels=labels).loss.backward()
        gradients.append({name: x.grad for name, x in model.named_parameters()})
    assert any("sinks" in key and x.any() for key, x in gradients[1].items()) == (name == "gpt_oss")
    torch.testing.assert_close(gradients[1], gradients[0], rtol=1e-4, atol=1e-5)


def test_a_small_transformer_follows_the_same_loss_curve(tiny_models):
    curves = []
    for model in tiny_models.pair.__wrapped__("llama"):
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-3)
        generator, losses = torch.Generator().manual_seed(0), []
        for _ in range(50):
            ids = (torch.randint(20, (8, 1), generator=generator) + 3 * torch.arange(24)) % 20 + 2
            loss = model(input_ids=ids, labels=ids).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
    local, ours = curves
    difference = (ours - local).abs().max()
    print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}; the largest difference is {difference:.1e}")
    assert ours[-1] < ours[0] / 4
    assert difference < 1e-4
