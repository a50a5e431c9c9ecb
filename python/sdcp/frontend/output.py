"""Parses one choice's deltas into events. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sdcp.frontend.chat.model import format_of
from sdcp.frontend.chat.reader import Reader, Reading
from sdcp.frontend.completion import Delta
from sdcp.frontend.events import Event, Finish, Text
from sdcp.models import TextStream, Tokenizer


class Asked(NamedTuple):
    """What a choice's output follows, and what may end it."""

    prompt: Sequence[int]
    stop_tokens: Collection[int]
    stop: str | Sequence[str] = ()


class _Marker:
    """Puts the marks of special tokens, which have no text in a delta, at their places in it."""

    def __init__(self, marks: Mapping[int, str], tokenizer: Tokenizer, asked: Asked) -> None:
        self._marks = marks
        # A delta lacks text that may begin a stop string, so a mark may have to wait for that.
        self._ahead = TextStream(tokenizer, asked.prompt) if marks and asked.stop else None
        self._held_chars = 0
        self._waiting: list[tuple[int, str]] = []  # each with the held characters before it

    def text(self, token: int | None, piece: str) -> str:
        mark = "" if token is None else self._marks.get(token, "")
        if self._ahead is None:
            return piece + mark
        self._held_chars += 0 if token is None else len(self._ahead.push(token))
        waiting = self._waiting + [(self._held_chars, mark)] * bool(mark)
        self._held_chars -= len(piece)
        self._waiting = [(at - len(piece), each) for at, each in waiting if at > len(piece)]
        for at, each in reversed(waiting[: len(waiting) - len(self._waiting)]):
            piece = piece[:at] + each + piece[at:]
        return piece


class OutputParser:
    """Splits output into thinking, text and tool calls. Without a `reading`, all of it is text.

    It goes token by token, so what it has released does not depend on how rounds grouped them.
    Resuming a stream relies on that.
    """

    def __init__(
        self, reading: Reading | None, tokenizer: Tokenizer, session: str, asked: Asked
    ) -> None:
        self.reasoning_tokens = 0  # between the markers
        self._stop_tokens = asked.stop_tokens
        self._reader = None
        if reading is not None and (reading.tools or not reading.inline):
            form = format_of(tokenizer)
            self._marker = _Marker(form.marks, tokenizer, asked)
            opened = form.thinking_at(asked.prompt, reading.begun) == "open"
            self._reader = Reader(form.syntax, reading, session, opened)

    def parse(self, delta: Delta) -> list[Event]:
        """Returns the events that a delta adds. Text that may begin a marker is held back."""
        reason, reader = delta.finish_reason, self._reader
        if reader is None or reader.is_done:
            events: list[Event] = [Text(delta.text)] if delta.text else []
        else:
            self._read(reader, delta)
            events = reader.events()
        if reason is not None:
            called = reason == "stop" and reader is not None and reader.calls
            events.append(Finish("tool_calls" if called else reason))
        return events

    def _read(self, reader: Reader, delta: Delta) -> None:
        for token, piece in zip(delta.token_ids, delta.pieces, strict=True):
            was_thinking, thought = reader.thinking, reader.thought_chars
            reader.read(self._marker.text(token, piece))
            inside = was_thinking and reader.thinking
            self.reasoning_tokens += inside or reader.thought_chars > thought
        if not delta.token_ids:
            reader.read(self._marker.text(None, delta.text))
        if delta.finish_reason is not None:
            reader.finish(stopped=any(token in self._stop_tokens for token in delta.token_ids[-1:]))
