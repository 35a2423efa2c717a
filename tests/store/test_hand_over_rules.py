"""What a draining server stores, and for how long."""

import grpc
import numpy as np
import pytest

import attnd
from attnd.v1 import cache_pb2, saved_pb2
from contexts import LARGE, filled, keys_of, replica
from s3_proxy import S3Proxy
from support import PATIENCE_SECONDS, wait_until

DRAINING = "--cache-drain-time", "100s", "--shutdown-grace", "110s"
USED = 'attnd_pool_used_bytes{device="cpu",pool="cache"}'
Q = np.ones((1, 1, 2, 64), np.float32)


def call(server, method, request):
    """Makes one call as a client in another language would."""
    module = cache_pb2 if hasattr(cache_pb2, f"{method}Request") else saved_pb2
    request = getattr(module, f"{method}Request")(**request)
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = channel.unary_unary(f"/attnd.v1.AttentionService/{method}")(
            request.SerializeToString()
        )
    return getattr(module, f"{method}Response").FromString(reply)


def fork_by_hand(server, cache, **request):
    """Returns the id of a fork that no client renews, and that may be handed over."""
    fork = call(server, "ForkCache", dict(cache_id=cache.id, **request)).cache
    call(server, "RenewCaches", dict(cache_ids=[fork.cache_id], can_resume=True))
    return fork.cache_id


def stop(server):
    server.process.terminate()
    server.process.wait(PATIENCE_SECONDS)


def assert_no_copy(server, **request):
    with pytest.raises(grpc.RpcError, match="has not been handed over"):
        call(server, "ResumeCache", request)


def test_the_copy_stays_until_the_new_cache_is_named(store):
    with replica(store, *DRAINING) as (old, client), replica(store) as (new, _):
        with filled(client, 1) as cache:
            old_id = fork_by_hand(old, cache)
        call(old, "TruncateCache", dict(cache_id=old_id, length=100, sequence=7))
        with pytest.raises(grpc.RpcError, match="expected at most the longest"):
            call(old, "TruncateCache", dict(cache_id=old_id, length=999, sequence=8))
        assert_no_copy(new, cache_id=old_id)
        stop(old)
        assert_no_copy(new, cache_id=old_id, sequence=8)
        # The first reply is lost, and the second attempt has another key as if on another replica.
        _, first, again = (
            call(new, "ResumeCache", dict(cache_id=old_id, sequence=7, request_key=key * 16)).cache
            for key in "abb"
        )
        assert (first, list(first.lengths), len(store.objects())) == (again, [100, 100], 1)
        with pytest.raises(grpc.RpcError, match="a later call has reached"):
            call(new, "TruncateCache", dict(cache_id=first.cache_id, length=0, sequence=6))
        wait_until(lambda: not store.objects())


def test_a_copy_that_nobody_resumes_ends_with_its_lease(folder):
    with replica(folder, *DRAINING) as (old, client):
        with filled(client, 1) as cache:
            old_id = fork_by_hand(old, cache, lease_seconds=5)
        stop(old)
    assert len(folder.objects()) == 1
    with replica(folder, "--store-sweep-interval", "50ms") as (new, _):
        wait_until(lambda: not folder.objects())
        assert_no_copy(new, cache_id=old_id)


def test_a_cache_whose_client_cannot_follow_is_served_and_not_stored(folder):
    with replica(folder, *DRAINING) as old:
        with filled(old.client, 1) as cache:
            staying = call(old.server, "ForkCache", dict(cache_id=cache.id)).cache.cache_id
            fork_by_hand(old.server, cache)
        old.server.process.terminate()
        wait_until(lambda: old.metric('attnd_caches_ended_total{reason="handed_over"}') == 1)
        assert call(old.server, "InspectCache", dict(cache_id=staying)).cache.draining
        assert len(folder.objects()) == 1
        call(old.server, "ReleaseCache", dict(cache_id=staying))


