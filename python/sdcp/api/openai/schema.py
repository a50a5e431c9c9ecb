"""The bodies that clients send. A key is honoured, known to change nothing, or refused by name."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from sdcp.api.http.body import Body, Items
from sdcp.api.openai.errors import ApiError
from sdcp.api.openai.tools import AUTO, EarlierCall, ToolChoice, Tools
from sdcp.frontend.params import BadParameter, Params, check_integer
from sdcp.frontend.tools.formats import format_of
from sdcp.frontend.tools.toolset import ToolSet
from sdcp.models import Tokenizer
from sdcp.protocol.codes import M_LIMIT, Action, Rule
from sdcp.protocol.contract import MAX_TOP_LOGPROBS
from sdcp.router.request import Speculation

# What we do not implement, with the values that ask for nothing. Null is one for every key.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "repeat_penalty": (1,),
    "repetition_penalty": (1,),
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
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
# What only shapes the prompt or the contract, and can be large.
_SPENT: dict[str, Any] = {
    "logit_bias": True,
    "response_format": True,
    "tools": {"__all__": {"function": {"description", "parameters"}}},
}
_RULES = {rule.name.lower(): rule for rule in Rule}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _rule_number(value: object) -> object:
    if isinstance(value, str) and value not in _RULES:
        raise ValueError(f"must be a rule's number or one of {', '.join(_RULES)}")
    return _RULES[value].value if isinstance(value, str) else value


class Control(Body):
    """The `sdcp` member."""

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


class StreamOptions(Body):
    harmless = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class SamplingUpdate(Body):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class Generate(Body):
    """What the two completion routes share."""

    unsupported = _UNSUPPORTED
    harmless = _HARMLESS
    no_prompts: ClassVar[Mapping[str, object]]

    model: str = ""
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: Annotated[Items[str], BeforeValidator(_listed)] = []
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1)] = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, Any] = {}
    response_format: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sdcp: Control = Control()

    def params(self) -> Params:
        if self.max_completion_tokens is not None:
            check_integer("max_completion_tokens", self.max_completion_tokens, 1)
        if self.sdcp.resumable and not self.stream:
            raise BadParameter("sdcp.resumable", "needs stream to be true")
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise BadParameter("logit_bias", "must have token ids as its keys") from None
        return Params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=bias,
            logprobs=self._alternatives(),
            response_format=self.response_format,
            speculation=self.sdcp.speculation(),
        )

    def without_prompts(self) -> dict[str, Any]:
        """A body that gives the same reply, for a response whose sessions have begun."""
        spent = _SPENT | dict.fromkeys(self.no_prompts, True)
        rest = self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=spent)
        return {**rest, **self.no_prompts}

    @property
    def prompt_count(self) -> int:
        return 1

    def texts(self) -> list[str]:
        """Each text prompt, without what a template would add."""
        raise NotImplementedError

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        raise NotImplementedError

    def offer(self) -> ToolSet:
        return ToolSet([], AUTO, parallel=True)

    def _alternatives(self) -> int | None:
        raise NotImplementedError


def _prompt_list(value: object) -> list[object]:
    def is_tokens(item: object) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    if isinstance(value, str) or is_tokens(value):
        return [value]
    if isinstance(value, list) and all(isinstance(p, str) or is_tokens(p) for p in value):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of either")


class TextBody(Generate):
    no_prompts: ClassVar[Mapping[str, object]] = {"prompt": ""}

    prompt: Annotated[list[Any], BeforeValidator(_prompt_list)]
    max_tokens: int | None = 16  # null fills the context
    logprobs: int | None = None

    @property
    def prompt_count(self) -> int:
        return len(self.prompt)

    def texts(self) -> list[str]:
        return [prompt for prompt in self.prompt if isinstance(prompt, str)]

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        # Checked before encoding, which may add a BOS token.
        if not all(self.prompt):
            raise BadParameter("prompt", "is empty")
        return [tokenizer.encode(p) if isinstance(p, str) else p for p in self.prompt]

    def _alternatives(self) -> int | None:
        return self.logprobs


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
    reasoning_content: str | None = None
    tool_calls: Annotated[Items[EarlierCall], Field(max_length=1024)] = []
    tool_call_id: str | None = None

    def texts(self) -> list[str]:
        """All that a template might write."""
        texts = [part.text for part in self.content]
        texts += filter(None, (self.name, self.reasoning_content, self.tool_call_id))
        for call in self.tool_calls:
            texts += call.id, call.function.name, call.function.arguments
        return texts

    def turn(self, place: int) -> dict[str, Any]:
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise _missing(f"messages[{place}].content")
        if self.role == "tool" and self.tool_call_id is None:
            raise _missing(f"messages[{place}].tool_call_id")
        if self.tool_calls and self.role != "assistant":
            raise BadParameter(f"messages[{place}].tool_calls", "belongs in an assistant's message")
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.described() for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
        }


def _missing(param: str) -> ApiError:
    return ApiError(400, f"{param} is required", "missing_required_parameter", param)


class ChatBody(Generate):
    no_prompts: ClassVar[Mapping[str, object]] = {"messages": [{"role": "user", "content": ""}]}

    messages: Annotated[Items[_Message], Field(min_length=1, max_length=10_000)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tools: Tools = []
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True

    def texts(self) -> list[str]:
        parts = [text for message in self.messages for text in message.texts()]
        parts += (json.dumps(tool, ensure_ascii=False) for tool in self.offer().described())
        return ["\n".join(parts)]

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        turns = [message.turn(place) for place, message in enumerate(self.messages)]
        tools = self.offer().described()
        if tools or any(turn["tool_calls"] or turn["role"] == "tool" for turn in turns):
            return [format_of(tokenizer).prompt(tokenizer, turns, tools)]
        return [tokenizer.encode_chat(turns)]

    def offer(self) -> ToolSet:
        return ToolSet(self.tools, self.tool_choice, self.parallel_tool_calls)

    def _alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None
