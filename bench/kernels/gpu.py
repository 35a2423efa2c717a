#!/usr/bin/env python3
"""Times attnd's GPU kernels beside each peer that is present, and prints the ratios.

All run in this one process, on the same tensors and with the same timer. Each output is checked
against float64 before it is timed. docs/reference/performance.md explains the method.
"""

import argparse
import collections
import ctypes
import functools
import itertools
import json
import re
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from gpu_cells import CELLS, Cell, random_cells
from gpu_checks import checker
from gpu_peers import IMPLEMENTATIONS, Run
from gpu_ratios import PEERS, Times, best, ratios

OURS = ("attnd", "local", "paged", "any_order", "portable")
BURST_US = 30_000
# After a burst, the card rests this many times as long. It cools, so that the order of the runs
# does not matter.
REST_FACTOR = 3
# The GPU first spins, so that no implementation pays for its launch from Python. The spin starts
# at the first number of cycles, and doubles up to the second until it outlasts the launch.
BUSY_CYCLES, MOST_BUSY_CYCLES = 400_000, 6_400_000
SWEEP_US = (20, 5000)  # The sweep keeps the cells whose best peer's time lies in this range.


@functools.cache
def l2_flusher() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


@functools.cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def flush_l2_after(busy_cycles: int) -> None:
    """Queues a spin, and then a write that leaves nothing of the earlier runs in the L2 cache.

    FA3 loads K and V with a hint to evict them last. Such lines would outlast the write, and
    speed up the next implementation that reads the same tensors. So their priority is reset first.
    """
    torch.cuda.synchronize()
    if error := cuda_driver().cuCtxResetPersistingL2Cache():
        raise RuntimeError(f"resetting the L2 cache's priorities failed with CUDA error {error}")
    torch.cuda._sleep(busy_cycles)
    l2_flusher().zero_()


def time_runs(run: Run, count: int) -> list[float]:
    """Returns the times of `count` runs in microseconds, each with a cold L2 cache."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: list[float] = []
    busy_cycles = BUSY_CYCLES
    while len(times) < count:
        flush_l2_after(busy_cycles)
        start.record()
        run()
        end.record()
        if start.query() and busy_cycles < MOST_BUSY_CYCLES:
            busy_cycles *= 2
        else:
            end.synchronize()
            times.append(1000 * start.elapsed_time(end))
    return times


def burst(run: Run) -> float:
    """Returns the median time of up to 25 runs."""
    (once,) = time_runs(run, 1)
    times = time_runs(run, min(25, max(3, round(BURST_US / once))))
    time.sleep(REST_FACTOR * min(sum(times), BURST_US) / 1e6)
    return statistics.median(times)


def checked_runs(cell: Cell, names: list[str], dtype: torch.dtype) -> dict[str, Run]:
    """Returns the implementations that run this cell, all on the same tensors."""
    x = cell.inputs(dtype)
    check = checker(cell, x)
    runs = {}
    for name in names:
        if (run := IMPLEMENTATIONS[name](x)) is None:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch explains a refusal at length.
                check(name, run(), name in OURS)
        except RuntimeError as error:
            if name in OURS:
                raise
            print(f"{name} skips {cell.name}: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        runs[name] = run
    return runs


def measure(cell: Cell, args: argparse.Namespace) -> dict[str, float]:
    """Returns each implementation's median burst.

    Every round starts with another implementation, so that none always runs coolest.
    """
    runs = checked_runs(cell, args.only, getattr(torch, args.dtype))
    bursts: dict[str, list[float]] = {name: [] for name in runs}
    order = collections.deque(runs)
    for _ in range(args.rounds):
        for name in order:
            bursts[name].append(burst(runs[name]))
        order.rotate(-1)
    return {name: statistics.median(each) for name, each in bursts.items()}


def sweep(args: argparse.Namespace) -> Iterator[tuple[Cell, dict[str, float]]]:
    """Yields random cells that take the best peer from 20 us to 5 ms, with their times."""
    for cell in random_cells(args.seed):
        # This bound spares measuring most other cells. No kernel passes 800 TFLOP/s or 3 TB/s.
        least_us = max(cell.flops() / 800e6, cell.bytes() / 3e6)
        if SWEEP_US[0] / 10 <= least_us <= SWEEP_US[1]:
            row = measure(cell, args)
            if SWEEP_US[0] <= (best(row) or 0) <= SWEEP_US[1]:
                yield cell, row


def print_row(cell: Cell, row: dict[str, float], names: list[str]) -> None:
    texts = [f"{row[name]:.1f}" if name in row else "-" for name in names]
    if (peer := best(row)) and "attnd" in row:
        texts.append(f"{peer / row['attnd']:.2f}")
    print(f"{cell.name:40}", *(f"{text:>9}" for text in texts), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("kernels.json"), help="where to write")
    parser.add_argument("--cells", default="", help="only the cells whose name this regex finds")
    parser.add_argument("--sweep", type=int, default=0, metavar="N", help="N random shapes instead")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--only", nargs="+", choices=IMPLEMENTATIONS, help="what to run")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, help="bursts a cell")
    args = parser.parse_args()
    args.only = args.only or (["attnd", *PEERS] if args.sweep else list(IMPLEMENTATIONS))
    if not any(re.search(args.cells, cell.name) for cell in CELLS):
        parser.error(f"no cell's name matches {args.cells!r}; one is {CELLS[0].name!r}")
    if args.sweep < 0:
        parser.error(f"--sweep: got {args.sweep}, expected 0 or more")
    if args.sweep and not {"attnd", "fa2"} <= set(args.only):
        parser.error("--sweep needs attnd, and fa2 as a peer that runs every shape")
    return args


def main() -> None:
    args = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here; cpu.py measures the CPU kernel")

    torch.manual_seed(0)
    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    print(torch.cuda.get_device_name(), args.dtype, versions)
    print(f"{'microseconds':40}", *(f"{name:>9}" for name in (*args.only, "ratio")))
    named = ((cell, measure(cell, args)) for cell in CELLS if re.search(args.cells, cell.name))
    times: Times = {}
    cells = []
    for cell, row in itertools.islice(sweep(args), args.sweep) if args.sweep else named:
        cells.append(cell)
        times[cell.name] = row
        print_row(cell, row, args.only)

    if args.sweep:
        print("\nThe ten worst:")
        cells.sort(key=lambda cell: (best(times[cell.name]) or 0) / times[cell.name]["attnd"])
        for cell in cells[:10]:
            print_row(cell, times[cell.name], args.only)
    summary = ratios(times, cells if args.sweep else [])
    for label, ratio in summary.items():
        print(f"{label:50} {ratio['geomean']:.3f} (worst cell {ratio['least']:.3f})")
    report = {"device": torch.cuda.get_device_name(), "dtype": args.dtype, "versions": versions}
    report |= {"microseconds": times, "ratios": summary}
    report |= {"flops": {cell.name: cell.flops() for cell in cells}}
    args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
