"""The table of a call's tensors: which way each travels, and what its axes are."""

import enum
from typing import Literal, NamedTuple

from attnd.v1 import tensor_pb2 as pb
from attnd.v1.attention_pb2 import AttendRequest, AttendResponse, AttendStreamResponse

Answer = AttendResponse | AttendStreamResponse.Accepted
_Pass = Literal["forward", "backward"] | None


class Axes(enum.Enum):
    """The first axes of a tensor, which decide how it is split."""

    QUERIES = "[batch, q_len, heads, ...], or [tokens, heads, ...] in a ragged request"
    KEYS = "[batch, kv_len, kv_heads, ...], or [tokens, kv_heads, ...] in a ragged request"
    SCORES = "broadcasts to [batch, heads, q_len, kv_len]"
    HEADS = "[batch, heads]"
    BLOCKS = "broadcasts to [batch, heads, blocks of queries, blocks of keys]"
    RANGES = "[batch, q_len, ...], or [tokens, ...] in a ragged request"
    LISTS = "[batch, q_len, kv_heads or 1, ...], or the same without batch in a ragged request"


class Role(NamedTuple):
    number: pb.TensorRole
    axes: Axes
    input_of: _Pass = None  # The backward pass also takes the inputs of the forward pass.
    output_of: _Pass = None
    dtype: str | None = None  # None stands for any floating-point dtype.


# Each name is also that of the tensor's field in the messages. A stream sends inputs in this order.
ROLES = {
    "bias": Role(pb.TENSOR_ROLE_BIAS, Axes.SCORES, input_of="forward"),
    "mask": Role(pb.TENSOR_ROLE_MASK, Axes.SCORES, input_of="forward", dtype="bool"),
    "block_mask": Role(pb.TENSOR_ROLE_BLOCK_MASK, Axes.BLOCKS, input_of="forward", dtype="bool"),
    "key_ranges": Role(pb.TENSOR_ROLE_KEY_RANGES, Axes.RANGES, input_of="forward", dtype="int32"),
    "key_indices": Role(pb.TENSOR_ROLE_KEY_INDICES, Axes.LISTS, input_of="forward", dtype="int32"),
    "k": Role(pb.TENSOR_ROLE_K, Axes.KEYS, input_of="forward"),
    "v": Role(pb.TENSOR_ROLE_V, Axes.KEYS, input_of="forward"),
    "q": Role(pb.TENSOR_ROLE_Q, Axes.QUERIES, input_of="forward"),
    "dout": Role(pb.TENSOR_ROLE_DOUT, Axes.QUERIES, input_of="backward"),
    "out": Role(pb.TENSOR_ROLE_OUT, Axes.QUERIES, input_of="backward", output_of="forward"),
    "lse": Role(pb.TENSOR_ROLE_LSE, Axes.QUERIES, input_of="backward", output_of="forward"),
    "dlse": Role(pb.TENSOR_ROLE_DLSE, Axes.QUERIES, input_of="backward"),
    "dq": Role(pb.TENSOR_ROLE_DQ, Axes.QUERIES, output_of="backward"),
    "dk": Role(pb.TENSOR_ROLE_DK, Axes.KEYS, output_of="backward"),
    "dv": Role(pb.TENSOR_ROLE_DV, Axes.KEYS, output_of="backward"),
    "dsinks": Role(pb.TENSOR_ROLE_DSINKS, Axes.HEADS, output_of="backward"),
    "dbias": Role(pb.TENSOR_ROLE_DBIAS, Axes.SCORES, output_of="backward"),
}
BACKWARD_INPUTS = [name for name, role in ROLES.items() if role.input_of == "backward"]
OF_SCORES = [name for name, role in ROLES.items() if role.axes is Axes.SCORES and role.input_of]
BROADCAST = [*OF_SCORES, "block_mask"]
OF_QUERIES = ["key_ranges", "key_indices"]  # These options have a row for each query.
PATTERNS = ["block_mask", *OF_QUERIES]


def input_of(request: AttendRequest, name: str) -> pb.Tensor:
    tensor: pb.Tensor = getattr(request.backward if name in BACKWARD_INPUTS else request, name)
    return tensor


def output_region(request: AttendRequest, name: str) -> pb.RegionSlice:
    holder = request.backward if ROLES[name].output_of == "backward" else request
    place: pb.RegionSlice = getattr(holder, f"{name}_region")
    return place


def output_of(answer: Answer, name: str) -> pb.Tensor:
    holder = answer.gradients if ROLES[name].output_of == "backward" else answer
    tensor: pb.Tensor = getattr(holder, name)
    return tensor
