"""The one exception that the package raises, and the one that it retries."""

from __future__ import annotations

import re
from collections.abc import Iterable

import grpc

_PUSHBACK_TRAILER = "grpc-retry-pushback-ms"
_PROTOCOL_RESET = re.compile(r"RST_STREAM.*error code 1\b")
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Error(Exception):
    """A call failed, here or on the server.

    Attributes:
        code: The gRPC status. Input that is refused before it is sent gets INVALID_ARGUMENT too.
        message: The cause.
    """

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def status_code(number: int) -> grpc.StatusCode:
    return _CODES.get(number, grpc.StatusCode.UNKNOWN)


def invalid(field: str, got: object, expected: str) -> Error:
    """A refusal of the caller's input, worded like the server's."""
    return Error(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: got {got}, expected {expected}")


def malformed_reply(problem: str) -> Error:
    return Error(grpc.StatusCode.INTERNAL, f"the server's reply is malformed: {problem}")


def no_backward() -> Error:
    message = "the server has no backward pass (FEATURE_BACKWARD): it needs a later attnd"
    return Error(grpc.StatusCode.UNIMPLEMENTED, message)


def closed() -> Error:
    return Error(grpc.StatusCode.CANCELLED, "the client is closed")


class CallError(Exception):
    """One attempt at a call failed. It never reaches the user."""

    def __init__(self, code: grpc.StatusCode, details: str, retry_after: float | None = None):
        super().__init__(code, details)
        self.code = code
        self.details = details
        self.retry_after = retry_after  # The seconds that the server asks for.

    @staticmethod
    def from_status(
        code: grpc.StatusCode, details: str | None, trailers: Iterable[tuple[str, object]]
    ) -> CallError:
        # gRPC 1.51 does this to a stream that closes its side just after its window has shrunk.
        if code == grpc.StatusCode.INTERNAL and _PROTOCOL_RESET.search(details or ""):
            code = grpc.StatusCode.UNAVAILABLE
        delay_ms = next((str(value) for key, value in trailers if key == _PUSHBACK_TRAILER), "")
        # By gRPC's convention, a negative delay means "don't".
        return CallError(code, details or "", int(delay_ms) / 1000 if delay_ms.isdigit() else None)

    def reached_another_replica(self) -> bool:
        """Than the one that holds the call's cache."""
        return self.code == grpc.StatusCode.NOT_FOUND and "on another replica" in self.details

    def could_not_connect(self) -> bool:
        """Whether gRPC reached no server at all. Only its wording tells."""
        if self.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL):
            return False
        words = "failed to connect|backends failing|resolv|resolution|address list|secure client"
        return re.search(words, self.details, re.IGNORECASE) is not None
