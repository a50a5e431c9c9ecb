"""Steps 6 and 7 of section 6.3: many sessions' rounds in one pass, off the event loop."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor

from sdcp._native.sampling import BadLogits
from sdcp.engine.base import Job, Scorer
from sdcp.engine.scheduler import Scheduler, Step
from sdcp.protocol.messages import Sampling
from sdcp.service.status import LoadMeter
from sdcp.service.tasks import Signal
from sdcp.verifier.acceptance import Outcome
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.pacing import Pacing
from sdcp.verifier.session import Round, Session

log = logging.getLogger(__name__)

Scored = list[tuple[Round, Outcome | str]]  # text says why the round has no outcome
_WARM_UP_ROWS = (1, 1, 6, 8, 36, 1)
_SHORTEST_WINDOW_S = 0.001


class Batcher:
    def __init__(
        self,
        scorer: Scorer,
        executor: Executor,
        now: Callable[[], float],
        options: VerifierOptions,
        on_scored: Callable[[Scored], None],
    ) -> None:
        self.scheduler = Scheduler(scorer, options.prefill_tokens, options.prefix_tokens)
        self.pacing = Pacing()
        self.load = LoadMeter(now)
        self._scorer = scorer
        self._executor = executor
        self._now = now
        self._on_scored = on_scored
        self._queue: dict[Session, Round | None] = {}  # None: only its prompt is to be scored
        self._expected: dict[Session, int] = {}  # in the last pass, with so many rows
        self._due = False
        self._wake = Signal()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def prefill(self, session: Session) -> None:
        if not session.stream.prefilled:
            self._queue.setdefault(session, None)
            self._rouse()

    def submit(self, round_: Round) -> None:
        session = round_.session
        room = session.contract["max_new"] - len(session.output)
        session.stream.redraft(round_.tokens[: room - 1])
        self._queue[session] = round_
        self._expected.pop(session, None)
        self._rouse()

    def withdraw(self, session: Session) -> None:
        """Takes back a round that has not started, and stops waiting for the next."""
        self._expected.pop(session, None)
        if self._queue.get(session) is not None:
            session.stream.settle(())
            self._queue[session] = None
        self._rouse()

    def drop(self, session: Session) -> None:
        self._expected.pop(session, None)
        self._queue.pop(session, None)
        self.scheduler.evict(session.stream)
        self._rouse()

    def _rouse(self) -> None:
        self._due = True
        self._wake.notify()

    async def warm_up(self) -> None:
        """Pages the weights in, and measures both ends of the cost curve."""

        def passes() -> list[tuple[int, float]]:
            costs = []
            for rows in _WARM_UP_ROWS:
                rows = min(rows, self.scheduler.longest)
                began = self._now()
                self._scorer.score([Job(0, 0, [0] * rows, rows)])
                costs.append((rows, self._now() - began))
            self._scorer.release(0)
            return costs[1:]

        loop = asyncio.get_running_loop()
        for rows, seconds in await loop.run_in_executor(self._executor, passes):
            self.pacing.costs.observe(rows, seconds)

    async def run(self) -> None:
        while True:
            while not self._due:
                await self._wake.wait()
            await self._gather()
            self._due = False
            await self._pass()

    async def _gather(self) -> None:
        """Sessions that fall out of step would each pay for reading the weights."""
        if not self._expected or not self._queue:
            return
        ready = sum(len(session.stream.draft) + 1 for session in self._queue)
        window_s = self.pacing.window_s(ready, sum(self._expected.values()))
        deadline = self._now() + window_s
        while self._expected and (left_s := deadline - self._now()) >= _SHORTEST_WINDOW_S:
            await self._wake.wait(left_s)

    async def _pass(self) -> None:
        by_stream = {session.stream: session for session in self._queue}
        step = self.scheduler.plan(
            (session.stream, 0 if round_ is None else len(session.stream.draft) + 1)
            for session, round_ in self._queue.items()
        )
        rounds = self._start_rounds(step, [by_stream[stream] for stream in step.streams])
        if not step.jobs and not step.chores:
            return
        loop = asyncio.get_running_loop()
        try:
            with self.load.busy():
                scored, seconds = await loop.run_in_executor(
                    self._executor, self._score, step, rounds
                )
        except Exception as error:
            log.exception("a forward pass failed")
            self.scheduler.failed(step)
            scored = [(round_, f"scoring failed: {error!r}") for round_, _, _ in rounds]
            # A failing prefill fails its round, if it has one, so that it is not tried for ever.
            for stream in step.streams:
                if (unscored := self._queue.pop(by_stream[stream], None)) is not None:
                    scored.append((unscored, f"scoring failed: {error!r}"))
        else:
            self.scheduler.done(step)
            if step.jobs:
                self.pacing.costs.observe(step.tokens, seconds)
        self._due = self._due or bool(self._queue) or self.scheduler.has_chores
        if step.jobs:
            self._expected = {r.session: rows for r, rows, _ in rounds if r.session.live}
        if scored:
            self._on_scored(scored)

    def _start_rounds(
        self, step: Step, sessions: list[Session]
    ) -> list[tuple[Round, int, Sampling]]:
        rounds = []
        for job, session in zip(step.jobs, sessions, strict=True):
            round_ = self._queue[session]
            if round_ is not None and job.rows:
                round_.started = True
                rounds.append((round_, job.rows, session.policies.at(round_.number)))
                del self._queue[session]
        for session in [s for s, r in self._queue.items() if r is None and s.stream.prefilled]:
            del self._queue[session]
        return rounds

    def _score(self, step: Step, rounds: list[tuple[Round, int, Sampling]]) -> tuple[Scored, float]:
        """On the engine's thread. A started round's session holds still until it is decided."""
        step.do_chores()
        began = self._now()
        logits = step.run(self._scorer)
        seconds = self._now() - began
        scored: Scored = []
        first = 0
        for round_, rows, profile in rounds:
            session = round_.session
            try:
                outcome: Outcome | str = session.judge.judge(
                    logits[first : first + rows],
                    session.output,
                    round_.number,
                    round_.tokens,
                    round_.rows,
                    profile,
                )
            except BadLogits as error:
                outcome = f"the target model's logits are unusable: {error}"
            scored.append((round_, outcome))
            first += rows
        return scored, seconds
