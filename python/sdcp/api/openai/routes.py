"""The routes of the OpenAI API, and sdcp's own that resume or adjust one of its responses."""

import time
from functools import cache, partial

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from sdcp.api.http.access import OWN_ID
from sdcp.api.http.body import Uploads
from sdcp.api.http.responses import ApiError, WhileConnected, json_response
from sdcp.api.http.sse import EventStream, check_event_id, check_sent
from sdcp.api.openai.note import ResumeNote
from sdcp.api.openai.replies import echoes_of, job_id, reply_to
from sdcp.api.openai.schema import ChatBody, Generate, SamplingUpdate, TextBody
from sdcp.api.openai.tokens import TokenRoutes
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.echo import Echo
from sdcp.frontend.jobs import Jobs
from sdcp.frontend.prepare import PreparedRequest
from sdcp.frontend.request import Json
from sdcp.frontend.tenants import Caller

_TOKEN_BYTES = 4  # about, in a body


class OpenAiRoutes:
    """Adds the routes to `app`. Each decodes a body, calls the front end, and encodes a reply."""

    def __init__(self, app: FastAPI, uploads: Uploads, jobs: Jobs) -> None:
        self._uploads = uploads
        self._preparer = jobs.preparer
        self._jobs = jobs
        self._created = int(time.time())
        app.post("/v1/chat/completions")(partial(self._complete, ChatBody))
        app.post("/v1/completions")(partial(self._complete, TextBody))
        app.get("/v1/models")(self._list_models)
        app.get("/v1/models/{name:path}")(self._one_model)
        app.post("/sdcp/requests/{request_id}/sampling")(self._update)
        app.get("/sdcp/requests/{request_id}/stream")(self._resume)
        TokenRoutes(app, uploads, jobs)

    async def _complete(self, kind: type[Generate], request: Request) -> Response:
        arrived_at = time.monotonic()
        caller: Caller = request.auth
        data = await self._uploads.read_within_rate(request)
        parse = cache(lambda: kind.parse(data))  # first called on the thread that prepares

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            prepared = await self._preparer.prepare(
                lambda: parse().request(), len(data), caller.tenant
            )
            body, created = parse(), int(time.time())
            resumable = scope[OWN_ID] = body.sdcp.resumable  # clients resume by that header
            echoes = await self._echoes(prepared, body, caller)

            def note(others: list[str]) -> bytes:
                return ResumeNote(body, created, others, prepared.reading).encode()

            async with self._jobs.start(prepared, caller, note if resumable else None) as job:
                reply = reply_to(job, body, created, echoes)
                if body.stream:
                    await EventStream(job, reply, "", resumable, send).run(arrived_at)
                    return
                await job.run(reply.keep, arrived_at)
                await reply.whole()(scope, receive, send)

        return WhileConnected(serve)

    async def _resume(self, request: Request, request_id: str) -> Response:
        arrived_at, event_id = time.monotonic(), request.headers.get("last-event-id", "")
        check_event_id(event_id)

        async def serve(scope: Scope, _receive: Receive, send: Send) -> None:
            scope[OWN_ID] = True
            check = partial(check_sent, event_id)
            adoption = self._jobs.adopt(job_id(request_id), request.auth, ResumeNote.decode, check)
            async with adoption as (job, note):
                echoes = await self._echoes(job.request, note.body, request.auth)
                reply = reply_to(job, note.body, note.created, echoes)
                stream = EventStream(job, reply, event_id, True, send)
                await stream.catch_up()
                await stream.run(arrived_at)

        return WhileConnected(serve)

    async def _echoes(self, request: PreparedRequest, body: Generate, caller: Caller) -> list[Echo]:
        if not (isinstance(body, TextBody) and body.echo):
            return []
        size = _TOKEN_BYTES * sum(map(len, request.prompts))
        return await self._preparer.aside(partial(echoes_of, request, body), size, caller.tenant)

    async def _update(self, request: Request, request_id: str) -> Response:
        update = SamplingUpdate.parse(await self._uploads.read(request))
        # Another key's request looks like none, so that ids cannot be probed.
        if (job := self._jobs.find(request_id, request.auth)) is None:
            raise ApiError(404, "no running request of yours has this id", "request_not_found")
        if not (changes := update.model_dump(exclude_none=True)):
            raise ApiError(400, "give at least one of temperature, top_p and top_k")
        rounds = await job.update_sampling(**changes)
        choices = [{"index": index, "from_round": first} for index, first in enumerate(rounds)]
        return json_response({"id": request_id, "choices": choices})

    async def _list_models(self) -> Response:
        cards = [self._card(model) for model in self._preparer.models.values()]
        return json_response({"object": "list", "data": cards})

    async def _one_model(self, name: str) -> Response:
        return json_response(self._card(self._preparer.model(name)))

    def _card(self, model: ServedModel) -> Json:
        return {
            "id": model.target.name,
            "object": "model",
            "created": self._created,
            "owned_by": "sdcp",
            "max_model_len": self._preparer.context(model),
        }
