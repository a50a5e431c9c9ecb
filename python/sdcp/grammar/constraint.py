"""Which tokens a grammar allows next."""

import re
import time
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

_MASK_CPU_S = 0.25  # llguidance's own limits let a long run of forced text take about this
_ROUND_CPU_S = 0.025
_TOKENS_PER_MASK = 4  # in a replay, since only a mask renews the lexer's fuel
_CAUSE_CHARS = 300
_AT_LIMIT = ("lexer error", "parser error", "Parser Error: Current row")
_PREAMBLE = re.compile(r"^at \d+\(\d+\): failed to compile JSON schema: ")
_DUMP = re.compile(r"\n +\d+ \| |\n<state>|\n<non-verbose/>")


class GrammarFailed(Exception):
    """A grammar does not compile, or cannot constrain the next token."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the grammar cannot be enforced: {reason}")


def cause(error: str) -> str:
    """Shortens an error of llguidance, dropping its copy of the grammar and its advice."""
    text = " ".join(_DUMP.split(_PREAMBLE.sub("", error))[0].split())
    if "coerce_one_of" in text:
        return "the branches of a oneOf must plainly exclude each other; use anyOf"
    if text.startswith("NoExtension"):
        return "no text can satisfy it"
    if len(text) > _CAUSE_CHARS:
        return f"{text[: _CAUSE_CHARS // 2]} ... {text[-_CAUSE_CHARS // 2 :]}"
    return text


class Constraint:
    """Masks one session's logits to the tokens that its grammar allows.

    A mask depends only on the output so far, so every acceptance rule stays exact under it.
    Use it on one thread at a time. From call to call, `output` only grows.
    """

    def __init__(self, matcher: LLMatcher, end: int, stop: Collection[int], vocab: int) -> None:
        self._pristine = matcher  # to copy: an error ruins a matcher, even at a rejected token
        self._end = end  # llguidance's stop token, which follows the tokenizer's last
        self._stop = [token for token in stop if token < vocab]
        self._vocab = vocab
        self._matcher: LLMatcher | None = None
        self._committed = 0
        self._tentative: list[int] = []
        self._allowed: NDArray[np.bool_] | None = None

    def allowed(self, output: Sequence[int], tentative: Sequence[int]) -> NDArray[np.bool_]:
        """For each id, whether it may follow these tokens. Raises GrammarFailed."""
        try:
            matcher = self._seek(output, tentative)
            if self._allowed is None:
                self._allowed = self._compute(matcher)
        except GrammarFailed:
            self._matcher = None
            raise
        return self._allowed

    def mask(
        self, rows: NDArray[np.float32], output: Sequence[int], proposed: Sequence[int]
    ) -> int:
        """Masks a round's logits, and returns the most tokens that the round may emit.

        It ends a round early where masks are slow or fail. That biases nothing, because whether
        a row counts is settled by the tokens before it. Raises GrammarFailed for the first row.
        """
        deadline = time.thread_time() + _ROUND_CPU_S
        for position, row in enumerate(rows[: len(proposed) + 1]):
            try:
                allowed = self.allowed(output, proposed[:position])
            except GrammarFailed:
                if position:
                    return position
                raise
            np.copyto(row, -np.inf, where=~allowed)
            if position == len(proposed) or not allowed[proposed[position]]:
                return position + 1
            if proposed[position] in self._stop:
                return position + 2  # it counts as accepted, and the round ends at it anyway
            if time.thread_time() > deadline:
                return position + 1
        return len(rows)

    def _seek(self, output: Sequence[int], tentative: Sequence[int]) -> LLMatcher:
        matcher = self._matcher
        wanted = [*output[self._committed :], *tentative]
        same = [a == b for a, b in zip(self._tentative, wanted, strict=False)]
        kept = [*same, False].index(False)
        back = len(self._tentative) - kept
        if matcher is None or (back and not matcher.rollback(back)):
            matcher = self._matcher = self._pristine.deep_copy()
            wanted, kept, self._allowed = [*output, *tentative], 0, None
        if back or wanted[kept:]:
            self._allowed = None
        for count, token in enumerate(wanted[kept:], 1):  # one by one, as this call keeps the GIL
            if count % _TOKENS_PER_MASK == 0:
                matcher.compute_bitmask()
            if token >= self._end or not matcher.consume_token(token):
                error = matcher.get_error()  # any other would quote the output
                at_limit = error.startswith(_AT_LIMIT)
                raise GrammarFailed(cause(error) if at_limit else "the output does not follow it")
        self._committed, self._tentative = len(output), list(tentative)
        return matcher

    def _compute(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        began = time.thread_time()
        packed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise GrammarFailed(cause(matcher.get_error()))
        if time.thread_time() - began > _MASK_CPU_S:
            raise GrammarFailed(f"one token's mask took over {_MASK_CPU_S:g} s")
        width = max(self._vocab, self._end + 1)
        allowed = np.unpackbits(packed, count=width, bitorder="little").view(np.bool_)
        may_end = bool(allowed[self._end])
        allowed[self._end :] = False
        allowed[self._stop] |= may_end
        allowed = allowed[: self._vocab]
        if not allowed.any():
            raise GrammarFailed("no token of the model can continue the output")
        return allowed
