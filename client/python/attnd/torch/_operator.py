"""Registers a kind of attention as two PyTorch operators, one for each pass.

The drop-ins look only at shapes. All that depends on a tensor's values happens inside an operator,
when it runs. So a graph that PyTorch has recorded is right for any values.

A saved graph names an operator and its arguments. So a schema may grow only by a tensor at the end
or by a keyword, each with a default.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from attnd import Client, Error, Local
from attnd._errors import invalid
from attnd.torch import _autograd, _library, _vmap
from attnd.torch._default_client import chosen_client, get_client
from attnd.torch._request import Request
from attnd.wire import _options, _tensors

# Each option of attnd that is one real number is a keyword of every operator.
_REALS = [name for name, field in _options.FIELDS.items() if field.convert is _options.real]
_BACKWARD_INPUTS = "Tensor dout, Tensor? dlse, Tensor out, Tensor lse"
_GRADIENTS = "(Tensor dq, Tensor dk, Tensor dv, Tensor dsinks, Tensor dbias)"

_is_batched = torch._C._functorch.is_legacy_batchedtensor
_FLOATS = {getattr(torch, name) for name in _tensors.FLOATS}

_forwards_client = contextvars.ContextVar[Client | Local | None]("forwards_client", default=None)


class Attention:
    """The operators torch.ops.attnd.NAME, which returns out and lse, and NAME_backward.

    Both have shapes, autograd and a vmap rule. Their results are contiguous. Autograd takes lse for
    a constant, unless the keyword `lse_gradient` is set. The last tensor is `seed`, one integer,
    which the keyword `dropout` needs. The backward operator fills dbias only with `bias_gradient`.

    With `read_by_host` there are also local_NAME and local_NAME_backward. They differ only in that
    torch.compile may put them into CUDA graphs, and a call uses them where a Local allows that.

    Args:
        name: The forward operator's name.
        plan: Makes the request when an operator runs. It takes the tensors in their order, and the
            keywords. PyTorch leaves out an argument that has its default value. With the further
            keyword `stays_on_gpu`, it should read no value that it can pass on as a tensor.
        tensors: The names of q, k and v, and then those of the optional tensors.
        keywords: The other arguments, in a schema's notation. Each has a default.
        sinks: The name of the tensor that becomes the option `sinks`, and so has a gradient.
        bias: The name of the tensor that is added to the scores, and so has a gradient.
        per_sequence: The optional tensors whose first axis is the batch, or else 1.
        no_gradients: Why there is no backward operator, if there is none.
        read_by_host: The optional tensors whose values the plan needs even with `stays_on_gpu`.
        capturable: Makes the operators as their local twins are.
        client: Returns the client to call, or None for get_client()'s.
    """

    def __init__(
        self,
        name: str,
        plan: Callable[..., Request],
        tensors: Sequence[str],
        keywords: Sequence[str],
        *,
        sinks: str | None = None,
        bias: str | None = None,
        per_sequence: Collection[str] = (),
        no_gradients: str | None = None,
        read_by_host: Collection[str] | None = None,
        capturable: bool = False,
        client: Callable[[], Client | Local | None] = chosen_client,
    ) -> None:
        self._twin: Any = None
        if read_by_host is not None:
            same: dict[str, Any] = dict(sinks=sinks, bias=bias, per_sequence=per_sequence)
            twin = Attention(
                f"local_{name}", plan, tensors, keywords, capturable=True, client=client, **same
            )
            self._twin = twin.forward
            self._read = [tensors.index(x) for x in read_by_host] + [len(tensors)]  # And the seed.
        define = functools.partial(_library.define, capturable=capturable)
        self._plan, self._chosen = plan, client
        self._record: Callable[..., Any] | None = None
        self._sinks = None if sinks is None else tensors.index(sinks)
        self._bias = None if bias is None else tensors.index(bias)
        self._seed = len(tensors)
        tensors = [*tensors, "seed"]
        arguments = ", ".join(
            [
                *(f"Tensor {x}" for x in tensors[:3]),
                *(f"Tensor? {x}=None" for x in tensors[3:]),
                "*",
                *keywords,
                "bool deterministic=True",
                "bool lse_gradient=False",
                *(f"float? {x}=None" for x in _REALS),
            ]
        )
        foldable = [i < 3 or x in per_sequence for i, x in enumerate(tensors)]
        schema = f"({arguments}) -> (Tensor out, Tensor lse)"
        self.forward: Any = define(name, schema, self._forward, _forward_shapes)
        _vmap.register(self.forward, _forward_shapes, foldable)
        if no_gradients is not None:
            _autograd.register_without_gradients(self.forward, no_gradients)
            return
        schema = f"({_BACKWARD_INPUTS}, {arguments}, bool bias_gradient=False) -> {_GRADIENTS}"
        shapes = self._backward_shapes
        self.backward = define(f"{name}_backward", schema, self._backward, shapes)
        _vmap.register(self.backward, shapes, [True] * 4 + foldable, batched_results=3)
        self._record = _autograd.register(
            self.forward, self._bind_backward, self._sinks, self._bias
        )
        _autograd.register_without_gradients(self.backward, "attnd has no second derivatives")

    def __call__(self, *tensors: Any, seed: torch.Tensor | None = None, **keywords: Any) -> Any:
        """Calls the forward operator, or only its function if that is as good and runs here."""
        if seed is not None:
            tensors = (*tensors, *[None] * (self._seed - len(tensors)), seed)
        if torch.compiler.is_compiling():
            if self._twin is not None and self._can_be_captured(tensors):
                return self._twin(*tensors, **keywords)
        elif isinstance(self._chosen(), Local) and _library.are_plain(tensors):
            if not torch.is_grad_enabled() or not any(
                x is not None and x.requires_grad for x in tensors
            ):
                return self._forward(*tensors, **keywords)
            if self._record is not None:
                return self._record(self._forward, tensors, keywords)
        return self.forward(*tensors, **keywords)

    def _can_be_captured(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        given = [(i, x) for i, x in enumerate(tensors) if x is not None]
        if not all(x.is_cuda and i not in self._read for i, x in given):
            return False
        return isinstance(self._chosen(), Local)

    def _client(self) -> Client | Local:
        return self._chosen() or get_client()

    def _request(
        self, client: Client | Local, tensors: Sequence[Any], keywords: dict[str, Any]
    ) -> Request:
        if tensors[0].dtype not in _FLOATS:  # A result here has q's dtype, so FP8 is not taken.
            _tensors.wire_dtype("q.dtype", tensors[0].dtype, _tensors.FLOATS)
        on_gpu = stays_on_gpu(client, tensors[0])
        request = self._plan(*tensors[: self._seed], stays_on_gpu=on_gpu, **keywords)
        if len(tensors) > self._seed:
            request.options["seed"] = tensors[self._seed]
        return request

    def _forward(
        self,
        *tensors: torch.Tensor,
        deterministic: bool = True,
        lse_gradient: bool = False,
        **keywords: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        client = self._client()
        return self._request(client, tensors, keywords).forward(client, *tensors[:3])

    def _backward(
        self,
        dout: torch.Tensor,
        dlse: torch.Tensor | None,
        out: torch.Tensor,
        lse: torch.Tensor,
        *tensors: torch.Tensor,
        deterministic: bool = True,
        lse_gradient: bool = False,
        bias_gradient: bool = False,
        **keywords: Any,
    ) -> tuple[torch.Tensor, ...]:
        client = _forwards_client.get() or self._client()
        # A compiled graph has zeros for an unused result.
        if dlse is not None and not stays_on_gpu(client, dlse) and not dlse.any():
            dlse = None
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        bias = self._learned_bias(tensors, bias_gradient)
        return self._request(client, tensors, keywords).backward(
            client, dout, out, lse, *tensors[:3], dlse=dlse, bias=bias, deterministic=deterministic
        )

    def _learned_bias(self, tensors: Sequence[Any], bias_gradient: bool) -> torch.Tensor | None:
        if not bias_gradient:
            return None
        if self._bias is None or self._bias >= len(tensors) or tensors[self._bias] is None:
            raise invalid("bias_gradient", True, "False in a call without a bias")
        bias: torch.Tensor = tensors[self._bias]
        return bias

    def _backward_shapes(self, *arguments: Any, **keywords: Any) -> tuple[torch.Tensor, ...]:
        inputs = dict(enumerate(arguments[4:]))
        q, sinks = inputs[0], None if self._sinks is None else inputs.get(self._sinks)
        dsinks = q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
        bias = self._learned_bias(arguments[4:], keywords.get("bias_gradient", False))
        dbias = q.new_empty(0) if bias is None else bias.new_empty(bias.shape)
        return *(x.new_empty(x.shape) for x in arguments[4:7]), dsinks, dbias

    def _bind_backward(self) -> Callable[..., Any]:
        """Returns the backward operator, tied to the client that the forward pass is using."""
        try:
            client = self._client()
        except Error:  # Tracing needs no server.
            return self.backward  # type: ignore[no-any-return]

        def backward(*tensors: Any, **keywords: Any) -> Any:
            is_direct = (
                isinstance(client, Local)
                and not torch.compiler.is_compiling()
                and not torch.is_grad_enabled()
                and _library.are_plain(tensors)
                # is_grads_batched=True uses an older kind of vmap.
                and not any(x is not None and _is_batched(x) for x in tensors[:2])
            )
            with _using(client):
                return (self._backward if is_direct else self.backward)(*tensors, **keywords)

        return backward


def stays_on_gpu(client: Client | Local, tensor: torch.Tensor) -> bool:
    """Whether the call runs where the tensor lies, on a GPU, and so has no other need to wait."""
    return isinstance(client, Local) and tensor.is_cuda


@contextlib.contextmanager
def _using(client: Client | Local) -> Iterator[None]:
    token = _forwards_client.set(client)
    try:
        yield
    finally:
        _forwards_client.reset(token)


def _forward_shapes(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *others: Any, **keywords: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    leading = q.shape[:-1]
    return q.new_empty((*leading, v.shape[-1])), q.new_empty(leading, dtype=torch.float32)
