"""The stored files: what other tools see in them, and what damage does."""

import json
import shutil
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xxhash

from caches import as_stored_in_fp8
from contexts import LARGE, filled, keys_of, number_of, replica, save
from support import fails

Code = grpc.StatusCode
FIXTURES = Path(__file__).parent / "fixtures"
CHECKED_FROM = 8 + len('{"__metadata__":{"checksum":"') + 16


def split(file):
    end = 8 + int.from_bytes(file[:8], "little")
    return file[:end], file[end:]


def test_other_tools_read_a_saved_context_as_the_manual_describes(folder):
    with (
        replica(folder) as writer,
        filled(writer.client, 1, LARGE, window=[None, 100], sink_tokens=4) as cache,
    ):
        cache.append(1, *keys_of(2, 1, 1))  # This frees the keys behind the window.
        cache.save("doc", metadata={"é": '"'}, attachment=b"ids")
        kept = [cache.read(layer) for layer in range(2)]
    file = folder.read(*folder.objects())
    tensors = safetensors.numpy.load(file)
    for layer, (k, v) in enumerate(kept):
        assert np.array_equal(tensors[f"layers.{layer}.k"], k[0])
        assert np.array_equal(tensors[f"layers.{layer}.v"], v[0])
    assert tensors["attachment"].tobytes() == b"ids"

    header, data = split(file)
    metadata = json.loads(header[8:])["__metadata__"]
    context = json.loads(metadata["context"])
    assert (metadata["format_version"], context["name"], context["metadata"]) == (
        "1",
        "doc",
        {"é": '"'},
    )
    first, last = kept[1].ranges
    assert context["layers"][1]["freed_tokens"] == last.start - first.stop > 0
    seed = xxhash.xxh3_64_intdigest(header[CHECKED_FROM:])
    assert metadata["checksum"] == f"{seed:016x}"
    payload = data[: -tensors["checksums"].size]
    blocks = [payload[at : at + 2**20] for at in range(0, len(payload), 2**20)]
    sums = [xxhash.xxh3_64_intdigest(block, (seed + i) % 2**64) for i, block in enumerate(blocks)]
    assert tensors["checksums"].view("<u8").ravel().tolist() == sums


def fixture_keys(layer, tokens):
    """What the saved context in fixtures/format-1 was given."""
    values = np.arange(tokens * 6, dtype=np.float16).reshape(1, tokens, 2, 3) + layer
    return values, -values[..., :2]


def test_a_context_of_format_1_opens(folder):
    shutil.copytree(FIXTURES / "format-1", folder.root)
    with replica(folder) as reader, reader.client.open_cache("format 1") as cache:
        assert (cache.lengths, cache.attachment) == ([200, 200], b"token ids")
        assert dict(cache.opened_from.metadata) == {"model": "tiny"}
        spec = cache.info().spec
        assert (spec.layers[1].window, spec.layers[1].sink_tokens, spec.rollback_tokens) == (
            10,
            3,
            2,
        )
        for layer, ranges in enumerate([[range(200)], [range(3), range(187, 200)]]):
            kept = cache.read(layer)
            assert kept.ranges == ranges
            for ours, given in zip(kept, fixture_keys(layer, 200), strict=True):
                assert np.array_equal(ours, given[:, np.concatenate(ranges)])


@pytest.mark.parametrize("name", ["fp8", "latent"])
def test_a_context_of_format_2_opens(folder, name):
    """Both have the windows of the fixture of format 1. "latent" has the same k, and is FP8 too."""
    shutil.copytree(FIXTURES / "format-2", folder.root)
    with replica(folder) as reader, reader.client.open_cache(name) as cache:
        assert cache.info().spec.value_in_key == (name == "latent")
        for layer, ranges in enumerate([[range(200)], [range(3), range(187, 200)]]):
            kept = cache.read(layer)
            assert kept.ranges == ranges
            k, v = map(as_stored_in_fp8, fixture_keys(layer, 200))
            for ours, given in zip(kept, (k, k[..., :2] if name == "latent" else v), strict=True):
                np.testing.assert_array_equal(ours, given[:, np.concatenate(ranges)], strict=True)


