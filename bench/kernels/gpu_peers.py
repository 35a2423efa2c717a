"""The attention implementations that gpu.py compares, behind one signature."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attnd_kernels

Run = Callable[[], tuple[torch.Tensor, ...]]  # A Run returns (out,), or (dq, dk, dv).
Forward = Callable[[], torch.Tensor]
BLOCK_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Inputs holds the tensors and the options of one cell.

    The tensors are [batch, length, heads, dim], or [tokens, heads, dim] if cu_seqlens is given.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool
    window_left: int = -1
    softcap: float = 0
    dropout: float = 0
    cu_seqlens: tuple[int, ...] = ()
    bias: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    forks: attnd_kernels.Forks | None = None
    dout: torch.Tensor | None = None  # If this is set, the backward pass is timed.
    # This says what attnd and FA3 take in FP8. The tensors then hold values that FP8 has.
    fp8: Literal["pages", "request"] | None = None
    patterns: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)

    @property
    def plain(self) -> bool:
        """Returns whether every FlashAttention can compute these inputs."""
        extras = self.bias is not None or self.mask is not None or self.forks or self.softcap
        return not extras and not self.patterns and not self.dropout and self.window_left < 0

    def options(self) -> dict[str, Any]:
        """Returns the options of attnd's calls."""
        options: dict[str, Any] = dict(causal=self.causal, window=(self.window_left, -1))
        options |= dict(softcap=self.softcap, dropout=self.dropout, seed=0, **self.patterns)
        options |= {name: x for name in ("bias", "mask") if (x := getattr(self, name)) is not None}
        if self.cu_seqlens:
            options |= dict(cu_seqlens_q=self.cu_seqlens, cu_seqlens_k=self.cu_seqlens)
        return options

    def shows(self, sequence: Any, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """Returns whether the key ranges, or the block mask of all heads, show keys to rows."""
        if "block_mask" in self.patterns:
            return self.patterns["block_mask"][row // BLOCK_SIZE, key // BLOCK_SIZE]
        ranges = self.patterns["key_ranges"]
        return (ranges[sequence, row, 0] <= key) & (key < ranges[sequence, row, 1])

    def varlen_arguments(self) -> tuple[Any, ...]:
        """Returns q, k, v, both cu_seqlens and both longest lengths, for the FlashAttentions."""
        ends = torch.tensor(self.cu_seqlens, dtype=torch.int32, device=self.q.device)
        longest = max(end - begin for begin, end in itertools.pairwise(self.cu_seqlens))
        return self.q, self.k, self.v, ends, ends, longest, longest


def _ours(backend: str, x: Inputs, paged: bool = False, **options: Any) -> Run:
    return attnd_kernels.prepare(
        x.q,
        x.k,
        x.v,
        backend=backend,
        forks=x.forks,
        dout=x.dout,
        paged=paged or x.forks is not None or x.fp8 == "pages",
        fp8=x.fp8 is not None,
        **x.options(),
        **options,
    )


def _local(x: Inputs) -> Run | None:
    """Returns attnd.Local's run. Unlike the rows above, it allocates its results in each call."""
    if x.forks or x.fp8 or "key_indices" in x.patterns:  # With indices, it waits for the GPU.
        return None
    local, options = attnd_kernels.local(), x.options()
    if x.dout is None:
        return lambda: (local.attention(x.q, x.k, x.v, **options).out,)
    result = local.attention(x.q, x.k, x.v, **options)
    tensors = x.dout, x.q, x.k, x.v, result.out, result.lse

    def run() -> tuple[torch.Tensor, ...]:
        gradients = local.attention_backward(*tensors, **options)
        return gradients.dq, gradients.dk, gradients.dv

    return run


def _paged(x: Inputs) -> Run | None:
    if x.cu_seqlens or x.k.shape[1] % 64 or x.dout is not None or x.fp8 == "request":
        return None
    if not x.plain and "key_indices" not in x.patterns:
        return None
    return _ours("cuda", dataclasses.replace(x, fp8=None), paged=True)


def _any_order(x: Inputs) -> Run | None:
    return None if x.dout is None else _ours("cuda", x, deterministic=False)


def _peer(make: Callable[[Inputs], Forward | None], x: Inputs) -> Run | None:
    """Returns a peer's run. Its backward pass is what autograd runs for its forward pass."""
    if x.fp8 and (x.fp8, make) != ("request", _fa3):
        return None
    if x.dout is None:
        forward = make(x)
        return forward and (lambda: (forward(),))
    q, k, v = (tensor.detach().requires_grad_() for tensor in (x.q, x.k, x.v))
    if (traced := make(dataclasses.replace(x, q=q, k=k, v=v))) is None:
        return None
    out = functools.cache(traced)
    return lambda: torch.autograd.grad(out(), (q, k, v), x.dout, retain_graph=True)


def _pytorch(backend: SDPBackend | None, x: Inputs) -> Forward | None:
    """Returns PyTorch's attention on `backend`. Without a backend, PyTorch chooses one."""
    # Its causal flag aligns the first query with the first key, and not the last with the last.
    causal = x.causal and x.q.shape[1] > 1
    if x.cu_seqlens or x.window_left >= 0 or x.softcap or x.forks or x.patterns:
        return None
    if causal and x.q.shape[1] != x.k.shape[1]:
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))
    grouped = q.shape[1] != k.shape[1]
    mask = x.bias if x.mask is None else x.mask

    def run() -> torch.Tensor:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            out = scaled_dot_product_attention(
                q, k, v, mask, x.dropout, is_causal=causal, enable_gqa=grouped
            )
        return out.transpose(1, 2)

    return run


