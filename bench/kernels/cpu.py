#!/usr/bin/env python3
"""Times attnd's CPU kernel beside PyTorch's scaled_dot_product_attention, and prints the ratios.

Both run in this one process, in turns, on the same values and the same number of threads.
Each output is checked against float64 before it is timed. PyTorch is timed on attnd's layout and on
its own, [batch, heads, length, dim], and the faster of the two counts. The backward pass is
timed alone, after one forward pass, and counts 2.5 times the forward FLOPs.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import attnd_kernels

HEAD_DIMS = (64, 128)
LENGTHS = (512, 2048, 4096)
TOKENS = 4096  # batch * length
# This is heads * d for each thread, so that a run takes as long on any number of threads.
WIDTH_PER_THREAD = 128
REST_SECONDS = 0.05  # PyTorch's threads spin for a while after a call.

Run = Callable[[], Any]


def allowed_error(exact: torch.Tensor, dtype: torch.dtype) -> float:
    """Returns the largest error that any element of a result may have."""
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps * float(exact.abs().max())


def report(name: str, fault: str) -> None:
    """Exits if the fault is attnd's. A peer that is less accurate is still timed."""
    if name.startswith("attnd"):
        sys.exit(f"{name}: {fault}")
    print(f"{name}: {fault}", file=sys.stderr)


def check(name: str, out: torch.Tensor, inputs: list[torch.Tensor], causal: bool) -> None:
    """Compares rows of the first and the last head with float64."""
    _, n, _, d = out.shape
    rows = torch.linspace(0, n - 1, 200).long()
    for end in (0, -1):
        q, k, v = (tensor[end, :, end].double() for tensor in inputs)
        scores = q[rows] @ k.T / math.sqrt(d)
        if causal:
            scores[rows[:, None] < torch.arange(n)] = -math.inf
        exact = scores.softmax(-1) @ v
        error = float((out[end, rows, end] - exact).abs().max())
        if not (error < allowed_error(exact, out.dtype) and out.isfinite().all()):
            report(name, f"the output is wrong, by {error:.2g}")


def check_gradients(
    name: str, gradients: Sequence[torch.Tensor], inputs: list[torch.Tensor], causal: bool
) -> None:
    """Compares the last head with float64."""
    dout, *qkv = (tensor[-1:, None, :, -1].double() for tensor in inputs)
    out = F.scaled_dot_product_attention(*(x.requires_grad_() for x in qkv), is_causal=causal)
    for got, expected in zip(gradients[:3], torch.autograd.grad(out, qkv, dout), strict=True):
        error = float((got[-1, :, -1] - expected[0, 0]).abs().max())
        if not (error < 2 * allowed_error(expected, got.dtype) and got.isfinite().all()):
            report(name, f"a gradient is wrong, by {error:.2g}")


def backward_implementations(
    inputs: list[torch.Tensor], causal: bool, threads: int
) -> dict[str, Run]:
    def pytorch(dout: torch.Tensor, *tensors: torch.Tensor) -> Run:
        qkv = [tensor.detach().requires_grad_() for tensor in tensors]
        out = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=causal)
        return lambda: [
            x.transpose(1, 2) for x in torch.autograd.grad(out, qkv, dout, retain_graph=True)
        ]

    views = [tensor.transpose(1, 2) for tensor in inputs]
    return {
        "attnd": attnd_kernels.prepare(
            *inputs[1:], dout=inputs[0], backend="cpu", causal=causal, threads=threads
        ),
        "pytorch": pytorch(*views),
        "pytorch, head-major": pytorch(*(view.contiguous() for view in views)),
    }


def implementations(inputs: list[torch.Tensor], causal: bool, threads: int) -> dict[str, Run]:
    def pytorch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)

    views = [tensor.transpose(1, 2) for tensor in inputs]
    ours = attnd_kernels.prepare(*inputs, backend="cpu", causal=causal, threads=threads)
    return {
        "attnd": lambda: ours()[0],
        "pytorch": functools.partial(pytorch, *views),
        "pytorch, head-major": functools.partial(pytorch, *(view.contiguous() for view in views)),
    }


def measure(runs: dict[str, Run], rounds: int, clock: Callable[[], float]) -> dict[str, float]:
    """Returns the median time of each run, in seconds."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(rounds), runs.items()):
        time.sleep(REST_SECONDS)
        start = clock()
        run()
        times[name].append(clock() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def compare(args: argparse.Namespace, backward: bool) -> dict[str, Any]:
    """Prints the table of one pass, and returns its figures."""
    title = f"{'backward' if backward else 'forward'} GFLOP/s"
    print(f"{title:20} {'attnd':>9} {'pytorch':>9} {'ratio':>7}")

    seconds, ratios = {}, {}
    for d, n, causal in itertools.product(HEAD_DIMS, LENGTHS, (False, True)):
        cell = f"d{d} {'causal' if causal else 'full'} n{n}"
        shape = (TOKENS // n, n, WIDTH_PER_THREAD * args.threads // d, d)
        dtype = getattr(torch, args.dtype)
        inputs = [torch.randn(shape).to(dtype) for _ in range(3 + backward)]  # [dout,] q, k, v
        runs = (backward_implementations if backward else implementations)(
            inputs, causal, args.threads
        )
        for name, run in runs.items():
            (check_gradients if backward else check)(f"{name} on {cell}", run(), inputs, causal)
        clock = time.process_time if args.cpu_time else time.perf_counter
        seconds[cell] = measure(runs, args.rounds, clock)
        ours, *peers = seconds[cell].values()
        ratios[cell] = min(peers) / ours
        gflop = (10 if backward else 4) * math.prod(shape) * n / (2 if causal else 1) / 1e9
        rates = f"{gflop / ours:9.1f} {gflop / min(peers):9.1f}"
        print(f"{cell:20} {rates} {ratios[cell]:7.2f}", flush=True)

    mean, least = statistics.geometric_mean(ratios.values()), min(ratios.values())
    print(f"attnd / pytorch: {mean:.3f} (worst cell {least:.3f})")
    return {"seconds": seconds, "ratios": ratios, "geomean": mean, "least": least}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("cpu.json"), help="where to write")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=positive, default=7, help="timed runs of each, per cell")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count CPU time: for one thread on a busy machine"
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    report = {
        "torch": torch.__version__,
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "dtype": args.dtype,
        "threads": args.threads,
        "clock": "cpu" if args.cpu_time else "wall",
    }
    print(report)
    report |= compare(args, backward=False)
    report["backward"] = compare(args, backward=True)
    args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
