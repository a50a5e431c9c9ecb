"""The background responses that run on this router: those begun here, and those taken over."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from sdcp.api.responses.head import Head
from sdcp.api.responses.progress import Progress
from sdcp.api.responses.run import Run, failed
from sdcp.api.responses.store import Document, StoredResponse
from sdcp.api.responses.writer import PREFIX
from sdcp.frontend.jobs import Job, Jobs
from sdcp.frontend.prepare import PreparedRequest
from sdcp.frontend.tenants import Caller
from sdcp.router.request import GenerationFailed, UnknownSession

_Key = tuple[bytes, str]  # a scope, and a response's id


class Background:
    """Runs each response in a task of its own, so that it outlasts its client's connection."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._runs: dict[_Key, asyncio.Future[Run]] = {}

    def has(self, response_id: str, caller: Caller) -> bool:
        return (caller.tenant.scope, response_id) in self._runs

    async def start(
        self,
        prepared: PreparedRequest,
        caller: Caller,
        begin: Callable[[Job], Awaitable[Run]],
        arrived_at: float,
    ) -> Run:
        """Starts a job, and returns once `begin` has stored its response."""
        started = asyncio.Future[Run]()

        @asynccontextmanager
        async def opening() -> AsyncIterator[Run]:
            # With an empty note, no other API's route can resume the session.
            async with self._jobs.start(prepared, caller, lambda _: b"") as job:
                yield await begin(job)

        task = self._jobs.background.spawn(self._run(opening(), started, caller, arrived_at))
        try:
            return await asyncio.shield(started)
        except asyncio.CancelledError:  # nobody has its id
            task.cancel()
            raise

    async def _attach(self, stored: StoredResponse, head: Head, caller: Caller) -> Run:
        """The run of a response that had not ended, taken over if another router has it."""

        @asynccontextmanager
        async def opening() -> AsyncIterator[Run]:
            self._jobs.preparer.model(head.response["model"])  # else leave it where it is
            async with self._jobs.take_over(stored.id.removeprefix(PREFIX), caller, head) as job:
                yield Run(job, head.response, stored)

        if (started := self._runs.get(key := (caller.tenant.scope, stored.id))) is None:
            started = self._runs[key] = asyncio.Future()
            self._jobs.background.spawn(
                self._run(opening(), started, caller, time.monotonic(), key)
            )
        return await asyncio.shield(started)

    async def follow(
        self, stored: StoredResponse, head: Head, caller: Caller, cancel: bool = False
    ) -> Progress:
        """The progress of a response that had not ended. With `cancel`, once it has."""
        try:
            run = await self._attach(stored, head, caller)
        except UnknownSession:
            error = GenerationFailed("the response's session has expired")
            await stored.write({"end": Document.of({"response": failed(error), "steps": []})})
            await stored.release()
            end = await asyncio.to_thread(stored.documents["end"].load)
            return Progress.ended(head.response, end)
        if cancel:
            run.cancel()
            while not (run.progress.last or run.progress.interruption):
                await run.progress.changed.wait()
        return run.progress

    async def _run(
        self,
        opening: AbstractAsyncContextManager[Run],
        started: asyncio.Future[Run],
        caller: Caller,
        arrived_at: float,
        key: _Key | None = None,
    ) -> None:
        scope = caller.tenant.scope
        try:
            async with opening as run:
                self._runs[key := (scope, run.progress.first["id"])] = started
                started.set_result(run)
                await run.run_in_background(arrived_at)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)
            return
        finally:
            if key is not None:
                del self._runs[key]
        if run.is_stored:
            await self._jobs.router.forget(key[1].removeprefix(PREFIX), scope, at_once=False)
