"""Caches in FP8, and caches whose v is a part of k, against requests over what they store."""

import ml_dtypes
import numpy as np
import pytest

import attnd
import caches
from caches import as_stored_in_fp8, assert_close
from oracle import assert_accurate
from support import assert_same_bits, fails, random_qkv, run_server, sharing_server

FP8 = dict(kv_dtype="float8_e4m3fn")
LATENT = dict(value_dim=48, value_in_key=True)


class Form:
    """One kind of cache, with two sequences of 150 tokens for it. Their rows differ in size."""

    def __init__(self, options):
        self.options = caches.SPEC | options
        self.q, *keys = random_qkv(np.float32, q_len=150, kv_len=150)
        sizes = np.exp2(np.arange(300, dtype=np.float32).reshape(150, 2, 1) % 7 - 6)
        self.k, self.v = (x * sizes for x in keys)
        stored = as_stored_in_fp8 if "kv_dtype" in options else np.asarray
        self.stored_k, self.stored_v = stored(self.k), stored(self.v)
        if "value_in_key" in options:
            self.v, self.stored_v = None, self.stored_k[..., :48]

    def tokens(self, start, end, rows=slice(1)):
        return [x if x is None else x[rows, start:end] for x in (self.q, self.k, self.v)]

    def expected(self, client, start, end, rows=slice(1), **options):
        k, v = self.stored_k[rows, :end], self.stored_v[rows, :end]
        return client.attention(self.q[rows, start:end], k, v, **dict(causal=True) | options)

    def assert_goes_on(self, client, cache, start, end, **options):
        result = cache.attend(0, *self.tokens(start, end), **options)
        assert_close(result, self.expected(client, start, end, **options))


@pytest.fixture(params=[FP8, LATENT, FP8 | LATENT], ids=["fp8", "latent", "both"])
def form(request):
    return Form(request.param)


def test_steps_forks_reads_and_saved_contexts(api, address, form):
    with api.Client(address) as client, client.create_cache(**form.options) as cache:
        cache.append(0, *form.tokens(0, 30)[1:])
        for start, end in (30, 100), (100, 101):
            form.assert_goes_on(client, cache, start, end)
        assert cache.save("compact").spec == cache.info().spec
        with cache.fork() as fork, client.open_cache("compact") as opened:
            client.delete_saved("compact")
            fork.truncate(70)
            fork.append(0, *form.tokens(0, 9, slice(1, 2))[1:])  # The others must not see these.
            fork.truncate(70)
            for each, start in (fork, 70), (opened, 101), (cache, 101):
                form.assert_goes_on(client, each, start, 150)
                k, v = each.read(0)
                np.testing.assert_array_equal(k, form.stored_k[:1], strict=True)
                np.testing.assert_array_equal(v, form.stored_v[:1], strict=True)


def test_all_options_apply(client, form):
    with client.create_cache(**form.options) as cache:
        for start, end in (0, 149), (149, 150):
            options = caches.cut(caches.OPTIONS["all_together"], start, end)
            form.assert_goes_on(client, cache, start, end, **options)


def test_a_window_frees_pages(client, form):
    window = dict(window=(10, None), sink_tokens=2)
    with client.create_cache(**form.options, window=10, sink_tokens=2) as cache:
        cache.append(0, *form.tokens(0, 145)[1:])
        assert_close(
            cache.attend(0, *form.tokens(145, 150)), form.expected(client, 145, 150, **window)
        )
        kept = cache.read(0)
        assert len(kept.ranges) == 2
        np.testing.assert_array_equal(kept[0], form.stored_k[:1, np.concatenate(kept.ranges)])


def test_batches_and_shards(client, form):
    with client.create_cache(**form.options) as one, client.create_cache(**form.options) as two:
        client.attend_batch([one, two], 0, None, *form.tokens(0, 60, slice(2))[1:])
        result = client.attend_batch([one, two], 0, *form.tokens(60, 66, slice(2)))
        assert_close(result, form.expected(client, 60, 66, slice(2)))
        forks = [one.fork() for _ in range(5)]  # So many steps share one request.
        for result in client.attend_many([fork.step(0, *form.tokens(66, 67)) for fork in forks]):
            assert_close(result, form.expected(client, 66, 67))
    with attnd.ShardedCache([client, client], shard_tokens=30, **form.options) as sharded:
        for start, end in (0, 66), (66, 67):
            form.assert_goes_on(client, sharded, start, end)


def test_a_batch_may_mix_fp8_with_other_caches(client):
    forms = [Form(FP8), Form({}), Form(FP8)]
    rows = [client.create_cache(**each.options) for each in forms]
    result = client.attend_batch(rows, 0, *(x.repeat(3, 0) for x in forms[0].tokens(0, 70)))
    for out, lse, each in zip(result.out, result.lse, forms, strict=True):
        assert_close(attnd.Result(out[None], lse[None]), each.expected(client, 0, 70))


def test_a_repeated_append_happens_once(proxy, cpu_client, form):
    with attnd.Client(proxy.address) as client, client.create_cache(**form.options) as cache:
        proxy.faults.append("lose reply")
        cache.append(0, *form.tokens(0, 5)[1:])
        proxy.faults.append("lose reply")
        form.assert_goes_on(cpu_client, cache, 5, 8)
        assert (len(proxy.faults), cache.info().lengths) == (0, [8])


