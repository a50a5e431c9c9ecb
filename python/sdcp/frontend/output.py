"""Parses one choice's deltas into events. No I/O."""

from sdcp.frontend.completion import Delta
from sdcp.frontend.events import Event, Finish, Text
from sdcp.frontend.tools.formats import format_of
from sdcp.frontend.tools.reader import CallReader
from sdcp.frontend.tools.toolset import ToolSet
from sdcp.models import Tokenizer


class OutputParser:
    """Splits output into text and tool calls. With no tool to call, all of it is text."""

    def __init__(self, tools: ToolSet, tokenizer: Tokenizer, session: str) -> None:
        self._reader = None
        self._marks: dict[int | None, str] = {}  # special tokens, which have no text in a Delta
        if tools.names:
            form = format_of(tokenizer)
            self._reader = CallReader(form, tools.names, tools.parallel, session)
            self._marks = {tokenizer.special_token(m): m for m in (form.opener, form.closer)}

    def parse(self, delta: Delta) -> list[Event]:
        """Returns the events that a delta adds. Text that may begin a call is held back."""
        text, reason, reader = delta.text, delta.finish_reason, self._reader
        if reader is None:
            events: list[Event] = [Text(text)] if text else []
        else:
            if not self._marks.keys().isdisjoint(delta.token_ids):
                pairs = zip(delta.token_ids, delta.pieces, strict=True)
                text = "".join(self._marks.get(token, "") + piece for token, piece in pairs)
            events = reader.read(text, last=reason is not None)
        if reason is not None:
            called = reason == "stop" and reader is not None and reader.count
            events.append(Finish("tool_calls" if called else reason))
        return events
