"""The interface of a logits processor: the logic of one or a few sampling parameters."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from sdcp.protocol.messages import Options

Row = NDArray[np.float32]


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
