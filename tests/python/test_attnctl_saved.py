"""attnctl's commands `saved` and `caches`."""

import json
import re
import subprocess

import grpc
import numpy as np
import pytest

import attnd
import caches
from support import PATIENCE_SECONDS, clean_environment, fails, program, run_server

TENANTS = {"a": "search", "b": "ads", "root": "operations admin"}
K, V = caches.tokens(0, 70)[1:]


@pytest.fixture
def server(tmp_path):
    (tmp_path / "tokens").write_text(
        "".join(f"# attnd-tenant: {tenant}\n{token}\n" for token, tenant in TENANTS.items())
    )
    for token in TENANTS:
        (tmp_path / token).write_text(token)
    flags = "--store", f"file:{tmp_path}/store", "--token-file", tmp_path / "tokens"
    with run_server(*flags) as address:
        yield address


@pytest.fixture
def attnctl(server, tmp_path):
    """Returns what the command prints: to standard error, if it is to fail."""

    def run(*arguments, token="a", status=0):
        done = subprocess.run(
            [program("attnctl"), *arguments, "--server", server, "--token-file", token],
            cwd=tmp_path,
            env=clean_environment(),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
            check=False,
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_a_file_is_saved_listed_read_and_deleted(attnctl, server, tmp_path):
    layers = {"layers.0.k": K, "layers.0.v": V}
    layers |= {"layers.1.k": V[:, :5, :1, :24], "layers.1.v": K[:, :5, :1]}
    np.savez(tmp_path / "in.npz", **layers)
    notes = "--metadata", "a=b=c", "--metadata", "d=e,f"
    attnctl("saved", "save", "a/b", "--inputs", "in.npz", "--ttl", "3600", *notes)
    (saved,) = json.loads(attnctl("saved", "list", "--json"))["saved"]
    assert (saved["name"], saved["lengths"], saved["durable"]) == ("a/b", [70, 5], True)
    assert saved["metadata"] == {"a": "b=c", "d": "e,f"}
    assert [layer.get("head_dim") for layer in saved["spec"]["layers"]] == [None, 24]
    assert saved["expires_at"] == pytest.approx(saved["saved_at"] + 3600, abs=1, rel=0)

    attnctl("saved", "read", "a/b", "--out", "out.safetensors")
    attnctl("saved", "save", "copy", "--inputs", "out.safetensors", "--dtype", "fp16")
    with attnd.Client(server, token="a") as client:
        copy = client.open_cache("copy")
        read = [*copy.read(0), *copy.read(1)]
    for ours, theirs in zip(read, layers.values(), strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(np.float16))

    assert attnctl("saved", "list", token="b") == "Nothing is saved.\n"
    attnctl("saved", "delete", "a/b")
    assert "nothing is saved as" in attnctl("saved", "delete", "a/b", status=1)
    assert "NOT_FOUND" in attnctl("saved", "read", "a/b", "--out", "none.safetensors", status=1)
    assert not list(tmp_path.glob("*none*"))


def test_a_bad_file_or_flag_is_named_and_saves_nothing(attnctl, tmp_path):
    for tensors, cause in [
        ({"k": K, "v": V}, "it has no tensor .layers.0.k."),
        ({"layers.0.k": K, "layers.0.v": V, "layers.2.k": K}, "it has no tensor .layers.1.k."),
        ({"layers.0.k": K[0], "layers.0.v": V}, r"expected \[1, tokens, kv_heads, d\]"),
        ({"layers.0.k": K, "layers.0.v": V[:, 1:]}, "layer 0: v: got 69 tokens"),
    ]:
        np.savez(tmp_path / "in.npz", **tensors)
        assert re.search(cause, attnctl("saved", "save", "a", "--inputs", "in.npz", status=2))
    bad_note = "saved", "save", "a", "--inputs", "in.npz", "--metadata", "note"
    assert "expected KEY=VALUE" in attnctl(*bad_note, status=2)
    assert ".safetensors" in attnctl("saved", "read", "a", "--out", "out.npy", status=2)
    assert "name" in attnctl("saved", "delete", b"\xff", status=2)
    assert "--evict" in attnctl("caches", "--delete", status=2)
    assert attnctl("saved", "list") == "Nothing is saved.\n"


def test_an_administrator_sees_every_tenant_and_evicts(attnctl, server):
    def listed(token):
        entries = json.loads(attnctl("caches", "--json", token=token))["caches"]
        return {(each["tenant"], each["saved"]): each for each in entries}

    with attnd.Client(server, token="a") as search, attnd.Client(server, token="b") as ads:
        cache, other = search.create_cache(**caches.SPEC), ads.create_cache(**caches.SPEC)
        cache.append(0, K, V)
        cache.save("\x1b[2Jmanual\nforged line")
        assert listed("b").keys() == {("tenant:ads", False)}
        entries = listed("root")
        live, saved = entries["tenant:search", False], entries["tenant:search", True]
        assert len(entries) == 3
        assert (live["tokens"], live["device_bytes"]) == (70, cache.info().resident_bytes)
        assert saved["stored_bytes"] >= K.nbytes + V.nbytes

        table = attnctl("caches", token="root")
        assert len(table.splitlines()) == 2 + 3
        assert "\x1b" not in table
        assert not any(each.id[i : i + 16] in table for each in (cache, other) for i in (16, 24))

        assert "PERMISSION_DENIED" in attnctl("caches", "--evict", live["handle"], status=1)
        attnctl("caches", "--evict", live["handle"], token="root")
        with fails(grpc.StatusCode.NOT_FOUND, "evicted"):
            cache.info()
        attnctl("caches", "--evict", saved["handle"], token="root")
        assert listed("a")["tenant:search", True]["device_bytes"] == 0
        attnctl("caches", "--evict", saved["handle"], "--delete", token="root")
        assert listed("root").keys() == {("tenant:ads", False)}


def test_latents_in_fp8_are_saved_and_read(attnctl, tmp_path):
    np.savez(tmp_path / "in.npz", **{"layers.0.k": K, "layers.1.k": V[:, :5]})
    flags = "--kv-dtype", "fp8", "--value-in-key", "48"
    attnctl("saved", "save", "a", "--inputs", "in.npz", *flags)
    assert "float8_e4m3fn" in attnctl("saved", "read", "a", "--out", "out.safetensors")
    attnctl("saved", "save", "b", "--inputs", "out.safetensors", *flags[2:])
    first, second = json.loads(attnctl("saved", "list", "--json"))["saved"]
    assert first["spec"] == second["spec"] | {"kv_dtype": "float8_e4m3fn"}
    assert (second["spec"]["value_in_key"], second["spec"]["value_dim"]) == (True, 48)
    assert caches.as_stored_in_fp8(K).tobytes() in (tmp_path / "out.safetensors").read_bytes()
    assert "no tensor 'layers.0.v'" in attnctl("saved", "save", "c", "--inputs", "in.npz", status=2)


@pytest.mark.parametrize(
    "command",
    [
        "run --random --verify --dtype fp8 --kv-heads 2 --q-scale 0.3 --v-scale 2,0.7",
        "run --random --verify --kv-heads 1 --head-dim 576 --value-in-key 512 --q-len 20",
        "load --workload decode --requests 8 --verify-sample 4 --warmup 0 --kv-dtype fp8",
        "load --workload decode --requests 8 --verify-sample 4 --warmup 0 --value-in-key 96",
    ],
)
def test_fp8_and_latents_pass_verification(attnctl, command):
    assert "passed" in attnctl(*command.split())
