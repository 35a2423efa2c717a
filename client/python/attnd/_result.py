"""What the calls return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from numpy.typing import NDArray

from attnd._errors import Error
from attnd.v1.stats_pb2 import Stats

if TYPE_CHECKING:
    import torch

ArrayT = TypeVar("ArrayT", NDArray[Any], "torch.Tensor")


@dataclass(frozen=True, eq=False)
class Result(Generic[ArrayT]):
    """What attention returns. The arrays are writable, of q's kind, and on q's device.

    Attributes:
        out: [batch, q_len, heads, dv], in q's dtype.
        lse: [batch, q_len, heads], float32: the natural log of each softmax's denominator.
        stats: What the request cost on the server.
        retries: How often the request was sent again.
    """

    out: ArrayT
    lse: ArrayT
    stats: Stats = field(default_factory=Stats)
    retries: int = 0


@dataclass(frozen=True, eq=False)
class BatchResult(Result[ArrayT]):
    """What attend_batch() returns: a Result with a row for each cache.

    Attributes:
        errors: Why each row that failed did so, by its index. Such a row's out and lse are zeros.
    """

    errors: dict[int, Error] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Gradients(Generic[ArrayT]):
    """What attention_backward returns. The arrays are writable, of q's kind, and on q's device.

    Attributes:
        dq: In q's dtype and shape.
        dk: In k's.
        dv: In v's. With `value_dim` it has no columns, since the first columns of dk include it.
        dsinks: [heads], float32, summed over the batch. None without `sinks`.
        stats: What the request cost on the server.
        retries: How often the request was sent again.
        dbias: In the dtype and shape of `bias`. None without `bias_gradient`.
    """

    dq: ArrayT
    dk: ArrayT
    dv: ArrayT
    dsinks: ArrayT | None = None
    stats: Stats = field(default_factory=Stats)
    retries: int = 0
    dbias: ArrayT | None = None


@dataclass(frozen=True, eq=False)
class Block(Generic[ArrayT]):
    """The output of consecutive query tokens, counted through the whole batch.

    Attributes:
        first_token: batch index * q_len + query index. In a ragged request, the row of q.
        out: [tokens, heads, dv].
        lse: [tokens, heads].
    """

    first_token: int
    out: ArrayT
    lse: ArrayT
