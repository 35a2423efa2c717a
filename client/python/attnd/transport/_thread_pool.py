"""Runs work on threads that linger afterwards, since a fresh thread starts with a cold heap."""

from __future__ import annotations

import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable

_LINGER_SECONDS = 1.0

_Work = Callable[[], None]
# Each idle thread has an inbox here. Whoever takes one out must put work into it.
_idle: list[queue.SimpleQueue[_Work]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(work: _Work) -> None:
    """Runs `work` at once on another thread. An executor's would hold up the interpreter's exit.

    The work sees the caller's context variables, and so its span.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="attnd", daemon=True).start()
    inbox.put(functools.partial(contextvars.copy_context().run, work))


def _serve(inbox: queue.SimpleQueue[_Work]) -> None:
    while True:
        try:
            work = inbox.get(timeout=_LINGER_SECONDS)
        except queue.Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # Work is on its way.
                continue
            return
        work()
        del work  # It may hold large tensors.
        _idle.append(inbox)
