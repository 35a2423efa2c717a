"""Whole models with attn_implementation="attnd", compiled, exported and transformed."""

import pytest

from drop_ins import randn, record_calls
from oracle import torch
from tiny_models import WINDOW, assert_same_logits, pair, prompts, transformers

# isort: split
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

import attnd.transformers

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")


@pytest.fixture(autouse=True)
def calls(cpu_client):
    attnd.transformers.register(cpu_client)
    torch.compiler.reset()
    return record_calls(cpu_client)


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def one_layer(name):
    """The two models with only their first layer, which compile in half the time."""
    models = pair.__wrapped__(name)
    for model in models:
        model.config.num_hidden_layers = 1
        del model.model.layers[1:]
    return models


def gradients(model, inputs):
    loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_a_llama_compiles_whole_and_one_graph_serves_any_packing(calls):
    eager, model = one_layer("llama")
    compiled, ids = whole(model), prompts(12, 12)["input_ids"]
    for period in (12, 5, 7):
        inputs = dict(input_ids=ids, position_ids=torch.arange(12).repeat(2, 1) % period)
        with torch._dynamo.config.patch(error_on_recompile=True):
            ours = gradients(compiled, inputs)
        torch.testing.assert_close(ours, gradients(eager, inputs), rtol=1e-4, atol=1e-5)
    if torch.__version__ >= "2.14":  # With an earlier compiler, packing becomes a dense mask.
        assert [call.extra_bytes for call in calls] == [0] * 3


@pytest.mark.parametrize("name", ["gemma2", "doge"])
def test_one_graph_serves_any_padding(calls, name):
    eager, model = one_layer(name)
    compiled = whole(model, backend="eager")
    for inputs in (prompts(20, 20), prompts(20, 9)):
        with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
            ours, expected = (f(**inputs, use_cache=False).logits for f in (compiled, eager))
        real = inputs["attention_mask"].bool()
        assert_same_logits(ours[real], expected[real])
    if name == "gemma2":  # The other model makes a dense mask of its own.
        assert [call.extra_bytes for call in calls] == [0, 40]


def test_an_exported_model_takes_other_lengths_padding_and_restarts(calls):
    model = one_layer("llama")[1]

    def inputs(length, padding=0, period=100):
        mask = (torch.arange(length) >= padding).long()[None]
        positions = torch.arange(length)[None] % period
        return prompts(length) | dict(attention_mask=mask, position_ids=positions, use_cache=False)

    shapes = {name: {1: torch.export.Dim.AUTO} for name in inputs(9)} | dict(use_cache=None)
    exported = torch.export.export(model, (), inputs(9), dynamic_shapes=shapes).module()
    for given in (inputs(14), inputs(14, padding=3, period=5), inputs(14, period=5)):
        assert torch.equal(exported(**given).logits, model(**given).logits)
    assert max(call.extra_bytes for call in calls) == 14


def test_each_example_gets_its_own_gradients():
    eager, model = pair("gemma2")
    batch = prompts(2 * WINDOW, 5, side="right")

    def loss(weights, model, ids, mask):
        inputs = dict(input_ids=ids[None], attention_mask=mask[None], use_cache=False)
        logits = torch.func.functional_call(model, weights, (), inputs).logits
        return (logits[0].sin() * mask[:, None]).mean()

    weights = {name: x.detach() for name, x in model.named_parameters()}
    gradient = torch.func.grad(loss)
    ours = torch.vmap(gradient, (None, None, 0, 0))(weights, model, *batch.values())
    for row, example in enumerate(zip(*batch.values(), strict=True)):
        own = {name: x[row] for name, x in ours.items()}
        torch.testing.assert_close(own, gradient(weights, eager, *example), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["static", "on the server"])
def test_a_compiled_model_decodes_with_a_cache(calls, kind):
    eager, model = one_layer("llama")
    inputs = prompts(7, 4)
    if kind == "static":
        cache, compiled = transformers.StaticCache(model.config, 50), whole(model, backend="eager")
    else:
        cache, compiled = (
            attnd.transformers.Cache(model.config),
            torch.compile(model, backend="eager"),
        )
    ids, mask = inputs.values()
    with torch.no_grad():
        model(ids[:, :5], mask[:, :5], past_key_values=cache)
        ours = compiled(ids[:, 5:], mask, past_key_values=cache).logits
        assert_same_logits(ours, eager(**inputs).logits[:, 5:])
    assert [call.kv_len for call in calls] == ([5, 7] if kind == "static" else [])
    cache.reset()


def make_mask(length):
    make = masking_utils.AttentionMaskInterface()["attnd"]
    return make(batch_size=1, q_length=length, kv_length=length)


def attend(x, mask, **keywords):
    return transformers.AttentionInterface()["attnd"](None, x, x, x, mask, **keywords)[0]


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_traced_mask_is_built_only_when_it_is_read_and_may_then_be_changed(calls, how):
    class Layers(torch.nn.Module):
        def forward(self, x):
            mask = make_mask(x.shape[2])
            first = attend(x, mask.to(mask.device, mask.dtype).contiguous())
            mask[..., 0, :] = 0
            return first, attend(x, mask)

    (x,) = randn((1, 2, 5, 8))
    traced = {
        "compile": lambda: whole(Layers()),
        "export": lambda: torch.export.export(Layers(), (x,)).module(),
    }[how]()
    expected = Layers()(x + 1)
    torch.testing.assert_close(traced(x + 1), expected, rtol=0, atol=0)
    assert [call.extra_bytes for call in calls[-2:]] == [0, 4 * 5 * 5]


def test_checkpointed_layers_compile_whole_with_a_mask_that_is_no_band():
    make = transformers.AttentionMaskInterface()["attnd"]

    def every_other_key(batch, head, query, key):
        return (query - key) % 2 == 0

    def layer(x):
        mask = make(batch_size=1, q_length=5, kv_length=5, mask_function=every_other_key)
        return checkpoint(lambda x: attend(x, mask), x, use_reentrant=False).sin().sum()

    x = randn((1, 2, 5, 8))[0].requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (whole(layer), layer)))


def test_a_traced_mask_computes_as_the_eager_one_does():
    def uses(x):
        mask, doubled = make_mask(5), make_mask(5)
        doubled *= 2
        sizes = torch.tensor([*mask.shape, *mask.size(), mask.size(-1), mask.dim(), mask.ndim])
        sums = x + mask, mask - x, 1 - mask, -mask / 2, doubled
        return sizes, *sums, mask < 0, mask[0, :, 1:], mask.to(torch.half), torch.cat([mask, mask])

    (x,) = randn((5, 5))
    torch.testing.assert_close(torch.func.functionalize(uses)(x), uses(x), rtol=0, atol=0)


def test_each_example_gets_its_own_gradient_of_the_sinks():
    xs, sinks = randn((3, 1, 2, 5, 8), (2,))
    gradient = torch.func.grad(lambda sinks, x: attend(x, None, s_aux=sinks).sin().sum())
    expected = torch.stack([gradient(sinks, x) for x in xs])
    assert expected.all()
    assert torch.equal(torch.vmap(gradient, (None, 0))(sinks, xs), expected)


def test_a_layer_that_is_compiled_alone_takes_a_mask_from_outside(calls):
    (x,) = randn((1, 2, 5, 8))
    assert torch.equal(whole(attend)(x, make_mask(5)), attend(x, make_mask(5)))
    assert [call.extra_bytes for call in calls] == [0, 0]
    whole(attend)(x, make_mask(5), dropout=0.1)
    assert calls[-1].options["dropout"] == 0.1
