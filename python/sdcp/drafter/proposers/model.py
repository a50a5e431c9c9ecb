"""Drafts from a small model, the usual source."""

from collections import abc
from dataclasses import dataclass, field
from typing import Self

from sdcp._native.sampling import SuffixIndex
from sdcp.drafter.length import Forecast
from sdcp.drafter.proposers.base import Context, DraftingFailed, Proposals, Proposer, Setup
from sdcp.drafter.proposers.decoding import Decoder, PartialDraft
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.scheduler import Sequence
from sdcp.service.metrics import Reading


@dataclass(slots=True)
class _State:
    sequence: Sequence
    suffixes: SuffixIndex | None
    forecast: Forecast = field(default_factory=Forecast)
    work: PartialDraft | None = None  # this round's, once the model has been chosen for it


class ModelProposer(Proposer):
    """Keeps a sequence with KV for each session, and drafts for all that are chosen in a batch."""

    def __init__(self, runner: ModelRunner, setup: Setup) -> None:
        self.longest = runner.longest
        self.step_s = Decoder.step_s
        self._runner = runner
        self._setup = setup
        self._decoder = Decoder(runner, setup.random)
        self._states: dict[bytes, _State] = {}

    @classmethod
    def create(cls, setup: Setup) -> Self | None:
        return None if setup.runner is None else cls(setup.runner, setup)

    def open(self, session: Context) -> None:
        scope = session.sampler.contract.get("scope")
        tokens = self._known(session.tokens)
        suffixes = SuffixIndex(tokens) if self._setup.options.suffix else None
        sequence = self._runner.open(tokens, scope)
        most_tokens = len(tokens) + session.sampler.contract["max_new"]
        sequence.describe(session.priority, min(most_tokens, self._runner.longest))
        self._states[session.id] = _State(sequence, suffixes)

    def commit(self, session: Context, tokens: list[int]) -> None:
        state = self._states[session.id]
        if state.work is not None:
            calibration = self._decoder.confidence[session.sampler.rule]
            calibration.learn(state.work.confidences, state.work.draft.tokens, tokens)
        state.forecast.learn(tokens)
        state.work = None
        state.sequence.commit(known := self._known(tokens))
        if state.suffixes is not None:
            state.suffixes.extend(known)
        if session.loaded_blocks:
            state.sequence.load(session.loaded_blocks)

    def estimate(self, session: Context, verify_s: abc.Sequence[float]) -> float:
        token_s, sampler = self.step_s, session.sampler
        if sampler.sends_dense_rows and (mbps := self._setup.cache_mbps()):
            token_s += 32 * (sampler.vocab or self._runner.vocab) / (mbps * 1e6)
        return self._states[session.id].forecast.plan_round(token_s, verify_s).gain

    def propose(self, sessions: abc.Sequence[Context]) -> Proposals:
        works = {session: self._work(session) for session in sessions}
        self._decoder.run(list(works.values()))
        self.step_s = self._decoder.step_s
        waiting = False
        for session, work in works.items():
            if work.draft.tokens:
                forced = [confidence is None for confidence in work.confidences]
                self._states[session.id].forecast.proposed(work.draft.tokens, forced)
                yield session, work.draft
            elif work.error is not None:
                yield session, DraftingFailed(f"the draft model failed: {work.error!r}")
            elif work.stuck:
                yield session, None
            else:  # its prefix is still being scored
                waiting = True
        if waiting:
            self._setup.wake()

    def park(self, session: bytes) -> None:
        self._states[session].sequence.park()

    def close(self, session: bytes) -> None:
        self._runner.close(self._states.pop(session).sequence)

    def readings(self) -> list[Reading]:
        return self._runner.readings()

    def _work(self, session: Context) -> PartialDraft:
        state = self._states[session.id]
        if state.work is None:
            plan = state.forecast.plan
            state.work = PartialDraft(session.sampler, state.sequence, plan, state.suffixes)
        return state.work

    def _known(self, tokens: list[int]) -> list[int]:
        """Replaces ids that a target with wider logits can commit, and this model lacks."""
        vocab = self._runner.vocab
        return [token if token < vocab else 0 for token in tokens]
