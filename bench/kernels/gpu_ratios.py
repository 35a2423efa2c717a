"""The comparisons that gpu.py prints: our speed over a peer's, across a set of cells."""

import math
import statistics
from collections.abc import Sequence

import gpu_cells as cells
from gpu_cells import Cell

Times = dict[str, dict[str, float]]  # Times holds microseconds, by cell and then by implementation.
PEERS = ("fa3", "cudnn", "fa2")
LONG_US = 200


def best(row: dict[str, float], names: Sequence[str] = PEERS) -> float | None:
    """Returns the least time among those of `names` that ran the cell."""
    return min((row[name] for name in names if name in row), default=None)


def ratios(times: Times, sweep: Sequence[Cell]) -> dict[str, dict[str, float]]:
    """Returns each comparison whose every cell was measured."""
    results = {}

    def add(label: str, pairs: list[tuple[float | None, float | None]]) -> None:
        each = [theirs / ours for theirs, ours in pairs if theirs and ours]
        if each and len(each) == len(pairs):
            results[label] = {"geomean": statistics.geometric_mean(each), "least": min(each)}

    def compare(label: str, some: Sequence[Cell], ours: str, *peers: str) -> None:
        rows = [times.get(cell.name, {}) for cell in some]
        label = f"{label}: {ours} / {' or '.join(peers) or 'the best peer'}"
        add(label, [(best(row, peers or PEERS), row.get(ours)) for row in rows])

    def against_our(label: str, other: Cell, *some: Cell) -> None:
        theirs = times.get(other.name, {}).get("attnd")
        add(label, [(theirs, times.get(cell.name, {}).get("attnd")) for cell in some])

    compare("grid", cells.GRID, "attnd")
    compare("grid", cells.GRID, "attnd", "cudnn")
    compare("grid", cells.GRID, "attnd", "fa3")
    compare("grid", cells.GRID, "paged", "attnd")
    compare("grid", cells.GRID, "portable", "fa2")
    compare("other dims", cells.OTHER_DIMS, "attnd")
    compare("ragged", [cells.RAGGED], "attnd")
    for label, some in {"decode": cells.DECODE, "extend": cells.EXTEND}.items():
        compare(label, some, "attnd")
        compare(label, some, "paged")
        compare(label, some, "portable", "fa2")
    compare("decode over FP8 pages", cells.FP8_DECODE, "attnd", "paged")
    compare("extend over FP8 pages", cells.FP8_EXTEND, "attnd", "paged")
    compare("FP8 requests", cells.FP8_GRID, "attnd", "fa3")
    compare("models", cells.MODELS, "attnd")
    for label, some in {"grid": cells.GRID, "models": cells.MODELS}.items():
        lasting = [x for x in some if times.get(x.name, {}).get("attnd", math.inf) > LONG_US]
        compare(f"{label}, over {LONG_US} us", lasting, "local", "attnd")
    compare("latent decode", cells.LATENT_DECODE, "attnd", "fa3")
    compare("latent decode", cells.LATENT_DECODE, "paged", "fa3")
    compare("latent extend and prefill", cells.LATENT_PROMPTS, "attnd", "fa3")
    compare(cells.WIDE.name, [cells.WIDE], "attnd", "pytorch")
    compare("sweep", sweep, "attnd")
    compare("peaked x16", cells.PEAKED[:2], "attnd")
    compare("peaked x64", cells.PEAKED[2:], "attnd")
    for cell in (cells.PADDING, cells.BIAS, cells.backward(cells.PADDING)):
        compare(cell.name, [cell], "attnd", "pytorch", "cudnn")
    for cell in (cells.BLOCKS, cells.SPARSE_BLOCKS, cells.SPARSE_RANGES):
        compare(cell.name, [cell], "attnd", "flex")
    against_our("2,048 indices / 2,048 dense keys", cells.AS_MANY_KEYS, cells.SPARSE_INDICES)
    dense, listed = (times.get(x.name, {}) for x in (cells.AS_MANY_KEYS, cells.SPARSE_INDICES))
    add("the same, both over pages", [(dense.get("paged"), listed.get("paged"))])
    against_our("64 forks / one fork", cells.ONE_FORK, *cells.FORKS)
    against_our("padding / no mask", cells.UNMASKED, cells.PADDING)
    for cell in (cells.WINDOW, cells.SOFTCAP, cells.SOFTCAP_REACHED):
        against_our(f"{cell.name} / our full causal", cells.FULL_CAUSAL, cell)
    narrow = [cell for cell in cells.BACKWARD_GRID if cell.head_dim <= 128]
    wide = [cell for cell in cells.BACKWARD_GRID if cell not in narrow]
    long = [cell for cell in narrow if cell.lengths[0] >= 4096]
    compare("backward, d64 and d128 from n4096", long, "attnd", "fa3")
    compare("backward, d192", cells.BACKWARD_OTHER_DIMS, "attnd")
    compare("backward, few keys", cells.FEW_KEYS, "attnd")
    compare("backward, few keys", cells.FEW_KEYS, "portable", "fa2")
    for peer in PEERS:
        compare("backward, d64 and d128", narrow, "attnd", peer)
        compare("backward, d64 and d128", narrow, "any_order", peer)
        compare("backward, d256", wide, "attnd", peer)
    compare("backward", cells.BACKWARD_GRID, "portable", "fa2")
    passes = [
        [times.get(x.name, {}) for x in (cell, cells.backward(cell))] for cell in cells.DROPOUT
    ]
    sums = [
        {name: forth[name] + back[name] for name in forth.keys() & back.keys()}
        for forth, back in passes
    ]
    add(
        "dropout, both passes: attnd / the best peer",
        [(best(row), row.get("attnd")) for row in sums],
    )
    return results
