"""One context on three servers, against the same on one."""

import concurrent.futures
import contextlib
import itertools
import random

import grpc
import numpy as np
import pytest

import attnd
from caches import (
    LENGTH,
    OPTIONS,
    SINKS,
    SLOPES,
    SPEC,
    K,
    Q,
    V,
    assert_close,
    assert_holds,
    cut,
    join,
    tokens,
    used_bytes,
)
from proxies import CallProxy
from support import PATIENCE_SECONDS, fails, run_server

Code = grpc.StatusCode


@pytest.fixture(scope="module")
def fleets():
    """Three servers on a kind of device, started when they are first asked for."""
    with contextlib.ExitStack() as stack:
        started = {}

        def fleet(device):
            flags = "--max-queue-bytes", "64MiB", "--cache-bytes", "32MiB"
            if device not in started:
                servers = (run_server(*flags, device=device) for _ in range(3))
                started[device] = list(map(stack.enter_context, servers))
            return started[device]

        yield fleet


@pytest.fixture
def clients(fleets, device, address):  # `address` skips a device that isn't there.
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(attnd.Client(each)) for each in fleets(device)]


@pytest.fixture
def proxied(api, fleets):
    """Three clients, and the proxy of each."""
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(CallProxy(each)) for each in fleets("cpu")]
        yield [stack.enter_context(api.Client(p.address, max_retries=0)) for p in proxies], proxies


@pytest.mark.parametrize("shard_tokens", [50, [2, 70], [60, 0], 100], ids=str)
@pytest.mark.parametrize("window", [None, 30])
def test_three_servers_agree_with_one(client, clients, window, shard_tokens):
    """[60, 0] leaves the middle shard empty, and 100 the last. [2, 70] splits the sink tokens."""
    spec = SPEC | dict(window=window, sink_tokens=4)
    options = dict(alibi_slopes=SLOPES, sinks=SINKS)
    ends = [0, 1, *range(45, 65), 145, *range(146, LENGTH + 1)]
    with (
        attnd.ShardedCache(clients, shard_tokens=shard_tokens, **spec) as sharded,
        client.create_cache(**spec) as single,
    ):
        ours, theirs = (
            join(cache.attend(0, *tokens(*pair), **options) for pair in itertools.pairwise(ends))
            for cache in (sharded, single)
        )
        empty = [i for i, each in enumerate(clients) if used_bytes(each) == 0]
        assert empty == {"[60, 0]": [1], "100": [2]}.get(str(shard_tokens), [])
    assert_close(ours, theirs)
    whole = dict(causal=True, window=(window, None), sink_tokens=4)
    assert_close(ours, client.attention(Q, K, V, **whole, **options))
    assert sum(map(used_bytes, clients)) == 0


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_works_on_shards(client, clients, name):
    with attnd.ShardedCache(clients, shard_tokens=50, **SPEC) as cache:
        for start, end in itertools.pairwise([0, 1, 50, 51, 120, LENGTH]):
            options = cut(OPTIONS[name], start, end)
            whole = Q[:, start:end], K[:, :end], V[:, :end]
            expected = client.attention(*whole, **dict(causal=True) | options)
            assert_close(cache.attend(0, *tokens(start, end), **options), expected)
            assert_close(cache.attend(0, whole[0], **options), expected)


def test_tensors_of_pytorch_are_sharded_too(clients):
    oracle = pytest.importorskip("oracle")
    q, k, v = (oracle.to_torch(x).bfloat16() for x in (Q, K, V))
    mask = oracle.to_torch(OPTIONS["mask"]["mask"])
    with attnd.ShardedCache(clients, shard_tokens=50, **SPEC | dict(dtype=q.dtype)) as cache:
        result = cache.attend(0, q, k, v, mask=mask)
    oracle.assert_accurate(result.out, result.lse, q, k, v, causal=True, mask=mask)


def test_an_empty_context_gives_only_the_sinks(clients):
    with attnd.ShardedCache(clients, shard_tokens=[0, 9], **SPEC) as cache:
        cache.append(0, K[:, :0], V[:, :0])
        result = cache.attend(0, Q[:, :1], sinks=SINKS)
    assert (result.lse.ravel().tolist(), result.out.any()) == (SINKS, False)


@pytest.mark.parametrize("window", [(5, None), (None, 0), None])
def test_a_layers_sink_tokens_come_only_with_its_window(clients, window):
    spec = SPEC | dict(window=20, sink_tokens=4)
    with (
        attnd.ShardedCache(clients, shard_tokens=20, **spec) as sharded,
        clients[0].create_cache(**spec) as whole,
    ):
        assert_close(*(cache.attend(0, Q, K, V, window=window) for cache in (sharded, whole)))


def test_the_shards_are_asked_side_by_side(api, proxied):
    clients, proxies = proxied
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        cache = api.ShardedCache(clients, shard_tokens=50, **SPEC)
        for proxy in proxies:
            proxy.faults.append("hold request")
        step = pool.submit(cache.attend, 0, Q, K, V)
        all_were_asked = all(proxy.held.wait(PATIENCE_SECONDS) for proxy in proxies)
        for client in clients:
            client.close()
        assert all_were_asked
        with fails(Code.CANCELLED):
            step.result()


