"""One request over several connections."""

import asyncio
import gc
import itertools

import grpc
import ml_dtypes
import numpy as np
import pytest

import attnd
from attnd.split import _plan
from attnd.v1.attention_pb2 import FEATURE_STREAM_LANES
from attnd.wire import _request, _tensors
from proxies import CallProxy, PortForward
from splits import OPTIONS, SHAPE, parts_of
from support import assert_same_bits, fails, random_qkv, run_server, wait_until
from vectors import each_case

Code = grpc.StatusCode
_random = np.random.default_rng(2)


@pytest.fixture(params=["Attend", "AttendStream"])
def small_parts(request, monkeypatch):
    """The method by which they travel."""
    monkeypatch.setattr("attnd.split._plan._LEAST_PART_BYTES", 1)
    monkeypatch.setattr("attnd.split._plan._MOST_GROWTH", 100)
    if request.param == "AttendStream":
        monkeypatch.setattr("attnd.split._split_call._MOST_UNARY_BYTES", 0)
    return request.param


@pytest.fixture
def proxy(proxy):
    proxy.faulty.add("Attend")
    return proxy


@pytest.mark.parametrize("name", OPTIONS)
def test_every_cut_gives_the_same_bits(address, small_parts, name):
    qkv = random_qkv(**SHAPE)
    for connections, parts in (2, 2), (3, 3), (6, 6), (16, 9):
        with attnd.Client(address, connections=connections) as client:
            whole = client.attention(*qkv, transport="unary", **OPTIONS[name])
            split = client.attention(*qkv, **OPTIONS[name])
        assert (parts_of(whole), parts_of(split)) == (1, parts)
        assert_same_bits(split, whole)
        assert split.stats.computed.flops == whole.stats.computed.flops
        assert split.stats.memory.output_bytes == whole.stats.memory.output_bytes


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_a_ragged_batch_is_cut_between_its_sequences_too(api, address, small_parts, seed, kv_heads):
    random = np.random.default_rng(seed)
    lengths = random.choice([0, 1, 5, 70], (2, 7))
    ends = np.pad(lengths.cumsum(1), ((0, 0), (1, 0)))
    qkv = random_qkv(batch=1, q_len=ends[0, -1], kv_len=ends[1, -1], kv_heads=kv_heads)
    options = dict(cu_seqlens_q=ends[0], cu_seqlens_k=ends[1], causal=True, k_offset=range(7))
    options["alibi_slopes"] = random.random((7, 4))
    options["bias"] = random.standard_normal((7, 4, *lengths.max(1)), np.float32)
    q, k, v = (x[0] for x in qkv)
    with api.Client(address, connections=6) as client:
        split = client.attention(q, k, v, **options)
        assert parts_of(split) > kv_heads
        assert_same_bits(split, client.attention(q, k, v, transport="unary", **options))


def test_a_large_request_takes_a_connection_for_each_part(api, address):
    q, k, v = random_qkv(ml_dtypes.bfloat16, batch=1, q_len=5001, kv_len=5001, heads=15, kv_heads=3)
    k = k.view(np.uint16).byteswap().view(k.dtype.newbyteorder(">"))
    options = dict(window=(3, 0))
    with PortForward(address) as forward, api.Client(forward.address) as client:
        small = client.attention(q[:, :1000], k[:, :1000], v[:, :1000], **options)
        assert (parts_of(small), forward.accepted) == (1, 1)
        for _ in range(2):
            split = client.attention(q, k, v, **options)
            assert (parts_of(split), forward.accepted) == (2, 2)
    with attnd.Client(address, connections=1) as client:
        assert_same_bits(split, client.attention(q, k, v, **options))


@pytest.fixture
def small_lanes(monkeypatch):
    monkeypatch.setattr("attnd._attend._LEAST_LANED_BYTES", 1)
    monkeypatch.setattr("attnd.transport._lanes._LEAST_LANE_BYTES", 1)
    monkeypatch.setattr("attnd.split._plan._LEAST_PART_BYTES", 1)


