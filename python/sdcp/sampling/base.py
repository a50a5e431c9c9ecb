"""The two kinds of logic behind a sampling parameter: a logits processor, and a restriction."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from sdcp.protocol.messages import Options

Row = NDArray[np.float32]
Mask = NDArray[np.bool_]  # for each token, whether it is allowed


class LogitsProcessor(Protocol):
    """Changes one session's logits ahead of temperature, top-k and top-p.

    The change must depend only on the options and on the tokens before the row. Then every
    acceptance rule stays exact, and another verifier can continue from the commit log.
    """

    OPTIONS: ClassVar[tuple[str, ...]]  # keys of `x_options`; it runs if any is set and not 0

    def __init__(self, options: Options, prompt: Sequence[int]) -> None: ...

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        """Changes, in place, the row that follows `output` and then `tentative`.

        From call to call `output` only grows. A drafter's row may be narrower than the vocabulary.
        """


class Restriction(Protocol):
    """Rules tokens out, after the processors and the grammar.

    Like a processor, it must depend only on what it is made with and on the tokens before the row.
    """

    OPTIONS: ClassVar[tuple[str, ...]]  # as for a processor
    # Whether it is skipped for a row in which it would leave no token. Else the session fails.
    GIVES_WAY: ClassVar[bool]

    def __init__(self, options: Options, prompt: Sequence[int], stop: Collection[int]) -> None: ...

    def forbid(self, allowed: Mask, output: Sequence[int], tentative: Sequence[int]) -> None:
        """Clears the tokens that may not follow `output` and then `tentative`. It never sets one.

        From call to call `output` only grows. A drafter's mask may be narrower than the vocabulary.
        """
