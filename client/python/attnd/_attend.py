"""One request: by Attend, by AttendStream, spread over several, or through regions."""

from __future__ import annotations

from collections.abc import Sequence

import grpc

from attnd import _reply, _spread_plan
from attnd._deadline import Deadline
from attnd._endpoint import Endpoint
from attnd._errors import Error
from attnd._lender import Lender
from attnd._link import Link
from attnd._reply import Reply
from attnd._request import Request
from attnd._spread import Spread
from attnd.v1.attention_pb2 import AttendResponse
from attnd.v1.cache_pb2 import CacheAccess


async def send(
    endpoints: Sequence[Endpoint], request: Request, deadline: Deadline
) -> tuple[Reply, int]:
    """Over the wire. Returns the reply, and the number of retries."""
    if request.transport != "unary" and (parts := _spread_plan.cut(request, len(endpoints))):
        try:
            return await Spread(request, endpoints[0].settings.spare, deadline).send(
                endpoints, parts
            )
        except Error as error:
            # The server refuses the whole request too, and in terms of the caller's own shapes.
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
    return await _send_whole(endpoints[0], request, deadline)


async def send_lent(
    lender: Lender, endpoint: Endpoint, request: Request, deadline: Deadline
) -> tuple[Reply, int]:
    """Like send(). Raises NoRoomError."""

    async def attempt(link: Link) -> Reply:
        if not lender.pays_for(request):
            await lender.offer(link, deadline)  # A server without regions is an error at any size.
            return await _attempt_whole(endpoint, link, request, deadline)
        async with lender.lend(link, [request], deadline) as loan:
            message = await link.call("Attend", loan.placements[0].message(), deadline)
        return loan.placements[0].read(_reply.parse(AttendResponse, message))

    return await endpoint.call(attempt, deadline)


async def send_stream(
    link: Link, request: Request, access: CacheAccess | None, message_bytes: int, deadline: Deadline
) -> Reply:
    reader = _reply.StreamReader(request)
    stream = link.stream("AttendStream", request.stream_messages(message_bytes, access), deadline)
    try:
        while (message := await stream.read()) is not None:
            reader.read(message)
    finally:
        stream.cancel()  # Frees the server's memory at once if we leave early, as on Ctrl-C.
    return reader.finish()


async def _send_whole(
    endpoint: Endpoint, request: Request, deadline: Deadline
) -> tuple[Reply, int]:
    return await endpoint.call(
        lambda link: _attempt_whole(endpoint, link, request, deadline), deadline
    )


async def _attempt_whole(
    endpoint: Endpoint, link: Link, request: Request, deadline: Deadline
) -> Reply:
    if request.transport != "unary" or request.is_backward:
        message_bytes = (await endpoint.limits(link, request, deadline)).message_bytes
        if request.is_streamed(message_bytes):
            return await send_stream(link, request, None, message_bytes, deadline)
    return _reply.read_message(
        request, await link.call("Attend", request.unary_message(), deadline)
    )
