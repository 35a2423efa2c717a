"""The one exception that the package raises."""

import grpc

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_DEFAULT_REASONS = {
    grpc.StatusCode.INVALID_ARGUMENT: "INVALID_REQUEST",
    grpc.StatusCode.UNIMPLEMENTED: "UNSUPPORTED",
}


class Error(Exception):
    """A call failed, here or on the server.

    Attributes:
        code: The gRPC status. Input that is refused before it is sent gets INVALID_ARGUMENT too.
        message: The cause, for people. Programs should read `reason`.
        reason: Why the call was refused, such as "CACHE_EXPIRED". proto/attnd/v1/error.proto lists
            the reasons. It is None for a failure that is no refusal, such as a lost connection.
        request_id: The request's name in the server's log. It is None unless a server refused.
        owner_address: Where calls on the request's cache have to go, if the server said so.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        reason: str | None = None,
        request_id: str | None = None,
        owner_address: str | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.reason = reason or _DEFAULT_REASONS.get(code)
        self.request_id = request_id
        self.owner_address = owner_address

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def reworded(error: Error, message: str) -> Error:
    """Returns a copy of `error` that has another message."""
    return Error(error.code, message, error.reason, error.request_id, error.owner_address)


def status_code(number: int) -> grpc.StatusCode:
    return _CODES.get(number, grpc.StatusCode.UNKNOWN)


def invalid(field: str, got: object, expected: str) -> Error:
    """Returns the refusal of a bad input, worded like the server's."""
    return Error(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: got {got}, expected {expected}")


def unimplemented(message: str) -> Error:
    return Error(grpc.StatusCode.UNIMPLEMENTED, message)


def malformed_reply(problem: str) -> Error:
    return Error(grpc.StatusCode.INTERNAL, f"the server's reply is malformed: {problem}")


def no_feature(what: str, feature: str) -> Error:
    return unimplemented(f"the server has no {what} ({feature}): it needs a later attnd")


def no_backward() -> Error:
    return no_feature("backward pass", "FEATURE_BACKWARD")


def closed() -> Error:
    return Error(grpc.StatusCode.CANCELLED, "the client is closed")
