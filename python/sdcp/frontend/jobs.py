"""Runs prepared requests: starts their choices, or takes them over from another router."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

from sdcp.aio import together
from sdcp.errors import SdcpError
from sdcp.frontend.completion import Completion, Delta
from sdcp.frontend.events import Event
from sdcp.frontend.metrics import Meter, RequestMetrics
from sdcp.frontend.output import OutputParser
from sdcp.frontend.prepare import PreparedRequest, Preparer
from sdcp.frontend.request import Request
from sdcp.frontend.tools.toolset import ToolSet
from sdcp.router.generation import Generation
from sdcp.router.request import OPEN_SCOPE, BadRequest, GenerationFailed, UnknownSession

log = logging.getLogger(__name__)

Take = Callable[[int, Delta, list[Event]], Awaitable[None]]  # a choice's index, and its output


class ShuttingDown(SdcpError):
    """The server is closing, and will not finish the request."""

    def __init__(self) -> None:
        super().__init__("the server is shutting down")


class Note(Protocol):
    """What an API stores with a resumable job, in an encoding of its own."""

    @property
    def others(self) -> Sequence[str]:
        """The sessions of every choice but the first."""

    def request(self) -> Request:
        """The request. Its prompts and grammar are not read, since the sessions hold them."""


N = TypeVar("N", bound=Note)


class Job:
    """A running request. Its choices are ordered by prompt, and its id is the first's session."""

    def __init__(self, jobs: "Jobs", request: PreparedRequest, choices: list[Completion]) -> None:
        self.id = choices[0].id
        self.request = request
        self.completions = choices
        tokenizer = request.model.tokenizer
        self.outputs = [OutputParser(request.tools, tokenizer, each.id) for each in choices]
        self._jobs = jobs

    def usage(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens. A prompt counts once, however many choices it has."""
        n = self.request.n
        cached = [each.generation.cached_tokens for each in self.completions]
        return (
            sum(map(len, self.request.prompts)),
            sum(min(cached[at : at + n]) for at in range(0, len(cached), n)),
            sum(len(each.token_ids) for each in self.completions),
        )

    async def run(self, take: Take, arrived_at: float) -> None:
        """Gives `take` the output of every choice. Raises GenerationFailed or ShuttingDown."""
        await together(
            self._follow(index, take, arrived_at)
            for index, completion in enumerate(self.completions)
            if completion.finish_reason is None
        )

    async def update_sampling(self, **changes: float) -> list[int | None]:
        """Changes all choices, and returns the round from which each obeys. None: it refused."""
        refusals: list[BadRequest] = []

        async def change(completion: Completion) -> int | None:
            try:
                return await completion.update_sampling(**changes)
            except BadRequest as refusal:
                refusals.append(refusal)
                return None

        rounds = await asyncio.gather(*map(change, self.completions))
        if len(refusals) == len(rounds):
            raise refusals[0]
        return rounds

    async def _follow(self, index: int, take: Take, arrived_at: float) -> None:
        completion, output = self.completions[index], self.outputs[index]
        meter = Meter(self._jobs.metrics, self.request.model.target.name, arrived_at)
        outcome = "cancelled"
        try:
            async for delta in completion:
                meter.take(delta)
                await take(index, delta, output.parse(delta))
        except GenerationFailed:
            outcome = "failed"
            if self._jobs.aborted:
                raise ShuttingDown from None
            raise
        finally:
            outcome = completion.finish_reason or outcome
            meter.finish(outcome)
            log.info(
                "%s after %d prompt and %d output tokens in %.2f s",
                outcome,
                len(completion.generation.request.prompt),
                len(completion.token_ids),
                time.monotonic() - arrived_at,
                extra={"session": completion.id},
            )


class Jobs:
    """The jobs in progress. A job lasts as long as the `async with` that started or adopted it.

    A `caller` is the index of an API key, or None. Callers share neither jobs nor cached prompts.
    """

    def __init__(self, preparer: Preparer, keys: Sequence[str]) -> None:
        self.preparer = preparer
        self.router = preparer.router
        self.metrics = RequestMetrics(self.router.metrics)
        self._scopes = {None: OPEN_SCOPE} | dict(enumerate(map(_scope_of, keys)))
        self._running: dict[tuple[str, int | None], Job] = {}
        self.aborted = False

    def find(self, job_id: str, caller: int | None) -> Job | None:
        return self._running.get((job_id, caller))

    def abort(self) -> None:
        """Ends every job, and any that starts later, with ShuttingDown."""
        self.aborted = True
        for job in self._running.values():
            for completion in job.completions:
                completion.cancel()

    @asynccontextmanager
    async def start(
        self,
        request: PreparedRequest,
        caller: int | None,
        encode_note: Callable[[list[str]], bytes] | None = None,
    ) -> AsyncIterator[Job]:
        """Starts all the choices or none. With `encode_note`, given `others`, it is resumable.

        One choice starts ahead of the rest, and settles the weights and precision for them all.
        """
        started: dict[int, Completion] = {}
        model, scope = request.model, self._scopes[caller]

        async def start(index: int, note: bytes | None) -> None:
            prompt, choice = request.prompts[index // request.n], index % request.n
            completion = await Completion.start(
                self.router, model, prompt, request.params, choice, scope, note
            )
            started[index] = stack.enter_context(completion)

        async def start_alike(indices: range, note: bytes | None) -> None:
            nonlocal model
            if indices:
                await start(indices[0], note)
                model = replace(model, target=started[indices[0]].generation.target)
                await together(start(index, note) for index in indices[1:])

        indices = range(len(request.prompts) * request.n)
        with ExitStack() as stack:
            if encode_note is None:
                await start_alike(indices, None)
            else:  # the first choice starts last, since its note lists the others
                await start_alike(indices[1:], b"")
                await start(0, encode_note([started[index].id for index in indices[1:]]))
            with self._listed(request, [started[index] for index in indices], caller) as job:
                self.metrics.admit(model.target.name, sum(map(len, request.prompts)))
                yield job

    @asynccontextmanager
    async def adopt(
        self, job_id: str, caller: int | None, decode_note: Callable[[bytes], N]
    ) -> AsyncIterator[tuple[Job, N]]:
        """Takes over a resumable job, whichever router started it. Raises UnknownSession."""
        adopted: dict[str, Generation] = {}

        async def adopt(session: str) -> None:
            adopted[session] = await self.router.adopt(session, self._scopes[caller])
            stack.callback(adopted[session].cancel)

        with ExitStack() as stack:
            await adopt(job_id)
            if not (stored := adopted[job_id].request.note):
                raise UnknownSession
            note = decode_note(stored)
            await together(map(adopt, note.others))
            generations = [adopted[session] for session in (job_id, *note.others)]
            asked, model = note.request(), self.preparer.model(generations[0].request.target.name)
            prompts = [generation.request.prompt for generation in generations[:: asked.n]]
            tools = ToolSet(asked.tools, asked.tool_choice)
            request = PreparedRequest(model, prompts, asked.params, asked.n, tools)
            completions = [Completion.resume(each, model, asked.params) for each in generations]
            with self._listed(request, completions, caller) as job:
                yield job, note

    @contextmanager
    def _listed(
        self, request: PreparedRequest, completions: list[Completion], caller: int | None
    ) -> Iterator[Job]:
        if self.aborted:
            raise ShuttingDown
        job = Job(self, request, completions)
        self._running[job.id, caller] = job
        try:
            yield job
        finally:
            if self.find(job.id, caller) is job:  # else this router has adopted it since
                del self._running[job.id, caller]


def _scope_of(key: str) -> bytes:
    """A key's cache scope, the same on every router. The hash is slow, as drafters see it."""
    return hashlib.scrypt(key.encode(), salt=b"SDCP-SCOPE-1", n=1 << 12, r=8, p=1, dklen=16)
