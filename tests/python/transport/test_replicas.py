"""Three replicas under load, stopped and killed. `pytest -s` shows the counts."""

import concurrent.futures
import contextlib
import itertools
import os
import signal
import threading

import numpy as np

from support import PATIENCE_SECONDS, assert_same_bits, random_qkv, run_server

STREAM_MIB = int(os.environ.get("ATTND_TEST_STREAM_MIB", "8"))


class Load:
    """Callers that share one client, and compare each result with their first."""

    def __init__(self, client):
        self.client = client
        self.calls = {"small": 0, "large": 0}
        self.retried = 0
        self.done = False
        self.progress = threading.Condition()

    def call_until_done(self, kind, qkv):
        first = None
        try:
            while not self.done:
                result = self.client.attention(*qkv, causal=True, window=(7, 0))
                first = first or result
                assert_same_bits(result, first)
                with self.progress:
                    self.calls[kind] += 1
                    self.retried += result.retries > 0
                    self.progress.notify()
        finally:
            with self.progress:
                self.done = True
                self.progress.notify()

    def await_large_calls(self, count):
        with self.progress:
            goal = self.calls["large"] + count
            assert self.progress.wait_for(
                lambda: self.done or self.calls["large"] >= goal, PATIENCE_SECONDS
            )


def test_replicas_restart_without_a_failed_or_wrong_call(api):
    tokens = STREAM_MIB * 1024 // 3 + 1
    large = random_qkv(np.float32, batch=1, q_len=tokens, kv_len=tokens, heads=2, d=128)
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(contextlib.ExitStack()) for _ in range(3)]
        stops = itertools.chain([signal.SIGTERM] * 3, itertools.repeat(signal.SIGKILL))

        def start(i, listen):
            return replicas[i].enter_context(run_server(listen=listen, stop=next(stops)))

        # Outgoing connections take their ports on 127.0.0.1, so these stay free during a restart.
        addresses = [start(i, f"127.0.0.{i + 2}:0") for i in range(3)]
        load = Load(stack.enter_context(api.Client("ipv4:" + ",".join(addresses))))
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(4))
        stack.callback(setattr, load, "done", True)
        work = [("small", random_qkv()), ("large", large)] * 2
        callers = [pool.submit(load.call_until_done, *item) for item in work]
        load.await_large_calls(2)
        for name in ("SIGTERM", *["SIGKILL"] * 20):
            for i, address in enumerate(addresses):
                replicas[i].close()
                start(i, address)
                load.await_large_calls(2)
            print(f"after {name} to each replica: {load.calls} calls, {load.retried} retried")
            if name == "SIGKILL" and load.retried:  # A round of kills may meet only idle replicas.
                break
        load.done = True
        for caller in callers:
            caller.result()
    assert load.retried > 0
