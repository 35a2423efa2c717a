"""Every way of compiling, exporting, tracing or transforming a drop-in is right, or is refused.

The reference is the same drop-in in plain eager calls, which the other files hold to float64.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import grpc
import pytest

from drop_ins import is_unsupported, randn, record_calls
from oracle import torch
from support import fails

# isort: split
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit import _script, _trace  # Recent releases no longer list script() and trace().
from torch.nn.attention import bias
from torch.utils.checkpoint import checkpoint

import attnd.torch
from attnd.torch import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from attnd.torch import scaled_dot_product_attention as sdpa

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")

X, Y = randn((2, 6, 6, 4), (2, 6, 6, 4))


@pytest.fixture(autouse=True, params=["cpu_client", "local"])
def calls(request):
    client = request.getfixturevalue(request.param)
    attnd.torch.set_client(client)
    torch.compiler.reset()
    yield record_calls(client)
    attnd.torch.set_client(None)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def masked(x, mask):
    return sdpa(x, x[:, :2], x[:, 2:4], mask, enable_gqa=True)


def sloped(x, slopes):
    return flash_attn_func(x, x, x.cos(), causal=True, window_size=(3, -1), alibi_slopes=slopes)


def paged(x, ends):
    table = ints([1, 0], [0, 1])
    return flash_attn_varlen_func(x[0], x, x.cos(), ends, 2 * ends, 6, 12, block_table=table)


def cached(x, lengths):
    caches = torch.cat([x, x], 1), torch.cat([x, -x], 1)
    angles = torch.arange(24.0).view(12, 2)
    out = flash_attn_with_kvcache(
        x, *caches, x.cos(), x.sin(), angles.cos(), angles.sin(), lengths, causal=True
    )
    return torch.cat([out, *caches], 1)


class Case(NamedTuple):
    """A function of x and of a constant. The second constant leads to another kind of request."""

    function: Callable
    first: torch.Tensor
    second: torch.Tensor


CASES = {
    "masked": Case(masked, torch.ones(6, dtype=torch.bool).expand(6, 6), X[0, ..., 0] > -0.5),
    "sloped": Case(sloped, torch.zeros(6), torch.arange(6) / 8),
    "paged": Case(paged, ints(0, 3, 6), ints(0, 4, 5)),
    "cached": Case(cached, ints(2, 2), ints(5, 0)),
}
DIFFERENTIABLE = ["masked", "sloped", "paged"]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def whole(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def compiled(function, *example, **options):
    graph = whole(function, **options)
    graph(*example)
    return graph


def saved_and_loaded(function, *example):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(function), example), file)
    file.seek(0)
    return torch.export.load(file).module()


RECORDERS = {
    "compile": compiled,
    "export": saved_and_loaded,
    "strict export": lambda f, *xs: torch.export.export(Module(f), xs, strict=True).module(),
    "jit.trace": lambda f, *xs: _trace.trace(f, xs),
    "make_fx": lambda f, *xs: make_fx(f)(*xs),
    "functionalize": lambda f, *xs: torch.func.functionalize(f),
}


def gradient(function, x, *constants):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, *constants).sin().sum(), x)[0]


def func_gradient(function):
    return torch.func.grad(lambda *inputs: function(*inputs).sin().sum())


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recorded_graph_is_right_for_other_values(recorder, name):
    function, first, second = CASES[name]
    graph = RECORDERS[recorder](function, X, first)
    assert_close(graph(Y, second), function(Y, second))
    if name in DIFFERENTIABLE:
        assert_close(gradient(graph, Y, second), gradient(function, Y, second))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("in_dims", [(2, None), (2, 0)], ids=str)
def test_vmap_is_a_loop(name, in_dims):
    function, first, second = CASES[name]
    constants = [second, second] if in_dims[1] is None else [first, second]
    inputs = torch.stack([X, Y], 2), second if in_dims[1] is None else torch.stack(constants)
    examples = list(zip([X, Y], constants, strict=True))
    expected = torch.stack([function(*example) for example in examples])
    assert_close(torch.vmap(function, in_dims)(*inputs), expected)
    if name in DIFFERENTIABLE:
        expected = torch.stack([gradient(function, *example) for example in examples])
        assert_close(torch.vmap(func_gradient(function), in_dims)(*inputs), expected)
        assert_close(gradient(torch.vmap(function, in_dims), *inputs).movedim(2, 0), expected)


@pytest.mark.parametrize("mask_shape", [(6, 6), (2, 1, 1, 6)], ids=str)
def test_vmap_makes_one_request_of_a_batch(calls, mask_shape):
    xs, masks = randn((3, 2, *X.shape), (3, *mask_shape))
    ours = torch.vmap(torch.vmap(masked, (0, None)))(xs, masks)
    shared = torch.vmap(masked, (None, 0))(X, masks)
    assert len(calls) == 2
    assert_close(ours[2, 1], masked(xs[2, 1], masks[2]))
    assert_close(shared[1], masked(X, masks[1]))


def test_vmap_over_nothing_is_empty():
    assert torch.vmap(sloped, (0, None))(X[None][:0], torch.ones(6)).shape == (0, *X.shape)


TRANSFORMS = {
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](x),
    "grad of a later weight": lambda f, x: torch.func.grad(lambda w: (f(x) * w).sum())(x),
    "jvp of a later weight": lambda f, x: torch.func.jvp(lambda w: f(x) * w, (x,), (x,)),
    "grad of grad of a later weight": lambda f, x: func_gradient(
        lambda x: torch.func.grad(lambda w: (f(x) * w).sum())(x)
    )(x),
    "grad under no_grad": lambda f, x: torch.no_grad()(func_gradient(f))(x),
    "no_grad under grad": lambda f, x: func_gradient(lambda x: x * torch.no_grad()(f)(x))(x),
    "compile of vmap of grad": lambda f, x: whole(torch.vmap(func_gradient(f)))(x),
    "grad of export": lambda f, x: func_gradient(saved_and_loaded(f, x))(x),
    "compile of checkpoint": lambda f, x: gradient(
        whole(lambda x: checkpoint(f, x, use_reentrant=False)), x
    ),
    "compile in inference mode": lambda f, x: torch.inference_mode()(whole(f))(x),
    "compile under autocast": lambda f, x: torch.autocast("cpu")(whole(f))(x).dtype.itemsize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_pytorchs_attention(name):
    def use(attention):
        return TRANSFORMS[name](lambda x: attention(x, x, x, is_causal=True), X[:, :1, :3])

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = use(F.scaled_dot_product_attention)
    assert_close(use(sdpa), expected)


def jvp(function):
    return lambda x: torch.func.jvp(function, (x,), (x,))[1]


def twice(function):
    return func_gradient(func_gradient(function))


REFUSED = {
    "jvp": (jvp, "no forward-mode"),
    "jvp of vmap": (lambda f: jvp(torch.vmap(f)), "no forward-mode"),
    "jvp of export": (lambda f: jvp(saved_and_loaded(f, X)), "no forward-mode"),
    "compile of jvp": (lambda f: whole(jvp(f)), "no forward-mode"),
    "jacfwd": (torch.func.jacfwd, "no forward-mode"),
    "hessian": (lambda f: torch.func.hessian(lambda x: f(x).sum()), "no forward-mode"),
    "linearize": (lambda f: lambda x: torch.func.linearize(f, x), "no forward-mode"),
    "grad of grad": (twice, "no second derivatives"),
    "compile of grad of grad": (lambda f: whole(twice(f)), "no second derivatives"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_derivative_that_attnd_lacks_is_refused(name):
    transform, cause = REFUSED[name]
    with is_unsupported(cause):
        transform(lambda x: sdpa(x, x, x))(X)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: sloped(Y, x[0, 0, :, 0]), "alibi_slopes: .* needs a gradient"),
        (lambda x: flash_attn_with_kvcache(Y, -Y, -Y, x, x, cache_seqlens=0), "no backward pass"),
    ],
    ids=["slopes", "kvcache"],
)
def test_a_refusal_survives_compiling(function, cause):
    for use in [
        lambda: gradient(function, X),
        lambda: gradient(whole(function), X),
        lambda: whole(func_gradient(function))(X),
    ]:
        with is_unsupported(cause):
            use()


def test_a_compiled_graph_may_return_an_lse_that_the_loss_leaves_out():
    def both(x):
        return flash_attn_func(x, x, x, return_attn_probs=True)

    assert_close(gradient(lambda x: whole(both)(x)[0], X), gradient(lambda x: both(x)[0], X))


def test_compiled_autograd_follows_an_eager_call():
    loss = sloped(x := X.clone().requires_grad_(), None).sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda total: total.backward(), backend="eager")(loss)
    assert_close(x.grad, gradient(sloped, X, None))


@pytest.mark.parametrize("name", CASES)
def test_a_result_may_be_changed_in_place(name):
    function, _, constant = CASES[name]
    out = function(X.clone().requires_grad_(), constant)
    assert_close(out.add_(1), function(X, constant) + 1)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this compiler raises an error of its own")
def test_a_bad_shape_is_named_in_a_compiled_function():
    with fails(match=r"key\.shape: .* last axis of 4"):
        torch.compile(lambda x: sdpa(x, x[..., :3], x), backend="aot_eager")(X)


def test_a_bad_value_is_named_in_a_compiled_function():
    with fails(match="cu_seqlens_q: got an end of 7"):
        whole(paged)(X, ints(0, 3, 7))


def test_tools_that_cannot_follow_a_drop_in_are_refused():
    def function(x):
        return sdpa(x, x, x)

    with is_unsupported("scaled_dot_product_attention: got torch.jit.script"):
        _script.script(function)
    with fails(match="scale: got a tensor that can't be read"):
        torch.vmap(lambda scale: sdpa(X, X, X, scale=scale))(torch.ones(2))
    with fails(match="query: got Proxy"):
        torch.fx.symbolic_trace(function)


@pytest.mark.parametrize("recorder", ["compile", "export"])
def test_one_graph_serves_every_batch_and_length(recorder):
    def function(x):
        left = flash_attn_func(x, x, x, softmax_scale=0.5, window_size=(x.shape[1] // 2, 0))
        cache = torch.cat([x, x], 1)
        middle = flash_attn_with_kvcache(x, cache, -cache, x, x, cache_seqlens=x.shape[1] - 1)
        x = x.transpose(1, 2)
        return left + middle + sdpa(x, x, x, x[..., :1].mT > 0).transpose(1, 2)

    small, large = randn((3, 7, 2, 4), (5, 9, 2, 4))
    if recorder == "compile":
        graph = compiled(function, small, dynamic=True)
    else:
        axes = {0: torch.export.Dim("batch", min=2), 1: torch.export.Dim("length", min=4)}
        graph = torch.export.export(Module(function), (small,), dynamic_shapes=[(axes,)]).module()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(graph(large), function(large))


def test_jagged_tensors_and_a_causal_bias_compile():
    def function(jagged, x, mask):
        return sdpa(jagged, jagged, jagged).values(), sdpa(x[:, :, :4], x, x, mask)

    jagged = torch.nested.nested_tensor_from_jagged(X[0], torch.tensor([0, 2, 6])).transpose(1, 2)
    inputs = jagged, X, bias.causal_lower_right(4, 6)
    assert_close(whole(function)(*inputs), function(*inputs))


def test_a_graph_is_made_without_a_server_and_calls_the_client_of_the_moment(
    cpu_client, monkeypatch
):
    monkeypatch.delenv("ATTND_SERVER", raising=False)
    attnd.torch.set_client(None)
    assert sloped(X.to("meta"), None).shape == X.shape
    graph = saved_and_loaded(sloped, X, torch.ones(6))
    with fails(grpc.StatusCode.FAILED_PRECONDITION, "no server is chosen"):
        graph(X, torch.ones(6))
    attnd.torch.set_client(cpu_client)
    out = graph(x := X.clone().requires_grad_(), torch.ones(6))
    expected = gradient(sloped, X, torch.ones(6))
    attnd.torch.set_client(None)  # The backward pass goes where the forward pass went.
    assert_close(torch.autograd.grad(out.sin().sum(), x)[0], expected)
