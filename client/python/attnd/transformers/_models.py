"""Prepares each model that asks for attnd, and refuses one that would never call it.

transformers accepts a registered name for any model, even one whose layers compute attention
themselves. It has no hook for this, so its own check of the name is wrapped.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
import transformers

from attnd.torch._calls import unsupported
from attnd.transformers._latent import expand_only_new_tokens
from attnd.transformers._top_keys import BUILDER, deferring

# Only the models of transformers and of the Hub are checked. Other code may reach the interface in
# ways that can't be seen.
_PACKAGES = ("transformers.models.", "transformers_modules.")


@functools.cache
def watch_models() -> None:
    check = transformers.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        name: str = check(model, *args, **kwargs)
        if name == "attnd":
            _prepare(type(model))
        return name

    transformers.PreTrainedModel.get_correct_attn_implementation = checked


def _prepare(model: type) -> None:
    """Refuses a model whose files have attention layers, of which none has the interface."""
    classes = [x for x in _globals_of([model]).values() if isinstance(x, type)]
    modules = [x for x in classes if issubclass(x, torch.nn.Module)]
    layers = [x for x in modules if "Attention" in x.__name__]
    reachable = _globals_of([model, *layers])
    if layers and not any(
        isinstance(x, transformers.AttentionInterface) for x in reachable.values()
    ):
        _refuse(model)
    for (home, name), value in reachable.items():
        if name == BUILDER and callable(value) and not hasattr(value, "__wrapped__"):
            setattr(sys.modules[home], name, deferring(value))
        # A part that looks its attention up in such a table has its own, even if others don't.
        if name.endswith("_ATTENTION_CLASSES") and isinstance(value, dict):
            value.setdefault("attnd", functools.partial(_refuse, model))
    for module in modules:
        expand_only_new_tokens(module)


def _refuse(model: type, *args: Any, **kwargs: Any) -> NoReturn:
    raise unsupported(
        "the model",
        f"{model.__name__}, which computes attention itself",
        "one that uses transformers' AttentionInterface. Of a model with several parts, "
        'name those that do, as in attn_implementation={"text_config": "attnd"}. '
        'Or load it with "eager", and give it an attnd.transformers.Cache',
    )


def _globals_of(classes: Iterable[type]) -> dict[tuple[str, str], object]:
    """Returns the globals of the modules that define the classes and their bases, by name."""
    names = {base.__module__ for own in classes for base in own.__mro__}
    return {
        (module, name): value
        for module in names & sys.modules.keys()
        if module.startswith(_PACKAGES)
        for name, value in vars(sys.modules[module]).items()
    }
