"""attnd.transformers with models whose layers differ, share K and V, or have other state too."""

import copy
import itertools
from unittest import mock

import pytest

from drop_ins import is_unsupported, randn, record_calls
from oracle import torch
from support import fails
from tiny_models import (
    WINDOW,
    assert_same_generation,
    assert_same_logits,
    generate,
    needs_interface,
    pair,
    prompts,
    transformers,
)

# isort: split
import attnd.transformers
from attnd.transformers import Cache
from attnd.v1.attention_pb2 import FEATURE_VALUE_IN_KEY
from attnd.v1.tensor_pb2 import DATA_TYPE_FLOAT8_E4M3FN

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # All releases take that name.
needs_hybrid_layers = pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "LinearAttentionAndFullAttentionLayer"),
    reason="in this release such a model has a cache class of its own",
)
LONG = prompts(150, 70)  # The windows free pages.


@pytest.fixture(autouse=True)
def _register(cpu_client):
    attnd.transformers.register(cpu_client)
    with torch.no_grad():
        yield


def shapes_on_the_server(cache):
    row = cache.server_caches[0]
    return [(*k.shape[2:], v.shape[3]) for k, v in map(row.read, range(len(row.lengths)))]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("gemma4_text", [(2, 16, 16), (1, 32, 32)]),
        ("deepseek_v3", [(1, 24, 16)] * 2),
        ("deepseek_v32", [(1, 24, 16)] * 2),
        pytest.param("falcon_h1", [(2, 16, 16)] * 2, marks=needs_hybrid_layers),
        ("dots3_note_text", [(4, 24, 16), (2, 24, 16)]),
        ("jetmoe", [(4, 8, 8)] * 2),
        ("dory", [(2, 16, 16)] * 4),
    ],
)
def test_beams_agree_and_every_layer_is_on_the_server(cpu_client, name, shapes):
    (eager, model), inputs, calls = pair(name), prompts(15, 4), record_calls(cpu_client)
    with Cache(model.config) as cache:
        ours = generate(model, inputs, tokens=4, past_key_values=cache, num_beams=2)
        assert shapes_on_the_server(cache) == shapes
    assert not calls
    assert_same_generation(ours, generate(eager, inputs, tokens=4, num_beams=2))


@pytest.mark.parametrize("cause", ["asked", "hook", "older server"])
def test_latents_are_expanded_where_they_must_be(proxy, cause):
    (eager, model), inputs = pair("deepseek_v3"), prompts(15, 4)
    model = copy.deepcopy(model)
    if cause == "hook":
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    if cause == "older server":
        proxy.hidden_features.add(FEATURE_VALUE_IN_KEY)
    with (
        attnd.Client(proxy.address) as client,
        Cache(model.config, latent=cause != "asked") as cache,
    ):
        attnd.transformers.register(client)
        ours = generate(model, inputs, tokens=4, past_key_values=cache)
        assert shapes_on_the_server(cache) == [(4, 24, 16)] * 2
    assert_same_generation(ours, generate(eager, inputs, tokens=4))


