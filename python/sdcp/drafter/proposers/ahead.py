"""Drafting ahead (section 6.2): while a proposal is verified, draft for its likeliest outcomes.

An outcome is what the verdict may emit: some of the proposal, and then another token. A draft made
for an outcome is always used if that outcome comes, however far it has got. Dropping the ones that
were cut short would favour some tokens over others, and bias rule 2.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sdcp._native import sampling
from sdcp.drafter.proposers.model import ModelProposer, Work
from sdcp.drafter.session import Draft, DraftSession
from sdcp.engine.base import Logits
from sdcp.protocol.codes import Rule

_ALTERNATIVES = 3  # at each position
_LEAST_CHANCE = 0.01


class Outlook:
    """The outcomes of one proposal. It keeps its own copy of the seat, which a verdict changes."""

    def __init__(self, work: Work) -> None:
        self._seat = copy.copy(work.seat)
        self._seat.output = list(work.seat.output)
        self._work = work
        self._outcomes: list[tuple[float, list[int]]] | None = None  # the likeliest last
        self._drafts: dict[tuple[int, ...], Work] = {}

    @property
    def exhausted(self) -> bool:
        return self._outcomes == []

    def draft_for(self, seat: DraftSession, emitted: Sequence[int]) -> Work | None:
        work = self._drafts.get(tuple(emitted))
        same_terms = seat.profile is self._seat.profile  # a new assignment or policy replaces it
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
            for token, share in _likeliest(self._seat, position, row, rejected):
                outcomes.append((ends_here * share, [*tokens[:position], token]))
        work.rows = None
        stop, room = self._seat.contract["stop"], self._seat.room
        self._outcomes = sorted(
            (chance, emitted)
            for chance, emitted in outcomes
            if chance >= _LEAST_CHANCE and len(emitted) < room and emitted[-1] not in stop
        )

    def _branch(self, outcomes: list[tuple[float, list[int]]]) -> Work:
        _, emitted = outcomes.pop()
        seat = copy.copy(self._seat)
        seat.output = seat.output + emitted
        self._work.sequence.set_draft(list(emitted))
        work = self._drafts[tuple(emitted)] = replace(
            self._work, seat=seat, draft=Draft(), confidences=[], reaches=[1.0], rows=[]
        )
        return work

    @staticmethod
    def advance(
        outlooks: Sequence["Outlook"], stepper: ModelProposer, interrupted: Callable[[], bool]
    ) -> None:
        """Gives each its next piece of work: first the ranking, then one outcome at a time."""
        unranked = {o._work: o for o in outlooks if o._outcomes is None}
        if unranked:
            rows = dict(stepper.step([w for w in unranked if stepper.has_room(w.sequence)]))
            for work, outlook in unranked.items():
                outlook._rank(rows.get(work))
            return
        works = [outlook._branch(outlook._outcomes) for outlook in outlooks if outlook._outcomes]
        stepper.run([work for work in works if stepper.has_room(work.sequence)], interrupted)


def _likeliest(
    seat: DraftSession, position: int, logits: Logits, excluded: list[int]
) -> list[tuple[int, float]]:
    """The tokens that the verifier may put at a position, each with a rough chance."""
    row = np.asarray(logits)[: seat.vocab].copy()
    row[excluded] = -np.inf
    found = []
    left = 0.8  # the target often picks what the draft model thinks little of
    for _ in range(min(_ALTERNATIVES, len(row) - 1)):
        try:
            if seat.contract["rule"] == Rule.COUPLED:
                index = len(seat.output) + position
                token, confidence = sampling.draft_coupled(row, seat.profile, seat.key, index)
            else:
                token, confidence = sampling.draft_greedy(row)
        except sampling.BadLogits:
            break
        share = left * (0.3 + 0.6 * confidence)
        found.append((token, share))
        left -= share
        row[token] = -np.inf
    return found
