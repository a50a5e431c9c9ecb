"""The bodies of Anthropic's requests, and their translation into the front end's `Request`."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from sdcp.api.anthropic.blocks import Effort, Texts, Turns, conversation, last_effort
from sdcp.api.http.body import Body, Items, by_member, check_nesting
from sdcp.api.numbers import Integer
from sdcp.api.openai.tools import MAX_TOOLS, ToolName
from sdcp.api.parameters import SharedBody
from sdcp.frontend.chat.model import format_of
from sdcp.frontend.chat.syntax import dumps
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Conversation, Json, Request, Tool, ToolChoice
from sdcp.models import Tokenizer


class _Tool(Body):
    harmless = ("allowed_callers", "cache_control", "defer_loading", "eager_input_streaming")

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Annotated[Items[dict[str, Any]], Field(max_length=64)] = []
    strict: bool = False

    def neutral(self) -> Tool:
        examples = [f"Example input: {dumps(each)}" for each in self.input_examples]
        description = "\n".join(filter(None, (self.description, *examples)))
        return Tool(self.name, description or None, self.input_schema, self.strict)


def _check_schemas(tools: list[_Tool]) -> list[_Tool]:
    check_nesting([each for tool in tools for each in (tool.input_schema, *tool.input_examples)])
    return tools


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def neutral(self) -> ToolChoice:
        if (self.type == "tool") != (self.name is not None):
            raise BadParameter("tool_choice.name", 'must be given if, and only if, type is "tool"')
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, [], parallel)
        if self.name is None:
            return ToolChoice("required", [], parallel)
        return ToolChoice("required", [self.name], parallel=False)


class _ThinkingConfig(Body):
    harmless = ("block_binding",)

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[Integer | None, Field(ge=0, lt=2**32)] = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class _Format(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Body):
    harmless = ("task_budget",)

    effort: Effort | None = None
    format: _Format | None = None


class CountBody(SharedBody):
    """The body of `/v1/messages/count_tokens`. It may be that of a whole request."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"mcp_servers": ([],)}
    harmless = (
        "anthropic_beta",
        "anthropic_version",
        "betas",
        "billing_policy",
        "cache_control",
        "context_management",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "inference_geo",
        "metadata",
        "server_timeout_minutes",
        "service_tier",
        "speed",
    )

    system: Texts = []
    messages: Turns
    tools: Annotated[
        Items[Annotated[_Tool, by_member("type", _Tool)]],
        Field(max_length=MAX_TOOLS),
        AfterValidator(_check_schemas),
    ] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the earlier name of output_config.format
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: Integer | None = None
    stop_sequences: Items[str] = []

    def request(self, model_of: Callable[[str], ServedModel]) -> Request:
        if self.sdcp.resumable and not self.stream:
            raise BadParameter("sdcp.resumable", "needs stream to be true")
        params = self.params(
            stop=self.stop_sequences,
            response_format=self._response_format(),
        )
        prompt = self._conversation(model_of(self.model).tokenizer)
        tools = [tool.neutral() for tool in self.tools]
        return Request([prompt], params, self.model, 1, tools, self.tool_choice.neutral())

    def _response_format(self) -> Json | None:
        if self.output_format and self.output_config.format:
            raise BadParameter("output_format", "cannot be combined with output_config.format")
        if (asked := self.output_config.format or self.output_format) is None:
            return None
        return {"type": "json_schema", "json_schema": {"schema": asked.schema_}}

    def _conversation(self, tokenizer: Tokenizer) -> Conversation:
        messages = conversation(self.system, self.messages, tokenizer)
        prefill = messages[-1] if messages and messages[-1].role == "assistant" else None
        if prefill and prefill.tool_calls:
            raise BadParameter("messages", "must not end in a tool_use that has no tool_result")
        if prefill and not (prefill.content or prefill.reasoning_content):
            messages, prefill = messages[:-1], None
        if not messages:
            raise BadParameter("messages", "must have some content")
        ending: Literal["continued", "new_turn"] = "continued" if prefill else "new_turn"
        return Conversation(messages, self._variables(), self._budget(tokenizer), ending)

    def _variables(self) -> Json:
        """The template's. An effort alone turns thinking on, as `reasoning_effort` does."""
        variables: Json = {}
        if effort := last_effort(self.messages) or self.output_config.effort:
            variables = {"enable_thinking": True, "reasoning_effort": effort}
        if self.thinking is not None:
            variables["enable_thinking"] = self.thinking.is_on
        return variables | self.chat_template_kwargs

    def _budget(self, tokenizer: Tokenizer) -> int | None:
        """The most tokens of thinking. It is 0 for none, since some templates have no switch."""
        if self.thinking is None:
            return None
        if self.thinking.type == "enabled" and self.thinking.budget_tokens is None:
            raise BadParameter("thinking.budget_tokens", 'is required if type is "enabled"')
        if self.thinking.is_on:
            return self.thinking.budget_tokens
        return 0 if format_of(tokenizer).syntax.thinks else None


class MessagesBody(CountBody):
    """The body of `/v1/messages`."""

    max_tokens: Integer
