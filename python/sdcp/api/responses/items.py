"""The items of a request's input, and the messages that they make."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items, by_member
from sdcp.api.responses.tools import INPUT, flat_name
from sdcp.frontend.request import Message, ToolCall

MAX_ITEMS = 10_000


class _Echoed(Body):
    """A part of the history. Clients send it back with notes of their own, which are ignored."""

    open_ended = True


class _Text(_Echoed):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Refusal(_Echoed):
    type: Literal["refusal"]
    refusal: str


def _parts(value: object) -> object:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


_Part = _Text | _Refusal
_Parts = Annotated[
    Items[Annotated[_Part, by_member("type", _Part)]],
    Field(max_length=1024),
    BeforeValidator(_parts),
]


class _MessageItem(_Echoed):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _ReasoningItem(_Echoed):
    type: Literal["reasoning"]
    content: _Parts = []  # noqa: RUF012 (pydantic copies it)
    summary: _Parts = []  # noqa: RUF012


class _Call(_Echoed):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class _CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({INPUT: self.input}, ensure_ascii=False)


class _CallOutput(_Echoed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts


class ItemReference(_Echoed):
    """Stands for an item of a stored response's output."""

    type: Literal["item_reference"]
    id: str


Item = _MessageItem | _ReasoningItem | _FunctionCall | _CustomCall | _CallOutput | ItemReference


def _listed(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _typed(value: object) -> object:
    is_reference = isinstance(value, dict) and value.keys() - {"type"} == {"id"}
    return {"type": "item_reference", "id": value["id"]} if is_reference else value  # type: ignore[index]


Input = Annotated[
    Items[Annotated[Item, by_member("type", Item), BeforeValidator(_typed)]],
    Field(max_length=MAX_ITEMS),
    BeforeValidator(_listed),
]


@dataclass
class _Turn:
    """An assistant's items in a row, which a chat template takes as one message."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, item: Item) -> None:
        if isinstance(item, _MessageItem):
            self.texts.append(_text(item.content))
        elif isinstance(item, _ReasoningItem):
            self.thoughts.append(_text(item.content or item.summary))
        elif isinstance(item, _FunctionCall | _CustomCall):
            name = flat_name(item.namespace, item.name)
            self.calls.append(ToolCall(item.call_id, name, item.arguments))

    def message(self) -> Message:
        thought = "\n".join(filter(None, self.thoughts)) or None
        return Message("assistant", "\n".join(filter(None, self.texts)), None, thought, self.calls)


def messages_of(instructions: str | None, items: Iterable[Item]) -> list[Message]:
    """The conversation. The system's messages at its start make one, as templates expect."""
    leading = [instructions] if instructions else []
    turns: list[Message | _Turn] = []
    for item in items:
        if isinstance(item, _CallOutput):
            turns.append(Message("tool", _text(item.output), tool_call_id=item.call_id))
        elif not isinstance(item, _MessageItem) or item.role == "assistant":
            if not turns or not isinstance(turn := turns[-1], _Turn):
                turns.append(turn := _Turn())
            turn.add(item)
        elif item.role == "user" or turns:
            turns.append(Message("user" if item.role == "user" else "system", _text(item.content)))
        else:
            leading.append(_text(item.content))
    system = [Message("system", "\n\n".join(leading))] if leading else []
    return system + [turn.message() if isinstance(turn, _Turn) else turn for turn in turns]


def _text(parts: list[_Part]) -> str:
    return "\n".join(part.text if isinstance(part, _Text) else part.refusal for part in parts)
