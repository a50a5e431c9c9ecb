"""One assignment at its drafter: the committed prefix as last learnt. No I/O."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sdcp._native import sampling, wire
from sdcp.grammar.constraint import Constraint
from sdcp.protocol.codes import Feature, Rule
from sdcp.protocol.contract import first_cap, profile_of
from sdcp.protocol.messages import Assignment, SessionState, Verdict
from sdcp.sampling.penalties import Penalties


class Diverged(Exception):
    """What a peer says is committed cannot be."""


@dataclass(slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    dense_rows: list[NDArray[np.float32]] = field(default_factory=list)
    sparse_rows: list[bytes] = field(default_factory=list)

    def cut(self, length: int) -> "Draft":
        """Safe under rule 2 as long as the length does not depend on the tokens cut off."""
        return Draft(self.tokens[:length], self.dense_rows[:length], self.sparse_rows[:length])


@dataclass(slots=True)
class Errand:
    """A round in which a draft server could be asked."""

    call_s: list[float]  # the time of a call for i + 1 tokens
    insist: bool
    length: int = 0  # the selector's answer: how many to ask for


class DraftSession:
    def __init__(
        self,
        assignment: Assignment,
        verifier: str,
        prompt: list[int],
        vocab: int | None,
        sparse_top: int,
    ) -> None:
        self.id = assignment["session"]
        self.epoch = assignment["epoch"]
        self.seq = assignment.get("x_seq")
        self.contract = contract = assignment["contract"]
        self.verifier = verifier
        self.features = frozenset(assignment.get("x_features", ()))
        self.vocab = vocab  # of the target, if known
        self.sparse_top = sparse_top if Feature.SPARSE_ROWS in self.features else 0
        self.prompt = prompt
        self.output: list[int] = []
        self.start_digest = self.digest = wire.chain_start(wire.contract_digest(contract), prompt)
        self.round = _checked_round(assignment["round"])
        self.m_cap = first_cap(contract, assignment["m_init"])
        self._sampling = assignment.get("sampling", contract.get("sampling", {}))
        self.profile = profile_of(self._sampling)
        self.penalties = Penalties.of(assignment.get("x_options", {}))
        self.constraint: Constraint | None = None
        self.key = b""
        if contract["rule"] == Rule.COUPLED:
            self.key = sampling.coupled_key(contract["sampling"]["seed"], prompt)
        self.loaded_blocks: dict[bytes, memoryview] = {}  # stored KV, until the selector takes it
        self.errand: Errand | None = None
        self.served: list[int] = []  # what a draft server said, until the selector learns from it
        self.last_trip: tuple[int, float] | None = None  # M, and the seconds to its verdict

    @property
    def adjusts_logits(self) -> bool:
        return self.penalties is not None or self.constraint is not None

    @property
    def room(self) -> int:
        return self.contract["max_new"] - len(self.output)

    @property
    def limit(self) -> int:
        """The longest useful proposal: the verifier adds a token of its own."""
        return max(1, min(self.m_cap, self.room - 1))

    def extend(self, tokens: list[int], digest: bytes) -> None:
        if max(tokens, default=0) >= (self.vocab or 2**32):
            raise Diverged(f"the committed token {max(tokens)} is outside the vocabulary")
        if wire.chain_extend(self.digest, tokens) != digest:
            raise Diverged("the committed tokens do not match their digest")
        self.output += tokens
        self.digest = digest

    def take_verdict(self, verdict: Verdict) -> None:
        """Goes by `emitted` alone: a replayed verdict may have judged other tokens."""
        self.extend(verdict["emitted"], verdict["digest"])
        self.round = _checked_round(verdict["round"])
        self.m_cap = first_cap(self.contract, verdict["m_cap"])
        if verdict.get("x_sampling", self._sampling) != self._sampling:
            self._sampling = verdict["x_sampling"]
            self.profile = profile_of(self._sampling)

    def take_state(self, state: SessionState, missing: list[int]) -> None:
        self.extend(missing, state["digest"])
        # A verifier may leave the round out; then one round is the best guess for the gap.
        self.round = _checked_round(
            state["round"] if state["epoch"] else self.round + bool(missing)
        )


def _checked_round(number: int) -> int:
    """A proposal that cannot be encoded would spoil the batch that it travels in."""
    if not 0 <= number < 2**32:
        raise Diverged(f"round {number} is out of range")
    return number
