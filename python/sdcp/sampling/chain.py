"""The chain of logits processors and restrictions, which verifying and drafting share."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from sdcp.grammar.constraint import Constraint
from sdcp.protocol.contract import NO_TOKEN_LEFT, OPTION_NAMES, feature_for
from sdcp.protocol.messages import Options
from sdcp.sampling.base import LogitsProcessor, Mask, Restriction, Row
from sdcp.sampling.logit_bias import LogitBias
from sdcp.sampling.penalties import Penalties, RepetitionPenalty
from sdcp.sampling.restrictions import AllowedTokens, BadWords, MinTokens
from sdcp.sampling.thinking import ThinkingBudget

# Each in the order in which they run.
PROCESSORS: list[type[LogitsProcessor]] = [
    LogitBias,
    RepetitionPenalty,
    Penalties,
]
# One gives way only to those before it, so those that never do come first.
RESTRICTIONS: list[type[Restriction]] = [
    AllowedTokens,
    BadWords,
    MinTokens,
]


class NoTokenLeft(Exception):
    """A restriction that does not give way forbids every token that could come next."""

    def __init__(self, restriction: Restriction) -> None:
        name = OPTION_NAMES.get(restriction.OPTIONS[0], restriction.OPTIONS[0])
        super().__init__(f"{name} {NO_TOKEN_LEFT}")


def option_features() -> list[str]:
    """The features by which a role advertises the options that it can apply."""
    options = [kind.OPTIONS for kind in PROCESSORS] + [kind.OPTIONS for kind in RESTRICTIONS]
    return sorted({"min_p_micro", *(feature_for(option) for each in options for option in each)})


class ProcessorChain:
    """What one session's options do to its logits. False if they do nothing.

    The processors run first, then the grammar, then the restrictions. `min_p_micro` comes after
    the profile, so the acceptance rule applies it. A thinking budget needs `spell`, which gives a
    token's bytes.
    """

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        grammar: Constraint | None = None,
        stop: Collection[int] = (),
        spell: Callable[[int], bytes] | None = None,
    ) -> None:
        self._processors = [
            kind(options, prompt) for kind in PROCESSORS if any(map(options.get, kind.OPTIONS))
        ]
        self._restrictions: list[Restriction] = [
            kind(options, prompt, stop)
            for kind in RESTRICTIONS
            if any(map(options.get, kind.OPTIONS))
        ]
        if "thinking" in options and spell is not None:
            self._restrictions.append(ThinkingBudget(options["thinking"], spell))
        self.grammar = grammar
        self.min_p_micro = options.get("min_p_micro", 0)

    def __bool__(self) -> bool:
        changes = self._processors or self._restrictions or self.min_p_micro
        return bool(changes) or self.grammar is not None

    @property
    def restricts(self) -> bool:
        return bool(self._restrictions)

    def drop_grammar(self) -> None:
        self.grammar = None

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        """Runs the processors on one row. The grammar and restrictions are left to the caller."""
        for processor in self._processors:
            processor.apply(row, output, tentative)

    def narrow(self, allowed: Mask, output: Sequence[int], tentative: Sequence[int]) -> Mask:
        """What the restrictions leave of these tokens, which stay as given. Raises NoTokenLeft."""
        for restriction in self._restrictions:
            narrower = allowed.copy()
            restriction.forbid(narrower, output, tentative)
            if narrower.any():
                allowed = narrower
            elif not restriction.GIVES_WAY:
                raise NoTokenLeft(restriction)
        return allowed

    def restrict(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        """Runs the restrictions on one row. Raises NoTokenLeft, and then leaves it as it was."""
        # A row without any token is the model's fault, which the acceptance rule reports.
        if self._restrictions and (possible := row != -np.inf).any():
            np.copyto(row, -np.inf, where=~self.narrow(possible, output, tentative))

    def apply_to_round(self, rows: Row, output: Sequence[int], proposed: Sequence[int]) -> int:
        """Runs the whole chain on a round's rows, and returns the most tokens that it may emit.

        The round ends before a row in which no token is left, since the output may never get
        there. Raises NoTokenLeft, or GrammarFailed, only for the first row.
        """
        if self._processors:
            for position, row in enumerate(rows):
                self.apply(row, output, proposed[:position])
        most = len(rows) if self.grammar is None else self.grammar.mask(rows, output, proposed)
        for position, row in enumerate(rows[:most] if self._restrictions else ()):
            try:
                self.restrict(row, output, proposed[:position])
            except NoTokenLeft:
                if position:
                    return position
                raise
        return most
