"""Steps 6 and 7 of section 6.3: many sessions' rounds in one pass, off the event loop."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Executor

from sdcp._native.sampling import BadLogits
from sdcp.aio import Signal
from sdcp.engine.base import EngineLost, Job, Logits, Scorer
from sdcp.grammar.constraint import GrammarFailed
from sdcp.protocol.messages import Sampling
from sdcp.runner.scheduler import Scheduler, Step
from sdcp.runner.wait_queue import WaitQueue
from sdcp.sampling.judge import Outcome
from sdcp.service.status import LoadMeter
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.pacing import Pacing
from sdcp.verifier.session import Round, Session

log = logging.getLogger(__name__)

Scored = list[tuple[Round, Outcome | str | Exception]]  # text: unusable; an exception: not scored
_Started = tuple[Round, Sampling]  # with the profile that held when it started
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
        self._queue: dict[Session, Round | None] = {}  # None: scoring, but no round yet
        # Self-decoded sessions whose next logits are wanted, or are here, ahead of their round.
        self._ahead: dict[Session, Logits | None] = {}
        self._expected: dict[Session, int] = {}  # in the last pass, with so many rows
        self._wait_queue = WaitQueue(self.scheduler, self._rows_wanted)
        self._due = False
        self._wake = Signal()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def batch_size(self) -> int:
        return len(self._queue.keys() | self._ahead.keys())

    def score_ahead(self, session: Session, token: int) -> None:
        """Scores what follows a token whose record is on its way to the log. Nothing is drawn."""
        session.sequence.set_draft([token])
        self._queue[session] = self._ahead[session] = None
        self._expected.pop(session, None)
        self._rouse()

    def prefill(self, session: Session) -> None:
        if not session.sequence.prefilled:
            self._queue.setdefault(session, None)
            self._rouse()

    def submit(self, round_: Round) -> None:
        session = round_.session
        room = session.contract["max_new"] - len(session.output)
        session.sequence.set_draft(round_.tokens[: room - 1])
        if round_.tokens or session in self._queue:
            self._ahead.pop(session, None)
        self._queue[session] = round_
        self._expected.pop(session, None)
        self._rouse()

    def withdraw(self, session: Session) -> None:
        """Takes back a round that has not started, and stops waiting for the next."""
        self._expected.pop(session, None)
        if self._queue.get(session) is not None:
            session.sequence.commit(())
            self._queue[session] = None
        self._rouse()

    def drop(self, session: Session) -> None:
        self._expected.pop(session, None)
        self._queue.pop(session, None)
        self._ahead.pop(session, None)
        self._wait_queue.clear(session)
        self.scheduler.evict(session.sequence)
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
            while await self._judge_scored_ahead():
                pass
            self._due = False
            await self._pass()

    async def _gather(self) -> None:
        """Sessions that fall out of step would each pay for reading the weights."""
        if not self._expected or not self._queue:
            return
        ready = sum(map(self._rows_wanted, self._wait_queue.out_of_line(self._queue))) or 1
        window_s = self.pacing.window_s(ready, sum(self._expected.values()))
        deadline = self._now() + window_s
        while self._expected and (left_s := deadline - self._now()) >= _SHORTEST_WINDOW_S:
            await self._wake.wait(left_s)

    def _rows_wanted(self, session: Session) -> int:
        if self._queue[session] is None:
            return int(session in self._ahead)
        return len(session.sequence.draft) + 1

    def _start(self, session: Session) -> _Started | None:
        round_ = self._queue.pop(session)
        if round_ is None:
            return None
        round_.started = True
        self._ahead.pop(session, None)
        return round_, session.policies.at(round_.number)

    async def _judge_scored_ahead(self) -> bool:
        ready = [
            (session, logits)
            for session, logits in self._ahead.items()
            if logits is not None and self._queue.get(session) is not None
        ]
        rounds = [(started, logits) for s, logits in ready if (started := self._start(s))]
        if rounds:
            loop = asyncio.get_running_loop()
            self._on_scored(await loop.run_in_executor(self._executor, _judge, rounds))
        return bool(rounds)

    async def _pass(self) -> None:
        step, considered = self._wait_queue.plan(self._queue)
        by_sequence = {session.sequence: session for session in considered}
        served = [
            (by_sequence[sequence], job.rows)
            for job, sequence in zip(step.jobs, step.sequences, strict=True)
            if job.rows
        ]
        starts = [(self._start(session), rows) for session, rows in served]
        for session in considered:
            if (
                session in self._queue
                and session.sequence.prefilled
                and not self._rows_wanted(session)
            ):
                del self._queue[session]
        if not step.jobs and not step.kv_ops:
            return
        loop = asyncio.get_running_loop()
        try:
            with self.load.busy():
                scored, rows, seconds = await loop.run_in_executor(
                    self._executor, self._score, step, starts
                )
        except EngineLost:
            await asyncio.Future()  # no session is to blame; they move when the verifier ends
        except Exception as error:
            log.exception("a forward pass failed")
            self.scheduler.failed(step)
            for round_, _ in (started for started, _ in starts if started is not None):
                if round_.session.current is round_:
                    self._queue[round_.session] = round_
            scored = self._after_failure(
                [by_sequence[sequence] for sequence in step.sequences], error
            )
        else:
            self.scheduler.done(step)
            if step.jobs:
                self.pacing.costs.observe(step.tokens, seconds)
            for (session, _), logits in zip(served, rows, strict=True):
                self._wait_queue.clear(session)
                if session in self._ahead:
                    self._ahead[session] = logits
        self._due = self._due or bool(self._queue) or self.scheduler.has_kv_ops
        if step.jobs:
            self._expected = {s: rows for s, rows in served if s.live and s not in self._queue}
        if scored:
            self._on_scored(scored)

    def _after_failure(self, sessions: list[Session], error: Exception) -> Scored:
        """Nothing was drawn, so rounds can be scored again. Only a lone session is to blame."""
        for session in sessions:
            self._ahead.pop(session, None)
            if session.live:
                self._wait_queue.suspect(session)
        if len(sessions) != 1:
            return []
        # A prefill that has no round yet is not tried again until it has one.
        round_ = self._queue.pop(sessions[0], None)
        return [] if round_ is None else [(round_, error)]

    def _score(
        self, step: Step, starts: list[tuple[_Started | None, int]]
    ) -> tuple[Scored, list[Logits], float]:
        """On the engine's thread. Also returns each job's logits, and the time of the pass."""
        step.run_kv_ops()
        began = self._now()
        logits = step.run(self._scorer)
        seconds = self._now() - began
        ends = itertools.accumulate(count for _, count in starts)
        rows = [logits[end - count : end] for (_, count), end in zip(starts, ends, strict=True)]
        rounds = [(started, own) for (started, _), own in zip(starts, rows, strict=True) if started]
        return _judge(rounds), rows, seconds


def _judge(rounds: list[tuple[_Started, Logits]]) -> Scored:
    """On the engine's thread. A started round's session holds still until it is decided."""
    scored: Scored = []
    for (round_, profile), logits in rounds:
        session = round_.session
        try:
            outcome: Outcome | str = session.judge.judge(
                logits, session.output, round_.number, round_.tokens, round_.rows, profile
            )
        except BadLogits as error:
            outcome = f"the target model's logits are unusable: {error}"
        except GrammarFailed as error:
            outcome = str(error)
        except Exception as error:
            log.exception("a round could not be judged")
            outcome = f"scoring failed: {error!r}"
        scored.append((round_, outcome))
    return scored
