"""A cache whose layers differ in their KV heads and head dims, against stateless requests."""

import numpy as np
import pytest

from caches import assert_close
from support import fails, random_qkv

SHAPES = [(4, 16, 16), (1, 40, 24), (4, 16, 16), (2, 128, 128)]
SPEC = dict(
    layers=len(SHAPES),
    kv_heads=[4, 1, 4, 2],
    head_dim=np.array([16, 40, 16, 128]),
    value_dim=(None, 24, None, None),
    dtype="float32",
)
LENGTH = 70  # More than a page.
LAYERS = [
    random_qkv(np.float32, q_len=LENGTH, kv_len=LENGTH, kv_heads=kv_heads, d=d, dv=dv)
    for kv_heads, d, dv in SHAPES
]


def tokens(layer, start, end, rows=slice(1)):
    return [x[rows, start:end] for x in LAYERS[layer]]


def expected(client, layer, start, end, rows=slice(1)):
    q, (_, k, v) = tokens(layer, start, end, rows)[0], tokens(layer, 0, end, rows)
    return client.attention(q, k, v, causal=True)


def assert_goes_on(client, cache, start, end):
    for layer in range(len(SHAPES)):
        result = cache.attend(layer, *tokens(layer, start, end))
        assert_close(result, expected(client, layer, start, end))


def test_steps_forks_reads_and_saved_contexts(api, address):
    with api.Client(address) as client, client.create_cache(**SPEC) as cache:
        assert_goes_on(client, cache, 0, 66)
        assert_goes_on(client, cache, 66, 67)
        cache.save("layers")
        with cache.fork() as fork, client.open_cache("layers") as opened:
            client.delete_saved("layers")
            fork.truncate(60)
            assert_goes_on(client, fork, 60, LENGTH)
            assert_goes_on(client, opened, 67, LENGTH)
            for layer in range(len(SHAPES)):
                for ours, sent in zip(opened.read(layer), tokens(layer, 0, None)[1:], strict=True):
                    np.testing.assert_array_equal(ours, sent, strict=True)


def test_a_batch_of_caches(client):
    with client.create_cache(**SPEC) as first, client.create_cache(**SPEC) as second:
        for start, end in (0, 65), (65, 66):
            for layer in range(len(SHAPES)):
                rows = tokens(layer, start, end, slice(2))
                result = client.attend_batch([first, second], layer, *rows)
                assert_close(result, expected(client, layer, start, end, slice(2)))


def test_the_caches_of_a_batch_need_to_agree_only_in_its_layer(cpu_client):
    plain = dict(layers=2, kv_heads=1, head_dim=40, value_dim=24, dtype="float32")
    with cpu_client.create_cache(**SPEC) as mixed, cpu_client.create_cache(**plain) as other:
        result = cpu_client.attend_batch([mixed, other], 1, *tokens(1, 0, 5, slice(2)))
        assert_close(result, expected(cpu_client, 1, 0, 5, slice(2)))
        with fails(match=r"caches\[1\]: got .*\[1, 40, 24\], expected .*\[4, 16, 16\]"):
            cpu_client.attend_batch([mixed, other], 0, *tokens(0, 0, 5, slice(2)))


def test_a_sharded_cache(api, cpu_address):
    with (
        api.Client(cpu_address) as client,
        api.ShardedCache([client, client], shard_tokens=30, **SPEC) as cache,
    ):
        assert_goes_on(client, cache, 0, 66)
        assert_goes_on(client, cache, 66, 67)


def test_the_tensors_of_another_layer_are_refused(cpu_client):
    with cpu_client.create_cache(**SPEC) as cache:
        cache.attend(0, *tokens(0, 0, 1))  # Their form is now known.
        with fails(match=r"q.shape: got \[1, 1, 4, 16\], expected \[1, tokens, .*, 40\]"):
            cache.attend(1, *tokens(0, 0, 1))
        assert cache.lengths == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(kv_heads=[4, 1]), "kv_heads: got 2 values, expected one, or one for each of the 4"),
        (dict(kv_heads=[4, 0, 4, 2]), "kv_heads: got 0"),
        (dict(head_dim=[16, None, 16, 16]), "head_dim: got None"),
        (dict(value_dim=[16, 16, 16, 577]), "value_dim: got 577"),
    ],
)
def test_a_bad_shape_is_named(cpu_client, options, cause):
    with fails(match=cause):
        cpu_client.create_cache(**SPEC | options)
