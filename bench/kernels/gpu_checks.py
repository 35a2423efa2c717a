"""Checks an implementation's results on a cell of gpu.py against float64."""

import math
from collections.abc import Callable, Iterator

import torch

from gpu_cells import Cell
from gpu_peers import Inputs

SAMPLED_ROWS = 100


def dropout_factors(
    cell: Cell, sequence: int, head: int, rows: torch.Tensor
) -> torch.Tensor | float:
    """Returns what attnd multiplies some rows of a square cell's weights by; see options.proto."""
    if not cell.dropout:
        return 1.0

    def mix(x: int) -> int:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def codes(x: torch.Tensor) -> torch.Tensor:  # Products wrap, which keeps their low bits right.
        x = x % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return (x ^ x >> 16) | 1

    high, low = divmod(mix((mix(0x9E3779B97F4A7C15) + (sequence << 32) + head) % 2**64), 2**32)
    keys = torch.arange(cell.lengths[sequence], device=rows.device)
    products = codes(low + rows)[:, None] * codes(high + keys) % 2**32
    return (products > int(cell.dropout * 2**32)).double() / (1 - cell.dropout)


def exact_samples(cell: Cell, x: Inputs) -> Iterator[tuple[torch.Tensor, int, torch.Tensor]]:
    """Yields (tokens, head, float64 output) for rows of the first, longest and last sequences."""
    q, k, v = (tensor.flatten(0, -3) for tensor in (x.q, x.k, x.v))
    count, longest = len(cell.lengths), cell.lengths.index(max(cell.lengths))
    for sequence, head in ((0, 0), (longest, cell.heads // 2), (count - 1, cell.heads - 1)):
        n = cell.lengths[sequence]
        q_len = cell.queries or n
        first_key = x.cu_seqlens[sequence] if x.cu_seqlens else sequence * x.k.shape[1]
        rows = torch.linspace(0, q_len - 1, SAMPLED_ROWS, device="cuda").long()
        tokens = (sequence * q_len if cell.queries else first_key) + rows
        positions = torch.arange(n, device="cuda")
        own = positions >= (x.forks.shared_keys if x.forks else 0)
        keys = (positions + own * first_key, head // (cell.heads // cell.kv_heads))
        scores = q[tokens, head].double() @ k[keys].double().T / math.sqrt(cell.head_dim)
        if cell.softcap:
            scores = cell.softcap * (scores / cell.softcap).tanh()
        full_shape = (count, cell.heads, q_len, n)
        if x.bias is not None:
            scores += x.bias.expand(full_shape)[sequence, head, rows]
        if x.mask is not None:
            scores[~x.mask.expand(full_shape)[sequence, head, rows]] = -math.inf
        if "key_indices" in x.patterns:  # No cell lists a key twice.
            listed = x.patterns["key_indices"][sequence, rows, keys[1]].long()
            scores += torch.full_like(scores, -math.inf).scatter_(1, listed, 0)
        elif x.patterns:
            scores[~x.shows(sequence, rows[:, None], positions)] = -math.inf
        behind = rows[:, None] + n - q_len - positions
        if cell.causal:
            scores[behind < 0] = -math.inf
        if cell.window_left >= 0:
            scores[behind > cell.window_left] = -math.inf
        weights = scores.softmax(-1) * dropout_factors(cell, sequence, head, rows)
        yield tokens, head, weights @ v[keys].double()


def exact_gradients(cell: Cell, x: Inputs) -> tuple[torch.Tensor, ...]:
    """Returns dq, dk and dv in float64, for the last head and KV head of the last sequence."""
    heads = range(cell.heads - cell.heads // cell.kv_heads, cell.heads)
    dq, dk, dv = zip(*(head_gradients(cell, x, head) for head in heads), strict=True)
    return dq[-1], torch.stack(dk).sum(0), torch.stack(dv).sum(0)


def head_gradients(cell: Cell, x: Inputs, head: int) -> tuple[torch.Tensor, ...]:
    """Returns one head's share of exact_gradients(). A causal cell must be square."""
    assert x.dout is not None
    q = x.q[-1, :, head].double().requires_grad_()
    k, v = (tensor[-1, :, -1].double().requires_grad_() for tensor in (x.k, x.v))
    scores = q @ k.T / math.sqrt(cell.head_dim)
    if x.mask is not None:
        visible = x.mask.expand(len(x.q), cell.heads, -1, -1)[-1, head]
        scores = scores.masked_fill(~visible, -math.inf)
    if cell.causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    rows = torch.arange(len(q), device=q.device)
    if x.patterns:
        scores = scores.masked_fill(~x.shows(-1, rows[:, None], rows), -math.inf)
    out = (scores.softmax(-1) * dropout_factors(cell, len(x.q) - 1, head, rows)) @ v
    return tuple(torch.autograd.grad(out, (q, k, v), x.dout[-1, :, head].double()))


def checker(cell: Cell, x: Inputs) -> Callable[[str, tuple[torch.Tensor, ...], bool], None]:
    """Returns a function that raises unless an implementation's results are right."""
    gradients = exact_gradients(cell, x) if cell.backward else ()
    samples = [] if cell.backward else list(exact_samples(cell, x))

    def check(name: str, results: tuple[torch.Tensor, ...], is_ours: bool) -> None:
        if not all(result.isfinite().all() for result in results):
            raise RuntimeError(f"{name} on {cell.name}: the output is not finite")
        if cell.dropout and not is_ours:  # A peer drops other weights.
            return
        pairs = [
            (results[0].flatten(0, -3)[tokens, head], exact) for tokens, head, exact in samples
        ]
        pairs += [(results[n][-1, :, -1], exact) for n, exact in enumerate(gradients)]
        for got, exact in pairs:
            error = float((got - exact).norm() / exact.norm())
            # A peer rounds the weights of an FP8 request to FP8.
            rounded_to = torch.float8_e4m3fn if cell.fp8 and not is_ours else got.dtype
            if error > torch.finfo(rounded_to).eps:
                raise RuntimeError(f"{name} on {cell.name}: wrong by {error:.2g} of the norm")

    return check
