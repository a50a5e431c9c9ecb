"""`allowed_token_ids`, `bad_words` and `min_tokens`."""

from collections.abc import Collection, Sequence

import numpy as np

from sdcp.protocol.messages import Options
from sdcp.sampling.base import Mask, Restriction
from sdcp.sampling.shared import share


class AllowedTokens(Restriction):
    """Forbids every token that `allowed_tokens` does not list, even a stop token."""

    OPTIONS = ("allowed_tokens",)
    GIVES_WAY = False

    def __init__(self, options: Options, prompt: Sequence[int], stop: Collection[int]) -> None:
        self._tokens = share("allowed_tokens", options["allowed_tokens"])

    def forbid(self, allowed: Mask, output: Sequence[int], tentative: Sequence[int]) -> None:
        tokens, listed = self._tokens.form, np.zeros_like(allowed)
        listed[tokens[tokens < len(allowed)]] = True
        allowed &= listed


class BadWords(Restriction):
    """Forbids a token that would complete one of `bad_words`, which may begin in the prompt.

    As in transformers, a word that is one stop token is ignored.
    """

    OPTIONS = ("bad_words",)
    GIVES_WAY = False

    def __init__(self, options: Options, prompt: Sequence[int], stop: Collection[int]) -> None:
        self._words = share("bad_words", options["bad_words"])
        self._endings: dict[tuple[int, ...], list[int]] = self._words.form
        self._always = np.setdiff1d(np.array(self._endings.get((), []), np.int64), list(stop))
        self._lengths = {len(prefix) for prefix in self._endings if prefix}
        self._longest = max(self._lengths, default=1)
        self._prompt = prompt[-self._longest :]

    def forbid(self, allowed: Mask, output: Sequence[int], tentative: Sequence[int]) -> None:
        allowed[self._always[self._always < len(allowed)]] = False
        recent = (*self._prompt, *output[-self._longest :], *tentative)
        for length in self._lengths:
            _clear(allowed, self._endings.get(recent[-length:], ()))


class MinTokens(Restriction):
    """Forbids the stop tokens until the output has `min_tokens` tokens."""

    OPTIONS = ("min_tokens",)
    GIVES_WAY = True

    def __init__(self, options: Options, prompt: Sequence[int], stop: Collection[int]) -> None:
        self._least, self._stop = options["min_tokens"], stop

    def forbid(self, allowed: Mask, output: Sequence[int], tentative: Sequence[int]) -> None:
        if len(output) + len(tentative) < self._least:
            _clear(allowed, self._stop)


def _clear(allowed: Mask, tokens: Collection[int]) -> None:
    allowed[[token for token in tokens if token < len(allowed)]] = False
