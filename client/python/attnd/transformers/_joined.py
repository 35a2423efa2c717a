"""Attends to cached keys and to others that a model has put after them, as DeepSeek-V4 does.

The other keys are in this process. Each part gets a request of its own, and lse merges the two.
"""

from dataclasses import replace

import torch

from attnd.torch import _calls, _dropout
from attnd.transformers import _operator
from attnd.transformers._band import Band
from attnd.transformers._layer import NO_GRADIENTS
from attnd.transformers._packing import Packing
from attnd.transformers._resident import Joined, reads_resident
from attnd.transformers._scoring import Scoring


def attend(
    q: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes q as [batch, length, heads, d], and returns out and lse."""
    if not (isinstance(key, Joined) and isinstance(value, Joined)):
        raise reads_resident()
    if scoring.dense is None or scoring.bias is not None:
        got = "cached keys joined with others"
        raise _calls.unsupported("key", got, "a dense mask with them, and no position_bias")
    _calls.refuse_gradients(NO_GRADIENTS, key=key.others, value=value.others)
    cached = key.resident.shape[2]
    mask = scoring.dense.expand(-1, -1, -1, key.shape[2])

    # The step comes last, so that a failure before it leaves the server's cache as it was.
    others = _attend_to_others(q, key.others, value.others, mask[..., cached:], scoring)
    scoring = replace(scoring, q_offset=cached - q.shape[1], dense=mask[..., :cached])
    out, lse = key.resident.layer.attend(
        _operator.registered_client, q, key.resident, value.resident, scoring
    )
    if others is None:
        return out, lse
    other_out, other_lse = others
    share = torch.sigmoid(other_lse - lse).masked_fill(other_lse == -torch.inf, 0)
    merged = torch.lerp(out.float(), other_out.float(), share[..., None])
    return merged.to(out.dtype), torch.logaddexp(lse, other_lse)


def _attend_to_others(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Sends only the keys that some query sees. Returns None if there are none."""
    visible = mask if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min)
    seen = visible.flatten(0, 2).any(0)
    if not seen.any():
        return None
    k, v = (_calls.autocast(x[:, :, seen]).transpose(1, 2) for x in (k, v))
    return _operator.attend(
        q,
        k,
        v,
        Scoring(0, Band(), dense=mask[..., seen]),
        None,
        Packing(None, None, None),
        deterministic=True,
        dropout=_dropout.draw("dropout", 0.0, q),
        lse_gradient=False,
        **scoring.options | dict(sinks=None),  # The step counts them.
    )
