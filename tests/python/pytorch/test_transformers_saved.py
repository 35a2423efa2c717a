"""A saved attnd.transformers.Cache goes on as eager attention over the whole text does."""

import copy

import grpc
import pytest

from drop_ins import is_unsupported
from oracle import torch
from support import fails
from tiny_models import WINDOW, assert_same_generation, generate, pair, prompts, transformers

# isort: split
import attnd.transformers
from attnd.transformers import Cache
from attnd.transformers._identity import digest_of_weights

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # All releases take that name.
Code = grpc.StatusCode
DOCUMENT = prompts(3 * WINDOW)["input_ids"]
QUESTION = prompts(4)["input_ids"]


@pytest.fixture(autouse=True)
def _register(cpu_client):
    attnd.transformers.register(cpu_client)
    with torch.no_grad():
        yield
    cpu_client.delete_saved("document")


def save_document(model):
    with Cache(model.config) as cache:
        model(DOCUMENT, past_key_values=cache)
        return cache.save("document", model, DOCUMENT, metadata={"title": "A"})


def assert_goes_on(name, cache):
    eager, ours = pair(name)
    ids = torch.cat([cache.input_ids, QUESTION], dim=1)
    inputs = dict(input_ids=ids, attention_mask=(ids.cumsum(1) > 0).long())
    assert_same_generation(generate(ours, inputs, past_key_values=cache), generate(eager, inputs))


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "gemma2", "gemma3n_text", "gemma4_text", "deepseek_v3"]
)
def test_each_opened_cache_goes_on_from_the_document(name):
    model = pair(name)[1]
    assert save_document(model).metadata == {"title": "A"}
    for _ in range(2):
        with Cache.open("document", model) as cache:
            assert cache.input_ids.tolist() == DOCUMENT.tolist()
            assert cache.get_seq_length() == DOCUMENT.shape[1]
            assert_goes_on(name, cache)


def test_an_opened_cache_keeps_the_saved_options_after_a_reset():
    model = pair("gemma2")[1]
    with Cache(model.config, kv_dtype="float8_e4m3fn", rollback_tokens=200) as cache:
        model(DOCUMENT, past_key_values=cache)
        saved = cache.save("document", model, DOCUMENT)
    with Cache.open("document", model) as cache:
        cache.reset()
        model(QUESTION, past_key_values=cache)
        assert cache.server_caches[0].info().spec == saved.spec


def test_a_padded_row_is_saved_with_the_result_of_generate():
    model = pair("llama")[1]
    with Cache(model.config) as cache:
        tokens = generate(model, prompts(9, 4), tokens=3, past_key_values=cache).sequences
        with fails(match="rows: got 2, expected one"):
            cache.save("document", model, tokens)
        cache.batch_select_indices(torch.tensor([1]))
        with fails(match=r"got \[1, 9\], expected the cache's \[1, 11\], or one token more"):
            cache.save("document", model, tokens[1:, :9])
        assert list(cache.save("document", model, tokens[1:]).lengths) == [6, 6]
    with Cache.open("document", model) as cache:
        assert_goes_on("llama", cache)


def test_other_weights_or_settings_are_refused(cpu_client):
    eager, model = pair("llama")
    save_document(model)
    Cache.open("document", eager).reset()  # How a model attends is no part of its identity.

    tuned = copy.deepcopy(model)
    Cache.open("document", tuned).reset()
    tuned.model.layers[1].self_attn.k_proj.weight.data[3, 5] += 1e-6
    stretched = copy.deepcopy(model)
    stretched.config.rope_parameters["rope_theta"] *= 2
    for other, cause in [
        (tuned, "is from other weights"),
        (copy.deepcopy(model).bfloat16(), "or from another dtype"),
        (stretched, "another config: rope_parameters.rope_theta was 10000, and is 20000"),
    ]:
        with fails(Code.FAILED_PRECONDITION, cause):
            Cache.open("document", other)

    with cpu_client.create_cache(layers=2, kv_heads=2, head_dim=16, dtype="float32") as plain:
        plain.save("document")
    with fails(Code.FAILED_PRECONDITION, "was not saved by"):
        Cache.open("document", model)


def test_the_digest_sees_each_change_to_a_large_tensor():
    torch.manual_seed(0)
    layer = torch.nn.Linear(301, 203, bias=False)
    weights, digests = layer.weight.data.view(-1), {digest_of_weights(layer)}
    for place in 0, 8191, 8192, len(weights) - 1:
        weights[place] = torch.nextafter(weights[place], torch.tensor(1.0))
        digests.add(digest_of_weights(layer))
    for a, b in (0, 2), (0, 8192):  # In one row of words, and in one column.
        weights[[a, b]] = weights[[b, a]]
        digests.add(digest_of_weights(layer))
    assert len(digests) == 7

    shifted = torch.cat([weights[:1], weights])[1:]
    layer.weight.data = shifted.view(203, 301)
    assert digest_of_weights(layer) in digests


@pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "LinearAttentionLayer"),
    reason="in this release such a model has a cache class of its own",
)
def test_state_that_the_server_lacks_is_named():
    with is_unsupported("the server doesn't hold the state of its"):
        save_document(pair("lfm2")[1])


@pytest.mark.parametrize(
    ("name", "state"), [("deepseek_v32", "DynamicCompressedLayer"), ("dory", "layers that it adds")]
)
def test_an_indexer_and_added_layers_are_not_saved(name, state):
    model = pair(name)[1]
    with Cache(model.config) as cache:
        generate(model, dict(input_ids=DOCUMENT), tokens=1, past_key_values=cache)
        with is_unsupported(state):
            cache.save("document", model, DOCUMENT)


def test_an_empty_cache_and_a_missing_name_are_named():
    model = pair("llama")[1]
    with fails(Code.FAILED_PRECONDITION, "the cache is empty"):
        Cache(model.config).save("document", model, DOCUMENT)
    with fails(match="model: got LlamaConfig"):
        Cache.open("document", model.config)
    with fails(Code.NOT_FOUND):
        Cache.open("document", model)
