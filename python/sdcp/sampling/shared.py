"""Lets the sessions of a process hold one copy of a long option, as every choice brings its own."""

import hashlib
import marshal
from collections.abc import Callable
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from sdcp.protocol.messages import Options


class Shared(list[Any]):
    """A list that all sessions with the same one hold together, and its form for computing."""

    form: Any


def _by_prefix(words: list[list[int]]) -> dict[tuple[int, ...], list[int]]:
    """The words' last tokens, by the tokens before them."""
    endings: dict[tuple[int, ...], list[int]] = {}
    for *prefix, last in words:
        endings.setdefault(tuple(prefix), []).append(last)
    return endings


_FORMS: dict[str, Callable[[Any], object]] = {
    "bias_tokens": lambda tokens: np.array(tokens, np.int64),
    "bias_milli": lambda bias: np.array(bias, np.float32) / 1000,
    "allowed_tokens": lambda tokens: np.array(tokens, np.int64),
    "bad_words": _by_prefix,
}
_LISTS: WeakValueDictionary[tuple[str, bytes], Shared] = WeakValueDictionary()


def share(option: str, values: Any) -> Shared:
    """The one copy of an option's list. Others find it only while someone holds it."""
    if isinstance(values, Shared):
        return values
    # Version 2 writes no back references, so equal lists give equal bytes.
    key = option, hashlib.sha256(marshal.dumps(values, 2)).digest()
    if (shared := _LISTS.get(key)) is None:
        shared = Shared(values)
        shared.form = _FORMS[option](values)
        _LISTS[key] = shared
    return shared


def share_lists(options: Options) -> None:
    """Replaces the lists of checked options by shared ones."""
    shared = {key: share(key, values) for key, values in options.items() if key in _FORMS}
    options.update(cast(Options, shared))
