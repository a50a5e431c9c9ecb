"""From an HTTP request to a role's method: path, permission, media type and decoding."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from sdcp._native import wire
from sdcp.protocol import problems
from sdcp.protocol.codes import MEDIA_TYPE
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import parse_session
from sdcp.transport.base import Identity, Request, Response, Role

_REPLY_HEADERS = {"content-type": MEDIA_TYPE, "cache-control": "no-store"}


class Call(NamedTuple):
    peer: Identity
    segment: str  # what stood for {} in the path
    query: str
    message: Any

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
    method: str
    path: str  # its second segment may be {}
    roles: Collection[Role]
    body: str | None  # the kind of message that it takes
    serve: Callable[[Call], Awaitable[object]]  # a message, or None for 204


def refusal(problem: Problem) -> Response:
    headers = {"content-type": problems.MEDIA_TYPE, "cache-control": "no-store"}
    if problem.status in (429, 503):
        headers["retry-after"] = "1"
    return Response(problem.status, headers, problem.document())


class Routes:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._by_path: dict[str, dict[str, Route]] = {}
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
            reply = await route.serve(Call(request.peer, segment, request.query, message))
        except Problem as problem:
            return refusal(problem)
        if reply is None:
            return Response(204, {})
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
