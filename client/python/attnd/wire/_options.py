"""Declares each option of a call: its type, its check, its field on the wire and how it is split.

The client checks only types and shapes. The server checks the values.
"""

import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from attnd._errors import invalid
from attnd.v1 import options_pb2
from attnd.wire._tensors import Array

Integers: TypeAlias = "Sequence[int] | Array"
Floats: TypeAlias = "Sequence[float] | Sequence[Sequence[float]] | Array"
Window: TypeAlias = tuple[int | None, int | None]
BLOCK_SIZE = 128  # The default of block_size.


def check_names(options: Mapping[str, object], kind: type) -> None:
    """Raises TypeError for a keyword that `kind` lacks, as a function's signature would."""
    for name in options:
        if name not in kind.__annotations__:
            known = ", ".join(kind.__annotations__)
            raise TypeError(f"unexpected keyword argument {name!r}; the options are {known}")


def flag(name: str, value: object) -> bool:
    if _plain(value) not in (True, False):
        raise invalid(name, reprlib.repr(value), "True or False")
    return bool(value)


def bounded(name: str, value: object, least: int, most: int = 2**63 - 1) -> int:
    number = integer(name, value)
    if number is None or not least <= number <= most:
        expected = f"{least} or more" if most == 2**63 - 1 else f"{least} to {most}"
        raise invalid(name, value, expected)
    return number


def one_or_each(name: str, value: object, count: int, each: str) -> list[Any]:
    """Returns `count` values, from one value or from a list of that many."""
    values = _plain(value)
    if isinstance(values, str) or not isinstance(values, Sequence):
        return [values] * count
    if len(values) != count:
        raise invalid(name, f"{len(values)} values", f"one, or one for each of the {count} {each}")
    return list(values)


def _plain(value: Any) -> Any:
    """Returns Python's own numbers and lists for an array or a tensor, on any device."""
    return value.tolist() if hasattr(value, "tolist") else value


