"""Hands a layer that has only a band straight to attnd.Local, where no gradient is needed.

The request is the one that the operator would make. The first layer of a pass plans it, and later
layers that look the same only run it. Whatever is unusual or wrong is left to the operator.
"""

from collections.abc import Set
from typing import Any

import torch

from attnd import Error, Local
from attnd.local._layer_call import LayerCall
from attnd.torch import _default_client
from attnd.torch._flash import SHARED_KEYWORDS
from attnd.torch._library import are_plain
from attnd.transformers import _operator
from attnd.transformers._mask import Mask

_REALS = {"scaling": "scale"} | {name: name for name in SHARED_KEYWORDS}
_IN_THE_MASK = frozenset({"is_causal", "sliding_window", "deterministic"})


def attend(ignored: Set[str], q: Any, k: Any, v: Any, mask: Mask, keywords: dict[str, Any]) -> Any:
    """Takes [batch, heads, length, d], and returns out. Returns None if it needs the operator."""
    client = _operator.registered_client or _default_client.chosen_client()
    if (
        not isinstance(client, Local)
        or not (mask.additive is mask.keys is None)
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or not are_plain(tensors := [q, k, v])
    ):
        return None
    if (sinks := keywords.get("s_aux")) is not None:
        if not are_plain([sinks]) or sinks.device != q.device:
            return None
        tensors.append(sinks.float().resolve_neg().contiguous())
        keywords = keywords | {"s_aux": sinks.shape}  # Each layer has its own values.
    form = (
        *(q.shape, q.stride(), q.dtype, q.device, q.is_neg()),
        *(k.shape, k.stride(), k.dtype, k.device, k.is_neg()),
        *(v.shape, v.stride(), v.dtype, v.device, v.is_neg()),
        *(client, *keywords.items()),
    )
    try:
        call = mask.local_calls.get(form)
    except TypeError:  # A keyword can't be hashed.
        return None
    if call is None:
        if (call := _plan(client, tensors, mask, keywords, ignored)) is None:
            return None
        mask.local_calls[form] = call
    return call.run(tensors)


def _plan(
    local: Local, tensors: list[Any], mask: Mask, keywords: dict[str, Any], ignored: Set[str]
) -> LayerCall | None:
    q, k, v = tensors[:3]
    if any(
        x.ndim != 4 or x.stride(3) != 1 or x.is_neg() or x.device != q.device for x in (q, k, v)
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
    if value is None or name == "s_aux" or name in _IN_THE_MASK:
        return True
    if name == "position_ids":
        return not may_pack
    if name in ("dropout", "output_attentions"):
        return type(value) in (bool, int, float) and not value
    return name in ignored
