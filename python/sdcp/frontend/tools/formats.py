"""How each model family is told of tools, and how it writes its calls."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from sdcp.errors import SdcpError
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Json, Message, Tool, ToolCall
from sdcp.models import Tokenizer

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_INSTRUCTIONS = """\
You can call functions to answer the user. These are the tools that you have:
<tools>{tools}</tools>

To call them, reply with a list in exactly this format, and with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
# Without this a small model repeats the call that it has just made.
_GO_ON = "If this is enough, now answer my question in a plain sentence."


@dataclass(frozen=True)
class Format:
    """A family's syntax for tool calls: `opener before CALL between CALL after closer`."""

    opener: str
    closer: str
    before: str
    after: str
    between: str | None  # None: each call has an opener and a closer of its own
    arguments_key: str = "arguments"
    single: bool = False  # the template takes one call a turn
    native: bool = True  # the template knows of tools

    def prompt(
        self, tokenizer: Tokenizer, turns: Sequence[Json], tools: Sequence[Json]
    ) -> list[int]:
        """Tokenizes a conversation that has tools, calls or their results."""
        if self.single:
            turns = list(_one_call_a_turn(turns))
        if not self.native or not (tools or _writes_calls_without_tools(tokenizer)):
            return tokenizer.encode_chat(self._spelt_out(turns, tools))
        try:
            text = tokenizer.render_chat(turns, tools or None)
        except SdcpError:  # Hermes' template recurses without end on "type": ["string", "null"]
            text = tokenizer.render_chat(turns, _without_type_lists([*tools]) or None)
        return tokenizer.encode(text, special=False)

    def _spelt_out(self, turns: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
        """Writes tools, calls and results as plain text, for a template that knows no tools."""
        plain: list[Json] = []
        for earlier, turn in zip([{}, *turns], turns, strict=False):
            role, content = turn["role"], turn["content"]
            if calls := [_dumps(call["function"]) for call in turn.get("tool_calls") or ()]:
                start, end = self.opener + self.before, self.after + self.closer
                content += start + (self.between or f"{end}\n{start}").join(calls) + end
            if role == "tool":
                role, content = "user", f"<tool_response>\n{content}\n</tool_response>\n{_GO_ON}"
                if earlier.get("role") == "tool":
                    content = plain.pop()["content"].removesuffix(_GO_ON) + content
            plain.append({"role": role, "content": content})
        if tools:
            own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
            system = "\n\n".join([*own, _INSTRUCTIONS.format(tools=_dumps(tools))])
            plain.insert(0, {"role": "system", "content": system})
        return plain

    def grammar(
        self,
        tokenizer: Tokenizer,
        arguments: Mapping[str, str],
        parallel: bool,
        required: bool,
        answer: str | None,
    ) -> str:
        """Builds a Lark grammar from the `%json` rule of each tool, and of a JSON answer."""

        def spell(text: str) -> str:
            token = tokenizer.special_token(text)
            return f"<[{token}]>" if token is not None else _dumps(text) if text else ""

        rules = {}
        for number, (name, part) in enumerate(arguments.items()):
            # In JSON's own lexemes: llguidance never backs out of a longer one, and a JSON answer
            # may begin as a call does.
            head = ("{", '"name"', ": ", _dumps(name), ", ", _dumps(self.arguments_key), ": ")
            rules[f"call_{number}"] = f'{" ".join(map(_dumps, head))} arguments_{number} "}}"'
            rules[f"arguments_{number}"] = part
        rules["call"] = " | ".join(f"call_{number}" for number in range(len(arguments)))
        many = parallel and not self.single
        listed = f"call ({spell(self.between)} call)*" if many and self.between else "call"
        opener = spell(self.opener)
        rules["block"] = f"{spell(self.before)} {listed} {spell(self.after)} {spell(self.closer)}"
        rules["blocks"] = "block"
        if many and not self.between:
            rules["blocks"] += f' ("\\n" {opener} block)*'
        if required:
            rules["start"] = f"{opener} blocks"
        elif answer is not None:
            rules |= {"start": f"answer | {opener} blocks", "answer": answer}
        elif not self.opener:
            # The reader looks for a call behind brackets and separators too.
            rules |= {"start": "TEXT | blocks", "TEXT": r"/[\s\[\],;]*[^{\s\[\],;](?s:.*)/"}
        elif tokenizer.special_token(self.opener) is None:
            rules |= {"start": "TEXT | head blocks", "TEXT": "/(?s:.*)/"}
            rules["head[lazy]"] = f"TEXT {opener}"
        else:
            rules |= {"start": f"TEXT? ({opener} blocks)?", "TEXT": "/(?s:.+)/"}
        return "".join(f"{name}: {body}\n" for name, body in rules.items())


HERMES = Format(_OPENER, _CLOSER, "\n", "\n", None)
LLAMA_3 = Format("", "", "", "", None, "parameters", single=True)
SMOLLM2 = Format(_OPENER, _CLOSER, "[", "]", ", ", native=False)

_PROBE = "sdcp_probe"
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": {"x": 1}}}
_WRITTEN = {
    HERMES: rf'{_OPENER}\s*\{{"name": "{_PROBE}", "arguments": ',
    LLAMA_3: rf'\{{"name": "{_PROBE}", "parameters": \{{"x": 1',
}


@lru_cache(maxsize=64)
def format_of(tokenizer: Tokenizer) -> Format:
    """Finds a model's format by rendering a sample call, since its name says little."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
    tools = [template_tool(Tool(_PROBE, "A probe.", parameters))]
    if _PROBE not in tokenizer.render_chat([_QUESTION], tools):
        return SMOLLM2
    text = _with_a_call(tokenizer, tools)
    for found, written in _WRITTEN.items():
        if re.search(written, text):
            return found
    raise BadParameter(
        "tools",
        "is not supported for this model: its chat template writes calls in none of the formats "
        "of Hermes and Qwen, Llama 3, or SmolLM2",
    )


@lru_cache(maxsize=64)
def _writes_calls_without_tools(tokenizer: Tokenizer) -> bool:
    """Whether the default template renders earlier calls. Hermes' does so only given tools."""
    return _PROBE in _with_a_call(tokenizer, None)


def _with_a_call(tokenizer: Tokenizer, tools: Sequence[Json] | None) -> str:
    turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    try:
        return tokenizer.render_chat([_QUESTION, turn], tools)
    except SdcpError:
        return ""


def template_tool(tool: Tool) -> Json:
    """A tool as chat templates read it."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def template_turn(message: Message) -> Json:
    """A message as chat templates read it."""
    return message._asdict() | {"tool_calls": [*map(_template_call, message.tool_calls)] or None}


def _template_call(call: ToolCall) -> Json:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):  # they stay as the model wrote them
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _one_call_a_turn(turns: Sequence[Json]) -> Iterator[Json]:
    """Makes each of a turn's calls a turn of its own, just before its result."""
    unanswered: dict[str, list[Json]] = {}
    for turn in turns:
        if turn["role"] == "tool":
            yield from unanswered.pop(turn["tool_call_id"], ())
        else:
            yield from chain(*unanswered.values())
            unanswered = {}
        calls = turn["tool_calls"] or ()
        if len(calls) < 2:
            yield turn
            continue
        for call in calls:
            rest = {"role": "assistant", "content": ""} if unanswered else turn
            unanswered.setdefault(call["id"], []).append(rest | {"tool_calls": [call]})
    yield from chain(*unanswered.values())


def _without_type_lists(value: Any) -> Any:
    """Copies schemas, with `anyOf` in place of each list of types."""
    if isinstance(value, list):
        return [_without_type_lists(item) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _without_type_lists(item) for key, item in value.items()}
    if isinstance(copy.get("type"), list) and "anyOf" not in copy:
        copy["anyOf"] = [{"type": kind} for kind in copy.pop("type")]
    return copy


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
