"""attnd.Local's two calls, beside a server's."""

import collections
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest

import attnd
import support
from drop_ins import randn
from in_process import assert_same_bits, both_passes, draw, need
from oracle import torch
from support import fails, random_qkv

# isort: split
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit import _trace  # Recent releases no longer list trace().


@pytest.mark.parametrize("seed", range(80))
def test_any_call_has_the_bits_of_a_servers(local, client, device, seed):
    need(device, local)
    call = draw(seed, device)
    expected = both_passes(client, *call)
    for _ in range(2):  # The second finds the plans of the first.
        results = both_passes(local, *call)
        assert_same_bits(results, expected)
        assert {x.device.type for x in results if x is not None} == {device}


@pytest.mark.parametrize("shape", [dict(batch=0), dict(q_len=0), dict(kv_len=0)])
def test_empty_tensors_are_computed_as_on_a_server(local, client, device, shape):
    need(device, local)
    q, k, v = (torch.from_numpy(x).to(device) for x in random_qkv(**shape))
    options = dict(sinks=[0.5] * 4, bias=torch.ones(q.shape[1], k.shape[1], device=device))
    call = q, q, k, v, options, dict(bias_gradient=True)
    assert_same_bits(both_passes(local, *call), both_passes(client, *call))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ">f2"])
def test_numpy_arrays_of_any_layout_give_numpy_arrays(local, cpu_client, dtype):
    q, k, v = random_qkv(dtype)
    qkv = q[:, ::2], k[:, ::-1], np.asfortranarray(v)
    options = dict(mask=torch.arange(53) % 3 > 0, sinks=np.arange(4.0))
    ours, theirs = (both_passes(x, qkv[0], *qkv, options, {}) for x in (local, cpu_client))
    for a, b in zip(ours[:-1], theirs[:-1], strict=True):
        assert (type(a), a.dtype, a.shape, a.tobytes()) == (type(b), b.dtype, b.shape, b.tobytes())


def test_calls_of_one_form_share_no_values(local, cpu_client):
    q, k, v = randn(*[(2, 9, 2, 8)] * 3)
    slopes, left = torch.zeros(2), torch.tensor(0)
    for turn in range(3):
        slopes.fill_(turn)
        left.fill_(turn)
        options = dict(alibi_slopes=slopes, window=(left, None), dropout=0.5, seed=turn)
        for qkv in (q, k, v), (k, k, k), (q, k, torch.complex(v, v).conj().imag):
            assert_same_bits(*(both_passes(x, q, *qkv, options) for x in (local, cpu_client)))


def test_a_known_form_hides_no_change_and_no_refusal(local):
    qkv, offsets = random_qkv(), collections.UserList([0, 0])
    local.attention(*qkv, q_offset=offsets, window=(4, 0))
    offsets[:] = 3, 3
    outs = [local.attention(*qkv, q_offset=x, window=(4, 0)).out for x in (offsets, 3)]
    assert np.array_equal(*outs)
    with fails(grpc.StatusCode.INVALID_ARGUMENT, "window"):
        local.attention(*qkv, q_offset=3, window=(4.0, 0))


def test_new_seeds_and_addresses_need_no_new_plan(local):
    for seed in range(3):
        local.attention(*random_qkv(), dropout=0.5, seed=seed)
    assert len(local._forms) == 1


