"""Calls that are cancelled, closed, interrupted or forked half-way."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import signal
import subprocess
import sys
import threading

import grpc
import pytest

import attnd
from attnd.transport import _thread_pool
from caches import SPEC, assert_close, assert_holds, tokens, used_bytes
from proxies import CallProxy
from support import PATIENCE_SECONDS, fails, run_server, wait_until

Code = grpc.StatusCode
LOCK_USERS = ("_blocking.py", "_runtime.py", "_steps.py", "_batch_step.py", "_cache_state.py")


async def cancel_when_held(call, proxy):
    task = asyncio.create_task(call)
    assert await asyncio.to_thread(proxy.held.wait, PATIENCE_SECONDS)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_a_cancelled_attend_many_is_repeated_without_a_second_append(proxy, cpu_client):
    async def main():
        async with attnd.AsyncClient(proxy.address) as client:
            cache = await client.create_cache(**SPEC | dict(layers=2))
            # A streamed step goes by itself, so the first is answered before the second is sent.
            steps = [cache.step(layer, *tokens(0, 5), transport="stream") for layer in (0, 1)]
            proxy.faults += [None, "hold reply"]
            await cancel_when_held(client.attend_many(steps), proxy)
            results = await client.attend_many(steps)
            assert (await cache.info()).lengths == [5, 5]
            return results

    for result in asyncio.run(main()):
        assert_close(result, cpu_client.attention(*tokens(0, 5), causal=True))


@pytest.mark.parametrize("fault", ["hold request", "hold reply"])
def test_two_appends_to_a_layer_that_were_cancelled_are_not_appended_again(proxy, fault):
    async def main():
        async with attnd.AsyncClient(proxy.address) as client:
            cache = await client.create_cache(**SPEC)
            steps = [cache.step(0, *tokens(0, 5)), cache.step(0, *tokens(5, 8))]
            proxy.faults += [None, fault]
            await cancel_when_held(client.attend_many(steps), proxy)
            await asyncio.to_thread(wait_until, lambda: proxy.holding == 0)
            refused = fails(Code.FAILED_PRECONDITION, "may have happened")
            with refused if fault == "hold reply" else contextlib.nullcontext():
                await client.attend_many(steps)
            assert cache.lengths == [8]

    asyncio.run(main())


def test_a_sharded_step_that_has_happened_waits_for_nothing_more(api):
    """A cancellation would hide it from the caller, who would append it again."""
    go_on = threading.Event()
    with (
        run_server() as address,
        CallProxy(address) as proxy,
        api.Client(proxy.address) as client,
        api.ShardedCache([client], shard_tokens=1, **SPEC, window=8) as cache,
    ):
        released = []
        proxy.before["ReleaseCache"] = lambda: released.append(go_on.wait(4))
        cache.attend(0, *tokens(0, 100))  # So long that a fork is kept meanwhile.
        assert not released
        go_on.set()
        wait_until(lambda: released)
        assert_holds(cache, client, 100, window=(8, None))
        cache.release()
        wait_until(lambda: used_bytes(client) == 0)


def test_after_ctrl_c_no_thread_goes_on_appending(proxy, cpu_address):
    def interrupt():
        wait_until(lambda: proxy.holding and other.calls["BatchStream"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts its background jobs with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupted = threading.Event()
    with (
        CallProxy(cpu_address) as other,
        attnd.Client(proxy.address) as first,
        attnd.Client(other.address) as second,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        caches = [client.create_cache(**SPEC) for client in (first, second)]
        wait_until(lambda: not _thread_pool._idle)  # So that the call's thread is a new one.
        threads = set(threading.enumerate())
        proxy.faults.append("hold request")
        other.faults.append("lose request")
        other.before["BatchStream"] = lambda: interrupted.wait(PATIENCE_SECONDS)
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            first.attend_many([cache.step(0, *tokens(0, 5)) for cache in caches])
        signal.signal(signal.SIGINT, handler)
        interrupted.set()
        wait_until(lambda: all(x.name != "attnd" for x in set(threading.enumerate()) - threads))
        assert caches[1].info().lengths == [0]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("call", ["attend", "attend_batch", "truncate"])
def test_ctrl_c_at_any_point_leaves_the_cache_usable(cpu_client, call):
    """Python raises it at the start of a function, or just after a built-in one has returned."""

    def interrupt(frame, event, argument):
        nonlocal left
        left -= event in ("call", "c_return") and frame.f_code.co_filename.endswith(LOCK_USERS)
        if left < 0:
            raise KeyboardInterrupt

    cache, (q, k, v) = cpu_client.create_cache(**SPEC), tokens(0)
    work = dict(
        attend=lambda: cache.attend(0, q, k, v),
        attend_batch=lambda: cpu_client.attend_batch([cache], 0, q, k, v),
        truncate=lambda: cache.truncate(0),
    )[call]
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        for point in itertools.count():
            left = point
            with contextlib.suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                try:
                    work()
                finally:
                    sys.setprofile(None)
            other.submit(cache.truncate, 0, timeout=PATIENCE_SECONDS).result()
            if left >= 0:
                break
    assert point > 5


def test_blocks_that_are_closed_before_the_first_has_come_are_not_sent_again(api, proxy):
    with api.Client(proxy.address) as client, concurrent.futures.ThreadPoolExecutor(1) as pool:
        proxy.faults.append("hold request")
        blocks = client.attention_blocks(*tokens(0, 5))
        read = pool.submit(list, blocks)
        assert proxy.held.wait(PATIENCE_SECONDS)
        blocks.close()
        assert (read.result(), blocks.stats) == ([], None)
    assert proxy.calls["AttendStream"] == 1


FORK = """
import os, sys
import numpy as np
import attnd

x = np.ones((1, 1, 1, 8), np.float32)
with attnd.Client(sys.argv[1]) as client:
    cache = client.create_cache(layers=1, kv_heads=1, head_dim=8, dtype="float32")
    cache.append(0, x, x)
    if (pid := os.fork()) == 0:
        for call in client.info, lambda: cache.append(0, x, x):
            try:
                call()
            except attnd.Error as error:
                print(error, flush=True)
        cache.release()
        client.close()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    print(cache.info().lengths)
"""


def test_a_forked_process_is_refused_and_leaves_the_parents_caches_alone(cpu_address):
    command = [sys.executable, "-c", FORK, cpu_address]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE_SECONDS)
    *refusals, lengths = output.splitlines()
    assert ["before a fork" in each for each in refusals] == [True, True]
    assert lengths == "[1]"


FORKS = """
import os, sys, time
import numpy as np
import attnd

x = np.ones((1, 1, 1, 8), np.float32)
with attnd.Client(sys.argv[1]) as client:
    cache = client.create_cache(layers=1, kv_heads=1, head_dim=8, dtype="float32")
    for _ in range(20):
        cache.append(0, x, x)
        if (pid := os.fork()) == 0:
            time.sleep(0.02)  # Lets grpcio's threads start.
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    assert cache.info().lengths == [20]
"""


def test_no_idle_stream_is_left_open_for_a_child_to_crash_on(proxy):
    command = [sys.executable, "-c", FORKS, proxy.address]
    subprocess.run(command, check=True, timeout=PATIENCE_SECONDS)
    assert proxy.calls["BatchStream"] == 20
