"""The tools of one request: those that the model may call, and what is enforced of its calls."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sdcp.api.openai.tools import Tool, ToolChoice
from sdcp.frontend.completion import Delta
from sdcp.frontend.params import BadParameter, Params
from sdcp.frontend.tools.formats import Format, Json, format_of
from sdcp.grammar.schemas import MAX_GRAMMAR_CHARS, BadGrammar, json_part
from sdcp.models import Tokenizer

_ANY_OBJECT = {"type": "object"}


class ToolSet:
    def __init__(self, tools: Sequence[Tool], choice: ToolChoice, parallel: bool) -> None:
        places = {tool.function.name: place for place, tool in enumerate(tools)}
        if len(places) < len(tools):
            raise BadParameter("tools", "has two functions with one name")
        for name in choice.names or ():
            if name not in places:
                raise BadParameter("tool_choice", f"names {name!r}, which is not in tools")
        if choice.mode == "required" and not tools:
            raise BadParameter("tool_choice", "requires a call, but there are no tools")
        self._tools = tools
        self._required = choice.mode == "required"
        self._parallel = parallel and choice.function is None
        # By their place in the request.
        self._callable = (
            {} if choice.mode == "none" else {n: places[n] for n in choice.names or places}
        )

    def __bool__(self) -> bool:
        return bool(self._callable)

    def described(self) -> list[Json]:
        """All of them, so that the prompt's KV is reused whichever a turn is limited to."""
        return [tool.described() for tool in self._tools] if self else []

    def enforce(self, params: Params, tokenizer: Tokenizer) -> Params:
        """A call that is neither required nor strict, nor beside a JSON answer, is left free."""
        functions = {name: self._tools[place].function for name, place in self._callable.items()}
        strict = any(function.strict for function in functions.values())
        if not self or not (self._required or strict or params.constraint):
            return params
        parts = {}
        for name, function in functions.items():
            bound = self._required or function.strict
            try:
                parts[name] = json_part(function.arguments_schema() if bound else _ANY_OBJECT)
            except BadGrammar as error:
                param = f"tools[{self._callable[name]}].function.parameters"
                raise BadParameter(param, str(error)) from None
        answer = params.constraint and params.constraint.partition(":")[2].strip()
        grammar = format_of(tokenizer).grammar(
            tokenizer, parts, self._parallel, self._required, answer
        )
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise BadParameter("tools", f"have over {MAX_GRAMMAR_CHARS} characters of schemas")
        return replace(params, response_format=None, grammar=grammar)

    def calls(self, tokenizer: Tokenizer, session: str) -> "Calls":
        return Calls(format_of(tokenizer), tokenizer, [*self._callable], self._parallel, session)


class Calls:
    """One choice's output in OpenAI's shape: a `delta` for each Delta, and the whole `message`."""

    def __init__(
        self, form: Format, tokenizer: Tokenizer, names: list[str], parallel: bool, session: str
    ) -> None:
        self._reader = form.reader(names, parallel)
        self._session = session
        # A special token has no text in a Delta.
        marks = {tokenizer.special_token(mark): mark for mark in (form.opener, form.closer)}
        self._marks = {token: mark for token, mark in marks.items() if token is not None}
        self._content: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []

    def __bool__(self) -> bool:
        return bool(self._calls)

    def take(self, delta: Delta) -> Json:
        text = delta.text
        if not self._marks.keys().isdisjoint(delta.token_ids):
            pairs = zip(delta.token_ids, delta.pieces, strict=True)
            text = "".join(self._marks.get(token, "") + piece for token, piece in pairs)
        reading = self._reader.read(text, last=delta.finish_reason is not None)
        self._content.append(reading.content)
        shown: Json = {"content": reading.content} if reading.content else {}
        for call in reading.calls:
            entry: dict[str, Any] = {"function": {"arguments": call.arguments}}
            if call.name is not None:
                self._calls.append((call.name, []))
                entry = self._entry(call.index, call.name, call.arguments)
            self._calls[call.index][1].append(call.arguments)
            shown.setdefault("tool_calls", []).append({"index": call.index, **entry})
        return shown

    def message(self) -> Json:
        content = "".join(self._content)
        if not self._calls:
            return {"content": content}
        calls = [self._entry(i, name, "".join(args)) for i, (name, args) in enumerate(self._calls)]
        return {"content": content or None, "tool_calls": calls}

    def _entry(self, index: int, name: str, arguments: str) -> Json:
        """The id is the same at a router that resumes the response."""
        digest = hashlib.sha256(f"{self._session}/{index}".encode()).hexdigest()
        function = {"name": name, "arguments": arguments}
        return {"id": f"call_{digest[:24]}", "type": "function", "function": function}
