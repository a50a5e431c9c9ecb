"""The `Runner` for an engine that schedules by itself, and has rounds judged inside its step."""

import itertools
import logging
from collections.abc import Callable, Mapping
from functools import partial

from sdcp.engine.base import EngineLost, Logits
from sdcp.engine.stepping import PromptRows, Stepped, Stepper
from sdcp.errors import one_line
from sdcp.runner.admission import admit
from sdcp.runner.base import Loss, Pass, T, engine_readings
from sdcp.runner.scheduler import Wants, most_rows
from sdcp.runner.sequence import Sequence
from sdcp.runner.thread import EngineThread
from sdcp.sampling.judge import Outcome
from sdcp.service.metrics import Reading

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 16  # at most


class SteppedRunner:
    """Hands sequences to a `Stepper` as they are wanted, and follows what it has of each.

    The engine goes on from the tokens of an `Outcome`, so no logits can be computed ahead.
    """

    def __init__(self, engine: Stepper, thread: EngineThread) -> None:
        self.vocab, self.longest, self.max_draft = engine.vocab, engine.context, engine.max_draft
        self._engine = engine
        self._thread = thread
        self._numbers = itertools.count(1)
        self._held: dict[int, Sequence] = {}
        self._closed: list[int] = []  # the engine has yet to hear of these
        self._used_blocks = self._preemptions = self._computed = 0
        self._forward_s = 0.0

    def readings(self) -> list[Reading]:
        used = self._used_blocks if self._held else 0
        return engine_readings(
            used, self._engine.blocks, self._preemptions, self._forward_s, self._computed
        )

    async def warm_up(self) -> list[tuple[int, float]]:
        def steps() -> list[tuple[int, float]]:
            engine, costs = self._engine, []
            engine.open(0, [0, 0], None, None)
            for _ in range(_WARM_UP_STEPS):
                if engine.step({}, lambda *_: []).prefilled:
                    break
            longest = max(0, min(self.max_draft, self.longest - 8))
            for length in (longest, 0, longest, 0):  # the first of each may compile kernels
                done = engine.step({0: [0] * length}, lambda *_: [0])
                costs.append((done.tokens, done.seconds))
            engine.release(0)
            return [cost for cost in costs[2:] if cost[0]]

        try:
            return await self._thread.call(steps)
        except Exception as error:
            raise _lost(error) from error

    def open(self, tokens: list[int], scope: bytes | None) -> Sequence:
        return Sequence(next(self._numbers), tokens, None, scope)

    def close(self, sequence: Sequence) -> None:
        sequence.closed = True
        if self._held.pop(sequence.number, None) is not None:
            self._closed.append(sequence.number)

    async def step(
        self, rounds: Wants, judge: Callable[[Sequence], Callable[[Logits], T]]
    ) -> Pass[T] | None:
        engine, held = self._engine, self._held
        opened = []
        if waiting := [
            s for s, rows in rounds.items() if s.number not in held and (rows or s.backlog)
        ]:
            for sequence in admit(waiting, held.values(), engine.max_sequences, engine.step_tokens):
                held[sequence.number] = sequence
                opened.append(self._opening(sequence))
        due = self._due(rounds)
        if not due and all(sequence.prefilled for sequence in held.values()):
            return None
        closed, self._closed = self._closed, []
        drafts = {sequence.number: sequence.draft for sequence in due}
        judges = {sequence.number: (sequence, judge(sequence)) for sequence in due}
        results: dict[Sequence, T] = {}

        def decide(number: int, logits: Logits) -> list[int]:
            sequence, judged = judges[number]
            result = results[sequence] = judged(logits)
            return result.emitted if isinstance(result, Outcome) else []

        def run() -> Stepped:
            for number in closed:
                engine.release(number)
            for opening in opened:
                opening()
            return engine.step(drafts, decide)

        try:
            with self._thread.load.busy():
                done = await self._thread.call(run)
        except Exception as error:
            suspect = next(iter(held.values())) if len(held) == 1 else None
            return Pass({}, 0, 0.0, [], loss=Loss(_lost(error), suspect))
        self._note(done, results)
        if not (done.tokens or done.preemptions):  # they wait for KV that others hold
            return None
        return Pass(results, done.tokens, done.seconds, [])

    def _opening(self, sequence: Sequence) -> Callable[[], None]:
        """The call that hands a sequence, as it is now, to the engine."""
        engine, scoring = self._engine, sequence.scoring
        terms = sequence.number, sequence.tokens[:], sequence.scope, sequence.adapter
        if scoring is None:
            return partial(engine.open, *terms)
        assert isinstance(engine, PromptRows)
        return partial(engine.open_with_rows, *terms, scoring.wanted, scoring.take)

    def _due(self, rounds: Wants) -> list[Sequence]:
        """The rounds of prefilled sequences, as many as fit in a step; the oldest first."""
        due, room = [], min(self._engine.step_tokens, most_rows(self.vocab))
        for sequence, rows in rounds.items():
            if 0 < rows <= room and sequence.prefilled and sequence.number in self._held:
                due.append(sequence)
                room -= rows
        return due

    def _note(self, done: Stepped, results: Mapping[Sequence, object]) -> None:
        self._used_blocks = done.used_blocks
        self._preemptions += done.preemptions
        self._computed += done.tokens
        self._forward_s += done.seconds
        for number, reused in done.prefilled.items():
            if (sequence := self._held.get(number)) is not None:
                sequence.cached, sequence.reused = len(sequence.tokens) - 1, reused
        for sequence, result in results.items():
            sequence.head_draft = done.head_drafts.get(sequence.number, [])
            if isinstance(result, Outcome):
                sequence.cached = len(sequence.tokens) + len(result.emitted) - 1
        for number in done.dropped:
            if (sequence := self._held.pop(number, None)) is not None:
                sequence.cached = 0


def _lost(error: Exception) -> EngineLost:
    if isinstance(error, EngineLost):
        return error
    log.error("a step failed", exc_info=error)
    lost = EngineLost(f"a step raised {type(error).__name__}: {one_line(error)}")
    lost.raised = True
    return lost
