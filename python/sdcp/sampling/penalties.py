"""Penalties and logit bias (`x_options`), applied to logits ahead of the sampling profile."""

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
        # Arrays, so that a row costs no Python step for each token that the output has used.
        self._places: dict[int, int] = {}
        self._tokens = np.zeros(0, np.int64)
        self._times = np.zeros(0, np.float32)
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
        for token in output[self._counted :]:
            place = self._place(token)
            self._times[place] += 1
        self._counted = len(output)
        places = [self._place(token) for token in tentative]
        tokens, times = self._tokens[: len(self._places)], self._times[: len(self._places)].copy()
        for place in places:
            times[place] += 1
        used = (tokens < len(row)) & (times > 0)
        row[tokens[used]] -= self._presence + self._frequency * times[used]

    def _place(self, token: int) -> int:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, place + 64))
            self._times = np.pad(self._times, (0, place + 64))
        self._tokens[place] = token
        return place
