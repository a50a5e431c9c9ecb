"""Runs the job of one response: turns its output into steps, and stores how it ends."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress

from sdcp.aio import together
from sdcp.api.openai import errors
from sdcp.api.openai.logprobs import chat_entry
from sdcp.api.responses import store
from sdcp.api.responses.progress import Progress
from sdcp.api.responses.store import Document, Name, StoredResponse
from sdcp.api.responses.writer import Step, Writer
from sdcp.errors import SdcpError
from sdcp.frontend.alignment import Scored
from sdcp.frontend.completion import Delta
from sdcp.frontend.events import CallArguments, CallStart, Event, Reasoning, Text
from sdcp.frontend.jobs import Job
from sdcp.frontend.request import Json
from sdcp.router.request import NotReady

log = logging.getLogger(__name__)


def failed(error: Exception) -> Json:
    """The members of a response that this error has ended."""
    message = str(errors.refusal(error))
    return {"status": "failed", "error": {"code": "server_error", "message": message}}


class Run:
    """A response whose job is on this router. Call one of the two `run` methods, once."""

    def __init__(self, job: Job, first: Json, stored: StoredResponse) -> None:
        self.progress = Progress(first)
        self.error: Exception | None = None  # with which the job ended
        self._job = job
        self._stored = stored
        self._writer = Writer(first)
        self._cancelled = False
        if job.request.params.logprobs is not None:
            job.outputs[0].align()

    @property
    def is_stored(self) -> bool:
        """Whether its end is, so that nobody will need its session again."""
        return "end" in self._stored.documents

    def cancel(self) -> None:
        """Ends a background response after the output that has been committed."""
        self._cancelled = True
        self._job.completions[0].cancel()

    async def run_in_foreground(self, documents: dict[Name, Document], arrived_at: float) -> None:
        """Stores `documents` with the end, unless there are none."""
        await self._generate(arrived_at, by_token=False)
        end = {"response": self._ending()}
        if documents:
            try:
                packed = await asyncio.to_thread(Document.of, end)
                await self._stored.create({"end": packed, **documents})
            except SdcpError as failure:  # the client should have its answer all the same
                log.warning("a response was not stored: %s", failure)
                end["response"]["store"] = False
            finally:
                await self._stored.release()
        self.progress.finish(end)

    async def run_in_background(self, arrived_at: float) -> None:
        """Ends the response for good, or leaves it interrupted for any router to take over."""
        try:
            work = [self._generate(arrived_at, by_token=True), self._hold_lease()]
            await together(work, asyncio.FIRST_COMPLETED)
            if not self.is_stored:
                session = self._job.completions[0].generation.session
                if self.error is not None and not (self._cancelled or session.failed):
                    raise self.error
                end = {"response": self._ending(), "steps": self.progress.steps}
                try:
                    await self._stored.write({"end": await asyncio.to_thread(Document.of, end)})
                except NotReady as failure:
                    if self.error is not None:
                        raise
                    log.warning("a response's end is left for a later request: %s", failure)
                    self.progress.finish(end)  # any router would find the same
                    return
                await self._stored.release()
            self.progress.finish(await asyncio.to_thread(self._stored.documents["end"].load))
        except Exception as failure:
            self.progress.interrupt(failure)
            if not isinstance(failure, SdcpError):
                raise

    async def _hold_lease(self) -> None:
        """Returns once another router has ended the response. Raises if one has deleted it."""
        while True:
            with suppress(NotReady):
                await self._stored.renew()
            if self.is_stored:
                return
            await asyncio.sleep(store.RENEW_S)

    async def _generate(self, arrived_at: float, by_token: bool) -> None:
        try:
            await self._job.run(self._take, arrived_at, by_token)
        except Exception as error:
            if not isinstance(error, SdcpError):
                log.exception("a response failed")
            self.error = error

    async def _take(self, _index: int, _delta: Delta, events: list[Event]) -> None:
        shares = deque(self._job.outputs[0].scored)
        for step in filter(None, map(_step, events)):
            if step.kind == "message" and shares:
                step = step._replace(logprobs=self._logprobs(step.text, shares))
            self.progress.steps.append(step)
            deque(self._writer.write(step), 0)
            self.progress.changed.notify()

    def _logprobs(self, text: str, shares: deque[Scored]) -> list[Json]:
        """Takes the first of the shares, which spell this text."""
        entries, left = [], len(text)
        while shares and len(shares[0].text) <= left:
            left -= len(shares[0].text)
            entries.append(chat_entry(self._job.request.model.tokenizer, shares.popleft()))
        return entries

    def _ending(self) -> Json:
        """The members that the end changes."""
        completion = self._job.completions[0]
        members: Json = {"status": "completed", "completed_at": int(time.time())}
        if self.error is not None:
            members = {"status": "cancelled"} if self._cancelled else failed(self.error)
        elif completion.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            members = {"status": "incomplete", "incomplete_details": details}
        deque(self._writer.closing(members["status"]), 0)
        prompt, cached, output = self._job.usage()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._job.outputs[0].reasoning_tokens},
            "total_tokens": prompt + output,
        }
        return members | {
            "output": self._writer.output,
            "usage": usage,
            "sdcp": self._job.summary(0),
        }


def _step(event: Event) -> Step | None:
    match event:
        case Text(text):
            return Step("message", text)
        case Reasoning(text):
            return Step("reasoning", text)
        case CallStart(_, call_id, name):
            return Step("call", name, call_id)
        case CallArguments(_, text):
            return Step("arguments", text)
    return None
