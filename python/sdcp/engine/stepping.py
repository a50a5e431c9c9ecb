"""What a verifier asks of an engine that has a scheduler and a prefix cache of its own."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

from sdcp.engine.base import Logits

# Takes a sequence's number and its round's logits, and gives the tokens that the round emits.
# With none, the engine forgets the sequence.
Decide = Callable[[int, Logits], list[int]]


class Stepped(NamedTuple):
    """What one step did. Sequences go by their numbers."""

    tokens: int
    seconds: float  # without those in `Decide`
    prefilled: dict[int, int]  # how many positions of each the prefix cache had
    dropped: list[int]  # forgotten, and to be opened again when they are next wanted
    preemptions: int
    head_drafts: dict[int, list[int]]  # what a prediction head expects after each round
    used_blocks: int


@runtime_checkable
class Stepper(Protocol):
    """Runs a step at a time, and has each round decided in the middle of it.

    Calls never overlap. After one has raised, the engine is of no more use.
    """

    vocab: int
    context: int  # the most tokens that a sequence may hold
    blocks: int  # of KV
    max_sequences: int
    max_draft: int
    step_tokens: int  # the most that one step computes

    def open(
        self, number: int, tokens: list[int], scope: bytes | None, adapter: bytes | None
    ) -> None:
        """Queues the prefill of all tokens but the last. KV is shared only within a `scope`.

        A sequence of one token needs no prefill, and is opened just before its first round.
        """

    def release(self, number: int) -> None:
        """Forgets a sequence, if it is known."""

    def step(self, drafts: Mapping[int, list[int]], decide: Decide) -> Stepped:
        """Scores as many of these prefilled sequences' rounds as fit, in order, and prefills.

        A round has a row for its last committed token and each of its draft. One that is not
        decided in this step must be offered again, unchanged.
        """


@runtime_checkable
class PromptRows(Protocol):
    """What a `Stepper` may also offer, so that its verifier can give a prompt's logprobs."""

    def open_with_rows(
        self,
        number: int,
        tokens: list[int],
        scope: bytes | None,
        adapter: bytes | None,
        positions: range,
        take: Callable[[Logits], None],
    ) -> None:
        """As `open`, but the prefill gives `take` the rows of these positions, a few at a time."""
