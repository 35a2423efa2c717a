"""Contexts whose keys follow from a number, and servers to keep them on."""

import contextlib
import functools
import re
import urllib.request
from typing import NamedTuple

import numpy as np

import attnd
from support import start_server

SPEC = dict(layers=2, kv_heads=2, head_dim=64, value_dim=32, dtype="float32")
SMALL = 150  # Tokens.
LARGE = 12_000  # Its 18 MiB are three parts in a store.


class Replica(NamedTuple):
    server: attnd.Server
    client: attnd.Client

    def metric(self, series):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.server.admin_address}/metrics") as page:
            return float(re.search(rf"^{re.escape(series)} (\S+)", page.read().decode(), re.M)[1])


@contextlib.contextmanager
def replica(store, *flags, max_retries=0, **options):
    flags = ("--store", store.url, *flags) if store else flags
    with (
        start_server(
            "--cache-drain-time", "1ms", "--cpu-threads", "1", *flags, **options
        ) as server,
        attnd.Client(server.address, max_retries=max_retries) as client,
    ):
        yield Replica(server, client)


@functools.lru_cache(16)
def keys_of(number, layer, tokens):
    random = np.random.default_rng([number, layer])
    return [random.random((1, tokens, 2, dim), np.float32) for dim in (64, 32)]


def filled(client, number, tokens=SMALL, **options):
    cache = client.create_cache(**SPEC | options)
    for layer in range(len(cache.lengths)):
        cache.append(layer, *keys_of(number, layer, tokens))
    return cache


def save(client, name, number, tokens=SMALL, **options):
    with filled(client, number, tokens) as cache:
        return cache.save(name, metadata={"number": str(number)}, **options)


def assert_holds(cache, number):
    for layer, tokens in enumerate(cache.lengths):
        for ours, theirs in zip(cache.read(layer), keys_of(number, layer, tokens), strict=True):
            assert np.array_equal(ours, theirs)


def number_of(client, name):
    """Opens the context, checks that it is whole, and returns its number."""
    with client.open_cache(name) as cache:
        number = int(cache.opened_from.metadata["number"])
        assert cache.lengths == list(cache.opened_from.lengths)
        assert_holds(cache, number)
        return number
