"""The workloads of gpu.py."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Literal

import torch

from attnd_kernels import Forks
from gpu_peers import BLOCK_SIZE, Inputs

TOKENS = 16384
WIDTH = 2048  # heads * d
PAGE_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class Cell:
    """A Cell is one workload. It has one sequence for each number of keys in `lengths`."""

    name: str
    lengths: tuple[int, ...]
    causal: bool
    head_dim: int
    value_dim: int
    heads: int
    kv_heads: int
    queries: int = 0  # Each sequence ends with this many queries. 0 stands for one at each key.
    window_left: int = -1
    softcap: float = 0
    dropout: float = 0
    q_gain: float = 1  # This multiplies q, and so the spread of the scores.
    bias: Callable[["Cell"], torch.Tensor] | None = None
    mask: Callable[["Cell"], torch.Tensor] | None = None
    shared_keys: int = 0  # The sequences are forks of one cache with this many keys.
    backward: bool = False
    fp8: Literal["pages", "request"] | None = None
    patterns: Callable[["Cell"], dict[str, torch.Tensor]] | None = None
    latent: bool = False  # v is the first columns of k.

    def flops(self) -> float:
        """Returns the FLOPs of the scores that the causal flag and the window leave visible."""

        def pairs(n: int) -> float:
            q_len = self.queries or n
            hidden = max(0, n - self.window_left) if self.window_left >= 0 else 0
            return q_len * n - (q_len**2 + hidden**2) / 2 * self.causal

        d, dv = self.head_dim, self.value_dim
        depth = 3 * d + 2 * dv if self.backward else d + dv
        return 2 * depth * self.heads * sum(map(pairs, self.lengths))

    def bytes(self) -> int:
        """Returns the size of q, k, v and out together."""
        rows = sum((self.queries or n) * self.heads + n * self.kv_heads for n in self.lengths)
        return 2 * rows * (self.head_dim + self.value_dim)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        ragged = len(set(self.lengths)) > 1 and not self.shared_keys
        batch, longest = len(self.lengths), max(self.lengths)
        if self.shared_keys:
            longest = math.ceil(longest / PAGE_TOKENS) * PAGE_TOKENS
        keys = (sum(self.lengths),) if ragged else (batch, longest)
        rows = (batch, self.queries) if self.queries else keys

        def normal(rows: tuple[int, ...], heads: int, dim: int) -> torch.Tensor:
            x = torch.randn(*rows, heads, dim, dtype=dtype, device="cuda")
            return x.to(torch.float8_e4m3fn).to(dtype) if self.fp8 else x

        k = normal(keys, self.kv_heads, self.head_dim)
        dv = self.value_dim
        return Inputs(
            q=normal(rows, self.heads, self.head_dim).mul_(self.q_gain),
            k=k,
            v=k[..., :dv] if self.latent else normal(keys, self.kv_heads, dv),
            causal=self.causal,
            window_left=self.window_left,
            softcap=self.softcap,
            dropout=self.dropout,
            cu_seqlens=(0, *itertools.accumulate(self.lengths)) if ragged else (),
            bias=self.bias(self).to(dtype) if self.bias else None,
            mask=self.mask(self) if self.mask else None,
            forks=Forks(self.shared_keys, self.lengths) if self.shared_keys else None,
            dout=normal(rows, self.heads, self.value_dim) if self.backward else None,
            fp8=self.fp8,
            patterns=self.patterns(self) if self.patterns else {},
        )


def shape_cell(
    name: str, batch: int, queries: int, keys: int, heads: int, kv_heads: int, d: int
) -> Cell:
    return Cell(name, (keys,) * batch, False, d, d, heads, kv_heads, queries)


def grid_cell(d: int, causal: bool, n: int, dv: int | None = None) -> Cell:
    name = f"d{d}{f'/{dv}' if dv else ''} {'causal' if causal else 'full'} n{n}"
    return Cell(name, (n,) * (TOKENS // n), causal, d, dv or d, WIDTH // d, WIDTH // d)


def ragged_cell() -> Cell:
    draw = random.Random(0)
    lengths = tuple(round(16 * (8192 / 16) ** draw.random()) for _ in range(64))
    return Cell("ragged", lengths, True, 128, 128, heads=32, kv_heads=8)


def forks_cell(name: str, shared_keys: int, tails: list[int]) -> Cell:
    lengths = tuple(shared_keys + tail for tail in tails)
    return Cell(name, lengths, False, 128, 128, 32, 8, queries=1, shared_keys=shared_keys)


def latent_cell(kind: str, batch: int, queries: int, keys: int, heads: int) -> Cell:
    name = f"latent {kind} {batch} x {queries}, {keys}, h{heads}"
    return Cell(name, (keys,) * batch, queries > 1, 576, 512, heads, 1, queries, latent=True)


def padding_mask(cell: Cell) -> torch.Tensor:
    """Returns a mask that shows each sequence between an eighth of its keys and all but one."""
    n = cell.lengths[0]
    lengths = torch.randint(n // 8, n, (len(cell.lengths), 1, 1, 1), device="cuda")
    return torch.arange(n, device="cuda") < lengths


def tenth_of_blocks(cell: Cell) -> dict[str, torch.Tensor]:
    """Returns a block mask that shows the diagonal and a random tenth of the blocks."""
    count = cell.lengths[0] // BLOCK_SIZE
    return {"block_mask": (torch.rand(count, count, device="cuda") < 0.1).fill_diagonal_(True)}


def block_mask(cell: Cell) -> torch.Tensor:
    """Returns the same pattern as a dense mask."""
    blocks = tenth_of_blocks(cell)["block_mask"]
    return blocks.repeat_interleave(BLOCK_SIZE, 0).repeat_interleave(BLOCK_SIZE, 1)


def packed_documents(cell: Cell) -> dict[str, torch.Tensor]:
    """Returns the key ranges of causal documents of 2,000 tokens each."""
    rows = torch.arange(cell.lengths[0], dtype=torch.int32, device="cuda")
    ranges = torch.stack([rows // 2000 * 2000, rows + 1], dim=-1)
    return {"key_ranges": ranges.repeat(len(cell.lengths), 1, 1)}


def top_keys(cell: Cell) -> dict[str, torch.Tensor]:
    """Returns 2,048 different keys for each query and KV head, in no order."""
    shape = (len(cell.lengths), cell.queries, cell.kv_heads, cell.lengths[0])
    return {"key_indices": torch.rand(shape, device="cuda").topk(2048).indices.int()}


def head_bias(cell: Cell) -> torch.Tensor:
    return torch.randn(1, cell.heads, cell.lengths[0], cell.lengths[0], device="cuda")


def random_cells(seed: int) -> Iterator[Cell]:
    """Yields forward shapes without end. A third have as many queries as keys."""
    draw = random.Random(seed)

    def log_uniform(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    while True:
        batch, queries, keys = log_uniform(1, 256), log_uniform(1, 16384), log_uniform(16, 131072)
        kv_heads, ratio = log_uniform(1, 32), draw.choice((1, 1, 2, 3, 4, 7, 8, 16, 64))
        d, causal = draw.choice((32, 64, 64, 80, 96, 128, 128, 192, 256)), draw.random() < 0.5
        if draw.random() < 1 / 3:
            queries = keys
        if 4 <= kv_heads * ratio <= 128 and not (causal and queries > keys):
            name = f"{batch}x{queries}x{keys} h{kv_heads * ratio}/{kv_heads} d{d}"
            cell = shape_cell(name, batch, queries, keys, kv_heads * ratio, kv_heads, d)
            yield dataclasses.replace(cell, name=name + " causal" * causal, causal=causal)


GRID = [
    grid_cell(*key) for key in itertools.product((64, 128, 256), (False, True), (1024, 4096, 16384))
]
OTHER_DIMS = [
    grid_cell(d, causal, 4096, dv)
    for d, dv in ((96, None), (192, 128), (192, None))
    for causal in (False, True)
]
RAGGED = ragged_cell()
DECODE = [
    shape_cell(f"decode {batch} x {n}", batch, 1, n, 32, 8, 128)
    for batch, n in ((1, 8192), (1, 131072), (16, 8192), (64, 4096), (256, 1024))
]
EXTEND = [
    shape_cell(f"extend {batch} x {queries}, {n}", batch, queries, n, 32, 8, 128)
    for batch, queries, n in (
        *((1, queries, 32768) for queries in (4, 16, 17, 64, 256)),
        *((1, queries, 131072) for queries in (64, 512)),
        *((batch, queries, 8192) for batch, queries in ((32, 8), (16, 32), (8, 128))),
    )
]
MODELS = [
    shape_cell("model ViT-B", 256, 197, 197, 12, 12, 64),
    shape_cell("model BERT-base", 64, 128, 128, 12, 12, 64),
    shape_cell("model MiniLM", 256, 64, 64, 12, 12, 32),
    shape_cell("model SigLIP", 32, 729, 729, 16, 16, 72),
    shape_cell("model SDXL cross", 8, 4096, 77, 10, 10, 64),
    shape_cell("model Flux", 1, 4608, 4608, 24, 24, 128),
    *(Cell(f"model Llama-8B {n}", (n,), True, 128, 128, 32, 8) for n in (512, 2048)),
    shape_cell("model Llama-70B", 32, 1, 8192, 64, 8, 128),
    shape_cell("model gpt-oss", 32, 1, 8192, 64, 8, 64),
    shape_cell("model Gemma", 32, 1, 8192, 16, 8, 256),
    shape_cell("model one KV head", 8, 1, 32768, 64, 1, 128),
]
PEAKED = [
    dataclasses.replace(grid_cell(d, False, 4096), name=f"peaked d{d} x{gain}", q_gain=gain)
    for gain in (16, 64)
    for d in (64, 128)
]
LATENT_DECODE = [
    latent_cell("decode", *shape)
    for shape in ((64, 1, 8192, 16), (64, 1, 8192, 128), (64, 2, 8192, 128), (1, 1, 131072, 128))
]
LATENT_PROMPTS = [
    latent_cell("extend", 4, 64, 32768, 16),
    latent_cell("prefill", 1, 4096, 4096, 16),
]
WIDE = grid_cell(512, True, 4096)
ONE_FORK = forks_cell("forks 1", 32768, [1])
FORKS = [
    forks_cell("forks 64", 32768, [1] * 64),
    forks_cell("forks 64, unequal", 32768, list(range(1, 256, 4))),
]

FULL_CAUSAL = grid_cell(128, True, 16384)
WINDOW = dataclasses.replace(FULL_CAUSAL, name="window", window_left=1024)
SOFTCAP = dataclasses.replace(FULL_CAUSAL, name="softcap", softcap=30)
SOFTCAP_REACHED = dataclasses.replace(SOFTCAP, name="softcap x16", q_gain=16)
UNMASKED = shape_cell("mask none", 64, 512, 512, 12, 12, 64)
PADDING = dataclasses.replace(UNMASKED, name="mask padding", mask=padding_mask)
BIAS = dataclasses.replace(UNMASKED, name="mask bias", bias=head_bias)
BLOCKS = dataclasses.replace(grid_cell(128, False, 16384), name="mask blocks", mask=block_mask)
SPARSE_BLOCKS = dataclasses.replace(
    BLOCKS, name="sparse blocks", mask=None, patterns=tenth_of_blocks
)
SPARSE_RANGES = dataclasses.replace(SPARSE_BLOCKS, name="sparse ranges", patterns=packed_documents)
SPARSE_INDICES = dataclasses.replace(
    shape_cell("sparse indices", 64, 1, 131072, 32, 8, 128), patterns=top_keys
)
AS_MANY_KEYS = shape_cell("sparse none, 2048 keys", 64, 1, 2048, 32, 8, 128)


def backward(cell: Cell) -> Cell:
    return dataclasses.replace(cell, name=f"back {cell.name}", backward=True)


BACKWARD_GRID = [backward(cell) for cell in GRID]
BACKWARD_OTHER_DIMS = [backward(cell) for cell in OTHER_DIMS if cell.head_dim > 128]
FEW_KEYS = [
    backward(cell)
    for cell in (
        shape_cell("few keys, cross", 1, 4096, 77, 10, 10, 64),
        shape_cell("few keys, cross x 8", 8, 4096, 77, 10, 10, 64),
        shape_cell("few keys, video", 1, 32760, 512, 12, 12, 128),
        Cell("few keys, one KV head", (4096,), True, 128, 128, 32, 1),
        Cell("few keys, two KV heads", (4096,), True, 256, 256, 16, 2),
    )
]
DROPOUT = [
    dataclasses.replace(cell, name=f"dropout {cell.name}", dropout=0.1)
    for cell in GRID
    if cell.head_dim <= 128
]
FP8_DECODE, FP8_EXTEND = (
    [dataclasses.replace(cell, name=f"fp8 {cell.name}", fp8="pages") for cell in some]
    for some in (DECODE[1:], EXTEND)
)
FP8_GRID = [
    dataclasses.replace(cell, name=f"fp8 {cell.name}", fp8="request")
    for cell in GRID
    if cell.head_dim >= 128 and cell.lengths[0] >= 4096
]
CELLS = [
    *(*GRID, *OTHER_DIMS, RAGGED, *DECODE, *EXTEND, *MODELS, *PEAKED, ONE_FORK, *FORKS),
    *(*LATENT_DECODE, *LATENT_PROMPTS, WIDE),
    *(WINDOW, SOFTCAP, SOFTCAP_REACHED, UNMASKED, PADDING, BIAS, BLOCKS),
    *(*BACKWARD_GRID, *BACKWARD_OTHER_DIMS, *FEW_KEYS, backward(PADDING), backward(BLOCKS)),
    *(SPARSE_BLOCKS, SPARSE_RANGES, backward(SPARSE_BLOCKS), backward(SPARSE_RANGES)),
    *(SPARSE_INDICES, AS_MANY_KEYS),
    *(*DROPOUT, *map(backward, DROPOUT)),
    *(*FP8_DECODE, *FP8_EXTEND, *FP8_GRID),
]