@pytest.mark.parametrize("window", [None, 5])
def test_random_steps_forks_cuts_and_faults_agree_with_a_model(api, proxied, cpu_client, window):
    """A step that fails carries other data, so that any trace of it would show."""
    clients, proxies = proxied
    chance = random.Random(window or 0)
    spec = SPEC | dict(layers=2, window=window, sink_tokens=2, rollback_tokens=3)
    cache = api.ShardedCache(clients, shard_tokens=[10, 70], **spec)
    lengths, peak, failures = [0, 0], 0, 0
    for _ in range(60):
        layer, action = chance.randrange(2), chance.choice(["step", "fail", "fail", "cut", "fork"])
        start = lengths[layer]
        end = min(LENGTH, start + chance.choice([1, 2, 9, 140 if action == "fail" else 20]))
        if action == "step":
            cache.attend(layer, *tokens(start, end))
            lengths[layer], peak = end, max(peak, end)
        elif action == "fail" and start < end:
            shard = chance.randrange(1 + (end > 10) + (end > 80))
            proxies[shard].faults.append(chance.choice(["refuse", "lose request", "lose reply"]))
            with pytest.raises(attnd.Error, match=f"shard {shard}: "):
                cache.attend(layer, *(-x for x in tokens(start, end)))
            failures += 1
        elif action == "cut":
            length = max(0, peak - 3 if window else max(lengths) - chance.randrange(30))
            cache.truncate(length)
            lengths = [min(old, length) for old in lengths]
        elif action == "fork":
            with cache:
                cache = cache.fork()
        assert cache.lengths == lengths
        if lengths[layer] and chance.random() < 0.6:
            options = dict(window=(window, None), sink_tokens=2)
            assert_holds(cache, cpu_client, lengths[layer], layer, **options)
    assert (failures > 10, peak > 10) == (True, True)
    cache.release()
    assert sum(map(used_bytes, clients)) == 0


def test_a_shard_that_is_full_leaves_the_others_as_they_were(fleets, cpu_client):
    k = np.zeros((1, 4000, 2, 64), np.float32)
    with contextlib.ExitStack() as stack:
        addresses = fleets("cpu")[0], stack.enter_context(run_server("--cache-bytes", "4MiB"))
        clients = [stack.enter_context(attnd.Client(each, max_retries=0)) for each in addresses]
        cache = attnd.ShardedCache(clients, shard_tokens=1000, **SPEC)
        cache.append(0, K, V)
        before = list(map(used_bytes, clients))
        stack.enter_context(clients[1].create_cache(**SPEC, reserve_tokens=2000))
        with fails(Code.RESOURCE_EXHAUSTED, "shard 1: "):
            cache.append(0, k, k)
        assert used_bytes(clients[0]) == before[0]
        assert_holds(cache, cpu_client, LENGTH)

        with pytest.raises(attnd.Error, match="shard 1: "):
            attnd.ShardedCache(clients, shard_tokens=1000, reserve_tokens=5000, **SPEC)
        assert used_bytes(clients[0]) == before[0]


def test_a_truncation_that_fails_is_finished_before_the_next_use(api, proxied, cpu_client):
    clients, proxies = proxied
    with api.ShardedCache(clients, shard_tokens=50, **SPEC) as cache:
        cache.append(0, K, V)
        proxies[1].blocked.add("TruncateCache")
        with fails(Code.UNAVAILABLE, "shard 1: "):
            cache.truncate(60)
        proxies[1].blocked.clear()
        assert_holds(cache, cpu_client, 60)
        cache.attend(0, *tokens(60, 110))
        assert_holds(cache, cpu_client, 110)


def test_bad_input_is_named_and_changes_nothing(cpu_client):
    clients = [cpu_client] * 3
    for arguments, cause in [
        (dict(clients=[]), "clients: "),
        (dict(clients=[attnd.AsyncClient("unix:unused")]), "expected a list of Clients"),
        (dict(shard_tokens=[1, 2, 3]), "one for each of the 2 shards before the last"),
        (dict(shard_tokens=-1), "shard_tokens: got -1"),
    ]:
        with fails(match=cause):
            attnd.ShardedCache(**dict(clients=clients, shard_tokens=50) | arguments, **SPEC)
    with attnd.ShardedCache(clients, shard_tokens=50, window=5, **SPEC) as cache:
        cache.attend(0, *tokens(0, 60))
        for options, cause in [
            (dict(mask=np.ones(50, bool)), r"mask.shape: got \[50\].* 1, 61\]"),
            (dict(q_offset=[1, 2]), "q_offset: got 2 values"),
            (dict(sinks=[np.nan] * 4), "shard 0: .*sinks"),
        ]:
            with fails(match=cause):
                cache.attend(0, *tokens(60), **options)
        with fails(Code.FAILED_PRECONDITION, "position: got 3"):
            cache.attend(0, *tokens(60), position=3)
        with fails(Code.FAILED_PRECONDITION, "expected at least 60"):
            cache.truncate(59)
        assert_holds(cache, cpu_client, 60, window=(5, None))
    with fails(Code.NOT_FOUND, "released"):
        cache.attend(0, Q)
