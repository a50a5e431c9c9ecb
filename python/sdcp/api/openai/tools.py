"""The members of a chat request that concern tools."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.grammar.schemas import BadGrammar

MAX_TOOLS = 128
_MAX_DEPTH = 100
_MAX_INDENTS = 1 << 18
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def arguments_schema(self) -> dict[str, Any]:
        schema = {"type": "object", **(self.parameters or _NO_ARGUMENTS)}
        if schema["type"] not in ("object", ["object"]):
            raise BadGrammar('must be of type "object"')
        return schema


class Tool(Body):
    harmless = ("cache_control",)

    type: Literal["function"]
    function: Function

    def described(self) -> dict[str, Any]:
        """As chat templates expect it."""
        function = self.function
        return {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": function.parameters or {"type": "object", "properties": {}},
            },
        }


def _check_nesting(tools: list[Tool]) -> list[Tool]:
    """A template may indent the schemas, so that their text grows with their size times depth."""
    level: list[Any] = [tool.function.parameters for tool in tools]
    indents = 0
    for depth in range(1, _MAX_DEPTH + 1):
        indents += depth * len(level)
        if indents > _MAX_INDENTS:
            raise ValueError(f"have over {_MAX_INDENTS} values, counting each once for each level")
        nests = (each for each in level if isinstance(each, dict | list))
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
        if not level:
            return tools
    raise ValueError(f"are nested over {_MAX_DEPTH} deep")


Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS), AfterValidator(_check_nesting)]


class _Name(Body):
    name: str


class _Named(Body):
    type: Literal["function"]
    function: _Name


class _Allowed(Body):
    mode: Literal["none", "auto", "required"]
    tools: Annotated[Items[_Named] | None, Field(min_length=1, max_length=MAX_TOOLS)] = None


class _Choice(Body):
    type: Literal["function", "allowed_tools"]
    function: _Name | None = None
    allowed_tools: _Allowed | None = None

    @property
    def mode(self) -> str:
        return "required" if self.allowed_tools is None else self.allowed_tools.mode

    @property
    def names(self) -> list[str] | None:
        """None for all."""
        if self.function is not None:
            return [self.function.name]
        tools = self.allowed_tools and self.allowed_tools.tools
        return [tool.function.name for tool in tools] if tools else None


def _choice(value: object) -> object:
    if value in ("none", "auto", "required"):
        return {"type": "allowed_tools", "allowed_tools": {"mode": value}}
    if isinstance(value, dict):
        given = [key for key, member in value.items() if key != "type" and member is not None]
        if given == [value.get("type")]:
            return value
    raise ValueError('must be "none", "auto", "required", a named function, or allowed_tools')


ToolChoice = Annotated[_Choice, BeforeValidator(_choice)]
AUTO = _Choice(type="allowed_tools", allowed_tools=_Allowed(mode="auto"))


class _Called(Body):
    harmless = ("parsed_arguments",)

    name: str
    arguments: str = "{}"


class EarlierCall(Body):
    """One in an assistant's message."""

    harmless = ("index", "provider_specific_fields")

    id: str
    type: Literal["function"] = "function"
    function: _Called

    def described(self) -> dict[str, Any]:
        """Templates want the arguments as an object. Broken ones stay text, as the model wrote."""
        try:
            arguments = json.loads(self.function.arguments or "{}")
        except (ValueError, RecursionError):
            arguments = self.function.arguments
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}
