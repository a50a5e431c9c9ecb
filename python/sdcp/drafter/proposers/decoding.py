"""Runs the draft model for many sessions, step by step, until each draft should stop.

The draft model speculates too. A step also scores what followed the same text before, and as far
as the model then picks those very tokens, it has the logits of the next without another step.
An engine that `Drafts` takes a whole draft's steps in one call instead, where no processor or q row
needs the logits.
"""

from collections import abc, defaultdict
from dataclasses import dataclass, field
from random import Random

import numpy as np

from sdcp._native.sampling import BadLogits, SuffixIndex
from sdcp.drafter.length import Calibration, Plan
from sdcp.engine.base import Drafts, Logits
from sdcp.runner.base import Pass
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.scheduler import Sequence
from sdcp.sampling.draft import Draft, DraftSampler

_CHEAP_ROWS = 5  # a step with so many rows takes little longer than one with a single row


@dataclass(eq=False)
class PartialDraft:
    """A draft in the making, which continues the sequence and whatever tentative tokens it has."""

    sampler: DraftSampler
    sequence: Sequence
    plan: Plan
    suffixes: SuffixIndex | None = None  # of the committed tokens, for guesses
    draft: Draft = field(default_factory=Draft)
    confidences: list[float | None] = field(default_factory=list)  # None: the grammar forced it
    reach: float = 1.0  # the chance that all its tokens stand
    on_host: bool = False  # the engine picked a token that it cannot use
    stuck: bool = False  # the model cannot give it another token
    error: Exception | None = None  # of a pass that failed with this draft alone in it


_Guesses = abc.Mapping[PartialDraft, list[int]]


