"""Lets autograd follow the operators, and refuses each derivative that attnd lacks.

torch.library.register_autograd is not enough: torch.func.grad can't use it, and forward-mode AD
silently takes the result for a constant. So this does what the kernel of a built-in operator does.
It records one level of differentiation, and passes the call on to the levels below.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from attnd.torch import _calls, _library

_Tensors = tuple[torch.Tensor, ...]


class _Call(NamedTuple):
    """A call of an operator, apart from its tensors."""

    operator: Any
    run: Callable[..., _Tensors]  # The operator, or else its function.
    keywords: dict[str, Any]
    records: bool  # Whether a backward pass may follow.
    grad_mode: bool
    forward_grad_mode: bool

    def name(self, position: int) -> str:
        return str(self.operator._schema.arguments[position].name)


class _Level(torch.autograd.function._SingleLevelFunction):
    """The forward pass of any operator, and the refusal of forward-mode AD."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor | None) -> _Tensors:
        # A Function turns both modes off, but a transform that encloses this one needs them.
        with (
            torch.set_grad_enabled(call.grad_mode),
            forward_ad._set_fwd_grad_enabled(call.forward_grad_mode),
            torch._C._AutoDispatchBelowADInplaceOrView(),  # A result must not count as a view.
        ):
            results: _Tensors = call.run(*tensors, **call.keywords)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*results)
        return results

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        position = next(i for i, x in enumerate(tangents) if x is not None)
        message = _calls.tangent_refusal(ctx.call.name(position))
        return tuple(x if x is None else _library.refused(x, message) for x in ctx.saved_tensors)


def register(
    operator: Any, bind_backward: Callable[[], Any], sinks: int | None, bias: int | None
) -> Callable[..., Any]:
    """Makes gradients flow to the first three tensors, and to those at `sinks` and `bias`.

    `bind_backward` is called in the forward pass, and returns the backward operator.

    Returns:
        `record(run, tensors, keywords)`, which calls `run` in the operator's place, and has
        autograd follow it in the same way.
    """
    differentiable = (0, 1, 2, sinks, bias)

    class AttndAttention(_Level):
        @staticmethod
        def forward(ctx: Any, call: _Call, *tensors: Any) -> _Tensors:
            q, *others = tensors
            for position, needed in enumerate(ctx.needs_input_grad[1:]):
                if needed and call.records and position not in differentiable:
                    q = _library.refused(q, _calls.gradient_refusal(call.name(position)))
            results = _Level.forward(ctx, call, q, *others)
            if not call.keywords.get("lse_gradient"):
                ctx.mark_non_differentiable(results[1])
                ctx.save_for_forward(results[0], None)
            if call.records:
                # Autograd can't save what inference mode made, such as a mask that a model kept.
                saved = (x.clone() if x is not None and x.is_inference() else x for x in tensors)
                ctx.save_for_backward(*results, *saved)
                ctx.backward_operator = bind_backward()
            return results

        @staticmethod
        def backward(ctx: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None) -> Any:
            gradients: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad[1:])
            if dout is None and dlse is None:
                return None, *gradients
            out, lse, *tensors = ctx.saved_tensors
            dout = torch.zeros_like(out) if dout is None else dout
            keywords = dict(ctx.call.keywords)
            if bias is not None and any(ctx.needs_input_grad[1 + bias : 2 + bias]):
                keywords["bias_gradient"] = True
            results = ctx.backward_operator(dout, dlse, out, lse, *tensors, **keywords)
            for position, needed in enumerate(ctx.needs_input_grad[1:]):
                if needed and position in differentiable:
                    gradients[position] = results[differentiable.index(position)]
                elif needed:
                    # The forward pass has refused, unless a compiler dropped it as unused.
                    message = _calls.gradient_refusal(ctx.call.name(position))
                    gradients[position] = _library.refused(tensors[position], message)
            return None, *gradients

    return _register(operator, AttndAttention)


def register_without_gradients(operator: Any, reason: str) -> None:
    """Makes a backward pass through `operator` raise, where it would otherwise see a constant."""
    message = f"backward: got a gradient of {operator.name()}, expected none: {reason}"

    class AttndRefusal(_Level):
        @staticmethod
        def forward(ctx: Any, call: _Call, *tensors: Any) -> _Tensors:
            if call.records:
                ctx.inputs = [None if x is None else (x.shape, x.dtype, x.device) for x in tensors]
            return _Level.forward(ctx, call, *tensors)

        @staticmethod
        def backward(ctx: Any, *douts: torch.Tensor | None) -> Any:
            dout = next((x for x in douts if x is not None), None)
            gradients: list[torch.Tensor | None] = [None] * len(ctx.inputs)
            for position, needed in enumerate(ctx.needs_input_grad[1:]):
                if needed and dout is not None:
                    shape, dtype, device = ctx.inputs[position]
                    zero = torch.zeros((), dtype=dtype, device=device)
                    gradients[position] = _library.refused(zero, message, after=dout).expand(shape)
            return None, *gradients

    _register(operator, AttndRefusal)


def _register(operator: Any, function: type[_Level]) -> Callable[..., Any]:
    def record(run: Callable[..., _Tensors], tensors: Any, keywords: dict[str, Any]) -> Any:
        grad_mode = torch.is_grad_enabled()
        records = grad_mode and any(x is not None and x.requires_grad for x in tensors)
        call = _Call(operator, run, keywords, records, grad_mode, torch._C._is_fwd_grad_enabled())
        with enable_single_level_autograd_function():
            return function.apply(call, *tensors)

    def kernel(*tensors: torch.Tensor | None, **keywords: Any) -> Any:
        return record(operator, tensors, keywords)

    _library.LIBRARY.impl(operator, _library.uncompiled(kernel), "Autograd")
    return record
