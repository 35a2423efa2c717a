"""The request that an operator makes of its arguments, and both passes over it."""

import itertools
import math
from typing import Any, NamedTuple

import torch

from attnd import Client, Local
from attnd._errors import invalid
from attnd.local._memory import refuse_capture


class Rows(NamedTuple):
    """The tokens of a tensor that are sent. By default it is sent as it is.

    Attributes:
        where: Slices of the first axes, or else a tensor of indices for each.
        flatten: Joins the batch's axis and the tokens' axis, for a ragged request.
    """

    where: tuple[slice, ...] | tuple[torch.Tensor, ...] = ()
    flatten: bool = False

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        part = whole[self._index(whole)] if self.where else whole
        return part.flatten(0, 1) if self.flatten else part

    def put(self, part: torch.Tensor, shape: tuple[int, ...], rest: float = 0.0) -> torch.Tensor:
        """Undoes take(), into a dense tensor. A token that was taken twice gets the sum."""
        if self.where and isinstance(self.where[0], torch.Tensor):
            return part.new_zeros(shape).index_put_(self._index(part), part, accumulate=True)
        if part.shape == shape:
            return part.contiguous()
        if part.numel() == math.prod(shape):
            return part.contiguous().view(shape)
        whole = part.new_full(shape, rest)
        target = whole[self.where]
        target.copy_(part.reshape(target.shape))
        return whole

    def _index(self, like: torch.Tensor) -> tuple[Any, ...]:
        return tuple(moved(x, like) if isinstance(x, torch.Tensor) else x for x in self.where)


def moved(indices: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns the indices on the device of `like`. A copy to a GPU needn't wait for its stream."""
    return indices.to(like.device, non_blocking=like.is_cuda)


class Request(NamedTuple):
    """The options of Client.attention(), and the tokens to send of q, and of k and v."""

    options: dict[str, Any]
    queries: Rows = Rows()
    keys: Rows = Rows()

    def forward(
        self, client: Client | Local, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns out and lse. A query that isn't sent is treated as one that sees no key."""
        options, queries, keys = self
        result = client.attention(queries.take(q), keys.take(k), keys.take(v), **options)
        if not queries.where and not queries.flatten:
            return result.out.contiguous(), result.lse.contiguous()
        *leading, _ = q.shape
        out = queries.put(result.out, (*leading, v.shape[-1]))
        return out, queries.put(result.lse, tuple(leading), -torch.inf)

    def backward(
        self,
        client: Client | Local,
        *tensors: torch.Tensor,
        dlse: torch.Tensor | None,
        bias: torch.Tensor | None,
        deterministic: bool,
    ) -> tuple[torch.Tensor, ...]:
        """Takes dout, out, lse, q, k and v. Returns dq, dk, dv, dsinks and dbias.

        `bias` is the tensor that dbias is for. A gradient that is not asked for is empty.
        """
        options, queries, keys = self
        if dlse is not None:
            options = options | dict(dlse=queries.take(dlse))
        if bias is not None:
            # The plan may have cut the axes that the bias repeats, or added a constant to it. Or it
            # has made a mask of a bias of only 0 and -inf, and then sending both does no harm.
            planned = options.get("bias", bias)
            whole = planned.expand(torch.broadcast_shapes(planned.shape, bias.shape))
            options = options | dict(bias=whole, bias_gradient=True)
        dout, out, lse, q = map(queries.take, tensors[:4])
        k, v = map(keys.take, tensors[4:])
        g = client.attention_backward(
            dout, q, k, v, out, lse, deterministic=deterministic, **options
        )
        q, k, v = tensors[3:]
        dk, dv = keys.put(g.dk, k.shape).to(k.device), keys.put(g.dv, v.shape).to(v.device)
        dsinks = q.new_empty(0)
        if (sinks := options.get("sinks")) is not None and g.dsinks is not None:
            dsinks = g.dsinks.to(sinks).reshape(sinks.shape)
        dbias = q.new_empty(0)
        if bias is not None and g.dbias is not None:
            dbias = g.dbias.sum_to_size(bias.shape).to(bias)
        return queries.put(g.dq, q.shape), dk, dv, dsinks, dbias


def read_ends(name: str, cu_seqlens: torch.Tensor, tokens: int | None) -> list[int]:
    """Returns the values of `cu_seqlens`, which may reach at most `tokens`."""
    if cu_seqlens.is_cuda:
        refuse_capture(name, "a tensor on the GPU", "one on the CPU: the host plans by its values")
    ends: list[int] = cu_seqlens.tolist()
    for start, end in itertools.pairwise([0, *ends]):
        if end < start:
            raise invalid(name, f"{end} after {start}", "offsets that never fall, from 0 or more")
    if tokens is not None and ends[-1] > tokens:
        raise invalid(name, f"an end of {ends[-1]}", f"at most the {tokens} tokens that there are")
    return ends


def packed_rows(name: str, cu_seqlens: torch.Tensor, tokens: int) -> tuple[Rows, list[int]]:
    """Returns the rows that the sequences of a packed tensor cover, and their cu_seqlens there."""
    ends = read_ends(name, cu_seqlens, tokens)
    return Rows((slice(ends[0], ends[-1]),)), [end - ends[0] for end in ends]
