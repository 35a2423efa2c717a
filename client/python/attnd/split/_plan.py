"""Cuts a stateless request into parts that can be computed independently.

Nothing here touches the network. tests/vectors/split.json holds both clients to the same plans.
"""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd.wire._options import FIELDS, blocks
from attnd.wire._request import WireRequest
from attnd.wire._roles import BROADCAST, OF_QUERIES, ROLES, Axes
from attnd.wire._tensors import HostTensor, cut_scores

# This counts inputs and outputs together. A smaller part would not earn its thread and its call.
_LEAST_PART_BYTES = 8 << 20
# Each part is sent the bias, masks and patterns that the parts share, so a split adds bytes.
_MOST_GROWTH = 1.5
_MOST_SEQUENCES, _MOST_HEADS = 2**29, 2**16  # The limits of first_sequence and first_head.


class Part(NamedTuple):
    """Some sequences under some KV heads, with the query heads that read those."""

    whole: WireRequest
    sequences: slice
    kv_heads: slice
    ends: NDArray[np.int64]  # Its own columns of what _sequence_ends() returns.

    @property
    def heads(self) -> slice:
        group = self.whole.specs["q"].shape[-2] // self.whole.specs["k"].shape[-2]
        return slice(self.kv_heads.start * group, self.kv_heads.stop * group)

    def view(self, name: str, tensor: HostTensor, *, flat: bool = False) -> HostTensor:
        """Returns what it has of a tensor. With `flat`, the tokens of a batch become one axis."""
        axes, bits = ROLES[name].axes, tensor.bits
        side, heads = (1, self.kv_heads) if axes is Axes.KEYS else (0, self.heads)
        if axes in (Axes.RANGES, Axes.LISTS):
            heads = self.kv_heads if axes is Axes.LISTS and bits.shape[-2] > 1 else slice(None)
        tokens = slice(*self.ends[side, [0, -1]])
        if axes in (Axes.SCORES, Axes.BLOCKS):
            longest = np.diff(self.ends).max(1).tolist()
            corner = blocks(self.whole.options, *longest) if axes is Axes.BLOCKS else longest
            bits = cut_scores(bits, self.sequences, heads, *map(slice, corner))
        elif axes is Axes.HEADS:
            bits = bits[self.sequences, heads]
        elif self.whole.options.cu_seqlens_q:
            bits = bits[tokens, heads]
        elif flat:
            bits = bits.reshape(-1, *bits.shape[2:])[tokens, heads]
        else:
            bits = bits[self.sequences, :, heads]
        return HostTensor(tensor.dtype, bits)

    def request(self) -> WireRequest:
        options = copy.deepcopy(self.whole.options)
        for name, field in FIELDS.items():
            if field.one_for_each and (values := getattr(options, name)):
                width, columns = 1, slice(None)
                if field.one_for_each == "head":
                    width, columns = self.whole.specs["q"].shape[-2], self.heads
                elif field.one_for_each == "kv_head":
                    width, columns = self.whole.specs["k"].shape[-2], self.kv_heads
                rows = np.reshape(list(values), (-1, width))  # One for all sequences, or for each.
                values[:] = cut_scores(rows, self.sequences, columns).ravel().tolist()
        if options.cu_seqlens_q:
            ends = (self.ends - self.ends[:, :1]).tolist()
            options.cu_seqlens_q[:], options.cu_seqlens_k[:] = ends
        if options.dropout:
            options.first_sequence += self.sequences.start
            options.first_head += self.heads.start
        inputs = {name: self.view(name, tensor) for name, tensor in self.whole.inputs.items()}
        return self.whole.with_inputs(inputs, options)


