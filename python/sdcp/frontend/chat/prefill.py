"""Ends a prompt inside a conversation's last message, so that the model continues that."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Message

Messages = Sequence[Message | Mapping[str, Any]]
Begun = Literal["thinking", "answer"] | None  # the part of a turn that has text in the prompt


def last_message(messages: Messages) -> Message:
    """The message to continue."""
    last = messages[-1] if messages else None
    if not isinstance(last, Message) or last.tool_calls:
        raise BadParameter("messages", "must end in text, without tool calls, to be continued")
    return last


def open_ended(messages: Messages) -> tuple[Messages, Callable[[str], str]]:
    """The messages with a mark after their text, and what cuts their rendering at that mark.

    As in transformers, white space at the end is dropped if the template trims messages.
    """
    last, mark = last_message(messages), f"{secrets.randbits(80):025}"

    def cut(rendered: str) -> str:
        text, found, rest = rendered.rpartition(mark)
        if not found:
            complaint = "cannot be continued, since the chat template leaves out the last one"
            raise BadParameter("messages", complaint)
        text = text.replace(mark, "")  # a template may show a message twice
        return text.rstrip() if last.content.strip() and not rest.startswith(" ") else text

    return [*messages[:-1], last._replace(content=f"{last.content}{mark} ")], cut