@pytest.mark.usefixtures("small_lanes")
def test_a_very_large_request_to_one_local_device_stays_whole_on_lanes(api, address):
    qkv, options = random_qkv(**SHAPE), dict(causal=True, sinks=[0.5] * SHAPE["heads"])
    with CallProxy(address) as proxy, api.Client(proxy.address, connections=3) as client:
        result = client.attention(*qkv, **options)
        assert (parts_of(result), proxy.calls["AttendStream"]) == (1, 3)
        assert_same_bits(result, client.attention(*qkv, **options, transport="unary"))
        tensors = result.out, *qkv, result.out, result.lse
        laned, whole = (
            client.attention_backward(*tensors, **options, transport=x) for x in ("auto", "unary")
        )
        assert proxy.calls["AttendStream"] == 6
    for name in "dq", "dk", "dv", "dsinks":
        np.testing.assert_array_equal(getattr(laned, name), getattr(whole, name))


@pytest.mark.usefixtures("small_lanes")
@pytest.mark.parametrize("cause", ["full", "lose request", "old server", "replicas"])
def test_a_request_that_cannot_go_on_lanes_is_split(api, proxy, cpu_address, cpu_client, cause):
    qkv, address = random_qkv(**SHAPE), proxy.address
    if cause == "old server":
        proxy.hidden_features.add(FEATURE_STREAM_LANES)
    elif cause == "replicas":
        address = f"ipv4:{address},{cpu_address}"
    else:
        proxy.faults.append(cause)
    with api.Client(address, connections=3) as client:
        result = client.attention(*qkv)
    assert parts_of(result) == 3
    assert_same_bits(result, cpu_client.attention(*qkv, transport="unary"))


def test_parts_are_streamed_where_a_proxy_or_the_server_takes_no_large_message(api, proxy):
    qkv = random_qkv(batch=2, q_len=9000, kv_len=16, heads=4)  # Two parts of 4.4 MiB each way.
    with api.Client(proxy.address) as client:
        first, second = client.attention(*qkv), client.attention(*qkv)
    assert (proxy.calls["Attend"], proxy.calls["AttendStream"], first.retries) == (2, 4, 0)
    assert_same_bits(first, second)
    with run_server("--max-message-bytes", "1MiB") as address, api.Client(address) as client:
        assert_same_bits(client.attention(*qkv), first)


@pytest.mark.parametrize("small_parts", ["Attend"], indirect=True)
def test_a_part_whose_message_is_too_slow_is_streamed(api, proxy, cpu_client, small_parts):
    qkv = random_qkv(**SHAPE)
    proxy.faults.append("stall")
    with api.Client(proxy.address, connections=3) as client:
        assert_same_bits(client.attention(*qkv), cpu_client.attention(*qkv, transport="unary"))
    assert (proxy.calls["Attend"], proxy.calls["AttendStream"]) == (3, 1)


def test_an_output_is_reused_only_once_it_is_dropped(cpu_client, small_parts):
    q, k, v = random_qkv(**SHAPE)
    view = cpu_client.attention(q, k, v).out[1:]
    expected, address = view.copy(), view.ctypes.data
    other = cpu_client.attention(q, k, -v)
    np.testing.assert_array_equal(view, expected)
    np.testing.assert_array_equal(other.out[1:], -expected)
    del view
    gc.collect()
    assert cpu_client.attention(q, k, v).out[1:].ctypes.data == address


def test_a_mask_that_all_parts_would_need_is_not_multiplied():
    qkv = dict.fromkeys("qkv", np.empty((1, 8192, 8, 64), np.float16))
    assert len(_plan.plan_parts(_request.stateless(qkv, {}), 4)) == 4
    mask = np.empty((8192, 8192), bool)
    assert _plan.plan_parts(_request.stateless(qkv, dict(mask=mask)), 4) == []


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (dict(heads=7), {}),
        ({}, dict(q_offset=[1, 2])),
        ({}, dict(sinks=np.zeros((2, 6)))),
        ({}, dict(alibi_slopes=[0, 0, 0, 0, 0, np.nan])),
        (dict(d=4096), {}),
    ],
)
def test_a_refusal_speaks_of_the_whole_request(cpu_client, small_parts, shape, options):
    qkv = random_qkv(**SHAPE | shape)
    messages = set()
    for transport in "unary", "auto":
        with pytest.raises(attnd.Error) as caught:
            cpu_client.attention(*qkv, transport=transport, **options)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_only_the_part_that_was_lost_is_sent_again(api, proxy, cpu_client, small_parts):
    qkv = random_qkv(**SHAPE)
    proxy.faults.append("lose reply")
    with api.Client(proxy.address, connections=3) as client:
        result = client.attention(*qkv)
    assert (result.retries, proxy.calls[small_parts]) == (1, 4)
    assert_same_bits(result, cpu_client.attention(*qkv, transport="unary"))


