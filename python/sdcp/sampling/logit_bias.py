"""`logit_bias`: a fixed amount added to the logits of chosen tokens."""

from collections.abc import Sequence

import numpy as np

from sdcp.protocol.messages import Options
from sdcp.sampling.base import LogitsProcessor, Row


class LogitBias(LogitsProcessor):
    """Adds each of `bias_milli`, in thousandths, to its token in `bias_tokens`."""

    OPTIONS = ("bias_tokens", "bias_milli")

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._tokens = np.array(options["bias_tokens"], np.int64)
        self._bias = np.array(options["bias_milli"], np.float32) / 1000

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        inside = self._tokens < len(row)
        row[self._tokens[inside]] += self._bias[inside]
