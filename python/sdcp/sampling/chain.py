"""The chain of logits processors, which verifying and drafting share."""

from collections.abc import Sequence

from sdcp.grammar.constraint import Constraint
from sdcp.protocol.contract import feature_for
from sdcp.protocol.messages import Options
from sdcp.sampling.base import LogitsProcessor, Row
from sdcp.sampling.logit_bias import LogitBias
from sdcp.sampling.penalties import Penalties

# In the order in which they run.
PROCESSORS: list[type[LogitsProcessor]] = [
    LogitBias,
    Penalties,
]


def option_features() -> list[str]:
    """The features by which a role advertises the options that it can apply."""
    return sorted({feature_for(option) for kind in PROCESSORS for option in kind.OPTIONS})


class ProcessorChain:
    """The processors that one session's options ask for, and last its grammar. False if empty."""

    def __init__(
        self, options: Options, prompt: Sequence[int], grammar: Constraint | None = None
    ) -> None:
        wanted = [kind for kind in PROCESSORS if any(map(options.get, kind.OPTIONS))]
        self._processors = [kind(options, prompt) for kind in wanted]
        self.grammar = grammar

    def __bool__(self) -> bool:
        return bool(self._processors) or self.grammar is not None

    def drop_grammar(self) -> None:
        self.grammar = None

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        """Runs the processors on one row. The grammar's mask is left to the caller."""
        for processor in self._processors:
            processor.apply(row, output, tentative)

    def apply_to_round(self, rows: Row, output: Sequence[int], proposed: Sequence[int]) -> int:
        """Runs the whole chain on a round's rows, and returns the most tokens that it may emit."""
        if self._processors:
            for position, row in enumerate(rows):
                self.apply(row, output, proposed[:position])
        return len(rows) if self.grammar is None else self.grammar.mask(rows, output, proposed)
