"""The attention function that models call."""

import reprlib
import sys
from typing import Any

import torch

from attnd.torch import _calls, _dropout, _flash
from attnd.transformers import _direct, _joined, _operator, _packing, _scoring
from attnd.transformers._layer import NO_GRADIENTS
from attnd.transformers._mask import EagerMask, TracedMask
from attnd.transformers._resident import Joined, Resident
from attnd.transformers._top_keys import BUILDER, TopKeys

_CACHED = (Resident, Joined)

# Models hand down whatever forward() was given. These don't bear on attention, or are already in
# the mask.
IRRELEVANT = frozenset(
    {
        "cache_position",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)


def attend(
    ignored: frozenset[str],
    /,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, length, d], and returns [batch, length, heads, dv] and no weights.

    Where there is a mask it says what is visible, as in eager attention. But position_ids that
    restart also keep their sequences apart, as in FlashAttention.
    """
    # A model's token waits for the host, so the commonest call on a Local takes the shortest way.
    if type(attention_mask) is EagerMask and not torch.compiler.is_dynamo_compiling():
        out = _direct.attend(ignored, query, key, value, attention_mask, keywords)
        if out is not None:
            return out, None
    # A step changes a cache on the server, so it has no place in a graph.
    function = _attend_uncompiled if isinstance(key, _CACHED) else _attend
    return function(ignored, module, query, key, value, attention_mask, **keywords), None


def _attend(
    ignored: frozenset[str],
    /,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> torch.Tensor:
    if output_attentions:
        raise _calls.unsupported("output_attentions", True, "False: attnd never forms the weights")
    options = {name: others.pop(name, None) for name in _flash.SHARED_KEYWORDS}
    options |= dict(scale=scaling, sinks=s_aux)
    if "indices" in others and attention_mask is not None and _masks_its_indices(module):
        del others["indices"]
    _refuse_unknown(module, others, ignored)

    batch, heads, q_len, _ = query.shape
    scores = (batch, heads, q_len, kv_len := key.shape[2])
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        scoring = _scoring.without_mask(bool(causal), sliding_window, q_len, kv_len)
    else:
        learned = (query, key, value, s_aux, sinks, position_bias)
        trains = isinstance(attention_mask, TopKeys) and (
            dropout != 0 or any(x is not None and _calls.needs_gradient(x) for x in learned)
        )
        scoring = _scoring.from_mask(
            attention_mask, scores, takes_patterns=_operator.takes_patterns, trains=trains
        )
    positions = _packing.restarting(position_ids, attention_mask, batch, q_len)
    packing = _packing.Packing(positions, cu_seq_lens_q, cu_seq_lens_k)
    bias = position_bias
    if bias is not None:
        bias = _scoring.check_broadcasts("position_bias", bias, scores)
    if sinks is not None:
        sinks = _scoring.check_broadcasts("sinks", sinks, (batch, heads, q_len, 1))

    q = _calls.autocast(query).transpose(1, 2)
    if not (isinstance(key, _CACHED) and isinstance(value, _CACHED)):
        k, v = (_calls.autocast(x).transpose(1, 2) for x in (key, value))
        options["deterministic"] = deterministic is None or bool(deterministic)
        options["dropout"] = _dropout.draw("dropout", dropout, q)
        options["lse_gradient"] = sinks is not None
        if scoring.dense is not None and _calls.needs_gradient(scoring.dense):
            # Some models add a learned bias to their mask.
            bias, scoring.dense = scoring.dense if bias is None else bias + scoring.dense, None
        return _sunk(*_operator.attend(q, k, v, scoring, bias, packing, **options), sinks)

    if dropout != 0:
        raise _calls.unsupported("dropout", dropout, "0 with a Cache (is the model in eval mode?)")
    _calls.refuse_gradients(attention_mask=scoring.dense, position_bias=bias)
    _calls.refuse_gradients(NO_GRADIENTS, query=query, s_aux=s_aux, sinks=sinks)
    if isinstance(attention_mask, TracedMask):
        scoring.simplify()
    if _packing.complete(scoring, bias, packing, kv_len):
        raise _calls.unsupported("the batch", "packed sequences", "one a row with a Cache")
    scoring.options = options
    if isinstance(key, Joined) or isinstance(value, Joined):
        return _sunk(*_joined.attend(q, key, value, scoring), sinks)
    return _sunk(*key.layer.attend(_operator.registered_client, q, key, value, scoring), sinks)


_attend_uncompiled = _calls.uncompiled(_attend)


def _sunk(out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Gives each query one more key, whose score is its sink and whose value is zero."""
    if sinks is None:
        return out
    share = torch.sigmoid(lse[..., None] - sinks.transpose(1, 2))
    return (out * share).to(out.dtype)


def _masks_its_indices(module: object) -> bool:
    """Whether the top-k keys that a model names are also all that its mask shows.

    The models that build their mask with this function do so for all but FlashAttention.
    """
    return hasattr(sys.modules[type(module).__module__], BUILDER)


def _refuse_unknown(module: object, keywords: dict[str, Any], ignored: frozenset[str]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in ignored:
            got = "a tensor" if isinstance(value, torch.Tensor) else reprlib.repr(value)
            raise _calls.unsupported(
                name,
                f"{got} from {type(module).__name__}",
                "a keyword that attnd knows. If the result doesn't depend on it, "
                f"call register(ignore=[{name!r}])",
            )
