"""key_ranges, block_mask and key_indices, against PyTorch and on every way to the server."""

import grpc
import ml_dtypes
import numpy as np
import pytest

import attnd
import oracle
from attnd.v1.attention_pb2 import FEATURE_SPARSE_PATTERNS
from caches import LENGTH, SPEC, K, Q, V, as_stored_in_fp8, assert_close, tokens
from proxies import CallProxy
from splits import INDICES, OPTIONS, SHAPE, parts_of
from support import assert_same_bits, fails, random_qkv, sharing_server
from test_backward import NAMES, inputs_of

pytestmark = pytest.mark.filterwarnings("error:attnd")  # Going over the wire instead is a failure.
BLOCKS = OPTIONS["ranges_and_blocks"]
PATTERNS = INDICES | {
    "ranges": dict(key_ranges=BLOCKS["key_ranges"], k_offset=[3, -4, 0]),
    "blocks": dict(block_mask=BLOCKS["block_mask"][0, 0], block_size=10, causal=True),
    "all": BLOCKS | INDICES["one_list"] | OPTIONS["per_head"] | OPTIONS["bias_and_mask"],
}


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def address(request):
    with sharing_server(device=request.param) as server:
        yield server.address


@pytest.fixture
def splits_everything(monkeypatch):
    monkeypatch.setattr("attnd.split._plan._LEAST_PART_BYTES", 1)
    monkeypatch.setattr("attnd.split._plan._MOST_GROWTH", 100)
    monkeypatch.setattr("attnd.regions._host_placer._LEAST_BYTES", 0)


def each_way(address):
    """Yields a client and options for each transport. The last one splits a request."""
    with attnd.Client(address, connections=1) as client:
        yield client, dict(transport="unary")
        yield client, dict(transport="stream")
    for options in dict(shared_memory=True), dict(connections=6):
        with attnd.Client(address, **options) as client:
            yield client, {}


