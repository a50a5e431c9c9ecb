"""Runs the choices of a request for as long as its client stays."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sdcp.api.completion import Completion, Delta
from sdcp.api.errors import ApiError, json_response, to_json
from sdcp.api.intake import Order
from sdcp.api.metrics import RequestMetrics
from sdcp.api.replies import Json, Reply
from sdcp.api.schema import SamplingUpdate
from sdcp.router.request import OPEN_SCOPE, BadRequest, GenerationFailed
from sdcp.router.service import Router

log = logging.getLogger(__name__)

_DONE = b"data: [DONE]\n\n"


class WhileConnected(Response):
    """Runs an ASGI callable, and cancels it when the client goes. The body has been read."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await _run([self._serve(scope, receive, send), departure()], asyncio.FIRST_COMPLETED)


def _scope_of(key: str) -> bytes:
    """The same on every router. Drafters see it, so it is made slow to guess the key from."""
    return hashlib.scrypt(key.encode(), salt=b"SDCP-SCOPE-1", n=1 << 12, r=8, p=1, dklen=16)


class _Running(NamedTuple):
    caller: int | None
    completions: Sequence[Completion]


class Exchanges:
    """The requests in progress."""

    def __init__(self, router: Router, metrics: RequestMetrics, keys: Sequence[str]) -> None:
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
        self,
        order: Order,
        kind: type[Reply],
        arrived_at: float,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        with ExitStack() as stack:
            completions = await self._start(order, scope["auth"], stack)
            reply = kind(order, completions)
            self._running[reply.id] = _Running(scope["auth"], completions)
            stack.callback(self._running.pop, reply.id)
            self._metrics.admit(order.model.target.name, sum(map(len, order.prompts)))

            async def follow(take: Callable[[int, Delta], Awaitable[None]]) -> None:
                await _run(
                    self._follow(order, index, completion, arrived_at, take)
                    for index, completion in enumerate(completions)
                )

            async def keep(index: int, delta: Delta) -> None:
                reply.keep(index, delta)

            if order.body.stream:
                await _stream(reply, follow, send)
            else:
                await follow(keep)
                response = json_response(reply.whole(), headers={"x-request-id": reply.id})
                await response(scope, receive, send)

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

        choices = await asyncio.gather(*(change(*each) for each in enumerate(running.completions)))
        if len(refusals) == len(choices):
            raise refusals[0]
        return {"id": request_id, "choices": choices}

    async def _start(self, order: Order, caller: int | None, stack: ExitStack) -> list[Completion]:
        """All the choices or none: the stack cancels those that began."""
        started: dict[int, Completion] = {}
        scope = OPEN_SCOPE if caller is None else self._scopes[caller]

        async def start(index: int) -> None:
            prompt, choice = divmod(index, order.body.n)
            completion = await Completion.start(
                self._router, order.model, order.prompts[prompt], order.params, choice, scope
            )
            started[index] = stack.enter_context(completion)

        await _run(map(start, range(len(order.prompts) * order.body.n)))
        return [started[index] for index in sorted(started)]

    async def _follow(
        self,
        order: Order,
        index: int,
        completion: Completion,
        arrived_at: float,
        take: Callable[[int, Delta], Awaitable[None]],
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
                raise ApiError(503, "the server is shutting down", "shutting_down") from None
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


async def _stream(
    reply: Reply,
    follow: Callable[[Callable[[int, Delta], Awaitable[None]]], Awaitable[None]],
    send: Send,
) -> None:
    async def write(events: list[Json], end: bytes = b"") -> None:
        body = b"".join(b"data: %s\n\n" % to_json(event) for event in events) + end
        await send({"type": "http.response.body", "body": body, "more_body": not end})

    async def relay(index: int, delta: Delta) -> None:
        if (event := reply.event(index, delta)) is not None:
            await write([event])

    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
        (b"x-request-id", reply.id.encode()),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await write(reply.opening())
    try:
        await follow(relay)
        closing = reply.closing()
    except Exception as error:  # the status has gone out, so an event must tell the client
        if not isinstance(error, GenerationFailed | ApiError):
            log.exception("a stream failed")
        closing = [ApiError.of(error).document()]
    await write(closing, _DONE)


async def _run(
    works: Iterable[Coroutine[Any, Any, None]], until: str = asyncio.FIRST_EXCEPTION
) -> None:
    """Like a TaskGroup, but it raises the first failure bare, and can stop at the first return."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
