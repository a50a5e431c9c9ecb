"""A chat template, and the ways in which templates differ in how they want a conversation."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from sdcp.frontend.chat.syntax import dumps
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Json, Tool
from sdcp.models.chat import NULL

_MAX_VARIABLES_CHARS = 256 << 10
_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


class Template(NamedTuple):
    """A model's chat template. `render` takes turns, tools and variables, and raises SdcpError."""

    source: str
    render: Callable[[Sequence[Json], Sequence[Json] | None, Json], str]
    tokens: Collection[str] = ()  # the names of the model's special tokens, and its added tags


class Conventions(NamedTuple):
    """What a template takes and shows. What it does not show is written into the messages."""

    ids: Literal["given", "short", "named"] = "given"  # 9 characters, or `functions.NAME:N`
    text_arguments: bool = False  # JSON text, and not a mapping
    null_content: bool = False  # in a turn of calls alone
    functions: bool = False  # tools come as JSON text in a variable of that name
    named_results: bool = False  # a result has the name of its tool
    needs_system: bool = False
    shows_system: bool = True
    shows_tools: bool = True
    shows_calls: bool = True
    shows_calls_after_text: bool = True
    shows_calls_without_tools: bool = True
    shows_results: bool = True

    def call(self, number: int, call_id: str, name: str, arguments: Any) -> Json:
        """A call in an assistant's turn. `number` counts the calls of the conversation."""
        if self.ids == "named":
            call_id = f"functions.{name}:{number}"
        elif self.ids == "short":
            call_id = f"call{number:05d}"
        if self.text_arguments and not isinstance(arguments, str):
            arguments = dumps(arguments)
        function = {"name": name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def calling(self, turn: Json, calls: Sequence[Json]) -> Json:
        """An assistant's turn with these calls."""
        content = NULL if self.null_content and not turn["content"] else turn["content"]
        return turn | {"content": content, "tool_calls": [*calls]}

    def variables(self, tools: Sequence[Json] | None) -> Json:
        if not self.functions:
            return {}
        listed = json.dumps(
            [tool["function"] for tool in tools or ()], indent=2, ensure_ascii=False
        )
        return {"functions": listed, "datetime": datetime.now().strftime("%b %d %Y")}


def check_variables(variables: Mapping[str, Any]) -> None:
    """Refuses a client's variables that are too large, or would replace the server's."""
    param = "chat_template_kwargs"
    for name in variables:
        if name in _RESERVED or name.endswith("_token"):
            raise BadParameter(param, f"may not set {name[:100]}")
    try:
        size = len(json.dumps(variables, default=dict, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        raise BadParameter(param, "must be JSON, and not deeply nested") from None
    if size > _MAX_VARIABLES_CHARS:
        raise BadParameter(param, f"may have at most {_MAX_VARIABLES_CHARS} characters of JSON")


def template_tool(tool: Tool) -> Json:
    """A tool as chat templates read it."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def simplified(value: Any) -> Any:
    """Copies tools, with `anyOf` for each list of types and a description for each property."""
    if isinstance(value, list):
        return [simplified(item) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: simplified(item) for key, item in value.items()}
    if isinstance(copy.get("type"), list) and "anyOf" not in copy:
        copy["anyOf"] = [{"type": kind} for kind in copy.pop("type")]
    if copy.get("type") == "object" and isinstance(copy.setdefault("properties", {}), dict):
        for member in copy["properties"].values():
            if isinstance(member, dict):
                member.setdefault("description", "")
    return copy
