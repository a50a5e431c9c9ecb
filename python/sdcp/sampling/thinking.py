"""The thinking budget: once it is used up, the tokens that end thinking are the only ones left."""

import codecs
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from sdcp.protocol.messages import Thinking
from sdcp.sampling.base import Mask, Restriction

_UTF8_BYTES = 4


class _State(NamedTuple):
    phase: Literal["before", "inside", "ending", "over"]
    text: bytes = b""  # before: all since the last thinking, but white space; else the last bytes
    used: int = 0  # of the budget
    forced: int = 0  # of the tokens that end thinking


class ThinkingBudget(Restriction):
    """A restriction that follows the output's text, since a marker has many tokenizations."""

    OPTIONS = ("thinking",)
    GIVES_WAY = True

    def __init__(self, terms: Thinking, spell: Callable[[int], bytes]) -> None:
        self._budget, self._end, self._spell = terms["budget"], terms["end"], spell
        self._open, self._close = terms["open"].encode(), terms["close"].encode()
        self._start = terms["start"]
        self._state = _State("inside" if terms["opened"] else "before")
        self._read = 0

    def forbid(self, allowed: Mask, output: Sequence[int], tentative: Sequence[int]) -> None:
        for token in output[self._read :]:
            self._state = self._after(self._state, token)
        self._read, state = len(output), self._state
        for token in tentative:
            state = self._after(state, token)
        if (due := self._due(state)) is not None:
            allowed[:due] = allowed[due + 1 :] = False
        elif state.phase == "over" and self._start:  # later thinking would not be counted
            *lead, last = self._start
            if not lead or [*output[-len(lead) :], *tentative][-len(lead) :] == lead:
                allowed[last : last + 1] = False

    def _due(self, state: _State) -> int | None:
        """The token that has to come next. A character that is begun may be finished first."""
        if state.phase == "ending":
            return self._end[state.forced]
        if state.phase != "inside" or state.used < self._budget:
            return None
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(state.text[-_UTF8_BYTES:])
        in_character = decoder.getstate()[0] and state.used < self._budget + _UTF8_BYTES
        return None if in_character else self._end[0]

    def _after(self, state: _State, token: int) -> _State:
        if state.phase == "over":
            return state
        if token == self._due(state):
            forced = state.forced + 1
            if forced == len(self._end):
                return _State("over")
            return state._replace(phase="ending", forced=forced)
        text, used = state.text + self._spell(token), state.used
        if state.phase == "before":
            text = text.lstrip()
            if not text.startswith(self._open):
                return (
                    _State("before", text, used) if self._open.startswith(text) else _State("over")
                )
            text = text.removeprefix(self._open)
        else:
            used += 1
        _, closed, rest = text.partition(self._close)
        if not closed:
            return _State("inside", text[-len(self._close) - _UTF8_BYTES :], used)
        return _State("before", rest.lstrip(), used)
