"""The tools of one request: those that the model may call, and what is enforced of its calls."""

from collections.abc import Sequence
from dataclasses import replace

from sdcp.frontend.params import BadParameter, Params, format_rule
from sdcp.frontend.request import Json, Tool, ToolChoice
from sdcp.frontend.tools.formats import format_of, template_tool
from sdcp.grammar.schemas import MAX_GRAMMAR_CHARS, BadGrammar, json_part
from sdcp.models import Tokenizer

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
        self._required = choice.mode == "required"
        if self._required and not tools:
            raise BadParameter("tool_choice", "requires a call, but there are no tools")
        self.parallel = choice.parallel
        self.names = [] if choice.mode == "none" else [*(choice.names or self._tools)]  # callable
        # The prompt describes all, so that its KV is reused whichever a turn is limited to.
        self.described = [*map(template_tool, tools)] if self.names else []

    def enforce(self, params: Params, tokenizer: Tokenizer) -> Params:
        """Adds the grammar for calls that are required, strict, or beside a JSON answer."""
        strict = any(self._tools[name].strict for name in self.names)
        if not self.names or not (self._required or strict or params.constraint):
            return params
        if params.grammar is not None:
            raise BadParameter("grammar", "cannot be combined with tools")
        rules = {}
        for tool in (self._tools[name] for name in self.names):
            try:
                bound = self._required or tool.strict
                rules[tool.name] = json_part(_arguments_schema(tool) if bound else _ANY_OBJECT)
            except BadGrammar as error:
                place = [*self._tools].index(tool.name)
                raise BadParameter(f"tools[{place}].parameters", str(error)) from None
        grammar = format_of(tokenizer).grammar(
            tokenizer, rules, self.parallel, self._required, format_rule(params.response_format)
        )
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise BadParameter("tools", f"have over {MAX_GRAMMAR_CHARS} characters of schemas")
        return replace(params, response_format=None, grammar=grammar)


def _arguments_schema(tool: Tool) -> Json:
    schema = {"type": "object", **(tool.parameters or _NO_ARGUMENTS)}
    if schema["type"] not in ("object", ["object"]):
        raise BadGrammar('must be of type "object"')
    return schema
