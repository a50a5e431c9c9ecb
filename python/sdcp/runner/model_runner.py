"""Runs a `Scorer` for verifier and drafter alike: plans each pass, and survives one that fails."""

import asyncio
import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from sdcp.engine.base import Described, Drafts, EngineLost, Job, Logits, Scorer
from sdcp.errors import one_line
from sdcp.runner.base import Loss, Pass, T, engine_readings
from sdcp.runner.budget import PassBudget
from sdcp.runner.scheduler import Scheduler, Sequence, Step, Wants, most_rows
from sdcp.runner.sequence import CATCH_UP_TOKENS
from sdcp.runner.thread import EngineThread
from sdcp.runner.wait_queue import WaitQueue
from sdcp.service.metrics import Reading

log = logging.getLogger(__name__)

_WARM_UP_ROWS = (1, 1, 6, 8, 36, 1)  # both ends of the cost curve, after one to page weights in
_SHARED_S = 600.0  # after two tenants were last seen, passes are kept short for this long
_OUT_OF_MEMORY = re.compile("out of memory|MemoryError|can't allocate memory|not enough memory")
_Score = Callable[[list[Job]], Logits]

GPU_PREFILL_TOKENS = 2048


def prefill_limit(scorer: Scorer, configured: int | None, on_cpu: int) -> int:
    """The most prompt tokens in one pass."""
    on_gpu = isinstance(scorer, Described) and not str(scorer.device).lower().startswith("cpu")
    return configured or (GPU_PREFILL_TOKENS if on_gpu else on_cpu)


