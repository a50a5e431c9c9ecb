"""Step 7 of section 6.3: from a round's logits to the tokens that it emits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdcp._native import sampling
from sdcp.protocol.codes import Rule
from sdcp.protocol.contract import profile_of
from sdcp.protocol.messages import Contract, Options, Sampling
from sdcp.protocol.penalties import Penalties


class Outcome(NamedTuple):
    accepted: int
    emitted: list[int]
    logprobs: list[bytes] | None


class Judge:
    """Applies one session's rule. It runs on the engine's thread, one round at a time."""

    def __init__(
        self, session: bytes, contract: Contract, prompt: Sequence[int], options: Options
    ) -> None:
        self._session = session
        self._rule = contract["rule"]
        self._max_new = contract["max_new"]
        self._stop = frozenset(contract["stop"])
        self._penalties = Penalties.of(options)
        self._top_logprobs = options.get("logprobs")
        self._key = b""
        if self._rule == Rule.COUPLED:
            self._key = sampling.coupled_key(contract["sampling"]["seed"], prompt)

    def judge(
        self,
        logits: NDArray[np.float32],
        output: Sequence[int],
        round_number: int,
        proposed: list[int],
        rows: sampling.DraftRows | None,
        profile: Sampling,
    ) -> Outcome:
        """Raises BadLogits. `logits` lacks the rows that lie beyond max_new."""
        missing = len(proposed) + 1 - len(logits)
        if missing:  # whatever is decided from these stand-ins is cut off below
            logits = np.concatenate([logits, np.repeat(logits[-1:], missing, axis=0)])
        raw = logits
        if self._penalties is not None:
            logits = logits if self._top_logprobs is None else logits.copy()
            for position, row in enumerate(logits):
                self._penalties.apply(row, output, proposed[:position])

        if self._rule == Rule.GREEDY:
            accepted, extra = sampling.greedy_round(logits, proposed)
        elif self._rule == Rule.COUPLED:
            accepted, extra = sampling.coupled_round(
                logits, proposed, profile_of(profile), self._key, len(output)
            )
        else:
            if "seed" in profile:
                draws = sampling.Draws.seeded(profile["seed"], self._session, round_number)
            else:
                draws = sampling.Draws.secure()
            accepted, extra = sampling.speculative_round(logits, rows, profile_of(profile), draws)

        emitted = [*proposed[:accepted], extra][: self._max_new - len(output)]
        if not self._stop.isdisjoint(emitted):
            emitted = emitted[: 1 + [token in self._stop for token in emitted].index(True)]
        logprobs = None
        if self._top_logprobs is not None:
            top = self._top_logprobs
            logprobs = [sampling.logprobs(raw[i], token, top) for i, token in enumerate(emitted)]
        return Outcome(min(accepted, len(emitted)), emitted, logprobs)
