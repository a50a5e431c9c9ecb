"""The messages of a chat request."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.api.http.responses import ApiError
from sdcp.api.openai.tools import Called, EarlierCall
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Message, ToolCall


class _Part(Body):
    harmless = ("cache_control", "prompt_cache_breakpoint")

    type: Literal["text"]
    text: str


def _parts(value: object) -> object:
    """Reads null as no text, and a refusal as text."""
    if value is None:
        return []
    if not isinstance(value, list):
        return [{"type": "text", "text": value}] if isinstance(value, str) else value
    return [
        {"type": "text", "text": part.get("refusal")}
        if isinstance(part, dict) and part.get("type") == "refusal"
        else part
        for part in value
    ]


class _Message(Body):
    harmless = ("annotations", "cache_control", "id", "parsed", "provider_specific_fields")
    nullable = ("content",)

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Items[_Part], Field(max_length=1024), BeforeValidator(_parts)] = []
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: Items[dict[str, Any]] = []  # OpenRouter's
    thinking_blocks: Items[dict[str, Any]] = []  # LiteLLM's
    tool_calls: Annotated[Items[EarlierCall], Field(max_length=1024)] = []
    tool_call_id: str | None = None
    function_call: Called | None = None  # as before there were tools

    def check(self, place: str) -> None:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise _missing(f"{place}.content")
        if self.role == "tool" and self.tool_call_id is None:
            raise _missing(f"{place}.tool_call_id")
        for name in ("tool_calls", "function_call"):
            if getattr(self, name) and self.role != "assistant":
                raise BadParameter(f"{place}.{name}", "belongs in an assistant's message")

    def thinking(self) -> str | None:
        """The first form that has it. Signed and encrypted blocks mean nothing to a template."""
        for given in (self.reasoning_content, self.reasoning):
            if given is not None:
                return given
        texts = [block.get("thinking") for block in self.thinking_blocks]
        texts = texts or [
            each.get("text") or each.get("summary") for each in self.reasoning_details
        ]
        return "".join(text for text in texts if isinstance(text, str)) or None


Messages = Annotated[Items[_Message], Field(min_length=1, max_length=10_000)]


def neutral_messages(messages: Sequence[_Message]) -> list[Message]:
    """A `function` message answers the last `function_call`, for which an id is made up."""
    turns, function_id = [], "func00000"
    for place, each in enumerate(messages):
        each.check(f"messages[{place}]")
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in each.tool_calls]
        if (called := each.function_call) is not None and not calls:
            function_id = f"func{place:05}"
            calls.append(ToolCall(function_id, called.name, called.arguments))
        role = "system" if each.role == "developer" else each.role
        turn = Message(
            "tool" if role == "function" else role,
            "\n".join(part.text for part in each.content) or each.refusal or "",
            each.name,
            each.thinking(),
            calls,
            function_id if role == "function" else each.tool_call_id,
        )
        turns.append(turn)
    return turns


def _missing(param: str) -> ApiError:
    return ApiError(400, f"{param} is required", "missing_required_parameter", param)
