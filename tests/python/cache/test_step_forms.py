"""What a client works out once for many steps, and a step's way from and to the caller's GPU."""

import contextlib
import gc
import threading
import types
import weakref

import numpy as np
import pytest

import attnd
from attnd.transport import _direct_links, _lanes
from attnd.wire import _cuda_tensors, _request, _staging
from caches import SPEC, K, Q, V, tokens
from proxies import CallProxy
from support import assert_same_bits, fails, random_qkv, skip_without_gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cache(cpu_client):
    with cpu_client.create_cache(**SPEC) as cache:
        cache.append(0, K[:, :9], V[:, :9])
        yield cache


def test_steps_of_one_form_are_checked_once(cpu_client, cache, monkeypatch):
    cache.attend(0, *tokens(9), window=(5, None), position=9)
    fork = cache.fork()
    monkeypatch.setattr(_request.WireRequest, "__init__", None)
    result = fork.attend(0, *tokens(10), window=(5, None), position=10)
    monkeypatch.undo()
    alone = cpu_client.attention(Q[:, 10:11], K[:, :11], V[:, :11], causal=True, window=(5, None))
    np.testing.assert_allclose(result.out, alone.out, rtol=0, atol=1e-5)


def test_a_form_keeps_no_tensor(cache):
    q = Q[:, :7].copy()
    watch = weakref.ref(q)
    cache.attend(0, q)
    del q
    gc.collect()
    assert watch() is None


def test_any_strides_and_byte_order_give_the_same_bits(cache):
    q = Q[:, :3].copy()
    for twin in q.copy(order="F"), q.astype(">f4"), np.repeat(q, 2, axis=3)[..., ::2]:
        for _ in range(2):
            result = cache.attend(0, twin)
            assert_same_bits(result, cache.attend(0, q))
            assert (result.out.flags.writeable, result.out.flags.aligned) == (True, True)


def test_an_option_that_changes_in_place_is_read_again(cache, torch):
    sinks = torch.zeros(4)
    before = cache.attend(0, Q[:, :1], sinks=sinks)
    sinks += 5
    after = cache.attend(0, Q[:, :1], sinks=sinks)
    assert_same_bits(after, cache.attend(0, Q[:, :1], sinks=[5.0] * 4))
    assert (after.lse > before.lse).all()


def test_a_bad_step_is_refused_though_a_good_one_looks_like_it(cache, torch):
    q = torch.zeros(1, 1, 4, 64)
    cache.attend(0, q, sink_tokens=1)
    with fails(match="sink_tokens: got 1.0"):
        cache.attend(0, q, sink_tokens=1.0)
    for twin in q.to("meta"), q.to_sparse():
        with fails(match="a sparse, nested or meta tensor"):
            cache.attend(0, twin, sink_tokens=1)


@pytest.fixture(params=["real", "stand-in"])
def gpu(request, torch, monkeypatch):
    """The caller's device. The stand-in is the CPU, with ordinary memory in place of pinned."""
    if request.param == "real":
        if not torch.cuda.is_available():
            skip_without_gpu("PyTorch sees none", built_for_one=torch.version.cuda is not None)
        return "cuda"
    monkeypatch.setattr(_staging, "_is_on_gpu", torch.is_tensor)
    monkeypatch.setattr(_staging, "_pinned", lambda size: torch.empty(size, dtype=torch.uint8))
    stream = types.SimpleNamespace(synchronize=lambda: None, record_event=lambda: stream)
    monkeypatch.setattr(_staging, "_stream_on", lambda _: stream)
    monkeypatch.setattr(_cuda_tensors, "on", lambda _: contextlib.nullcontext())
    return "cpu"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", ["auto", "stream", "batch", "many"])
def test_a_step_leaves_and_reaches_a_gpu_in_one_copy_each(
    cpu_client, torch, gpu, dtype, way, monkeypatch
):
    def step(q, k, v):
        caches = [cpu_client.create_cache(**SPEC | dict(dtype=dtype)) for _ in range(rows)]
        if way == "batch":
            return cpu_client.attend_batch(caches, 0, q, k, v)
        if way == "many":
            return cpu_client.attend_many(cache.step(0, q, k, v) for cache in caches)[-1]
        return caches[0].attend(0, q, k, v, transport=way)

    rows = 4 if way in ("batch", "many") else 1
    host = [torch.from_numpy(x).to(getattr(torch, dtype)) for x in tokens(0, 3)]
    if way == "batch":
        host = [torch.cat([x * row for row in range(rows)]) for x in host]
    with monkeypatch.context() as patch:
        patch.setattr(_staging, "_is_on_gpu", lambda _: False)
        expected = step(*host)
    # As a model has them: with the heads first, and followed by autograd.
    q, k, v = (
        x.to(gpu).transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in host
    )
    pinned, buffers = _staging._pinned, []
    monkeypatch.setattr(_staging, "_pinned", lambda size: buffers.append(size) or pinned(size))
    result = step(q, k, v)
    assert len(buffers) == (rows + 1 if way == "many" else 2)
    for ours, theirs in (result.out, expected.out), (result.lse, expected.lse):
        assert (ours.device.type, ours.dtype, ours.is_contiguous()) == (gpu, theirs.dtype, True)
        assert torch.equal(ours.cpu(), theirs)


