"""Draws dropout's seed, and works out which weights a seed drops, as options.proto says."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from attnd._errors import invalid
from attnd.local._memory import refuse_capture
from attnd.torch import _calls, _library, _vmap


class Dropout(NamedTuple):
    """An operator's keyword `dropout`, and its tensor `seed`. Both are None without dropout."""

    probability: float | None = None
    seed: torch.Tensor | None = None


def draw(name: str, probability: object, q: torch.Tensor) -> Dropout:
    """Takes a seed from the generator of q's device, as PyTorch's own dropout does."""
    number = _calls.real(name, probability)
    if number is None or number == 0:
        return Dropout()
    if q.is_cuda and not _library.is_traced() and type(q) in _library.PLAIN_TYPES:
        refuse_capture(name, str(number), "0: each replay would drop the same weights")
        return Dropout(number, torch.tensor(next_seed(q.device), device="cpu"))
    try:
        return Dropout(number, torch.randint(2**62, (), dtype=torch.int64, device=q.device))
    except RuntimeError as error:
        if "randomness" not in str(error):
            raise
        expected = "0, or a vmap whose randomness is 'same' or 'different'"
        raise invalid(name, number, expected) from None


def next_seed(device: torch.device) -> int:
    """Advances a GPU's generator on the host, so that nobody has to wait for the seed."""
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # It must stay a multiple of 4.
    return _scramble64((_scramble64(generator.initial_seed()) + offset) % 2**64) >> 2


def signs(
    dropout: Dropout,
    q: torch.Tensor,
    q_len: int,
    kv_len: int,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """Returns [batch, heads, q_len, kv_len]: -1 for a weight that is dropped, and else 1.

    The last query of each sequence stands at its last key. Without dropout, this returns None.
    """
    if dropout.seed is None:
        return None
    tensors = q.detach(), dropout.seed, cu_seqlens_q, cu_seqlens_k
    results: list[torch.Tensor] = _SIGNS(
        *tensors, dropout=dropout.probability, q_len=q_len, kv_len=kv_len
    )
    return results[0]


def _scramble64(x: int) -> int:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _codes(start: int, count: int) -> NDArray[np.uint32]:
    x = (np.arange(count, dtype=np.int64) + start % 2**32).astype(np.uint32)
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return (x ^ x >> np.uint32(16)) | np.uint32(1)


def _signs(
    q: torch.Tensor,
    seed: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    *,
    dropout: float,
    q_len: int,
    kv_len: int,
) -> list[torch.Tensor]:
    shifts = [kv_len - q_len] * len(q)
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        lengths = cu_seqlens_q.diff().cpu(), cu_seqlens_k.diff().cpu()
        for name, most, each in zip("qk", (q_len, kv_len), lengths, strict=True):
            if (each > most).any():
                raise invalid(f"max_seqlen_{name}", most, f"at least {int(each.max())}")
        shifts = (lengths[1] - lengths[0]).tolist()
    heads = q.shape[-2]
    threshold = np.uint32(min(int(dropout * 2**32), 2**32 - 1))
    scrambled = _scramble64((int(seed) + 0x9E3779B97F4A7C15) % 2**64)
    kept = np.empty((len(shifts), heads, q_len, kv_len), bool)
    for (sequence, shift), head in itertools.product(enumerate(shifts), range(heads)):
        starts = _scramble64((scrambled + (sequence << 32) + head) % 2**64)
        products = np.outer(_codes(starts + shift, q_len), _codes(starts >> 32, kv_len))
        kept[sequence, head] = products > threshold
    return [torch.from_numpy(kept).to(q) * 2 - 1]


def _signs_shape(
    q: torch.Tensor,
    seed: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    **keywords: Any,
) -> list[torch.Tensor]:
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    return [q.new_empty((batch, q.shape[-2], keywords["q_len"], keywords["kv_len"]))]


_SIGNS = _library.define(
    "dropout_signs",
    "(Tensor q, Tensor seed, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, *, float dropout, "
    "SymInt q_len, SymInt kv_len) -> Tensor[]",
    _signs,
    _signs_shape,
)
_vmap.register(_SIGNS, _signs_shape)
