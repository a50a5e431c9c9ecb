"""Turns generated tokens into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Iterable

from sdcp.models.tokenizer import Tokenizer


class TextStream:
    """An incremental detokenizer. Its pieces join to the text after the prompt, up to a stop."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Iterable[int], stop: str | Iterable[str] = ()
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self._first = not any(map(tokenizer.is_text, prompt))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # the beginning of a stop string, so always shorter than one

    def push(self, token: int, stops: bool = True) -> str:
        """Takes a token, and returns the text that has become safe to show. Empty once stopped."""
        if self.stopped or not self._tokenizer.is_text(token):
            return ""
        data = self._tokenizer.token_bytes(token, self._first)
        self._first = False
        return self._release(self._utf8.decode(data), stops)

    def flush(self) -> str:
        """Returns the text that was held back. Call it when no more tokens will come."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str, stops: bool = True) -> str:
        if not self._stops:
            return new
        text = self._held + new
        found = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and stops:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = 0
        while safe < len(text) and not self._begins_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_stop(self, text: str) -> bool:
        return any(stop != text and stop.startswith(text) for stop in self._stops)