def test_a_head_dim_past_512_is_written_in_format_2(folder):
    wide = np.ones((1, 3, 1, 513), np.float32)
    spec = dict(layers=1, kv_heads=1, head_dim=513, dtype="float32")
    with replica(folder) as writer, writer.client.create_cache(**spec) as cache:
        cache.append(0, wide, -wide)
        cache.save("doc")
    assert b'"format_version":"2"' in folder.read(*folder.objects())
    with replica(folder) as reader, reader.client.open_cache("doc") as cache:
        assert np.array_equal(cache.read(0), [wide, -wide])


def test_other_tools_read_fp8_as_the_manual_describes(folder):
    with replica(folder) as writer, filled(writer.client, 1, kv_dtype="float8_e4m3fn") as cache:
        cache.save("doc")
        kept = cache.read(1)
    tensors = dict(safetensors.deserialize(folder.read(*folder.objects())))
    for name, values in zip(("layers.1.k", "layers.1.v"), kept, strict=True):
        codes, scales = tensors[name], tensors[f"{name}_scale"]
        assert (codes["dtype"], scales["dtype"]) == ("F8_E4M3", "F32")
        codes = np.frombuffer(codes["data"], ml_dtypes.float8_e4m3fn).reshape(codes["shape"])
        scales = np.frombuffer(scales["data"], np.float32).reshape(scales["shape"])
        assert np.array_equal(codes.astype(np.float32) * scales, values[0])


def flipped(file, at):
    return file[:at] + bytes([file[at] ^ 0x10]) + file[at:][1:]


def test_damage_is_data_loss_until_the_name_is_saved_again(store):
    with replica(store) as writer:
        save(writer.client, "other", 2, LARGE)
        (other,) = store.objects()
        save(writer.client, "doc", 1, LARGE, attachment=b"ids")
    (key,) = set(store.objects()) - {other}
    file = store.read(key)
    header, data = split(file)
    block = 2**20
    damaged = [flipped(file, at) for at in (0, 45, 200, len(header), len(file) // 2, -147, -1)]
    damaged += [file[:end] for end in (0, 7, 100, len(header), -1)]
    damaged += [file + b"\0", store.read(other), header + split(store.read(other))[1] + b"ids"]
    damaged += [header + data[block : 2 * block] + data[:block] + data[2 * block :]]
    with replica(store) as reader:
        for each in damaged:
            store.write(key, each)
            with fails(Code.DATA_LOSS, "the stored context is damaged"):
                reader.client.open_cache("doc")
        assert reader.metric('attnd_store_failures_total{reason="damaged"}') == len(damaged)
        assert reader.metric('attnd_pool_used_bytes{device="cpu",pool="cache"}') == 0
        store.write(key, damaged[0])
        assert [saved.name for saved in reader.client.list_saved()] == ["other"]
        save(reader.client, "doc", 3)
        assert number_of(reader.client, "doc") == 3


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        (b'"format_version":"1"', b'"format_version":"3"', Code.UNIMPLEMENTED, "a later version"),
        (b'"length\\":150', b'"length\\":950', Code.DATA_LOSS, "makes no sense"),
    ],
)
def test_a_header_with_a_right_checksum_is_checked_too(folder, old, new, code, message):
    with replica(folder) as writer:
        save(writer.client, "doc", 1)
    (key,) = folder.objects()
    header, data = split(folder.read(key).replace(old, new, 1))
    checksum = xxhash.xxh3_64_hexdigest(header[CHECKED_FROM:]).encode()
    folder.write(key, header[: CHECKED_FROM - 16] + checksum + header[CHECKED_FROM:] + data)
    with replica(folder) as reader, fails(code, message):
        reader.client.open_cache("doc")
