"""One assignment's state machine at its drafter (section 6.2). No I/O and no clock.

Only this class assigns to its fields. Each `on_` method takes an event and returns the one effect
that the driver must perform next.
"""

from enum import Enum, auto
from typing import NamedTuple

from sdcp._native import wire
from sdcp.protocol.codes import Action, Feature, Rule, known_action
from sdcp.protocol.contract import first_cap
from sdcp.protocol.messages import Assignment, Sampling, SessionState, Verdict
from sdcp.protocol.problems import Kind, Problem
from sdcp.sampling.draft import Draft

_ATTEMPTS = 40
_RESYNCS_IN_A_ROW = 8


class Diverged(Exception):
    """A peer reported output that contradicts what is known. The driver passes it to `on_error`."""


class Phase(Enum):
    """What a session is waiting for."""

    DRAFTING = auto()
    PROPOSING = auto()  # a verdict; there is never more than one proposal out
    RESYNCING = auto()  # the committed tokens that it has missed
    ENDED = auto()


class MakeDraft(NamedTuple):
    """Draft at most `limit` tokens, then call `on_draft`."""

    committed: tuple[int, ...]  # the output since this assignment's last `MakeDraft`
    limit: int
    sampling: Sampling
    last_trip: tuple[int, float] | None  # the last proposal's length, and seconds to its verdict


class Send(NamedTuple):
    """Propose a draft, then call `on_verdict` or `on_refused`."""

    draft: Draft


class Resend(NamedTuple):
    """Pause, and send the same proposal again: drawing new tokens would bias rule 2."""


class ReadOutput(NamedTuple):
    """Read these positions of the verifier's output, then call `on_output`."""

    start: int
    end: int


class End(NamedTuple):
    """Drop the assignment. If the session `may_return`, its KV is worth keeping for a while."""

    may_return: bool
    error: Exception | None = None


Effect = MakeDraft | Send | Resend | ReadOutput | End


class DraftSession:
    """The committed output as a drafter last learnt it, and the proposal that it has out."""

    def __init__(
        self,
        assignment: Assignment,
        verifier: str,
        prompt: list[int],
        output: list[int],
        vocab: int | None,
    ) -> None:
        self.id = assignment["session"]
        self.epoch = assignment["epoch"]
        self.seq = assignment.get("x_seq")
        self.contract = contract = assignment["contract"]
        self.verifier = verifier
        self.may_batch = Feature.BATCH in assignment.get("x_features", ())
        self.is_predicted = bool(assignment.get("x_prediction"))
        self.start_digest = self.digest = wire.chain_start(wire.contract_digest(contract), prompt)
        self.round = _checked_round(assignment["round"])
        self.committed = 0
        self.phase = Phase.DRAFTING
        self._vocab = vocab or 2**32  # of the target, if known
        self._m_cap = first_cap(contract, assignment["m_init"])
        self._sampling = assignment.get("sampling", contract.get("sampling", {}))
        self._fresh: list[int] = []  # committed since the last draft was asked for
        self._draft = Draft()
        self._reported: SessionState | None = None  # while RESYNCING
        self._attempts = self._resyncs = 0
        self._timed = False  # the first verdict also waits for the verifier's prefill
        self._extend(output, assignment["digest"])

    @property
    def limit(self) -> int:
        """The longest useful proposal: the verifier adds a token of its own."""
        return max(1, min(self._m_cap, self.contract["max_new"] - self.committed - 1))

    def is_replaced_by(self, assignment: Assignment) -> bool:
        """False for a repeat; raises Problem for an older one. With no `x_seq` the last wins."""
        epoch, seq = assignment["epoch"], assignment.get("x_seq")
        if epoch < self.epoch:
            raise Problem(Kind.STALE_EPOCH, f"the session is at epoch {self.epoch}")
        if epoch > self.epoch or seq is None or self.seq is None:
            return True
        if seq < self.seq:
            raise Problem(409, "a later assignment has replaced this one")
        return seq > self.seq

    def on_start(self) -> Effect:
        return self._next_draft(None)

    def on_draft(self, draft: Draft) -> Effect:
        self.phase, self._draft, self._attempts = Phase.PROPOSING, draft, 0
        return Send(draft)

    def on_verdict(self, verdict: Verdict, seconds: float) -> Effect:
        """Goes on from `emitted` alone: a replayed verdict may have judged other tokens."""
        self._extend(verdict["emitted"], verdict["digest"])
        self.round = _checked_round(verdict["round"])
        self._m_cap = first_cap(self.contract, verdict["m_cap"])
        self._sampling = verdict.get("x_sampling", self._sampling)
        trip = (len(self._draft.tokens), seconds) if self._timed else None
        self._resyncs, self._timed = 0, True
        action = known_action(verdict["action"])
        if action in (Action.CONTINUE, Action.REDUCE):
            return self._next_draft(trip)
        self.phase = Phase.ENDED
        return End(may_return=action < Action.FINISH)

    def on_refused(self, problem: Problem) -> Effect:
        """Takes a refusal (section 7). No answer at all counts as status 503."""
        self._attempts += 1
        refused = len(self._draft.tokens)
        if problem.kind == Kind.LIMIT and refused > 1:
            # A draft's length depends on its tokens, so under rule 2 it is cut at the true cap.
            guess = refused - 1 if self.contract["rule"] == Rule.SPECULATIVE else 1
            self._m_cap = max(1, min(problem.m_cap or guess, refused - 1))
            self._draft = self._draft.cut(self._m_cap)
            return Send(self._draft)
        if problem.kind == Kind.STALE_BASE and problem.state and self._resyncs < _RESYNCS_IN_A_ROW:
            if problem.state["committed"] < self.committed:
                raise Diverged("the verifier has fewer tokens than it had committed")
            self.phase, self._reported = Phase.RESYNCING, problem.state
            self._resyncs += 1
            return ReadOutput(self.committed, problem.state["committed"])
        if (problem.retryable or problem.kind == Kind.Q_UNAVAILABLE) and self._attempts < _ATTEMPTS:
            return Resend()
        return self.on_error(problem)

    def on_output(self, missing: list[int]) -> Effect:
        state, self._reported = self._reported, None
        assert state is not None
        self._extend(missing, state["digest"])
        # A verifier may leave the round out; then one round is the best guess for the gap.
        guess = self.round + bool(missing)
        self.round = _checked_round(state["round"] if state["epoch"] else guess)
        return self._next_draft(None)

    def on_error(self, error: Exception) -> End:
        """Gives up this assignment only. The verifier then asks the router for a drafter."""
        self.phase = Phase.ENDED
        moved = isinstance(error, Problem) and error.kind in (Kind.NOT_ASSIGNED, Kind.STALE_EPOCH)
        return End(moved, error)

    def _next_draft(self, last_trip: tuple[int, float] | None) -> MakeDraft:
        fresh, self._fresh, self.phase = self._fresh, [], Phase.DRAFTING
        return MakeDraft(tuple(fresh), self.limit, self._sampling, last_trip)

    def _extend(self, tokens: list[int], digest: bytes) -> None:
        if max(tokens, default=0) >= self._vocab:
            raise Diverged(f"the committed token {max(tokens)} is outside the vocabulary")
        if wire.chain_extend(self.digest, tokens) != digest:
            raise Diverged("the committed tokens do not match their digest")
        self._fresh += tokens
        self.committed += len(tokens)
        self.digest = digest


def _checked_round(number: int) -> int:
    """Refuses a round that could not be encoded, since it would spoil a batch of proposals."""
    if not 0 <= number < 2**32:
        raise Diverged(f"round {number} is out of range")
    return number