class Decoder:
    """Extends partial drafts, and learns the time of a step and what the confidence means."""

    step_s = 1e-3

    def __init__(self, runner: ModelRunner, random: Random) -> None:
        self.confidence: dict[int, Calibration] = defaultdict(Calibration.of_confidence)  # by rule
        self._runner = runner
        self._drafts = runner.scorer if isinstance(runner.scorer, Drafts) else None
        self._random = random
        self._timed = False

    def run(self, works: abc.Sequence[PartialDraft]) -> None:
        """Drafts until each should stop. One whose prefill is not over is left without a token."""
        works = [work for work in works if self._goes_on(work)]
        while True:
            plain: list[PartialDraft] = []
            rest: list[PartialDraft] = []
            for work in works:
                on_device = self._drafts and work.sampler.is_plain and not work.on_host
                (plain if on_device else rest).append(work)
            served = self._draft_on_device(plain) if plain else []
            if rest or not plain:  # even a pass without jobs frees the KV of ended sessions
                served += self._draft_one_step(rest)
            works = [work for work in served if not work.stuck and self._goes_on(work)]
            if not works:
                return

    def _draft_on_device(self, works: abc.Sequence[PartialDraft]) -> list[PartialDraft]:
        """Has the engine take as many steps as should pay. Returns the drafts that it served."""
        assert self._drafts is not None
        by_sequence, wants = {work.sequence: work for work in works}, {}
        for sequence, work in by_sequence.items():
            room = self._runner.longest - len(sequence.tokens) - len(sequence.draft)
            wants[sequence] = min(work.plan.steps(len(work.confidences), work.reach), room + 1)
            sequence.coupling = work.sampler.coupling
            sequence.begin_steps(wants[sequence])
        done = self._runner.forward(wants, self._drafts.score_drafting)
        self._account(done, by_sequence)
        for sequence, work in by_sequence.items():
            first = len(work.draft.tokens)
            picks = np.asarray(done.results.get(sequence, ())).tolist()
            for token, confidence in picks:
                if not (confidence > 0 and token < (work.sampler.vocab or self._runner.vocab)):
                    work.on_host = True
                    break
                work.draft.tokens.append(int(token))
                self._note(work, confidence)
                if not self._wants_more(work, scored=True):
                    break
            picked = [int(token) for token, _ in picks]
            sequence.end_steps(wants[sequence], picked, len(work.draft.tokens) - first)
        return [by_sequence[sequence] for sequence in done.results]

    def _draft_one_step(self, works: abc.Sequence[PartialDraft]) -> list[PartialDraft]:
        """Picks from the logits of one pass. Returns the drafts that it served."""
        guesses = self._guesses(works)
        scored = self._step(works, guesses)
        for work, guess in guesses.items():
            self._pick_along(work, scored.get(work, ()), guess)
        for work, rows in scored.items():
            if work not in guesses and self._pick(work, rows[0]):
                work.sequence.extend_draft(work.draft.tokens[-1])
        return list(scored)

    def _step(
        self, works: abc.Sequence[PartialDraft], guesses: _Guesses
    ) -> dict[PartialDraft, Logits]:
        """The next logits of each draft that gets so far in one pass, and those after its guess.

        A guess is left in the sequence.
        """
        by_sequence = {work.sequence: work for work in works}
        wants = dict.fromkeys(by_sequence, 1)
        for work, guess in guesses.items():
            work.sequence.set_draft(work.sequence.draft + guess)
            wants[work.sequence] += len(guess)
        done = self._runner.forward(wants)
        self._account(done, by_sequence)
        return {by_sequence[sequence]: rows for sequence, rows in done.results.items()}

    def _account(
        self, done: Pass[Logits], by_sequence: abc.Mapping[Sequence, PartialDraft]
    ) -> None:
        """Learns the time of a step from a pass, and notes the drafts that it failed."""
        if done.results and done.tokens == sum(map(len, done.results.values())):
            self._time(done.seconds / done.steps)
        # Waiting for KV could deadlock: its holders may be waiting for the verifier's.
        for sequence in done.starved:
            by_sequence[sequence].stuck = True
        if done.culprit is not None:
            by_sequence[done.culprit[0]].error = done.culprit[1]

    def _has_room(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) + len(sequence.draft) <= self._runner.longest

    def _guesses(self, works: abc.Sequence[PartialDraft]) -> _Guesses:
        """What followed the end of each text before: as many tokens as matched, and one more."""
        guesses = {}
        for work in works if 2 * len(works) <= _CHEAP_ROWS else ():
            sequence = work.sequence
            most = min(
                _CHEAP_ROWS // len(works) - 1,
                work.sampler.limit - len(work.draft.tokens) - 1,
                self._runner.longest - len(sequence.tokens) - len(sequence.draft),
            )
            if work.suffixes is not None and most > 0:
                guess, matched = work.suffixes.continuation(most, sequence.draft)
                guesses[work] = guess[: matched + 1]
        return guesses

    def _pick_along(self, work: PartialDraft, rows: abc.Iterable[Logits], guess: list[int]) -> None:
        """Takes a token from each row while the guess holds, and puts them in the guess's place."""
        tokens, sequence = work.draft.tokens, work.sequence
        kept, first = sequence.draft[: len(sequence.draft) - len(guess)], len(tokens)
        for row, guessed in zip(rows, [*guess, None], strict=False):
            holds = self._pick(work, row) and tokens[-1] == guessed
            if not holds or not self._wants_more(work, scored=True):
                break
        sequence.set_draft(kept + tokens[first:])

    def _pick(self, work: PartialDraft, row: Logits) -> bool:
        """Adds the model's choice to the draft. False if the logits allow none."""
        try:
            confidence = work.sampler.pick(work.draft, row, self._random)
        except BadLogits:
            work.stuck = True
            self._runner.doubt()
            return False
        self._note(work, confidence)
        return True

    def _note(self, work: PartialDraft, confidence: float | None) -> None:
        chance = 1 if confidence is None else self.confidence[work.sampler.rule].chance(confidence)
        work.confidences.append(confidence)
        work.reach *= chance

    def _goes_on(self, work: PartialDraft) -> bool:
        """Adds the tokens that the chain forces, and says whether the model should draft more."""
        sampler, tokens = work.sampler, work.draft.tokens
        while (token := sampler.forced(tokens)) is not None and token < self._runner.vocab:
            sampler.certain([token], work.draft)
            work.sequence.extend_draft(token)
            self._note(work, None)
        return not tokens or (self._has_room(work.sequence) and self._wants_more(work))

    def _wants_more(self, work: PartialDraft, scored: bool = False) -> bool:
        stopped = work.draft.tokens[-1] in work.sampler.contract["stop"]
        return not stopped and work.plan.worth_more(len(work.confidences), work.reach, scored)

    def _time(self, seconds: float) -> None:
        """Smooths `step_s`. A step that waited for a verifier on shared cores counts in part."""
        if self._timed:
            seconds = self.step_s + 0.1 * (min(seconds, 2 * self.step_s) - self.step_s)
        self.step_s, self._timed = max(seconds, 1e-6), True
