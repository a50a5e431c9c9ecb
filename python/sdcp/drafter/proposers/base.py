"""The interface of a source of drafts."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple, Self

from sdcp.drafter.options import DrafterOptions, Source
from sdcp.runner.model_runner import ModelRunner
from sdcp.sampling.draft import Draft, DraftSampler
from sdcp.service.metrics import Reading


class DraftingFailed(Exception):
    """This drafter cannot serve a session, and should give it up."""


class Setup(NamedTuple):
    """What a drafter offers its proposers."""

    source: Source
    options: DrafterOptions
    runner: ModelRunner | None  # of the draft model, if there is one
    now: Callable[[], float]
    random: Random
    cache_mbps: Callable[[], int | None]
    wake: Callable[[], object]  # asks for another turn; any thread may call it


@dataclass(eq=False)
class Context:
    """An assignment as proposers see it. Only the selector changes it."""

    id: bytes
    start_digest: bytes
    verifier: str
    prompt: list[int]
    sampler: DraftSampler  # has the contract, the output, and this round's `limit`
    priority: int = 0
    tokens: list[int] = field(default_factory=list)  # the prompt and the committed output
    loaded_blocks: dict[bytes, memoryview] = field(default_factory=dict)  # KV, in the first round
    prediction: Sequence[int] = ()  # what the client expects the output to resemble


Proposals = Iterator[tuple[Context, Draft | DraftingFailed | None]]


class Proposer:
    """A source of drafts for all of a drafter's sessions. It is called on the engine's thread.

    In each round every proposer gets `commit` and `estimate`, and the best one gets `propose`.
    State for a session is kept by `Context.id`, from `open` to `close`, across assignments.
    """

    longest: float = math.inf  # it is not asked once a session holds this many tokens
    step_s = 0.0  # what one token takes it, from which an untimed verifier's speed is guessed
    offers_rule_2 = True  # False if its tokens come from a party that the router has not vetted
    needs_prediction = False  # True if it drafts from `Context.prediction`, and from nothing else

    @classmethod
    def create(cls, setup: Setup) -> Self | None:
        """An instance, or None if this drafter has no use for one."""
        raise NotImplementedError

    def open(self, session: Context) -> None:
        """Begins a session. `session.tokens` is its prompt."""

    def commit(self, session: Context, tokens: list[int]) -> None:
        """Begins a round. `session.tokens` has just been extended by these, which may be none."""

    def estimate(self, session: Context, verify_s: Sequence[float]) -> float | None:
        """The tokens a second that its draft would gain over a wrong one, or None if it has none.

        `verify_s[i]` is the time to a verdict on i + 1 tokens, up to the round's limit.
        """
        raise NotImplementedError

    def propose(self, sessions: Sequence[Context]) -> Proposals:
        """Yields each session with its draft, or with None to let the next best proposer try.

        It is called in every turn, and must not wait for I/O. A session that it leaves out comes
        again in the next turn, which `Setup.wake` asks for. A draft is never empty.
        """
        raise NotImplementedError

    def park(self, session: bytes) -> None:
        """Notes that a session has left, and may come back."""

    def close(self, session: bytes) -> None:
        """Frees what it holds for a session."""

    def readings(self) -> list[Reading]:
        """Its metrics. This alone is called on the event loop."""
        return []
