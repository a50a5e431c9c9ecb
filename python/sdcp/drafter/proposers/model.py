"""Runs the draft model for many sessions, a token each a step, until each draft should stop."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

from sdcp._native.sampling import BadLogits
from sdcp.drafter.length import Calibration, Plan
from sdcp.drafter.session import Draft, Seat
from sdcp.engine.base import Logits, Scorer
from sdcp.runner.scheduler import Scheduler, Stream
from sdcp.sampling import draft as picking
from sdcp.sampling import grammar as guiding


@dataclass(eq=False)
class Work:
    """A draft in the making, which continues the stream and whatever tentative tokens it has."""

    seat: Seat
    stream: Stream
    plan: Plan
    draft: Draft = field(default_factory=Draft)
    confidences: list[float | None] = field(default_factory=list)  # None: the grammar forced it
    reaches: list[float] = field(default_factory=lambda: [1.0])  # chance that the first i stand
    rows: list[Logits] | None = None  # the logits of each token, if they are wanted
    stuck: bool = False  # the model cannot give it another token


class Stepper:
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

    def run(self, works: Sequence[Work], interrupted: Callable[[], bool] = lambda: False) -> None:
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

    def step(self, works: Sequence[Work]) -> Iterator[tuple[Work, Logits]]:
        """The next logits of each work that gets so far in one pass."""
        by_stream = {work.stream: work for work in works}
        step = self.scheduler.plan((stream, 1) for stream in by_stream)
        try:
            step.do_chores()
            began = self._now()
            rows = step.run(self.scorer)
        except Exception:
            self.scheduler.failed(step)
            raise
        if step.jobs and step.tokens == len(rows):
            self._time(self._now() - began)
        self.scheduler.done(step)
        # Waiting for KV could deadlock: its holders may be waiting for the verifier's.
        for stream in step.starved:
            by_stream[stream].stuck = True
        scored = [by_stream[s] for s, job in zip(step.streams, step.jobs, strict=True) if job.rows]
        return zip(scored, rows, strict=True)

    def has_room(self, stream: Stream) -> bool:
        return len(stream.tokens) + len(stream.draft) <= self.scheduler.longest

    def _note(self, work: Work, confidence: float | None) -> None:
        calibration = self.confidence[work.seat.contract["rule"]]
        chance = 1.0 if confidence is None else calibration.chance(confidence)
        work.stream.draft.append(work.draft.tokens[-1])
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
            and self.has_room(work.stream)
            and work.plan.worth_more(len(work.confidences), work.reaches[-1])
        )

    def _time(self, seconds: float) -> None:
        """A step that waited for the verifier's turn on shared cores counts only in part."""
        if self._timed:
            seconds = self.step_s + 0.1 * (min(seconds, 2 * self.step_s) - self.step_s)
        self.step_s, self._timed = max(seconds, 1e-6), True
