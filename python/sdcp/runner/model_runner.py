"""Runs a `Scorer` for verifier and drafter alike: plans each pass, and survives one that fails."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping
from functools import partial

from sdcp.engine.base import EngineLost, Job, Logits, Scorer
from sdcp.runner.base import Pass, T
from sdcp.runner.scheduler import Scheduler, Sequence, Step, Wants
from sdcp.runner.thread import EngineThread
from sdcp.runner.wait_queue import WaitQueue
from sdcp.service.metrics import Reading

log = logging.getLogger(__name__)

_WARM_UP_ROWS = (1, 1, 6, 8, 36, 1)  # both ends of the cost curve, after one to page weights in


class ModelRunner:
    """The built-in `Runner`. One thread owns it and its sequences.

    A verifier owns it on the event loop and calls `step`. A drafter, which makes several passes
    for one draft, owns it on the engine's thread and calls `forward`.
    """

    def __init__(
        self, scorer: Scorer, thread: EngineThread, prefill_tokens: int, prefix_tokens: int
    ) -> None:
        self.scorer = scorer
        self.scheduler = Scheduler(scorer, prefill_tokens, prefix_tokens)
        self.vocab, self.longest = scorer.vocab, self.scheduler.longest
        self._thread = thread
        self._now = thread.now
        self._queue = WaitQueue(self.scheduler)
        self._forward_s = 0.0

    def readings(self) -> list[Reading]:
        kv = self.scheduler
        return [
            Reading("kv_blocks_used", "KV blocks that sessions hold.", kv.used_blocks),
            Reading("kv_blocks", "KV blocks in the budget.", kv.blocks),
            Reading("kv_preemptions", "Times that a session lost its KV.", kv.preemptions),
            Reading("forward_seconds", "Time spent in forward passes.", self._forward_s),
        ]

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

        return await self._thread.call(passes)

    def open(self, tokens: list[int], scope: bytes | None) -> Sequence:
        return self.scheduler.open(tokens, scope)

    def close(self, sequence: Sequence) -> None:
        sequence.closed = True
        self._queue.forget([sequence])
        self.scheduler.evict(sequence)

    async def step(
        self, rounds: Wants, judge: Callable[[Sequence], Callable[[Logits], T]]
    ) -> Pass[T] | None:
        step = self._queue.plan(rounds)
        if not step.jobs and not step.kv_ops:
            return None
        judges = {s: judge(s) for s, job in zip(step.sequences, step.jobs, strict=True) if job.rows}
        with self._thread.load.busy():
            outcome = await self._thread.call(partial(self._execute, step, judges))
        if isinstance(outcome, EngineLost):
            await asyncio.Future()  # no session is to blame; they move when the verifier ends
        return self._finish(step, outcome)

    def forward(self, wants: Wants) -> Pass[Logits]:
        """Runs one pass on the calling thread, and gives the rows of logits for each want."""
        step = self._queue.plan(wants)
        return self._finish(step, self._execute(step, dict.fromkeys(step.sequences, _unjudged)))

    def _execute(
        self, step: Step, judges: Mapping[Sequence, Callable[[Logits], T]]
    ) -> Pass[T] | Exception:
        """Runs a planned pass on the engine's thread."""
        try:
            step.run_kv_ops()
            began = self._now()
            logits = step.run(self.scorer)
            seconds = self._now() - began
            results = {sequence: judges[sequence](rows) for sequence, rows in _served(step, logits)}
        except Exception as error:
            return error
        return Pass(results, step.tokens, seconds, step.starved)

    def _finish(self, step: Step, outcome: Pass[T] | Exception) -> Pass[T]:
        """Records a pass. After a failure nothing was drawn, so its wants can be made again."""
        if not isinstance(outcome, Exception):
            self._forward_s += outcome.seconds
            self.scheduler.done(step)
            self._queue.forget(outcome.results)
            return outcome
        log.error("a forward pass failed", exc_info=outcome)
        self.scheduler.failed(step)
        suspects = [sequence for sequence in step.sequences if not sequence.closed]
        self._queue.suspect(suspects)
        alone = bool(suspects) and len(step.sequences) == 1
        return Pass({}, 0, 0.0, step.starved, (suspects[0], outcome) if alone else None)


def _served(step: Step, logits: Logits) -> list[tuple[Sequence, Logits]]:
    """Each served sequence's rows. All are cut out, which may raise, before any is judged."""
    ends = itertools.accumulate(job.rows for job in step.jobs)
    parts = zip(step.sequences, step.jobs, ends, strict=True)
    return [(sequence, logits[end - job.rows : end]) for sequence, job, end in parts if job.rows]


def _unjudged(logits: Logits) -> Logits:
    return logits
