"""The routes of the Responses API."""

import re
import time
from contextlib import suppress
from functools import cache

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from sdcp.aio import together
from sdcp.api.http.body import Uploads
from sdcp.api.http.responses import ApiError, WhileConnected, json_response
from sdcp.api.responses.background import Background
from sdcp.api.responses.head import Head
from sdcp.api.responses.history import History, stored_input
from sdcp.api.responses.progress import Progress
from sdcp.api.responses.run import Run
from sdcp.api.responses.schema import CreateBody, first_response, own_names
from sdcp.api.responses.store import Document, Name, StoredResponse
from sdcp.api.responses.writer import PREFIX
from sdcp.errors import SdcpError
from sdcp.frontend import request as frontend
from sdcp.frontend.jobs import Job, Jobs
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Json
from sdcp.frontend.tenants import Caller

_CANCEL_TRIES = 3  # another router may take the response over, or end it, at the same time


class ResponsesRoutes:
    """Adds the routes to `app`."""

    def __init__(self, app: FastAPI, uploads: Uploads, jobs: Jobs) -> None:
        self._uploads = uploads
        self._preparer = jobs.preparer
        self._jobs = jobs
        self._background = Background(jobs)
        app.post("/v1/responses")(self._create)
        app.post("/v1/responses/input_tokens")(self._count)
        app.get("/v1/responses/{response_id}")(self._retrieve)
        app.delete("/v1/responses/{response_id}")(self._delete)
        app.post("/v1/responses/{response_id}/cancel")(self._cancel)

    async def _create(self, request: Request) -> Response:
        arrived_at, caller = time.monotonic(), request.auth
        body, history, size_bytes = await self._read(request)
        items, shown = cache(history.items), cache(body.shown)

        def decode() -> frontend.Request:  # on the thread that prepares
            shown()
            return body.request(items(), self._preparer.model(body.model).tokenizer)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            with own_names():
                prepared = await self._preparer.prepare(decode, size_bytes, caller.tenant)
            documents: dict[Name, Document] = {}

            async def begin(job: Job) -> Run:
                assert prepared.reading is not None  # it is a chat
                first, params = first_response(shown(), job), prepared.params
                head = Head(first, prepared.reading, body.stop, params.min_tokens, params.logprobs)

                def pack() -> dict[Name, Document]:  # a log without a head is taken for none
                    return {"input": stored_input(items()), "head": Document.of(head.encode())}

                stored = self._log_of(first["id"], caller)
                if body.store:
                    documents.update(await self._preparer.aside(pack, size_bytes, caller.tenant))
                if body.background:
                    await stored.create(documents)
                return Run(job, first, stored)

            if body.background:
                run = await self._background.start(prepared, caller, begin, arrived_at)
                if body.stream:
                    await run.progress.stream(send)
                else:
                    await _reply(run.progress.first | {"status": "queued"})(scope, receive, send)
                return
            async with self._jobs.start(prepared, caller) as job:
                run = await begin(job)
                running = run.run_in_foreground(documents, arrived_at)
                if body.stream:
                    await together([running, run.progress.stream(send)])
                    return
                await running
                if run.error is not None:
                    raise run.error
                await _reply(run.progress.last)(scope, receive, send)

        return WhileConnected(serve)

    async def _count(self, request: Request) -> Response:
        body, history, size_bytes = await self._read(request)

        def count() -> int:
            asked = body.request(history.items(), self._preparer.model(body.model).tokenizer)
            return len(self._preparer.tokenize(asked)[1][0])

        with own_names():
            tokens = await self._preparer.aside(count, size_bytes, request.auth.tenant)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    async def _read(self, request: Request) -> tuple[CreateBody, History, int]:
        """A request's body, what it names of stored responses, and the bytes of both."""
        caller: Caller = request.auth
        data = await self._uploads.read_within_rate(request)
        body = await self._preparer.aside(lambda: CreateBody.parse(data), len(data), caller.tenant)
        history = await History.read(body, lambda named: self._log_of(named, caller).read())
        return body, history, len(data) + history.size_bytes

    async def _retrieve(self, request: Request, response_id: str) -> Response:
        caller, (streams, after) = request.auth, _stream_query(request)
        stored, head, progress = await self._look_up(response_id, caller)
        if not streams:
            if progress is None and not stored.is_leased:  # its router has died
                with suppress(SdcpError):  # a later request will try again
                    progress = await self._background.follow(stored, head, caller)
            return _reply((progress and progress.last) or head.response)
        if not head.response["background"]:
            raise BadParameter("stream", "needs a response that was created with background true")
        following = progress or await self._background.follow(stored, head, caller)
        return WhileConnected(lambda _scope, _receive, send: following.stream(send, after))

    async def _cancel(self, request: Request, response_id: str) -> Response:
        for _ in range(_CANCEL_TRIES):
            stored, head, progress = await self._look_up(response_id, request.auth)
            if not head.response["background"]:
                raise ApiError(400, "only a response created with background true can be cancelled")
            progress = progress or await self._background.follow(stored, head, request.auth, True)
            if progress.interruption is None:
                return _reply(progress.last)
            interruption = progress.interruption
        raise interruption

    async def _delete(self, request: Request, response_id: str) -> Response:
        caller: Caller = request.auth
        stored, head, _ = await self._look_up(response_id, caller)
        if self._background.has(response_id, caller):  # another router finds out by itself
            await self._background.follow(stored, head, caller, cancel=True)
        await stored.delete()
        session = response_id.removeprefix(PREFIX)
        await self._jobs.router.forget(session, caller.tenant.scope, at_once=True)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _look_up(
        self, response_id: str, caller: Caller
    ) -> tuple[StoredResponse, Head, Progress | None]:
        """A stored response, with its progress if it has ended."""
        stored = await self._log_of(response_id, caller).read()
        documents = [stored.documents.get(name) for name in ("head", "end")]

        def load() -> tuple[StoredResponse, Head, Progress | None]:
            head = Head.decode(stored.documents["head"].load())
            end = stored.documents.get("end")
            return stored, head, end and Progress.ended(head.response, end.load())

        size_bytes = sum(document.plain_bytes for document in filter(None, documents))
        return await self._preparer.aside(load, size_bytes, caller.tenant)

    def _log_of(self, response_id: str, caller: Caller) -> StoredResponse:
        return StoredResponse(self._jobs.router.host.cache, caller.tenant.scope, response_id)


def _reply(response: Json | None) -> Response:
    assert response is not None
    return json_response(response, headers={"x-request-id": response["id"]})


def _stream_query(request: Request) -> tuple[bool, int]:
    """Whether a stream is asked for, and after which event."""
    query = request.query_params
    if (stream := query.get("stream", "false").lower()) not in ("true", "false"):
        raise BadParameter("stream", "must be true or false")
    if not re.fullmatch("-1|[0-9]{1,12}", after := query.get("starting_after", "-1")):
        raise BadParameter("starting_after", "must be the sequence number of an event")
    if "starting_after" in query and stream == "false":
        raise BadParameter("starting_after", "needs stream to be true")
    return stream == "true", int(after)
