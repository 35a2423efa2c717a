"""Takes steps to the owner of their caches, in as few messages as fit, and retries each."""

from collections.abc import Iterator, Sequence

from attnd._deadline import Deadline
from attnd._errors import Error
from attnd.cache import _pending
from attnd.cache._owner import Owner
from attnd.cache._pending import PendingStep
from attnd.regions._placer import RegionPlacer
from attnd.regions._registration import NoRoomError
from attnd.transport._call_error import BrokenStreamError, CallError
from attnd.transport._lanes import LanedStream
from attnd.transport._link import Link
from attnd.transport._runtime import Job
from attnd.wire import _framing, _reply, _staging

MAX_REQUESTS = 1024  # In a batch. A request may have as many rows.


def send(owner: Owner, steps: list[PendingStep], deadline: Deadline) -> Job[None]:
    """Gives each step its outcome."""
    if len(steps) == 1 and not owner.placers:
        return _BatchCall(owner, steps, deadline).run()
    return _send_batches(owner, steps, deadline)


async def _send_batches(owner: Owner, steps: list[PendingStep], deadline: Deadline) -> None:
    for placer in owner.placers:
        own = [step for step in steps if step.outcome is None and placer.pays_for(step.request)]
        for batch in [own] if len(own) == 1 else _cut(own, owner.message_bytes, in_regions=True):
            try:
                await _BatchCall(owner, batch, deadline, placer).run()
            except NoRoomError as error:
                placer.warn_of_no_room(error)
    if steps := _waiting(steps):
        for batch in _cut(steps, owner.message_bytes, in_regions=False):
            await _BatchCall(owner, batch, deadline).run()


def _waiting(steps: Sequence[PendingStep]) -> list[PendingStep]:
    return [step for step in steps if step.outcome is None]


def _cut(
    steps: Sequence[PendingStep], message_bytes: int, *, in_regions: bool
) -> Iterator[list[PendingStep]]:
    """Yields batches that fit one message each way. A step that is streamed goes alone."""
    batch: list[PendingStep] = []
    sent = received = 0
    for step in steps:
        request = step.request
        if not in_regions and request.is_streamed(message_bytes):
            yield [step]
            continue
        up = request.header_bytes if in_regions else request.request_bytes
        down = request.header_bytes if in_regions else request.reply_bytes
        sent, received = sent + up, received + down
        if batch and (max(sent, received) > message_bytes or len(batch) == MAX_REQUESTS):
            yield batch
            batch, sent, received = [], up, down
        batch.append(step)
    if batch:
        yield batch


class _BatchCall:
    """The attempts at one batch. Each sends the steps that have no outcome yet."""

    _was_tried = _was_broken = False

    def __init__(
        self,
        owner: Owner,
        batch: list[PendingStep],
        deadline: Deadline,
        placer: RegionPlacer | None = None,
    ) -> None:
        self._owner = owner
        self._steps = batch
        self._deadline = deadline
        self._placer = placer

    async def run(self) -> None:
        connection = self._owner.connection
        for step in self._steps:  # One that has followed its cache may have the last owner's.
            step.refusal = None
        try:
            await connection.call(self._attempt, self._deadline)
        except Error as error:
            for step in _waiting(self._steps):
                step.outcome = connection.explain(step.refusal) if step.refusal else error

    async def _attempt(self, link: Link) -> None:
        """Makes one attempt. It raises CallError if some steps are worth another."""
        steps, owner = self._steps, self._owner
        if self._was_tried:
            steps = self._steps = _waiting(steps)
            for step in steps:
                step.refusal = None
            if not steps:
                return
        self._was_tried = True
        try:
            if self._placer:
                await self._send_in_regions(self._placer, link, steps)
            elif steps[0].request.is_streamed(owner.message_bytes):
                await self._stream(link, steps[0])
            else:
                await self._send(link, _pending.stack(steps) if owner.takes_batches else steps)
        except CallError as error:
            # The idle streams are lost too, or else they take the room that the server lacks.
            owner.direct.close_idle()
            if self._was_broken or not isinstance(error, BrokenStreamError):
                raise
            # A proxy may reset each stream after some bytes, so this costs no wait and no budget.
            self._was_broken = True
            await self._attempt(link)
        for step in steps:
            if step.refusal:
                refusals = [step.refusal for step in steps if step.refusal]
                raise max(refusals, key=lambda error: error.retry_after or 0)

    async def _send(self, link: Link, requests: Sequence[PendingStep | _pending.Stack]) -> None:
        if len(requests) == 1:
            batch = requests[0].message()
        else:
            batch = _framing.join_batches([request.message() for request in requests])
        meanwhile = requests[0].prepare
        reply = await self._owner.direct.exchange(link, batch, self._deadline, meanwhile)
        results, unstacked = _reply.batch_results(reply, len(requests)), []
        for index, request in enumerate(requests):
            request.answer(results[index])
            if isinstance(request, _pending.Stack):
                unstacked += request.refused
        if unstacked:
            await self._send(link, unstacked)

    async def _stream(self, link: Link, step: PendingStep) -> None:
        step.count_attempt()
        owner, request, settings = self._owner, step.request, self._owner.connection.settings
        if staged := _staging.outputs_for(request.like, request.outputs):
            reader = _reply.LaneReader(request, staged.tensors(), staged.note_progress)
        else:
            into = {name: settings.buffers.empty(spec) for name, spec in request.outputs.items()}
            reader = _reply.LaneReader(request, into)
        stream = LanedStream(owner.direct, request, step.access, reader, self._deadline)
        limit = owner.message_bytes
        most = 1 if self._was_broken else owner.stream_connections  # A lane may break again.
        reply = await stream.run(settings.runtime, link, most, limit)
        if reply is None:
            step.outcome = await link.attend_stream(request, step.access, limit, self._deadline)
        else:
            step.outcome = reply._replace(deliver=staged.to_device) if staged else reply

    async def _send_in_regions(
        self, placer: RegionPlacer, link: Link, steps: list[PendingStep]
    ) -> None:
        with await placer.place(link, [each.request for each in steps], self._deadline) as placed:
            pairs = list(zip(steps, placed.placements, strict=True))
            batches = []
            for step, placement in pairs:
                message = placement.message()
                batches.append(_framing.batch_of_one([message], len(message), step.access))
                step.count_attempt()
            batch = batches[0] if len(batches) == 1 else _framing.join_batches(batches)
            reply = await self._owner.direct.exchange(link, batch, self._deadline)
            for (step, placement), result in zip(
                pairs, _reply.batch_results(reply, len(steps)), strict=True
            ):
                if result.code == 0:
                    step.outcome = placement.read(result.response)
                else:
                    step.refuse(placed.check_regions(CallError.from_result(result)))
