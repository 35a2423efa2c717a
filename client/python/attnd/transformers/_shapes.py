"""The shapes of a model's layers.

The server needs all of them before the first layer's step. But a config doesn't say them in one
way, and the model shows a layer's K and V only when that layer runs. So the later ones are guessed.
"""

from collections.abc import Sequence

import torch
import transformers

from attnd.cache._spec import LayerShape


class Shapes:
    """The shape of each layer that has run, and a guess for each of the others.

    Args:
        windows: Of each layer.
        hints: For each layer, the fields of LayerShape that the config sets for it alone.
    """

    def __init__(self, windows: Sequence[int | None], hints: Sequence[dict[str, int]]) -> None:
        self.seen: dict[int, LayerShape] = {}
        self._kinds = list(zip(windows, hints, strict=True))

    def add_like(self, layer: int) -> None:
        self._kinds.append(self._kinds[layer])

    def guess(self) -> list[LayerShape]:
        """Layers of one kind are taken to be alike. At least one layer must have been seen."""
        return [self._guess(layer) for layer in range(len(self._kinds))]

    def _guess(self, layer: int) -> LayerShape:
        if layer in self.seen:
            return self.seen[layer]
        for other, shape in reversed(self.seen.items()):
            if self._kinds[other] == self._kinds[layer]:
                return shape
        return next(iter(self.seen.values()))._replace(**self._kinds[layer][1])


def shape_of_tokens(k: torch.Tensor, v: torch.Tensor) -> LayerShape:
    """Takes [batch, tokens, kv_heads, d]."""
    return LayerShape(k.shape[2], k.shape[3], v.shape[3])


def hints_of(config: transformers.PreTrainedConfig, place: int) -> dict[str, int]:
    config = config.get_text_config(decoder=True)
    varying = getattr(config, "per_layer_attributes", None) or ()  # Later releases have it.
    settings = dict(kv_heads="num_key_value_heads", head_dim="head_dim", value_dim="head_dim")
    return {
        field: size
        for field, name in settings.items()
        if name in varying and (size := getattr(config.per_layer_config[place], name))
    }


def widest_latent(config: transformers.PreTrainedConfig, places: Sequence[int]) -> int:
    """Returns the largest head dim that those layers have in latent form, or 0 if none has one."""
    config = config.get_text_config(decoder=True)
    varies = getattr(config, "per_layer_attributes", None)
    return max(
        sum(getattr(each, name, None) or 0 for name in ("kv_lora_rank", "qk_rope_head_dim"))
        for each in ([config.per_layer_config[place] for place in places] if varies else [config])
    )
