"""Checks a call and makes its request, with the work done once for all calls of the same form.

A call's form is all but the contents of its tensors: their kinds, shapes and dtypes, and its
options. Each layer of a model has the same form at each token.
"""

from collections.abc import Callable, Mapping
from typing import Any

from attnd.wire import _options
from attnd.wire._request import WireRequest

_MOST_FORMS = 256
_CONSTANTS = (type(None), bool, int, float, str)


class Forms:
    """The forms that calls of one kind have had lately. Threads may share it."""

    def __init__(self) -> None:
        self._known: dict[object, WireRequest] = {}

    def request(
        self,
        tensors: Mapping[str, Any],
        options: Mapping[str, Any],
        check: Callable[[], WireRequest],
        variant: object = None,
    ) -> WireRequest:
        """Returns what check() would. That may depend only on the other arguments."""
        try:
            key: object = (
                variant,
                *[None if x is None else (type(x), x.shape, x.dtype) for x in tensors.values()],
                (*options.items(), *map(type, options.values())) if options else None,
            )
            form = self._known.get(key)
        except (AttributeError, RuntimeError, TypeError):  # An option is an array, or q is none.
            key = form = None
        if form is not None:
            return form.with_values({name: tensors[name] for name in form.specs})
        request = check()
        if key and all(_is_constant(*option) for option in options.items()):
            if len(self._known) >= _MOST_FORMS:
                self._known.clear()
            self._known[key] = request.without_values()
        return request


def _is_constant(name: str, value: object) -> bool:
    """Whether an option can't change behind its form, as a tensor can, and suits any rows."""
    if isinstance(value, tuple) and not _options.FIELDS[name].one_for_each:
        return all(type(each) in _CONSTANTS for each in value)
    return type(value) in _CONSTANTS
