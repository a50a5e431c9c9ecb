"""The tools of one request: those that the model may call, and what is enforced of its calls."""

from collections.abc import Sequence

from sdcp.frontend.chat.kinds import Types, types_of
from sdcp.frontend.chat.lark import Lark
from sdcp.frontend.chat.parameter_rules import ParameterRules
from sdcp.frontend.chat.syntax import Syntax
from sdcp.frontend.chat.template import template_tool
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Json, Tool, ToolChoice
from sdcp.grammar.relax import Budget, enforceable
from sdcp.grammar.schemas import BadGrammar, json_part

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolSet:
    """A request's tools, checked against its tool choice."""

    def __init__(self, tools: Sequence[Tool], choice: ToolChoice) -> None:
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise BadParameter("tools", "has two functions with one name")
        for name in choice.names:
            if name not in self._tools:
                raise BadParameter("tool_choice", f"names {name!r}, which is not in tools")
        self.required = choice.mode == "required"
        if self.required and not tools:
            raise BadParameter("tool_choice", "requires a call, but there are no tools")
        self.parallel = choice.parallel
        self.names = [] if choice.mode == "none" else [*(choice.names or self._tools)]  # callable
        # The prompt describes all, so that its KV is reused whichever a turn is limited to.
        self.described = [*map(template_tool, tools)] if self.names else []

    @property
    def enforced(self) -> bool:
        return self.required or any(self._tools[name].strict for name in self.names)

    def types(self, syntax: Syntax) -> dict[str, Types]:
        """For each tool that may be called, the types that reading its arguments needs."""
        needed = syntax.calls and syntax.calls.parameters and syntax.calls.parameters.needs_types
        return {n: types_of(self._tools[n].parameters) if needed else {} for n in self.names}

    def rules(self, lark: Lark, syntax: Syntax, budget: Budget) -> dict[str, str]:
        """For each tool that may be called, the rule of its arguments. It blocks."""
        parameters = syntax.calls.parameters if syntax.calls else None
        rules = {}
        for tool in (self._tools[name] for name in self.names):
            try:
                schema: Json = _ANY_OBJECT
                # Parameters without their schema could be written with any type.
                if self.required or tool.strict or parameters:
                    schema = enforceable(_arguments_schema(tool), tool.strict, budget)
                if parameters is None:
                    rules[tool.name] = json_part(schema)
                else:
                    writer = ParameterRules(lark, parameters, schema, tool.strict)
                    rules[tool.name] = writer.arguments()
            except BadGrammar as error:
                param = f"tools[{[*self._tools].index(tool.name)}].parameters"
                raise BadParameter(param, f"of the tool {tool.name} {error}") from None
        return rules


def _arguments_schema(tool: Tool) -> Json:
    schema = {"type": "object", **(tool.parameters or _NO_ARGUMENTS)}
    if schema["type"] not in ("object", ["object"]):
        raise BadGrammar('must be of type "object"')
    return schema
