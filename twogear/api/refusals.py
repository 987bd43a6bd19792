"""Errors on the wire: the protocols' envelope under /v1, and Twogear's own everywhere else."""

from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from twogear.engine import errors
from twogear.faults import log

_STATUS: dict[type[errors.TwogearError], int] = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.RateLimited: 429,
    errors.Unavailable: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_PROTOCOL_CODES = {
    400: "invalid_input",
    401: "invalid_credential",
    403: "insufficient_scope",
    413: "file_too_large",
    429: "rate_limited",
    503: "harness_unavailable",
}
_PROTOCOL_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refused(errors.TwogearError):
    """A refusal that names its own status and code. Under /v1, a code that UHP lacks begins with `twogear_`."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        detail: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.detail = status, code, param, detail


def speaks_protocol(scope: Scope) -> bool:
    return f"{scope['path']}/".startswith("/v1/")


def too_large(message: str, max_bytes: int) -> Refused:
    return Refused(413, "file_too_large", message, detail={"max_bytes": max_bytes})


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _status(error: errors.TwogearError, otherwise: int) -> int:
    if isinstance(error, Refused):
        return error.status
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), otherwise)


def _in_protocol_terms(scope: Scope, error: errors.TwogearError) -> Refused:
    if isinstance(error, Refused):
        return error
    status, message = _status(error, 400), str(error)
    code = _PROTOCOL_CODES.get(status, f"twogear_{error.code}")
    if status == 401 and "authorization" not in Headers(scope=scope):
        code = "missing_credential"
    if type(error) is errors.Unavailable:
        # Its text names hosts and paths, which the protocol keeps out of messages.
        log.warning("A request was refused: %s", error)
        message = "A service that this server needs cannot be reached. Try again; the server's log names it."
    return Refused(status, code, message)


def refusal(scope: Scope, error: errors.TwogearError) -> JSONResponse:
    if not speaks_protocol(scope):
        status = _status(error, 422)
        body: dict[str, Any] = {"code": error.code, "message": _printable(str(error))}
        return JSONResponse({"error": body}, status, _HEADERS.get(status))
    refused = _in_protocol_terms(scope, error)
    status = refused.status
    body = {
        "type": _PROTOCOL_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error"),
        "code": refused.code,
        "message": _printable(str(refused)),
        "param": refused.param and _printable(refused.param),
        "detail": refused.detail,
    }
    return JSONResponse({"error": body}, status, _HEADERS.get(status))
