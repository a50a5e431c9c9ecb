"""`logit_bias`: a fixed amount added to the logits of chosen tokens."""

from collections.abc import Sequence

from sdcp.protocol.messages import Options
from sdcp.sampling.base import LogitsProcessor, Row
from sdcp.sampling.shared import share


class LogitBias(LogitsProcessor):
    """Adds each of `bias_milli`, in thousandths, to its token in `bias_tokens`."""

    OPTIONS = ("bias_tokens", "bias_milli")

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._tokens = share("bias_tokens", options["bias_tokens"])
        self._bias = share("bias_milli", options["bias_milli"])

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        tokens, bias = self._tokens.form, self._bias.form
        inside = tokens < len(row)
        row[tokens[inside]] += bias[inside]
