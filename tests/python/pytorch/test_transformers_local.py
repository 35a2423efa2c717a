"""Models of transformers on attnd.Local."""

import copy
import pickle
import weakref

import pytest

from drop_ins import is_unsupported, randn, record_calls
from in_process import assert_same_bits, need, pretend_to_capture
from oracle import torch
from support import fails
from tiny_models import generate, pair, prompts, transformers

# isort: split
import attnd.transformers
from attnd.local._library import Plan

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")


@pytest.fixture(autouse=True)
def registered(local):
    attnd.transformers.register(local)
    yield
    attnd.transformers.register(None)


def on(device, name, inputs):
    models = [copy.deepcopy(model).to(device) for model in pair(name)]
    return *models, {key: value.to(device) for key, value in inputs.items()}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
def test_generation_has_the_bits_of_a_servers(local, client, device, name, lengths):
    need(device, local)
    _, model, inputs = on(device, name, prompts(*lengths))
    ours = generate(model, inputs, 4).logits
    attnd.transformers.register(client)
    assert_same_bits(ours, generate(model, inputs, 4).logits)


@torch.no_grad()
def test_layers_that_differ_in_anything_share_no_plan(local, device):
    need(device, local)
    attend = transformers.AttentionInterface()["attnd"]
    mask = transformers.AttentionMaskInterface()["attnd"](
        batch_size=2, q_length=3, kv_length=70, q_offset=67
    )
    q, k, v = (x.to(device) for x in randn((2, 4, 3, 64), *[(2, 2, 70, 64)] * 2, dtype=torch.half))
    misaligned = torch.cat([k.new_zeros(1), k.flatten()])[1:].view_as(k)
    for *qkv, scale in 2 * [
        (q, k, v, None),
        (q, k, v, 0.5),
        (q, misaligned, v, 0.5),
        (q, k, k, 0.5),
        (q, k, v.transpose(1, 2).contiguous().transpose(1, 2), 0.5),
        (q, k, v.mT.contiguous().mT, 0.5),
        (q, k, torch._neg_view(v), 0.5),
        (q.bfloat16(), k.bfloat16(), v.bfloat16(), 0.5),
    ]:
        expected = local.attention(*(x.transpose(1, 2) for x in qkv), causal=True, scale=scale)
        assert_same_bits([attend(None, *qkv, mask, scaling=scale)[0]], [expected.out])


@torch.no_grad()
def test_a_planned_layer_hides_no_later_option():
    attend = transformers.AttentionInterface()["attnd"]
    mask = transformers.AttentionMaskInterface()["attnd"](batch_size=1, q_length=4, kv_length=4)
    *qkv, bias, sinks = randn(*[(1, 2, 4, 8)] * 3, (1, 2, 4, 4), (2, 2))
    for keywords in [
        {},
        dict(softcap=0.5),
        dict(scaling=2),
        dict(position_bias=bias),
        dict(position_ids=torch.tensor([[0, 1, 0, 1]])),
        dict(s_aux=sinks[0]),
        dict(s_aux=sinks[:, 1]),
        dict(use_cache=[]),
    ]:
        with torch.enable_grad():  # This takes the operator.
            expected = attend(None, *qkv, mask, **keywords)
        assert_same_bits(attend(None, *qkv, attention_mask=mask, **keywords), expected)
    assert len(mask.local_calls) == 3
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(None, *qkv, mask)[0].dtype == torch.bfloat16
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda *x: attend(None, *x, mask)[0])(*qkv)
    assert "attnd.model_attention" in traced.code
    for name in "output_attentions", "unknown":
        with is_unsupported(name):
            attend(None, *qkv, mask, **{name: True})


def a_layer():
    """Returns the attention function, q, k, v and a causal mask."""
    mask = transformers.AttentionMaskInterface()["attnd"](batch_size=1, q_length=4, kv_length=4)
    return transformers.AttentionInterface()["attnd"], *randn(*[(1, 2, 4, 8)] * 3), mask


