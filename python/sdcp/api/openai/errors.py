"""Failures in OpenAI's shape and with its statuses."""

import json
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import Response

from sdcp.errors import SdcpError
from sdcp.frontend.params import BadParameter
from sdcp.router.request import GenerationFailed, NotReady, Overloaded, UnknownSession

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "2"},
}
_MESSAGE_CHARS = 600  # a message may quote the request


class ApiError(SdcpError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:_MESSAGE_CHARS])
        self.status = status
        self.code = code
        self.param = param and param[:_MESSAGE_CHARS]

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case BadParameter():
                return cls(400, str(error), "invalid_value", error.param)
            case UnknownSession():
                return cls(404, str(error), "request_not_found")
            case Overloaded():
                return cls(429, str(error), "rate_limit_exceeded")
            case NotReady():
                return cls(503, str(error), "not_ready")
            case GenerationFailed():
                return cls(500, str(error), "generation_failed")
            case SdcpError():
                return cls(400, str(error))
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, "internal error; the server's log has the cause")

    def document(self) -> dict[str, object]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.document(), self.status, _HEADERS.get(self.status))


def to_json(document: object) -> bytes:
    """ASCII only: some clients split a stream at U+2028, and a lone surrogate has no UTF-8."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(document), status, headers, "application/json")
