"""attnd.transformers.Cache with models that compute with its K and V outside attention."""

import pytest

from drop_ins import is_unsupported, randn, record_calls
from oracle import torch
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
import attnd.transformers
from attnd.transformers import Cache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # All releases take that name.
needs_compressed_layers = pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "DynamicSlidingWindowCompressedLayer"),
    reason="in this release DeepSeek-V4 has cache layers of its own",
)
BY_HAND = {
    "bloom": {},  # ALiBi, in baddbmm().
    "mpt": {},  # A bias, and masked_fill().
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]], window_size=WINDOW),  # where().
    "xglm": dict(ffn_dim=32),  # Heads in the batch axis, and a floor under the scores.
}


@pytest.fixture(autouse=True)
def _register(cpu_client):
    attnd.transformers.register(cpu_client)
    with torch.no_grad():
        yield


def load(name):
    sizes = dict(vocab_size=101, hidden_size=32, num_attention_heads=4, num_hidden_layers=2)
    others = dict(pad_token_id=0, eos_token_id=None, initializer_range=0.2, init_std=0.2)
    config = transformers.AutoConfig.for_model(name, **sizes, **others, **BY_HAND[name])
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", BY_HAND)
def test_attention_by_hand_runs_on_the_server(name, mode):
    model, inputs = load(name), prompts(9, 4)
    with mode(), Cache(model.config) as cache:
        ours = generate(model, inputs, 4, past_key_values=cache, use_cache=True)
        assert [list(row.lengths) for row in cache.server_caches] == [[12, 12], [7, 7]]
    assert_same_generation(ours, generate(model, inputs, 4, use_cache=True))


@pytest.mark.parametrize("name", BY_HAND)
def test_attention_by_hand_runs_in_bfloat16(name):
    model, inputs = load(name), prompts(9, 9)
    expected = model(**inputs).logits
    own_error = (model.bfloat16()(**inputs).logits - expected).norm()
    with Cache(model.config) as cache:
        ours = model(**inputs, past_key_values=cache, use_cache=True).logits
    assert (ours - expected).norm() < 2 * own_error


def test_a_model_that_mixes_padding_into_tokens_is_refused():
    q, k, v = randn(*[(2, 4, 5, 8)] * 3)
    with Cache(transformers.RecurrentGemmaConfig()) as cache:
        place = next(i for i, layer in enumerate(cache.layers) if hasattr(layer, "attend"))
        k, v = cache.update(k, v, place)
        with is_unsupported('Load it with attn_implementation="attnd"'):
            (q @ k.transpose(2, 3)).softmax(-1) @ v


@pytest.fixture
def cache():
    with Cache(transformers.BloomConfig(n_layer=1)) as cache:
        yield cache


def test_scales_biases_and_masks_apply_in_their_order(cache):
    q, k, v = randn(*[(2, 4, 5, 8)] * 3)
    bias, hidden = randn((4, 1, 5))[0], torch.ones(5, 5).triu(1).bool()

    def attention(k, v):
        scores = ((q @ k.transpose(2, 3) / 3 + bias) * 0.5).masked_fill(hidden, -torch.inf)
        return torch.add(scores, bias.flip(0), alpha=2).softmax(-1) @ v

    assert_same_logits(attention(*cache.update(k, v, 0)), attention(k, v))


def test_k_may_be_wider_than_v_under_autocast(cache, cpu_client):
    q, k, v = (x.bfloat16().float() for x in randn(*[(2, 4, 5, 8)] * 3))
    with torch.autocast("cpu", torch.bfloat16):
        keys, values = cache.update(k, v.bfloat16(), 0)
        out = (q @ keys.transpose(2, 3)).softmax(-1) @ values
    expected = cpu_client.attention(*(x.bfloat16().transpose(1, 2) for x in (q, k, v)), scale=1).out
    torch.testing.assert_close(out, expected.transpose(1, 2), rtol=0, atol=0)


@pytest.mark.parametrize(
    "weights_of",
    [
        lambda scores: scores,
        lambda scores: scores.tanh().softmax(-1),
        lambda scores: scores.softmax(-2),
        lambda scores: scores.softmax(-1).softmax(-1),
        lambda scores: scores.softmax(-1) * 2,
        lambda scores: scores.transpose(2, 3).softmax(-1),
        lambda scores: (scores * -1).softmax(-1),
        lambda scores: (scores * torch.rand(5)).softmax(-1),
        lambda scores: (scores + scores).softmax(-1),
        lambda scores: scores.add_(1).softmax(-1),
        lambda scores: scores.masked_fill(torch.eye(5).bool(), -3).softmax(-1),
        lambda scores: scores.maximum(torch.tensor(0.0)).softmax(-1),
        lambda scores: scores.view(4, 2, 5, 5).softmax(-1).view(2, 4, 5, 5),
        lambda scores: scores.long().float().softmax(-1),
        lambda scores: torch.dropout(scores.softmax(-1), 0.5, train=True),
    ],
)
def test_any_other_computation_is_refused(cache, weights_of):
    q, k, v = randn(*[(2, 4, 5, 8)] * 3)
    k, v = cache.update(k, v, 0)
    with is_unsupported("reads keys or values"):
        weights_of(q @ k.transpose(2, 3)) @ v
    assert cache.get_seq_length() == 0


def test_queries_that_need_a_gradient_are_refused(cache):
    q, k, v = randn(*[(2, 4, 5, 8)] * 3)
    k, v = cache.update(k, v, 0)
    with torch.enable_grad(), is_unsupported("none flows through"):
        (q.clone().requires_grad_() @ k.transpose(2, 3)).softmax(-1) @ v


@needs_compressed_layers
@pytest.mark.parametrize(
    ("lengths", "options"), [((150, 70), {}), ((2,), {}), ((9, 4), dict(num_beams=2))]
)
def test_deepseek_v4_agrees_through_the_cache(lengths, options):
    eager, model = pair("deepseek_v4")
    inputs = prompts(*lengths)
    with Cache(model.config) as cache:
        ours = generate(model, inputs, 6, past_key_values=cache, **options)
        assert list(cache.server_caches[0].lengths) == [lengths[0] + 5] * 3
    assert_same_generation(ours, generate(eager, inputs, 6, **options))


@needs_compressed_layers
def test_deepseek_v4_sends_only_the_compressed_keys_that_it_sees(cpu_client):
    _, model = pair("deepseek_v4")
    ids = prompts(150)["input_ids"]
    with Cache(model.config) as cache:
        model(ids[:, :-1], past_key_values=cache)
        calls = record_calls(cpu_client)
        model(ids[:, -1:], past_key_values=cache)
    assert [call.kv_len for call in calls] == [1, model.config.index_topk]
