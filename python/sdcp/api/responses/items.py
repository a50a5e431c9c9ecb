"""The items of a request's input, and the messages that they make."""

import json
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.api.responses.tools import INPUT, flat_name, of_types
from sdcp.frontend.request import Message, ToolCall

MAX_ITEMS = 10_000

_TEXTS = ("input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text")
_NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}


def _known(kind: type[Body], value: object) -> object:
    """Drops other keys: clients send their own notes back with the items that they were given."""
    if not isinstance(value, dict):
        return value
    return {key: each for key, each in value.items() if key in kind.model_fields}


class _Part(Body):
    type: str
    text: str = ""
    refusal: str = ""


def _parts(value: object) -> object:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


_OnePart = Annotated[_Part, BeforeValidator(lambda value: _known(_Part, value)), of_types(*_TEXTS)]
_Parts = Annotated[Items[_OnePart], Field(max_length=1024), BeforeValidator(_parts)]


class Item(Body):
    """A message, thinking, a call, a call's result, or a reference to a stored item."""

    type: str
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: _Parts = []  # noqa: RUF012 (pydantic copies it)
    summary: _Parts = []  # noqa: RUF012
    output: _Parts = []  # noqa: RUF012
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def call(self) -> ToolCall:
        arguments = self.arguments
        if self.type == "custom_tool_call":
            arguments = json.dumps({INPUT: self.input}, ensure_ascii=False)
        return ToolCall(self.call_id, flat_name(self.namespace, self.name), arguments)


def _typed(value: object) -> object:
    if not isinstance(value, dict):
        return value
    kind = value.get("type") or ("item_reference" if {*value} - {"type"} == {"id"} else "message")
    if missing := [key for key in _NEEDED[kind] if value.get(key) is None]:
        raise ValueError(f"is of type {kind}, which needs {missing[0]}")
    return _known(Item, value | {"type": kind})


def _listed(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Input = Annotated[
    Items[Annotated[Item, BeforeValidator(_typed), of_types(*_NEEDED, default="message")]],
    Field(max_length=MAX_ITEMS),
    BeforeValidator(_listed),
]


class _Turn:
    """An assistant's items in a row, which a chat template takes as one message."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self.texts: list[str] = []
        self.calls: list[ToolCall] = []

    def message(self) -> Message:
        thought = "\n".join(filter(None, self.thoughts)) or None
        return Message("assistant", "\n".join(filter(None, self.texts)), None, thought, self.calls)


def messages_of(instructions: str | None, items: Iterable[Item]) -> list[Message]:
    """The conversation. The system's messages at its start make one, as templates expect."""
    leading = [instructions] if instructions else []
    turns: list[Message | _Turn] = []
    for item in items:
        if item.type.endswith("_output"):
            turns.append(Message("tool", _text(item.output), tool_call_id=item.call_id))
        elif item.type == "message" and item.role == "user":
            turns.append(Message("user", _text(item.content)))
        elif item.type == "message" and item.role != "assistant":
            if turns:
                turns.append(Message("system", _text(item.content)))
            else:
                leading.append(_text(item.content))
        else:
            if not turns or not isinstance(turn := turns[-1], _Turn):
                turns.append(turn := _Turn())
            if item.type == "message":
                turn.texts.append(_text(item.content))
            elif item.type == "reasoning":
                turn.thoughts.append(_text(item.content or item.summary))
            else:
                turn.calls.append(item.call())
    system = [Message("system", "\n\n".join(leading))] if leading else []
    return system + [turn.message() if isinstance(turn, _Turn) else turn for turn in turns]


def _text(parts: list[_Part]) -> str:
    return "\n".join(part.text or part.refusal for part in parts)
