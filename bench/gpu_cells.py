"""The workloads of bench/kernels.py, and the check of their outputs."""

import dataclasses
import itertools
import math
import random
import sys
from collections.abc import Callable, Iterator

import torch

from gpu_peers import Inputs

TOKENS = 16384
WIDTH = 2048  # heads * d


@dataclasses.dataclass(frozen=True)
class Cell:
    """One workload: a sequence of each of `lengths`."""

    name: str
    lengths: tuple[int, ...]
    causal: bool
    head_dim: int
    value_dim: int
    heads: int
    kv_heads: int
    window_left: int = -1
    softcap: float = 0
    decode: bool = False  # One query, at the end of each sequence.
    backward: bool = False

    def rate(self, milliseconds: float) -> float:
        """TFLOP/s, or for decode the GB/s of K and V read."""
        if not self.decode:
            return self.flops() / milliseconds / 1e9
        kv_bytes = 2 * sum(self.lengths) * self.kv_heads * (self.head_dim + self.value_dim)
        return kv_bytes / milliseconds / 1e6

    def flops(self) -> float:
        def pairs(n: int) -> float:
            hidden = max(0, n - self.window_left) if self.window_left >= 0 else 0
            return (n**2 - hidden**2) / (2 if self.causal else 1)

        d, dv = self.head_dim, self.value_dim
        depth = 3 * d + 2 * dv if self.backward else d + dv
        return 2 * depth * self.heads * sum(map(pairs, self.lengths))

    def inputs(self, dtype: torch.dtype) -> Inputs:
        ragged = len(set(self.lengths)) > 1
        rows = (sum(self.lengths),) if ragged else (len(self.lengths), self.lengths[0])

        def normal(rows: tuple[int, ...], heads: int, dim: int) -> torch.Tensor:
            return torch.randn(*rows, heads, dim, dtype=dtype, device="cuda")

        return Inputs(
            q=normal((rows[0], 1) if self.decode else rows, self.heads, self.head_dim),
            k=normal(rows, self.kv_heads, self.head_dim),
            v=normal(rows, self.kv_heads, self.value_dim),
            causal=self.causal,
            window_left=self.window_left,
            softcap=self.softcap,
            cu_seqlens=(0, *itertools.accumulate(self.lengths)) if ragged else (),
            dout=normal(rows, self.heads, self.value_dim) if self.backward else None,
        )


def grid_cell(d: int, causal: bool, n: int, dv: int | None = None) -> Cell:
    name = f"d{d}{f'/{dv}' if dv else ''} {'causal' if causal else 'full'} n{n}"
    return Cell(name, (n,) * (TOKENS // n), causal, d, dv or d, WIDTH // d, WIDTH // d)


def ragged_cell() -> Cell:
    draw = random.Random(0)
    lengths = tuple(round(16 * (8192 / 16) ** draw.random()) for _ in range(64))
    return Cell("ragged", lengths, True, 128, 128, heads=32, kv_heads=8)


GRID = [
    grid_cell(*key) for key in itertools.product((64, 128, 256), (False, True), (1024, 4096, 16384))
]
FULL_CAUSAL = grid_cell(128, True, 16384)
WINDOW = dataclasses.replace(FULL_CAUSAL, name="window", window_left=1024)
SOFTCAP = dataclasses.replace(FULL_CAUSAL, name="softcap", softcap=30)
RAGGED = ragged_cell()
OTHER_DIMS = [
    grid_cell(d, causal, 4096, dv)
    for d, dv in ((96, None), (192, 128), (192, None))
    for causal in (False, True)
]
DECODE = [
    Cell(f"decode {batch} x {n}", (n,) * batch, False, 128, 128, heads=32, kv_heads=8, decode=True)
    for batch, n in ((1, 8192), (1, 131072), (16, 8192), (64, 4096), (256, 1024))
]
BACKWARD_GRID = [
    dataclasses.replace(cell, name=f"back {cell.name}", backward=True) for cell in GRID
]
CELLS = [*GRID, *OTHER_DIMS, RAGGED, WINDOW, SOFTCAP, *DECODE, *BACKWARD_GRID]


def exact_samples(cell: Cell, x: Inputs) -> Iterator[tuple[torch.Tensor, int, torch.Tensor]]:
    """Yields (tokens, head, float64 output) for rows of the first, longest and last sequences."""
    q, k, v = (tensor.flatten(0, -3) for tensor in (x.q, x.k, x.v))
    longest = cell.lengths.index(max(cell.lengths))
    for sequence, head in ((0, 0), (longest, cell.heads // 2), (-1, cell.heads - 1)):
        begin, n = sum(cell.lengths[:sequence]), cell.lengths[sequence]
        rows = torch.linspace(0, n - 1, 300, device="cuda").long()
        tokens = torch.full_like(rows, sequence) if cell.decode else begin + rows
        keys = (slice(begin, begin + n), head // (cell.heads // cell.kv_heads))
        scores = q[tokens, head].double() @ k[keys].double().T / math.sqrt(cell.head_dim)
        if cell.softcap:
            scores = cell.softcap * (scores / cell.softcap).tanh()
        behind = rows[:, None] - torch.arange(n, device="cuda")
        if cell.causal:
            scores[behind < 0] = -math.inf
        if cell.window_left >= 0:
            scores[behind > cell.window_left] = -math.inf
        yield tokens, head, scores.softmax(-1) @ v[keys].double()


def exact_gradients(cell: Cell, x: Inputs) -> tuple[torch.Tensor, ...]:
    """dq, dk and dv in float64, for the last head of the last sequence of a cell of the grid."""
    assert x.dout is not None
    q, k, v = (tensor[-1, :, -1].double().requires_grad_() for tensor in (x.q, x.k, x.v))
    scores = q @ k.T / math.sqrt(cell.head_dim)
    if cell.causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    out = scores.softmax(-1) @ v
    return tuple(torch.autograd.grad(out, (q, k, v), x.dout[-1, :, -1].double()))


def checker(cell: Cell, x: Inputs) -> Callable[[str, tuple[torch.Tensor, ...]], None]:
    """Returns a function that exits unless an implementation's results are right."""
    gradients = exact_gradients(cell, x) if cell.backward else ()
    samples = [] if cell.backward else list(exact_samples(cell, x))

    def check(name: str, results: tuple[torch.Tensor, ...]) -> None:
        if not all(result.isfinite().all() for result in results):
            sys.exit(f"{name} on {cell.name}: the output is not finite")
        pairs = [
            (results[0].flatten(0, -3)[tokens, head], exact) for tokens, head, exact in samples
        ]
        pairs += [(results[n][-1, :, -1], exact) for n, exact in enumerate(gradients)]
        for got, exact in pairs:
            error = float((got - exact).norm() / exact.norm())
            if error > torch.finfo(got.dtype).eps:
                sys.exit(f"{name} on {cell.name}: the output is wrong, by {error:.2g} of its norm")

    return check
