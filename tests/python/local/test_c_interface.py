"""What the C interface has beyond attnd.Local: pages, strided results, and its own refusals."""

import importlib
from pathlib import Path

import grpc
import pytest

import support
from attnd.local import _library
from drop_ins import randn
from in_process import assert_same_bits, need
from oracle import torch
from support import fails


def plan_of(tensors, **options):
    device = _library.open_device(str(support.LIBRARY), "cpu", 1)
    described = {
        name: _library.Tensor(str(x.dtype).removeprefix("torch."), x.shape, x.stride())
        for name, x in tensors.items()
    }
    plan = _library.Plan(device, described, options)
    return plan, [x.data_ptr() for x in tensors.values()]


@pytest.fixture
def tensors():
    shapes = *[(2, 5, 2, 8)] * 4, (2, 5, 2)
    return dict(zip(["q", "k", "v", "out", "lse"], randn(*shapes), strict=True))


def test_a_strided_result_is_written_in_place_with_scratch_of_any_alignment(local, tensors):
    whole, scratch = torch.zeros(2, 2, 5, 9), torch.empty(4096, dtype=torch.uint8)
    tensors["out"] = whole[..., :8].transpose(1, 2)
    plan, addresses = plan_of(tensors, sinks=[1, 2])
    data, start = plan.pack(*addresses), scratch.data_ptr() + 1
    assert not plan.run(data, start, plan.scratch_bytes - 1, 0, 0)
    assert not whole.any()

    assert plan.run(data, start, plan.scratch_bytes, 0, 0)
    expected = local.attention(*(tensors[name] for name in "qkv"), sinks=[1, 2])
    assert_same_bits([tensors["out"], tensors["lse"]], [expected.out, expected.lse])
    assert not whole[..., 8].any()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("latent", [False, True])
def test_forks_in_pages_see_their_own_keys(local, device, monkeypatch, fp8, latent):
    need(device, local)
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench" / "kernels")
    kernels = importlib.import_module("attnd_kernels")
    monkeypatch.setattr(kernels, "library", lambda: str(support.LIBRARY))
    shapes = (5, 2, 4, 64), *[(5, 256, 2, 64)] * 2
    q, k, v = (x.to(device, torch.bfloat16) for x in randn(*shapes, dtype=torch.float8_e4m3fn))
    k[:, :128], v[:, :128] = k[:1, :128].clone(), v[:1, :128].clone()
    v = k[..., :32] if latent else v
    forks = kernels.Forks(128, (130, 256, 129, 192, 200))
    run = kernels.prepare(q, k, v, backend=device, causal=True, paged=True, fp8=fp8, forks=forks)
    for n, (out, length) in enumerate(zip(run()[0], forks.kv_lens, strict=True)):
        alone = local.attention(q[n, None], k[n, None, :length], v[n, None, :length], causal=True)
        torch.testing.assert_close(out, alone.out[0], rtol=0, atol=2**-7)  # Kernels may differ.


TABLE = torch.zeros(2, 1, dtype=torch.int32)
POOL = torch.zeros(3, 64, 2, 8)
PAGES = dict(page_table=TABLE, k=POOL, v=POOL)
BAD = [
    (dict(out=None), {}, "out: got none"),
    (dict(out=torch.zeros(2, 5, 2, 7)), {}, r"out: got float32 \[2, 5, 2, 7\], expected .* 8\]"),
    (dict(q=torch.zeros(2, 5, 2, 8).double()), {}, "q.dtype: got float64"),
    (dict(k=torch.zeros(2, 5, 8, 2).mT), {}, "k.strides: .* 1 for the last axis"),
    (dict(lse=torch.zeros(2, 5, 3)[..., :2]), {}, "lse.strides: .* a dense tensor"),
    (dict(dq=torch.zeros(2, 5, 2, 8)), {}, "dq: got float32 .* expected none"),
    (dict(dout=torch.zeros(2, 5, 2, 8)), {}, "dq: got none"),
    (dict(key_indices=torch.zeros(2, 5, 1, 1).int()), {}, "refused_indices: got none"),
    (dict(sinks=torch.zeros(2)), dict(sinks=[0.0, 0.0]), "sinks: got a tensor and an option"),
    (dict(sinks=torch.zeros(2).half()), {}, "sinks: got float16"),
    ({}, dict(causal=[2]), "causal: got 2"),
    ({}, dict(scale=[1.0, 2.0]), "scale: got 2 values"),
    ({}, dict(q_offset=[0.5]), "q_offset: got reals"),
    ({}, dict(kv_lens=[5, 5]), "kv_lens: .* without a page_table"),
    (PAGES, dict(kv_lens=[5]), "kv_lens: got 1 values"),
    (PAGES, dict(kv_lens=[5, 65]), "kv_lens: got 65"),
    (PAGES | dict(v=POOL[:2]), dict(kv_lens=[5, 5]), "v: .* the same pages"),
    (PAGES | dict(page_scales=POOL), dict(kv_lens=[5, 5]), "page_scales: got"),
]


@pytest.mark.parametrize(("change", "options", "message"), BAD)
def test_a_bad_description_is_refused(tensors, change, options, message):
    with fails(match=message):
        plan_of({name: x for name, x in (tensors | change).items() if x is not None}, **options)


def test_an_unknown_name_is_never_ignored(tensors):
    with fails(grpc.StatusCode.UNIMPLEMENTED, "no option rotary"):
        plan_of(tensors, rotary=[1])
    with fails(grpc.StatusCode.UNIMPLEMENTED, "no tensor rotary"):
        plan_of(tensors | dict(rotary=POOL))
    with fails(match="kind: got tpu"):
        _library.open_device(str(support.LIBRARY), "tpu", 0)


def test_a_bad_address_is_refused(tensors):
    plan, (q, *others) = plan_of(tensors)
    for address, message in (0, "q: got a null"), (q + 1, "q: got a misaligned"):
        with fails(match=message):
            plan.run(plan.pack(address, *others), 0, 0, 0, 0)
    with fails(match="expected a backward pass"):
        plan.run_reference(plan.pack(q, *others), 0)
