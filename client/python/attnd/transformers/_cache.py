"""A transformers Cache whose K and V stay on the server."""

from collections.abc import Mapping
from typing import Self

import torch
import transformers

import attnd
from attnd._errors import invalid
from attnd.torch._calls import unsupported
from attnd.torch._default_client import server_client
from attnd.transformers import _operator
from attnd.transformers._attachment import Attachment
from attnd.transformers._layer import (
    has_other_state,
    is_replaceable,
    note_empty_state,
    replace_layer,
    restore_empty_state,
)
from attnd.transformers._mask import leaks_padding
from attnd.transformers._rows import Rows
from attnd.transformers._shapes import Shapes, hints_of, widest_latent
from attnd.wire._options import flag


class Cache(transformers.Cache):
    """A replacement for DynamicCache, for a model that has attn_implementation="attnd".

    A model that computes attention itself, such as BLOOM, takes it with "eager" instead.

    Each layer then sends only its new tokens, for all rows in one round trip. The server's caches
    are made on first use, through the client that was registered. Layers of other kinds, such as
    linear attention, keep their state here. copy.deepcopy() forks on the server.

    Args:
        config: The model's.
        rollback_tokens: How many tokens crop() can take off a layer with a sliding window.
        reserve_tokens: Takes the server's memory for this many tokens of each row at the start, so
            that a generation can't run out of it halfway.
        lease: Seconds for which the server keeps the cache once this process has gone.
        kv_dtype: With "float8_e4m3fn", the server keeps K and V in FP8, in about half the memory.
        latent: For latent attention, as in DeepSeek's models. True keeps only the latents on the
            server, where the model and the server allow it. False keeps the K and V that they
            expand to, which take far more memory and less arithmetic.

    Attributes:
        input_ids: The [1, tokens] that were given to save(), if open() returned this cache.
    """

    input_ids: torch.Tensor | None = None

    def __init__(
        self,
        config: transformers.PreTrainedConfig,
        *,
        rollback_tokens: int = 64,
        reserve_tokens: int = 0,
        lease: float = 60.0,
        kv_dtype: object = None,
        latent: bool = True,
    ) -> None:
        if not isinstance(config, transformers.PreTrainedConfig):
            raise invalid("config", type(config).__name__, "model.config")
        layers = transformers.DynamicCache(config=config).layers
        # Mllama caches an image's K and V in these layers. They stay here.
        crossing = (
            getattr(config.get_text_config(decoder=True), "cross_attention_layers", None) or ()
        )
        places = [
            i for i, layer in enumerate(layers) if is_replaceable(layer) and i not in crossing
        ]
        if not places:
            raise unsupported("config", config.model_type, "a model that caches plain K and V")
        self._local_state = {type(layer).__name__ for layer in layers if has_other_state(layer)}
        if crossing:
            self._local_state.add("cross-attention")
        sizes = [getattr(layers[place], "sliding_window", None) for place in places]
        windows = [None if size is None else size - 1 for size in sizes]
        self._rows = Rows(
            windows,
            Shapes(windows, [hints_of(config, place) for place in places]),
            widest_latent(config, places) if flag("latent", latent) else None,
            kv_dtype=kv_dtype,
            rollback_tokens=rollback_tokens,
            reserve_tokens=reserve_tokens,
            lease=lease,
        )
        for layer in filter(has_other_state, layers):
            note_empty_state(layer)
        for index, place in enumerate(places):
            layers[place] = replace_layer(layers[place], self._rows, index, not self._local_state)
            layers[place].leaks_padding = leaks_padding(config)
        super().__init__(layers=layers)
        self._own_layers = len(layers)

    @classmethod
    def open(
        cls,
        name: str,
        model: transformers.PreTrainedModel,
        *,
        lease: float = 60.0,
        timeout: float | None = None,
    ) -> Self:
        """Returns a private fork of a context that save() has saved, in any process.

        Go on with generate() on the cache's `input_ids` and your new tokens. A model with other
        weights or another config than the saved one gets FAILED_PRECONDITION.

        Args:
            name: As given to save().
            model: The model that will go on.
            lease: As for a new Cache.
            timeout: Seconds for the call to the server. Defaults to the client's.
        """
        _check_model(model)
        cache = cls(model.config, lease=lease)
        cache._refuse_local_state(model)
        client = server_client(_operator.registered_client)
        opened = client.open_cache(name, lease=lease, timeout=timeout)
        try:
            attachment = Attachment.parse(name, opened.attachment)
            attachment.check_model(name, model)
            cache._rows.adopt(client, opened, attachment.padding)
            cache.input_ids = torch.tensor([attachment.input_ids], device=model.device)
        except BaseException:
            opened.release()
            raise
        for layer in cache.layers:
            layer.is_initialized = True
        return cache

    def save(
        self,
        name: str,
        model: transformers.PreTrainedModel,
        input_ids: torch.Tensor,
        *,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> attnd.SavedContext:
        """Saves a snapshot of a cache that has one row, for open(). The cache stays usable.

        Args:
            name: As in attnd.Cache.save().
            model: The model that has filled the cache.
            input_ids: The tokens that the cache holds. They may have one more at their end, as the
                result of generate() has.
            ttl: As in attnd.Cache.save().
            metadata: The same.
            timeout: The same.
        """
        _check_model(model)
        self._refuse_local_state(model)
        row, padding = self._rows.only_row()
        attachment = Attachment.of(model, input_ids, padding, self._rows.lengths[0]).serialize()
        return row.save(name, ttl, metadata, attachment=attachment, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reset()

    @property
    def is_initialized(self) -> bool:
        """Some models tell their prompt from the later passes by this."""
        return self._rows.lengths[0] > 0

    @property
    def server_caches(self) -> list[attnd.Cache | None]:
        """The attnd.Cache of each row, or None for a row that has only padding."""
        return self._rows.caches()

    def reset(self) -> None:
        """Frees the server's memory. The cache is then empty, and takes any batch size."""
        self._rows.release()
        self.input_ids = None
        for layer in self.layers:
            restore_empty_state(layer)
        super().reset()

    def crop(self, tokens: int) -> None:
        """Takes -tokens off the end. A positive number is the length to keep."""
        length = max(self._rows.lengths)
        kept = min(int(tokens), length) if tokens > 0 else max(0, length + int(tokens))
        super().crop(kept - length)  # The local state. It may ask for the length that it had.
        try:
            self._rows.truncate(kept)
        except BaseException:
            self._rows.mid_step = True
            raise

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(torch.arange(len(self._rows)).repeat_interleave(repeats))

    def _refuse_local_state(self, model: transformers.PreTrainedModel) -> None:
        """A saved context would lack such state, and the model would go on wrongly."""
        if self._local_state:
            state = f"the state of its {', '.join(sorted(self._local_state))}"
        elif len(self.layers) != self._own_layers:
            state = "the order of the layers that it adds to its cache"
        elif model.config.is_encoder_decoder:
            state = "its encoder's output"
        elif any(getattr(module, "rope_deltas", None) is not None for module in model.modules()):
            state = "the positions of its images (rope_deltas)"
        else:
            return
        got = f"{type(model).__name__}, of which the server doesn't hold {state}"
        raise unsupported("the model", got, "one whose only state is its own K and V")

    def _select(self, indices: torch.Tensor) -> None:
        if rows := len(self._rows):
            try:
                sources = torch.arange(rows)[torch.as_tensor(indices).cpu()]
            except IndexError:
                raise invalid("indices", indices, f"some of the cache's {rows} rows") from None
            self._rows.select(sources.reshape(-1).tolist())
            # Only this method of transformers moves every kind of local state.
            super().reorder_cache(sources.reshape(-1))


def _check_model(model: object) -> None:
    config = getattr(model, "config", None)  # A wrapper, such as an adapter's, passes it on.
    if not isinstance(model, torch.nn.Module) or config is None:
        raise invalid("model", type(model).__name__, "a model of transformers")
