"""Dropout, learned biases and merged shards, through the drop-ins and Hugging Face models."""

import copy

import pytest

from drop_ins import is_unsupported, randn, record_calls
from oracle import torch
from support import fails

# isort: split
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnd.torch
from attnd.torch import flash_attn_func, flash_attn_varlen_func
from attnd.torch import scaled_dot_product_attention as sdpa

Q, K, V, BIAS = randn((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (2, 4, 5, 7))


@pytest.fixture(autouse=True)
def calls(client):
    attnd.torch.set_client(client)
    torch.compiler.reset()
    yield record_calls(client)
    attnd.torch.set_client(None)


def value_and_gradients(function, *inputs):
    torch.manual_seed(0)
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out.sin().sum(), leaves)


def assert_as(ours, exact, *inputs):
    expected = value_and_gradients(exact, *(x.double() for x in inputs))
    got = value_and_gradients(ours, *inputs)
    assert_close(got, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def dropped(q, k, v, bias=None):
    return sdpa(q, k, v, bias, dropout_p=0.4)


def test_the_seed_comes_from_pytorchs_generator_and_only_dropout_takes_one():
    torch.manual_seed(3)
    first, second = dropped(Q, K, V), dropped(Q, K, V)
    torch.manual_seed(3)
    sdpa(Q, K, V)
    assert torch.equal(dropped(Q, K, V), first)
    assert not torch.equal(first, second)
    assert not sdpa(Q, K, V, dropout_p=1.0).any()
    with fails(match="dropout: got -0.1"):
        sdpa(Q, K, V, dropout_p=-0.1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ],
    ids=["checkpoint", "compile"],
)
def test_a_transformed_call_drops_the_same_weights_in_both_passes(transform):
    expected = value_and_gradients(dropped, Q, K, V, BIAS)
    assert_close(value_and_gradients(transform(dropped), Q, K, V, BIAS), expected, rtol=0, atol=0)


def test_vmap_says_whether_its_calls_share_their_dropout():
    def attend(q):
        out, _, signs = flash_attn_func(q, q, q, 0.4, return_attn_probs=True)
        return out, signs

    twice = Q.expand(2, *Q.shape)
    for randomness in "same", "different":
        for result in torch.vmap(attend, randomness=randomness)(twice):
            assert torch.equal(*result) == (randomness == "same")
    with fails(match="dropout_p: .* randomness"):
        torch.vmap(attend)(twice)


def with_signs(signs, q, k, v):
    """Takes [..., length, heads, d], and attends as dropout 0.25 with these signs would."""
    weights = (torch.einsum("...qhd,...khd->...hqk", q, k) / 8**0.5).softmax(-1)
    kept = signs[..., : weights.shape[-2], : weights.shape[-1]] >= 0
    return torch.einsum("...hqk,...khd->...qhd", weights * kept / 0.75, v)


def test_return_attn_probs_recovers_the_mask():
    signs = []

    def dense(*qkv):
        out, _, signs[:] = flash_attn_func(*qkv, 0.25, return_attn_probs=True)
        return out

    def packed(*qkv):
        ends = torch.tensor([0, 4, 10]), torch.tensor([0, 9, 14])
        out, _, signs[:] = flash_attn_varlen_func(*qkv, *ends, 6, 9, 0.25, return_attn_probs=True)
        return out

    def exact_packed(q, k, v):
        each = zip(signs, q.split([4, 6]), k.split([9, 5]), v.split([9, 5]), strict=True)
        return torch.cat([with_signs(*sequence) for sequence in each])

    qkv = [x.transpose(1, 2) for x in (Q, K, V)]
    value_and_gradients(dense, *qkv)
    assert_as(dense, lambda *x: with_signs(torch.stack(signs), *x), *qkv)
    rows = [x.flatten(0, 1) for x in qkv]
    value_and_gradients(packed, *rows)
    assert_as(packed, exact_packed, *rows)


@pytest.mark.parametrize(
    "bias",
    [
        BIAS,
        BIAS[0],
        BIAS[:, :1, :1],
        BIAS[0, 0].expand(2, 4, 5, 7),
        torch.zeros(5, 7),
        torch.full((5, 7), -torch.inf).triu(2),
    ],
    ids=["full", "of heads", "of keys", "expanded", "zeros", "a band"],
)
def test_an_additive_mask_gets_its_gradient(bias):
    assert_as(sdpa, F.scaled_dot_product_attention, Q, K, V, bias)


def test_each_example_gets_its_own_gradient_of_a_shared_bias():
    gradient = torch.func.grad(lambda bias, q: sdpa(q, K, V, bias).sin().sum())
    examples = torch.stack([Q, Q.cos()])
    expected = torch.stack([gradient(BIAS[0], q) for q in examples])
    assert_close(torch.vmap(gradient, (None, 0))(BIAS[0], examples), expected)


def test_merged_shards_train_as_the_whole_does():
    def sharded(q, k, v):
        shards = []
        for keys in slice(0, 3), slice(3, 7):
            out, lse, _ = flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
            shards.append(attnd.Result(out, lse.mT))
        return attnd.merge(shards).out

    def whole(*qkv):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)

    assert_as(sharded, whole, *(x.transpose(1, 2) for x in (Q, K, V)))


def test_a_merge_of_rows_that_see_no_key_gives_no_nan():
    def merged(q, k):
        out, lse, _ = flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
        return attnd.merge([attnd.Result(out, lse.mT)] * 2).out

    inputs = Q, K[:, :2, :5]  # The first two of the four queries stand before every key.
    assert_close(
        value_and_gradients(merged, *inputs),
        value_and_gradients(lambda q, k: flash_attn_func(q, k, k, causal=True), *inputs),
    )


@pytest.fixture
def tiny_models(client):
    import tiny_models

    # isort: split
    import attnd.transformers

    attnd.transformers.register(client)
    return tiny_models


def tiny(tiny_models, name):
    if name == "t5" and tiny_models.needs_t5.args[0]:
        pytest.skip(tiny_models.needs_t5.kwargs["reason"])
    return copy.deepcopy(tiny_models.pair(name))


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_a_model_trains_with_its_default_dropout(tiny_models, calls, name):
    model = tiny(tiny_models, name)[1].train()
    inputs, losses = tiny_models.prompts(12, 9, side="right"), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(0)
    for _ in range(25):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert {call.options["dropout"] for call in calls} == {0.1}
    assert len({int(call.options["seed"]) for call in calls}) == len(calls)


@pytest.mark.parametrize("name", ["t5", "doge"])
def test_a_models_learned_bias_gets_the_gradient_that_eager_gives(tiny_models, name):
    inputs, gradients = tiny_models.prompts(12, 9, side="right"), []
    for model in tiny(tiny_models, name):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append({name: x.grad for name, x in model.named_parameters()})
    biases = [x for key, x in gradients[1].items() if "attention_bias" in key or key.endswith(".A")]
    assert [bool(x.any()) for x in biases] == [True, True]
    assert_close(gradients[1], gradients[0], rtol=1e-4, atol=1e-5)


def test_a_cache_on_the_server_refuses_dropout(tiny_models):
    model = tiny(tiny_models, "gpt2")[1].train()
    with torch.no_grad(), is_unsupported("dropout: got 0.1, .*eval mode"):
        model(**tiny_models.prompts(5), past_key_values=attnd.transformers.Cache(model.config))