def step_patterns(rows, q_len, length):
    """Returns each kind of pattern for `rows` steps, after which the caches have `length` keys."""
    random = np.random.default_rng(length)
    blocks = random.random((rows, 4, -(-q_len // 16), -(-length // 16))) < 0.6
    return [
        dict(key_ranges=np.sort(random.integers(-9, length + 9, (rows, q_len, 2), np.int32))),
        dict(block_mask=blocks, block_size=16),
        dict(key_indices=random.integers(-1, length, (rows, q_len, 2, 30), np.int32)),
    ]


@pytest.mark.usefixtures("splits_everything")
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_accurate_and_has_the_same_bits_on_every_transport(address, name):
    qkv, options = random_qkv(ml_dtypes.bfloat16, **SHAPE), PATTERNS[name]
    first, *others = (client.attention(*qkv, **options, **way) for client, way in each_way(address))
    oracle.assert_accurate(first.out, first.lse, *qkv, **options)
    for result in others:
        assert_same_bits(result, first)
    assert parts_of(others[-1]) > 1


@pytest.mark.usefixtures("splits_everything")
def test_a_ragged_request_has_a_row_of_its_patterns_for_each_token(address):
    q, k, v = (x[0] for x in random_qkv(np.float32, batch=1, q_len=40, kv_len=90))
    random = np.random.default_rng(3)
    options = dict(
        cu_seqlens_q=[0, 30, 30, 40],
        cu_seqlens_k=[0, 25, 30, 90],
        key_ranges=np.sort(random.integers(0, 40, (40, 2), np.int32)),
        block_mask=random.random((3, 4, 4, 8)) < 0.8,
        block_size=8,
        key_indices=random.integers(-1, 25, (40, 2, 33), np.int32),
    )
    for client, way in each_way(address):
        result = client.attention(q, k, v, **options, **way)
        oracle.assert_accurate(result.out, result.lse, q, k, v, **options)


@pytest.mark.parametrize("name", ["ranges", "blocks"])
def test_ranges_and_blocks_have_gradients(client, name):
    tensors = inputs_of(client, random_qkv(np.float32, **SHAPE), **PATTERNS[name])
    g = client.attention_backward(*tensors, **PATTERNS[name])
    gradients = [getattr(g, each) for each in NAMES]
    oracle.assert_accurate_gradients(gradients, *tensors[:4], **PATTERNS[name])


def test_a_key_that_is_listed_twice_counts_as_if_it_were_there_twice(client):
    listed = np.array([5, 9, 5, -1, 140], np.int32)
    result = client.attention(Q[:, :1], K, V, key_indices=listed.reshape(1, 1, 1, -1))
    assert_close(result, client.attention(Q[:, :1], K[:, [5, 5, 9, 140]], V[:, [5, 5, 9, 140]]))
    assert result.stats.computed.flops == 2 * 4 * len(listed) * (64 + 64)


@pytest.mark.usefixtures("splits_everything")
@pytest.mark.parametrize("index", [-2, 53, 2**31 - 1])
def test_an_index_out_of_range_is_refused_on_every_transport(address, index):
    qkv, indices = random_qkv(**SHAPE), INDICES["lists_of_heads"]["key_indices"].copy()
    indices[2, 0, 1, 7] = index
    for client, way in each_way(address):
        with fails(match=f"key_indices: got {index}, expected a key's position, from 0 to 52"):
            client.attention(*qkv, key_indices=indices, causal=True, **way)


def test_indices_are_checked_anew_in_memory_that_the_caller_can_write(address):
    qkv = random_qkv(**SHAPE)
    with attnd.Client(address, shared_memory=True) as client:
        indices = client.empty((3, 37, 1, 4096), np.int32)
        indices[:] = 1
        good = client.attention(*qkv, key_indices=indices)
        indices[1, 2, 0, 4000] = 53
        with fails(match="key_indices: got 53"):
            client.attention(*qkv, key_indices=indices)
        indices[1, 2, 0, 4000] = 1
        assert_same_bits(client.attention(*qkv, key_indices=indices), good)


@pytest.mark.parametrize("kv_dtype", [None, "float8_e4m3fn"])
def test_steps_forks_and_saved_contexts_take_patterns(client, kv_dtype):
    k, v = (as_stored_in_fp8(x) if kv_dtype else x for x in (K, V))
    with client.create_cache(**SPEC, kv_dtype=kv_dtype) as cache:
        cache.append(0, K[:, :130], V[:, :130])
        cache.save(name := f"sparse-{kv_dtype}")
        for options in step_patterns(1, 20, LENGTH):
            expected = client.attention(Q[:, 130:], k, v, causal=True, **options)
            for transport in "auto", "stream":
                for copy in cache.fork(), client.open_cache(name):
                    with copy:
                        result = copy.attend(
                            0, *tokens(130, LENGTH), transport=transport, **options
                        )
                    assert_close(result, expected)
        client.delete_saved(name)


@pytest.mark.parametrize("transport", ["auto", "stream"])
def test_a_step_with_an_index_out_of_range_appends_nothing(client, transport):
    indices = np.full((1, 1, 1, 3), 11, np.int32)
    with client.create_cache(**SPEC) as cache:
        cache.append(0, K[:, :10], V[:, :10])
        with fails(match="key_indices: got 11, expected a key's position, from 0 to 10"):
            cache.attend(0, *tokens(10), key_indices=indices, transport=transport)
        assert cache.info().lengths == [10]
        result = cache.attend(0, *tokens(10), key_indices=indices - 1, transport=transport)
        np.testing.assert_allclose(result.out[0, 0, ::2], V[0, 10], atol=1e-6)


def test_an_index_may_name_a_key_that_the_window_has_freed(client):
    options = dict(key_indices=np.array([[[[0, 70, 149, 145]]]], np.int32))
    with client.create_cache(**SPEC, window=8) as cache:
        cache.append(0, K[:, :149], V[:, :149])
        expected = client.attention(Q[:, 149:], K, V, window=(8, 0), **options)
        assert_close(cache.attend(0, *tokens(149), **options), expected)


@pytest.mark.parametrize("transport", ["auto", "stream"])  # As streams, the rows go one by one.
@pytest.mark.parametrize("kind", range(3))
def test_each_row_of_a_batch_counts_from_its_own_first_key(client, kind, transport):
    lengths, options = [40, 3, 130], step_patterns(3, 2, 132)[kind]
    caches = [client.create_cache(**SPEC) for _ in lengths]
    for row, (cache, length) in enumerate(zip(caches, lengths, strict=True)):
        cache.append(0, K[:, :length], V[:, :length])
        if "key_indices" in options:
            options["key_indices"][row] %= length + 2
    stacked = [np.concatenate(x) for x in zip(*(tokens(n, n + 2) for n in lengths), strict=True)]
    forks = [cache.fork() for cache in caches]
    result = client.attend_batch(forks, 0, *stacked, transport=transport, **options)
    for row, (cache, length) in enumerate(zip(caches, lengths, strict=True)):
        own = {name: x if name == "block_size" else x[row : row + 1] for name, x in options.items()}
        if "block_mask" in own:
            own["block_mask"] = own["block_mask"][..., : -(-(length + 2) // 16)]
        alone = cache.attend(0, *tokens(length, length + 2), **own)
        assert_same_bits(attnd.Result(result.out[row : row + 1], result.lse[row : row + 1]), alone)


@pytest.mark.parametrize("transport", ["auto", "stream"])
@pytest.mark.parametrize(("name", "columns"), [("block_mask", 2), ("mask", 16)])
def test_only_the_row_that_outgrows_a_broadcast_mask_fails(client, name, columns, transport):
    caches = [client.create_cache(**SPEC) for _ in range(2)]
    for cache, length in zip(caches, [15, 30], strict=True):
        cache.append(0, K[:, :length], V[:, :length])
    stacked = [np.concatenate(x) for x in zip(tokens(15), tokens(30), strict=True)]
    options = {name: np.broadcast_to(True, (2, 1, 1, columns)), "transport": transport}
    if name == "block_mask":
        options["block_size"] = 8
    result = client.attend_batch(caches, 0, *stacked, return_exceptions=True, **options)
    assert list(result.errors) == [1]
    assert result.errors[1].code == grpc.StatusCode.INVALID_ARGUMENT
    assert f"{name}.shape" in result.errors[1].message
    assert [cache.info().lengths for cache in caches] == [[16], [30]]


@pytest.mark.parametrize("pattern", ["key_ranges", "block_mask", "key_indices"])
def test_a_nan_at_a_hidden_key_stays_in_its_sequence_and_indices_never_read_it(client, pattern):
    q, k, v = (np.concatenate([x[:, :40]] * 2) for x in (Q, K, V))
    options = {
        "key_ranges": dict(key_ranges=np.tile(np.int32([[0, 5], [30, 35]]), (2, 20, 1))),
        "block_mask": dict(block_mask=np.array([True, False, False, True]), block_size=10),
        "key_indices": dict(key_indices=np.tile(np.int32([19, 21]), (2, 40, 1, 1))),
    }[pattern]
    clean = client.attention(q, k, v, **options)
    v[0, 20] = np.nan
    first_safe = 0 if pattern == "key_indices" else 1
    out = client.attention(q, k, v, **options).out
    np.testing.assert_array_equal(out[first_safe:], clean.out[first_safe:])


def test_only_the_row_with_an_index_out_of_range_fails(client):
    caches = [client.create_cache(**SPEC) for _ in range(3)]
    stacked = [np.concatenate([x] * 3) for x in tokens(0)]
    indices = np.array([0, 1, -1], np.int32).reshape(3, 1, 1, 1)
    result = client.attend_batch(caches, 0, *stacked, key_indices=indices, return_exceptions=True)
    assert list(result.errors) == [1]
    assert "key_indices: got 1, expected a key's position, from 0 to 0" in result.errors[1].message
    assert [cache.info().lengths for cache in caches] == [[1], [0], [1]]


def test_shards_that_start_inside_a_block_agree_with_one_server(client):
    with attnd.ShardedCache([client] * 3, shard_tokens=50, **SPEC) as cache:
        cache.append(0, K, V)
        for options in step_patterns(1, 20, LENGTH):
            expected = client.attention(Q[:, 130:], K, V, causal=True, **options)
            assert_close(cache.attend(0, Q[:, 130:], **options), expected)
        with fails(match="key_indices: got 150, expected a key's position, from 0 to 149"):
            cache.attend(0, Q[:, :1], key_indices=np.full((1, 1, 1, 1), LENGTH, np.int32))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(key_ranges=np.zeros((2, 37, 2), np.int64)), "key_ranges.dtype: got int64"),
        (dict(key_ranges=np.zeros((1, 37, 2), np.int32)), r"key_ranges.shape: .* \[2, 37, 2\]"),
        (dict(block_mask=np.ones((1, 1), np.int32)), "block_mask.dtype: got int32, expected bool"),
        (dict(block_mask=np.ones((3, 3), bool), block_size=16), r"block_mask.shape: .* 3, 4\]"),
        (dict(block_mask=np.ones(1, bool), block_size=0), "block_size: got 0"),
        (dict(block_mask=np.ones(1, bool), block_offset=128), "block_offset: got 128"),
        (dict(key_indices=np.zeros((2, 37, 8), np.int32)), "key_indices.shape"),
        (dict(key_indices=np.zeros((2, 37, 4, 8), np.int32)), "key_indices.shape: .* 2 or 1"),
        (dict(key_indices=np.zeros((2, 37, 1, 8), np.int32), dropout=0.1, seed=1), "dropout"),
    ],
)
def test_bad_input_is_named(cpu_client, options, cause):
    with fails(match=cause):
        cpu_client.attention(*random_qkv(), **options)


def test_indices_have_no_backward_pass(cpu_client):
    tensors = inputs_of(cpu_client, random_qkv(**SHAPE))
    with fails(match="key_indices: got a tensor, expected none in a backward request"):
        cpu_client.attention_backward(*tensors, **INDICES["one_list"])


def test_an_older_server_is_named_and_gets_no_field_that_changes_nothing(cpu_address):
    with CallProxy(cpu_address) as proxy, attnd.Client(proxy.address) as old:
        proxy.hidden_features.add(FEATURE_SPARSE_PATTERNS)
        with fails(grpc.StatusCode.UNIMPLEMENTED, "no sparse patterns"):
            old.attention(*random_qkv(**SHAPE), **BLOCKS)
        old.attention(*random_qkv(), block_size=64)
        assert [request.options.ListFields() for request in proxy.requests] == [[]]
