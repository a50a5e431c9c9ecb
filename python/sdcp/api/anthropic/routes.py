"""The routes of Anthropic's API, and sdcp's own that resumes one of its messages."""

import asyncio
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache, partial
from itertools import chain

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Message, Receive, Scope, Send

from sdcp.api.anthropic import errors
from sdcp.api.anthropic.note import MessageNote
from sdcp.api.anthropic.replies import PREFIX, MessageReply
from sdcp.api.anthropic.schema import CountBody, MessagesBody
from sdcp.api.http import sse
from sdcp.api.http.access import OWN_ID
from sdcp.api.http.body import Uploads
from sdcp.api.http.responses import ApiError, WhileConnected, json_response
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.jobs import Job, Jobs
from sdcp.frontend.request import Json
from sdcp.frontend.tenants import Caller

_OWN_PATHS = ("/v1/messages", f"/sdcp/requests/{PREFIX}")
_MAX_PAGE = 1000


def is_anthropic(scope: Scope) -> bool:
    """Whether a request is for this API. Only a header tells, on the paths that OpenAI's shares."""
    if scope["path"].startswith("/v1/models"):
        return "anthropic-version" in Headers(scope=scope)
    return bool(scope["path"].startswith(_OWN_PATHS))


class _SharedRoute(APIRoute):
    """A route that leaves other APIs' requests to a later route with the same path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if is_anthropic(scope) else (Match.NONE, {})


class _MessageStream(sse.EventStream):
    """A stream whose events have names. It has pings, whether or not it can be resumed."""

    def __init__(
        self, job: Job, reply: MessageReply, event_id: str, has_ids: bool, send: Send
    ) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"].append((b"request-id", reply.request_id.encode()))
            await send(message)

        super().__init__(job, reply, event_id, True, send_with_id)
        self._reply, self._has_ids = reply, has_ids

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(sse.KEEP_ALIVE_S)
            if not self._reply.has_ended:
                await self._write([sse.named({"type": "ping"})])

    def _frames(self, documents: list[Json]) -> Iterator[bytes]:
        if not (documents and self._has_ids):
            return map(sse.named, documents)
        *others, last = documents
        return chain(map(sse.named, others), [sse.event_line(last)], super()._frames([last]))


class AnthropicRoutes:
    """Adds the routes to `app`. They must come before OpenAI's, whose paths cover some of them."""

    def __init__(self, app: FastAPI, uploads: Uploads, jobs: Jobs) -> None:
        self._uploads = uploads
        self._preparer = jobs.preparer
        self._jobs = jobs
        self._created_at = datetime.now(UTC).isoformat(timespec="seconds")
        app.post("/v1/messages")(self._create)
        app.post("/v1/messages/count_tokens")(self._count)
        app.get(f"/sdcp/requests/{PREFIX}{{session}}/stream")(self._resume)
        shared = partial(app.router.add_api_route, route_class_override=_SharedRoute)
        shared("/v1/models", self._list_models)
        shared("/v1/models/{name:path}", self._one_model)

    async def _create(self, request: Request) -> Response:
        arrived_at = time.monotonic()
        caller: Caller = request.auth
        data = await self._uploads.read_within_rate(request)
        parse = cache(lambda: MessagesBody.parse(data))  # first called on the thread that prepares

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            prepared = await self._preparer.prepare(
                lambda: parse().request(self._preparer.model), len(data), caller.tenant
            )
            assert prepared.reading is not None  # it is a chat
            body = parse()
            note = MessageNote.of(body, prepared.reading)
            resumable = scope[OWN_ID] = body.sdcp.resumable  # clients resume by that header
            encode = (lambda _: note.encode()) if resumable else None
            async with self._jobs.start(prepared, caller, encode) as job:
                reply = MessageReply(job, note, caller.request_id)
                if body.stream:
                    await _MessageStream(job, reply, "", resumable, send).run(arrived_at)
                    return
                await job.run(reply.keep, arrived_at)
                headers = {"request-id": reply.request_id, "x-request-id": reply.id}
                await json_response(reply.whole(), headers=headers)(scope, receive, send)

        return WhileConnected(serve)

    async def _count(self, request: Request) -> Response:
        tenant = request.auth.tenant
        data = await self._uploads.read_within_rate(request)

        def count() -> int:
            asked = CountBody.parse(data).request(self._preparer.model)
            return len(self._preparer.tokenize(asked)[1][0])

        tokens = await self._preparer.aside(count, len(data), tenant)
        return _answer(request, {"input_tokens": tokens})

    async def _resume(self, request: Request, session: str) -> Response:
        arrived_at, event_id = time.monotonic(), request.headers.get("last-event-id", "")
        sse.check_event_id(event_id)

        async def serve(scope: Scope, _receive: Receive, send: Send) -> None:
            scope[OWN_ID] = True
            caller, check = request.auth, partial(sse.check_sent, event_id)
            async with self._jobs.adopt(session, caller, MessageNote.decode, check) as (job, note):
                reply = MessageReply(job, note, caller.request_id)
                stream = _MessageStream(job, reply, event_id, True, send)
                await stream.catch_up()
                await stream.run(arrived_at)

        return WhileConnected(serve)

    async def _list_models(self, request: Request) -> Response:
        query, names = request.query_params, [*self._preparer.models]
        limit = query.get("limit", "20")
        if not (limit.isdecimal() and len(limit) < 5 and 1 <= int(limit) <= _MAX_PAGE):
            message = f"limit needs an integer from 1 to {_MAX_PAGE}"
            raise ApiError(400, message, "invalid_value", "limit")

        def place(key: str) -> int:
            return names.index(self._preparer.model(query[key]).target.name)

        start = place("after_id") + 1 if "after_id" in query else 0
        rest = names[start : place("before_id") if "before_id" in query else None]
        page = rest[-int(limit) :] if "before_id" in query else rest[: int(limit)]
        listing = {
            "data": [self._card(self._preparer.model(name)) for name in page],
            "has_more": len(page) < len(rest),
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
        }
        return _answer(request, listing)

    async def _one_model(self, request: Request, name: str) -> Response:
        return _answer(request, self._card(self._preparer.model(name)))

    def _card(self, model: ServedModel) -> Json:
        context = self._preparer.context(model)
        return {
            "type": "model",
            "id": model.target.name,
            "display_name": model.target.name,
            "created_at": self._created_at,
            "lifecycle": "active",
            "max_input_tokens": context - 1,
            "max_tokens": context - 1,
        }


def _answer(request: Request, document: Json) -> Response:
    return json_response(document, headers={"request-id": errors.request_id(request.scope)})