BAD = [
    dict(q=np.zeros((2, 37, 64), np.float16)),
    dict(q=[1.0]),
    dict(q=np.zeros((2, 37, 4, 64))),
    dict(k=np.zeros((2, 53, 3, 64), np.float16)),
    dict(k=torch.zeros(2, 53, 2, 64, dtype=torch.float16, device="meta")),
    dict(k=torch.zeros(2, 53, 2, 64, dtype=torch.float16).to_sparse()),
    dict(v=None),
    dict(v=np.zeros((2, 53, 2, 64), np.float32)),
    dict(value_dim=8),
    dict(scale=float("inf")),
    dict(scale={}),
    dict(causal="yes"),
    dict(window=(-2, 0)),
    dict(q_offset=[1, 2, 3]),
    dict(q_offset=1.5),
    dict(sinks=[0.0, 1.0]),
    dict(alibi_slopes=[float("nan")] * 4),
    dict(mask=np.ones((37, 53))),
    dict(mask=np.ones((37, 52), bool)),
    dict(mask=True),
    dict(bias=[0.0]),
    dict(key_ranges=np.zeros((2, 37, 2), np.int64)),
    dict(key_indices=np.full((2, 37, 1, 3), 53, np.int32)),
    dict(key_indices=np.full((2, 37, 1, 3), 4, np.int32), k_offset=[0, 7]),
    dict(dropout=0.5),
    dict(dropout=2, seed=0),
    dict(dropout=0.5, seed=-1),
    dict(q_scale=2.0),
    dict(priority="now"),
]


@pytest.mark.parametrize("change", BAD, ids="-".join)
def test_bad_input_is_refused_in_a_servers_words(local, cpu_client, change):
    arguments = dict(zip("qkv", random_qkv(), strict=True)) | change
    errors = []
    for each in local, cpu_client:
        with pytest.raises(attnd.Error) as caught:
            each.attention(**arguments)
        errors.append((caught.value.code, caught.value.reason, caught.value.message))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("name", ["casual", "timeout", "dlse"])
def test_an_unknown_keyword_is_a_type_error(local, name):
    with pytest.raises(TypeError, match=name):
        local.attention(*random_qkv(), **{name: None})


def test_threads_may_share_one(local):
    calls = [draw(seed, "cpu") for seed in range(4)] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: both_passes(local, *call), calls))
    for call, result in zip(calls, results, strict=True):
        assert_same_bits(result, both_passes(local, *call))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own(local):
    qkv = random_qkv(q_len=300, kv_len=300)
    expected = local.attention(*qkv)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: support.assert_same_bits(local.attention(*qkv), expected), daemon=True
    )
    child.start()
    child.join(support.PATIENCE_SECONDS)
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: torch.export.export(
            type("M", (torch.nn.Module,), {"forward": staticmethod(f)})(), (x,)
        ),
        _trace.trace,
        lambda f, x: torch.func.functionalize(f)(x),
        lambda f, x: torch.vmap(f)(x[None]),
    ],
)
def test_a_tracer_is_refused_since_it_would_miss_the_kernels(local, trace):
    def attend(x):
        return local.attention(x, x, x).out

    (x,) = randn((1, 4, 2, 8))
    expected = attend(x)  # Its plan is known from now on.
    with fails(grpc.StatusCode.UNIMPLEMENTED, "traces or transforms.*drop-ins"):
        trace(attend, x)
    with torch.device("cpu"):  # This sets a mode too, but records nothing.
        assert torch.equal(attend(x), expected)


def test_it_needs_no_pytorch():
    code = (
        "import sys, attnd, numpy; x = numpy.ones((1, 2, 1, 4), 'float32');"
        "assert (attnd.Local(library=sys.argv[1]).attention(x, x, x).out == 1).all();"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, support.LIBRARY], check=True)


def test_the_library_is_found_beside_the_server_on_the_path(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "attnd_server", None)
    monkeypatch.setenv("PATH", str(support.BIN_DIR))
    assert str(support.LIBRARY.resolve()) in repr(attnd.Local())

    monkeypatch.setenv("PATH", str(tmp_path))
    with fails(grpc.StatusCode.FAILED_PRECONDITION, "install the wheel attnd-server"):
        attnd.Local()
    with fails(match="library: got"):
        attnd.Local(library=tmp_path / "none.so")
    with fails(grpc.StatusCode.FAILED_PRECONDITION, "can't use .* as attnd's kernels"):
        attnd.Local(library=__file__)
    with fails(match="threads: got 0"):
        attnd.Local(library=support.LIBRARY, threads=0)
