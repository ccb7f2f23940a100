"""Baton's errors. Each class names its gRPC and HTTP status here, and nowhere else."""

from collections.abc import Iterable


class BatonError(Exception):
    """Something failed inside the cluster."""

    grpc_status = "INTERNAL"
    http_status = 500
    openai_type = "server_error"


class InvalidRequestError(BatonError, ValueError):
    """The request cannot be served as it is written."""

    grpc_status = "INVALID_ARGUMENT"
    http_status = 400
    openai_type = "invalid_request_error"


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for a reply."""

    WORDS = "prompt is too long"  # every message has them, since LiteLLM and LangChain look for them


class NoRoomError(InvalidRequestError):
    """The cluster's nodes cannot take more workers."""


class EncodingError(InvalidRequestError):
    """The body is compressed."""

    http_status = 415


class NotFoundError(BatonError):
    """The request names a model or a handoff that is not here."""

    grpc_status = "NOT_FOUND"
    http_status = 404
    openai_type = "invalid_request_error"


class UnavailableError(BatonError):
    """No server or worker could be reached."""

    GIVEN_UP = "the request was given up"  # it may be what kills the workers, so no client tries it elsewhere
    NOT_ACCEPTED = "nothing was changed: send it again"  # ends the error of an admin call that is safe to repeat
    grpc_status = "UNAVAILABLE"
    http_status = 503
    openai_type = "server_error"


class ConnectionLostError(UnavailableError):
    """The connection broke, so the server may or may not have acted on the call."""


class OverloadedError(BatonError):
    """The queue is full. The same request can succeed after `retry_after_s`."""

    grpc_status = "RESOURCE_EXHAUSTED"
    http_status = 429
    openai_type = "rate_limit_error"

    def __init__(self, message: str, retry_after_s: float = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class DeadlineError(BatonError):
    """The request's time ran out."""

    grpc_status = "DEADLINE_EXCEEDED"
    http_status = 408
    openai_type = "timeout_error"


class AuthenticationError(BatonError):
    """The call has no key, or a wrong one."""

    grpc_status = "UNAUTHENTICATED"
    http_status = 401
    openai_type = "authentication_error"


class ForbiddenError(BatonError):
    """No key would allow this call."""

    grpc_status = "PERMISSION_DENIED"
    http_status = 403
    openai_type = "permission_error"


class PeerMismatchError(BatonError):
    """Two workers cannot share KV."""

    grpc_status = "FAILED_PRECONDITION"
    http_status = 500
    openai_type = "server_error"


class TransferError(BatonError):
    """A tensor arrived short or damaged."""

    grpc_status = "DATA_LOSS"
    http_status = 500
    openai_type = "server_error"


class StorageError(BatonError):
    """Baton cannot write to its state folder, as when the disk is full."""

    grpc_status = "RESOURCE_EXHAUSTED"
    http_status = 507
    openai_type = "server_error"


class StepError(BatonError):
    """A worker's step failed, perhaps because of another request in it."""

    grpc_status = "ABORTED"
    http_status = 500
    openai_type = "server_error"


class StartupError(BatonError):
    """The cluster cannot start. The message is one line, meant for the operator."""


class UnsupportedError(StartupError):
    """A model's config has a value that Baton would run wrongly. Whoever knows the model's name puts it in front."""

    def __init__(self, key: str, value: object, supported: Iterable[object] = ()) -> None:
        self.key = key
        listed = ", ".join(map(str, supported))
        message = f"sets {key} to {value!r}, which is not supported"
        super().__init__(f"{message} (only {listed})" if listed else message)


_SHARING_A_STATUS = StartupError, StorageError
_BY_GRPC_STATUS = {error.grpc_status: error for error in BatonError.__subclasses__() if error not in _SHARING_A_STATUS}
_BY_GRPC_STATUS |= {"CANCELLED": UnavailableError, "UNKNOWN": UnavailableError}  # only a broken connection gives these


def type_of(error: BaseException) -> type[BatonError]:
    """Return the nearest class of `error` that can be raised again from a message alone."""
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == __name__ and kind is not UnsupportedError)
    return next((kind for kind in kinds if issubclass(kind, BatonError)), BatonError)


def from_grpc_status(status: str, message: str) -> BatonError:
    if status == InvalidRequestError.grpc_status and ContextLengthError.WORDS in message:
        return ContextLengthError(message)
    return _BY_GRPC_STATUS.get(status, BatonError)(message)
