"""attnd.transformers.Cache against eager attention with transformers' own cache."""

import contextlib
import copy
import itertools
from unittest import mock

import grpc
import pytest

from drop_ins import is_unsupported, record_calls
from oracle import torch
from support import fails
from tiny_models import (
    WINDOW,
    assert_same_generation,
    assert_same_logits,
    generate,
    needs_interface,
    needs_t5,
    pair,
    prompts,
    transformers,
)

# isort: split
import attnd.transformers
from attnd.transformers import Cache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # All releases take that name.
needs_local_states = pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "LinearAttentionLayer"),
    reason="in this release such a model has a cache class of its own",
)


@pytest.fixture(autouse=True)
def _register(cpu_client):
    attnd.transformers.register(cpu_client)
    with torch.no_grad():
        yield


def record_round_trips(client):
    trips, attend_many = [], client.attend_many

    def recorded(steps):
        trips.append(attend_many(steps))
        return trips[-1]

    client.attend_many = recorded
    return trips


@contextlib.contextmanager
def lost_answer(client, step):
    """Expects a pass to fail at its given step, which the server has carried out."""
    attend_many, steps_seen = client.attend_many, itertools.count()

    def interrupted(steps):
        results = attend_many(steps)
        if next(steps_seen) == step:
            raise KeyboardInterrupt
        return results

    with mock.patch.object(client, "attend_many", interrupted), pytest.raises(KeyboardInterrupt):
        yield


def pool_bytes(client):
    return client.info().devices[0].cache_used_bytes


