"""Tells an engine that is broken from a session that it cannot score."""

from collections.abc import Callable

import numpy as np

from sdcp.engine.base import Logits
from sdcp.errors import one_line
from sdcp.runner.base import Runner
from sdcp.runner.sequence import URGENT

_TRIES = 2  # the first may fail in work that an earlier pass left behind
_AGAIN_S = 1.0


class SelfCheck:
    """Scores one token that belongs to no session. Call `run` only between a role's passes."""

    def __init__(self, runner: Runner, now: Callable[[], float]) -> None:
        self.failure: str | None = None
        self._runner = runner
        self._now = now
        self._ran_at = now()

    @property
    def is_due(self) -> bool:
        """Whether a broken engine should be tried again."""
        return self.failure is not None and self._now() >= self._ran_at + _AGAIN_S

    async def run(self) -> None:
        """Sets `failure`. Raises EngineLost."""
        sequence = self._runner.open([0], None)
        sequence.describe(URGENT, 1)
        failure = self.failure
        try:
            for _ in range(_TRIES):
                if (done := await self._runner.step({sequence: 1}, lambda _: _is_sound)) is None:
                    break
                if done.loss is not None:
                    raise done.loss.error
                if sequence in done.results:
                    failure = None if done.results[sequence] else "its logits are not numbers"
                    break
                if done.culprit is not None:
                    error = done.culprit[1]
                    failure = f"every pass raises {type(error).__name__}: {one_line(error)}"
        finally:
            self._runner.close(sequence)
        self.failure, self._ran_at = failure, self._now()


def _is_sound(logits: Logits) -> bool:
    return bool(np.isfinite(np.asarray(logits).max()))