@pytest.mark.parametrize("options", [FP8, FP8 | LATENT], ids=["fp8", "both"])
def test_every_transport_gives_the_same_bits(client, device, options):
    q, k, v = random_qkv(batch=1, q_len=3, kv_len=17_000, heads=4, kv_heads=4)  # Enough for lanes.
    v = None if "value_in_key" in options else v
    spec = dict(layers=2, kv_heads=4, head_dim=64, dtype="float16", **options)
    results = []
    with sharing_server(device=device) as server:
        for shared, transport in (False, "auto"), (False, "stream"), (True, "auto"):
            with (
                attnd.Client(server.address, shared_memory=shared) as sender,
                sender.create_cache(**spec) as cache,
            ):
                cache.append(0, k, v, transport=transport)
                results += [cache.attend(0, q), cache.attend(1, q, k, v, transport=transport)]
    for result in results:
        assert_same_bits(result, results[0])
    with client.create_cache(**spec) as cache:
        for start in range(0, k.shape[1], 1000):
            cache.append(0, *(x if x is None else x[:, start : start + 1000] for x in (k, v)))
        assert_same_bits(cache.attend(0, q), results[0])
        assert_accurate(results[0].out, results[0].lse, q, *cache.read(0), causal=True)


def test_caches_come_back_from_host_memory(device, form):
    flags = "--cache-bytes", "256KiB", "--host-cache-bytes", "8MiB", "--cache-drain-time", "1ms"
    with run_server(*flags, device=device) as address, attnd.Client(address) as client:
        many = []
        for _ in range(20):
            many.append(client.create_cache(**form.options))
            many[-1].append(0, *form.tokens(0, 100)[1:])
        assert sum(cache.info().resident_bytes for cache in many) > 256 << 10
        for cache in many:
            form.assert_goes_on(client, cache, 100, 101)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("d", "dv"), [(128, 128), (72, 40), (576, 512)])
def test_fp8_attends_exactly_to_what_it_returns(client, dtype, d, dv):
    q, k, v = random_qkv(dtype, batch=1, q_len=5, kv_len=200, d=d, dv=dv)
    k[0, 7, 0, 3], v[0, 9, 1, 2] = 3e2, -6e4  # An outlier spoils only its own row.
    with client.create_cache(
        layers=1, kv_heads=2, head_dim=d, value_dim=dv, dtype=dtype, **FP8
    ) as cache:
        result, stored = cache.attend(0, q, k, v), cache.read(0)
    for ours, given in zip(stored, (k, v), strict=True):
        np.testing.assert_array_equal(ours, as_stored_in_fp8(given), strict=True)
    assert_accurate(result.out, result.lse, q, *stored, causal=True)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_fp8_keeps_what_is_not_finite_as_nan(client, bad):
    q, k, v = random_qkv(batch=1, q_len=1, kv_len=9)
    k[0, 3, 0, 5] = v[0, 4, 1, 6] = bad
    with client.create_cache(**caches.SPEC | FP8 | dict(dtype="float16")) as cache:
        out = cache.attend(0, q, k, v).out[0, 0]
        np.testing.assert_array_equal(cache.read(0)[0], as_stored_in_fp8(k))
    assert np.isnan(out[:2]).all()
    assert (np.isnan(out[2:]) == (np.arange(64) == 6)).all()


@pytest.mark.parametrize(
    ("options", "token_bytes"), [({}, 2048), (FP8, 1056), (LATENT, 1024), (FP8 | LATENT, 528)]
)
def test_the_pool_holds_only_what_is_stored(cpu_client, options, token_bytes):
    spec = dict(layers=1, kv_heads=4, head_dim=128, dtype="bfloat16", reserve_tokens=640)
    with cpu_client.create_cache(**spec, **options) as cache:
        assert cache.info().resident_bytes == 640 * token_bytes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(kv_dtype="float16"), "kv_dtype: got float16, expected float32 or float8_e4m3fn"),
        (dict(dtype="float8_e4m3fn"), "dtype: got float8_e4m3fn"),
        (dict(value_in_key=True, value_dim=65), "value_dim: got 65, expected 1 to 64"),
    ],
)
def test_a_bad_spec_is_named(cpu_client, options, cause):
    with fails(match=cause):
        cpu_client.create_cache(**caches.SPEC | options)


def test_bad_steps_are_named(cpu_client):
    q, k, v = caches.tokens(0)
    with cpu_client.create_cache(**caches.SPEC | FP8 | LATENT) as cache:
        with fails(match="v: got a tensor, expected none"):
            cache.attend(0, q, k, v[..., :48])
        with fails(match="k.dtype: got float8_e4m3fn, expected the cache's float32"):
            cache.attend(0, q, k.astype(ml_dtypes.float8_e4m3fn))
        assert cache.info().lengths == [0]


def test_a_batch_that_gives_v_to_a_latent_cache_changes_no_cache(cpu_client):
    spec, x = dict(layers=1, kv_heads=1, head_dim=16, dtype="float32"), np.ones((3, 1, 1, 16), "f4")
    rows = [cpu_client.create_cache(**spec, value_in_key=row == 1) for row in range(3)]
    with fails(match="v: got a tensor"):
        cpu_client.attend_batch(rows, 0, x, x, x)
    assert [list(cache.info().lengths) for cache in rows] == [[0]] * 3
