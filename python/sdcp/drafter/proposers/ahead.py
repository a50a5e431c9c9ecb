"""Drafting ahead (section 6.2): while a proposal is verified, draft for its likeliest outcomes.

An outcome is what the verdict may emit: some of the proposal, and then another token. A draft made
for an outcome is always used if that outcome comes, however far it has got. Dropping the ones that
were cut short would favour some tokens over others, and bias rule 2.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sdcp._native.sampling import BadLogits
from sdcp.drafter.proposers.decoding import Decoder, PartialDraft
from sdcp.engine.base import Logits
from sdcp.sampling.draft import Draft, DraftSampler

_ALTERNATIVES = 3  # at each position
_LEAST_CHANCE = 0.01


class Lookahead:
    """The likely outcomes of one proposal, and the drafts that have been made for them."""

    def __init__(self, work: PartialDraft) -> None:
        self._profile = work.sampler.profile
        self._work = work
        self._outcomes: list[tuple[float, list[int]]] | None = None  # the likeliest last
        self._drafts: dict[tuple[int, ...], PartialDraft] = {}

    @property
    def exhausted(self) -> bool:
        return self._outcomes == []

    def draft_for(self, sampler: DraftSampler, emitted: Sequence[int]) -> PartialDraft | None:
        work = self._drafts.get(tuple(emitted))
        same_terms = sampler.profile is self._profile  # a new assignment or policy replaces it
        return work if work is not None and work.draft.tokens and same_terms else None

    def _rank(self, last_row: Logits | None) -> None:
        work = self._work
        tokens, reaches = work.draft.tokens, work.reaches
        outcomes = []
        for position, row in enumerate([*(work.rows or []), last_row]):
            if row is None:
                continue
            ends_here = reaches[position] - sum(reaches[position + 1 : position + 2])
            rejected = tokens[position : position + 1]
            for token, share in _likeliest(work.sampler, position, row, rejected):
                outcomes.append((ends_here * share, [*tokens[:position], token]))
        work.rows = None
        contract = work.sampler.contract
        stop, room = contract["stop"], contract["max_new"] - len(work.sampler.output)
        self._outcomes = sorted(
            (chance, emitted)
            for chance, emitted in outcomes
            if chance >= _LEAST_CHANCE and len(emitted) < room and emitted[-1] not in stop
        )

    def _branch(self, outcomes: list[tuple[float, list[int]]]) -> PartialDraft:
        _, emitted = outcomes.pop()
        sampler = self._work.sampler.branch(emitted)
        self._work.sequence.set_draft(list(emitted))
        work = self._drafts[tuple(emitted)] = replace(
            self._work, sampler=sampler, draft=Draft(), confidences=[], reaches=[1.0], rows=[]
        )
        return work

    @staticmethod
    def advance(
        lookaheads: Sequence["Lookahead"], decoder: Decoder, interrupted: Callable[[], bool]
    ) -> None:
        """Gives each its next piece of work: first the ranking, then one outcome at a time."""
        unranked = {each._work: each for each in lookaheads if each._outcomes is None}
        if unranked:
            rows = decoder.step([work for work in unranked if decoder.has_room(work.sequence)])
            for work, lookahead in unranked.items():
                lookahead._rank(rows[work][0] if work in rows else None)
            return
        works = [each._branch(each._outcomes) for each in lookaheads if each._outcomes]
        decoder.run([work for work in works if decoder.has_room(work.sequence)], interrupted)


def _likeliest(
    sampler: DraftSampler, position: int, logits: Logits, excluded: list[int]
) -> list[tuple[int, float]]:
    """The tokens that the verifier may put at a position, each with a rough chance."""
    row = np.asarray(logits)[: sampler.vocab].copy()
    row[excluded] = -np.inf
    found = []
    left = 0.8  # the target often picks what the draft model thinks little of
    for _ in range(min(_ALTERNATIVES, len(row) - 1)):
        try:
            token, confidence = sampler.likeliest(row, position)
        except BadLogits:
            break
        share = left * (0.3 + 0.6 * confidence)
        found.append((token, share))
        left -= share
        row[token] = -np.inf
    return found
