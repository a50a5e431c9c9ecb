"""The parts of a model's output, which each API puts into its own wire format."""

from typing import Literal, NamedTuple


class Text(NamedTuple):
    """More of the answer. It is never empty."""

    text: str


class Reasoning(NamedTuple):
    """More of the model's thinking. It is never empty."""

    text: str


class CallStart(NamedTuple):
    """The start of a tool call. Its id is the same on every router, and has no API's prefix."""

    number: int  # counts the choice's calls from 0
    id: str
    name: str


class CallArguments(NamedTuple):
    """More of the JSON arguments of a call."""

    number: int
    text: str


class Finish(NamedTuple):
    """The last event of a choice."""

    reason: Literal["stop", "length", "tool_calls"]


Event = Text | Reasoning | CallStart | CallArguments | Finish
