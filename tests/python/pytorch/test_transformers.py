"""attn_implementation="attnd" against eager attention, with K and V in the caller's cache."""

import pytest

import oracle
from drop_ins import is_unsupported, randn, record_calls
from oracle import torch
from support import fails, skip_without_gpu
from tiny_models import (
    WINDOW,
    assert_same_generation,
    assert_same_logits,
    generate,
    needs_t5,
    pair,
    prompts,
    transformers,
)

# isort: split
from transformers import masking_utils

import attnd.torch
import attnd.transformers

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # All releases take that name.


@pytest.fixture(autouse=True)
def calls(cpu_client):
    attnd.transformers.register(cpu_client)
    with torch.no_grad():
        yield record_calls(cpu_client)


def attend(*arguments, **keywords):
    function = transformers.AttentionInterface()["attnd"]
    return function(torch.nn.Identity(), *arguments, **keywords)[0]


def assert_same_forward(name, **inputs):
    expected, ours = (model(**inputs).logits for model in pair(name))
    mask = inputs.get("attention_mask")
    real = mask.bool() if mask is not None and mask.ndim == 2 else ...
    assert_same_logits(ours[real], expected[real])


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gpt_oss"])
def test_generation_agrees_past_the_window_without_a_dense_mask(client, name):
    attnd.transformers.register(client)
    calls = record_calls(client)
    inputs = prompts(3 * WINDOW, 2, WINDOW + 1)
    expected, ours = (generate(model, inputs) for model in pair(name))
    assert_same_generation(ours, expected)
    assert len(calls) == 2 * len(ours.logits)
    sinks = 4 * 4 if name == "gpt_oss" else 0
    assert all(call.extra_bytes <= 3 * call.kv_len + sinks for call in calls)


@pytest.mark.parametrize(
    ("name", "option"),
    [("gemma2", "softcap"), ("gemma2", "window"), ("gemma2", "scale"), ("gpt_oss", "sinks")],
)
def test_the_tiny_models_would_notice_a_lost_option(cpu_client, name, option):
    attention = cpu_client.attention
    cpu_client.attention = lambda *qkv, **options: attention(*qkv, **options | {option: None})
    with pytest.raises(AssertionError, match="not close"):
        assert_same_forward(name, **prompts(3 * WINDOW))


def test_a_batch_without_padding_sends_no_mask(calls):
    assert_same_forward("gemma2", **prompts(20, 20))
    assert [call.extra_bytes for call in calls] == [0, 0]


@pytest.mark.parametrize("name", ["gemma2", "modernbert"])
@pytest.mark.parametrize("lengths", [(20, 9), (20,)], ids=str)
def test_right_padding_and_encoders(calls, name, lengths):
    assert_same_forward(name, **prompts(*lengths, side="right"))
    assert max(call.extra_bytes for call in calls) <= 2 * 20


@pytest.mark.parametrize("name", ["llama4_text", "doge", pytest.param("t5", marks=needs_t5)])
def test_other_masks_and_position_biases(calls, name):
    expected, ours = (generate(model, prompts(15, 4), tokens=WINDOW) for model in pair(name))
    assert_same_generation(ours, expected)
    assert len(calls) >= 2 * WINDOW


def test_only_the_filled_part_of_a_static_cache_is_sent(calls):
    eager, model = pair("gemma2")
    inputs = prompts(9, 4)
    cache = transformers.StaticCache(model.config, max_cache_len=100)
    assert_same_generation(generate(model, inputs, past_key_values=cache), generate(eager, inputs))
    assert max(call.kv_len for call in calls) == 9 + 2 * WINDOW - 1


def test_packed_sequences_are_a_ragged_request(calls):
    positions = torch.tensor([[*range(9), *range(3)], [*range(12)]])
    inputs = dict(input_ids=prompts(12, 12)["input_ids"], position_ids=positions, use_cache=False)
    assert_same_forward("gemma2", **inputs)
    ends = torch.tensor([0, 9, 12, 24])
    eager, model = pair("gemma2")
    ours = model(**inputs | dict(use_cache=True), cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    assert_same_logits(ours.logits, eager(**inputs).logits)
    assert [call.extra_bytes for call in calls] == [0] * 4


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "llama4_text"])
@pytest.mark.parametrize("given", ["nothing", "a mask of ones", "a static cache"])
def test_one_row_is_packed_where_its_positions_restart(name, given):
    eager, model = pair(name)
    first = 2 * WINDOW  # A whole number of llama4's chunks.
    ids = prompts(first + 5)["input_ids"]
    inputs = dict(position_ids=torch.tensor([[*range(first), *range(5)]]))
    if given == "a mask of ones":
        inputs |= dict(attention_mask=torch.ones_like(ids), use_cache=False)
    if given == "a static cache":
        inputs["past_key_values"] = transformers.StaticCache(model.config, max_cache_len=100)
    alone = [eager(part).logits for part in (ids[:, :first], ids[:, first:])]
    assert_same_logits(model(ids, **inputs).logits, torch.cat(alone, 1))


