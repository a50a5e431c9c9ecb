"""`logit_bias`: a fixed amount added to the logits of chosen tokens."""

import hashlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from sdcp.protocol.messages import Options
from sdcp.sampling.base import LogitsProcessor, Row


class _Shared(list[int]):
    """A list that all sessions with the same one hold together, and its form for arithmetic."""

    array: NDArray[Any]


_LISTS: WeakValueDictionary[bytes, _Shared] = WeakValueDictionary()


def _shared(values: list[int], array: NDArray[Any]) -> _Shared:
    key = hashlib.sha256(array.dtype.char.encode() + array.tobytes()).digest()
    if (shared := _LISTS.get(key)) is None:
        shared = _LISTS[key] = _Shared(values)
        shared.array = array
    return shared


def _lists(options: Options) -> tuple[_Shared, _Shared]:
    tokens, bias = options["bias_tokens"], options["bias_milli"]
    if isinstance(tokens, _Shared) and isinstance(bias, _Shared):
        return tokens, bias
    return (
        _shared(tokens, np.array(tokens, np.int64)),
        _shared(bias, np.array(bias, np.float32) / 1000),
    )


def share_bias(options: Options) -> None:
    """Replaces checked options' lists by shared ones, since every choice brings its own copy."""
    if options.get("bias_tokens"):
        options["bias_tokens"], options["bias_milli"] = _lists(options)


class LogitBias(LogitsProcessor):
    """Adds each of `bias_milli`, in thousandths, to its token in `bias_tokens`."""

    OPTIONS = ("bias_tokens", "bias_milli")

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._lists = _lists(options)

    def apply(self, row: Row, output: Sequence[int], tentative: Sequence[int]) -> None:
        tokens, bias = (each.array for each in self._lists)
        inside = tokens < len(row)
        row[tokens[inside]] += bias[inside]
