"""The tools of a request, each of which the model sees as a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from sdcp.api.http.body import Body, Items
from sdcp.api.openai.tools import MAX_TOOLS
from sdcp.frontend import request
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Json

INPUT = "input"  # the one argument of the function that stands for a custom tool

_Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


def of_types(*kinds: str, default: str | None = None) -> BeforeValidator:
    """Refuses an object of any other type by that name, and not by the keys that it has."""

    def check(value: object) -> object:
        if isinstance(value, dict) and (kind := value.get("type") or default) not in kinds:
            known = f"the types are {', '.join(kinds)}"
            if kind is None:
                raise ValueError(f"needs a type; {known}")
            raise ValueError(f"is of type {str(kind)[:100]}, which is not supported; {known}")
        return value

    return BeforeValidator(check)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Format(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _Callable(Body):
    harmless = ("allowed_callers", "async", "defer_loading", "output_schema")

    type: Literal["function", "custom"]
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: _Format | None = None

    def neutral(self, namespace: str | None = None) -> request.Tool:
        name = flat_name(namespace, self.name)
        if self.type == "function":
            return request.Tool(name, self.description, self.parameters, self.strict)
        text: Json = {"type": "string"}
        if (form := self.format) is not None and form.type == "grammar":
            if form.syntax is None or form.definition is None:
                raise BadParameter("tools", f"has a grammar for {name} without syntax or definition")
            if form.syntax == "regex":
                text["pattern"] = f"^(?:{form.definition})$"
            else:
                text["description"] = f"Text in this Lark grammar:\n{form.definition}"
        schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        schema["additionalProperties"] = False  # type: ignore[assignment]
        return request.Tool(name, self.description, schema, "pattern" in text)


class Tool(_Callable):
    """A function, a custom tool whose input is free text, or a namespace of those."""

    type: Literal["function", "custom", "namespace"]  # type: ignore[assignment]
    tools: Annotated[
        Items[Annotated[_Callable, of_types("function", "custom")]] | None,
        Field(max_length=MAX_TOOLS),
    ] = None

    def members(self) -> list[request.Tool]:
        if self.type != "namespace":
            return [self.neutral()]
        return [tool.neutral(self.name) for tool in self.tools or ()]

    def shown(self) -> Json:
        needed = {"description": "", "tools": []} if self.type == "namespace" else {}
        return needed | self.model_dump(exclude_unset=True)


Tools = Annotated[
    Items[Annotated[Tool, of_types("function", "custom", "namespace")]], Field(max_length=MAX_TOOLS)
]


class _Named(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Choice(Body):
    """A `tool_choice` that names one tool, or those that are allowed."""

    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[_Named] | None, Field(min_length=1, max_length=MAX_TOOLS)] = None

    def neutral(self, parallel: bool) -> request.ToolChoice:
        if self.type == "allowed_tools" and self.tools:
            names = [flat_name(tool.namespace, tool.name) for tool in self.tools]
            return request.ToolChoice(self.mode, names, parallel)
        if self.type == "allowed_tools" or self.name is None:
            raise BadParameter("tool_choice", "names no tool")
        return request.ToolChoice("required", [flat_name(self.namespace, self.name)], False)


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
