"""A step on its way to the server, and the stacks in which steps on many caches share a request."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnd._errors import Error, malformed_reply
from attnd._result import Result
from attnd.transport import _retry
from attnd.transport._call_error import CallError
from attnd.v1.attention_pb2 import AttendResponse, BatchResult
from attnd.v1.cache_pb2 import CacheAccess, CacheBatch, CacheBatchProgress, CacheProgress
from attnd.v1.stats_pb2 import Stats
from attnd.wire import _reply, _staging
from attnd.wire._framing import Message
from attnd.wire._reply import Reply
from attnd.wire._request import WireRequest
from attnd.wire._step_layout import StepLayout
from attnd.wire._tensors import Array

# Fewer steps gain nothing from a stack, and so keep a request and stats of their own.
_LEAST_STACKED = 4


class _InMessage:
    """A request whose tensors travel in a batch's messages."""

    _staged: _staging.Outputs | None = None

    def _prepare(self, layout: StepLayout, like: Array) -> _staging.Outputs | None:
        if not (self._staged or layout.is_numpy):
            self._staged = _staging.outputs_for(like, layout.outputs)
        return self._staged


class PendingStep(_InMessage):
    """A step whose position and id are fixed, so that it may be sent any number of times.

    Attributes:
        access: Its cache, or the cache of each of its rows.
        refusal: What the server answered in the last attempt, if the step is worth another.
    """

    outcome: Reply | Error | None = None
    refusal: CallError | None = None
    attempts = 0

    def __init__(self, request: WireRequest, access: Any) -> None:
        self.request = request
        self.access = access

    def count_attempt(self) -> None:
        """Counts an attempt, and raises if the step has been given up meanwhile.

        It counts first, so that whoever gives the step up knows whether it may have been sent.
        """
        self.attempts += 1
        if isinstance(self.outcome, Error):
            raise self.outcome

    def message(self) -> Message:
        """Counts an attempt, and returns the batch that holds this step."""
        data = self.request.data()  # It may wait for a GPU.
        self.count_attempt()
        return self.request.layout.batch(data, self.access)

    def prepare(self) -> _staging.Outputs | None:
        """Makes the place for outputs that go to a GPU. Call it while the server works."""
        return self._prepare(self.request.layout, self.request.like)

    def answer(self, result: BatchResult) -> None:
        if result.code == 0:
            self.outcome = _reply.read_step(self.request.layout, self.prepare(), result.response)
        else:
            self.refuse(CallError.from_result(result))

    def refuse(self, error: CallError) -> None:
        if _is_final(error):
            self.outcome = error.to_error()
        else:
            self.refusal = error

    def result(self) -> Result[Any] | Error:
        assert self.outcome is not None
        if isinstance(self.outcome, Error):
            return self.outcome
        return self.outcome.to_result(self.request.like, self.attempts - 1)


class Stack(_InMessage):
    """Steps of one form, on the same layer of different caches, as the rows of one request.

    Attributes:
        refused: The steps that failed for good as rows. The server may take them one by one, as
            when they are too large together.
    """

    def __init__(self, steps: list[PendingStep]) -> None:
        self.steps = steps
        self.refused: list[PendingStep] = []
        self._layout = steps[0].request.layout.stacked(len(steps))
        self._like = steps[0].request.like
        self._rows: list[dict[str, Any]] = []

    def message(self) -> Message:
        for step in self.steps:
            step.count_attempt()
        accesses: list[CacheAccess] = [step.access for step in self.steps]
        caches = CacheBatch(
            layer=accesses[0].layer,
            cache_ids=[each.cache_id for each in accesses],
            positions=[each.position if each.HasField("position") else -1 for each in accesses],
            append_ids=[each.append_id for each in accesses],
            sequences=[each.sequence for each in accesses],
        )
        by_input = zip(*[step.request.data() for step in self.steps], strict=True)
        return self._layout.batch(list(map(b"".join, by_input)), caches)

    def prepare(self) -> _staging.Outputs | None:
        return self._prepare(self._layout, self._like)

    def answer(self, result: BatchResult) -> None:
        if result.code != 0:
            for step in self.steps:
                self._refuse(step, CallError.from_result(result))
            return
        response: AttendResponse = result.response
        failures = failed_rows(response.caches, len(self.steps))
        whole = _reply.read_step(self._layout, self.prepare(), response)
        draining = response.caches.draining
        shares = _shares_of(whole.stats, [n for n in response.caches.lengths if n >= 0])
        for row, (step, length) in enumerate(zip(self.steps, response.caches.lengths, strict=True)):
            if row in failures:
                self._refuse(step, failures[row])
            else:
                progress = CacheProgress(length=length, draining=draining)
                deliver = functools.partial(self._row, whole, row)
                step.outcome = Reply({}, shares[length], progress, deliver)

    def _refuse(self, step: PendingStep, error: CallError) -> None:
        if _is_final(error):
            self.refused.append(step)
        else:
            step.refusal = error

    def _row(self, whole: Reply, row: int) -> dict[str, Any]:
        if not self._rows:
            result = whole.to_result(self._like, 0)
            rows = zip(_rows_of(result.out), _rows_of(result.lse), strict=True)
            self._rows = [{"out": out, "lse": lse} for out, lse in rows]
        return self._rows[row]


def stack(steps: Sequence[PendingStep]) -> Sequence[PendingStep | Stack]:
    """Returns the requests for steps that don't depend on each other."""
    if len(steps) < _LEAST_STACKED:
        return steps
    groups: dict[object, list[PendingStep]] = {}
    for step in steps:
        request = step.request
        key = request.layout, step.access.layer, getattr(request.like, "device", None)
        groups.setdefault(key, []).append(step)
    requests: list[PendingStep | Stack] = []
    for group in groups.values():
        is_stack = len(group) >= _LEAST_STACKED and _are_rows(group)
        requests += [Stack(group)] if is_stack else group
    return requests


def failed_rows(progress: CacheBatchProgress, rows: int) -> dict[int, CallError]:
    if len(progress.lengths) == rows and not progress.failures:
        return {}
    failures = {failure.row: CallError.from_result(failure) for failure in progress.failures}
    if len(progress.lengths) != rows or not all(0 <= row < rows for row in failures):
        raise malformed_reply(f"a step on {rows} caches has no status for each of them")
    return failures


def _shares_of(whole: Stats, lengths: list[int]) -> dict[int, Stats]:
    """Returns the stats of a row of each length. The counts of all rows add up to `whole`."""
    shares, rows, keys = {}, len(lengths), sum(lengths)
    memory, computed = whole.memory, whole.computed.ListFields()
    for length in set(lengths):
        part = length / keys if keys else 1 / rows
        share = shares[length] = Stats()
        share.CopyFrom(whole)
        bills = share.memory
        bills.input_bytes = memory.input_bytes // rows
        bills.output_bytes = memory.output_bytes // rows
        bills.scratch_bytes = memory.scratch_bytes // rows
        bills.resident_kv_bytes = round(memory.resident_kv_bytes * part)
        for field, value in computed:
            setattr(share.computed, field.name, value * part)
    return shares


def _are_rows(steps: list[PendingStep]) -> bool:
    """Whether each step names another cache, and no position would be taken for "any"."""
    ids = {step.access.cache_id for step in steps if step.access.position >= 0}
    return len(ids) == len(steps)


def _rows_of(tensor: Any) -> Any:
    return tensor[:, None] if isinstance(tensor, np.ndarray) else tensor.split(1)


def _is_final(error: CallError) -> bool:
    return _retry.least_delay(error) is None and error.reason != "CACHE_ON_OTHER_REPLICA"
