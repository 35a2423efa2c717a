"""The namespace torch.ops.attnd, and the operator that raises a refusal from inside a graph."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree

from attnd._errors import unimplemented
from attnd.local._memory import is_capturing

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., object])

LIBRARY = torch.library.Library("attnd", "DEF")
_VMAP_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# A CUDA graph can't replay a call to a server. PyTorch has a tag for that from 2.8 on.
_NO_CAPTURE = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def uncompiled(function: _FunctionT) -> _FunctionT:
    """Keeps torch.compile from tracing into a function."""
    return cast(_FunctionT, torch.compiler.disable(function))


def is_traced() -> bool:
    """Whether PyTorch records or transforms this call, so that Python can't read a tensor."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or proxy_tensor.get_proxy_mode()
    )


def is_recorded() -> bool:
    """Whether this call is traced, or captured by a CUDA graph. Either will see other values."""
    return is_traced() or is_capturing()


def are_plain(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether nothing but autograd would see an operator's call on these tensors.

    Python may then call its function directly, which takes a fraction of the dispatcher's time.
    """
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch.autograd.profiler._is_profiler_enabled
    ):
        return False
    # Autograd may pass a tensor of zeros that has no memory, which the dispatcher would fill in.
    return not [
        x
        for x in tensors
        if x is not None and (type(x) not in PLAIN_TYPES or x.is_meta or x._is_zerotensor())
    ]


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    *,
    capturable: bool = False,
) -> Any:
    """Registers an operator for every device, and returns it.

    Args:
        name: Its name in torch.ops.attnd.
        schema: Its arguments and results, in PyTorch's notation.
        run: Computes it. Only this function sees the tensors' values.
        shapes: Returns empty results, from arguments that have only shapes.
        capturable: Lets torch.compile put it into a CUDA graph.
    """
    tags = [torch.Tag.pt2_compliant_tag, *([] if capturable else _NO_CAPTURE)]
    LIBRARY.define(name + schema, tags=tags)
    LIBRARY.impl(name, uncompiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnd::{name}", shapes, lib=LIBRARY)
    return getattr(torch.ops.attnd, name).default


def register_vmap(operator: Any, rule: Callable[..., Any]) -> None:
    """Registers `rule(size, dims, *arguments)`, whose results have the mapped axis first.

    torch.library.register_vmap would do, but in PyTorch 2.5 it silently loses gradients.
    """

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        level = _functorch.current_level()
        pairs = [
            _functorch._unwrap_batched(x, level) if isinstance(x, torch.Tensor) else (x, None)
            for x in arguments
        ]
        size = next((x.shape[dim] for x, dim in pairs if dim is not None), None)
        with torch._C._ExcludeDispatchKeyGuard(_VMAP_KEY):
            if size is None:  # Only an enclosing vmap maps these tensors.
                return operator(*arguments, **keywords)
            results = rule(size, [dim for _, dim in pairs], *(x for x, _ in pairs), **keywords)
        return _pytree.tree_map(lambda x: _functorch._add_batch_dim(x, 0, level), results)

    LIBRARY.impl(operator, uncompiled(kernel), "FuncTorchBatched")


def _raise(after: torch.Tensor, message: str) -> torch.Tensor:
    raise unimplemented(message)


_REFUSE = define(
    "refuse", "(Tensor after, str message) -> Tensor", _raise, lambda after, _: after.new_empty(())
)
register_vmap(_REFUSE, lambda size, dims, after, message: _REFUSE(after, message).expand(size))


def refused(
    tensor: torch.Tensor, message: str, *, after: torch.Tensor | None = None
) -> torch.Tensor:
    """Raises an UNIMPLEMENTED Error, or returns a `tensor` whose computation will raise it.

    torch.compile replaces an exception that is raised while it traces by one of its own. So a graph
    gets a node that raises when it runs. The caller must use the result, or the node is dropped.
    `after` is a tensor that has to be computed before the node runs.
    """
    source = tensor if after is None else after
    return tensor + _REFUSE(source.detach(), message).to(tensor)
