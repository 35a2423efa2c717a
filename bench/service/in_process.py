#!/usr/bin/env python3
"""Measures attnd.Local on a GPU: its host time beside FA3's, CUDA graphs, and a model's token.

bench/kernels/gpu.py has its time on the GPU, in the column "local".
"""

import argparse
import contextlib
import functools
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from package import LIBRARY, attnd
from processes import Figures
from workloads import DIM, HEADS, KV_HEADS

import attnd.torch as attnd_torch  # isort: skip

SHAPES = {  # The batch, the queries and the keys.
    "decode 1 x 4096": (1, 1, 4096),
    "decode 32 x 1024": (32, 1, 1024),
    "prefill 512": (1, 512, 512),
    "prefill 2048": (1, 2048, 2048),
}
CALLS_PER_TURN = 20  # So few never fill CUDA's queue, which would make a launch wait.
Call = Callable[[], Any]


def inputs(batch: int, q_len: int, kv_len: int, kv_heads: int = KV_HEADS) -> list[torch.Tensor]:
    sizes = (q_len, HEADS), (kv_len, kv_heads), (kv_len, kv_heads)
    return [torch.randn(batch, *size, DIM, dtype=torch.bfloat16, device="cuda") for size in sizes]


def host_us(calls: dict[str, Call], turns: int) -> Figures:
    """Returns how long each call keeps the host. The calls take turns, and none waits."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + turns):  # The first warms up.
        for name, call in calls.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS_PER_TURN):
                call()
            times[name].append(1e6 * (time.perf_counter() - began) / CALLS_PER_TURN)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def both_passes(function: Callable[..., torch.Tensor], qkv: list[torch.Tensor]) -> Call:
    dout = torch.randn_like(qkv[0])
    return lambda: torch.autograd.grad(function(*qkv, causal=True), qkv, dout)


def host_times(local: attnd.Local, turns: int) -> dict[str, Figures]:
    functions: dict[str, Callable[..., Any]] = {"drop-in": attnd_torch.flash_attn_func}
    with contextlib.suppress(ImportError):
        functions["fa3"] = importlib.import_module("flash_attn_interface").flash_attn_func
    rows = {}
    for name, shape in SHAPES.items():
        qkv = inputs(*shape)
        calls: dict[str, Call] = {
            way: functools.partial(function, *qkv, causal=True)
            for way, function in ({"Local": local.attention} | functions).items()
        }
        rows[f"host us, {name}"] = host_us(calls, turns)
    leaves = [x.requires_grad_() for x in inputs(1, 512, 512, HEADS)]
    calls = {way: both_passes(function, leaves) for way, function in functions.items()}
    rows["host us, both passes of prefill 512"] = host_us(calls, turns)
    return rows


def replays(local: attnd.Local) -> dict[str, Figures]:
    """Captures both passes, and replays them on new values. Exits unless the bits are the same."""
    rows = {}
    for name, shape in SHAPES.items():
        q, k, v = qkv = inputs(*shape)

        def run(q: Any = q, k: Any = k, v: Any = v) -> list[torch.Tensor]:
            result = local.attention(q, k, v, causal=True)
            g = local.attention_backward(q, q, k, v, result.out, result.lse, causal=True)
            return [result.out, result.lse, g.dq, g.dk, g.dv]

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = run()
        for tensor in qkv:
            tensor.normal_()
        graph.replay()
        differing = sum(int((a != b).sum()) for a, b in zip(replayed, run(), strict=True))
        if differing:
            sys.exit(f"{name}: a replay differs from a call in {differing} elements")
        rows[f"graph, {name}"] = {"elements that differ": float(differing)}
    return rows


def tokens(shape: str, prompt: int, count: int) -> dict[str, Figures]:
    model = importlib.import_module("model").Model(shape, "cuda", address="")
    with torch.no_grad():
        ways = model.generate(["local", "in_process"], 1, prompt, count, turns=3)
    sdpa, ours = ways["local"], ways["in_process"]
    rows = {
        f"Llama-{shape}, {figure}": {"Local": ours[figure], "sdpa": sdpa[figure]}
        | {"ratio": ours[figure] / sdpa[figure]}
        for figure in ("token_ms", "prompt_ms")
    }
    rows[f"Llama-{shape}, token_ms"]["ratio in each turn"] = ours["token_ratio"]
    return rows | {f"Llama-{shape}, logits": {"cosine": ours["cosine"]}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("in_process.json"), help="where to write")
    parts = "host", "graphs", "model"
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shape", choices=("8b", "1b", "tiny"), default="8b", help="of the model")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here")
    local = attnd.Local(library=LIBRARY)
    attnd_torch.set_client(local)
    measures = {
        "host": lambda: host_times(local, turns=15),
        "graphs": lambda: replays(local),
        "model": lambda: tokens(args.shape, prompt=4096, count=200),
    }
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    report = {}
    for part in args.parts:
        for label, row in measures[part]().items():
            report[label] = row
            print(f"{label:40}", *(f"{name} {x:.4g} " for name, x in row.items()), flush=True)
    args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
