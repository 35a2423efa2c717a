"""The operator that attends for a model whose K and V are in this process."""

import weakref
from typing import Any, cast

import grpc
import torch

from attnd import Client, Error, Local
from attnd.torch import _calls, _operator, get_client
from attnd.torch._default_client import chosen_client
from attnd.torch._dropout import Dropout
from attnd.torch._masks import mask_options
from attnd.torch._request import Request, Rows
from attnd.transformers import _packing, _unread
from attnd.transformers._band import Band
from attnd.transformers._scoring import Scoring
from attnd.v1.attention_pb2 import FEATURE_SPARSE_PATTERNS

registered_client: Client | Local | None = None  # From register(). A graph can't hold a client.
_has_patterns = weakref.WeakKeyDictionary[Client, bool]()


def takes_patterns() -> bool:
    """Whether the server has sparse patterns. Each client asks once."""
    client = registered_client or get_client()
    if isinstance(client, Local):
        return True
    if client not in _has_patterns:
        try:
            _has_patterns[client] = FEATURE_SPARSE_PATTERNS in client.info().features
        except Error as error:
            if error.code != grpc.StatusCode.UNIMPLEMENTED:  # A proxy may pass only some calls.
                raise
            _has_patterns[client] = False
    return _has_patterns[client]


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scoring: Scoring,
    bias: torch.Tensor | None,
    packing: _packing.Packing,
    *,
    sinks: torch.Tensor | None,
    deterministic: bool,
    dropout: Dropout,
    lse_gradient: bool,
    **reals: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes [batch, length, heads, d], and returns out and lse."""
    band, offset = scoring.band, scoring.q_offset
    is_counter = isinstance(offset, torch.Tensor)
    out, lse = _ATTENTION(
        q,
        k,
        v,
        _calls.as_tensor("s_aux", sinks),
        scoring.dense if scoring.pattern is None else scoring.pattern,
        scoring.keys,
        bias,
        band.sequence_ids,
        offset if is_counter else None,
        packing.position_ids,
        _calls.as_tensor("cu_seq_lens_q", packing.cu_seq_lens_q),
        _calls.as_tensor("cu_seq_lens_k", packing.cu_seq_lens_k),
        seed=dropout.seed,
        dropout=dropout.probability,
        lse_gradient=lse_gradient,
        causal=band.causal,
        left=band.left,
        right=band.right,
        q_offset=0 if is_counter else offset,
        deterministic=deterministic,
        **{name: _calls.real(name, value) for name, value in reals.items()},
    )
    return out, lse


def _plan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None = None,
    dense: torch.Tensor | None = None,
    keys: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    sequence_ids: torch.Tensor | None = None,
    counter: torch.Tensor | None = None,
    *packing: torch.Tensor | None,
    stays_on_gpu: bool,
    causal: bool = False,
    left: int | None = None,
    right: int | None = None,
    q_offset: int = 0,
    **options: Any,
) -> Request:
    packed = _packing.Packing(*packing)
    has_ends = packed.cu_seq_lens_q is not None and packed.cu_seq_lens_k is not None
    if has_ends and sequence_ids is not None and sequence_ids.shape[1] == k.shape[1]:
        sequence_ids = None  # The ends say the same, and reading these may be a wait.
    band = Band(causal, left, right, sequence_ids)
    scoring = Scoring(q_offset if counter is None else cast("int", counter), band, keys, dense)
    if dense is not None and dense.dtype == torch.int32:  # No mask has that dtype.
        scoring.pattern, scoring.dense = dense, None
    options["sinks"] = sinks
    if stays_on_gpu and _unread.suits(scoring, packed):
        return Request(options | _unread.options(scoring, bias, packed, q, k.shape[1]))
    scoring.simplify()
    if ragged := _packing.complete(scoring, bias, packed, k.shape[1]):
        ids = scoring.band.sequence_ids
        end = None if ids is None else ids.shape[1]  # A static cache has more slots.
        options |= scoring.band.options() | ragged
        return Request(options, Rows(flatten=True), Rows((slice(None), slice(end)), flatten=True))

    rows = Rows()
    if scoring.dense is not None:
        options |= mask_options(scoring.dense, unread=stays_on_gpu)
    else:
        options |= band.options() | dict(q_offset=scoring.q_offset) | scoring.pattern_options()
        end = None
        if causal and scoring.bias is None:
            # A static cache returns all its slots. Those past the last query need not travel.
            end = scoring.q_offset + q.shape[1]
            if end != k.shape[1]:
                rows = Rows((slice(None), slice(end)))
        if scoring.keys is not None and not (visible := scoring.keys[:, :end]).all():
            options["mask"] = visible[:, None, None]
    if scoring.bias is not None:
        options["bias"] = scoring.bias
    return Request(options, keys=rows)


_ATTENTION = _operator.Attention(
    "model_attention",
    _plan,
    [
        *("query", "key", "value", "s_aux", "attention_mask", "visible_keys", "position_bias"),
        *("sequence_ids", "q_offset_counter", *_packing.Packing._fields),
    ],
    ["bool causal=False", "SymInt? left=None", "SymInt? right=None", "SymInt q_offset=0"],
    sinks="s_aux",
    bias="position_bias",
    read_by_host=["cu_seq_lens_q", "cu_seq_lens_k"],
    client=lambda: registered_client or chosen_client(),
)
