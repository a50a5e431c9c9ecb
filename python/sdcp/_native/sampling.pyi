"""The sampling profile, the acceptance rules and the drafter's side of each.

A round takes `logits` of shape [M + 1, V] and the M proposed tokens, and returns how many it
accepts and the additional token. M may be 0, which is self-decoding.

A draft function takes one row of the draft model's logits and returns the token with its
`confidence`: the draft model's probability for it, which the drafter calibrates into a chance of
acceptance.
"""

from collections.abc import Sequence
from typing import final

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "BadLogits",
    "BadRows",
    "DraftRows",
    "Draws",
    "Profile",
    "SuffixIndex",
    "coupled_key",
    "coupled_round",
    "draft_coupled",
    "draft_dense",
    "draft_greedy",
    "draft_sparse",
    "greedy_round",
    "logprobs",
    "ranked_logprobs",
    "speculative_round",
]

class BadRows(ValueError):
    """Draft rows that are not probability distributions, or that give a proposed token no mass."""

class BadLogits(ValueError):
    """Logits with a NaN, a +inf or no finite value."""

@final
class Profile:
    """Sampling parameters, applied in order: temperature, top-k, top-p (section 4.1), min-p."""

    def __new__(
        cls,
        temperature_milli: int = 1000,
        top_k: int = 0,
        top_p_milli: int = 1000,
        min_p_micro: int = 0,
    ) -> Profile: ...

@final
class Draws:
    """The verifier's uniforms for one round of rule 2 (section 6.4). Positions count from 1."""

    @staticmethod
    def seeded(seed: int, session: bytes, round: int) -> Draws: ...
    @staticmethod
    def secure() -> Draws: ...
    def uniform(self, position: int, purpose: int) -> float: ...

@final
class DraftRows:
    """The q rows of a proposal, with its tokens. The constructors make every check of step 5."""

    @staticmethod
    def mapped(path: str, tokens: Sequence[int], vocab: int) -> DraftRows:
        """Maps a file of dense rows. Raises OSError if it cannot."""
    @staticmethod
    def dense(data: bytes, tokens: Sequence[int], vocab: int) -> DraftRows: ...
    @staticmethod
    def sparse(data: bytes, tokens: Sequence[int], vocab: int) -> DraftRows:
        """Reads sparse rows: a uint32 count, that many rising uint32 ids, their binary32 values.

        All are little-endian.
        """

def greedy_round(logits: NDArray[np.float32], tokens: Sequence[int]) -> tuple[int, int]:
    """Verifies a proposal greedily (rule 1)."""

def speculative_round(
    logits: NDArray[np.float32], rows: DraftRows | None, profile: Profile, draws: Draws
) -> tuple[int, int]:
    """Verifies a proposal by rejection sampling (rule 2). `rows` is None for M = 0."""

def coupled_key(seed: int, prompt: Sequence[int]) -> bytes:
    """The key of rule 192's noise."""

def coupled_round(
    logits: NDArray[np.float32], tokens: Sequence[int], profile: Profile, key: bytes, index: int
) -> tuple[int, int]:
    """Verifies by noise shared with the drafter (rule 192), after `index` tokens of output."""

def draft_greedy(logits: NDArray[np.float32]) -> tuple[int, float]: ...
def draft_coupled(
    logits: NDArray[np.float32], profile: Profile, key: bytes, index: int
) -> tuple[int, float]: ...
def draft_dense(
    logits: NDArray[np.float32], profile: Profile, uniform: float, row: NDArray[np.float32]
) -> tuple[int, float]:
    """Writes q to `row` and samples from those very values.

    Logits beyond the row's width are masked, and a wider row ends in zeros.
    """

def draft_sparse(
    logits: NDArray[np.float32], profile: Profile, uniform: float, top: int
) -> tuple[int, float, bytes]:
    """Cuts q to its `top` likeliest tokens, samples from that, and returns the sparse row too."""

def logprobs(logits: NDArray[np.float32], token: int, top: int) -> bytes:
    """Pairs of little-endian uint32 id and binary32 log-softmax: `token`, then the `top` best.

    Masked tokens are not among the best, so there may be fewer.
    """

def ranked_logprobs(
    logits: NDArray[np.float32], tokens: Sequence[int], top: int
) -> tuple[list[bytes], list[int]]:
    """For each row and its token, `logprobs` and the rank: from 1, the lower id first in a tie."""

@final
class SuffixIndex:
    """Finds where the end of a growing token sequence occurred before."""

    def __new__(cls, tokens: Sequence[int]) -> SuffixIndex: ...
    def extend(self, tokens: Sequence[int]) -> None: ...
    def continuation(self, limit: int, draft: Sequence[int] = ...) -> tuple[list[int], int]:
        """Up to `limit` tokens that followed the longest earlier match, and that match's length.

        The text is taken to go on with `draft`, whose own tokens are not searched.
        """