def real(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(number := _plain(value), numbers.Real):
        raise invalid(name, reprlib.repr(value), "a number")
    try:
        return float(number)
    except OverflowError:
        raise invalid(name, reprlib.repr(value), "a number that fits a float") from None


def integer(name: str, value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(number := _plain(value), int) or not -(2**63) <= number < 2**63:
        raise invalid(name, reprlib.repr(value), "a 64-bit integer")
    return int(number)


def _seed(name: str, value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(number := _plain(value), int) or not 0 <= number < 2**64:
        raise invalid(name, reprlib.repr(value), "an integer from 0 to 2**64 - 1")
    return int(number)


def _block_size(name: str, value: object) -> int | None:
    return None if value is None else bounded(name, value, 1, 2**29)


def _array(name: str, value: object, kinds: str, expected: str) -> NDArray[Any]:
    """Returns `value` as an array, whose dtype must be of one of NumPy's `kinds`."""
    try:
        array = np.asarray(_plain(value))
    except (TypeError, ValueError, RuntimeError):
        raise invalid(name, reprlib.repr(value), expected) from None
    if array.size > 0 and array.dtype.kind not in kinds:
        raise invalid(name, reprlib.repr(value), expected)
    return array


def integers(name: str, value: object) -> list[int]:
    if value is None:
        return []
    array = _array(name, value, "i", "64-bit integers")
    if array.ndim > 1:
        raise invalid(f"{name}.shape", list(array.shape), "a flat list")
    return list(array.reshape(-1).tolist())


def _floats(name: str, value: object) -> NDArray[Any] | None:
    return None if value is None else _array(name, value, "if", "numbers")


def _window(name: str, window: object) -> options_pb2.Window | None:
    if window is None:
        return None
    match _plain(window):
        case (left, right):
            return options_pb2.Window(
                left=integer("window.left", left), right=integer("window.right", right)
            )
    raise invalid(name, reprlib.repr(window), "a pair (left, right)")


class Field(NamedTuple):
    """Marks an option that goes into the field of the same name in AttentionOptions.

    A list that holds a value for each "sequence", "head" or "kv_head" is cut when a request is
    split.
    """

    convert: Callable[[str, object], Any]
    one_for_each: Literal["sequence", "head", "kv_head"] | None = None


class _CommonOptions(TypedDict, total=False):
    scale: Annotated[float | None, Field(real)]
    causal: Annotated[bool, Field(flag)]
    q_offset: Annotated["int | Integers | None", Field(integers, "sequence")]
    k_offset: Annotated["int | Integers | None", Field(integers, "sequence")]
    window: Annotated[Window | None, Field(_window)]
    sink_tokens: Annotated[int, Field(integer)]
    softcap: Annotated[float | None, Field(real)]
    alibi_slopes: Annotated["Floats | None", Field(_floats, "head")]
    bias: "Array | None"
    mask: "Array | None"
    key_ranges: "Array | None"
    block_mask: "Array | None"
    block_size: Annotated[int | None, Field(_block_size)]
    block_offset: Annotated[int, Field(integer)]
    key_indices: "Array | None"
    sinks: Annotated["Floats | None", Field(_floats, "head")]
    transport: Literal["auto", "unary", "stream"]
    priority: Literal["low", "normal", "high"]


class Options(_CommonOptions, total=False):
    """The keywords of Client.attention().

    Query i stands at position p = i + q_offset, and the keys at j = k_offset, k_offset + 1, ...
    A score is scaled, capped, given its ALiBi term and its bias, and then masked. A query that
    sees no key gets out = 0 and lse = -inf.

    Attributes:
        scale: Defaults to 1 / sqrt(d).
        causal: Key j is visible only when j <= p.
        q_offset: One value, or one for each sequence. By default the last query stands at the
            last key, as in FlashAttention; 0 is PyTorch's alignment.
        k_offset: One value, or one for each sequence. Defaults to 0.
        window: (left, right): key j is visible only when p - left <= j <= p + right. A side
            that is None or -1 is unbounded.
        sink_tokens: Keys with j < sink_tokens are exempt from the window's left edge.
        softcap: Turns a score s into softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]. Adds -slope * abs(p - j).
        bias: Added to the scores. Broadcasts to [batch, heads, q_len, kv_len].
        mask: Boolean, true where the key is visible. Broadcasts like bias.
        key_ranges: int32 [batch, q_len, 2]. A query with the pair (first, end) sees only the keys
            with first <= j < end.
        block_mask: Boolean, true where a block of queries may see a block of keys. Broadcasts to
            [batch, heads, ceil(q_len / block_size), ceil(kv_len / block_size)].
        block_size: Defaults to 128.
        block_offset: For a shard of the keys that starts inside a block: how many keys of that
            block come before the shard.
        key_indices: int32 [batch, q_len, kv_heads or 1, n]. A query sees only the keys whose
            positions j it lists, and -1 names none. A key that is listed twice counts twice. An
            index that is no key's position is refused. It has no backward pass.
        sinks: [heads]. A logit that joins the softmax's denominator and has no value.
        cu_seqlens_q: Makes the request ragged: q, k, v, key_ranges, key_indices and the results
            drop their batch axis, and sequence b owns q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]].
        cu_seqlens_k: The same for k and v.
        dropout: From 0 to 1: the probability that a weight becomes 0 after the softmax. The other
            weights are divided by 1 - dropout. lse doesn't change.
        seed: Dropout needs one, from 0 to 2**64 - 1. Give the backward pass the same seed, and
            each new forward pass another.
        first_sequence: For a request that is part of a larger one: the sequence at which it
            starts there. It then gets the same dropout as the larger one would.
        first_head: The same for its first head.
        value_dim: With v=None, the first value_dim columns of k take the place of v. They are
            sent and stored once. Their gradient is a part of dk.
        q_scale: For q, k and v in float8_e4m3fn: float32 factors that broadcast to
            [batch, kv_heads]. Each element is multiplied by its factor.
            Defaults to 1.
        k_scale: The same for k.
        v_scale: The same for v. With value_dim, k_scale applies instead.
        transport: "unary", "stream" or "auto", which uses CUDA IPC or shared memory if the
            client has it, and else goes by the size. The result is the same to the bit.
        priority: "low", "normal" or "high": how soon the server runs the request, once it is
            admitted. None starves.
    """

    cu_seqlens_q: Annotated["Integers | None", Field(integers)]
    cu_seqlens_k: Annotated["Integers | None", Field(integers)]
    dropout: Annotated[float | None, Field(real)]
    seed: Annotated[int | None, Field(_seed)]
    first_sequence: Annotated[int, Field(integer)]
    first_head: Annotated[int, Field(integer)]
    value_dim: Annotated[int | None, Field(integer)]
    q_scale: Annotated["float | Floats | None", Field(_floats, "kv_head")]
    k_scale: Annotated["float | Floats | None", Field(_floats, "kv_head")]
    v_scale: Annotated["float | Floats | None", Field(_floats, "kv_head")]


class BackwardOptions(Options, total=False):
    """The keywords of Client.attention_backward(): those of the forward pass, and three more.

    Attributes:
        deterministic: True, the default, gives the same bits on every run and transport. False
            lets a GPU sum dq in any order, which is faster and changes its last bits.
        dlse: The gradient of the loss with respect to lse, in lse's dtype and shape.
        bias_gradient: True asks for Gradients.dbias too.
    """

    deterministic: bool
    dlse: "Array | None"
    bias_gradient: bool


class StepOptions(_CommonOptions, total=False):
    """The keywords of Cache.attend(), which says how they differ from Options."""

    position: int | None


class BatchOptions(_CommonOptions, total=False):
    """The keywords of Client.attend_batch(), which says how they differ from StepOptions."""

    position: int | Sequence[int | None] | None


FIELDS: dict[str, Field] = {
    name: kind.__metadata__[0]
    for name, kind in Options.__annotations__.items()
    if hasattr(kind, "__metadata__")
}


def encode(
    options: Mapping[str, object], heads: int, kv_heads: int
) -> options_pb2.AttentionOptions:
    """Checks the options that have a Field, and returns their message."""
    values = {}
    for name in filter(FIELDS.__contains__, options):
        values[name] = value = FIELDS[name].convert(name, options[name])
        if FIELDS[name].one_for_each == "head" and value is not None:
            # The wire carries a flat list, so the server could not tell that the axes were swapped.
            if value.ndim not in (1, 2) or value.shape[-1] != heads:
                expected = f"a last axis of q's {heads} heads"
                raise invalid(f"{name}.shape", list(value.shape), expected)
            values[name] = value.reshape(-1).tolist()
        elif FIELDS[name].one_for_each == "kv_head" and value is not None:
            if value.ndim > 2 or value.shape[-1:] not in ((), (1,), (kv_heads,)) or not value.size:
                expected = f"a shape that broadcasts to [batch, kv_heads], with {kv_heads} KV heads"
                raise invalid(f"{name}.shape", list(value.shape), expected)
            values[name] = np.broadcast_to(value, (*value.shape[:-1], kv_heads)).ravel().tolist()
    if not values.get("dropout"):  # An older server refuses these, though they change nothing.
        for name in "dropout", "seed", "first_sequence", "first_head":
            values.pop(name, None)
    if options.get("block_mask") is None:
        values.pop("block_size", None)
        values.pop("block_offset", None)
    elif "block_offset" in values:
        bounded(
            "block_offset",
            values["block_offset"] or 0,
            0,
            (values.get("block_size") or BLOCK_SIZE) - 1,
        )
    return options_pb2.AttentionOptions(**values)


def blocks(options: options_pb2.AttentionOptions, q_len: int, kv_len: int) -> tuple[int, int]:
    """Returns the rows and the columns that a block mask has for these lengths."""
    size = options.block_size or BLOCK_SIZE
    return -(-q_len // size), -(-(kv_len + options.block_offset) // size)
