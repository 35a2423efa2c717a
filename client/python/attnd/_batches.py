"""Takes steps to the owner of their caches, in as few messages as fit, and retries each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from attnd import _attend, _framing, _reply, _retry
from attnd._deadline import Deadline
from attnd._errors import CallError, Error, malformed_reply, status_code
from attnd._lender import Lender
from attnd._link import Link
from attnd._owners import Owner
from attnd._registration import NoRoomError
from attnd._reply import Reply
from attnd._request import Request
from attnd._result import Result
from attnd.v1.attention_pb2 import BatchResponse, BatchResult
from attnd.v1.cache_pb2 import CacheAccess

_MAX_BATCH_REQUESTS = 1024


@dataclass(eq=False)
class Parcel:
    """A step whose position and id are fixed, so that it may be sent any number of times."""

    request: Request
    access: CacheAccess
    outcome: Reply | Error | None = None
    attempts: int = 0

    def depart(self) -> None:
        """Counts before it looks, so whoever sets an outcome knows if it may have been sent."""
        self.attempts += 1
        if isinstance(self.outcome, Error):
            raise self.outcome

    def result(self) -> Result[Any] | Error:
        assert self.outcome is not None
        if isinstance(self.outcome, Error):
            return self.outcome
        return self.outcome.to_result(self.request.like, retries=self.attempts - 1)


async def deliver(owner: Owner, parcels: Sequence[Parcel], deadline: Deadline) -> None:
    """Gives each parcel its outcome."""
    for lender in owner.endpoint.settings.lenders:
        own = [parcel for parcel in _waiting(parcels) if lender.pays_for(parcel.request)]
        for batch in _cut(own, owner.message_bytes, in_regions=True):
            try:
                await _Delivery(owner, batch, deadline).run(lender)
            except NoRoomError as error:
                lender.warn_of_no_room(error)
    for batch in _cut(_waiting(parcels), owner.message_bytes, in_regions=False):
        await _Delivery(owner, batch, deadline).run(None)


def _waiting(parcels: Sequence[Parcel]) -> list[Parcel]:
    return [parcel for parcel in parcels if parcel.outcome is None]


def _cut(
    parcels: Sequence[Parcel], message_bytes: int, *, in_regions: bool
) -> Iterator[list[Parcel]]:
    """Batches that fit one message each way. A parcel that is streamed goes alone."""
    batch: list[Parcel] = []
    sent = received = 0
    for parcel in parcels:
        request = parcel.request
        if not in_regions and request.is_streamed(message_bytes):
            yield [parcel]
            continue
        up = request.header_bytes if in_regions else request.request_bytes
        down = request.header_bytes if in_regions else request.reply_bytes
        sent, received = sent + up, received + down
        if batch and (max(sent, received) > message_bytes or len(batch) == _MAX_BATCH_REQUESTS):
            yield batch
            batch, sent, received = [], up, down
        batch.append(parcel)
    if batch:
        yield batch


class _Delivery:
    """The attempts at one batch. Each sends the parcels that have no outcome yet."""

    def __init__(self, owner: Owner, batch: list[Parcel], deadline: Deadline) -> None:
        self._owner = owner
        self._batch = batch
        self._deadline = deadline
        self._refusals: dict[Parcel, CallError] = {}  # In the last attempt.

    async def run(self, lender: Lender | None) -> None:
        endpoint = self._owner.endpoint
        try:
            await endpoint.call(functools.partial(self._attempt, lender), self._deadline)
        except Error as error:
            for parcel in _waiting(self._batch):
                own = self._refusals.get(parcel)
                parcel.outcome = endpoint.explain(own) if own else error

    async def _attempt(self, lender: Lender | None, link: Link) -> None:
        """Raises if some parcels are worth another attempt."""
        self._refusals.clear()
        if not (waiting := _waiting(self._batch)):
            return
        try:
            if lender:
                await self._send_lent(lender, link, waiting)
            else:
                await self._send(link, waiting)
        except CallError:
            # They are lost too, or they take the room that is wanting.
            self._owner.streams.close_idle()
            raise
        if self._refusals:
            raise max(self._refusals.values(), key=lambda error: error.retry_after or 0)

    async def _send(self, link: Link, parcels: list[Parcel]) -> None:
        first, message_bytes = parcels[0], self._owner.message_bytes
        if first.request.is_streamed(message_bytes):
            first.depart()
            first.outcome = await _attend.send_stream(
                link, first.request, first.access, message_bytes, self._deadline
            )
            return
        messages = [parcel.request.unary_message(parcel.access) for parcel in parcels]
        results = await self._exchange(link, parcels, messages)
        for parcel, result in zip(parcels, results, strict=True):
            if result.code == 0:
                parcel.outcome = _reply.read_unary(parcel.request, result.response)
            else:
                self._refuse(parcel, _call_error(result))

    async def _send_lent(self, lender: Lender, link: Link, parcels: list[Parcel]) -> None:
        async with lender.lend(link, [each.request for each in parcels], self._deadline) as loan:
            placed = list(zip(parcels, loan.placements, strict=True))
            messages = [placement.message(parcel.access) for parcel, placement in placed]
            results = await self._exchange(link, parcels, messages)
            for (parcel, placement), result in zip(placed, results, strict=True):
                if result.code == 0:
                    parcel.outcome = placement.read(result.response)
                else:
                    self._refuse(parcel, loan.judge(_call_error(result)))

    async def _exchange(
        self, link: Link, parcels: list[Parcel], messages: list[bytes]
    ) -> Sequence[BatchResult]:
        for parcel in parcels:
            parcel.depart()
        batch = _framing.encode_batch(messages)
        reply = await self._owner.streams.exchange(link, batch, self._deadline)
        results = _reply.parse(BatchResponse, reply).results
        if len(results) != len(parcels):
            raise malformed_reply(f"a batch of {len(parcels)} requests has {len(results)} results")
        return results

    def _refuse(self, parcel: Parcel, error: CallError) -> None:
        if _retry.least_delay(error) is None and not error.reached_another_replica():
            parcel.outcome = Error(error.code, error.details)
        else:
            self._refusals[parcel] = error


def _call_error(result: BatchResult) -> CallError:
    delay = result.retry_delay_ms / 1000 if result.retry_delay_ms > 0 else None
    return CallError(status_code(result.code), result.message, delay)
