"""OpenAI's request bodies, and their translation into the front end's `Request`."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.api.numbers import WHOLE, Flag, Integer, whole
from sdcp.api.openai.history import Messages, neutral_messages
from sdcp.api.openai.structured import KINDS, Choices, Schema, StructuredOutputs, constraint_of
from sdcp.api.openai.tools import AUTO, ToolChoice, Tools
from sdcp.api.parameters import SharedBody, listed, with_effort
from sdcp.frontend.params import (
    BadParameter,
    Params,
    check_integer,
    naming_constraint,
)
from sdcp.frontend.request import Conversation, Request, Tool
from sdcp.protocol.contract import MAX_TOP_LOGPROBS

# What we do not implement, with the values that ask for nothing. Null is one for every key.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "repeat_penalty": (1,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncation_side": ("left",),
    "typical_p": (1,),
    "use_beam_search": (False,),
}
# For OpenAI's own caches, billing and logs, in each of its APIs.
HINTS = (
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "user",
)
_HARMLESS = (
    "cache_prompt",
    "guided_decoding_backend",
    "metadata",
    "parallel_tool_calls",
    *HINTS,
    "store",
    "verbosity",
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
    "prediction": True,
    "cache_salt": True,
    "suffix": True,
    "truncate_prompt_tokens": True,
    "structured_outputs": True,
    **dict.fromkeys(KINDS, True),
    "response_format": True,
    "tools": {"__all__": {"function": {"description", "parameters"}}},
}


def _limit(value: object) -> object:
    """-1 sets no limit, as in llama-server."""
    return None if value == -1 else whole(value)


class _StreamOptions(Body):
    harmless = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: Flag = False  # with `include_usage`, every event has the usage so far


class SamplingUpdate(Body):
    """A change to the sampling of a running request."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None


_Limit = Annotated[int | None, BeforeValidator(_limit)]


class Generate(SharedBody):
    """The members that text and chat completion requests share."""

    unsupported = _UNSUPPORTED
    harmless = _HARMLESS
    nullable = ("max_tokens",)
    no_prompts: ClassVar[Mapping[str, object]]

    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    stop: Annotated[Items[str], BeforeValidator(listed)] = []
    n: Annotated[int, Field(ge=1), WHOLE] = 1
    logit_bias: dict[str, Any] = {}
    response_format: dict[str, Any] | None = None
    stream_options: _StreamOptions = _StreamOptions()
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_choice: Choices | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None  # these two as llama-server names them
    grammar: str | None = None
    truncate_prompt_tokens: Annotated[int | None, Field(ge=-1), WHOLE] = None
    add_special_tokens: bool | None = None
    skip_special_tokens: Flag = True
    include_stop_str_in_output: Flag = False
    return_token_ids: Flag = False
    prompt_logprobs: Annotated[int | None, Field(ge=0, le=MAX_TOP_LOGPROBS), WHOLE] = None

    @abstractmethod
    def request(self) -> Request: ...

    def _request(self, prompts: list[Any], logprobs: int | None, echo: bool = False) -> Request:
        if self.truncate_prompt_tokens == 0:
            raise BadParameter("truncate_prompt_tokens", "needs to be -1, or at least 1")
        if self.prompt_logprobs and self.stream:
            raise BadParameter("prompt_logprobs", "needs stream to be false")
        scored = (None if self.stream else self.prompt_logprobs, logprobs if echo else None)
        alternatives = max((each for each in scored if each is not None), default=None)
        name, constraint = constraint_of(dict(self))
        with naming_constraint(name):
            params = self._params(logprobs=logprobs, prompt_logprobs=alternatives, **constraint)
        return Request(
            prompts,
            params,
            self.model,
            self.n,
            add_special_tokens=self.add_special_tokens,
            truncate=self.truncate_prompt_tokens,
            constraint_name=name,
        )

    def _params(self, **derived: Any) -> Params:
        if self.max_completion_tokens is not None:
            check_integer("max_completion_tokens", self.max_completion_tokens, 1)
        if self.sdcp.resumable and not self.stream:
            raise BadParameter("sdcp.resumable", "needs stream to be true")
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise BadParameter("logit_bias", "must have token ids as its keys") from None
        limit = self.max_completion_tokens or self.max_tokens
        return self.params(**{"max_tokens": limit, "logit_bias": bias} | derived)

    def without_prompts(self) -> dict[str, Any]:
        """The body without its large members, which is enough to continue its response."""
        spent = _SPENT | dict.fromkeys(self.no_prompts, True)
        rest = self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=spent)
        return {**rest, **self.no_prompts}


def _prompt_list(value: object) -> list[object]:
    def read(item: object) -> object:
        """A text or a list of token ids, or else None."""
        if not isinstance(item, list):
            return item if isinstance(item, str) else None
        tokens = [*map(whole, item)]
        return tokens if all(type(token) is int for token in tokens) else None

    if (single := read(value)) is not None:
        return [single]
    if isinstance(value, list) and None not in (prompts := [*map(read, value)]):
        return prompts
    raise ValueError("must be a string, a list of token ids, or a list of either")


class TextBody(Generate):
    """The body of `/v1/completions`."""

    no_prompts: ClassVar[Mapping[str, object]] = {"prompt": ""}

    prompt: Annotated[list[Any], BeforeValidator(_prompt_list)]
    max_tokens: _Limit = 16  # null fills the context
    logprobs: Integer | None = None
    echo: Flag = False
    suffix: str = ""

    def request(self) -> Request:
        for name in ("echo", "truncate_prompt_tokens"):
            if self.suffix and getattr(self, name):
                raise BadParameter("suffix", f"cannot be combined with {name}")
        return self._request(self.prompt, self.logprobs, self.echo)._replace(suffix=self.suffix)


_Budget = Annotated[int | None, Field(ge=-1, lt=2**32), WHOLE]  # -1 sets no limit


class ChatBody(Generate):
    """The body of `/v1/chat/completions`."""

    no_prompts: ClassVar[Mapping[str, object]] = {"messages": [{"role": "user", "content": ""}]}

    messages: Messages
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), WHOLE] = 0
    tools: Tools = []
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Annotated[str | None, Field(pattern=r"^[a-z]{1,16}$")] = None
    thinking_token_budget: _Budget = None  # as vLLM names it
    thinking_budget_tokens: _Budget = None  # as llama-server does
    add_generation_prompt: Flag | None = None
    continue_final_message: Flag = False

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "needs logprobs to be true")
        messages = neutral_messages(self.messages)
        tools = [Tool(**dict(tool.function)) for tool in self.tools]
        choice = self.tool_choice.neutral(self.parallel_tool_calls)
        budgets = (self.thinking_token_budget, self.thinking_budget_tokens)
        budget = min((each for each in budgets if each is not None and each >= 0), default=None)
        variables = with_effort(self.chat_template_kwargs, self.reasoning_effort)
        conversation = Conversation(messages, variables, budget, self._ending())
        request = self._request([conversation], self.top_logprobs if self.logprobs else None)
        return request._replace(tools=tools, tool_choice=choice)

    def _ending(self) -> Literal["new_turn", "continued", "closed"]:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise BadParameter("continue_final_message", "needs add_generation_prompt to be false")
        return "continued"
