"""Defines errors by what the caller should do next. The SDK re-raises those of the server."""

from collections.abc import Mapping
from typing import Any, ClassVar


class PinfoldError(Exception):
    """This is the base of every error. `code` is stable; `message` names the cause and the fix."""

    status: ClassVar[int] = 500
    default_code: ClassVar[str] = "internal_error"

    def __init__(
        self, message: str, *, code: str | None = None, details: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code
        self.details = dict(details or {})


class InvalidRequestError(PinfoldError):
    """The request is invalid. Change it: sending it again gives the same answer."""

    status = 400
    default_code = "bad_request"


class ExecutableNotFoundError(InvalidRequestError):
    """The sandbox has no such program."""

    default_code = "executable_not_found"


class TooLargeError(InvalidRequestError):
    """The request is past a stated size limit."""

    status = 413
    default_code = "payload_too_large"


class AuthenticationError(PinfoldError):
    """The token is absent, forged or expired: get another."""

    status = 401
    default_code = "unauthorized"


class ForbiddenError(AuthenticationError):
    """The token is valid, but does not allow this request: get another."""

    status = 403
    default_code = "forbidden"


class NotFoundError(PinfoldError):
    """The sandbox, command, file or other thing named does not exist."""

    status = 404
    default_code = "not_found"


class ConflictError(PinfoldError):
    """Something else holds the name or the resource: wait for it, or pick another."""

    status = 409
    default_code = "conflict"


class SandboxStoppedError(PinfoldError):
    """The session is over: resume the sandbox, or create another."""

    status = 410
    default_code = "sandbox_stopped"


class SandboxStoppingError(SandboxStoppedError):
    """The session is still stopping. A resume waits until it has stopped."""

    status = 422
    default_code = "sandbox_stopping"


class SandboxPausedError(SandboxStoppedError):
    """The sandbox was paused during the call. Nothing has ended: calling again resumes it."""

    default_code = "sandbox_paused"


class CapacityError(PinfoldError):
    """A limit on concurrent work is reached: try again later."""

    status = 429
    default_code = "too_many_requests"


class UnavailableError(PinfoldError):
    """The server cannot be reached or cannot do this now: retry, or tell its operator."""

    status = 503
    default_code = "unavailable"


class StorageFullError(PinfoldError):
    """A disk or a size limit is full: delete something, then try again."""

    status = 400
    default_code = "storage_full"


class ProcessesLostWarning(RuntimeWarning):
    """A sandbox started from its files alone, since its saved processes could not be restored."""


_BY_STATUS: dict[int, type[PinfoldError]] = {
    kind.status: kind
    for kind in (
        InvalidRequestError,
        TooLargeError,
        AuthenticationError,
        ForbiddenError,
        NotFoundError,
        ConflictError,
        SandboxStoppedError,
        SandboxStoppingError,
        CapacityError,
        UnavailableError,
    )
}
_BY_CODE: dict[str, type[PinfoldError]] = {
    kind.default_code: kind
    for kind in (ExecutableNotFoundError, SandboxPausedError, StorageFullError)
}


def error_body(error: PinfoldError) -> dict[str, Any]:
    """Return the wire form of `error`."""
    return {**error.details, "code": error.code, "message": error.message}


def error_from_body(status: int, body: Mapping[str, Any]) -> PinfoldError:
    """Rebuild an error from its wire form."""
    details = dict(body)
    code = str(details.pop("code", ""))
    message = str(details.pop("message", f"The server answered with status {status}."))
    fallback = InvalidRequestError if 400 <= status < 500 else PinfoldError
    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, fallback)
    return kind(message, code=code, details=details)
