"""Suffix matching, also known as prompt lookup: proposes what followed the same text before."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from sdcp._native.sampling import SuffixIndex
from sdcp.drafter.length import Calibration
from sdcp.drafter.proposers.base import Context, Proposals, Proposer, Setup
from sdcp.protocol.goodput import best_length

_MARGIN = 1.3  # to beat a model by: where the text repeats itself, it too does better than usual


@dataclass(slots=True)
class _State:
    index: SuffixIndex
    copied: Sequence[int] = ()  # the last round's continuation, whether proposed or not
    match_length: int = 0
    draft: Sequence[int] = ()


class SuffixProposer(Proposer):
    """Costs next to nothing, and learns how often a match of each length is right."""

    def __init__(self) -> None:
        self._states: dict[bytes, _State] = {}
        self._by_rule: dict[int, Calibration] = defaultdict(Calibration.of_match_length)

    @classmethod
    def create(cls, setup: Setup) -> Self | None:
        source = setup.source
        alone = source.scorer is None and source.server is None
        return cls() if source.propose is None and (setup.options.suffix or alone) else None

    def open(self, session: Context) -> None:
        self._states[session.id] = _State(SuffixIndex(session.tokens))

    def commit(self, session: Context, tokens: list[int]) -> None:
        state = self._states[session.id]
        lengths = range(state.match_length, state.match_length + len(state.copied))
        self._by_rule[session.sampler.rule].learn(lengths, state.copied, tokens)
        state.index.extend(tokens)

    def estimate(self, session: Context, verify_s: Sequence[float]) -> float:
        state, matches = self._states[session.id], self._by_rule[session.sampler.rule]
        state.copied, state.match_length = state.index.continuation(session.sampler.limit)
        chances = [matches.chance(state.match_length + i) for i in range(len(state.copied))]
        tokens, chances = session.sampler.conform(state.copied, chances)
        length, rate = best_length(chances or [0.0], verify_s)
        state.draft = tokens[:length] or session.tokens[-1:]
        return (rate - 1 / verify_s[0]) / _MARGIN

    def propose(self, sessions: Sequence[Context]) -> Proposals:
        for session in sessions:
            yield session, session.sampler.certain(self._states[session.id].draft)

    def close(self, session: bytes) -> None:
        del self._states[session]
