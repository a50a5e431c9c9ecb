"""The tools of a request, each of which the model sees as a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from sdcp.api.http.body import Body, Items, by_member, check_nesting
from sdcp.api.openai.tools import MAX_NAME_CHARS, MAX_TOOLS, ToolName
from sdcp.frontend.request import Json, Tool, ToolChoice

INPUT = "input"  # the one argument of the function that stands for a custom tool


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Described(Body):
    harmless = ("allowed_callers", "async", "defer_loading", "output_schema")

    name: ToolName
    description: str | None = None


class _FunctionTool(_Described):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def functions(self, namespace: str | None = None) -> list[Tool]:
        name = flat_name(namespace, self.name)
        return [Tool(name, self.description, self.parameters, self.strict)]


class _AnyText(Body):
    type: Literal["text"]


class _Grammar(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class _CustomTool(_Described):
    type: Literal["custom"]
    format: Annotated[_AnyText | _Grammar | None, by_member("type", _AnyText | _Grammar)] = None

    def functions(self, namespace: str | None = None) -> list[Tool]:
        text: Json = {"type": "string"}
        if isinstance(self.format, _Grammar) and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif isinstance(self.format, _Grammar):  # none can be enforced inside a JSON string
            text["description"] = f"Text in this Lark grammar:\n{self.format.definition}"
        schema: Json = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        schema["additionalProperties"] = False
        return [Tool(flat_name(namespace, self.name), self.description, schema, "pattern" in text)]


_Callable = _FunctionTool | _CustomTool


class _Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        Items[Annotated[_Callable, by_member("type", _Callable)]], Field(max_length=MAX_TOOLS)
    ]

    def functions(self) -> list[Tool]:
        return [function for tool in self.tools for function in tool.functions(self.name)]


_AnyTool = _Callable | _Namespace


def _check_functions(tools: list[_AnyTool]) -> list[_AnyTool]:
    functions = [function for tool in tools for function in tool.functions()]
    if len(functions) > MAX_TOOLS:
        raise ValueError(f"may be at most {MAX_TOOLS}, with those in namespaces")
    if any(len(function.name) > MAX_NAME_CHARS for function in functions):
        raise ValueError(f"may have names of {MAX_NAME_CHARS} characters, with their namespace")
    check_nesting([function.parameters for function in functions])
    return tools


Tools = Annotated[
    Items[Annotated[_AnyTool, by_member("type", _AnyTool)]],
    Field(max_length=MAX_TOOLS),
    AfterValidator(_check_functions),
]


class _Named(Body):
    name: str
    namespace: str | None = None

    def neutral(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", [flat_name(self.namespace, self.name)], parallel=False)

    def shown(self) -> object:
        return self.model_dump(exclude_none=True)


class _NamedFunction(_Named):
    type: Literal["function"]


class _NamedCustom(_Named):
    type: Literal["custom"]


_OneTool = _NamedFunction | _NamedCustom


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[
        Items[Annotated[_OneTool, by_member("type", _OneTool)]] | None,
        Field(min_length=1, max_length=MAX_TOOLS),
    ] = None

    def neutral(self, parallel: bool) -> ToolChoice:
        names = [flat_name(tool.namespace, tool.name) for tool in self.tools or ()]
        return ToolChoice(self.mode, names, parallel)

    def shown(self) -> object:
        return self.model_dump(exclude_none=True) if self.tools else self.mode


def _mode(value: object) -> object:
    if isinstance(value, str) and value not in ("none", "auto", "required"):
        raise ValueError('must be "none", "auto", "required", a named tool, or allowed_tools')
    return {"type": "allowed_tools", "mode": value} if isinstance(value, str) else value


_AnyChoice = _OneTool | _AllowedTools
Choice = Annotated[_AnyChoice, by_member("type", _AnyChoice), BeforeValidator(_mode)]
AUTO = _AllowedTools(type="allowed_tools")


def call_members(tools: Sequence[Json], namespace: str | None = None) -> Iterator[tuple[str, Json]]:
    """For each of the tools in a response object, its function's name and what its calls show."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from call_members(tool["tools"], tool["name"])
            continue
        kind = "function_call" if tool["type"] == "function" else "custom_tool_call"
        within = {"namespace": namespace} if namespace else {}
        yield flat_name(namespace, tool["name"]), {"type": kind, "name": tool["name"], **within}


def custom_input(arguments: str) -> str:
    """The text for a custom tool: its function's one argument, or else all that the model wrote."""
    try:
        members = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    values = [*members.values()] if isinstance(members, dict) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
