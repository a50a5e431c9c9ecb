"""Penalties and logit bias (`x_options`), applied to logits ahead of the sampling profile."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sdcp.protocol.messages import Options


class Penalties:
    """A function of the output so far and nothing else, so every rule stays exact under it."""

    def __init__(self, options: Options) -> None:
        self._presence = options.get("presence_milli", 0) / 1000
        self._frequency = options.get("frequency_milli", 0) / 1000
        self._bias_tokens = np.array(options.get("bias_tokens", []), dtype=np.int64)
        self._bias = np.array(options.get("bias_milli", []), dtype=np.float32) / 1000
        self._counts: Counter[int] = Counter()
        self._counted = 0

    @classmethod
    def of(cls, options: Options) -> "Penalties | None":
        wanted = ("presence_milli", "frequency_milli", "bias_tokens")
        return cls(options) if any(options.get(key) for key in wanted) else None

    def apply(
        self, row: NDArray[np.float32], output: Sequence[int], tentative: Sequence[int]
    ) -> None:
        """Changes the logits that follow `output` and then `tentative`. `output` only grows."""
        inside = self._bias_tokens < len(row)
        row[self._bias_tokens[inside]] += self._bias[inside]
        if not (self._presence or self._frequency):
            return
        self._counts.update(output[self._counted :])
        self._counted = len(output)
        counts = self._counts.copy()
        counts.update(tentative)
        tokens = np.fromiter(counts.keys(), np.int64, len(counts))
        times = np.fromiter(counts.values(), np.float32, len(counts))
        inside = tokens < len(row)
        row[tokens[inside]] -= self._presence + self._frequency * times[inside]
