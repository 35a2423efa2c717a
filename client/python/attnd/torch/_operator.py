"""Registers a kind of attention as two PyTorch operators, one for each pass.

The drop-ins look only at shapes. All that depends on a tensor's values happens inside an operator,
when it runs. So a graph that PyTorch has recorded is right for any values.

A saved graph names an operator and its arguments. So a schema may grow only by a tensor at the end
or by a keyword, each with a default.
"""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from attnd import Client, Error
from attnd._errors import invalid
from attnd.torch import _autograd, _library, _vmap
from attnd.torch._default_client import get_client
from attnd.torch._request import Request
from attnd.wire import _options, _tensors

# Each option of attnd that is one real number is a keyword of every operator.
_REALS = [name for name, field in _options.FIELDS.items() if field.convert is _options.real]
_BACKWARD_INPUTS = "Tensor dout, Tensor? dlse, Tensor out, Tensor lse"
_GRADIENTS = "(Tensor dq, Tensor dk, Tensor dv, Tensor dsinks, Tensor dbias)"

_forwards_client = contextvars.ContextVar[Client | None]("forwards_client", default=None)


class Attention:
    """The operators torch.ops.attnd.NAME, which returns out and lse, and NAME_backward.

    Both have shapes, autograd and a vmap rule. Their results are contiguous. Autograd takes lse for
    a constant, unless the keyword `lse_gradient` is set. The last tensor is `seed`, one integer,
    which the keyword `dropout` needs. The backward operator fills dbias only with `bias_gradient`.

    Args:
        name: The forward operator's name.
        plan: Makes the request when an operator runs. It takes the tensors in their order, and the
            keywords. PyTorch leaves out an argument that has its default value.
        tensors: The names of q, k and v, and then those of the optional tensors.
        keywords: The other arguments, in a schema's notation. Each has a default.
        sinks: The name of the tensor that becomes the option `sinks`, and so has a gradient.
        bias: The name of the tensor that is added to the scores, and so has a gradient.
        per_sequence: The optional tensors whose first axis is the batch, or else 1.
        no_gradients: Why there is no backward operator, if there is none.
        client: Returns the client to call.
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
        client: Callable[[], Client] = get_client,
    ) -> None:
        self._plan, self._client = plan, client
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
        self.forward = _library.define(name, schema, self._forward, _forward_shapes)
        _vmap.register(self.forward, _forward_shapes, foldable)
        if no_gradients is not None:
            _autograd.register_without_gradients(self.forward, no_gradients)
            return
        schema = f"({_BACKWARD_INPUTS}, {arguments}, bool bias_gradient=False) -> {_GRADIENTS}"
        shapes = self._backward_shapes
        self.backward = _library.define(f"{name}_backward", schema, self._backward, shapes)
        _vmap.register(self.backward, shapes, [True] * 4 + foldable, batched_results=3)
        _autograd.register(self.forward, self._bind_backward, self._sinks, self._bias)
        _autograd.register_without_gradients(self.backward, "attnd has no second derivatives")

    def _request(self, tensors: Sequence[torch.Tensor | None], keywords: dict[str, Any]) -> Request:
        # A result here has q's dtype, so FP8 is not taken.
        _tensors.wire_dtype("q.dtype", getattr(tensors[0], "dtype", None), _tensors.FLOATS)
        request = self._plan(*tensors[: self._seed], **keywords)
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
        return self._request(tensors, keywords).forward(self._client(), *tensors[:3])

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
        if dlse is not None and not dlse.any():  # A compiled graph has zeros for an unused result.
            dlse = None
        client = _forwards_client.get() or self._client()
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        bias = self._learned_bias(tensors, bias_gradient)
        return self._request(tensors, keywords).backward(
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

        def backward(*tensors: torch.Tensor | None, **keywords: Any) -> Any:
            with _using(client):
                return self.backward(*tensors, **keywords)

        return backward


@contextlib.contextmanager
def _using(client: Client) -> Iterator[None]:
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