def test_a_later_layer_without_a_latent_form_is_refused():
    model = copy.deepcopy(pair("deepseek_v3")[1])
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    with Cache(model.config) as cache, is_unsupported("pass latent=False"):
        generate(model, prompts(5), tokens=1, past_key_values=cache)


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_cache_in_fp8_stays_close(name):
    (eager, model), ids = pair(name), prompts(20)["input_ids"]
    with Cache(model.config, kv_dtype=torch.float8_e4m3fn) as cache:
        parts = [model(part, past_key_values=cache).logits for part in ids.split(19, 1)]
        assert cache.server_caches[0].info().spec.kv_dtype == DATA_TYPE_FLOAT8_E4M3FN
    expected = eager(ids).logits
    assert 1e-5 < (torch.cat(parts, 1) - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("name", ["deepseek_v32", "dory"])
def test_a_copy_that_is_cropped_goes_on(name):
    (eager, model), ids = pair(name), prompts(12)["input_ids"]
    keyword = "cache" if name == "dory" else "past_key_values"  # Dory has only the later name.
    with Cache(model.config) as cache:
        model(torch.cat([ids[:, :8], ids[:, :3]], 1), **{keyword: cache})
        twin = copy.deepcopy(cache)
    with twin:
        twin.crop(-3)
        assert_same_logits(model(ids[:, 8:], **{keyword: twin}).logits, eager(ids).logits[:, 8:])
    assert_same_logits(model(ids, **{keyword: twin}).logits, eager(ids).logits)
    twin.reset()


@needs_hybrid_layers
@pytest.mark.parametrize("name", ["lfm2", "falcon_h1", "deepseek_v32"])
def test_local_states_follow_their_rows(name):
    (eager, model), ids = pair(name), prompts(9, 9)["input_ids"]
    with Cache(model.config) as cache:
        model(ids[:, :8], past_key_values=cache)
        cache.batch_select_indices(torch.tensor([1, 0]))
        cache.batch_repeat_interleave(2)
        ids = ids[[1, 1, 0, 0]]
        logits = model(ids[:, 8:], past_key_values=cache).logits
    assert_same_logits(logits, eager(ids).logits[:, 8:])


@needs_hybrid_layers
@pytest.mark.parametrize("name", ["lfm2", "falcon_h1"])
def test_a_reset_drops_local_states_of_any_batch_size_and_mode(name):
    eager, model = pair(name)
    with Cache(model.config) as cache:
        for mode, lengths in [(torch.inference_mode, (5, 3)), (torch.no_grad, (4,))]:
            with mode():
                ours = generate(model, prompts(*lengths), tokens=2, past_key_values=cache)
            assert_same_generation(ours, generate(eager, prompts(*lengths), tokens=2))
            cache.reset()


def test_top_k_attention_agrees_without_the_cache():
    (eager, model), inputs = pair("deepseek_v32"), prompts(15, 4)
    assert_same_generation(generate(model, inputs, tokens=2), generate(eager, inputs, tokens=2))


def test_shapes_that_the_config_gives_need_no_second_try(cpu_client):
    model = pair("gemma4_text")[1]
    if not getattr(model.config, "per_layer_attributes", None):
        pytest.skip("in this release a config has no settings for single layers")
    with (
        mock.patch.object(cpu_client, "create_cache", wraps=cpu_client.create_cache) as create,
        Cache(model.config) as cache,
    ):
        model(**prompts(5, 3), past_key_values=cache)
    assert create.call_count == 2


@pytest.fixture
def no_hints():
    with mock.patch("attnd.transformers._cache.hints_of", return_value={}):
        yield


@pytest.mark.usefixtures("no_hints")
def test_a_wrong_guess_keeps_the_keys_that_a_later_layer_shares(cpu_client):
    eager, model = pair("gemma4_text")
    before = cpu_client.info().devices[0].cache_used_bytes
    with Cache(model.config, rollback_tokens=0) as cache:
        ours = generate(model, LONG, tokens=WINDOW, past_key_values=cache)
    assert cpu_client.info().devices[0].cache_used_bytes <= before
    assert_same_generation(ours, generate(eager, LONG, tokens=WINDOW))


@pytest.mark.usefixtures("no_hints")
def test_a_pass_that_fails_after_a_wrong_guess_can_be_repeated():
    (eager, model), inputs = pair("gemma4_text"), prompts(15, 4)
    with Cache(model.config) as cache:
        with (
            mock.patch.object(attnd.Cache, "attend", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            model(**inputs, past_key_values=cache)
        ours = generate(model, inputs, tokens=2, past_key_values=cache)
    assert_same_generation(ours, generate(eager, inputs, tokens=2))


def test_a_failure_in_a_layer_that_has_only_the_last_query_takes_back_the_whole_pass(cpu_client):
    (eager, model), ids = pair("gemma4_text"), prompts(20)["input_ids"]
    attend_many, steps_seen = cpu_client.attend_many, itertools.count()

    def fail_in_the_last_layer(steps):
        if next(steps_seen) == 3:
            raise KeyboardInterrupt
        return attend_many(steps)

    with Cache(model.config) as cache:
        model(ids[:, :8], past_key_values=cache)
        with (
            mock.patch.object(cpu_client, "attend_many", fail_in_the_last_layer),
            pytest.raises(KeyboardInterrupt),
        ):
            model(ids[:, 8:], past_key_values=cache, logits_to_keep=1)
        assert cache.get_seq_length() == 8
        logits = model(ids[:, 8:], past_key_values=cache, logits_to_keep=3).logits
    assert_same_logits(logits, eager(ids).logits[:, -3:])


def attention(*arguments, **keywords):
    return transformers.AttentionInterface()["attnd"](None, *arguments, None, **keywords)[0]


def test_keys_that_the_server_does_not_hold_as_they_are_are_refused():
    q, k, v = randn(*[(1, 2, 3, 16)] * 3)
    with Cache(pair("llama")[1].config) as cache:
        assert not cache.is_initialized
        with is_unsupported("layer 1 before the first"):
            cache.update(k, v, 1)
        keys, values = cache.update(k, v, 0)
        repeated = [x.repeat(1, 2, 1, 1) for x in (keys, values)]
        attention(q, keys, values)
        assert cache.is_initialized
        for misuse in [
            lambda: attention(q.repeat(1, 2, 1, 1), *repeated),
            lambda: keys.repeat(1, 2, 1, 1),
            lambda: attention(q, keys, cache.update(k, v, 1)[1]),
            lambda: cache.layers[0].keys + 1,
        ]:
            with is_unsupported("keeps on the server"):
                misuse()
        cache.crop(-1)
        with is_unsupported("keeps on the server"):
            attention(q, keys, values)


def test_a_sink_for_each_query():
    q, k, v, sinks = randn(*[(2, 2, 3, 16)] * 3, (2, 2, 3, 1))
    weights = torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1]
    expected = (weights @ v).transpose(1, 2)
    assert_same_logits(attention(q, k, v, sinks=sinks), expected)
    with Cache(pair("llama")[1].config) as cache:
        assert_same_logits(attention(q, *cache.update(k, v, 0), sinks=sinks), expected)
    with fails(match="sinks"):
        attention(q, k, v, sinks=sinks[0, :, 0, 0])
    with torch.enable_grad():
        leaves = q.requires_grad_(), sinks.requires_grad_()
        exact = torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1] @ v
        ours = attention(q, k, v, sinks=sinks)
        assert_same_logits(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (ours, exact)))


def test_indices_that_the_mask_may_lack_are_refused():
    q, k, v = randn(*[(1, 2, 3, 16)] * 3)
    with is_unsupported("indices: got a tensor"):
        attention(q, k, v, indices=torch.zeros(1, 3, 1).int())


def load(name, **settings):
    config = transformers.AutoConfig.for_model(
        name, vocab_size=101, hidden_size=32, intermediate_size=32, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnd").eval()


@needs_interface("recurrent_gemma")
def test_a_model_that_mixes_padding_into_its_tokens_refuses_padding():
    model = load("recurrent_gemma", num_hidden_layers=3, num_attention_heads=2, lru_width=32)
    model(**prompts(5, 3, side="right"), use_cache=False)
    with is_unsupported("padding before a token"):
        model(**prompts(5, 3), use_cache=False)


def test_a_part_with_attention_of_its_own_is_refused():
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    with is_unsupported("computes attention itself"):
        load("git", num_hidden_layers=1, num_attention_heads=2, vision_config=vision)
