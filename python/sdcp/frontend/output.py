"""Parses one choice's deltas into events. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import NamedTuple

from sdcp.frontend.alignment import Alignment, Scored
from sdcp.frontend.chat.model import format_of
from sdcp.frontend.chat.reader import Reader, Reading
from sdcp.frontend.completion import Delta, split_by_token
from sdcp.frontend.events import Event, Finish, Text
from sdcp.models import TextStream, Tokenizer


class Asked(NamedTuple):
    """What a choice's output follows, and what may end it."""

    prompt: Sequence[int]
    stop_tokens: Collection[int]
    stop: str | Sequence[str] = ()
    keeps_stop: bool = False  # a stop token's text is shown


class _Marker:
    """Puts the marks of special tokens, which have no text in a delta, at their places in it."""

    def __init__(self, marks: Mapping[int, str], tokenizer: Tokenizer, asked: Asked) -> None:
        self._marks = marks
        # A delta lacks text that may begin a stop string, so a mark may have to wait for that.
        self._ahead = TextStream(tokenizer, asked.prompt) if marks and asked.stop else None
        self._held_chars = 0
        self._waiting: list[tuple[int, str]] = []  # each with the held characters before it

    def show_special(self, tokens: Set[int]) -> None:
        if self._ahead is not None:
            self._ahead.shown = tokens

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
        self.scored: list[Scored] = []  # after `align`, what spells the last delta's text events
        self._tokenizer, self._prompt = tokenizer, asked.prompt
        self._stop_tokens, self._keeps_stop = asked.stop_tokens, asked.keeps_stop
        self._shown: Set[int] = frozenset()
        self._alignment: Alignment | None = None
        self._tokens = self._chars = 0  # that have been aligned
        self._reader = None
        if reading is not None and (reading.tools or not reading.inline):
            form = format_of(tokenizer)
            self._marker = _Marker(form.marks, tokenizer, asked)
            opened = form.thinking_at(asked.prompt, reading.begun) == "open"
            self._reader = Reader(form.syntax, reading, session, opened)

    def show_special(self) -> Set[int]:
        """Expects special tokens as text, and returns which: all but the markers that it reads."""
        self._shown = self._tokenizer.special
        if self._reader is not None:
            self._shown -= format_of(self._tokenizer).marks.keys()
            self._marker.show_special(self._shown)
        return self._shown

    def align(self) -> None:
        """Has `parse` set `scored`, and hold text back until its tokens are settled.

        Call it before the first delta. All deltas then need logprobs.
        """
        stream = TextStream(self._tokenizer, self._prompt)
        stream.shown = self._shown
        self._alignment = Alignment(stream)
        if self._reader is not None:
            self._reader.places()

    def parse(self, delta: Delta) -> list[Event]:
        """Returns the events that a delta adds. Text that may begin a marker is held back."""
        reason, reader = delta.finish_reason, self._reader
        events: list[Event] = []
        if self._alignment is None:
            events = self._events(delta)
        else:
            self.scored = []
            for part in split_by_token(delta):
                events += self._aligned(self._alignment, part)
        if reason is not None:
            called = reason == "stop" and reader is not None and reader.calls
            events.append(Finish("tool_calls" if called else reason))
        return events

    def _events(self, delta: Delta) -> list[Event]:
        if self._reader is None or self._reader.is_done:
            return [Text(delta.text)] if delta.text else []
        self._read(self._reader, delta)
        return self._reader.events()

    def _aligned(self, alignment: Alignment, delta: Delta) -> Iterator[Event]:
        """The events of a delta of at most one token."""
        for logprob in delta.logprobs or ():
            if self._keeps_stop or logprob.token not in self._stop_tokens:
                alignment.push(self._tokens, logprob)
            self._tokens += 1
        if delta.finish_reason is not None:
            alignment.flush()
        reader = None if self._reader is None or self._reader.is_done else self._reader
        start, self._chars = self._chars, self._chars + len(delta.text)
        events = self._events(delta)
        places = iter(range(start, self._chars) if reader is None else reader.places())
        last = max((at for at, each in enumerate(events) if isinstance(each, Text)), default=-1)
        for at, event in enumerate(events):
            if isinstance(event, Text):
                alignment.show(event.text, islice(places, len(event.text)))
            elif at > last and reader is not None:
                alignment.skip(min(start, reader.place))
            yield from self._settled(alignment)
            if not isinstance(event, Text):
                yield event
        if delta.finish_reason is not None:
            alignment.close()
            yield from self._settled(alignment)

    def _settled(self, alignment: Alignment) -> Iterator[Text]:
        self.scored += (shares := alignment.settled())
        if shares:
            yield Text("".join(share.text for share in shares))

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
