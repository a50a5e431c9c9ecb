"""Runs the choices of a request for as long as its client stays."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sdcp.aio import together
from sdcp.api.http.sse import Cursor, EventStream
from sdcp.api.metrics import RequestMetrics
from sdcp.api.openai import choices
from sdcp.api.openai.errors import ApiError, json_response
from sdcp.api.openai.replies import Json, Reply
from sdcp.api.openai.schema import SamplingUpdate
from sdcp.frontend.completion import Completion, Delta, ServedModel
from sdcp.frontend.prepare import PreparedRequest
from sdcp.router.request import OPEN_SCOPE, BadRequest, GenerationFailed
from sdcp.router.service import Router

log = logging.getLogger(__name__)

_Take = Callable[[int, Delta], Awaitable[None]]


class WhileConnected(Response):
    """Runs an ASGI callable, and cancels it when the client goes. The body has been read."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await together([self._serve(scope, receive, send), departure()], asyncio.FIRST_COMPLETED)


def _scope_of(key: str) -> bytes:
    """The same on every router. Drafters see it, so it is made slow to guess the key from."""
    return hashlib.scrypt(key.encode(), salt=b"SDCP-SCOPE-1", n=1 << 12, r=8, p=1, dklen=16)


class _Running(NamedTuple):
    caller: int | None
    completions: Sequence[Completion]


class Jobs:
    """The requests in progress."""

    def __init__(
        self,
        router: Router,
        find_model: Callable[[str], ServedModel],
        metrics: RequestMetrics,
        keys: Sequence[str],
    ) -> None:
        self._find_model = find_model
        self._scopes = [_scope_of(key) for key in keys]
        self._router = router
        self._metrics = metrics
        self._running: dict[str, _Running] = {}
        self._aborted = False

    def abort(self) -> None:
        """Ends each request with an error that its client can read."""
        self._aborted = True
        for running in self._running.values():
            for completion in running.completions:
                completion.cancel()

    async def serve(
        self, order: PreparedRequest, arrived_at: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        with ExitStack() as stack:
            reply = await choices.begin(self._router, order, self._scope(scope["auth"]), stack)
            self._enrol(reply, scope["auth"], stack)
            self._metrics.admit(order.model.target.name, sum(map(len, order.prompts)))
            if order.body.stream:
                await self._stream(reply, Cursor.at("", len(reply.completions)), arrived_at, send)
                return

            async def keep(index: int, delta: Delta) -> None:
                reply.keep(index, delta)

            await self._follow_all(reply, arrived_at, keep)
            response = json_response(reply.whole(), headers={"x-request-id": reply.id})
            await response(scope, receive, send)

    async def resume(self, response_id: str, event_id: str, caller: int | None, send: Send) -> None:
        """Sends the events after `event_id`, whichever router began the response."""
        arrived_at = time.monotonic()
        with ExitStack() as stack:
            reply, cursor = await choices.take_over(
                self._router, self._find_model, response_id, event_id, self._scope(caller), stack
            )
            self._enrol(reply, caller, stack)
            await self._stream(reply, cursor, arrived_at, send)

    def _scope(self, caller: int | None) -> bytes:
        return OPEN_SCOPE if caller is None else self._scopes[caller]

    def _enrol(self, reply: Reply, caller: int | None, stack: ExitStack) -> None:
        if self._aborted:
            raise _shutting_down()
        running = self._running[reply.id] = _Running(caller, reply.completions)

        @stack.callback
        def strike_off() -> None:
            if self._running.get(reply.id) is running:  # else it has been resumed here
                del self._running[reply.id]

    async def _stream(self, reply: Reply, cursor: Cursor, arrived_at: float, send: Send) -> None:
        resumable = reply.order.body.sdcp.resumable
        events = EventStream(reply, cursor, resumable, send)
        await events.open()
        failure = None
        try:
            work = self._follow_all(reply, arrived_at, events.relay)
            if resumable:
                work = together([work, events.keep_alive()], asyncio.FIRST_COMPLETED)
            await work
        except Exception as error:  # the status has gone out, so an event must tell the client
            if not isinstance(error, GenerationFailed | ApiError):
                log.exception("a stream failed")
            failure = ApiError.of(error)
        await events.close(failure)

    async def _follow_all(self, reply: Reply, arrived_at: float, take: _Take) -> None:
        await together(
            self._follow(reply.order, index, completion, arrived_at, take)
            for index, completion in enumerate(reply.completions)
            if completion.finish_reason is None
        )

    async def update(self, request_id: str, caller: int | None, update: SamplingUpdate) -> Json:
        running = self._running.get(request_id)
        if running is None or running.caller != caller:  # alike, so that ids cannot be probed
            raise ApiError(404, "no running request of yours has this id", "request_not_found")
        changes = update.model_dump(exclude_none=True)
        if not changes:
            raise BadRequest("give at least one of temperature, top_p and top_k")
        refusals: list[BadRequest] = []

        async def change(index: int, completion: Completion) -> Json:
            try:
                return {"index": index, "from_round": await completion.update_sampling(**changes)}
            except BadRequest as refusal:
                refusals.append(refusal)
                return {"index": index, "from_round": None}

        changed = await asyncio.gather(*(change(*each) for each in enumerate(running.completions)))
        if len(refusals) == len(changed):
            raise refusals[0]
        return {"id": request_id, "choices": changed}

    async def _follow(
        self,
        order: PreparedRequest,
        index: int,
        completion: Completion,
        arrived_at: float,
        take: _Take,
    ) -> None:
        meter = self._metrics.meter(order.model.target.name, arrived_at)
        outcome = "cancelled"
        try:
            async for delta in completion:
                meter.take(delta)
                await take(index, delta)
        except GenerationFailed:
            outcome = "failed"
            if self._aborted:
                raise _shutting_down() from None
            raise
        finally:
            outcome = completion.finish_reason or outcome
            meter.finish(outcome)
            log.info(
                "%s after %d prompt and %d output tokens in %.2f s",
                outcome,
                completion.prompt_tokens,
                len(completion.token_ids),
                time.monotonic() - arrived_at,
                extra={"session": completion.id},
            )


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", "shutting_down")
