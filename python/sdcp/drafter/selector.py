"""Chooses a proposer for each round. It belongs to the engine's thread."""

from sdcp.drafter.proposers.base import Context, DraftingFailed, Proposer, Setup
from sdcp.drafter.proposers.function import FunctionProposer
from sdcp.drafter.proposers.model import ModelProposer
from sdcp.drafter.proposers.prediction import PredictionProposer
from sdcp.drafter.proposers.remote.proposer import RemoteProposer
from sdcp.drafter.proposers.suffix import SuffixProposer
from sdcp.drafter.session import MakeDraft
from sdcp.runner.costs import CostCurve
from sdcp.sampling.draft import Draft

# Of two with equal estimates, the earlier is chosen.
PROPOSERS: list[type[Proposer]] = [
    FunctionProposer,
    PredictionProposer,
    SuffixProposer,
    RemoteProposer,
    ModelProposer,
]

_UNMEASURED_VERIFY_STEPS = 12  # a verdict is guessed to take as long as this many draft steps
_VERIFIERS_TRACKED = 1024
_TRIP_MEMORY = 40


class ProposerSelector:
    """Keeps the proposers in step with each session, and asks the one that promises most."""

    def __init__(self, setup: Setup) -> None:
        self.proposers = tuple(filter(None, (kind.create(setup) for kind in PROPOSERS)))
        self._wake = setup.wake
        self._sessions: dict[bytes, Context] = {}
        self._candidates: dict[bytes, list[Proposer]] = {}  # for each unmet request, best first
        self._trips: dict[str, CostCurve] = {}  # from proposal to verdict, by verifier
        self._verify_s: dict[tuple[str, int], list[float]] = {}  # as estimated in this turn

    def open(self, session: Context, loaded_blocks: dict[bytes, memoryview]) -> None:
        """Takes an assignment. What is known of the session is kept if the text is the same."""
        known, session.loaded_blocks = self._sessions.get(session.id), loaded_blocks
        if known is not None and known.start_digest == session.start_digest:
            self._candidates.pop(session.id, None)
            self._sessions[session.id], session.tokens = session, known.tokens
            return
        self.close(session.id)
        self._sessions[session.id], session.tokens = session, list(session.prompt)
        for proposer in self.proposers:
            proposer.open(session)

    def request(self, session_id: bytes, request: MakeDraft) -> None:
        session = self._sessions[session_id]
        session.sampler.advance(request.committed, request.limit, request.sampling)
        known = len(session.tokens) - len(session.prompt)
        if known > len(session.sampler.output):  # an assignment has gone back in the output
            self.close(session_id)
            self.open(session, session.loaded_blocks)
            known = 0
        fresh = session.sampler.output[known:]
        session.tokens += fresh
        for proposer in self.proposers:
            proposer.commit(session, fresh)
        session.loaded_blocks = {}
        if request.last_trip is not None:
            self._time(session.verifier, *request.last_trip)
        key = (session.verifier, request.limit)
        verify_s = self._verify_s.get(key) or self._verify_s.setdefault(key, self._trip_s(*key))
        gains = {
            proposer: gain
            for proposer in self.proposers
            if len(session.tokens) < proposer.longest
            and (gain := proposer.estimate(session, verify_s)) is not None
        }
        self._candidates[session_id] = sorted(gains, key=gains.__getitem__, reverse=True)

    def propose(self) -> dict[bytes, Draft | DraftingFailed]:
        """The drafts that can be made in this turn. Other requests stay for the next."""
        self._verify_s.clear()
        results: dict[bytes, Draft | DraftingFailed] = {}
        chosen: dict[Proposer, list[Context]] = {proposer: [] for proposer in self.proposers}
        for session_id, candidates in self._candidates.items():
            session = self._sessions[session_id]
            if candidates:
                chosen[candidates[0]].append(session)
            else:  # a proposal cannot be empty
                results[session_id] = session.sampler.certain(session.tokens[-1:])
        for proposer, sessions in chosen.items():
            for session, result in proposer.propose(sessions):
                if result is None:
                    del self._candidates[session.id][0]
                    self._wake()
                else:
                    results[session.id] = result
        for session_id in results:
            del self._candidates[session_id]
        return results

    def park(self, session: bytes) -> None:
        self._candidates.pop(session, None)
        for proposer in self.proposers if session in self._sessions else ():
            proposer.park(session)

    def close(self, session: bytes) -> None:
        self._candidates.pop(session, None)
        for proposer in self.proposers if self._sessions.pop(session, None) else ():
            proposer.close(session)

    def _time(self, verifier: str, proposed: int, seconds: float) -> None:
        if verifier not in self._trips:
            if len(self._trips) >= _VERIFIERS_TRACKED:
                self._trips.clear()
            self._trips[verifier] = CostCurve(_TRIP_MEMORY)
        self._trips[verifier].observe(proposed + 1, seconds)

    def _trip_s(self, verifier: str, limit: int) -> list[float]:
        if trips := self._trips.get(verifier):
            return [trips.estimate(m + 1) for m in range(1, limit + 1)]
        step_s = max(proposer.step_s for proposer in self.proposers) or 1e-3
        return [_UNMEASURED_VERIFY_STEPS * step_s * (1 + 0.02 * m) for m in range(limit)]
