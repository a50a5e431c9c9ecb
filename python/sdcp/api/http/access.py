"""What is noted of every request: its id, its span, and a line in the log if it is refused."""

import logging
import re
import time
from collections import Counter as Counts
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdcp import tracing
from sdcp.api.http.responses import REFUSAL, ApiError
from sdcp.service.rate import TokenBucket

log = logging.getLogger("sdcp.access")

MAX_HEADER_BYTES = 16 << 10
OWN_ID = "sdcp.own_id"  # set in a scope whose response must keep its own X-Request-Id
_REQUEST_ID = re.compile("[!-~]{1,200}")
_LINES_PER_S, _BURST_S = 10, 20
_QUOTED_CHARS = 100
_TRACED = ("/v1/", "/sdcp/requests/")


class Refusals:
    """Counts refused requests, and logs them up to a rate."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.totals = Counts(refused=0, errors=0)  # with a status of 4xx, and of 5xx
        self._counter = Counter("sdcp_http_errors", "Error replies.", ["status"], registry=registry)
        self._lines = TokenBucket(_LINES_PER_S, time.monotonic(), _BURST_S)
        self._unlogged = 0

    def note(self, what: str, error: ApiError, key: str = "", request_id: str = "") -> None:
        """The error's message is left out, since it may quote a prompt."""
        self._counter.labels(error.status).inc()
        self.totals["errors" if error.status >= 500 else "refused"] += 1
        if not self._lines.take(time.monotonic()):
            self._unlogged += 1
            return
        facts = {
            "status": error.status,
            "code": error.code,
            "param": error.param and repr(error.param[:_QUOTED_CHARS]),
            "key": key,
            "unlogged_before": self._unlogged,
        }
        self._unlogged = 0
        told = " ".join(f"{name}={fact}" for name, fact in facts.items() if fact)
        level = logging.WARNING if error.status >= 500 else logging.INFO
        log.log(level, "refused %s: %s", what, told, extra={"request": request_id or None})


class Access:
    """ASGI middleware, outside all but CORS. It sets `scope["request_id"]` and `scope["trace"]`."""

    def __init__(
        self,
        app: ASGIApp,
        refusals: Refusals,
        tracer: tracing.Tracer,
        refuse: Callable[[ApiError, Scope], Response],
    ) -> None:
        self.app = app
        self._refusals = refusals
        self._tracer = tracer
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, span, status = Headers(scope=scope), tracing.NO_SPAN, 0
        given = headers.get("x-request-id", "")
        request_id = scope["request_id"] = given if _REQUEST_ID.fullmatch(given) else ""
        if scope["path"].startswith(_TRACED):
            span = self._tracer.start("request", headers.get(tracing.HEADER, ""))
        scope["trace"] = span.context

        async def send_noted(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if request_id and not scope.get(OWN_ID):
                    others = [field for field in message["headers"] if field[0] != b"x-request-id"]
                    message["headers"] = [*others, (b"x-request-id", request_id.encode())]
                if status >= 400 and scope["path"] != "/health":
                    self._note(scope, scope.get(REFUSAL) or ApiError(status, ""))
            await send(message)

        app = self.app
        if _head_bytes(scope) > MAX_HEADER_BYTES:  # h11 checks only a head that arrives in parts
            message = f"the request's line and headers are over {MAX_HEADER_BYTES} bytes"
            app = self._refuse(ApiError(400, message, "headers_too_large"), scope)
        try:
            await app(scope, receive, send_noted)
        finally:
            route, key = _route(scope) or "", _key(scope)
            span.end(
                status >= 500, route=route, status=status, key=key, request_id=scope["request_id"]
            )

    def _note(self, scope: Scope, error: ApiError) -> None:
        route = _route(scope) or repr(scope["path"][:_QUOTED_CHARS])
        what = f"{scope['method'][:_QUOTED_CHARS]} {route}"
        self._refusals.note(what, error, _key(scope), scope["request_id"])


def _route(scope: Scope) -> str | None:
    return getattr(scope.get("route"), "path", None)


def _key(scope: Scope) -> str:
    return str(scope["auth"].tenant.key.name) if "auth" in scope else ""


def _head_bytes(scope: Scope) -> int:
    fields = sum(len(name) + len(value) + 4 for name, value in scope["headers"])
    return fields + len(scope.get("raw_path") or b"") + len(scope["query_string"])