@pytest.mark.parametrize("transport", ["stream", "unary"])
def test_a_large_step_is_copied_in_slices_while_the_wire_is_busy(
    api, cpu_address, torch, gpu, transport, monkeypatch
):
    arrays = random_qkv(np.float32, batch=1, q_len=5003, kv_len=5003)
    options = dict(window=(8, 0), transport=transport)
    monkeypatch.setattr(_lanes, "_LEAST_LANE_BYTES", 1 << 20)
    monkeypatch.setattr(_staging, "_LEAST_SLICED_BYTES", 1 << 20)
    copy, ends = _staging.Outputs._copy_until, []
    monkeypatch.setattr(
        _staging.Outputs, "_copy_until", lambda self, end: ends.append(end) or copy(self, end)
    )
    with api.Client(cpu_address, connections=3) as client, torch.inference_mode():
        expected = client.create_cache(**SPEC).attend(0, *arrays, **options)
        q, k, v = (torch.from_numpy(x).to(gpu) for x in arrays)
        k = k.transpose(1, 2).contiguous().transpose(1, 2)
        result = client.create_cache(**SPEC).attend(0, q, k, v, **options)
    assert torch.equal(result.out.cpu(), torch.from_numpy(expected.out))
    assert torch.equal(result.lse.cpu(), torch.from_numpy(expected.lse))
    assert (len(ends) > 1) == (transport == "stream")


@pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)
@pytest.mark.parametrize("transport", ["stream", "unary"])
@pytest.mark.parametrize("through_grpcio", [False, True])
def test_no_slice_is_sent_before_it_has_left_the_gpu(
    cpu_address, torch, gpu, transport, through_grpcio, monkeypatch
):
    """Here a copy happens only once somebody waits for an event behind it."""
    queued, copy, lock = [], torch.Tensor.copy_, threading.Lock()

    def record_event():
        def synchronize(earlier=tuple(queued)):
            with lock:
                for target, source in earlier:
                    copy(target, source)

        return types.SimpleNamespace(synchronize=synchronize)

    def queue(target, source, non_blocking):
        if target.dtype == torch.uint8:  # The outputs.
            return copy(target, source)
        queued.append((target.fill_(torch.nan), source))
        return target

    monkeypatch.setattr(_staging, "_LEAST_SLICED_BYTES", 1)
    monkeypatch.setattr(_request, "_CHUNK_BYTES", 5000)
    monkeypatch.setattr(_staging._stream_on(None), "record_event", record_event)
    monkeypatch.setattr(torch.Tensor, "copy_", queue)
    if through_grpcio:
        monkeypatch.setattr(_direct_links, "_MOST_LINKS", 0)
    with attnd.Client(cpu_address) as client:
        qkv = (torch.from_numpy(x.copy()) for x in (Q, K, V))
        result = client.create_cache(**SPEC).attend(0, *qkv, transport=transport)
        assert len(queued) == 12
        expected = client.create_cache(**SPEC).attend(0, Q, K, V)
    np.testing.assert_array_equal(result.out.numpy(), expected.out)


def test_a_step_may_have_only_some_tensors_on_a_gpu(cpu_client, cache, torch, gpu):
    q, k, v = tokens(9)
    expected = cache.fork().attend(0, q, k, v)
    on_gpu = [torch.from_numpy(x.copy()).to(gpu) for x in (q, k, v)]
    result = cache.fork().attend(0, on_gpu[0], k, v, mask=torch.ones(10, dtype=bool, device=gpu))
    np.testing.assert_allclose(result.out.cpu().numpy(), expected.out, rtol=0, atol=1e-6)
    cache.append(0, *on_gpu[1:])
    assert_same_bits(cache.attend(0, q), expected)
    with fails(match="k.dtype: got float16"):
        cache.attend(0, on_gpu[0], on_gpu[1].half(), on_gpu[2])


@pytest.mark.parametrize("fault", [None, "lose request", "lose reply"])
def test_a_small_step_from_a_gpu_is_announced(api, address, device, torch, gpu, fault):
    with CallProxy(address) as proxy, api.Client(proxy.address) as client:
        cache, twin = client.create_cache(**SPEC), client.create_cache(**SPEC)
        owner = getattr(cache, "inner", cache)._store.owner
        assert owner._may_share_gpu == (device == "cuda")
        owner._may_share_gpu = True
        for index in range(3):
            expected = twin.attend(0, *tokens(index))
            assert len(proxy.batches[-1]) == 1
            proxy.batches.clear()
            proxy.faults.append(fault)
            result = cache.attend(0, *(torch.from_numpy(x.copy()).to(gpu) for x in tokens(index)))
            assert torch.equal(result.out.cpu(), torch.from_numpy(expected.out))
            assert [len(batch) for batch in proxy.batches] == [0, 1]
        assert cache.info().lengths == [3]


def test_a_step_follows_the_work_on_its_stream(cpu_client, cache, torch):
    if not torch.cuda.is_available():
        skip_without_gpu("PyTorch sees none", built_for_one=torch.version.cuda is not None)
    source = torch.from_numpy(Q[:, :1].copy()).cuda()
    expected = cache.attend(0, Q[:, :1])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        q = torch.zeros_like(source)
        torch.cuda._sleep(200_000_000)
        results = [cache.attend(0, q.copy_(source * scale)) for scale in (1, 2, 3)]
        assert torch.equal(results[0].out.cpu(), torch.from_numpy(expected.out))
