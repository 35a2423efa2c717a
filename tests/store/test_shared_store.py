"""What replicas that share a store see of each other's saves."""

import concurrent.futures
import subprocess

import grpc
import pytest

import attnd
from contexts import LARGE, SMALL, assert_holds, filled, keys_of, number_of, replica, save
from support import fails, program, start_server, wait_until

Code = grpc.StatusCode
FROM_MEMORY, FROM_STORE = (f'attnd_saved_opens_total{{source="{x}"}}' for x in ("memory", "store"))
USED = 'attnd_pool_used_bytes{device="cpu",pool="cache"}'
SWEEPING = "--store-sweep-interval", "50ms"


@pytest.mark.parametrize("tokens", [0, SMALL, LARGE])
def test_a_save_outlives_its_server(store, tokens):
    with replica(store) as first:
        saved = save(first.client, "doc", 1, tokens, attachment=b"\0ids" * tokens)
    assert saved.durable
    assert [len(store.read(key)) for key in store.objects()] == [saved.bytes]
    with replica(store) as second:
        assert second.client.list_saved() == [saved]
        with second.client.open_cache("doc") as cache:
            assert (cache.opened_from, cache.attachment) == (saved, b"\0ids" * tokens)
            assert_holds(cache, 1)


def test_every_open_sees_what_another_replica_did(store):
    with replica(store) as writer, replica(store) as reader:
        save(writer.client, "doc", 1)
        assert [number_of(reader.client, "doc") for _ in range(2)] == [1, 1]
        assert (reader.metric(FROM_STORE), reader.metric(FROM_MEMORY)) == (1, 1)
        with reader.client.open_cache("doc") as earlier:
            save(writer.client, "doc", 2)
            assert number_of(reader.client, "doc") == 2
            assert len(store.objects()) == 1
            assert [writer.client.delete_saved("doc") for _ in range(2)] == [True, False]
            with fails(Code.NOT_FOUND, "nothing is saved"):
                reader.client.open_cache("doc")
            assert_holds(earlier, 1)
        assert (store.objects(), reader.metric(USED), writer.metric(USED)) == ([], 0, 0)


def test_callers_that_open_one_context_share_one_read_and_its_pages(store):
    with replica(store) as writer:
        saved = save(writer.client, "doc", 1, LARGE)
    with replica(store) as reader, concurrent.futures.ThreadPoolExecutor(6) as pool:
        caches = list(pool.map(reader.client.open_cache, ["doc"] * 6))
        assert reader.metric('attnd_store_bytes_total{direction="read"}') == saved.bytes
        assert reader.metric(USED) == caches[0].info().resident_bytes


def test_an_open_beside_replacements_gets_one_whole_version(store):
    with replica(store) as writer, replica(store, max_retries=8) as reader:
        save(writer.client, "doc", 0)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            saves = pool.submit(lambda: [save(writer.client, "doc", n) for n in range(1, 30)])
            seen = []
            while not saves.done():
                seen.append(number_of(reader.client, "doc"))
            saves.result()
        assert [*seen, 29] == sorted([*seen, number_of(reader.client, "doc")])


def test_a_name_is_text_and_never_a_path(store):
    names = ["../../up", "/", "a/b", "a", ".", '\0\n"\\', "é", "e\u0301", "%2F", "😀" * 256]
    with replica(store) as writer:
        for number, name in enumerate(names):
            save(writer.client, name, number, tokens=1)
    with replica(store) as reader:
        assert [saved.name for saved in reader.client.list_saved()] == sorted(names)
        assert [number_of(reader.client, name) for name in names] == list(range(len(names)))
    assert {key.count("/") for key in store.objects()} == {3}


def test_an_expired_save_is_gone_and_its_space_returns(store):
    with replica(store) as writer:
        save(writer.client, "kept", 1, ttl=1e9)
        save(writer.client, "brief", 2)
        older = {key: store.read(key) for key in store.objects()}
        save(writer.client, "brief", 3, ttl=0.1)
        # It is as if the writer had died before it deleted the older version.
        for key, data in older.items():
            store.write(key, data)
        wait_until(lambda: [saved.name for saved in writer.client.list_saved()] == ["kept"])
        with fails(Code.NOT_FOUND):
            writer.client.open_cache("brief")
    store.write("contexts/notes.txt", b"not attnd's")
    with replica(store, *SWEEPING) as sweeper:
        wait_until(lambda: len(store.objects()) == 2)
        assert "contexts/notes.txt" in store.objects()
        assert number_of(sweeper.client, "kept") == 1


