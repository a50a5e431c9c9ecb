"""Runs the draft model for many sessions, a token each a step, until each draft should stop."""

from collections import abc, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

from sdcp._native.sampling import BadLogits
from sdcp.drafter.length import Calibration, Plan
from sdcp.drafter.session import Draft, DraftSession
from sdcp.engine.base import Logits, Scorer
from sdcp.runner.scheduler import Scheduler, Sequence
from sdcp.sampling import draft as picking
from sdcp.sampling import grammar as guiding


@dataclass(eq=False)
class Work:
    """A draft in the making, which continues the sequence and whatever tentative tokens it has."""

    seat: DraftSession
    sequence: Sequence
    plan: Plan
    draft: Draft = field(default_factory=Draft)
    confidences: list[float | None] = field(default_factory=list)  # None: the grammar forced it
    reaches: list[float] = field(default_factory=lambda: [1.0])  # chance that the first i stand
    rows: list[Logits] | None = None  # the logits of each token, if they are wanted
    stuck: bool = False  # the model cannot give it another token


class ModelProposer:
    def __init__(
        self, scorer: Scorer, scheduler: Scheduler, now: Callable[[], float], random: Random
    ) -> None:
        self.scorer = scorer
        self.scheduler = scheduler
        self.step_s = 1e-3
        self.confidence: dict[int, Calibration] = defaultdict(Calibration.of_confidence)  # by rule
        self._now = now
        self._random = random
        self._timed = False

    def run(
        self, works: abc.Sequence[Work], interrupted: Callable[[], bool] = lambda: False
    ) -> None:
        """A work is left with no token, and not stuck, while its prefix is still being scored."""
        works = [work for work in works if self._goes_on(work)]
        while True:
            going_on = []
            for work, row in self.step(works):
                try:
                    confidence = picking.pick(work.seat, work.draft, row, self._random)
                except BadLogits:
                    work.stuck = True
                    continue
                if work.rows is not None:
                    work.rows.append(row)
                self._note(work, confidence)
                if self._goes_on(work):
                    going_on.append(work)
            works = going_on
            if not works or interrupted():
                return

    def step(self, works: abc.Sequence[Work]) -> Iterator[tuple[Work, Logits]]:
        """The next logits of each work that gets so far in one pass."""
        by_sequence = {work.sequence: work for work in works}
        step = self.scheduler.plan((sequence, 1) for sequence in by_sequence)
        try:
            step.run_kv_ops()
            began = self._now()
            rows = step.run(self.scorer)
        except Exception:
            self.scheduler.failed(step)
            raise
        if step.jobs and step.tokens == len(rows):
            self._time(self._now() - began)
        self.scheduler.done(step)
        # Waiting for KV could deadlock: its holders may be waiting for the verifier's.
        for sequence in step.starved:
            by_sequence[sequence].stuck = True
        scored = [
            by_sequence[s] for s, job in zip(step.sequences, step.jobs, strict=True) if job.rows
        ]
        return zip(scored, rows, strict=True)

    def has_room(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) + len(sequence.draft) <= self.scheduler.longest

    def _note(self, work: Work, confidence: float | None) -> None:
        calibration = self.confidence[work.seat.contract["rule"]]
        chance = 1.0 if confidence is None else calibration.chance(confidence)
        work.sequence.draft.append(work.draft.tokens[-1])
        work.confidences.append(confidence)
        work.reaches.append(work.reaches[-1] * chance)

    def _goes_on(self, work: Work) -> bool:
        """Adds the tokens that the grammar forces, and says whether the model should draft more."""
        seat, tokens = work.seat, work.draft.tokens
        while (token := guiding.forced(seat, tokens)) is not None and token < self.scorer.vocab:
            picking.add_certain(seat, work.draft, token)
            self._note(work, None)
        return not tokens or (
            tokens[-1] not in seat.contract["stop"]
            and self.has_room(work.sequence)
            and work.plan.worth_more(len(work.confidences), work.reaches[-1])
        )

    def _time(self, seconds: float) -> None:
        """A step that waited for the verifier's turn on shared cores counts only in part."""
        if self._timed:
            seconds = self.step_s + 0.1 * (min(seconds, 2 * self.step_s) - self.step_s)
        self.step_s, self._timed = max(seconds, 1e-6), True
