"""Runs prepared requests: starts their choices, or takes them over from another router."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

from sdcp.aio import Tasks, together
from sdcp.errors import SdcpError
from sdcp.frontend.chat.reader import Reading
from sdcp.frontend.chat.toolset import ToolSet
from sdcp.frontend.completion import Completion, Delta, split_by_token
from sdcp.frontend.events import Event
from sdcp.frontend.metrics import Meter, RequestMetrics
from sdcp.frontend.output import Asked, OutputParser
from sdcp.frontend.params import BadParameter
from sdcp.frontend.prepare import PreparedRequest, Preparer
from sdcp.frontend.request import Json, Request
from sdcp.frontend.tenants import Caller, Tenant, Tenants
from sdcp.protocol.contract import NO_TOKEN_LEFT
from sdcp.router.generation import Generation
from sdcp.router.request import BadRequest, GenerationFailed, UnknownSession

log = logging.getLogger(__name__)

Take = Callable[[int, Delta, list[Event]], Awaitable[None]]  # a choice's index, and its output

_ID_CHARS = 22
_STARTS_AT_ONCE = 16  # of one request's choices, so that others' come in between
_LONG_DELTA_TOKENS = 32


class _Choice(Completion):
    _keeps_logprobs = False  # the session has them already, in a tenth of the memory


class ShuttingDown(SdcpError):
    """The server is closing, and will not finish the request."""

    def __init__(self) -> None:
        super().__init__("the server is shutting down")


class Note(Protocol):
    """What an API stores with a resumable job, in an encoding of its own."""

    @property
    def others(self) -> Sequence[str]:
        """The sessions of every choice but the first."""

    @property
    def reading(self) -> Reading | None:
        """How the router that began it reads its output."""

    def request(self) -> Request:
        """The request. Its prompts and grammar are not read, since the sessions hold them."""


N = TypeVar("N", bound=Note)


def _parser(request: PreparedRequest, choice: Completion) -> OutputParser:
    session, params = choice.generation.request, request.params
    keeps_stop = params.include_stop_str_in_output
    asked = Asked(session.prompt, session.stop_tokens, params.stop, keeps_stop)
    return OutputParser(request.reading, request.model.tokenizer, choice.id, asked)


class Job:
    """A running request. Its choices are ordered by prompt, and its id is the first's session."""

    def __init__(
        self, jobs: "Jobs", request: PreparedRequest, choices: list[Completion], caller: Caller
    ) -> None:
        self.id = choices[0].id
        self.request = request
        self.completions = choices
        self.outputs = [_parser(request, each) for each in choices]
        self._jobs = jobs
        self._caller = caller
        self._charged = [0] * len(choices)  # tokens of output, here or at an earlier router
        self._turn = asyncio.Lock()

    def inherit(self) -> None:
        """Leaves out of the charge what the sessions had committed before."""
        self._charged = [each.generation.session.committed for each in self.completions]

    def charge(self, index: int) -> None:
        """Charges for a choice's output so far, whether or not its client has read it."""
        completion = self.completions[index]
        committed = completion.generation.session.committed
        length = len(completion.token_ids) if completion.finish_reason else committed
        if length > self._charged[index]:
            self._jobs.tenants.charge_output(self._caller.tenant, length - self._charged[index])
            self._charged[index] = length

    def usage(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens. A prompt counts once, however many choices it has."""
        n = self.request.n
        cached = [each.generation.cached_tokens for each in self.completions]
        return (
            sum(map(len, self.request.prompts)),
            sum(min(cached[at : at + n]) for at in range(0, len(cached), n)),
            sum(len(each.token_ids) for each in self.completions),
        )

    def summary(self, index: int) -> Json:
        """A choice's session, rule and counts of drafts, as every API reports them."""
        completion = self.completions[index]
        tally, rule = completion.tally, int(completion.generation.contract["rule"])
        return {
            "session": completion.id,
            "rule": rule,
            **({} if tally is None else tally._asdict()),
        }

    async def run(self, take: Take, arrived_at: float, by_token: bool = False) -> None:
        """Gives `take` the output of every choice: by round, or `by_token`, as any router would.

        Raises GenerationFailed, ShuttingDown, or BadParameter if the request's bans leave no token.
        """
        await together(
            self._follow(index, take, arrived_at, by_token)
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

    async def _follow(self, index: int, take: Take, arrived_at: float, by_token: bool) -> None:
        completion, output = self.completions[index], self.outputs[index]
        meter = Meter(self._jobs.metrics, self.request.model.target.name, arrived_at)
        outcome = "cancelled"

        async def give(delta: Delta) -> None:
            for part in split_by_token(delta) if by_token else (delta,):
                await take(index, part, output.parse(part))

        try:
            async for delta in completion:
                meter.take(delta)
                self.charge(index)
                if len(delta.token_ids) <= _LONG_DELTA_TOKENS:
                    await give(delta)
                    continue
                async with self._turn:  # as in a replay; all choices' at once would stall the loop
                    await give(delta)
                    await asyncio.sleep(0)
        except GenerationFailed as error:
            outcome = "failed"
            if dead_end := re.search(rf"(\w+) {NO_TOKEN_LEFT}", str(error)):
                raise BadParameter(dead_end[1], NO_TOKEN_LEFT) from None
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
                extra={"session": completion.id, "request": self._caller.request_id or None},
            )


class Jobs:
    """The jobs in progress. A job lasts as long as the `async with` that started or adopted it.

    Tenants share neither jobs nor cached prompts.
    """

    def __init__(self, preparer: Preparer, tenants: Tenants | None = None) -> None:
        self.preparer = preparer
        self.router = preparer.router
        self.metrics = RequestMetrics(self.router.metrics)
        self.tenants = tenants or Tenants(self.router.metrics, self.router.max_sessions)
        self._running: dict[tuple[str, Tenant], Job] = {}
        self.aborted = False
        self.background = Tasks()  # those that run jobs for which no client waits

    def find(self, job_id: str, caller: Caller) -> Job | None:
        """The caller's running job with this id of the caller's own, or whose id ends this one."""
        named = (self._running.get((name, caller.tenant)) for name in (job_id, job_id[-_ID_CHARS:]))
        return next(filter(None, named), None)

    def abort(self) -> None:
        """Ends every job, and any that starts later, with ShuttingDown."""
        self.aborted = True
        for job in self._running.values():
            for completion in job.completions:
                completion.cancel()

    async def drain(self) -> None:
        """Waits for the jobs in the background, which `abort` cuts short."""
        await self.background.join()

    @asynccontextmanager
    async def start(
        self,
        request: PreparedRequest,
        caller: Caller,
        encode_note: Callable[[list[str]], bytes] | None = None,
    ) -> AsyncIterator[Job]:
        """Starts all the choices or none. With `encode_note`, given `others`, it is resumable.

        One choice starts ahead of the rest, and settles the weights and precision for them all.
        """
        started: dict[int, Completion] = {}
        model, tenant, turns = request.model, caller.tenant, asyncio.Semaphore(_STARTS_AT_ONCE)

        async def start(index: int, note: bytes | None) -> None:
            prompt, choice = request.prompts[index // request.n], index % request.n
            async with turns:
                completion = await _Choice.start(
                    self.router,
                    model,
                    prompt,
                    request.params,
                    choice,
                    tenant.scope,
                    note,
                    caller.trace,
                    request.chat,
                )
            started[index] = stack.enter_context(completion)

        async def start_alike(indices: range, note: bytes | None) -> None:
            nonlocal model
            if indices:
                await start(indices[0], note)
                model = replace(model, target=started[indices[0]].generation.target)
                await together(start(index, note) for index in indices[1:])

        indices = range(len(request.prompts) * request.n)
        prompt_tokens = sum(map(len, request.prompts))
        with ExitStack() as stack:
            stack.enter_context(self.tenants.holding(tenant, len(indices)))
            with self.tenants.starting(tenant, prompt_tokens):
                if encode_note is None:
                    await start_alike(indices, None)
                else:  # the first choice starts last, since its note lists the others
                    await start_alike(indices[1:], b"")
                    await start(0, encode_note([started[index].id for index in indices[1:]]))
            with self._listed(request, [started[index] for index in indices], caller) as job:
                self.metrics.admit(model.target.name, prompt_tokens)
                yield job

    @asynccontextmanager
    async def adopt(
        self,
        job_id: str,
        caller: Caller,
        decode_note: Callable[[bytes], N],
        check: Callable[[list[int]], None] = lambda lengths: None,
    ) -> AsyncIterator[tuple[Job, N]]:
        """Takes over a resumable job, whichever router started it. Raises UnknownSession.

        First `check` gets the length of each choice's output. If it raises, the job runs on.
        """
        scope = caller.tenant.scope
        first, length = await self.router.look_up(job_id, scope)
        if not first.note:
            raise UnknownSession
        note = decode_note(first.note)
        lengths = {job_id: length} | dict.fromkeys(note.others, 0)

        async def measure(session: str) -> None:
            _, lengths[session] = await self.router.look_up(session, scope)

        await together(map(measure, note.others))
        check(list(lengths.values()))
        async with self.take_over(job_id, caller, note) as job:
            yield job, note

    @asynccontextmanager
    async def take_over(self, job_id: str, caller: Caller, note: Note) -> AsyncIterator[Job]:
        """As `adopt`, for an API that has kept the note itself."""
        adopted: dict[str, Generation] = {}

        async def adopt(session: str) -> None:
            adopted[session] = await self.router.adopt(session, caller.tenant.scope, caller.trace)
            stack.callback(adopted[session].cancel)

        with ExitStack() as stack:
            sessions = 1 + len(note.others)
            replaced = sessions if self.find(job_id, caller) else 0
            stack.enter_context(self.tenants.holding(caller.tenant, sessions, replaced))
            await adopt(job_id)
            await together(map(adopt, note.others))
            generations = [adopted[session] for session in (job_id, *note.others)]
            asked, model = note.request(), self.preparer.model(generations[0].request.target.name)
            prompts = [generation.request.prompt for generation in generations[:: asked.n]]
            tools = ToolSet(asked.tools, asked.tool_choice)
            request = PreparedRequest(model, prompts, asked.params, asked.n, tools, note.reading)
            completions: list[Completion] = [
                _Choice.resume(each, model, asked.params) for each in generations
            ]
            with self._listed(request, completions, caller) as job:
                job.inherit()
                yield job

    @contextmanager
    def _listed(
        self, request: PreparedRequest, completions: list[Completion], caller: Caller
    ) -> Iterator[Job]:
        if self.aborted:
            raise ShuttingDown
        job = Job(self, request, completions, caller)
        names = [(job.id, caller.tenant)]
        if caller.request_id and self.find(caller.request_id, caller) is None:
            names.append((caller.request_id, caller.tenant))
        self._running |= dict.fromkeys(names, job)
        try:
            yield job
        finally:
            for index in range(len(completions)):
                job.charge(index)
            for name in names:
                if self._running.get(name) is job:  # else this router has adopted it since
                    del self._running[name]
