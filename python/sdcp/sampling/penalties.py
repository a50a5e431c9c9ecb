"""`repetition_penalty`, `presence_penalty` and `frequency_penalty`."""

from collections.abc import Sequence

import numpy as np

from sdcp.protocol.messages import Options
from sdcp.sampling.base import LogitsProcessor, Row


class RepetitionPenalty(LogitsProcessor):
    """Scales the logits of tokens that the prompt or the output has used; above 1, downwards."""

    OPTIONS = ("repetition_milli",)

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._penalty = options["repetition_milli"] / 1000
        self._used = np.unique(np.array(prompt, np.int64))  # and then the output
        self._counted = 0

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        if len(output) > self._counted:
            self._used = np.append(self._used, output[self._counted :])
            self._counted = len(output)
        used = np.append(self._used, np.array(tentative, np.int64))
        used = used[used < len(row)]
        logits = row[used]  # a token that is listed twice gets the same value twice
        row[used] = np.where(logits < 0, logits * self._penalty, logits / self._penalty)


class Penalties(LogitsProcessor):
    """Lowers the logits of tokens that the output has used: once, and again for each use."""

    OPTIONS = ("presence_milli", "frequency_milli")

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._presence = options.get("presence_milli", 0) / 1000
        self._frequency = options.get("frequency_milli", 0) / 1000
        # Arrays, so that a row costs no Python step for each token that the output has used.
        self._places: dict[int, int] = {}
        self._tokens = np.zeros(0, np.int64)
        self._times = np.zeros(0, np.float32)
        self._counted = 0

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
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
