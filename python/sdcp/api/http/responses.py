"""JSON responses, refusals, and responses that stop when their client goes."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sdcp.aio import together
from sdcp.errors import SdcpError

_MESSAGE_CHARS = 600  # a message may quote the request


class ApiError(SdcpError):
    """A refusal with its HTTP status. Each API writes it in a body of its own shape."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:_MESSAGE_CHARS])
        self.status = status
        self.code = code
        self.param = param and param[:_MESSAGE_CHARS]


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


def to_json(document: object) -> bytes:
    """JSON in ASCII: some clients split a stream at U+2028, and a lone surrogate has no UTF-8."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(document), status, headers, "application/json")