def plan_parts(request: WireRequest, most: int) -> list[Part]:
    """Returns at most `most` parts that cover the request once, or none if splitting would not pay.

    A malformed request stays whole, so that the server can name its fault.
    """
    most = min(most, request.tensor_bytes // _LEAST_PART_BYTES)
    if most < 2 or (ends := _sequence_ends(request)) is None:
        return []
    scores = [(name, x) for name, x in request.inputs.items() if name in BROADCAST + OF_QUERIES]
    other_bytes = request.tensor_bytes - sum(x.bits.nbytes for _, x in scores)
    for *_, sequences, groups in sorted(_grids(ends.sum(0), request.specs["k"].shape[-2], most)):
        if not _keeps_sums_whole(request, len(sequences) - 1, len(groups) - 1):
            continue
        parts = [
            Part(request, slice(first, end), slice(*group), ends[:, first : end + 1])
            for first, end in itertools.pairwise(sequences)
            for group in itertools.pairwise(groups)
        ]
        score_bytes = sum(part.view(*each).bits.nbytes for part in parts for each in scores)
        if other_bytes + score_bytes <= _MOST_GROWTH * request.tensor_bytes:
            break  # At the latest this happens for the grid of one part.
    return parts if len(parts) > 1 else []


def _keeps_sums_whole(request: WireRequest, rows: int, columns: int) -> bool:
    """Whether a grid cuts no axis that dbias is summed over, which would change its bits.

    A ragged request's sequences stay together too, since a part has only a corner of the bias.
    """
    if "dbias" not in request.outputs:
        return True
    batch, heads = (1, 1, 1, 1, *request.outputs["dbias"].shape)[-4:-2]
    may_part_sequences = batch > 1 and not request.options.cu_seqlens_q
    return (rows == 1 or may_part_sequences) and (columns == 1 or heads > 1)


def _sequence_ends(request: WireRequest) -> NDArray[np.int64] | None:
    """Returns where the sequences end: one row for q, and one for k, both starting at 0.

    Returns None if the request is empty, or if its axes and lists don't fit each other.
    """
    q, k, v = (request.specs.get(name, request.specs["k"]).shape for name in "qkv")
    options, heads = request.options, q[-2]
    if k[:-1] != v[:-1] or q[:-3] != k[:-3] or 0 in q + k + v or heads % k[-2]:
        return None
    if "key_indices" in request.specs and request.specs["key_indices"].shape[-2] not in (1, k[-2]):
        return None
    if len(q) == 4:
        ends = np.outer([q[1], k[1]], np.arange(q[0] + 1))
    elif len(options.cu_seqlens_q) == len(options.cu_seqlens_k) > 1:
        ends = np.array([list(options.cu_seqlens_q), list(options.cu_seqlens_k)])
    else:
        return None
    batch, widths = ends.shape[1] - 1, dict(sequence=1, head=heads, kv_head=k[-2])
    fits = (
        ends[:, [0, -1]].tolist() == [[0, math.prod(q[:-2])], [0, math.prod(k[:-2])]]
        and (ends[:, 1:] >= ends[:, :-1]).all()
        and all(
            len(getattr(options, name)) in (0, widths[each], batch * widths[each])
            for name, (_, each) in FIELDS.items()
            if each
        )
        and 0 <= options.first_sequence <= _MOST_SEQUENCES - batch
        and 0 <= options.first_head <= _MOST_HEADS - heads
        and len(options.sinks) <= heads  # The sequences share one row of sinks.
    )
    return ends if fits else None


def _grids(tokens: NDArray[np.int64], kv_heads: int, most: int) -> Iterator[tuple[Any, ...]]:
    """Yields each grid's rank, and then its bounds between sequences and between KV heads.

    The largest part sets the time. Among equals, whole sequences win: they need no gathering.
    """
    # This is twice the middle of each sequence. A sequence goes to the run that holds its middle.
    middles = tokens[:-1] + tokens[1:]
    for rows in range(1, min(most, len(middles)) + 1):
        inner = np.searchsorted(middles * rows, 2 * tokens[-1] * np.arange(1, rows))
        sequences = sorted({0, *inner.tolist(), len(middles)})
        longest = int(np.diff(tokens[sequences]).max())
        for columns in range(1, min(most // rows, kv_heads) + 1):
            groups = [kv_heads * column // columns for column in range(columns + 1)]
            yield longest * -(-kv_heads // columns), columns, rows, sequences, groups
