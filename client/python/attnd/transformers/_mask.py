"""The mask function: it describes a mask, and builds it only for a model that reads it."""

import copy
import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils import _pytree
from transformers import masking_utils

from attnd.torch._calls import unsupported
from attnd.torch._library import is_recorded
from attnd.transformers._band import Band, find_band
from attnd.transformers._ranges import find_ranges
from attnd.transformers._stand_in import StandIn


class Mask:
    """A mask that looks to a model like eager attention's, of [batch, 1, q_len, kv_len].

    Attributes:
        sizes: Its shape.
        band: None if the rule is something else.
        q_offset: The first query's position, counted from the first key.
        keys: [batch, kv_len], false for padding. None if there is none.
        additive: Set once the model has read the mask. It may have written to it too, so from then
            on nothing else counts.
        local_calls: The plans that the layers share on an attnd.Local; see _direct.py.
    """

    sizes: tuple[int, int, int, int]
    band: Band | None
    q_offset: int
    keys: torch.Tensor | None
    additive: torch.Tensor | None
    local_calls: dict[object, Any]
    _arguments: dict[str, Any]
    _visible: torch.Tensor | None
    _ranges: list[torch.Tensor | None]  # Empty until ranges() has looked.
    _positions: tuple[torch.Tensor, torch.Tensor] | None

    def on_host(self, position_ids: torch.Tensor) -> torch.Tensor:
        """Returns a copy on the CPU. The layers share it, so that only the first one waits."""
        if self._positions is None or self._positions[0] is not position_ids:
            self._positions = position_ids, position_ids.cpu()
        return self._positions[1]

    def ranges(self) -> torch.Tensor | None:
        """Returns the key_ranges that the rule comes to, if it does. The layers share them."""
        if not self._ranges:
            first_key = self._arguments["kv_offset"]
            queries = torch.arange(self.sizes[2]) + int(self.q_offset) + first_key
            found = find_ranges(self._arguments["mask_function"], self.sizes[0], queries)
            if found is not None:
                found = (found - first_key).clamp(0, self.sizes[3]).to(torch.int32)
            self._ranges = [found]
        return self._ranges[0]

    def visible(self) -> torch.Tensor:
        """Returns the dense boolean mask, which the layers share."""
        if self._visible is None:
            self._visible = masking_utils.sdpa_mask(**self._arguments)
        return self._visible

    def materialize(self) -> torch.Tensor:
        if self.additive is None:
            self.additive = masking_utils.eager_mask(**self._arguments)
        return self.additive


class EagerMask(Mask, StandIn):
    """The mask of a pass whose values can be read."""

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 gives its shared layers only the last queries. Their mask stays a rule."""
        whole, q_len = slice(None), self.sizes[2]
        match index:
            case (slice() as rows, slice() as heads, slice() as queries, slice() as keys):
                first, end, step = queries.indices(q_len)
                is_tail = rows == heads == keys == whole and first < end == q_len and step == 1
                if is_tail and first == 0:
                    return self
                is_packed = self.band is not None and self.band.sequence_ids is not None
                if is_tail and self.additive is None and not is_packed:
                    offset = self._arguments["q_offset"] + first
                    return make_mask(
                        **self._arguments | dict(q_length=end - first, q_offset=offset)
                    )
        return super().__getitem__(index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy of a rule is a rule too, and has none of the original's plans."""
        if self.additive is None:
            return make_mask(**self._arguments)
        return copy.deepcopy(self.additive, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the dense mask, since neither a rule's function nor a plan can be pickled."""
        return self.materialize().__reduce_ex__(protocol)


class TracedMask(Mask):
    """The mask of a pass that is recorded or transformed. It acts as a tensor, but is none.

    A tracer would record the reads of a StandIn, and not how the mask is built for them. It runs
    this class as plain Python. The values are unknown, so `keys` may be all true, and `q_offset`
    may be a tensor.
    """

    ndim = 4
    requires_grad = False

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, torch.device(device)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Self:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        probe = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if probe.dtype == self.dtype and probe.device == self.device and not kwargs.get("copy"):
            return self
        return self.materialize().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.materialize(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _pytree.tree_map(_materialized, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.materialize()[_materialized(index)] = _materialized(value)


def _forward(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(mask: TracedMask, *others: Any) -> Any:
        operands = [_materialized(x) for x in (mask, *others)]
        return operation(*(operands[::-1] if reflected else operands))

    return method


# Python looks for an operator on the class, and never asks __getattr__.
for _name in ["getitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(TracedMask, f"__{_name}__", _forward(getattr(operator, _name)))
for _name in ["add", "sub", "mul", "truediv"]:
    setattr(TracedMask, f"__{_name}__", _forward(getattr(operator, _name)))
    setattr(TracedMask, f"__i{_name}__", _forward(getattr(operator, f"i{_name}")))
    setattr(TracedMask, f"__r{_name}__", _forward(getattr(operator, _name), reflected=True))


def _materialized(value: Any) -> Any:
    return value.materialize() if isinstance(value, TracedMask) else value


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **arguments: Any,
) -> Mask | None:
    if isinstance(attention_mask, TracedMask):  # transformers passes on any tensor with four axes.
        return attention_mask
    traced = is_recorded()
    if isinstance(q_offset, torch.Tensor):  # A static cache goes on to advance this counter.
        q_offset = q_offset.clone() if traced else int(q_offset)
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keys is not None:
        keys = keys[:, kv_offset : kv_offset + kv_length].bool()
        if not traced:
            keys = keys.cpu()
            keys = None if keys.all() else keys
            if keys is not None:
                _refuse_leaking_padding(arguments.get("config"), keys)
    unmasked = keys is None and mask_function is masking_utils.bidirectional_mask_function
    if unmasked and arguments.get("allow_is_bidirectional_skip"):
        return None  # As for eager attention. kv_length may then be a guess.

    shape = (batch_size, 1, q_length, kv_length)
    make = TracedMask if traced else EagerMask.shaped
    mask: Mask = make(shape, arguments.get("dtype", torch.float32), arguments.get("device", "cpu"))
    mask.sizes = shape
    mask.band = find_band(mask_function)
    mask.q_offset = q_offset - kv_offset
    mask.keys = keys
    mask.additive = mask._visible = mask._positions = None
    mask._ranges = []
    mask.local_calls = {}
    mask._arguments = arguments | dict(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        allow_is_bidirectional_skip=False,
    )
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and mask.band is None:
        mask.visible()  # torch.compile would not let a checkpointed layer store it in the mask.
    return mask


def leaks_padding(config: object) -> bool:
    """Whether a model mixes its results for padding into real tokens."""
    return getattr(config, "model_type", None) == "recurrent_gemma"


def _refuse_leaking_padding(config: object, keys: torch.Tensor) -> None:
    """At a padded position, attnd's result is not eager attention's. No token may depend on it."""
    if leaks_padding(config) and (keys[:, 1:] > keys[:, :-1]).any():
        got = "padding before a token, which RecurrentGemma's convolution would mix into it"
        raise unsupported("attention_mask", got, "prompts of one length, or one at a time")
