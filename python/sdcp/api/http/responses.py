"""JSON responses, refusals, and responses that stop when their client goes."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sdcp.aio import together
from sdcp.errors import SdcpError

_MESSAGE_CHARS = 600  # a message may quote the request
_CHUNK_BYTES = 64 << 10
REFUSAL = "sdcp.refusal"  # the key of a request's scope under which its ApiError is left


class ApiError(SdcpError):
    """A refusal with its HTTP status. Each API writes it in a body of its own shape."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:_MESSAGE_CHARS])
        self.status = status
        self.code = code
        self.retry_after_s: int | None = None  # None: what is usual for its status
        self.param = param and param[:_MESSAGE_CHARS]


class Refusal(Response):
    """The JSON response to an ApiError. It leaves that error for the access log."""

    def __init__(self, error: ApiError, document: object, headers: Mapping[str, str]) -> None:
        super().__init__(to_json(document), error.status, headers, "application/json")
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[REFUSAL] = self._error
        await super().__call__(scope, receive, send)


class LazyArray:
    """A JSON array whose items are made, a few at a time, only as it is written. Write it once."""

    def __init__(self, batches: Iterable[list[Any]]) -> None:
        self.batches = batches


class LargeJson(Response):
    """A JSON response that is written in chunks, between which the event loop runs."""

    def __init__(self, document: object, headers: Mapping[str, str]) -> None:
        self.status_code, self.media_type, self.background = 200, "application/json", None
        self.init_headers(headers)
        self._document = document

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        chunk = bytearray()
        for piece in json_pieces(self._document):
            chunk += piece
            if len(chunk) >= _CHUNK_BYTES:
                await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
                await asyncio.sleep(0)
                chunk.clear()
        await send({"type": "http.response.body", "body": bytes(chunk)})


def json_pieces(document: object) -> Iterator[bytes]:
    if isinstance(document, dict) and document:
        for place, (key, value) in enumerate(document.items()):
            yield b"%s%s:" % (b"," if place else b"{", to_json(key))
            yield from json_pieces(value)
        yield b"}"
    elif isinstance(document, list) and document:
        for place, item in enumerate(document):
            yield b"," if place else b"["
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(document, LazyArray):
        yield b"["
        for place, batch in enumerate(filter(None, document.batches)):
            yield b"," * bool(place) + to_json(batch)[1:-1]
        yield b"]"
    else:
        yield to_json(document)


class WhileConnected(Response):
    """Runs an ASGI callable, and cancels it when the client goes. Read the body first."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await together([self._serve(scope, receive, send), disconnected()], asyncio.FIRST_COMPLETED)


def start_of_stream(response_id: str) -> Message:
    """The ASGI message that begins a response of server-sent events."""
    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
        (b"x-request-id", response_id.encode()),
    ]
    return {"type": "http.response.start", "status": 200, "headers": headers}


def to_json(document: object) -> bytes:
    """JSON in ASCII: some clients split a stream at U+2028, and a lone surrogate has no UTF-8."""
    return _ENCODER.encode(document).encode()


def _items(array: LazyArray) -> list[Any]:
    return [item for batch in array.batches for item in batch]


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_items)


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(document), status, headers, "application/json")
