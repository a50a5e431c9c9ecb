"""A request as every API hands it to the front end."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from sdcp.frontend.params import Params

Json = dict[str, Any]


class ToolCall(NamedTuple):
    """A call in an assistant's message."""

    id: str
    name: str
    arguments: str  # JSON, unless the model wrote it wrongly


class Message(NamedTuple):
    """One turn of a conversation. The fields have the names that chat templates read."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # the call that a tool's message answers


class Conversation(NamedTuple):
    """A prompt for the model's chat template. A plain mapping reaches the template as it is."""

    messages: Sequence[Message | Mapping[str, Any]]
    variables: Mapping[str, Any] = MappingProxyType({})  # further ones for the template
    thinking_budget: int | None = None  # in tokens
    # How the prompt ends: by opening an assistant's turn, inside the last message, or after it.
    ending: Literal["new_turn", "continued", "closed"] = "new_turn"


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Json | None = None  # a JSON schema
    strict: bool = False  # the arguments must follow the schema


class ToolChoice(NamedTuple):
    """Whether the model calls tools, which ones, and how many in a turn."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] = ()  # empty allows all
    parallel: bool = True


Prompt = str | list[int] | Conversation


class Request(NamedTuple):
    """What to generate: `n` choices for each prompt."""

    prompts: Sequence[Prompt]
    params: Params
    model: str = ""  # empty means the first
    n: int = 1
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    add_special_tokens: bool | None = None  # such as BOS; None adds them to a text, not to a chat
    truncate: int | None = None  # keeps a prompt's last tokens; -1 keeps all that fit the context
    suffix: str = ""  # the text that is to follow the output
    constraint_name: str = ""  # what errors call the grammar or response format of `params`