class ModelRunner:
    """The built-in `Runner`. One thread owns it and its sequences.

    A verifier owns it on the event loop and calls `step`. A drafter, which makes several passes
    for one draft, owns it on the engine's thread and calls `forward`.
    """

    def __init__(
        self, scorer: Scorer, thread: EngineThread, prefill_tokens: int, prefix_tokens: int | None
    ) -> None:
        self.scorer = scorer
        self.scheduler = Scheduler(scorer, prefill_tokens, prefix_tokens)
        self.vocab, self.longest = scorer.vocab, self.scheduler.longest
        self._thread = thread
        self._now = thread.now
        self.doubts = 0  # counts the passes that failed, or gave unusable logits
        self._widest = self._deepest = 0  # the most tokens, and the last position, of any prefill
        self._budget = PassBudget()
        self._queue = WaitQueue(self.scheduler, self._budget)
        self._forward_s = 0.0
        self._computed = 0
        self._open_in = Counter[bytes]()  # sequences, by tenant
        self._last_tenant: bytes | None = None
        self._shared_until = -math.inf
        self._last_failure = ""

    def readings(self) -> list[Reading]:
        kv = self.scheduler
        return engine_readings(
            kv.used_blocks, kv.blocks, kv.preemptions, self._forward_s, self._computed
        )

    async def warm_up(self) -> list[tuple[int, float]]:
        def passes() -> list[tuple[int, float]]:
            costs = []
            for rows in _WARM_UP_ROWS:
                rows = min(rows, self.longest)
                began = self._now()
                self.scorer.score([Job(0, 0, [0] * rows, rows)])
                costs.append((rows, self._now() - began))
            self.scorer.release(0)
            return costs[1:]

        costs = await self._thread.call(passes)
        for rows, seconds in costs:
            self._budget.observe(rows, seconds, prefilled=False, limited=False)
        return costs

    def open(self, tokens: list[int], scope: bytes | None) -> Sequence:
        sequence = self.scheduler.open(tokens, scope)
        if (tenant := sequence.tenant) is not None:
            self._open_in[tenant] += 1
            if self._last_tenant not in (None, tenant):
                self._shared_until = self._now() + _SHARED_S
            self._last_tenant = tenant
        return sequence

    @property
    def _is_shared(self) -> bool:
        return len(self._open_in) > 1 or self._now() < self._shared_until

    @property
    def most_rows(self) -> int:
        """The rows that the next pass may have, if it reads no prompt."""
        longest = self._budget.longest(True) if self._is_shared else math.inf
        return int(min(most_rows(self.vocab), longest))

    def _plan(self, wants: Wants) -> Step:
        return self._queue.plan(wants, self._is_shared)

    def close(self, sequence: Sequence) -> None:
        if sequence.tenant is not None and not sequence.closed:
            self._open_in[sequence.tenant] -= 1
            if not self._open_in[sequence.tenant]:
                del self._open_in[sequence.tenant]
        sequence.closed = True
        self._queue.forget([sequence])
        self.scheduler.evict(sequence)

    async def step(
        self, rounds: Wants, judge: Callable[[Sequence], Callable[[Logits], T]]
    ) -> Pass[T] | None:
        return await self._step(rounds, judge, None)

    async def step_picking(self, wants: Wants) -> Pass[Logits] | None:
        """As `step`, on a scorer that `Drafts`: each row is a step, and gives its pick."""
        assert isinstance(self.scorer, Drafts)
        return await self._step(wants, lambda _: _unjudged, self.scorer.score_drafting)

    async def _step(
        self,
        rounds: Wants,
        judge: Callable[[Sequence], Callable[[Logits], T]],
        score: _Score | None,
    ) -> Pass[T] | None:
        step = self._plan(rounds)
        if not step.jobs and not step.kv_ops:
            return None
        planned = zip(step.sequences, step.jobs, strict=True)
        judges = {s: judge(s) for s, job in planned if job.rows and s.scoring is None}
        try:
            with self._thread.load.busy():
                outcome = await self._thread.call(partial(self._execute, step, judges, score))
        except (Exception, asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as panic:  # as Rust's is; it leaves the engine in an unknown state
            outcome = EngineLost(f"a pass raised {type(panic).__name__}: {one_line(panic)}")
            outcome.raised = True
        if isinstance(outcome, EngineLost):
            return Pass({}, 0, 0.0, [], loss=self._loss(step, outcome))
        return self._finish(step, outcome)

    def doubt(self) -> None:
        self.doubts += 1

    def forward(self, wants: Wants, score: _Score | None = None) -> Pass[Logits]:
        """Runs one pass on the calling thread, and gives the rows of logits for each want.

        `score` takes the place of the scorer's method of that name, and makes a step of each row.
        """
        step = self._plan(wants)
        judges = dict.fromkeys(step.sequences, _unjudged)
        return self._finish(step, self._execute(step, judges, score))

    def _execute(
        self,
        step: Step,
        judges: Mapping[Sequence, Callable[[Logits], T]],
        score: _Score | None,
    ) -> Pass[T] | Exception:
        """Runs a planned pass on the engine's thread."""
        try:
            step.run_kv_ops()
            began = self._now()
            logits = step.run(self.scorer, score)
            seconds = self._now() - began
            served = _served(step, logits)
            if step.prompt_rows:  # their time counts, so that the budget keeps such passes short
                served = _score_prompts(served)
                seconds = self._now() - began
            results = {sequence: judges[sequence](rows) for sequence, rows in served}
        except Exception as error:
            return error
        is_stepped = score is not None and not step.prefill_tokens
        steps = max([1, *(job.rows for job in step.jobs)]) if is_stepped else 1
        return Pass(
            results, step.tokens, seconds, step.starved, long_prefill=step.long_prefill, steps=steps
        )

    def _finish(self, step: Step, outcome: Pass[T] | Exception) -> Pass[T]:
        """Records a pass. After a failure nothing was drawn, so its wants can be made again."""
        if not isinstance(outcome, Exception):
            self._forward_s += outcome.seconds
            self._computed += outcome.tokens
            if outcome.tokens:
                self._last_failure = ""
                limited = step.limited and outcome.steps == 1
                self._budget.observe(*outcome.step_cost, step.prefill_tokens > 0, limited)
            for job in step.jobs if step.prefill_tokens else ():
                self._widest = max(self._widest, len(job.tokens))
                self._deepest = max(self._deepest, job.start + len(job.tokens))
            self.scheduler.done(step)
            self._queue.forget(outcome.results)
            return outcome
        self.doubt()
        if repr(outcome) != self._last_failure:
            self._last_failure = repr(outcome)
            log.error("a forward pass failed", exc_info=outcome)
        self.scheduler.failed(step)
        suspects = [sequence for sequence in step.sequences if not sequence.closed]
        self._queue.suspect(suspects)
        alone = bool(suspects) and len(step.sequences) == 1
        return Pass({}, 0, 0.0, step.starved, (suspects[0], outcome) if alone else None)

    def _loss(self, step: Step, error: EngineLost) -> Loss:
        """Finds the suspect. A part that was killed, or fell silent, says nothing of any session.

        A lack of memory is held against a prefill only if it is larger than any before it.
        """
        if not error.raised or not step.jobs:
            return Loss(error)
        for sequence, (_, start, tokens, rows) in zip(step.sequences, step.jobs, strict=True):
            unprecedented = len(tokens) > self._widest or start + len(tokens) > self._deepest
            is_prefill = len(tokens) - (0 if sequence.scoring else rows) > CATCH_UP_TOKENS
            if is_prefill and unprecedented and _OUT_OF_MEMORY.search(str(error)):
                return Loss(error, sequence, is_proven=True)
        return Loss(error, step.sequences[0] if len(step.jobs) == 1 else None)


def _served(step: Step, logits: Logits) -> list[tuple[Sequence, Logits]]:
    """Each served sequence's rows. All are cut out, which may raise, before any is judged."""
    ends = itertools.accumulate(job.rows for job in step.jobs)
    parts = zip(step.sequences, step.jobs, ends, strict=True)
    return [(sequence, logits[end - job.rows : end]) for sequence, job, end in parts if job.rows]


def _score_prompts(served: list[tuple[Sequence, Logits]]) -> list[tuple[Sequence, Logits]]:
    """Hands the rows of prompts to their scoring, and returns those of rounds."""
    for sequence, rows in served:
        if sequence.scoring is not None:
            sequence.scoring.take(rows)
    return [(sequence, rows) for sequence, rows in served if sequence.scoring is None]


def _unjudged(logits: Logits) -> Logits:
    return logits
