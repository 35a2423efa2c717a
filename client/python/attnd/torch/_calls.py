"""The checks and conversions that every drop-in makes on its arguments."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch.autograd import forward_ad

from attnd._errors import Error, invalid, unimplemented
from attnd.torch import _library
from attnd.torch._library import uncompiled as uncompiled
from attnd.wire import _options
from attnd.wire._tensors import unbroadcast

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., object])
_CONSTANT = "attnd takes it as a constant"


def unsupported(field: str, got: object, expected: str) -> Error:
    """Returns the refusal of something that the original takes and attnd can't compute."""
    return unimplemented(f"{field}: got {got}, expected {expected}")


def unscriptable(function: _FunctionT) -> _FunctionT:
    """Makes torch.jit.script raise an Error, instead of failing on some line of the function."""

    def refuse() -> NoReturn:
        expected = "torch.compile, torch.export or torch.jit.trace"
        raise unsupported(function.__name__, "torch.jit.script", expected)

    function.__prepare_scriptable__ = refuse  # type: ignore[attr-defined]
    return function


def check_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise invalid(name, type(tensor).__name__, "a PyTorch tensor")


def check_dense(**tensors: Any) -> None:
    check_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.is_nested or tensor.layout != torch.strided:
            raise invalid(name, "a sparse or nested tensor", "a dense one")


def plain(name: str, value: Any) -> Any:
    """Returns Python's own numbers for an option that was given as a tensor or an array."""
    try:
        return value.tolist() if hasattr(value, "tolist") else value
    except RuntimeError:
        raise invalid(name, "a tensor that can't be read, as under vmap", "plain numbers") from None


def real(name: str, value: Any) -> float | None:
    """Returns an option as the number that an operator takes."""
    if value is None or isinstance(value, float):
        return value
    if isinstance(value, (torch.SymFloat, torch.SymInt)):
        return float(value)
    refuse_gradients(**{name: value})
    return _options.real(name, plain(name, value))


def flag(name: str, value: object) -> bool:
    return value if isinstance(value, bool) else _options.flag(name, plain(name, value))


def as_tensor(name: str, value: Any) -> torch.Tensor | None:
    """Returns an option, which may be a list or an array, as the tensor that an operator takes."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise invalid(name, type(value).__name__, "a tensor of numbers") from None


def gradient_refusal(name: str, reason: str = _CONSTANT) -> str:
    expected = f"a detached one, or a call under torch.no_grad(): {reason}"
    return f"{name}: got a tensor that needs a gradient, expected {expected}"


def tangent_refusal(name: str) -> str:
    return f"{name}: got a dual tensor, expected a plain one: attnd has no forward-mode AD"


def needs_gradient(tensor: torch.Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def refuse_gradients(reason: str = _CONSTANT, /, **tensors: object) -> None:
    """Raises if a tensor that bypasses the operators needs a derivative, which it wouldn't get."""
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise unimplemented(tangent_refusal(name))
            if needs_gradient(tensor):
                raise unimplemented(gradient_refusal(name, reason))


def compact(mask: torch.Tensor) -> torch.Tensor:
    """Cuts the axes that a mask only repeats, unless a graph would keep the cut for other masks.

    A mask that needs a gradient stays whole too, since each of its elements gets its own.
    """
    return mask if _library.is_traced() or needs_gradient(mask) else unbroadcast(mask)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` as torch.autocast would hand it to PyTorch's own attention."""
    device = tensor.device.type
    if (
        tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and device != "meta"
        and torch.is_autocast_enabled(device)
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