def feed(model, cache, inputs, start, end):
    """The logits of the tokens from start to end, but for padding."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    out = model(input_ids=ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
    return out.logits[mask[:, start:end].bool()]


def expected_logits(name, inputs, start, end):
    real = inputs["attention_mask"][:, start:end].bool()
    return pair(name)[0](**inputs).logits[:, start:end][real]


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gpt_oss"])
def test_a_left_padded_batch_agrees_past_the_window_in_one_round_trip_a_layer(client, name):
    attnd.transformers.register(client)
    calls, trips = record_calls(client), record_round_trips(client)
    eager, model = pair(name)
    inputs = prompts(3 * WINDOW, 2, WINDOW + 1)
    with Cache(model.config) as cache:
        ours = generate(model, inputs, past_key_values=cache)
        held = [list(row.info().lengths) for row in cache.server_caches]
    assert_same_generation(ours, generate(eager, inputs))

    steps = len(ours.logits)
    assert (len(calls), len(trips)) == (0, 2 * steps)
    assert held == [[length + steps - 1] * 2 for length in (3 * WINDOW, 2, WINDOW + 1)]
    # No padding is stored and no mask is sent: each row's every step is as small as any other.
    assert len({r.stats.memory.input_bytes for trip in trips[2:] for r in trip}) == 1


@pytest.mark.parametrize(
    "name", ["llama4_text", pytest.param("lfm2", marks=needs_local_states), "gemma3n_text"]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_dense_masks_local_states_and_shared_layers(name, mode):
    eager, model = pair(name)
    with mode(), Cache(model.config) as cache:
        ours = generate(model, prompts(15, 4), past_key_values=cache, num_beams=2)
    assert_same_generation(ours, generate(eager, prompts(15, 4), num_beams=2))


def test_a_window_that_the_config_has_and_the_mask_lacks():
    eager, model = pair("llama")
    config = copy.deepcopy(model.config)
    config.sliding_window = WINDOW
    local = transformers.DynamicCache(config=config)
    with Cache(config) as cache:
        ours = generate(model, prompts(15, 4), past_key_values=cache)
    assert_same_generation(ours, generate(eager, prompts(15, 4), past_key_values=local))


@pytest.mark.parametrize("lengths", [(20,), (20, 18, 3)], ids=str)
def test_a_later_pass_sees_all_its_own_keys_if_the_mask_lacks_the_window(lengths):
    (eager, model), inputs = pair("llama"), prompts(*lengths)
    config = copy.deepcopy(model.config)
    config.sliding_window = WINDOW
    local = transformers.DynamicCache(config=config)
    with Cache(config) as cache:
        for part in (0, 9), (9, 19), (19, 20):
            assert_same_logits(feed(model, cache, inputs, *part), feed(eager, local, inputs, *part))
    with Cache(config, rollback_tokens=0) as cache:
        feed(model, cache, inputs, 0, 11)
        feed(model, cache, inputs, 11, 12)
        with fails(grpc.StatusCode.FAILED_PRECONDITION, "7 keys beyond .* rollback_tokens"):
            feed(model, cache, inputs, 12, 20)
        assert cache.get_seq_length() == 12


@needs_t5
def test_the_decoder_of_an_encoder_decoder_model():
    eager, model = pair("t5")
    with Cache(model.config) as cache:
        both = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
        ours = generate(model, prompts(15, 4), past_key_values=both)
    assert_same_generation(ours, generate(eager, prompts(15, 4)))


def test_a_second_turn_with_padding_between_the_turns():
    eager, model = pair("gemma2")
    inputs, turn = prompts(9, 3), prompts(2, 5)
    with Cache(model.config) as cache:
        first = generate(model, inputs, tokens=4, past_key_values=cache).sequences
        masks = [inputs["attention_mask"], torch.ones(2, 4).long(), turn["attention_mask"]]
        inputs = dict(
            input_ids=torch.cat([first, turn["input_ids"]], 1), attention_mask=torch.cat(masks, 1)
        )
        assert_same_generation(
            generate(model, inputs, past_key_values=cache), generate(eager, inputs)
        )


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_beam_search_forks_and_leaves_nothing_behind(cpu_client, name):
    eager, model = pair(name)
    options = dict(num_beams=3, num_return_sequences=2)
    before = pool_bytes(cpu_client)
    with Cache(model.config) as cache:
        ours = generate(model, prompts(9, 3), past_key_values=cache, **options)
        assert len({row.id for row in cache.server_caches}) == 6
    assert pool_bytes(cpu_client) <= before
    assert_same_generation(ours, generate(eager, prompts(9, 3), **options))


def test_assisted_generation_takes_back_wrong_guesses():
    eager, model = pair("gemma2")
    with Cache(model.config) as cache:
        ours = generate(model, prompts(9), past_key_values=cache, assistant_model=pair("llama")[0])
    assert_same_generation(ours, generate(eager, prompts(9)))


def test_a_prompt_in_chunks_of_which_some_are_all_padding():
    model, inputs = pair("gpt_oss")[1], prompts(20, 3, 12)
    with Cache(model.config) as cache:
        for start in range(0, 20, 4):
            logits = feed(model, cache, inputs, start, start + 4)
            assert_same_logits(logits, expected_logits("gpt_oss", inputs, start, start + 4))


def test_crop_goes_back_even_into_the_padding():
    model, inputs = pair("gemma2")[1], prompts(20, 5)
    with Cache(model.config) as cache:
        feed(model, cache, inputs, 0, 20)
        for tokens, kept in [(-3, 17), (0, 20), (12, 12), (-99, 0)]:
            cache.crop(tokens)
            assert cache.get_seq_length() == kept
            if kept < 20:
                logits = feed(model, cache, inputs, kept, 20)
                assert_same_logits(logits, expected_logits("gemma2", inputs, kept, 20))


def test_a_crop_that_the_window_forbids_changes_nothing():
    model, inputs = pair("gemma2")[1], prompts(5, 400)
    with Cache(model.config, rollback_tokens=0) as cache:
        for start, end in [(0, 397), (397, 398), (398, 399)]:
            feed(model, cache, inputs, start, end)
        with fails(grpc.StatusCode.FAILED_PRECONDITION):
            cache.crop(-300)
        logits = feed(model, cache, inputs, 399, 400)
    assert_same_logits(logits, expected_logits("gemma2", inputs, 399, 400))


def test_a_deep_copy_is_a_fork_whose_rows_can_be_repeated_and_dropped():
    model, inputs = pair("llama")[1], prompts(10, 7)
    with Cache(model.config) as cache:
        feed(model, cache, inputs, 0, 6)
        twin = copy.deepcopy(cache)
        feed(model, cache, prompts(10, 7) | dict(input_ids=torch.full((2, 10), 9)), 6, 10)
    with twin:
        twin.batch_repeat_interleave(2)
        twin.batch_select_indices(torch.tensor([3, 0, 2]))
        inputs = {name: x[[1, 0, 1]] for name, x in inputs.items()}
        assert_same_logits(
            feed(model, twin, inputs, 6, 10), expected_logits("llama", inputs, 6, 10)
        )
        with fails(match="indices: .* 3 rows"):
            twin.batch_select_indices(torch.tensor([3]))


def test_the_callers_own_4d_mask():
    eager, model = pair("llama")
    ids = prompts(8, 8)["input_ids"]
    mask = torch.rand(2, 1, 8, 8, generator=torch.Generator().manual_seed(0)).tril().log()
    mask[1, :, 2:, :2] = -torch.inf
    with Cache(model.config) as cache:
        model(ids[:, :5], attention_mask=mask[..., :5, :5], past_key_values=cache)
        logits = model(ids[:, 5:], attention_mask=mask[..., 5:, :], past_key_values=cache).logits
    assert_same_logits(logits, eager(ids, attention_mask=mask).logits[:, 5:])


def test_a_pass_whose_last_step_fails_is_taken_back(cpu_client):
    model, inputs = pair("gemma2")[1], prompts(20, 5)
    with Cache(model.config) as cache:
        feed(model, cache, inputs, 0, 17)
        with lost_answer(cpu_client, step=1):
            feed(model, cache, inputs, 17, 19)
        logits = feed(model, cache, inputs, 17, 20)
    assert_same_logits(logits, expected_logits("gemma2", inputs, 17, 20))


def stop_between_layers(model, *arguments):
    with (
        model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        feed(model, *arguments)


def test_a_pass_that_stopped_between_layers_is_noticed_even_after_another_failure(cpu_client):
    model, inputs = pair("llama")[1], prompts(12)
    with Cache(model.config) as cache:
        feed(model, cache, inputs, 0, 6)
        stop_between_layers(model, cache, inputs, 6, 8)
        with lost_answer(cpu_client, step=0):
            feed(model, cache, inputs, 8, 12)
        with fails(grpc.StatusCode.FAILED_PRECONDITION, r"crop\(-6\) to keep the 6 tokens"):
            feed(model, cache, inputs, 8, 12)
        cache.crop(-6)
        logits = feed(model, cache, inputs, 6, 12)
    assert_same_logits(logits, expected_logits("llama", inputs, 6, 12))


def test_a_pass_that_stopped_between_layers_is_noticed_while_a_window_can_go_back():
    model, inputs = pair("gemma2")[1], prompts(100)
    with Cache(model.config) as cache:
        feed(model, cache, inputs, 0, 10)
        stop_between_layers(model, cache, inputs, 10, 90)
        with fails(grpc.StatusCode.FAILED_PRECONDITION, r"crop\(-80\) to keep the 10 tokens"):
            feed(model, cache, inputs, 90, 100)
        cache.crop(-80)
        logits = feed(model, cache, inputs, 10, 100)
    assert_same_logits(logits, expected_logits("gemma2", inputs, 10, 100))


@needs_local_states
def test_after_a_failure_a_cache_with_local_states_demands_a_reset(cpu_client):
    model, inputs = pair("lfm2")[1], prompts(20, 17)
    with Cache(model.config) as cache:
        feed(model, cache, inputs, 0, 10)
        with lost_answer(cpu_client, step=0):
            feed(model, cache, inputs, 10, 15)
        with fails(grpc.StatusCode.FAILED_PRECONDITION, r"call reset\(\)"):
            feed(model, cache, inputs, 10, 20)
        cache.reset()
        logits = feed(model, cache, inputs, 0, 20)
    assert_same_logits(logits, expected_logits("lfm2", inputs, 0, 20))


def test_misuse_is_named_and_leaves_the_cache_as_it_was():
    (eager, model), inputs = pair("llama"), prompts(10, 7)
    with Cache(model.config) as cache:
        feed(model, cache, inputs, 0, 6)
        with is_unsupported('keeps on the server.*attn_implementation="attnd"'):
            feed(eager, cache, inputs, 6, 10)
        with fails(match="batch size: got 1, expected the cache's 2"):
            feed(model, cache, prompts(10), 6, 10)
        with fails(match="attention_mask: got 0 leading pads in row 1, expected the 3"):
            model(inputs["input_ids"][:, 6:], past_key_values=cache)
        with torch.enable_grad(), is_unsupported("needs a gradient"):
            feed(model, cache, inputs, 6, 10)
        logits = feed(model, cache, inputs, 6, 10)
    assert_same_logits(logits, expected_logits("llama", inputs, 6, 10))
    with fails(match="config: got LlamaForCausalLM, expected model.config"):
        Cache(model)


@pytest.mark.parametrize(
    "name", ["doge", pytest.param("diffllama", marks=needs_interface("diffllama"))]
)
def test_a_model_that_computes_with_its_cached_values_is_refused(name):
    model = pair(name)[1]
    with Cache(model.config) as cache, is_unsupported("needs a local cache"):
        generate(model, prompts(5), past_key_values=cache)
