"""Lets a Cache serve latent attention, as in DeepSeek's models.

Such a model caches one short vector for each token. At each step, its method expand_kv() turns all
of them into K and V. That method treats each token by itself, so here it gets only the new tokens.

The method is one matrix product, which can be applied to the queries and the output instead. The
server then keeps the short vectors, as one KV head whose v is a part of its k. Where the method may
do more than that, the server keeps the K and V that come out.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from attnd.torch._library import uncompiled
from attnd.transformers._latent_form import LatentForm
from attnd.transformers._resident import Resident

_wrapped: set[object] = set()


def expand_only_new_tokens(attention: type) -> None:
    """Wraps a class's expand_kv(), if it has one that is transformers' own."""
    expand: Any = getattr(attention, "expand_kv", None)
    module = getattr(expand, "__module__", None) or ""
    if module.startswith("transformers.models.") and expand not in _wrapped:
        attention.expand_kv = wrapper = _wrap(expand)  # type: ignore[attr-defined]
        _wrapped.add(wrapper)


def _wrap(expand: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(expand)
    def expand_kv(module: torch.nn.Module, *latents: Any, **keywords: Any) -> Any:
        if keywords or not (latents and all(isinstance(x, Resident) for x in latents)):
            return expand(module, *latents, **keywords)
        return _expand_residents(expand, module, latents)

    return expand_kv


@uncompiled
def _expand_residents(
    expand: Callable[..., Any], module: torch.nn.Module, latents: tuple[Resident, ...]
) -> tuple[Resident, ...]:
    new = [latent.new_states() for latent in latents]
    expanded = tuple(latents[0].with_states(states) for states in expand(module, *new))
    form = LatentForm.of(module, new)
    for resident in expanded:
        resident.latent_form = form
    return expanded
