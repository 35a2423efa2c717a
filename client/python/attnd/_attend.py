"""Sends one stateless request: whole, on lanes, split into parts, or through regions."""

import functools
from collections.abc import Sequence

import grpc

from attnd._deadline import Deadline
from attnd._errors import Error
from attnd.regions._placer import RegionPlacer
from attnd.split import _plan
from attnd.split._split_call import SplitCall
from attnd.transport._call_error import CallError
from attnd.transport._connection import Connection
from attnd.transport._lanes import LanedStream
from attnd.transport._link import Link
from attnd.v1.attention_pb2 import AttendResponse, GetServerInfoResponse
from attnd.wire import _framing, _reply
from attnd.wire._reply import Reply
from attnd.wire._request import WireRequest

# Parts have to be gathered from the caller's arrays, and their outputs scattered. That takes as
# long as all the rest. Lanes copy nothing, but take a round trip to start.
_LEAST_LANED_BYTES = 32 << 20


async def send(
    connections: Sequence[Connection], request: WireRequest, deadline: Deadline
) -> tuple[Reply, int]:
    """Sends the request over the wire. Returns the reply, and the number of retries."""
    first = connections[0]
    if len(connections) > 1 and first.settings.is_one_local_server and _suits_lanes(request):
        try:
            attempt = functools.partial(_attempt_on_lanes, first, request, deadline)
            if reply := (await first.call(attempt, deadline, max_retries=0))[0]:
                return reply, 0
        except Error as error:
            # After any other failure it is split. Parts are retried, and may fit where it did not.
            if error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
    if request.transport != "unary" and (parts := _plan.plan_parts(request, len(connections))):
        try:
            call = SplitCall(request, first.settings.buffers, deadline)
            return await call.send(connections, parts)
        except Error as error:
            # The server refuses the whole request too, and in terms of the caller's own shapes.
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
    return await first.call(lambda link: _attempt_whole(first, link, request, deadline), deadline)


async def send_in_regions(
    placer: RegionPlacer, connection: Connection, request: WireRequest, deadline: Deadline
) -> tuple[Reply, int]:
    """Works as send() does, with the tensors in regions. Raises NoRoomError if they don't fit."""

    async def attempt(link: Link) -> Reply:
        if not placer.pays_for(request):
            await placer.offer(link, deadline)  # A server without regions is an error at any size.
            return await _attempt_whole(connection, link, request, deadline)
        with await placer.place(link, [request], deadline) as placed:
            message = placed.placements[0].message()
            # A call of its own costs Python as much as a large kernel takes. But a stream holds a
            # place on the server, so only a caller that comes again gets one.
            if request.stream is not None and next(placer.calls) > 0:
                response = await _on_batch_stream(connection, link, placed.offer, message, deadline)
            else:
                reply = await link.call("Attend", message, deadline)
                response = _reply.parse(AttendResponse, reply)
        return placed.placements[0].read(response)

    return await connection.call(attempt, deadline)


async def _on_batch_stream(
    connection: Connection,
    link: Link,
    offer: GetServerInfoResponse,
    message: bytes,
    deadline: Deadline,
) -> AttendResponse:
    direct = connection.direct
    if direct.boot_id != offer.boot_id:  # Only that server has the regions.
        direct.note_features(offer)
        direct.boot_id = offer.boot_id
        direct.close_idle()
    direct.tend_idle()  # Nothing else does, so the server may have closed them.
    reply = await direct.exchange(link, _framing.batch_of_one([message], len(message)), deadline)
    (result,) = _reply.batch_results(reply, 1)
    if result.code != 0:
        raise CallError.from_result(result)
    return result.response


def _suits_lanes(request: WireRequest) -> bool:
    if request.transport == "unary" or request.tensor_bytes < _LEAST_LANED_BYTES:
        return False
    return all(each.bits.flags.c_contiguous for each in request.inputs.values())


async def _attempt_on_lanes(
    connection: Connection, request: WireRequest, deadline: Deadline, link: Link
) -> Reply | None:
    """Returns None, and sends nothing, if parts suit the server better or no link can be had."""
    limits, settings = await connection.limits(link, request, deadline), connection.settings
    if not connection.takes_lanes():
        return None
    into = {name: settings.buffers.empty(spec) for name, spec in request.outputs.items()}
    reader = _reply.LaneReader(request, into)
    stream = LanedStream(connection.direct, request, None, reader, deadline)
    return await stream.run(settings.runtime, link, settings.connections, limits.message_bytes)


async def _attempt_whole(
    connection: Connection, link: Link, request: WireRequest, deadline: Deadline
) -> Reply:
    if request.transport != "unary" or request.is_backward:
        message_bytes = (await connection.limits(link, request, deadline)).message_bytes
        if request.is_streamed(message_bytes):
            return await link.attend_stream(request, None, message_bytes, deadline)
    message = await link.call("Attend", request.unary_message(), deadline)
    return _reply.read_message(request, message)