@pytest.mark.parametrize("window", [None, [None, 100]])
def test_forks_store_and_hold_their_shared_pages_once(store, window):
    with (
        replica(store, *DRAINING) as old,
        replica(store) as new,
        attnd.Client(f"ipv4:{old.server.address},{new.server.address}", max_retries=8) as client,
    ):
        while (document := filled(client, 1, LARGE, window=window)).info().boot_id != (
            old.client.info().boot_id
        ):
            document.release()
        forks = [document.fork() for _ in range(6)]
        for number, fork in enumerate(forks):
            for layer in range(2):
                fork.append(layer, *keys_of(number, layer, 1 + 40 * number))
        document_bytes = document.info().resident_bytes
        answers = [[fork.attend(layer, Q).out for layer in range(2)] for fork in forks]
        keys, held = document.read(1), old.metric(USED)
        stop(old.server)
        assert np.array_equal(
            [[fork.attend(layer, Q).out for layer in range(2)] for fork in forks], answers
        )
        assert all(map(np.array_equal, document.read(1), keys))
        assert new.metric('attnd_store_bytes_total{direction="read"}') < 1.2 * document_bytes
        assert new.metric(USED) < 1.1 * held


def test_forks_in_fp8_borrow_their_scales_too(folder):
    with replica(folder, *DRAINING) as old, replica(folder) as new:
        with filled(old.client, 1, LARGE, kv_dtype="float8_e4m3fn") as document:
            held, size = {}, document.info().resident_bytes
            for number in range(3):
                with document.fork() as fork:
                    fork.append(1, *(x * 4**number for x in keys_of(number, 1, 70)))
                    held[fork_by_hand(old.server, fork)] = fork.read(1)
        stop(old.server)
        for old_id, (k, v) in held.items():
            resumed = call(new.server, "ResumeCache", dict(cache_id=old_id)).cache
            request = dict(cache_id=resumed.cache_id, layer=1, first_token=LARGE - 100)
            reply = call(new.server, "ReadCache", request)
            assert (reply.k.data, reply.v.data) == (k[:, -170:].tobytes(), v[:, -170:].tobytes())
        assert new.metric('attnd_store_bytes_total{direction="read"}') < 1.2 * size


def test_a_cache_is_served_until_the_store_takes_it(s3, monkeypatch):
    with S3Proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with replica(s3, *DRAINING) as old, replica(s3) as new:
            with filled(old.client, 1) as cache:
                old_id = fork_by_hand(old.server, cache)
            proxy.choose = lambda method, _: "refuse" if method == "PUT" else None
            old.server.process.terminate()
            wait_until(lambda: old.metric('attnd_store_failures_total{reason="failed"}') > 0)
            call(old.server, "TruncateCache", dict(cache_id=old_id, length=70, sequence=1))
            proxy.choose = lambda *_: None
            stop(old.server)
            resumed = call(new.server, "ResumeCache", dict(cache_id=old_id, sequence=1)).cache
            assert list(resumed.lengths) == [70, 70]


def test_nested_forks_share_their_pages_again_even_from_the_host_tier(folder):
    tiers = "--cache-bytes", "8MiB", "--host-cache-bytes", "64MiB"
    with replica(folder, *DRAINING) as old, replica(folder, *tiers) as new:
        ids = {}
        with filled(old.client, 0, 1024, window=2**30) as prompt:  # That window never slides.
            for number in range(1, 4):
                with prompt.fork() as document:
                    for layer in range(2):
                        document.append(layer, *keys_of(number, layer, 1030))
                    ids |= {fork_by_hand(old.server, document): number for _ in range(3)}
        held = old.metric(USED)
        stop(old.server)
        for old_id, number in ids.items():
            resumed = call(new.server, "ResumeCache", dict(cache_id=old_id)).cache
            for first, keys in (0, keys_of(0, 1, 1024)), (1024, keys_of(number, 1, 1030)):
                request = dict(cache_id=resumed.cache_id, layer=1, first_token=first)
                assert call(new.server, "ReadCache", request).k.data.startswith(keys[0].tobytes())
            filled(new.client, 9, 3000).release()  # This moves the bases to the host tier.
        assert new.metric('attnd_store_bytes_total{direction="read"}') < 1.1 * held


def test_a_save_is_not_made_again_after_a_hand_over(folder):
    with replica(folder, *DRAINING) as (old, client), replica(folder) as new:
        with filled(client, 1) as cache:
            old_id = fork_by_hand(old, cache)
        saved = call(old, "SaveCache", dict(cache_id=old_id, name="doc", sequence=1))
        stop(old)
        new.client.delete_saved("doc")
        new_id = call(new.server, "ResumeCache", dict(cache_id=old_id)).cache.cache_id
        assert call(new.server, "SaveCache", dict(cache_id=new_id, name="doc", sequence=1)) == saved
        with pytest.raises(grpc.RpcError, match="saved under another name"):
            call(new.server, "SaveCache", dict(cache_id=new_id, name="other", sequence=1))
        assert new.client.list_saved() == []
