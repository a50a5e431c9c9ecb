"""The members of a chat request that concern tools."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sdcp.api.http.body import Body, Items, check_nesting
from sdcp.frontend import request

MAX_TOOLS = 128
MAX_NAME_CHARS = 128
ToolName = Annotated[str, Field(pattern=rf"^[\w.:/-]{{1,{MAX_NAME_CHARS}}}$")]


class _Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(Body):
    harmless = ("cache_control",)

    type: Literal["function"]
    function: _Function


def _check_schemas(tools: list[_Tool]) -> list[_Tool]:
    check_nesting([tool.function.parameters for tool in tools])
    return tools


Tools = Annotated[Items[_Tool], Field(max_length=MAX_TOOLS), AfterValidator(_check_schemas)]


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

    def neutral(self, parallel: bool) -> request.ToolChoice:
        if self.function is not None:
            return request.ToolChoice("required", [self.function.name], parallel=False)
        assert self.allowed_tools is not None  # see `_choice`
        names = [tool.function.name for tool in self.allowed_tools.tools or ()]
        return request.ToolChoice(self.allowed_tools.mode, names, parallel)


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


class Called(Body):
    """The function of an earlier call, and its arguments."""

    harmless = ("parsed_arguments",)

    name: str
    arguments: str = "{}"


class EarlierCall(Body):
    """A tool call in an assistant's message."""

    harmless = ("index", "provider_specific_fields")

    id: str
    type: Literal["function"] = "function"
    function: Called
