"""From the logits of a prompt's positions to the logprobs and ranks of its tokens."""

from collections.abc import Sequence

import numpy as np

from sdcp._native import sampling
from sdcp.engine.base import Logits

_ROWS_AT_ONCE = 64  # that leave a device together


class PromptScoring:
    """Scores each token of a prompt after the first, as its prefill goes along.

    The row of position i gives the score of token i + 1. No row is kept.
    """

    def __init__(self, prompt: Sequence[int], top: int) -> None:
        self._tokens = prompt[1:]
        self._top = top
        self.logprobs: list[bytes] = []
        self.ranks: list[int] = []
        self.error: sampling.BadLogits | None = None

    @property
    def wanted(self) -> range:
        """The positions whose rows are still to come."""
        return range(len(self.ranks), len(self._tokens))

    def take(self, logits: Logits) -> None:
        """Takes the next rows, on the engine's thread. An unusable one sets `error`."""
        for at in range(0, len(logits), _ROWS_AT_ONCE):
            if self.error is not None:
                return
            rows, first = np.asarray(logits[at : at + _ROWS_AT_ONCE]), len(self.ranks)
            tokens = self._tokens[first : first + len(rows)]
            try:
                logprobs, ranks = sampling.ranked_logprobs(rows, tokens, self._top)
            except sampling.BadLogits as error:
                self.error = error.with_traceback(None)  # whose frames would keep the rows
            else:
                self.logprobs += logprobs
                self.ranks += ranks
