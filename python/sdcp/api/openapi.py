"""The OpenAPI document of the public port."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Literal, NamedTuple

from fastapi import FastAPI, Response

from sdcp._native import __version__
from sdcp.api.anthropic.schema import CountBody, MessagesBody
from sdcp.api.body_schemas import schemas_of
from sdcp.api.http.body import Body
from sdcp.api.http.responses import to_json
from sdcp.api.openai.schema import ChatBody, SamplingUpdate, TextBody
from sdcp.api.openai.tokens import Detokenize, TokenizeChat, TokenizeContent, TokenizeText
from sdcp.api.responses.schema import CreateBody
from sdcp.frontend.request import Json

_JSON, _EVENTS = "application/json", "text/event-stream"
_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_RESUMED = {"Last-Event-ID": _STRING}
_VERSIONED = {"anthropic-version": _STRING}


class _Operation(NamedTuple):
    name: str
    summary: str
    bodies: Sequence[type[Body]] = ()  # a request has one of them
    media_types: tuple[str, ...] = (_JSON,)  # of a reply
    query: Mapping[str, Json] = MappingProxyType({})
    headers: Mapping[str, Json] = MappingProxyType({})
    errors: Literal["openai", "anthropic", "either"] = "openai"


_OPERATIONS = {
    "POST /v1/chat/completions": _Operation(
        "createChatCompletion", "Answer a conversation", [ChatBody], (_JSON, _EVENTS)
    ),
    "POST /v1/completions": _Operation(
        "createCompletion", "Continue or score a text", [TextBody], (_JSON, _EVENTS)
    ),
    "POST /v1/responses": _Operation(
        "createResponse", "Answer a text or a list of items", [CreateBody], (_JSON, _EVENTS)
    ),
    "POST /v1/responses/input_tokens": _Operation(
        "countResponseTokens", "Count the tokens of a response's prompt", [CreateBody]
    ),
    "GET /v1/responses/{response_id}": _Operation(
        "retrieveResponse",
        "Give a stored response, or resume a background one's stream",
        media_types=(_JSON, _EVENTS),
        query={"stream": {"type": "boolean"}, "starting_after": _INTEGER},
    ),
    "DELETE /v1/responses/{response_id}": _Operation("deleteResponse", "Delete a stored response"),
    "POST /v1/responses/{response_id}/cancel": _Operation(
        "cancelResponse", "Cancel a background response"
    ),
    "POST /v1/messages": _Operation(
        "createMessage",
        "Answer a conversation, as Anthropic's API does",
        [MessagesBody],
        (_JSON, _EVENTS),
        errors="anthropic",
    ),
    "POST /v1/messages/count_tokens": _Operation(
        "countMessageTokens",
        "Count the tokens of a message's prompt",
        [CountBody],
        errors="anthropic",
    ),
    "POST /tokenize": _Operation(
        "tokenize", "Tokenize a text or a chat", [TokenizeText, TokenizeChat, TokenizeContent]
    ),
    "POST /detokenize": _Operation("detokenize", "Give the text of tokens", [Detokenize]),
    "POST /apply-template": _Operation("applyTemplate", "Give a chat's prompt as text", [ChatBody]),
    "POST /v1/chat/completions/render": _Operation(
        "renderChatCompletion", "Give the tokens and sampling of a chat completion", [ChatBody]
    ),
    "POST /v1/completions/render": _Operation(
        "renderCompletion", "Give the tokens and sampling of a completion", [TextBody]
    ),
    "GET /tokenizer_info": _Operation(
        "getTokenizerInfo", "Give a model's named tokens and template", query={"model": _STRING}
    ),
    "GET /v1/models": _Operation(
        "listModels",
        "List the models; with anthropic-version, in pages of Anthropic's shape",
        query={"limit": _INTEGER, "after_id": _STRING, "before_id": _STRING},
        headers=_VERSIONED,
        errors="either",
    ),
    "GET /v1/models/{name}": _Operation(
        "retrieveModel", "Describe a model", headers=_VERSIONED, errors="either"
    ),
    "POST /sdcp/requests/{request_id}/sampling": _Operation(
        "updateSampling",
        "Change the sampling of a running request",
        [SamplingUpdate],
        errors="either",
    ),
    "GET /sdcp/requests/{request_id}/stream": _Operation(
        "resumeCompletion", "Resume a completion's stream", [], (_EVENTS,), headers=_RESUMED
    ),
    "GET /sdcp/requests/msg_{session}/stream": _Operation(
        "resumeMessage",
        "Resume a message's stream",
        media_types=(_EVENTS,),
        headers=_RESUMED,
        errors="anthropic",
    ),
    "GET /sdcp/status": _Operation("getStatus", "Describe the cluster"),
    "GET /metrics": _Operation("getMetrics", "Read Prometheus metrics", [], ("text/plain",)),
    "GET /health": _Operation("getHealth", "Tell whether any model can be served"),
    "HEAD /health": _Operation("checkHealth", "Tell it by the status alone", media_types=()),
    "GET /version": _Operation("getVersion", "Give the server's version"),
    "GET /openapi.json": _Operation("getOpenApi", "Give this document"),
}
_OPEN_PATHS = ("/health",)
_STATUSES = {
    "400": "A bad or unsupported parameter, or a prompt that fills the context.",
    "401": "A missing or wrong key.",
    "404": "An unknown model or id.",
    "429": "Too many sessions, or a key is past its limit. See Retry-After.",
    "503": "No verifier serves the model, or the server is shutting down.",
    "default": "Any other error.",
}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": [*properties]}


_NULLABLE = {"type": ["string", "null"]}
_ERRORS = {
    "OpenAiError": _object(
        error=_object(message=_STRING, type=_STRING, param=_NULLABLE, code=_NULLABLE)
    ),
    "AnthropicError": _object(
        type={"const": "error"}, error=_object(type=_STRING, message=_STRING), request_id=_STRING
    ),
}


def add_route(app: FastAPI) -> None:
    @app.get("/openapi.json")
    async def openapi() -> Response:
        return Response(await asyncio.to_thread(_document), media_type=_JSON)


@cache
def _document() -> bytes:
    references, schemas = schemas_of(body for each in _OPERATIONS.values() for body in each.bodies)
    paths: dict[str, Json] = {}
    for route, operation in _OPERATIONS.items():
        method, path = route.split()
        described = _described(path, operation)
        if bodies := [references[body] for body in operation.bodies]:
            content = {_JSON: {"schema": {"anyOf": bodies} if bodies[1:] else bodies[0]}}
            described["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[method.lower()] = described
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
    }
    about = "A key is needed only if the server has keys. In a body, null stands for the default."
    return to_json(
        {
            "openapi": "3.1.0",
            "info": {"title": "sdcp", "version": __version__, "description": about},
            "security": [*({name: []} for name in schemes), {}],
            "paths": paths,
            "components": {"schemas": schemas | _ERRORS, "securitySchemes": schemes},
        }
    )


def _described(path: str, operation: _Operation) -> Json:
    places = {
        "path": dict.fromkeys(re.findall("{(.*?)}", path), _STRING),
        "query": operation.query,
        "header": operation.headers,
    }
    openai, anthropic = ({"$ref": f"#/components/schemas/{name}"} for name in _ERRORS)
    shapes = {"openai": openai, "anthropic": anthropic, "either": {"anyOf": [openai, anthropic]}}
    error, is_open = {_JSON: {"schema": shapes[operation.errors]}}, path in _OPEN_PATHS
    success = {"description": "Success.", "content": {kind: {} for kind in operation.media_types}}
    statuses = ("503", "default") if is_open else _STATUSES
    return {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": schema}
            for place, parameters in places.items()
            for name, schema in parameters.items()
        ],
        "responses": {"200": success}
        | {status: {"description": _STATUSES[status], "content": error} for status in statuses},
        **({"security": []} if is_open else {}),
    }
