"""Hands a layer that has only a band straight to attnd.Local, where no gradient is needed.

The request is the one that the operator would make. The first layer of a pass plans it, and later
layers that look the same only run it. Whatever is unusual or wrong is left to the operator.
"""

from collections.abc import Set
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from attnd import Error, Local
from attnd.local._layer_call import LayerCall
from attnd.torch import _default_client
from attnd.torch._flash import SHARED_KEYWORDS
from attnd.torch._library import are_plain
from attnd.transformers import _operator
from attnd.transformers._mask import Mask

_REALS = {"scaling": "scale"} | {name: name for name in SHARED_KEYWORDS}
_IN_THE_MASK = frozenset({"is_causal", "sliding_window", "deterministic"})
# The operator uses these even if register() was told to ignore them.
_NEVER_IGNORED = frozenset({*_REALS, "sinks", "position_bias", "cu_seq_lens_q", "cu_seq_lens_k"})


class _Known(NamedTuple):
    guards: Any
    call: LayerCall


def attend(ignored: Set[str], q: Any, k: Any, v: Any, mask: Mask, keywords: dict[str, Any]) -> Any:
    """Takes [batch, heads, length, d], and returns out. Returns None if it needs the operator."""
    client = _operator.registered_client or _default_client.chosen_client()
    if (
        not isinstance(client, Local)
        or not (mask.additive is mask.keys is None)
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
    ):
        return None
    tensors = [q, k, v]
    if (sinks := keywords.get("s_aux")) is not None:
        tensors.append(sinks)
        keywords = keywords | {"s_aux": None}  # Each layer has its own.
    form = client, len(tensors), *keywords.items()
    try:
        known = mask.local_calls.get(form)
    except TypeError:  # A keyword can't be hashed.
        return None
    if known is None or not known.guards.check(*tensors):
        if (call := _plan(client, tensors, mask, keywords, ignored)) is None:
            return None
        # In one quick call, these compare the types, layouts and devices of tensors, and the
        # dispatcher's state, such as autocast.
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        known = mask.local_calls[form] = _Known(guards, call)
    if sinks is not None:
        tensors[3] = sinks.float().contiguous()
    return known.call.run(tensors)


def _plan(
    local: Local, tensors: list[Any], mask: Mask, keywords: dict[str, Any], ignored: Set[str]
) -> LayerCall | None:
    q, k, v, *sinks = tensors
    if (
        torch._C._is_any_autocast_enabled()
        or not are_plain(tensors)
        or any(x.is_neg() or x.device != q.device for x in tensors)
        or not (q.ndim == k.ndim == v.ndim == 4)
        or (sinks and not (sinks[0].is_floating_point() and sinks[0].shape == q.shape[1:2]))
    ):
        return None
    batch, q_len, kv_len, band = len(q), q.shape[2], k.shape[2], mask.band
    if (
        band is None
        or band.sequence_ids is not None
        or mask.sizes != (batch, 1, q_len, kv_len)
        or mask.q_offset != kv_len - q_len
        or q.itemsize == 1  # The operator refuses FP8.
    ):
        return None
    options = band.options()
    for name, value in keywords.items():
        if name in _REALS and type(value) is float:
            options[_REALS[name]] = value
        elif not _changes_nothing(name, value, ignored, may_pack=batch == 1 and q_len > 1):
            return None
    try:
        return LayerCall(local._device_of(q), tensors, options)
    except Error:
        return None


def _changes_nothing(name: str, value: object, ignored: Set[str], *, may_pack: bool) -> bool:
    if value is None or name in _IN_THE_MASK:
        return True
    if name == "position_ids":
        return not may_pack
    if name in ("dropout", "output_attentions"):
        return type(value) in (bool, int, float) and not value
    return name in ignored and name not in _NEVER_IGNORED
