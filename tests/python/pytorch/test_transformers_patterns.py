"""Masks of chunks and spans go as key ranges, and an indexer's top keys as key indices."""

import pytest

from drop_ins import randn, record_calls
from oracle import torch
from proxies import CallProxy
from tiny_models import (
    WINDOW,
    assert_same_generation,
    assert_same_logits,
    generate,
    pair,
    prompts,
    transformers,
)

# isort: split
from transformers import masking_utils

import attnd.transformers
from attnd.v1.attention_pb2 import FEATURE_SPARSE_PATTERNS

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # All releases take that name.
MODELS = [("llama4_text", "key_ranges"), ("deepseek_v32", "key_indices")]


@pytest.fixture(autouse=True)
def calls(cpu_client):
    attnd.transformers.register(cpu_client)
    return record_calls(cpu_client)


def has_dense_scores(options):
    return "bias" in options or ("mask" in options and options["mask"].shape[-2] > 1)


@pytest.mark.parametrize(("name", "option"), MODELS)
def test_generation_agrees_without_a_dense_mask(calls, name, option):
    expected, ours = (generate(model, prompts(15, 4)) for model in pair(name))
    assert_same_generation(ours, expected)
    assert any(option in call.options for call in calls)
    assert not any(has_dense_scores(call.options) for call in calls)


@pytest.mark.parametrize("lengths", [(15, 4), (9,)], ids=str)
@pytest.mark.parametrize(("name", "option"), MODELS)
def test_a_cache_gets_patterns_unless_its_server_lacks_them(cpu_address, name, option, lengths):
    eager, model = pair(name)
    expected = generate(eager, prompts(*lengths), tokens=WINDOW)
    for is_old in False, True:
        with CallProxy(cpu_address) as proxy, attnd.Client(proxy.address) as client:
            proxy.hidden_features |= {FEATURE_SPARSE_PATTERNS} if is_old else set()
            attnd.transformers.register(client)
            with attnd.transformers.Cache(model.config) as cache:
                ours = generate(model, prompts(*lengths), tokens=WINDOW, past_key_values=cache)
            steps = [step for batch in proxy.batches for step in batch]
        assert_same_generation(ours, expected)
        assert any(step.HasField(option) for step in steps) != is_old
        assert any(step.HasField("mask") or step.HasField("bias") for step in steps) == is_old


@pytest.mark.parametrize(("name", "option"), MODELS)
def test_training_takes_ranges_but_no_indices(calls, name, option):
    gradients = []
    for model in pair(name):
        logits = model(**prompts(15, 15), use_cache=False).logits
        gradients += torch.autograd.grad(
            logits.square().mean(), model.get_input_embeddings().weight
        )
    assert_same_logits(*gradients)
    assert any(option in call.options for call in calls) == (option == "key_ranges")


@pytest.mark.skipif(not hasattr(masking_utils, "blockwise_overlay"), reason="a later function")
@pytest.mark.parametrize(
    ("spans", "window", "is_ranges"),
    [
        ([-1, 0, 0, 0, -1, 1, 1, 1, 1, -1], None, True),
        ([-1, 0, 0, 0, 1, 1, 1, 1, -1, -1], 2, True),
        ([-1, 0, 0, -1, -1, 0, 0, -1, -1, -1], None, False),  # Some queries see two runs.
    ],
)
def test_the_tokens_of_an_image_see_each_other(calls, spans, window, is_ranges):
    overlay = masking_utils.blockwise_overlay(torch.tensor([spans, [-1] * 10]))
    rule = masking_utils.or_masks(masking_utils.causal_mask_function, overlay)
    if window:
        rule = masking_utils.and_masks(rule, masking_utils.sliding_window_overlay(window))
    sizes = dict(batch_size=2, q_length=7, kv_length=9, q_offset=3, kv_offset=1)
    mask = transformers.AttentionMaskInterface()["attnd"](mask_function=rule, **sizes)
    dense = masking_utils.sdpa_mask(mask_function=rule, allow_is_causal_skip=False, **sizes)
    qkv = randn((2, 2, 7, 8), (2, 2, 9, 8), (2, 2, 9, 8))
    out, _ = transformers.AttentionInterface()["attnd"](torch.nn.Identity(), *qkv, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv, dense)
    assert_same_logits(out, expected.transpose(1, 2))
    assert ("key_ranges" in calls[0].options, "mask" in calls[0].options) == (
        is_ranges,
        not is_ranges,
    )


@pytest.mark.skipif(not hasattr(masking_utils, "blockwise_overlay"), reason="a later function")
@pytest.mark.parametrize("form", ["ranges", "booleans", "additive"])
def test_an_image_in_a_later_pass_may_be_longer_than_the_window(form):
    overlay = masking_utils.blockwise_overlay(torch.tensor([[-1] * 10 + [0] * 9 + [-1]]))
    rule = masking_utils.or_masks(
        masking_utils.sliding_window_causal_mask_function(WINDOW), overlay
    )
    sizes = dict(batch_size=1, q_length=11, kv_length=20, q_offset=9, mask_function=rule)
    dense = masking_utils.sdpa_mask(allow_is_causal_skip=False, **sizes)
    masks = dict(
        ranges=transformers.AttentionMaskInterface()["attnd"](**sizes),
        booleans=dense,
        additive=masking_utils.eager_mask(**sizes),
    )
    attention = transformers.AttentionInterface()["attnd"]
    q, k, v = randn(*[(1, 2, 20, 8)] * 3)
    with attnd.transformers.Cache(pair("gemma2")[1].config) as cache:
        attention(None, q[:, :, :9], *cache.update(k[:, :, :9], v[:, :, :9], 0), None)
        out, _ = attention(
            None, q[:, :, 9:], *cache.update(k[:, :, 9:], v[:, :, 9:], 0), masks[form]
        )
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, 9:], k, v, dense)
    assert_same_logits(out, expected.transpose(1, 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_may_read_a_mask_that_is_built_with_vmap(mode):
    sizes = dict(batch_size=2, q_length=3, kv_length=3, use_vmap=True)
    with mode():
        mask = transformers.AttentionMaskInterface()["attnd"](**sizes)
        assert torch.equal(mask + 0, masking_utils.eager_mask(**sizes))


def test_the_mask_of_the_last_queries_stays_a_rule():
    mask = transformers.AttentionMaskInterface()["attnd"](
        batch_size=2,
        q_length=6,
        kv_length=8,
        q_offset=5,
        kv_offset=3,
        mask_function=masking_utils.sliding_window_causal_mask_function(4),
        attention_mask=torch.arange(11) >= torch.tensor([[0], [8]]),
    )
    tail = mask[:, :, -2:, :]
    assert mask.additive is tail.additive is None
    assert torch.equal(tail.materialize(), mask.materialize()[:, :, -2:])
    assert torch.equal(mask[:, :, 1:3, :], mask.materialize()[:, :, 1:3])
