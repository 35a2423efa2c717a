"""attnd.Local on a GPU: streams, threads and CUDA graphs."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from drop_ins import randn
from in_process import assert_same_bits, both_passes, is_refused_in_a_graph, need, never_waiting
from oracle import torch
from support import fails


@pytest.fixture(autouse=True)
def gpu(local):
    need("cuda", local)


def call_of(kind, seed=0):
    """Returns the arguments of both_passes(). Each kind uses other memory of a launch."""
    generator = torch.Generator("cuda").manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device="cuda").bfloat16()

    rows, keys, options, d = (4, 600), (4, 600), dict(causal=True), 128
    match kind:
        case "split keys":
            rows, keys = (2, 1), (2, 20000)
        case "many plans":
            ends = list(itertools.accumulate(range(seed, 490 + seed, 7), initial=0))
            rows = keys = ends[-1:]
            options |= dict(cu_seqlens_q=ends, cu_seqlens_k=ends)
        case "summaries":
            options |= dict(mask=normal(600, 600) > 0)
        case "lists":
            options |= dict(alibi_slopes=[0.1 * seed] * 8, sinks=normal(8))
        case "repacked":
            d = 36
    q, k, v = normal(*rows, 8, d), normal(*keys, 2, d), normal(*keys, 2, d)
    return normal(*q.shape), q, k, v, options, {}


KINDS = ["plain", "split keys", "many plans", "summaries", "lists", "repacked"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_queues_behind_the_streams_work_and_does_not_wait_for_it(local, kind):
    call = call_of(kind)
    expected, q = both_passes(local, *call), call[1].clone()
    call[1].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), never_waiting():
        torch.cuda._sleep(50_000_000)
        call[1].copy_(q)
        results = [both_passes(local, *call) for _ in range(4)]
    torch.cuda.synchronize()
    for each in results:
        assert_same_bits(each, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_replays_to_the_same_bits_whatever_ran_since(local, kind):
    call, graph = call_of(kind), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Nothing has planned this call before.
        replayed = both_passes(local, *call)
    for seed in range(1, 4):
        local.close()
        both_passes(local, *call_of(kind, seed))
        for tensor in call[:4]:
            tensor.normal_()
        graph.replay()
        assert_same_bits(replayed, both_passes(local, *call))


def test_graphs_from_one_stream_may_replay_at_once(local):
    calls = [call_of(kind) for kind in KINDS]
    graphs, replayed = [torch.cuda.CUDAGraph() for _ in calls], []
    for graph, call in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            replayed.append(both_passes(local, *call))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _, (graph, stream) in itertools.product(range(10), zip(graphs, streams, strict=True)):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for results, call in zip(replayed, calls, strict=True):
        assert_same_bits(results, both_passes(local, *call))


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_do_not_disturb_each_other(local, own_streams):
    def work(call):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return [both_passes(local, *call) for _ in range(10)][::3]

    calls = [call_of(kind) for kind in KINDS]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    for call, runs in zip(calls, results, strict=True):
        for each in runs:
            assert_same_bits(each, both_passes(local, *call))


def test_options_on_either_device_are_taken_without_a_wait(local):
    q, k, v = (x.cuda() for x in randn(*[(2, 200, 2, 64)] * 3, dtype=torch.float8_e4m3fn))
    scale, mask = torch.tensor([0.5, 0.25]), torch.arange(200) % 3 > 0
    on_gpu = dict(q_scale=scale.cuda(), k_scale=0.5, v_scale=[2.0, 3.0], mask=mask)
    with never_waiting():
        results = both_passes(local, None, q, k, v, on_gpu)
    on_host = on_gpu | dict(q_scale=scale, mask=mask.cuda())
    assert_same_bits(results, both_passes(local, None, q, k, v, on_host))


def test_what_a_replay_would_get_wrong_is_refused(local):
    _, q, k, v, _, _ = call_of("plain")
    refused = dict(
        dropout=0.5,
        key_indices=torch.zeros(4, 600, 1, 2, dtype=torch.int32, device="cuda"),
        q_offset=torch.zeros(4, dtype=torch.int64, device="cuda"),
        mask=torch.ones(600, dtype=torch.bool),
    )
    for name, value in refused.items():
        local.attention(q, k, v, seed=0, **{name: value})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for name, value in refused.items():
            with is_refused_in_a_graph(name):
                local.attention(q, k, v, seed=0, **{name: value})
        replayed = local.attention(q, k, v).out
    graph.replay()
    assert_same_bits([replayed], [local.attention(q, k, v).out])
    with fails(match="key_indices: got 600"):
        local.attention(q, k, v, key_indices=refused["key_indices"] + 600)
