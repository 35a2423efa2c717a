"""One layer of a Cache.

A model first updates its cache and then calls attention with what came back. To make that one round
trip, the update sends nothing: it returns stand-ins that carry the new tokens to the attention
function.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any, Self

import grpc
import torch
from transformers import cache_utils

from attnd import Client, Error, Local
from attnd._errors import reworded
from attnd.torch import _calls
from attnd.transformers._latent_form import LatentForm
from attnd.transformers._resident import Resident, reads_resident
from attnd.transformers._rows import Rows
from attnd.transformers._scoring import Scoring
from attnd.transformers._stand_in import StandIn

NO_GRADIENTS = "none flows through attnd.transformers.Cache"


class Layer(cache_utils.DynamicLayer):
    """One layer's view of Rows. Cache does whatever changes all layers at once."""

    is_croppable = True
    supports_early_init = False
    leaks_padding = False  # Whether the model mixes its results for padding into real tokens.

    def __init__(self, rows: Rows, index: int, sliding_window: int | None, undoes: bool) -> None:
        cache_utils.DynamicLayer.__init__(self)
        self.is_sliding = sliding_window is not None
        self.sliding_window = sliding_window
        self._rows = rows
        self._index = index
        self._undoes = undoes  # Whether a failed step takes back its whole pass.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A model that loops over its layers adds copies of them to its empty cache."""
        twin = copy.copy(self)
        if id(self._rows) not in memo and not any(self._rows.lengths):
            twin._index = self._rows.add_like(self._index)
            memo = {id(self._rows): self._rows}  # The twin shares them.
        twin.__dict__.update(copy.deepcopy(vars(twin), memo))
        return twin

    @_calls.uncompiled
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Resident, Resident]:
        _calls.refuse_gradients(NO_GRADIENTS, key=key_states, value=value_states)
        length, first = self.get_seq_length(), self._rows.lengths[0]
        behind = self._index > 0 and length + key_states.shape[2] != first
        if self._index == 0 and self._rows.has_window():
            # One more append could free the keys that a window needs to go back. A layer that is
            # empty may be unused, and going back to it needs no keys.
            length = min(filter(None, self._rows.lengths), default=0)
            behind = length != first
        if behind and first == 0:
            got = f"one that uses its cache's layer {self._index} before the first"
            raise _calls.unsupported("the model", got, "each in turn: it needs a local cache")
        if not self._undoes and (behind or self._rows.mid_step):
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                "a pass was interrupted, and the cache's layers that aren't attention can't go "
                "back: call reset()",
            )
        if behind:
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                "the cache's layers differ in length, as after an interrupted pass: "
                f"call crop({length - first}) to keep the {length} tokens from before it",
            )
        self._rows.mid_step = True
        length += key_states.shape[2]
        return Resident.of(self, length, key_states), Resident.of(self, length, value_states)

    def attend(
        self,
        client: Client | Local | None,
        q: torch.Tensor,
        k: Resident,
        v: Resident,
        scoring: Scoring,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes q as [batch, length, heads, d], and returns out and lse."""
        new_k, new_v = k.unsent, v.unsent
        new = new_k.shape[2]
        current = k.shape[2] == v.shape[2] == self.get_seq_length() + new
        if not current or v.layer is not self or new_v.shape[2] != new:
            raise reads_resident()  # It is not what the server holds, or would hold.
        _calls.refuse_gradients(NO_GRADIENTS, key=new_k, value=new_v)
        new_k = _calls.autocast(new_k).transpose(1, 2)
        new_v = _calls.autocast(new_v).transpose(1, 2)
        if new not in (0, q.shape[1]):
            expected = f"query's {q.shape[1]}: a Cache is for self-attention"
            raise _calls.unsupported("key", f"{new} new tokens", expected)
        beyond_window = 0
        if self.sliding_window and scoring.band.left is None:
            # As in DynamicCache, a window that the mask lacks limits only what later passes see.
            past, length = k.past, k.shape[2]
            if past < self.sliding_window:
                scoring.band = dataclasses.replace(scoring.band, left=length)
            elif length > past + 1:
                beyond_window = scoring.widen(self.sliding_window - 1, past, q.shape, length)
        try:
            form = k.latent_form if k.latent_form is v.latent_form else None
            if self._index == 0 and k.shape[2] == new:
                self._rows.choose_form(client, None if form is None else form.keys.shape[3])
            if not self._rows.keeps_latents:
                result = self._step(client, q, new_k, new_v, scoring)
            elif form is not None:
                result = self._step_on_latents(client, q, form, new, scoring)
            else:
                got = f"one whose layer {self._index} has no plain latent form"
                raise _calls.unsupported("the model", got, "latents in each: pass latent=False")
        except BaseException as error:
            if self._undoes:
                # A layer that an earlier failure left behind stays behind.
                self._rows.lengths = [min(own, k.past) for own in self._rows.lengths]
            if beyond_window and isinstance(error, Error) and error.reason == "CACHE_KEYS_FREED":
                cause = (
                    f"the mask reaches {beyond_window} keys beyond layer {self._index}'s window: "
                    "make the Cache with rollback_tokens for those, besides any that crop() takes"
                )
                raise reworded(error, f"{error.message}; {cause}") from None
            raise
        k.is_sent = v.is_sent = True  # Later layers may share them.
        self.is_initialized = True
        return result

    def _step(
        self,
        client: Client | Local | None,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._index == 0 and k.shape[1] > 0:
            self._rows.begin_pass(client, k, v, scoring)
        return self._rows.attend(self._index, q, k, v, scoring)

    def _step_on_latents(
        self,
        client: Client | Local | None,
        q: torch.Tensor,
        form: LatentForm,
        new: int,
        scoring: Scoring,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if scoring.options.get("scale") is None:  # The default would follow the latents' width.
            scoring.options["scale"] = q.shape[3] ** -0.5
        k = form.keys[:, :new].to(q.dtype)
        out, lse = self._step(client, form.queries(q), k, k[..., : form.rank], scoring)
        return form.output(out), lse

    def get_seq_length(self) -> int:
        return self._rows.lengths[self._index]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0  # Freed keys count too, as on the server.

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length  # Its earlier name.

    def _nothing(self, *args: Any) -> None:
        pass

    lazy_initialization = offload = prefetch = crop = reorder_cache = _nothing
    batch_repeat_interleave = batch_select_indices = _nothing

    def reset(self) -> None:
        self.is_initialized = False

    @property
    def keys(self) -> torch.Tensor | None:
        """A model may ask whether there are any. It can't read them, or attend to them."""
        if not self.is_initialized:
            return None
        return _Unreadable.shaped(self._rows.key_shape(self._index), torch.float32, "cpu")

    @keys.setter
    def keys(self, _: None) -> None:
        pass


class _Unreadable(StandIn):
    def materialize(self) -> torch.Tensor:
        raise reads_resident()


# For each layer of transformers whose K and V can go to the server, the class that holds the rest
# of its state. They go by name, since earlier releases lack some.
_OTHER_STATE = {
    "DynamicLayer": None,
    "DynamicSlidingWindowLayer": None,
    "DynamicCompressedLayer": "DynamicCompressedLayer",  # The keys of an indexer.
    "DynamicSlidingWindowCompressedLayer": "DynamicCompressedLayer",
    "LinearAttentionAndFullAttentionLayer": "LinearAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionLayer",
}


def is_replaceable(local: object) -> bool:
    """Whether a layer of a DynamicCache has K and V that the server can hold."""
    return type(local).__module__ == cache_utils.__name__ and type(local).__name__ in _OTHER_STATE


def has_other_state(local: object) -> bool:
    """Whether a layer of a DynamicCache holds anything that the server can't."""
    if is_replaceable(local):
        return _OTHER_STATE[type(local).__name__] is not None
    return type(local).__name__ != "DummyLayer"


def note_empty_state(local: Any) -> None:
    """Keeps a copy of an empty layer's attributes, for restore_empty_state()."""
    # record_past is the caller's setting.
    state = {name: value for name, value in vars(local).items() if name != "record_past"}
    local._empty_state = copy.deepcopy(state)


def restore_empty_state(layer: object) -> None:
    """Drops a layer's local state.

    transformers only fills some states with zeros. They would keep their batch size, and those from
    inference mode can't be written outside it.
    """
    with torch.inference_mode(False):
        vars(layer).update(copy.deepcopy(getattr(layer, "_empty_state", {})))


def replace_layer(local: Any, rows: Rows, index: int, undoes: bool) -> Layer:
    """Returns the layer that stands for `local`, which is replaceable and empty."""
    kind = _with_state(_OTHER_STATE[type(local).__name__])
    layer = kind(rows, index, getattr(local, "sliding_window", None), undoes)
    if kind is not Layer:
        layer.__dict__.update(local.__dict__ | layer.__dict__)
    return layer


@functools.cache
def _with_state(name: str | None) -> type[Layer]:
    if name is None:
        return Layer
    # The other class comes first, so that it crops, reorders and resets its own state.
    other = getattr(cache_utils, name)

    def reset(self: Layer) -> None:
        other.reset(self)
        Layer.reset(self)

    own = dict(__init__=Layer.__init__, get_seq_length=Layer.get_seq_length, reset=reset)
    return type(f"Resident{name}", (other, Layer), own)
