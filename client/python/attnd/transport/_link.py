"""Opens a gRPC channel, and makes single calls on it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator

import grpc

from attnd._deadline import Deadline
from attnd.transport import _address, _trace
from attnd.transport._credentials import Credentials, Tls
from attnd.transport._route import Route
from attnd.transport._runtime import Channel, Metadata, Runtime, Stream
from attnd.v1.cache_pb2 import CacheAccess
from attnd.wire._reply import Reply, StreamReader
from attnd.wire._request import WireRequest

SERVICE = "/attnd.v1.AttentionService/"
# A server that is silent for this long gets a ping, and as long to answer it or a new connection.
# Less would not do, since some gRPCs read idle sockets only every 5 s.
KEEPALIVE_SECONDS = 10
_BALANCED = {
    "loadBalancingConfig": [{"round_robin": {}}],
    # A replica that drains keeps its connections, and only its health takes it out of the rotation.
    "healthCheckConfig": {"serviceName": ""},
}
# No health checks, since a replica that drains still serves its caches.
_PINNED: object = {"loadBalancingConfig": [{"pick_first": {}}]}
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # The server's limit is the one that counts.
    # Find a restarted replica within the retries of one call. gRPC's own waits are 2 min and 30 s.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),  # Each client has a connection of its own.
    ("grpc.keepalive_time_ms", KEEPALIVE_SECONDS * 1000),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_SECONDS * 1000),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_SECONDS * 1000),  # Newer gRPCs use this instead.
    ("grpc.min_reconnect_backoff_ms", KEEPALIVE_SECONDS * 1000),  # It limits the handshake.
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """A channel, with the credentials and the route that it has. Connection does the retries."""

    channel: Channel
    credentials: Credentials
    route: Route

    @staticmethod
    def open(
        runtime: Runtime, address: str, tls: Tls | None, pem: Credentials, *, pinned: bool
    ) -> Link:
        """Links to one of the replicas at `address` if `pinned`, or else to all of them in turn."""
        config = json.dumps(_PINNED if pinned else _BALANCED)
        options = [*_CHANNEL_OPTIONS, ("grpc.service_config", config)]
        if pinned:
            options.append(("grpc.enable_retries", 0))  # One layer less for each step to pass.
        if _address.bypasses_proxy(address):
            options.append(("grpc.enable_http_proxy", 0))
        if tls and tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        secure = grpc.ssl_channel_credentials(pem.ca, pem.key, pem.cert) if tls else None
        return Link(runtime.open_channel(address, secure, options), pem, Route(address, tls, pem))

    async def call(self, method: str, message: bytes, deadline: Deadline) -> bytes:
        return await self.channel.call(SERVICE + method, message, self.metadata(), deadline)

    def start(self, method: str, message: bytes, deadline: Deadline) -> Stream:
        return self.channel.start(SERVICE + method, message, self.metadata(), deadline)

    def stream(self, method: str, messages: Iterator[bytes], deadline: Deadline) -> Stream:
        return self.channel.stream(SERVICE + method, messages, self.metadata(), deadline)

    async def attend_stream(
        self, request: WireRequest, access: CacheAccess | None, limit: int, deadline: Deadline
    ) -> Reply:
        """Makes one whole AttendStream call, in messages of at most `limit` bytes."""
        reader = StreamReader(request)
        messages = request.stream_messages(limit, access)
        stream = self.stream("AttendStream", messages, deadline)
        try:
            while (message := await stream.read()) is not None:
                reader.read(message)
        finally:
            stream.cancel()  # This frees the server's memory at once, as after Ctrl-C.
        return reader.finish()

    def differs_only_in_token(self, credentials: Credentials) -> bool:
        return dataclasses.replace(self.credentials, token=credentials.token) == credentials

    def metadata(self) -> Metadata:
        """Returns the metadata of a call that starts now."""
        return self.authorization() + _trace.metadata()

    def authorization(self) -> Metadata:
        token = self.credentials.token
        return (("authorization", f"Bearer {token}"),) if token else ()
