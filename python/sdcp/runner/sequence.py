"""A session's tokens as an engine's scheduler sees them. No tensors."""

import math
from collections import abc

from sdcp.engine.base import Coupling
from sdcp.protocol.codes import TENANT_BYTES
from sdcp.runner.prefix_cache import Block, Chain
from sdcp.sampling.prompt_scores import PromptScoring

URGENT = -math.inf  # a priority that no request can have
CATCH_UP_TOKENS = 8  # this much unscored text rides along without waiting behind prefills


def common_prefix(a: abc.Sequence[int], b: abc.Sequence[int]) -> int:
    length = 0
    for x, y in zip(a, b, strict=False):
        if x != y:
            break
        length += 1
    return length


class Sequence:
    """One session's tokens in an engine: committed ones, a draft, and how many have valid KV."""

    def __init__(
        self, number: int, tokens: list[int], chain: Chain | None, scope: bytes | None = None
    ) -> None:
        self.number = number
        self.tokens = tokens
        self.first_length = self.most_tokens = len(tokens)
        self.scope = scope  # within which KV is shared
        self.tenant = scope and scope[:TENANT_BYTES]  # whose share of the engine it uses
        self.scoring: PromptScoring | None = None  # while its prompt's rows are wanted
        self.adapter: bytes | None = None
        self.coupling: Coupling | None = None  # for an engine that applies rule 192 itself
        self.head_draft: list[int] = []  # what the engine's head expects after the latest round
        self.priority: float = 0  # the lower goes first, within its tenant
        self.admitted = False  # it has blocks of its own
        self.draft: list[int] = []
        self.cached = 0
        self.parked = False  # kept in case it is wanted again; the first to lose its KV
        self.closed = False
        self.blocks = 0  # reserved for it, the shared ones included
        self.chain = chain  # None if it shares nothing
        self.shared: list[Block] = []
        self.offered = 0  # leading blocks that have been considered for sharing
        self.loaded_blocks: dict[bytes, memoryview] = {}  # by digest
        self.reused = 0  # positions that it did not have to compute

    def describe(self, priority: float, most_tokens: int) -> None:
        """Says how urgent it is, and the length past which it will not grow."""
        self.priority, self.most_tokens = priority, most_tokens

    def use_adapter(self, adapter: bytes) -> None:
        """Gives a new sequence a LoRA adapter. It shares KV only with others that have it too."""
        self.adapter = adapter
        self.chain = self.chain and self.chain.with_adapter(adapter)

    def load(self, blocks: dict[bytes, memoryview]) -> None:
        """Offers blocks of KV from the cache, for the scheduler to use in place of a prefill."""
        self.loaded_blocks = blocks

    def commit(self, tokens: list[int]) -> None:
        """Appends committed tokens. KV survives as far as they agree with the draft."""
        if tokens[: len(self.draft)] != self.draft:
            self.set_draft(tokens)
        self.tokens += tokens
        self.draft, self.parked = [], False

    def commit_drafted(self, count: int) -> None:
        """Commits the draft's first tokens, and keeps the others."""
        self.tokens += self.draft[:count]
        self.draft = self.draft[count:]

    def park(self) -> None:
        self.parked = True

    def extend_draft(self, token: int) -> None:
        self.draft.append(token)

    def begin_steps(self, steps: int) -> None:
        """Adds a placeholder to the draft for each step but the last, so that it gets KV.

        An engine that `Drafts` scores its own picks in their place.
        """
        self.set_draft(self.draft + [0] * (steps - 1))

    def end_steps(self, steps: int, picked: list[int], kept: int) -> None:
        """Replaces the placeholders with the first `kept` picks, if the engine made any."""
        known = self.draft[: len(self.draft) + 1 - steps]
        if picked:
            self.draft = known + picked[:-1]  # what the KV was computed from
        self.set_draft(known + picked[:kept])

    def set_draft(self, draft: list[int]) -> None:
        if self.cached > len(self.tokens):
            self.cached = min(self.cached, len(self.tokens) + common_prefix(self.draft, draft))
        self.draft = draft

    @property
    def prefilled(self) -> bool:
        """Whether only the last committed token lacks KV; it is scored with the next round."""
        return self.cached >= len(self.tokens) - 1

    @property
    def backlog(self) -> int:
        return len(self.tokens) - 1 - self.cached

    @property
    def needs_prefill(self) -> bool:
        return len(self.tokens) - 1 - self.cached > CATCH_UP_TOKENS

    @property
    def is_running(self) -> bool:
        return self.admitted and not self.parked