def _pytorch_choosing(x: Inputs) -> Forward | None:
    """Returns PyTorch's own choice, for the inputs that no FlashAttention takes."""
    # Over grouped wide heads, it would copy K and V for each query head.
    wide = x.q.shape[-1] > 256 and x.q.shape[-2] == x.k.shape[-2]
    return _pytorch(None, x) if wide or x.bias is not None or x.mask is not None else None


def _fa2(x: Inputs) -> Forward | None:
    if not dataclasses.replace(x, dropout=0).plain:
        return None
    if x.dout is not None:
        return _pytorch(SDPBackend.FLASH_ATTENTION, x)
    dense = (x.q, x.k, x.v, None, None, x.q.shape[1], x.k.shape[1])
    # The last argument asks for no debug mask.
    arguments = (*(x.varlen_arguments() if x.cu_seqlens else dense), x.dropout, x.causal, False)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]


def _flex(x: Inputs) -> Forward | None:
    """Returns FlexAttention, for one mask or pattern over all sequences and heads.

    Its lists of blocks are made before the timing.
    """
    mask = x.mask
    has_pattern = x.patterns and "key_indices" not in x.patterns
    if not (has_pattern or (mask is not None and mask.ndim == 2)) or x.dout is not None:
        return None

    def shows(_batch: Any, _head: Any, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return x.shows(0, row, key) if mask is None else mask[row, key]

    blocks = create_block_mask(shows, None, None, x.q.shape[1], x.k.shape[1], device=x.q.device)
    q, k, v = (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))
    compiled = torch.compile(flex_attention)
    return lambda: compiled(q, k, v, block_mask=blocks).transpose(1, 2)


def _fa3(x: Inputs) -> Forward | None:
    try:
        fa3 = importlib.import_module("flash_attn_interface")
    except ImportError:
        return None
    if not x.plain:
        return None
    if x.cu_seqlens:
        return functools.partial(fa3.flash_attn_varlen_func, *x.varlen_arguments(), causal=x.causal)
    if x.fp8:  # Its cells fill the GPU without splits.
        qkv = [tensor.to(torch.float8_e4m3fn) for tensor in (x.q, x.k, x.v)]
        return functools.partial(fa3.flash_attn_func, *qkv, causal=x.causal, num_splits=1)
    # With num_splits 0 it chooses for itself, as it does whether to pack the heads.
    run = functools.partial(fa3.flash_attn_func, causal=x.causal, num_splits=0)
    if attnd_kernels.lies_in(x.v, x.k):
        # Its score is q.k + qv.v, so its q and k are the columns that v lacks.
        dv = x.v.shape[-1]
        rest = (x.q[..., dv:], x.k[..., dv:])
        return functools.partial(run, *rest, x.v, qv=x.q[..., :dv], pack_gqa=True)
    return functools.partial(run, x.q, x.k, x.v)


def _materialized(x: Inputs) -> Forward | None:
    if x.causal or x.q.shape != x.k.shape or x.dout is not None or not x.plain:
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))
    scale = q.shape[-1] ** -0.5
    return lambda: ((q * scale @ k.mT).softmax(-1) @ v).transpose(1, 2)


# Each gives None where it is not installed, or is not measured on such inputs.
IMPLEMENTATIONS: dict[str, Callable[[Inputs], Run | None]] = {
    "attnd": functools.partial(_ours, "cuda"),
    "local": _local,
    "paged": _paged,
    "any_order": _any_order,
    "fa3": functools.partial(_peer, _fa3),
    "cudnn": functools.partial(_peer, functools.partial(_pytorch, SDPBackend.CUDNN_ATTENTION)),
    "portable": functools.partial(_ours, "cuda_portable"),
    "fa2": functools.partial(_peer, _fa2),
    "pytorch": functools.partial(_peer, _pytorch_choosing),
    "flex": functools.partial(_peer, _flex),
    "materialized": functools.partial(_peer, _materialized),
}
