"""The messages of a request with their content blocks, and the conversation that they make."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sdcp.api.anthropic import opaque
from sdcp.api.http.body import Body, Items, by_member, check_nesting
from sdcp.frontend.chat.roles import fit_roles
from sdcp.frontend.request import Message, ToolCall
from sdcp.models import Tokenizer

Effort = Literal["low", "medium", "high", "xhigh", "max"]

_MAX_BLOCKS = 1024
# Claude Code begins its system prompt with this line, and changes it in every request.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class _Block(Body):
    harmless = ("cache_control", "caller", "citations", "parsed_output")


class _Text(_Block):
    type: Literal["text"]
    text: str


class _ToolReference(_Block):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


_FEW, _OR_TEXT = Field(max_length=_MAX_BLOCKS), BeforeValidator(_as_blocks)
Texts = Annotated[Items[Annotated[_Text, by_member("type", _Text)]], _FEW, _OR_TEXT]
_Output = _Text | _ToolReference


class _ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[_Output, by_member("type", _Output)]], _FEW, _OR_TEXT] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def neutral(self) -> Message:
        text = _joined([block.text for block in self.content])
        if self.is_error or self.status == "failed":
            text = f"Error: {text}" if text else "Error"
        return Message("tool", text, tool_call_id=self.tool_use_id)


class _ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Annotated[dict[str, Any], AfterValidator(check_nesting)]


def _check_signature(text: str) -> str:
    try:
        opaque.omitted_thinking(text)
    except ValueError:
        raise ValueError("has been changed since this server wrote it") from None
    return text


class _Thinking(_Block):
    type: Literal["thinking"]
    thinking: str
    signature: Annotated[str, AfterValidator(_check_signature)] = ""


class _RedactedThinking(_Block):
    """Thinking that only Anthropic can read. The model is not shown it."""

    type: Literal["redacted_thinking"]
    data: str


_Heard = _Text | _ToolResult
_Said = _Text | _ToolUse | _Thinking | _RedactedThinking


class _UserMessage(Body):
    role: Literal["user"]
    content: Annotated[Items[Annotated[_Heard, by_member("type", _Heard)]], _FEW, _OR_TEXT]


class _AssistantMessage(Body):
    role: Literal["assistant"]
    content: Annotated[Items[Annotated[_Said, by_member("type", _Said)]], _FEW, _OR_TEXT]


class _TurnConfig(Body):
    effort: Effort | None = None


class _SystemMessage(Body):
    role: Literal["system"]
    content: Texts = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _TurnConfig = _TurnConfig()


_Turn = _UserMessage | _AssistantMessage | _SystemMessage
Turns = Annotated[
    Items[Annotated[_Turn, by_member("role", _Turn)]], Field(min_length=1, max_length=10_000)
]


def last_effort(turns: Sequence[_Turn]) -> str | None:
    """The effort that a system message set last."""
    efforts = (each.output_config.effort for each in turns[::-1] if each.role == "system")
    return next(filter(None, efforts), None)


def conversation(
    system: Sequence[_Text], turns: Sequence[_Turn], tokenizer: Tokenizer
) -> list[Message]:
    """The messages for the model's chat template. Consecutive turns of one role become one."""
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    parts: list[tuple[str, Sequence[_Block]]] = [("system", system)] + [
        (turn.role, turn.content)
        for at, turn in enumerate(turns)
        if turn.role != "system" or (turn.content and (turn.clear_at == "never" or at > last_user))
    ]
    messages: list[Message] = []
    for role, run in groupby(parts, lambda part: part[0]):
        blocks = [block for _, content in run for block in content]
        if role == "assistant":
            messages.append(_assistant(blocks))
        elif role == "user":
            messages += _user(blocks)
        elif text := _joined([_BILLING.sub("", each) for each in _texts(blocks)]):
            messages.append(Message("system", text))
    return fit_roles(messages, tokenizer)


def _texts(blocks: Sequence[_Block]) -> list[str]:
    return [block.text for block in blocks if isinstance(block, _Text)]


def _joined(texts: Sequence[str]) -> str:
    return "\n".join(filter(None, texts))


def _assistant(blocks: Sequence[_Block]) -> Message:
    thoughts = [
        block.thinking or opaque.omitted_thinking(block.signature)
        for block in blocks
        if isinstance(block, _Thinking)
    ]
    calls = [
        ToolCall(block.id, block.name, opaque.tool_arguments(block.input))
        for block in blocks
        if isinstance(block, _ToolUse)
    ]
    return Message("assistant", _joined(_texts(blocks)), None, _joined(thoughts) or None, calls)


def _user(blocks: Sequence[_Block]) -> Iterator[Message]:
    """Results go first, since templates expect them right after the calls."""
    results = [block.neutral() for block in blocks if isinstance(block, _ToolResult)]
    yield from results
    if (text := _joined(_texts(blocks))) or not results:
        yield Message("user", text)
