"""Lets PyTorch's own flash attention run on attnd's kernels, in this process.

torch.nn.attention.activate_flash_attention_impl("attnd") turns it on. It replaces the CUDA kernels
of the operators behind scaled_dot_product_attention's flash backend, and behind varlen_attn.
"""

import functools
import warnings
from typing import Any

import torch
import torch.nn.attention

from attnd import Local
from attnd.local._memory import refuse_capture
from attnd.torch import _calls, _dropout, _flash_operator
from attnd.torch._default_client import chosen_client
from attnd.torch._request import Request

_Tensors = tuple[Any, ...]


def register() -> None:
    """Makes the name known, in the versions of PyTorch that take one. It activates nothing."""
    if hasattr(torch.nn.attention, "register_flash_attention_impl"):
        torch.nn.attention.register_flash_attention_impl("attnd", register_fn=Overrides)


class Overrides:
    """The replaced kernels. They run on the Local that set_client() has, or else on their own."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        chosen = chosen_client()
        local = chosen if isinstance(chosen, Local) else Local()
        self._library = torch.library.Library("aten", "IMPL")
        kernels: dict[str, Any] = {
            "_flash_attention_forward": _forward,
            "_flash_attention_backward": _backward,
            "_scaled_dot_product_flash_attention": _heads_first_forward,
            "_scaled_dot_product_flash_attention_backward": _heads_first_backward,
        }
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of each override.
            for name, kernel in kernels.items():
                self._library.impl(name, functools.partial(kernel, local), dispatch_key)

    def remove(self) -> None:
        self._library._destroy()


def _request(
    tensors: _Tensors,
    ends: _Tensors,
    dropout_p: float,
    is_causal: bool,
    seed: int,
    /,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int | None = None,  # It never changes the bits here.
    **others: Any,
) -> Request:
    for name, value in others.items():
        if value is not None:
            raise _calls.unsupported(name, "one", "None while attnd is PyTorch's flash attention")
    q, k, v = tensors
    return _flash_operator.plan(
        *(q, k, v, alibi_slopes, *(None if x is None or x.numel() == 0 else x for x in ends)),
        stays_on_gpu=True,
        scale=scale,
        causal=is_causal,
        window_left=-1 if window_size_left is None else window_size_left,
        window_right=-1 if window_size_right is None else window_size_right,
        dropout=dropout_p,
        seed=seed,
    )


def _forward(
    local: Local,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_ends: torch.Tensor | None,
    k_ends: torch.Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    **keywords: Any,
) -> _Tensors:
    """Takes [batch, length, heads, d], or [tokens, heads, d] with the ends of the sequences."""
    if return_debug_mask:
        raise _calls.unsupported("return_debug_mask", True, "False: attnd never forms the weights")
    seed = 0
    if dropout_p != 0:
        refuse_capture("dropout_p", str(dropout_p), "0: each replay would drop the same weights")
        seed = _dropout.next_seed(q.device)
    request = _request((q, k, v), (q_ends, k_ends), dropout_p, is_causal, seed, **keywords)
    out, lse = request.forward(local, q, k, v)
    # PyTorch only hands the state on to the backward pass, which reads it only with dropout. On the
    # CPU it is read without a wait. But a compiler's CUDA graph may return only tensors of the GPU.
    if dropout_p != 0:
        state = torch.tensor([seed, 0], dtype=torch.uint64, device="cpu")
    else:
        state = q.new_empty(2, dtype=torch.uint64)
    unused = state.new_empty(())
    return _laid_out_as(q, out), lse.mT.contiguous(), state, unused, q.new_empty(0)


def _backward(
    local: Local,
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    q_ends: torch.Tensor | None,
    k_ends: torch.Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: torch.Tensor,
    unused: torch.Tensor,
    *,
    grad_logsumexp: torch.Tensor | None = None,
    **keywords: Any,
) -> _Tensors:
    seed = state.tolist()[0] if dropout_p != 0 else 0
    request = _request((q, k, v), (q_ends, k_ends), dropout_p, is_causal, seed, **keywords)
    gradients = request.backward(
        local,
        *(dout, out, lse.mT, q, k, v),
        dlse=None if grad_logsumexp is None else grad_logsumexp.mT,
        bias=None,
        deterministic=True,
    )
    return tuple(map(_laid_out_as, (q, k, v), gradients))


def _heads_first_forward(
    local: Local,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    **keywords: Any,
) -> _Tensors:
    """Takes [batch, heads, length, d]."""
    lengths = q.shape[2], k.shape[2]
    qkv = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    others: tuple[Any, ...] = None, None, *lengths, dropout_p, is_causal, return_debug_mask
    out, lse, *rest = _forward(local, *qkv, *others, **keywords)
    return _laid_out_as(q, out.transpose(1, 2)), lse, None, None, *lengths, *rest


def _heads_first_backward(local: Local, *arguments: Any, **keywords: Any) -> _Tensors:
    """Works as _backward() does, with dout, q, k, v and out as [batch, heads, length, d]."""
    tensors = [x.transpose(1, 2) for x in arguments[:5]]
    gradients = _backward(local, *tensors, *arguments[5:], **keywords)
    return tuple(map(_laid_out_as, arguments[1:4], [x.transpose(1, 2) for x in gradients]))


def _laid_out_as(like: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Gives a result the strides of its input, as compiled graphs expect of these operators."""
    if like.shape != result.shape or like.stride() == result.stride():
        return result
    target = torch.empty_like(like)
    axes = zip(target.shape, target.stride(), result.stride(), strict=True)
    return result if all(size == 1 or a == b for size, a, b in axes) else target.copy_(result)
