"""Lets a Cache serve a model that computes attention by hand, as BLOOM does.

Such a model multiplies its queries by K, scales and masks the scores, takes their softmax, and
multiplies that by V. Each result on the way is a stand-in that notes what was done. The last
product runs all of it as one step on the server. Any operator without a rule here raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from attnd.torch import _calls
from attnd.transformers import _operator
from attnd.transformers._band import Band
from attnd.transformers._layer import NO_GRADIENTS
from attnd.transformers._resident import Resident, reads_resident
from attnd.transformers._scoring import Scoring
from attnd.transformers._stand_in import StandIn
from attnd.wire._tensors import unbroadcast

aten = torch.ops.aten


@dataclass(frozen=True)
class _States:
    """K or V."""

    resident: Resident
    transposed: bool = False


@dataclass(frozen=True)
class _Scores:
    """scale * q @ K^T + bias, where visible. Each tensor has four axes."""

    q: torch.Tensor
    key: Resident
    scale: float = 1.0
    bias: torch.Tensor | None = None
    visible: torch.Tensor | None = None


@dataclass(frozen=True)
class _Weights:
    """The softmax of scores."""

    scores: _Scores


class Followed(StandIn):
    """A matrix for each head: [batch, heads, rows, columns], or [batch * heads, rows, columns]."""

    meaning: _States | _Scores | _Weights
    batch_and_heads: tuple[int, ...]

    @classmethod
    def of(cls, resident: Resident) -> Followed:
        result = cls.shaped(resident.shape, resident.dtype, resident.device)
        result.meaning, result.batch_and_heads = _States(resident), tuple(resident.shape[:2])
        return result

    def then(
        self,
        meaning: _States | _Scores | _Weights,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Followed:
        """Returns the result of an operator on this tensor."""
        result = self.shaped(shape or self.shape, dtype or self.dtype, self.device)
        result.meaning, result.batch_and_heads = meaning, self.batch_and_heads
        return result

    def materialize(self) -> torch.Tensor:
        raise reads_resident()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if rule := _RULES.get(operator):
            for operand in args:
                _calls.refuse_gradients(NO_GRADIENTS, attention=operand)
            if (result := rule(*args, **(kwargs or {}))) is not None:
                return result
        return super().__torch_dispatch__(operator, types, args, kwargs)


# Each rule takes its operator's arguments. It returns None for a use that it doesn't know.


def _same(x: Followed, **layout: Any) -> Followed:
    return x.then(x.meaning)


def _cast(x: Followed, *, dtype: Any = None, device: Any = None, **layout: Any) -> Followed | None:
    only_rounds = dtype in (None, torch.float32, torch.float16, torch.bfloat16)
    return x.then(x.meaning, dtype=dtype) if only_rounds and device in (None, x.device) else None


def _view(x: Followed, sizes: Sequence[int]) -> Followed | None:
    shape = torch.empty(x.shape, device="meta").view(sizes).shape
    keeps_matrices = shape[-2:] == x.shape[-2:]
    if keeps_matrices and (len(shape) == 3 or shape[:-2] == x.batch_and_heads):
        return x.then(x.meaning, shape)
    return None


def _expand(x: Followed, sizes: Sequence[int], implicit: bool = False) -> Followed | None:
    return _same(x) if tuple(sizes) == x.shape else None


def _transpose(x: Followed, first: int, second: int) -> Followed | None:
    swaps_last_two = {first % x.ndim, second % x.ndim} == {x.ndim - 2, x.ndim - 1}
    if not (swaps_last_two and isinstance(x.meaning, _States)):
        return None
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return x.then(replace(x.meaning, transposed=not x.meaning.transposed), shape)


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
    if not (isinstance(b, Followed) and isinstance(b.meaning, _States)):
        return None
    if not (a.ndim == b.ndim == 3 and (a.shape[0], a.shape[2]) == b.shape[:2]):
        return None
    resident, shape = b.meaning.resident, (*a.shape[:2], b.shape[2])
    if b.meaning.transposed and not isinstance(a, StandIn):
        q = a.unflatten(0, b.batch_and_heads).clone()  # The model may go on to write to its own.
        return b.then(_Scores(q, resident), shape)
    if not b.meaning.transposed and isinstance(a, Followed) and isinstance(a.meaning, _Weights):
        return _step(a.meaning.scores, resident, b.dtype).reshape(shape).to(b.dtype).contiguous()
    return None


def _biased_product(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor | None:
    if isinstance(a, StandIn) or (scores := _multiply(_product(a, b), alpha)) is None:
        return None
    return scores if beta == 0 else _add(scores, bias, alpha=beta)


def _multiply(x: object, factor: object) -> Followed | None:
    if not (isinstance(x, Followed) and isinstance(scores := x.meaning, _Scores)):
        return None
    if (number := _number(factor)) is None or not 0 < number < torch.inf:
        return None
    bias = None if scores.bias is None else scores.bias * number
    return x.then(replace(scores, scale=scores.scale * number, bias=bias))


def _divide(x: object, divisor: object) -> Followed | None:
    return _multiply(x, 1 / number) if (number := _number(divisor)) else None


def _add(x: object, term: object, *, alpha: float = 1) -> Followed | None:
    if not (isinstance(x, Followed) and isinstance(scores := x.meaning, _Scores)):
        return None
    if (bias := _for_each_score(x, term)) is None or not bias.is_floating_point():
        return None
    dtype = torch.promote_types(x.dtype, bias.dtype)
    bias = bias * alpha
    if ((bias == 0) | (bias <= torch.finfo(bias.dtype).min)).all():  # It is a mask.
        return _show_only(bias == 0, x.then(scores, dtype=dtype), -torch.inf)
    bias = bias.float() if scores.bias is None else scores.bias + bias.float()
    return x.then(replace(scores, bias=bias), dtype=dtype)


def _where(condition: object, x: object, other: object) -> Followed | None:
    if isinstance(x, Followed) and (visible := _for_each_score(x, condition)) is not None:
        return _show_only(visible.clone(), x, other)
    return None


def _masked_fill(x: object, mask: object, value: object) -> Followed | None:
    if isinstance(x, Followed) and (hidden := _for_each_score(x, mask)) is not None:
        return _show_only(~hidden, x, value)
    return None


def _maximum(x: object, floor: object) -> Followed | None:
    """A model may keep its masked scores finite."""
    return _same(x) if isinstance(x, Followed) and _hides(floor, x) else None


def _softmax(x: Followed, dim: int, half_to_float: bool) -> Followed | None:
    if isinstance(x.meaning, _Scores) and dim % x.ndim == x.ndim - 1:
        return x.then(_Weights(x.meaning), dtype=torch.float32 if half_to_float else None)
    return None


_RULES: dict[object, Callable[..., torch.Tensor | None]] = {
    aten.alias.default: _same,
    aten.clone.default: _same,
    aten.detach.default: _same,
    aten._to_copy.default: _cast,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.expand.default: _expand,
    aten.transpose.int: _transpose,
    aten.bmm.default: _product,
    aten.baddbmm.default: _biased_product,
    aten.mul.Tensor: _multiply,
    aten.div.Tensor: _divide,
    aten.add.Tensor: _add,
    aten.where.self: _where,
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill.Tensor: _masked_fill,
    aten.maximum.default: _maximum,
    aten._softmax.default: _softmax,
}


def _number(value: object) -> float | None:
    if isinstance(value, torch.Tensor):
        return float(value) if value.ndim == 0 else None
    return value if isinstance(value, int | float) else None


def _hides(score: object, x: Followed) -> bool:
    """Whether `x` has scores, and `score` is what a model gives to a key that it masks."""
    if not isinstance(x.meaning, _Scores) or (number := _number(score)) is None:
        return False
    return any(number <= torch.finfo(dtype).min for dtype in (x.dtype, x.meaning.q.dtype))


def _for_each_score(x: Followed, operand: object) -> torch.Tensor | None:
    """Returns a tensor that broadcasts to `x`, with four axes."""
    if not isinstance(operand, torch.Tensor) or isinstance(operand, Followed):
        return None
    if torch.broadcast_shapes(operand.shape, x.shape) != x.shape:
        return None
    whole = operand.expand(x.shape).view(*x.batch_and_heads, *x.shape[-2:])
    compact: torch.Tensor = unbroadcast(whole)
    return compact


def _show_only(visible: torch.Tensor, x: Followed, other_scores: object) -> Followed | None:
    if not (isinstance(scores := x.meaning, _Scores) and _hides(other_scores, x)):
        return None
    if visible.all():
        return _same(x)
    both = visible if scores.visible is None else visible & scores.visible
    return x.then(replace(scores, visible=both))


def _step(scores: _Scores, value: Resident, dtype: torch.dtype) -> torch.Tensor:
    """Returns [batch, heads, length, dv]. The model multiplies by V in `dtype`."""
    key = scores.key
    if key.layer.leaks_padding:  # Only attnd's own mask function refuses such padding.
        raise reads_resident()
    value.new_states()  # It raises for a second product, which could give K and V other roles.
    if key.dtype != value.dtype:  # As under autocast, where RoPE widens K. A cache has one dtype.
        dtype = torch.promote_types(scores.q.dtype, dtype)
        key, value = (x.with_states(x.new_states().to(dtype)) for x in (key, value))
    q = scores.q.to(key.new_states().dtype).transpose(1, 2)
    scoring = Scoring(key.shape[2] - q.shape[1], Band(), dense=scores.visible, bias=scores.bias)
    scoring.options["scale"] = scores.scale
    out, _ = key.layer.attend(_operator.registered_client, q, key, value, scoring)
    return out.transpose(1, 2)
