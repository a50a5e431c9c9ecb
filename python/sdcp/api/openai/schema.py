"""OpenAI's request bodies, and their translation into the front end's `Request`."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.api.http.responses import ApiError
from sdcp.api.openai.tools import AUTO, EarlierCall, ToolChoice, Tools
from sdcp.frontend.params import BadParameter, FallbackFloat, Params, check_integer
from sdcp.frontend.request import Conversation, Message, Request, Tool, ToolCall
from sdcp.protocol.codes import M_LIMIT, Action, Rule
from sdcp.protocol.contract import MAX_TOP_LOGPROBS
from sdcp.router.request import Speculation

# What we do not implement, with the values that ask for nothing. Null is one for every key.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "repeat_penalty": (1,),
    "return_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
_HARMLESS = (
    "cache_prompt",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
# Left out of a resume note: these only shape the prompt or the contract, and can be large.
_SPENT: dict[str, Any] = {
    "allowed_token_ids": True,
    "bad_words": True,
    "chat_template_kwargs": True,
    "add_generation_prompt": True,
    "continue_final_message": True,
    "reasoning_effort": True,
    "thinking_budget_tokens": True,
    "thinking_token_budget": True,
    "logit_bias": True,
    "response_format": True,
    "tools": {"__all__": {"function": {"description", "parameters"}}},
}
_PARAMS = {field.name for field in fields(Params)}  # a member of such a name sets that field
_RULES = {rule.name.lower(): rule for rule in Rule}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _priority(value: object) -> int:
    """Ignores any value but an integer, as the first release ignored them all."""
    return min(max(value, -(2**63)), 2**63 - 1) if type(value) is int else 0


def _rule_number(value: object) -> object:
    if isinstance(value, str) and value not in _RULES:
        raise ValueError(f"must be a rule's number or one of {', '.join(_RULES)}")
    return _RULES[value].value if isinstance(value, str) else value


class Control(Body):
    """The `sdcp` member of a request: how to speculate, and what to report."""

    drafters: Annotated[Items[str] | None, BeforeValidator(_listed), Field(max_length=64)] = None
    rule: Annotated[int | None, BeforeValidator(_rule_number)] = None
    m_max: Annotated[int | None, Field(ge=1, le=M_LIMIT)] = None
    ladder: Annotated[
        Items[Literal["reduce", "switch", "self_decode", "fail"]] | None,
        Field(min_length=1, max_length=64),
    ] = None
    tokens: bool = False  # report each token's id, text and origin
    resumable: bool = False

    def speculation(self) -> Speculation:
        return Speculation(
            None if self.drafters is None else tuple(d for d in self.drafters if d != "none"),
            self.rule,
            self.m_max,
            None if self.ladder is None else tuple(Action[step.upper()] for step in self.ladder),
        )


class _StreamOptions(Body):
    harmless = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class SamplingUpdate(Body):
    """A change to the sampling of a running request."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class Generate(Body):
    """The members that text and chat completion requests share."""

    unsupported = _UNSUPPORTED
    harmless = _HARMLESS
    nullable = ("max_tokens",)
    no_prompts: ClassVar[Mapping[str, object]]

    model: str = ""
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = FallbackFloat(1)
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int = 0
    bad_words: Items[str] = []
    allowed_token_ids: Items[int] | None = None
    seed: int | None = None
    stop: Annotated[Items[str], BeforeValidator(_listed)] = []
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1)] = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, Any] = {}
    response_format: dict[str, Any] | None = None
    priority: Annotated[int, BeforeValidator(_priority)] = 0
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    sdcp: Control = Control()

    @abstractmethod
    def request(self) -> Request: ...

    def _params(self, logprobs: int | None) -> Params:
        if self.max_completion_tokens is not None:
            check_integer("max_completion_tokens", self.max_completion_tokens, 1)
        if self.sdcp.resumable and not self.stream:
            raise BadParameter("sdcp.resumable", "needs stream to be true")
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise BadParameter("logit_bias", "must have token ids as its keys") from None
        values = {name: value for name, value in self if name in _PARAMS and value is not None}
        values["max_tokens"] = self.max_completion_tokens or self.max_tokens
        values |= {"logit_bias": bias, "logprobs": logprobs, "speculation": self.sdcp.speculation()}
        return Params(**values)

    def without_prompts(self) -> dict[str, Any]:
        """The body without its large members, which is enough to continue its response."""
        spent = _SPENT | dict.fromkeys(self.no_prompts, True)
        rest = self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=spent)
        return {**rest, **self.no_prompts}