@each_case("retries", "counts")
@pytest.mark.parametrize("small_parts", ["AttendStream"], indirect=True)
def test_the_retries_of_the_parts_add_up(proxy, small_parts, case):
    proxy.faults.extend(["lose request"] * case["failed_calls"])
    with attnd.Client(proxy.address, connections=case["parts"]) as client:
        result = client.attention(*random_qkv(**SHAPE), transport="stream")
    assert (parts_of(result), result.retries) == (case["parts"], case["retries"])


@each_case("retries", "turns")
def test_parts_that_find_no_room_take_turns_with_retries_off(
    api, proxy, cpu_client, small_parts, case
):
    qkv = random_qkv(**SHAPE)
    proxy.faults.extend(["full"] * case["refused_calls"])
    with api.Client(proxy.address, connections=case["parts"], max_retries=0) as client:
        if case["retries"] is None:
            with fails(Code.RESOURCE_EXHAUSTED, "full"):
                client.attention(*qkv)
        else:
            result = client.attention(*qkv)
            assert result.retries == case["retries"]
            assert_same_bits(result, cpu_client.attention(*qkv, transport="unary"))


def test_a_part_that_grpc_resets_is_sent_again(api, proxy, cpu_client, small_parts):
    qkv = random_qkv(**SHAPE)
    proxy.faults.append("reset")
    with api.Client(proxy.address, connections=3) as client:
        assert_same_bits(client.attention(*qkv), cpu_client.attention(*qkv, transport="unary"))
    assert proxy.calls[small_parts] == 4


def test_a_part_that_fails_ends_the_others(api, proxy, small_parts):
    proxy.faults.extend(["hold request", "hold reply", "refuse"])
    with api.Client(proxy.address, connections=3) as client, fails(Code.INTERNAL, "refused"):
        client.attention(*random_qkv(**SHAPE))
    assert proxy.calls[small_parts] == 3


def test_cancelling_ends_every_part(proxy, small_parts):
    async def main():
        async with attnd.AsyncClient(proxy.address, connections=3) as client:
            task = asyncio.create_task(client.attention(*random_qkv(**SHAPE)))
            await asyncio.to_thread(wait_until, lambda: proxy.holding == 3)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(wait_until, lambda: proxy.holding == 0)

    proxy.faults.extend(["hold reply"] * 3)
    asyncio.run(main())


def test_parts_take_turns_on_a_server_that_has_room_for_one(small_parts):
    qkv = random_qkv(**SHAPE)
    with run_server("--max-streams", "1") as address, attnd.Client(address) as client:
        assert_same_bits(client.attention(*qkv), client.attention(*qkv, transport="unary"))


def test_chunks_that_end_anywhere_land_in_their_rows():
    data = _random.bytes(7 * 5)
    for first, second in itertools.combinations(range(len(data) + 1), 2):
        whole = np.zeros((7, 9), np.uint8)
        for start, end in itertools.pairwise([0, first, second, len(data)]):
            _tensors.scatter(memoryview(data)[start:end], whole[:, 2:7], start)
        assert whole[:, 2:7].tobytes() == data
        assert not whole[:, [0, 1, 7, 8]].any()


@pytest.mark.parametrize("connections", [0, 65, 1.5, None])
def test_a_bad_count_is_refused(connections):
    with fails(match="connections: got"):
        attnd.Client(connections=connections)
