"""Gives each error the status and the body that OpenAI's API would."""

from starlette.responses import Response

from sdcp.api.http.responses import ApiError, Refusal
from sdcp.errors import SdcpError
from sdcp.frontend.jobs import ShuttingDown
from sdcp.frontend.params import BadParameter
from sdcp.frontend.prepare import UnknownModel
from sdcp.frontend.prompts import PromptTooLong
from sdcp.frontend.request import Json
from sdcp.router.request import GenerationFailed, NotReady, Overloaded, UnknownSession

_STATUSES = {
    PromptTooLong: (400, "context_length_exceeded"),
    UnknownModel: (404, "model_not_found"),
    UnknownSession: (404, "request_not_found"),
    Overloaded: (429, "rate_limit_exceeded"),
    GenerationFailed: (500, "generation_failed"),
    NotReady: (503, "not_ready"),
    ShuttingDown: (503, "shutting_down"),
    SdcpError: (400, None),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "2"},
}


def refusal(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BadParameter):
        param = error.param.replace("].parameters", "].function.parameters")  # of a tool
        return ApiError(400, f"{param} {error.complaint}", "invalid_value", param)
    for kind, (status, code) in _STATUSES.items():
        if isinstance(error, kind):
            refused = ApiError(status, str(error), code, getattr(error, "param", None))
            refused.retry_after_s = getattr(error, "retry_after_s", None)
            return refused
    return ApiError(500, "internal error; the server's log has the cause")


def document(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def response(error: Exception) -> Response:
    refused = refusal(error)
    headers = _HEADERS.get(refused.status, {})
    if refused.retry_after_s is not None:
        headers = headers | {"retry-after": str(refused.retry_after_s)}
    return Refusal(refused, document(refused), headers)
