"""Gives each error the body that Anthropic's API would. Its status is the same in every API."""

import re
import secrets

from starlette.responses import Response
from starlette.types import Scope

from sdcp.api.http.responses import ApiError, Refusal
from sdcp.api.openai import errors
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}


def refusal(error: Exception) -> ApiError:
    if not isinstance(error, BadParameter):
        return errors.refusal(error)
    param = re.sub(r"(?<=\]\.)parameters$", "input_schema", _NAMES.get(error.param, error.param))
    return ApiError(400, f"{param} {error.complaint}", "invalid_value", param)


def document(error: ApiError, request_id: str) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    told: Json = {"type": kind, "message": str(error)}
    if error.param == "thread":  # at this code, Anthropic's clients send whole conversations
        told["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return {"type": "error", "error": told, "request_id": request_id}


def request_id(scope: Scope) -> str:
    """The id of a request that made no message: its client's, or else a new one for the log too."""
    scope["request_id"] = scope["request_id"] or f"req_{secrets.token_hex(12)}"
    return str(scope["request_id"])


def response(error: Exception, scope: Scope) -> Response:
    refused, own_id = refusal(error), request_id(scope)
    usual = errors.response(refused).headers
    headers = {name: usual[name] for name in ("www-authenticate", "retry-after") if name in usual}
    return Refusal(refused, document(refused, own_id), headers | {"request-id": own_id})