@pytest.mark.parametrize(
    "keywords",
    [dict(position_bias=torch.eye(4)), dict(sinks=torch.ones(2, 1, 1)), dict(scaling=2)],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_attnd_knows_counts_even_if_it_is_listed_as_ignored(local, keywords):
    attnd.transformers.register(local, ignore=list(keywords))
    attend, *inputs = a_layer()
    expected = attend(None, *inputs, **keywords)
    with torch.no_grad():
        assert_same_bits(attend(None, *inputs, **keywords), expected)


@pytest.mark.parametrize("sinks", [torch.ones(1, 2, 1, 1), torch.ones(2, dtype=torch.bool)])
@torch.no_grad()
def test_a_pass_without_gradients_refuses_the_same_sinks(sinks):
    attend, *inputs = a_layer()
    with fails(match="sinks"):
        attend(None, *inputs, s_aux=sinks)


@torch.no_grad()
def test_a_mask_that_has_been_used_can_be_copied_and_pickled():
    attend, *qkv, mask = a_layer()
    expected = attend(None, *qkv, mask)
    twin = copy.deepcopy(mask)
    assert_same_bits(attend(None, *qkv, twin), expected)
    assert mask.additive is twin.additive is None
    twin[..., 0] = -1
    assert torch.equal(copy.deepcopy(twin), twin)
    assert_close(attend(None, *qkv, pickle.loads(pickle.dumps(mask)))[0], expected[0])


@pytest.mark.filterwarnings("ignore:Dynamo", "ignore:Graph break")
@torch.no_grad()
def test_torch_compile_frees_no_scratch_before_the_kernel_has_run(monkeypatch):
    attend, *inputs = a_layer()
    # torch.compile leaves such a function alone, but compiles those that it calls.
    skipped = torch.compiler.disable(attend.func, recursive=False)
    expected, scratch, run = attend(None, *inputs), [], Plan.run

    def backend(graph, _):
        def watched(*inputs):
            results = graph(*inputs)
            scratch.extend(
                weakref.ref(x) for x in results if getattr(x, "dtype", None) == torch.uint8
            )
            return results

        return watched

    def checked(*arguments):
        assert [x() is not None for x in scratch] == [True]
        return run(*arguments)

    monkeypatch.setattr(Plan, "run", torch.compiler.disable(checked))
    torch.compiler.reset()
    compiled = torch.compile(lambda: skipped(frozenset(), None, *inputs), backend=backend)
    assert_same_bits(compiled(), expected)


def test_attnds_own_cache_needs_a_server():
    model = pair("llama")[1]
    with is_unsupported("got an attnd.Local"):
        generate(model, prompts(5), past_key_values=attnd.transformers.Cache(model.config))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_captured_pass_passes_padding_and_a_caches_length_on_unread(local, monkeypatch, name):
    eager, model = pair(name)
    inputs, calls = prompts(10, 8), record_calls(local)
    real = inputs["attention_mask"].bool()
    expected = eager(**inputs).logits
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    pretend_to_capture(monkeypatch)
    for part in slice(0, 4), slice(4, 5), slice(5, 6):
        ids, mask = inputs["input_ids"][:, part], inputs["attention_mask"][:, : part.stop]
        logits = model(ids, mask, past_key_values=cache).logits
        assert_close(logits[real[:, part]], expected[:, part][real[:, part]])
    assert all("mask" in call.options for call in calls)


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_a_captured_pass_keeps_packed_sequences_apart_unread(local, monkeypatch, use_cache):
    eager, model = pair("gemma2")
    inputs = dict(input_ids=prompts(20)["input_ids"], position_ids=torch.arange(20)[None] % 9)
    expected, calls = eager(**inputs, use_cache=False).logits, record_calls(local)
    pretend_to_capture(monkeypatch)
    assert_close(model(**inputs, use_cache=use_cache).logits, expected)
    assert ["key_ranges" in call.options for call in calls] == [True] * 2


@torch.no_grad()
def test_one_graph_replays_sequences_whose_ends_are_on_the_cpu(local):
    need("cuda", local)
    inputs = dict(input_ids=prompts(20)["input_ids"], position_ids=torch.arange(20)[None] % 9)
    eager, model, inputs = on("cuda", "llama", inputs)
    ends, graph = torch.tensor([0, 9, 18, 20]), torch.cuda.CUDAGraph()
    expected = eager(**inputs, use_cache=False).logits
    with torch.cuda.graph(graph):
        logits = model(**inputs, use_cache=False, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
    graph.replay()
    assert_close(logits, expected)


@torch.no_grad()
def test_one_graph_decodes_every_token_on_a_static_cache(local):
    need("cuda", local)
    eager, model, inputs = on("cuda", "llama", prompts(12, 12))
    ids, expected = inputs["input_ids"], eager(**inputs).logits
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    model(ids[:, :8], past_key_values=cache)
    if not isinstance(cache.get_seq_length(), torch.Tensor):
        pytest.skip("in this release a static cache counts its tokens on the host")
    token, graph = ids[:, 8:9].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=cache).logits
    for n in range(8, 12):
        token.copy_(ids[:, n, None])
        graph.replay()
        assert_close(logits[:, 0], expected[:, n])
