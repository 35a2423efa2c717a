"""The attention implementations that bench/kernels.py compares, behind one signature."""

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnd_kernels

Run = Callable[[], tuple[torch.Tensor, ...]]  # Gives (out,), or (dq, dk, dv).
Forward = Callable[[], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """[batch, length, heads, dim] tensors, or [tokens, heads, dim] where cu_seqlens is given."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool
    window_left: int = -1
    softcap: float = 0
    cu_seqlens: tuple[int, ...] = ()
    dout: torch.Tensor | None = None  # Asks for the backward pass.

    def varlen_arguments(self) -> tuple[Any, ...]:
        """q, k, v, both cu_seqlens and both longest lengths, as the FlashAttentions take them."""
        ends = torch.tensor(self.cu_seqlens, dtype=torch.int32, device=self.q.device)
        longest = max(end - begin for begin, end in itertools.pairwise(self.cu_seqlens))
        return self.q, self.k, self.v, ends, ends, longest, longest


def _ours(backend: str, x: Inputs, **options: Any) -> Run:
    return attnd_kernels.prepare(
        x.q,
        x.k,
        x.v,
        backend=backend,
        causal=x.causal,
        window_left=x.window_left,
        softcap=x.softcap,
        cu_seqlens=x.cu_seqlens,
        dout=x.dout,
        **options,
    )


def _paged(x: Inputs) -> Run | None:
    if x.cu_seqlens or x.q.shape[-1] != 128 or x.dout is not None:
        return None
    return _ours("cuda", x, paged=True)


def _any_order(x: Inputs) -> Run | None:
    return None if x.dout is None else _ours("cuda", x, deterministic=False)


def _peer(make: Callable[[Inputs], Forward | None], x: Inputs) -> Run | None:
    """A peer's backward pass is what autograd runs for it."""
    if x.dout is None:
        forward = make(x)
        return forward and (lambda: (forward(),))
    q, k, v = (tensor.detach().requires_grad_() for tensor in (x.q, x.k, x.v))
    if (traced := make(dataclasses.replace(x, q=q, k=k, v=v))) is None:
        return None
    out = functools.cache(traced)
    return lambda: torch.autograd.grad(out(), (q, k, v), x.dout, retain_graph=True)


def _pytorch(backend: SDPBackend, x: Inputs) -> Forward | None:
    if x.cu_seqlens or x.window_left >= 0 or x.softcap:
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))
    grouped = q.shape[1] != k.shape[1]

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=x.causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    return run


def _fa2(x: Inputs) -> Forward | None:
    if not x.cu_seqlens:
        return _pytorch(SDPBackend.FLASH_ATTENTION, x)
    arguments = (*x.varlen_arguments(), 0.0, x.causal, False)  # No dropout, no debug mask.
    return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]


def _fa3(x: Inputs) -> Forward | None:
    try:
        fa3 = importlib.import_module("flash_attn_interface")
    except ImportError:
        return None
    if x.window_left >= 0 or x.softcap:
        return None
    if x.cu_seqlens:
        return functools.partial(fa3.flash_attn_varlen_func, *x.varlen_arguments(), causal=x.causal)
    decode = {"num_splits": 0, "pack_gqa": True} if x.q.shape[1] == 1 else {}  # 0: its own choice.
    return functools.partial(fa3.flash_attn_func, x.q, x.k, x.v, causal=x.causal, **decode)


def _materialized(x: Inputs) -> Forward | None:
    if x.causal or x.q.shape[-2] != x.k.shape[-2] or x.dout is not None:
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))
    scale = q.shape[-1] ** -0.5
    return lambda: ((q * scale @ k.mT).softmax(-1) @ v).transpose(1, 2)


# Each gives None where it is not installed, or is not measured on such inputs.
IMPLEMENTATIONS: dict[str, Callable[[Inputs], Run | None]] = {
    "attnd": functools.partial(_ours, "cuda"),
    "paged": _paged,
    "any_order": _any_order,
    "fa3": functools.partial(_peer, _fa3),
    "cudnn": functools.partial(_peer, functools.partial(_pytorch, SDPBackend.CUDNN_ATTENTION)),
    "portable": functools.partial(_ours, "cuda_portable"),
    "fa2": functools.partial(_peer, _fa2),
    "materialized": functools.partial(_peer, _materialized),
}
