"""Checks and makes the calls for saved contexts, and assembles a layer that is read back."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import grpc
import numpy as np
from numpy.typing import NDArray

from attnd._deadline import Deadline
from attnd._errors import Error, invalid, malformed_reply, reworded
from attnd.cache._spec import shape_of
from attnd.transport._connection import Connection
from attnd.v1 import saved_pb2 as pb
from attnd.v1.cache_pb2 import CacheSpec, ReadCacheResponse
from attnd.v1.tensor_pb2 import Tensor
from attnd.wire import _options, _tensors
from attnd.wire._tensors import HostTensor, Spec


class LayerKeys(tuple[NDArray[Any], NDArray[Any]]):
    """The pair (k, v) that a layer holds, as NumPy arrays of [1, tokens, kv_heads, d].

    They are the values that steps attend to, in the cache's dtype. With value_in_key, v views k.

    Attributes:
        ranges: The positions of those tokens, in order. Only a layer whose window has freed some
            has others than [range(length)].
    """

    ranges: list[range]

    @classmethod
    def join(cls, spec: CacheSpec, layer: int, replies: Sequence[ReadCacheResponse]) -> Self:
        kv_heads, head_dim, value_dim = shape_of(spec, layer)
        k = _join(spec, kv_heads, head_dim, [reply.k for reply in replies])
        if spec.value_in_key:
            v = k[..., :value_dim]
        else:
            v = _join(spec, kv_heads, value_dim, [reply.v for reply in replies])
        keys = cls((k, v))
        keys.ranges = []
        for reply in replies:
            first, end = reply.first_token, reply.first_token + tokens_of(reply)
            if keys.ranges and keys.ranges[-1].stop == first:
                first = keys.ranges.pop().start
            keys.ranges.append(range(first, end))
        return keys


def tokens_of(reply: ReadCacheResponse) -> int:
    if reply.HasField("v") and reply.k.shape[:2] != reply.v.shape[:2]:
        raise malformed_reply("k and v differ in their tokens")
    return reply.k.shape[1] if len(reply.k.shape) > 1 else 0


def _join(spec: CacheSpec, kv_heads: int, dim: int, pieces: Sequence[Tensor]) -> Any:
    whole = HostTensor.empty(spec.dtype, (1, sum(x.shape[1] for x in pieces), kv_heads, dim))
    start = 0
    for piece in pieces:
        wanted, data = Spec(spec.dtype, (1, piece.shape[1], kv_heads, dim)), piece.data
        if (piece.dtype, tuple(piece.shape)) != wanted or len(data) != wanted.nbytes:
            raise malformed_reply("k or v has another dtype or shape than the cache")
        end = start + piece.shape[1]
        whole.bits[:, start:end] = np.frombuffer(data, whole.bits.dtype).reshape(wanted.shape)
        start = end
    return _tensors.of_kind(whole, None)


def save_request(
    name: str, ttl: float | None, metadata: Mapping[str, str] | None, attachment: bytes
) -> pb.SaveCacheRequest:
    """The server checks the sizes."""
    seconds = _options.real("ttl", ttl)
    if seconds is not None and not seconds > 0:  # On the wire, 0 would mean for ever.
        raise invalid("ttl", ttl, "a positive number of seconds, or None")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise invalid("metadata", type(metadata).__name__, "a dict of text")
    if not isinstance(attachment, bytes):
        raise invalid("attachment", type(attachment).__name__, "bytes")
    notes = {
        _text("a key of metadata", key): _text(f"metadata[{key!r}]", value)
        for key, value in (metadata or {}).items()
    }
    return pb.SaveCacheRequest(
        name=_text("name", name), ttl_seconds=seconds, metadata=notes, attachment=attachment
    )


def open_request(name: str, lease: float) -> pb.OpenCacheRequest:
    seconds = _options.real("lease", lease)
    if seconds == 0:  # On the wire it would mean the default.
        raise invalid("lease", 0, "a positive number of seconds")
    return pb.OpenCacheRequest(name=_text("name", name), lease_seconds=seconds)


async def list_all(connection: Connection, deadline: Deadline) -> list[pb.SavedContext]:
    found: dict[str, pb.SavedContext] = {}
    request = pb.ListSavedRequest()
    while True:
        with naming_old_servers():
            page = await connection.ask("ListSaved", request, pb.ListSavedResponse, deadline)
        found |= {saved.name: saved for saved in page.saved}
        if not page.next_page_token:
            return [found[name] for name in sorted(found)]
        request.page_token = page.next_page_token


async def delete(connection: Connection, name: str, deadline: Deadline) -> bool:
    request, kind = pb.DeleteSavedRequest(name=_text("name", name)), pb.DeleteSavedResponse
    with naming_old_servers():
        return (await connection.ask("DeleteSaved", request, kind, deadline)).existed


@contextlib.contextmanager
def naming_old_servers() -> Iterator[None]:
    """Gives a cause to gRPC's own refusal of a method that the server lacks."""
    try:
        yield
    except Error as error:
        if error.code != grpc.StatusCode.UNIMPLEMENTED or error.request_id:
            raise
        problem = "the server has no saved contexts (FEATURE_SAVED_CONTEXTS)"
        raise reworded(error, f"{problem}: it needs a later attnd") from None


def _text(field: str, value: object) -> str:
    if isinstance(value, str):
        with contextlib.suppress(UnicodeEncodeError):
            value.encode()
            return value
    raise invalid(field, reprlib.repr(value), "text that UTF-8 can encode")
