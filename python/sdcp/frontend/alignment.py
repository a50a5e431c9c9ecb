"""Finds the tokens that wrote an answer's text, so that their logprobs spell just that."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from sdcp.frontend.completion import Logprob
from sdcp.models import TextStream


class Scored(NamedTuple):
    """A token's share of an answer. Both the texts and the bytes of all shares spell the answer."""

    position: int  # among the tokens of the output
    text: str  # a character belongs to the token that completes it
    data: bytes
    logprob: Logprob


@dataclass
class _Token:
    position: int
    logprob: Logprob
    data: bytes
    own: str  # the characters that it completes
    end: int  # the place after them
    open: bool  # it ends inside a character
    shown: str = ""


class Alignment:
    """Matches an answer's characters to tokens, by their places in the text of all the output.

    A token is settled once all of its text is in the answer, or no more of it can be.
    """

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream  # which has no stop strings
        self._waiting: deque[_Token] = deque()
        self._passed: list[_Token] = []  # no more of these will be shown
        self._last: _Token | None = None
        self._chars = 0

    def push(self, position: int, logprob: Logprob) -> None:
        """Takes the next token of the output."""
        if data := self._stream.spell(logprob.token):
            own = self._stream.push(logprob.token)
            self._chars += len(own)
            token = _Token(position, logprob, data, own, self._chars, self._stream.in_character)
            self._waiting.append(token)
            self._last = token

    def flush(self) -> None:
        """Ends the output. A character that is left unfinished belongs to the last token."""
        rest = self._stream.flush()
        if (last := self._last) is not None:
            last.own, last.end, last.open = last.own + rest, last.end + len(rest), False

    def show(self, text: str, places: Iterable[int]) -> None:
        """Takes more of the answer, with the place of each character."""
        waiting = self._waiting
        if not waiting and self._last is not None:  # its text goes on after a call
            waiting.append(replace(self._last, shown=""))
        for character, place in zip(text, places, strict=True):
            while len(waiting) > 1 and waiting[0].end <= place:
                self._passed.append(waiting.popleft())
            waiting[0].shown += character
        while waiting and waiting[0].shown.endswith(waiting[0].own) and not waiting[0].open:
            self._passed.append(waiting.popleft())

    def settled(self) -> list[Scored]:
        """The shares that are settled, and have not been returned before."""
        shares, start = [], 0
        for stop, last in enumerate(self._passed, 1):
            if last.open:
                continue
            group, start = self._passed[start:stop], stop  # tokens that share characters
            whole = last.shown and all(each.shown == each.own for each in group)
            shares += [
                Scored(t.position, t.shown, t.data if whole else t.shown.encode(), t.logprob)
                for t in group
                if whole or t.shown
            ]
        del self._passed[:start]
        return shares

    def skip(self, place: int) -> None:
        """Notes output that is no text. It settles the tokens before `place`, and any shown."""
        waiting = self._waiting
        while waiting and (waiting[0].shown or waiting[0].end < place):
            if waiting[0].open and len(waiting) == 1:
                break
            self._passed.append(waiting.popleft())

    def close(self) -> None:
        """Ends the answer."""
        self._passed += self._waiting
        self._waiting.clear()
