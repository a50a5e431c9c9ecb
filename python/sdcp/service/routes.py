"""From an HTTP request to a role's method: path, permission, media type and decoding."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, get_args
from urllib.parse import parse_qs

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from sdcp import tracing
from sdcp._native import wire
from sdcp.protocol import problems
from sdcp.protocol.codes import MEDIA_TYPE
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import parse_session
from sdcp.transport.base import Identity, Request, Response, Role
from sdcp.transport.uris import normalise

ANY_ROLE: tuple[Role, ...] = get_args(Role)
_REPLY_HEADERS = {"content-type": MEDIA_TYPE, "cache-control": "no-store"}


class Call(NamedTuple):
    """A permitted and decoded request, as a role's method gets it."""

    peer: Identity
    segment: str  # what stood for {} in the path
    query: str
    message: Any
    trace: str = ""  # the caller's span

    def session(self) -> bytes:
        session = parse_session(self.segment)
        if session is None:
            raise Problem(404, "the path holds no session identifier")
        if self.message is not None and self.message["session"] != session:
            raise Problem(400, "the path and the body name different sessions")
        return session

    def number(self, name: str) -> int | None:
        values = parse_qs(self.query, keep_blank_values=True).get(name)
        if values is None:
            return None
        text = values[0]
        if len(values) > 1 or not (text.isascii() and text.isdigit() and len(text) < 20):
            raise Problem(400, f"`{name}` must be one whole number")
        return int(text)


class Route(NamedTuple):
    """One method on one path, with the roles that may call it and the function that serves it."""

    method: str
    path: str  # its second segment may be {}
    roles: tuple[Role, ...]
    body: str | None  # the kind of message that it takes
    serve: Callable[[Call], Awaitable[object]]  # a message, a whole Response, or None for 204


def base_uri(text: str, member: str) -> str:
    try:
        return normalise(text)
    except ValueError as error:
        raise Problem(400, f"`{member}` is no base URI: {error}") from error


def metrics_route(metrics: CollectorRegistry) -> Route:
    async def serve(_call: Call) -> Response:
        return Response(200, {"content-type": CONTENT_TYPE_LATEST}, generate_latest(metrics))

    return Route("GET", "x-metrics", ("router",), None, serve)


def refusal(problem: Problem) -> Response:
    headers = {"content-type": problems.MEDIA_TYPE, "cache-control": "no-store"}
    if problem.status in (429, 503):
        headers["retry-after"] = "1"
    return Response(problem.status, headers, problem.document())


class Routes:
    """A role's HTTP handler. Given `metrics`, it also serves them to routers at `x-metrics`."""

    def __init__(self, routes: Iterable[Route], metrics: CollectorRegistry | None = None) -> None:
        self._by_path: dict[str, dict[str, Route]] = {}
        if metrics is not None:
            routes = [*routes, metrics_route(metrics)]
        for route in routes:
            self._by_path.setdefault(route.path, {})[route.method] = route

    async def handle(self, request: Request) -> Response:
        segments = request.path.split("/")
        segment = ""
        if len(segments) > 1:
            segment, segments[1] = segments[1], "{}"
        by_method = self._by_path.get("/".join(segments))
        if by_method is None:
            return refusal(Problem(404, "no such resource"))
        route = by_method.get(request.method)
        if route is None:
            response = refusal(Problem(405, f"this resource does not take {request.method}"))
            return response._replace(headers={**response.headers, "allow": ", ".join(by_method)})
        try:
            if request.peer.role not in route.roles:
                raise Problem(403, f"a {request.peer.role} may not do this")
            message = None if route.body is None else _decode(route.body, request)
            trace = request.headers.get(tracing.HEADER, "")
            reply = await route.serve(Call(request.peer, segment, request.query, message, trace))
        except Problem as problem:
            return refusal(problem)
        if reply is None:
            return Response(204, {})
        if isinstance(reply, Response):
            return reply
        return Response(200, _REPLY_HEADERS, wire.encode(reply))


def _decode(kind: str, request: Request) -> Any:
    media_type = request.headers.get("content-type", "")
    if media_type != MEDIA_TYPE and media_type.partition(";")[0].strip().lower() != MEDIA_TYPE:
        raise Problem(415, f"the body must be {MEDIA_TYPE}")
    try:
        return wire.decode(kind, request.body)
    except wire.ContractError as error:
        raise Problem(Kind.BAD_CONTRACT, str(error)) from error
    except wire.DecodeError as error:
        raise Problem(400, str(error)) from error
