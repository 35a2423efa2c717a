"""Calls by CUDA IPC. Each runs on a GPU, and on a stand-in for one: see gpus.py."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import signal
import subprocess
import sys

import grpc
import numpy as np
import pytest

import attnd
from caches import OPTIONS, SPEC, tokens
from drop_ins import randn
from gpus import FakeGpu, RealGpu
from oracle import to_torch, torch
from proxies import CallProxy
from support import PATIENCE_SECONDS, fails, sharing_server, skip_without_gpu, wait_until
from vectors import each_case

# isort: split
import attnd.torch

Code = grpc.StatusCode
pytestmark = pytest.mark.filterwarnings("error:attnd")  # Going over the wire instead is a failure.
SHAPES = (2, 150, 4, 64), (2, 200, 2, 64), (2, 200, 2, 64)
LARGE = (1, 24 << 10, 8, 64)  # In bfloat16, PyTorch gives it a segment of its own.


@pytest.fixture(scope="module", params=["fake", "cuda"])
def kind(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        skip_without_gpu("PyTorch sees none", built_for_one=bool(torch.version.cuda))
    return RealGpu if request.param == "cuda" else FakeGpu


@pytest.fixture
def gpu(kind, monkeypatch):
    return RealGpu() if kind is RealGpu else FakeGpu(monkeypatch)


def server_for(kind, *flags, **options):
    return sharing_server(*kind.flags, *flags, device=kind.device, **options)


@pytest.fixture(scope="module")
def address(kind):
    with server_for(kind) as server:
        yield server.address


@pytest.fixture
def client(gpu, address):
    with attnd.Client(address, cuda_ipc=True) as client:
        yield client


@pytest.fixture
def qkv(gpu):
    return [gpu.put(x) for x in randn(*SHAPES, dtype=torch.bfloat16)]


def assert_same(result, expected, names=("out", "lse")):
    for name in names:
        ours, theirs = (to_torch(getattr(each, name)) for each in (result, expected))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda x, n=name: f"{n}: {x}")


def by_wire(client, *tensors, **options):
    return client.attention(*tensors, transport="stream", **options)


def regions_of(client):
    """How many the server holds, or has not yet let go of."""
    pool = getattr(client, "inner", client)._placers[0].pool
    with pool._lock:
        return sum(len(each.registrations) for each in pool._all()) + len(pool._retired)


@pytest.mark.parametrize("name", ["causal", "bias_scalar", "mask_of_padding", "all_together"])
def test_both_passes_give_the_bits_of_the_wire(gpu, client, name):
    qkv, options = [gpu.put(to_torch(x)) for x in tokens(0, 150)], OPTIONS[name]
    r = client.attention(*qkv, **options)
    assert gpu.holds(r.out)
    assert_same(r, by_wire(client, *qkv, **options))
    tensors = gpu.put(*randn(r.out.shape)), *qkv, r.out, r.lse
    g, wire = (
        client.attention_backward(*tensors, transport=x, **options) for x in ("auto", "stream")
    )
    assert gpu.holds(g.dk)
    assert_same(g, wire, ["dq", "dk", "dv", "dsinks"][: 3 + ("sinks" in options)])


def test_fp8_and_latents_give_the_bits_of_the_wire(gpu, client, qkv):
    q, k, _ = (x[:1] for x in qkv)
    narrow = [gpu.put(x.to(torch.float8_e4m3fn)) for x in (q, k)]
    options = dict(value_dim=48, k_scale=[0.3, 1.1])
    assert_same(
        client.attention(*narrow, None, **options), by_wire(client, *narrow, None, **options)
    )
    spec = SPEC | dict(dtype="bfloat16", kv_dtype="float8_e4m3fn", value_dim=48, value_in_key=True)
    results = []
    for transport in "auto", "stream":
        with client.create_cache(**spec) as cache:
            cache.append(0, k[:, :50], transport=transport)
            results.append(cache.attend(0, q, k[:, 50:], transport=transport))
    assert_same(*results)


def test_sparse_patterns_are_read_and_checked_where_they_lie(gpu, client, qkv):
    random = torch.Generator().manual_seed(0)
    indices = torch.randint(-1, 200, (2, 150, 2, 40), generator=random, dtype=torch.int32)
    patterns = dict(key_indices=indices, key_ranges=indices[:, :, 0, :2].sort().values)
    patterns["block_mask"] = torch.tensor([[True, False], [True, True]])
    options = {name: gpu.put(x) for name, x in patterns.items()}
    assert_same(client.attention(*qkv, **options), by_wire(client, *qkv, **options))
    options["key_indices"][1, 149, 1, 39] = 200
    with fails(match="key_indices: got 200, expected a key's position, from 0 to 199"):
        client.attention(*qkv, **options)


def test_no_tensor_is_in_a_message_and_allocations_are_registered_once(api, gpu, address, qkv):
    mask = gpu.put(torch.arange(200) % 3 > 0)
    with CallProxy(address) as proxy, api.Client(proxy.address, cuda_ipc=True) as client:
        for _ in range(4):
            result = client.attention(*qkv, mask=mask)
        assert (proxy.calls["Attend"], proxy.calls["BatchStream"], len(proxy.batches)) == (1, 1, 3)
        requests = proxy.requests + [batch[0] for batch in proxy.batches]
        assert all(request.ByteSize() < 1000 for request in requests)
        assert len({request.q.region.region_id for request in requests}) == 1
        assert_same(result, by_wire(client, *qkv, mask=mask))
        host = client.attention(*tokens(0))
        assert isinstance(host.out, np.ndarray)


def test_calls_of_one_form_are_checked_once_and_name_their_own_tensors(
    gpu, client, qkv, monkeypatch
):
    others = [gpu.put(x.flip(1)) for x in qkv]
    expected = [by_wire(client, *each, causal=True) for each in (qkv, others)]
    client.attention(*qkv, causal=True)
    monkeypatch.setattr("attnd.wire._request.stateless", lambda *_, **__: pytest.fail("checked"))
    for each, wire in zip([qkv, others] * 2, expected * 2, strict=True):
        assert_same(client.attention(*each, causal=True), wire)


def test_views_at_any_offset_and_with_any_strides_are_taken(gpu, client):
    flat = gpu.put(*randn([3 * 2 * 40 * 4 * 64 + 9], dtype=torch.float16))
    for offset in 0, 1, 8:
        block = flat[offset : offset - 9]
        dense = block.view(3, 2, 40, 4, 64).unbind()
        fused = block.view(2, 4, 40, 3 * 64).transpose(1, 2).chunk(3, dim=-1)
        repeated = dense[0], dense[1][:1].expand_as(dense[1]), dense[0]
        mixed = dense[0], dense[1].cpu().numpy()[:, ::-1], dense[2]
        for qkv in dense, fused, repeated, mixed:
            assert_same(client.attention(*qkv, causal=True), by_wire(client, *qkv, causal=True))


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 9), (9, 0), (0, 0)])
def test_empty_tensors_are_taken(gpu, client, qkv, q_len, kv_len):
    qkv = [gpu.put(x[:, :length]) for x, length in zip(qkv, [q_len, kv_len, kv_len], strict=True)]
    r = client.attention(*qkv)
    assert_same(r, by_wire(client, *qkv))
    g = client.attention_backward(r.out, *qkv, r.out, r.lse)
    assert [(x.shape, x.count_nonzero()) for x in (g.dq, g.dk, g.dv)] == [(x.shape, 0) for x in qkv]


@pytest.mark.parametrize("timeout", [None, PATIENCE_SECONDS])
def test_a_call_waits_for_the_work_that_writes_its_inputs(gpu, client, qkv, timeout):
    expected, late = client.attention(*qkv), gpu.put(torch.zeros_like(qkv[0]))
    with gpu.side_stream():
        client.attention(late, *qkv[1:])  # A first allocation on a stream might wait by itself.
        gpu.later(lambda: late.copy_(qkv[0]))
        assert_same(client.attention(late, *qkv[1:], timeout=timeout), expected)


def test_earlier_work_on_the_memory_of_the_outputs_does_not_spoil_them(gpu, client, qkv):
    if not isinstance(gpu, RealGpu):
        pytest.skip("only PyTorch's allocator hands out memory that is still in use")
    expected = client.attention(*qkv)
    with gpu.side_stream():
        old = client.attention(*qkv)
        address = old.out.data_ptr()
        gpu.later(old.out.zero_)
        del old
        result = client.attention(*qkv)
    assert result.out.data_ptr() == address
    assert_same(result, expected)


def test_the_timeout_covers_the_wait_for_the_stream(gpu, client, qkv):
    with gpu.side_stream():
        client.attention(*qkv)
        gpu.later(lambda: None, seconds=1)
        with fails(Code.DEADLINE_EXCEEDED, "CUDA stream"):
            client.attention(*qkv, timeout=0.02)


def test_an_append_that_ends_behind_the_stream_is_not_in_doubt(api, gpu, address):
    """A doubt takes a digest of k and v, whose download would wait for the stream after all."""
    qkv = [gpu.put(to_torch(x)) for x in tokens(0, 5)]
    with api.Client(address, cuda_ipc=True) as client, client.create_cache(**SPEC) as cache:
        cache.attend(0, *qkv)
        gpu.later(lambda: None, seconds=1)
        with fails(Code.DEADLINE_EXCEEDED, "CUDA stream"):
            cache.attend(0, *qkv, timeout=0.02)
        assert not getattr(cache, "inner", cache)._store.tracker.in_doubt(0)
        cache.attend(0, *qkv)
        assert cache.info().lengths == [10]


def test_the_loop_runs_while_a_call_waits_for_the_stream(gpu, address, qkv):
    async def main():
        async with attnd.AsyncClient(address, cuda_ipc=True) as client:
            await client.attention(*qkv)
            gpu.later(lambda: late.copy_(qkv[0]), seconds=1)
            task = asyncio.create_task(client.attention(late, *qkv[1:]))
            await asyncio.sleep(0.01)
            assert gpu.is_busy()
            assert_same(await task, await client.attention(*qkv))

    late = gpu.put(torch.zeros_like(qkv[0]))
    with gpu.side_stream():
        asyncio.run(main())


def test_the_server_lets_go_of_freed_memory_and_its_address_may_be_used_again(gpu, client, qkv):
    (host,) = randn(LARGE, dtype=torch.bfloat16)
    gc.collect()
    gpu.empty_cache()
    for turn in range(4):
        v = gpu.put(host + turn)
        result = client.attention(v[:, :1], v[:, :300], v[:, -300:])
        assert_same(result, by_wire(client, v[:, :1], v[:, :300], v[:, -300:]))
        held = regions_of(client)
        del v
        gpu.empty_cache()
        if turn % 2:  # Or else the next call comes first.
            wait_until(lambda held=held: regions_of(client) < held)


def test_only_so_many_allocations_stay_registered(gpu, client, monkeypatch):
    monkeypatch.setattr("attnd.regions._gpu_regions._MOST_ALLOCATIONS", 2)
    values = [gpu.put(torch.full(LARGE, index, dtype=torch.bfloat16)) for index in range(4)]
    for index in [0, 1, 2, 3, 0]:
        q, k, v = values[index - 1][:, :1], values[index - 2][:, :2], values[index][:, :2]
        assert (client.attention(q, k, v).out == index).all()
    wait_until(lambda: regions_of(client) <= 2)
    client.close()
    wait_until(lambda: regions_of(client) == 0)


def test_allocations_are_registered_again_after_a_restart(api, kind, gpu, qkv):
    # Outgoing connections take their ports on 127.0.0.1, so this stays free meanwhile.
    with server_for(kind, listen="127.0.0.2:0", stop=signal.SIGKILL) as server:
        client = api.Client(server.address, cuda_ipc=True, max_retries=30)
        before = client.attention(*qkv)
    with server_for(kind, listen=server.address), client:
        assert_same(client.attention(*qkv), before)


def test_memory_that_a_given_up_call_may_use_waits_until_the_server_has_let_go(kind, gpu, qkv):
    with server_for(kind) as server, attnd.Client(server.address, cuda_ipc=True) as client:
        expected = by_wire(client, *qkv)
        client.attention(*qkv)
        server.process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(server.process.pid, os.WUNTRACED)  # Until all its threads have stopped.
            with fails(Code.DEADLINE_EXCEEDED):
                client.attention(*qkv, timeout=0.2)
            gc.collect()
            (held,) = client._placers[0].pool._retired[0].held[0]
            address = held["out"].data_ptr()
            del held
            mine = [gpu.put(torch.full(SHAPES[0], 7, dtype=torch.bfloat16)) for _ in range(4)]
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert address not in [x.data_ptr() for x in mine]
        assert_same(client.attention(*qkv), expected)
        wait_until(lambda: not client._placers[0].pool._retired)
        assert all((x == 7).all() for x in mine)


def test_threads_share_a_client(gpu, client, qkv):
    def work(q):
        for result in [client.attention(q, *qkv[1:]) for _ in range(3)]:
            assert_same(result, by_wire(client, q, *qkv[1:]))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [gpu.put(qkv[0] + index) for index in range(8)]))


def test_steps_give_the_bits_of_the_wire(api, gpu, address):
    with (
        CallProxy(address) as proxy,
        api.Client(proxy.address, cuda_ipc=True) as client,
        client.create_cache(**SPEC | dict(layers=3)) as cache,
    ):
        for span in (0, 149), (149, 150):
            q, k, v = (gpu.put(to_torch(x)) for x in tokens(*span))
            wire = cache.attend(0, q, k, v, transport="unary")
            proxy.faults.append("lose reply")
            first, _ = client.attend_many([cache.step(1, q, k, v), cache.step(2, None, k, v)])
            assert [request.k.HasField("region") for request in proxy.batches[-1]] == [True] * 2
            assert_same(first, wire)
            assert_same(cache.attend(2, q), wire)
        assert cache.info().lengths == [150] * 3


@each_case("gpu_steps")
def test_a_step_with_tensors_on_the_gpu_goes_by_ipc(gpu, address, case):
    given = dict(zip("qkv", tokens(0, 3), strict=True))
    tensors = {name: gpu.put(to_torch(given[name])) for name in case["on_gpu"]}
    tensors |= {name: given[name] for name in case["on_host"]}
    with (
        CallProxy(address) as proxy,
        attnd.Client(proxy.address, cuda_ipc=True) as client,
        client.create_cache(**SPEC) as cache,
    ):
        if "transport" in case:
            cache.attend(0, *map(tensors.get, "qkv"), transport=case["transport"])
        else:
            client.attend_many([cache.step(0, *map(tensors.get, "qkv"))])
    (sent,) = proxy.batches[-1] if proxy.batches else proxy.requests
    assert {getattr(sent, name).HasField("region") for name in tensors} == {case["by_ipc"]}


def test_the_drop_ins_train_in_place(gpu, client, address):
    def gradients():
        leaves = [gpu.put(x).requires_grad_() for x in randn(*[(2, 4, 70, 64)] * 3)]
        out = attnd.torch.scaled_dot_product_attention(*leaves, is_causal=True)
        return out, *torch.autograd.grad(out, leaves, gpu.put(torch.ones(1)).expand_as(out))

    with contextlib.ExitStack() as stack:
        stack.callback(attnd.torch.set_client, None)
        attnd.torch.set_client(stack.enter_context(attnd.Client(address)))
        expected = gradients()
        attnd.torch.set_client(client)
        torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
    assert regions_of(client) > 0


def test_what_stands_in_the_way_is_named(api, gpu, client, qkv, cpu_address):
    with api.Client(cpu_address, cuda_ipc=True) as plain:
        for call in lambda: plain.attention(*qkv), lambda: plain.create_cache(**SPEC):
            with fails(Code.UNIMPLEMENTED, "--cuda-ipc"):
                call()
    with fails(match="softcap"):
        client.attention(*qkv, softcap=-1)
    with fails(match="expected a loopback address or unix:PATH, with cuda_ipc"):
        attnd.Client("attnd.invalid:50051", cuda_ipc=True)
    with fails(match="cuda_ipc: got 1"):
        attnd.Client(cuda_ipc=1)


def test_a_call_for_which_there_is_no_room_goes_over_the_wire(monkeypatch):
    qkv = list(map(FakeGpu(monkeypatch).put, randn(*SHAPES)))
    with (
        sharing_server("--max-region-bytes", "256KiB") as server,
        attnd.Client(server.address, cuda_ipc=True) as client,
        pytest.warns(RuntimeWarning, match="over the wire"),
    ):
        assert_same(client.attention(*qkv), by_wire(client, *qkv))


@pytest.mark.parametrize("kind", ["cuda"], indirect=True)
def test_expandable_segments_are_named(address):
    code = (
        "import attnd, sys, torch; q = torch.empty(1, 8, 2, 64, device='cuda');"
        "attnd.Client(sys.argv[1], cuda_ipc=True).attention(q, q, q)"
    )
    path = os.pathsep.join(sys.path)
    variables = dict(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", PYTHONPATH=path)
    command = [sys.executable, "-c", code, address]
    child = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert "FAILED_PRECONDITION: cuda_ipc: the memory of q cannot be shared" in child.stderr
