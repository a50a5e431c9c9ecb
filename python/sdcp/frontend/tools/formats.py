"""The ways in which model families are told of tools, and write their calls."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sdcp.errors import SdcpError
from sdcp.frontend.params import BadParameter
from sdcp.frontend.tools.reader import CallReader
from sdcp.frontend.tools.reshape import one_call_a_turn, without_type_lists
from sdcp.models import Tokenizer

Json = dict[str, Any]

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
    """A run of calls is `opener before CALL between CALL after closer`, or one such for each."""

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
        if self.single:
            turns = list(one_call_a_turn(turns))
        if not self.native or not (tools or _writes_calls_without_tools(tokenizer)):
            return tokenizer.encode_chat(self._spelt_out(turns, tools))
        try:
            text = tokenizer.render_chat(turns, tools or None)
        except SdcpError:  # Hermes' template recurses without end on "type": ["string", "null"]
            text = tokenizer.render_chat(turns, without_type_lists([*tools]) or None)
        return tokenizer.encode(text, special=False)

    def _spelt_out(self, turns: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
        """For a template that knows only the system, the user and the assistant."""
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

    def reader(self, names: Collection[str], parallel: bool) -> CallReader:
        most = None if parallel and not self.single else 1
        return CallReader(self.opener, self.closer, names, most)

    def grammar(
        self,
        tokenizer: Tokenizer,
        arguments: Mapping[str, str],
        parallel: bool,
        required: bool,
        answer: str | None,
    ) -> str:
        """Lark, from the `%json` part of each tool, and that of an answer if it must be JSON."""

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
    """Sees how the chat template writes a call, since a model's name says little."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
    function = {"name": _PROBE, "description": "A probe.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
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
    """Not where tools have a template of their own, as in Hermes."""
    return _PROBE in _with_a_call(tokenizer, None)


def _with_a_call(tokenizer: Tokenizer, tools: Sequence[Json] | None) -> str:
    turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    try:
        return tokenizer.render_chat([_QUESTION, turn], tools)
    except SdcpError:
        return ""


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
