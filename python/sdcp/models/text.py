"""Turns generated tokens into text as they come, and ends it at a stop string."""

import codecs
from collections import deque
from collections.abc import Container, Iterable, Sequence
from itertools import islice

from sdcp.models.tokenizer import Tokenizer

_UNFINISHED_BYTES = 3  # the most that a character can have before its last


class TextStream:
    """An incremental detokenizer. Its pieces join to the text after the prompt, up to a stop.

    A special token shows no text, and counts only for a stop string that has all of its name.
    One that is in `shown` is text like any other. With `keeps_stop` the text ends after the stop.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Iterable[int],
        stop: str | Iterable[str] = (),
        keeps_stop: bool = False,
    ) -> None:
        self.shown: Container[int] = ()
        self._keeps_stop = keeps_stop
        self.stopped = False
        self.match: str | None = None  # the stop string that stopped it
        self._tokenizer = tokenizer
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        backwards = reversed(prompt if isinstance(prompt, Sequence) else list(prompt))
        last = list(islice(filter(tokenizer.is_text, backwards), _UNFINISHED_BYTES))
        self._first = not last
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, reversed(last))))
        self._in_character = bool(self._utf8.getstate()[0])  # which the prompt began
        self._held = ""  # the beginning of a stop string, so always shorter than one
        # The special tokens that a stop string could still include, each with its place in `_held`.
        self._special: deque[tuple[int, str]] = deque(maxlen=max(map(len, self._stops), default=0))

    def push(self, token: int, stops: bool = True) -> str:
        """Takes a token, and returns the text that has become safe to show. Empty once stopped.

        Without `stops`, a stop string that this token completes is ordinary text.
        """
        if self.stopped:
            return ""
        data = self._tokenizer.token_bytes(token, self._first)
        if self._tokenizer.is_text(token) or token in self.shown:
            self._first = False
            return self._release(self._decode(data), "", stops)
        if (name := data.decode()) and any(name in stop for stop in self._stops):
            self._special.append((len(self._held), name))
            return self._release("", name, stops)
        return ""

    def spell(self, token: int) -> bytes:
        """The bytes that a token would add to the text, if it came next."""
        shows = self._tokenizer.is_text(token) or token in self.shown
        return self._tokenizer.token_bytes(token, self._first) if shows else b""

    @property
    def in_character(self) -> bool:
        """Whether the tokens so far end inside a character."""
        return bool(self._utf8.getstate()[0])

    def flush(self) -> str:
        """Returns the text that was held back. Call it when no more tokens will come."""
        if self.stopped:
            return ""
        text = self._release(self._decode(b"", final=True), "", True) + self._held
        self._held = ""
        self._special.clear()
        return text

    def _decode(self, data: bytes, final: bool = False) -> str:
        text = self._utf8.decode(data, final)
        if text and self._in_character:
            self._in_character = False
            return text.removeprefix("\ufffd")  # left unfinished, it is the prompt's
        return text

    def _release(self, new: str, name: str, stops: bool) -> str:
        """Takes new text, or the name of a special token that has just been noted."""
        if not self._stops:
            return new
        text = self._held + new
        found, safe = [], len(text)
        for stop in self._stops:
            seen, places = self._as_seen_by(stop, text)
            old = len(seen) - len(new) - (len(name) if name in stop else 0)
            if stops and (start := seen.find(stop, max(0, old - len(stop) + 1))) >= 0:
                after = places[start + len(stop) :]
                found.append((places[start], stop, after[0] if after else len(text)))
            start = seen.find(stop[0], max(0, len(seen) - len(stop) + 1))
            while start >= 0 and not stop.startswith(seen[start:]):
                start = seen.find(stop[0], start + 1)
            if start >= 0:
                safe = min(safe, places[start])
        if found:
            start, self.match, end = min(found)
            self.stopped, self._held = True, ""
            return text[: end if self._keeps_stop else start]
        self._held = text[safe:]
        if self._special:
            left = [(at - safe, each) for at, each in self._special if at >= safe]
            self._special = deque(left, self._special.maxlen)
        return text[:safe]

    def _as_seen_by(self, stop: str, text: str) -> tuple[str, Sequence[int]]:
        """The text with the special tokens that `stop` names, and each letter's place in `text`."""
        if not self._special:
            return text, range(len(text))
        places = list(range(len(text)))
        for at, name in reversed(self._special):
            if name in stop:
                text = text[:at] + name + text[at:]
                places[at:at] = [at] * len(name)
        return text, places
