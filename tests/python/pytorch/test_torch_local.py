"""The drop-ins, and PyTorch's own flash attention, on attnd.Local."""

import grpc
import pytest

from drop_ins import randn, record_calls
from in_process import assert_same_bits, is_refused_in_a_graph, need, never_waiting
from oracle import torch
from support import fails

# isort: split
import attnd.torch
from attnd.torch import _pytorch_flash

sdpa = attnd.torch.scaled_dot_product_attention
F = torch.nn.functional


@pytest.fixture(autouse=True)
def chosen(local):
    attnd.torch.set_client(local)
    yield
    attnd.torch.set_client(None)


def leaves(device, shape=(2, 70, 4, 64), dtype=torch.bfloat16):
    return [x.to(device).requires_grad_() for x in randn(*[shape] * 3, dtype=dtype)]


def with_gradients(function, tensors):
    torch.manual_seed(0)
    out = function(*tensors)
    return [out, *torch.autograd.grad(out, tensors, out.detach())]


def ends(*values):
    return [torch.tensor(values)] * 2


FUNCTIONS = {
    "flash": lambda q, k, v: attnd.torch.flash_attn_func(q, k, v, causal=True),
    "dropout": lambda q, k, v: attnd.torch.flash_attn_func(q, k, v, 0.3, window_size=(9, 0)),
    "lse": lambda q, k, v: (
        attnd.torch.flash_attn_func(q, k, v, return_attn_probs=True)[1] * v.sum()
    ),
    "varlen": lambda q, k, v: attnd.torch.flash_attn_varlen_func(
        q[0], k[0], v[0], *ends(0, 3, 3, 20, 21, 66), 45, 45
    ),
    "sdpa": lambda q, k, v: sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True),
    "learned bias": lambda q, k, v: sdpa(q, k, v, q[..., :4]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_passes_have_the_bits_of_a_servers(local, client, device, name):
    need(device, local)
    function, tensors = FUNCTIONS[name], leaves(device)
    ours = with_gradients(function, tensors)
    with torch.no_grad():
        torch.manual_seed(0)
        assert_same_bits([function(*tensors)], ours[:1])
    attnd.torch.set_client(client)
    assert_same_bits(ours, with_gradients(function, tensors))


def test_a_compiled_graph_has_the_same_bits(local, device):
    need(device, local)
    torch.compiler.reset()
    function, tensors = FUNCTIONS["flash"], leaves(device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_bits(with_gradients(compiled, tensors), with_gradients(function, tensors))


def test_a_compiler_may_capture_only_the_calls_that_a_replay_gets_right(local, cpu_client):
    def operators(name):
        graphs = []
        torch.compiler.reset()
        with torch._subclasses.FakeTensorMode():
            tensors = [torch.empty(2, 70, 4, 64, device="cuda") for _ in range(3)]
            torch.compile(FUNCTIONS[name], backend=lambda x, _: graphs.append(x) or x)(*tensors)
        return [str(x.target) for x in graphs[0].graph.nodes if "attnd." in str(x.target)]

    assert operators("flash") == ["attnd.local_flash_attention.default"]
    assert operators("dropout") == ["attnd.flash_attention.default"]
    attnd.torch.set_client(cpu_client)
    assert operators("flash") == ["attnd.flash_attention.default"]


def test_a_compilers_own_cuda_graphs_have_the_same_bits(local):
    need("cuda", local)
    torch.compiler.reset()
    function, tensors, calls = FUNCTIONS["flash"], leaves("cuda"), record_calls(local)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        for tensor in tensors:
            tensor.detach().normal_()
        expected = with_gradients(function, tensors)
        calls.clear()
        assert_same_bits(with_gradients(compiled, tensors), expected)
    assert not calls  # The last was a replay.


def test_transforms_and_tracers_still_see_the_operator():
    function, (q, k, v) = FUNCTIONS["flash"], leaves("cpu", (2, 5, 2, 8), torch.float32)
    out, dq, *_ = with_gradients(function, [q, k, v])
    assert_same_bits(torch.vmap(function)(q[None], k[None], v[None]), [out])
    assert_same_bits([torch.func.vjp(function, q, k, v)[1](out)[0]], [dq])
    douts = torch.stack([out, out]).detach()
    assert_same_bits(
        torch.autograd.grad(function(q, k, v), q, douts, is_grads_batched=True)[0], [dq, dq]
    )
    traced = torch.fx.experimental.proxy_tensor.make_fx(function)(q, k, v)
    assert "attnd.flash_attention" in traced.code
    assert function(*(x.to("meta") for x in (q, k, v))).is_meta
    (first,) = torch.autograd.grad(function(q, k, v).sum(), q, create_graph=True)
    with fails(grpc.StatusCode.UNIMPLEMENTED, "no second derivatives"):
        first.sum().backward()


def test_a_gradient_of_zeros_that_has_no_memory_is_taken():
    tensors = leaves("cpu", (2, 5, 2, 8), torch.float32)
    gradients = torch.autograd.grad(FUNCTIONS["flash"](*tensors).sgn().sum(), tensors)
    assert not any(x.any() for x in gradients)


def test_the_callers_own_cache_is_written_and_read(local, client, device):
    need(device, local)
    q, k, v = (x.detach()[:, :1] for x in leaves(device))
    results = []
    for each in local, client:
        attnd.torch.set_client(each)
        caches = [x.detach() for x in leaves(device)[1:]]
        for lengths in 9, torch.tensor([30, 4], device=device):
            out = attnd.torch.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
            results.append(out)
    assert_same_bits(results[:2], results[2:])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_a_gpu_neither_pass_waits_and_a_graph_replays_both(local, name):
    need("cuda", local)
    function, tensors, graph = FUNCTIONS[name], leaves("cuda"), torch.cuda.CUDAGraph()

    def run():
        out = function(*tensors)
        return [out.detach(), *torch.autograd.grad(out, tensors, out.detach())]

    with never_waiting():
        run()
    with torch.cuda.graph(graph):
        if name == "dropout":
            with is_refused_in_a_graph("dropout_p"):
                run()
            function = FUNCTIONS["flash"]
        replayed = run()
    for tensor in tensors:
        tensor.detach().normal_()
    graph.replay()
    assert_same_bits(replayed, run())


def test_keys_are_gathered_by_lengths_on_the_cpu_without_a_wait(local):
    need("cuda", local)
    q, k, v = (x.detach() for x in leaves("cuda"))
    with never_waiting():
        out = attnd.torch.flash_attn_with_kvcache(q, k, v, cache_seqlens=torch.tensor([3, 50]))
    assert_same_bits([out[1:]], [attnd.torch.flash_attn_func(q[1:], k[1:, :50], v[1:, :50])])


def test_lengths_on_the_gpu_are_refused_in_a_graph(local):
    need("cuda", local)
    q, k, v = (x.detach() for x in leaves("cuda"))
    lengths = torch.tensor([0, 70], device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with is_refused_in_a_graph("cu_seqlens_q"):
            attnd.torch.flash_attn_varlen_func(q[0], k[0], v[0], lengths, lengths, 70, 70)
        with is_refused_in_a_graph("cache_seqlens"):
            attnd.torch.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
        attnd.torch.flash_attn_with_kvcache(q, k, v, cache_seqlens=9)


needs_registry = pytest.mark.skipif(
    not hasattr(torch.nn.attention, "restore_flash_attention_impl"),
    reason="this release of PyTorch can't change its flash attention and back",
)


@needs_registry
@pytest.mark.parametrize("heads", [4, 1])
def test_the_replaced_operators_return_what_pytorch_expects(heads):
    assert "attnd" in torch.nn.attention.list_flash_attention_impls()
    assert torch.nn.attention.current_flash_attention_impl() is None
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    tensors = [x.expand(2, 4, 70, 64) for x in leaves("cpu", (2, heads, 70, 64))]
    overrides = _pytorch_flash.Overrides("CPU")  # PyTorch has no kernel of its own there.
    try:
        ours = with_gradients(lambda *qkv: flash(*qkv, is_causal=True)[0], tensors)
        results = flash(*tensors)[:2]
    finally:
        overrides.remove()
    assert_same_bits(ours, with_gradients(lambda *qkv: sdpa(*qkv, is_causal=True), tensors))
    metas = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors
    ]
    for result, like in zip(results, flash(*metas), strict=False):
        assert (result.shape, result.stride()) == (like.shape, like.stride())


@needs_registry
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_pytorchs_own_sdpa_runs_on_attnd_while_it_is_activated(local, dropout):
    need("cuda", local)
    attention, calls = torch.nn.attention, record_calls(local)
    tensors = leaves("cuda", (2, 4, 70, 64))

    def run(function):
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            return with_gradients(lambda *qkv: function(*qkv, None, dropout, True), tensors)

    attention.activate_flash_attention_impl("attnd")
    try:
        with never_waiting():
            ours = run(F.scaled_dot_product_attention)
    finally:
        attention.restore_flash_attention_impl()
    run(F.scaled_dot_product_attention)
    assert len(calls) == 1
    assert_same_bits(ours, run(sdpa))


@needs_registry
def test_pytorchs_own_sdpa_trains_in_a_compilers_cuda_graphs(local):
    need("cuda", local)
    torch.compiler.reset()
    attention, tensors = torch.nn.attention, leaves("cuda", (2, 4, 70, 64))
    expected = with_gradients(sdpa, tensors)
    compiled = torch.compile(F.scaled_dot_product_attention, mode="reduce-overhead")
    attention.activate_flash_attention_impl("attnd")
    try:
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            for _ in range(4):
                assert_same_bits(with_gradients(compiled, tensors), expected)
    finally:
        attention.restore_flash_attention_impl()