def _prompt_list(value: object) -> list[object]:
    def is_tokens(item: object) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    if isinstance(value, str) or is_tokens(value):
        return [value]
    if isinstance(value, list) and all(isinstance(p, str) or is_tokens(p) for p in value):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of either")


class TextBody(Generate):
    """The body of `/v1/completions`."""

    no_prompts: ClassVar[Mapping[str, object]] = {"prompt": ""}

    prompt: Annotated[list[Any], BeforeValidator(_prompt_list)]
    max_tokens: int | None = 16  # null fills the context
    logprobs: int | None = None

    def request(self) -> Request:
        return Request(self.prompt, self._params(self.logprobs), self.model, self.n)


class _Part(Body):
    harmless = ("cache_control", "prompt_cache_breakpoint")

    type: Literal["text"]
    text: str


def _parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Message(Body):
    harmless = ("annotations", "cache_control", "parsed", "provider_specific_fields")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_Part], Field(max_length=1024), BeforeValidator(_parts)] = []
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[Items[EarlierCall], Field(max_length=1024)] = []
    tool_call_id: str | None = None

    def neutral(self, place: int) -> Message:
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise _missing(f"messages[{place}].content")
        if self.role == "tool" and self.tool_call_id is None:
            raise _missing(f"messages[{place}].tool_call_id")
        if self.tool_calls and self.role != "assistant":
            raise BadParameter(f"messages[{place}].tool_calls", "belongs in an assistant's message")
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content),
            self.name,
            self.reasoning if self.reasoning_content is None else self.reasoning_content,
            [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            self.tool_call_id,
        )


def _missing(param: str) -> ApiError:
    return ApiError(400, f"{param} is required", "missing_required_parameter", param)


_Budget = Annotated[int | None, Field(ge=-1, lt=2**32)]  # -1 sets no limit


class ChatBody(Generate):
    """The body of `/v1/chat/completions`."""

    no_prompts: ClassVar[Mapping[str, object]] = {"messages": [{"role": "user", "content": ""}]}

    messages: Annotated[Items[_Message], Field(min_length=1, max_length=10_000)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tools: Tools = []
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Annotated[str | None, Field(pattern=r"^[a-z]{1,16}$")] = None
    thinking_token_budget: _Budget = None  # as vLLM names it
    thinking_budget_tokens: _Budget = None  # as llama-server does
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "needs logprobs to be true")
        params = self._params(self.top_logprobs if self.logprobs else None)
        messages = [message.neutral(place) for place, message in enumerate(self.messages)]
        tools = [Tool(**dict(tool.function)) for tool in self.tools]
        choice = self.tool_choice.neutral(self.parallel_tool_calls)
        budgets = (self.thinking_token_budget, self.thinking_budget_tokens)
        budget = min((each for each in budgets if each is not None and each >= 0), default=None)
        conversation = Conversation(messages, self._variables(), budget, self._ending())
        return Request([conversation], params, self.model, self.n, tools, choice)

    def _ending(self) -> Literal["new_turn", "continued", "closed"]:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise BadParameter("continue_final_message", "needs add_generation_prompt to be false")
        return "continued"

    def _variables(self) -> dict[str, Any]:
        """The template's. Many know only a switch, which an effort sets too, as in vLLM."""
        if (effort := self.reasoning_effort) is None:
            return self.chat_template_kwargs
        switch = {"enable_thinking": effort != "none"}
        return switch | self.chat_template_kwargs | {"reasoning_effort": effort}
