"""The interface on which a verifier scores rounds. It lies above `Scorer`, and owns batching."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from sdcp.engine.base import EngineLost, Logits
from sdcp.runner.scheduler import Sequence, Wants
from sdcp.runner.thread import EngineThread
from sdcp.service.metrics import Reading

T = TypeVar("T")


class Loss(NamedTuple):
    """The end of an engine during a pass, and the sequence that may have caused it."""

    error: EngineLost
    suspect: Sequence | None = None
    is_proven: bool = False


class Pass(NamedTuple, Generic[T]):
    """What came of one forward pass. A want without a result has to be made again."""

    results: dict[Sequence, T]
    tokens: int  # in its jobs
    seconds: float
    starved: list[Sequence]  # left out because no KV could be found for them
    culprit: tuple[Sequence, Exception] | None = None  # the pass failed, with this one alone in it
    loss: Loss | None = None  # there will be no further pass
    long_prefill: int = 0  # its tokens of a prompt that will need many more passes
    steps: int = 1  # of decoding, one after another

    @property
    def step_cost(self) -> tuple[int, float]:
        """The tokens and seconds of one of its steps."""
        return math.ceil(self.tokens / self.steps), self.seconds / self.steps


def engine_readings(
    used_blocks: int, blocks: int, preemptions: int, forward_s: float, positions: int
) -> list[Reading]:
    """The metrics that every runner has."""
    return [
        Reading("kv_blocks_used", "KV blocks that sessions hold.", used_blocks),
        Reading("kv_blocks", "KV blocks in the budget.", blocks),
        Reading("kv_preemptions", "Times that a session lost its KV.", preemptions),
        Reading("forward_seconds", "Time spent in forward passes.", forward_s),
        Reading("computed_positions", "Positions scored, repeats too.", positions),
    ]


class Runner(Protocol):
    """Runs a model for many sequences. Its methods are called on the event loop."""

    vocab: int  # the width of a row of logits
    longest: int  # the most tokens that a sequence may hold

    def readings(self) -> list[Reading]:
        """Its metrics."""

    async def warm_up(self) -> list[tuple[int, float]]:
        """Runs a few passes before any sequence is open. Returns the tokens and seconds of each."""

    def open(self, tokens: list[int], scope: bytes | None) -> Sequence:
        """A sequence that shares KV within `scope`. It holds nothing until its first step."""

    async def step(
        self, rounds: Wants, judge: Callable[[Sequence], Callable[[Logits], T]]
    ) -> Pass[T] | None:
        """Runs one pass for as many of `rounds` as fit, or returns None if there is nothing to do.

        `judge(sequence)` is called when a sequence enters the pass. The function that it returns
        gets the logits on the engine's thread, and must not raise. Steps never overlap.
        Only sdcp's own runners are given a sequence that has `scoring`.
        """

    def close(self, sequence: Sequence) -> None:
        """Frees a sequence's KV with the next step. It may be called during a step."""


@runtime_checkable
class SelfScheduling(Protocol):
    """An engine that batches and keeps KV by itself, and so takes the place of `ModelRunner`."""

    def runner(self, thread: EngineThread) -> Runner: ...
