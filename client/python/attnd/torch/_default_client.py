"""Holds the client that the drop-ins use, since their signatures have no room for one."""

import functools
import os

import grpc

from attnd import Client, Error, Local
from attnd._errors import invalid, unimplemented

_chosen: Client | Local | None = None


def set_client(client: Client | Local | None) -> None:
    """Sends every thread's calls to `client`. None goes back to ATTND_SERVER."""
    global _chosen  # noqa: PLW0603
    check_client(client)
    _chosen = client


def get_client() -> Client | Local:
    """Returns the client given to set_client(), or else one for the address in ATTND_SERVER."""
    if _chosen is not None:
        return _chosen
    if address := os.environ.get("ATTND_SERVER"):
        return _connect(address, os.getpid())
    raise Error(
        grpc.StatusCode.FAILED_PRECONDITION,
        "no server is chosen: call attnd.torch.set_client(client), or set ATTND_SERVER",
    )


def chosen_client() -> Client | Local | None:
    """Returns what set_client() was given."""
    return _chosen


def server_client(client: Client | Local | None) -> Client:
    """Returns `client`, or else get_client()'s, for a cache that is to live on its server."""
    client = client or get_client()
    if isinstance(client, Local):
        raise unimplemented(
            "client: got an attnd.Local, expected an attnd.Client with attnd's Cache; "
            "with a Local, use transformers' own caches"
        )
    return client


def check_client(client: object) -> None:
    if client is not None and not isinstance(client, Client | Local):
        raise invalid("client", repr(client), "an attnd.Client, an attnd.Local, or None")


@functools.cache
def _connect(address: str, pid: int) -> Client:
    """`pid` is part of the key, since a forked process can't use its parent's connection."""
    return Client(address)
