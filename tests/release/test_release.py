"""Programs written against the release keep working."""

from concurrent.futures import ThreadPoolExecutor

import checks
import ml_dtypes
import numpy as np
import pytest
from versions import RELEASE, TODAY

import attnd

# The released client runs only these tests. The others send the server nothing new, and are slow.
TOPICS = "attend_many backward blocks cache cache_faults client ipc leases options pinning replicas"
TOPICS += " security shared_memory spread wire"
TESTS_OF_THE_SERVER = [*(f"test_{topic}.py" for topic in TOPICS.split()), "-k", "not asyncio"]


def test_the_proto_has_no_breaking_change():
    checks.proto(TODAY)


def test_flags_and_their_variables_are_kept():
    checks.flags(TODAY)


def test_the_released_attnctl_works_and_metrics_are_kept():
    checks.metrics(TODAY)


def test_chart_values_are_accepted_and_have_their_effect():
    checks.chart_values(TODAY)


def test_public_headers_are_kept(released_libraries, todays_libraries):
    checks.headers(released_libraries, todays_libraries)


def test_the_example_works_with_the_released_cpp_client(released_libraries, tmp_path):
    checks.cpp_example(released_libraries, TODAY, tmp_path)


def test_the_example_works_with_todays_cpp_client(todays_libraries, tmp_path):
    checks.cpp_example(todays_libraries, TODAY, tmp_path)


def test_the_released_server_refuses_fp8_and_latents_from_todays_client():
    q = np.ones((1, 1, 1, 16), np.float32)
    spec = dict(layers=1, kv_heads=1, head_dim=16, dtype="float32")
    with RELEASE.serve() as (address, _), attnd.Client(address) as client:
        client.create_cache(**spec, kv_dtype="float32", value_in_key=False).release()
        for options in dict(kv_dtype="float8_e4m3fn"), dict(value_in_key=True):
            with pytest.raises(attnd.Error, match="spec has a field numbered"):
                client.create_cache(**spec, **options)
        with pytest.raises(attnd.Error, match="options has a field numbered"):
            client.attention(q, q, None, value_dim=8)
        with pytest.raises(attnd.Error, match=r"q\.dtype: got 5"):
            client.attention(*[q.astype(ml_dtypes.float8_e4m3fn)] * 3)


def test_the_released_python_tests_pass_with_both_python_clients():
    with ThreadPoolExecutor() as threads:  # Much of their time is spent waiting.
        runs = {
            "released": threads.submit(checks.released_tests, RELEASE, TODAY, *TESTS_OF_THE_SERVER),
            "today's": threads.submit(checks.released_tests, TODAY, TODAY),
        }
    failures = [f"the {name} client: {x.exception()}" for name, x in runs.items() if x.exception()]
    assert not failures, "\n".join(failures)
    for name, each in runs.items():
        print(f"{name} client: {each.result().splitlines()[-1]}")