@pytest.mark.parametrize(
    ("positions", "mask"),
    [
        ([[0, 1, 5, 6]], None),
        ([[0, 1, 0, 1], [0, 1, 2, 3]], None),
        ([[0, 0, 1, 2]], torch.tensor([[0, 1, 1, 1]])),
        ([[0, 1, 0, 1]], torch.zeros(1, 1, 4, 4)),
    ],
    ids=["a gap", "two rows", "padding", "a mask with four axes"],
)
def test_nothing_is_packed_where_flash_attention_packs_nothing(positions, mask):
    ids = prompts(*map(len, positions))["input_ids"]
    inputs = dict(position_ids=torch.tensor(positions), attention_mask=mask)
    assert_same_forward("llama", input_ids=ids, **inputs)


def test_a_restart_that_cannot_be_packed_is_refused():
    model = pair("llama")[1]
    inputs = dict(input_ids=prompts(4)["input_ids"], position_ids=torch.tensor([[0, 1, 0, 1]]))
    with is_unsupported("position_ids: got a restart"):
        model(**inputs, past_key_values=model(**prompts(3)).past_key_values)
    with attnd.transformers.Cache(model.config) as cache, is_unsupported("packed sequences"):
        model(**inputs, past_key_values=cache)


def test_the_callers_own_4d_mask():
    [mask] = randn((2, 1, 10, 10))
    assert_same_forward("llama", input_ids=prompts(10, 10)["input_ids"], attention_mask=mask)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_built_only_when_it_is_read_and_may_then_be_changed(calls, mode):
    q, k, v = randn(*[(1, 2, 5, 8)] * 3)
    with mode():
        mask = masking_utils.AttentionMaskInterface()["attnd"](
            batch_size=1, q_length=5, kv_length=5
        )
        attend(q, k, v, mask.to("cpu", torch.float32).contiguous())
        assert calls[0].extra_bytes == 0
        mask[..., 0, :] = 0
        visible = torch.ones(5, 5, dtype=torch.bool).tril()
        visible[0] = True
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
        torch.testing.assert_close(attend(q, k, v, mask), expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("keywords", "meaning"),
    [
        ({}, {}),
        (dict(is_causal=True, sliding_window=3), dict(window=(2, 0))),
        (dict(is_causal=False, sliding_window=3), dict(window=(2, 2))),
    ],
)
def test_without_a_mask_the_keywords_rule(keywords, meaning):
    *qkv, bias = randn((1, 2, 5, 8), (1, 2, 9, 8), (1, 2, 9, 8), (1, 2, 5, 9))
    exact = oracle.materialize(*(x.transpose(1, 2) for x in qkv), meaning | dict(bias=bias))
    torch.testing.assert_close(attend(*qkv, position_bias=bias, **keywords), exact.out.float())


def test_a_position_bias_adds_to_an_additive_mask():
    *qkv, bias, mask = randn(*[(1, 2, 5, 8)] * 3, (1, 2, 5, 5), (1, 1, 5, 5))
    assert torch.equal(attend(*qkv, mask, position_bias=bias), attend(*qkv, mask + bias))


def test_autocast_evens_out_the_dtypes():
    with torch.autocast("cpu", torch.bfloat16):
        q, k, v = randn(*[(1, 2, 5, 8)] * 3)
        out = attend(q, k, v.bfloat16())
    assert torch.equal(out, attend(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_a_model_on_a_gpu():
    if not torch.cuda.is_available():
        skip_without_gpu("PyTorch sees none", built_for_one=bool(torch.version.cuda))
    inputs = {name: x.cuda() for name, x in prompts(15, 4).items()}
    eager, model = (model.cuda() for model in pair.__wrapped__("gemma2"))
    expected = generate(eager, inputs)
    assert_same_generation(generate(model, inputs), expected)
    with attnd.transformers.Cache(model.config) as cache:
        assert_same_generation(generate(model, inputs, past_key_values=cache), expected)


def test_the_client_defaults_to_that_of_the_drop_ins(monkeypatch, cpu_address, calls):
    monkeypatch.setenv("ATTND_SERVER", cpu_address)
    attnd.transformers.register()
    assert_same_forward("llama", **prompts(5))
    assert not calls
    with fails(match="client: got .*, expected an attnd.Client"):
        attnd.transformers.register(cpu_address)


def test_an_unknown_keyword_raises_unless_it_is_ignored(cpu_client):
    with is_unsupported(r"novelty: got 3 from LlamaAttention, .*ignore=\['novelty'\]"):
        assert_same_forward("llama", **prompts(5), novelty=3)
    attnd.transformers.register(cpu_client, ignore=["novelty"])
    assert_same_forward("llama", **prompts(5), novelty=3)


def test_what_cannot_be_computed_raises():
    with is_unsupported("output_attentions: got True"):
        attend(*randn(*[(1, 2, 5, 8)] * 3), output_attentions=True)


def test_a_model_that_would_compute_attention_itself_is_refused():
    class Derived(transformers.BloomModel):
        pass

    config = transformers.BloomConfig(vocab_size=8)
    Derived._from_config(config, attn_implementation="eager")
    for model in (transformers.BloomForCausalLM, Derived):
        with is_unsupported(f"got {model.__name__}, which computes attention itself"):
            model._from_config(config, attn_implementation="attnd")