def test_a_sweep_frees_the_memory_of_what_another_replica_deleted(folder):
    with replica(folder, *SWEEPING) as holder, replica(folder) as other:
        save(holder.client, "doc", 1)
        assert holder.metric(USED) > 0
        other.client.delete_saved("doc")
        wait_until(lambda: holder.metric(USED) == 0)


def test_a_full_pool_leaves_unshared_contexts_to_the_store(folder):
    with replica(folder, "--cache-bytes", "1200KiB") as small:  # It holds about four of them.
        save(small.client, "shared", 100)
        with small.client.open_cache("shared"):
            for number in range(12):
                save(small.client, str(number), number)
            assert [number_of(small.client, str(n)) for n in range(12)] == list(range(12))
            reads = small.metric(FROM_STORE)
            assert reads >= 9
            assert number_of(small.client, "shared") == 100
            assert small.metric(FROM_STORE) == reads


def test_without_a_store_a_full_pool_drops_no_context():
    with replica(None, "--cache-bytes", "1200KiB") as small:
        saved = [save(small.client, str(number), number) for number in range(3)]
        assert not any(each.durable for each in saved)
        with fails(Code.RESOURCE_EXHAUSTED, "--cache-bytes"):
            filled(small.client, 9, tokens=300)
        assert [each.name for each in small.client.list_saved()] == ["0", "1", "2"]


def test_a_listing_has_every_context_whatever_its_pages(store):
    names = [f"{number:02}" for number in range(20)]
    with replica(store) as writer, filled(writer.client, 1, tokens=1) as cache:
        for name in names:
            cache.save(name, metadata={"note": "x" * 40_000})
    with replica(store, "--max-message-bytes", "256KiB") as reader:
        assert [saved.name for saved in reader.client.list_saved()] == names


def test_a_tenant_keeps_its_contexts_to_itself_and_within_its_quota(folder, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("# attnd-tenant: a\nfirst\n# attnd-tenant: b\nsecond\n")
    flags = "--token-file", str(tokens), "--tenant-saved-bytes", "600KiB"
    with (
        replica(folder, *flags) as (server, _),
        attnd.Client(server.address, token="first") as a,
        attnd.Client(server.address, token="second") as b,
    ):
        save(a, "one", 1)
        save(a, "two", 2)
        with fails(Code.RESOURCE_EXHAUSTED, "--tenant-saved-bytes"):
            save(a, "three", 3)
        save(a, "two", 4)
        assert (b.list_saved(), b.delete_saved("one")) == ([], False)
        save(b, "two", 5)
        assert [number_of(a, "one"), number_of(a, "two"), number_of(b, "two")] == [1, 4, 5]


def test_a_store_without_authentication_is_warned_of(folder):
    command = [program("attnd"), "--device", "cpu", "--store", folder.url]
    command += ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert b"all callers are one tenant" in process.stderr.read()


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("/a/folder", {}, "expected file:DIR, or s3://BUCKET/PREFIX"),
        ("s3://bucket/a b", {}, "expected file:DIR, or s3://BUCKET/PREFIX"),
        ("file:/dev/null/store", {}, "making its folder: Not a directory"),
        (None, {"AWS_SECRET_ACCESS_KEY": ""}, "AWS_SECRET_ACCESS_KEY must be set"),
        (None, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "S3 answered 403 SignatureDoesNotMatch"),
        (None, {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "expected http:// or https://"),
    ],
)
def test_a_store_that_cannot_be_used_stops_the_start(s3, monkeypatch, url, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with (
        pytest.raises(attnd.Error, match=message),
        start_server("--store", url or s3.url),
    ):
        pass


def test_a_full_pool_drops_contexts_that_share_only_a_prompt(folder):
    with replica(folder, "--cache-bytes", "2MiB") as small, filled(small.client, 0) as prompt:
        for number in range(12):
            with prompt.fork() as document:
                document.append(0, *keys_of(number, 0, 600))
                document.save(str(number))
        assert small.metric("attnd_saved_in_memory") < 5


def test_replicas_of_one_group_can_write_to_all_of_a_folder(folder):
    with replica(folder) as writer:
        save(writer.client, "doc", 1)
    assert all(path.stat().st_mode & 0o067 == 0o060 for path in folder.root.rglob("*"))
