"""The body of a request for a response, and its translation into the front end's `Request`."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sdcp.api.http.body import Body, Items, by_member, check_nesting
from sdcp.api.http.responses import ApiError, to_json
from sdcp.api.numbers import Integer
from sdcp.api.openai.schema import HINTS
from sdcp.api.parameters import SharedBody, listed, with_effort
from sdcp.api.responses.items import Input, Item, messages_of
from sdcp.api.responses.tools import AUTO, Choice, Tools
from sdcp.api.responses.writer import PREFIX
from sdcp.frontend.chat.roles import fit_roles
from sdcp.frontend.jobs import Job
from sdcp.frontend.params import BadParameter
from sdcp.frontend.prompts import PromptTooLong
from sdcp.frontend.request import Conversation, Json, Request
from sdcp.models import Tokenizer
from sdcp.protocol.contract import MAX_TOP_LOGPROBS

MAX_LOGPROBS = 1 << 15  # tokens and their alternatives, which four events each hold whole

_NAMES = {"max_tokens": "max_output_tokens", "response_format": "text.format", "messages": "input"}


class _PlainFormat(Body):
    type: Literal["text", "json_object"]

    def neutral(self) -> Json:
        return {"type": self.type}


class _SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    schema_: Annotated[dict[str, Any], AfterValidator(check_nesting)] = Field(alias="schema")
    strict: bool = False

    def neutral(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_, "strict": self.strict}}


_Format = _PlainFormat | _SchemaFormat


class _TextOptions(Body):
    format: Annotated[_Format, by_member("type", _Format)] = _PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"


class _ReasoningOptions(Body):
    harmless = ("context", "generate_summary", "mode", "summary")

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


_Label = Annotated[str, Field(max_length=512)]


class CreateBody(SharedBody):
    """The body of `/v1/responses`."""

    harmless = (
        "background_options",
        "client_metadata",
        "context_management",
        "max_tool_calls",  # which counts only hosted tools
        *HINTS,
        "storage_routing",
        "stream_options",
    )

    instructions: str | None = None
    input: Input = []
    previous_response_id: Annotated[str | None, Field(max_length=128)] = None
    tools: Tools = []
    tool_choice: Choice = AUTO
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Annotated[Items[str], Field(max_length=64)] = []
    top_logprobs: Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    max_output_tokens: Annotated[Integer | None, Field(ge=1)] = None
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[_Label, _Label], Field(max_length=16)] = {}
    store: bool = True
    background: bool = False
    # Beyond OpenAI's, with the names that they have in a chat.
    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: Annotated[Integer | None, Field(ge=0, lt=2**32)] = None
    stop: Annotated[Items[str], BeforeValidator(listed)] = []

    def request(self, items: Sequence[Item], tokenizer: Tokenizer) -> Request:
        """The request that continues a conversation of these items."""
        if self.background and not self.store:
            raise BadParameter("background", "needs store to be true")
        if self.sdcp.resumable:
            raise BadParameter("sdcp.resumable", "is for other routes; set background instead")
        if self.sdcp.tokens:
            raise BadParameter("sdcp.tokens", "is not supported on this route")
        if not items:
            raise ApiError(400, "input is required", "missing_required_parameter", "input")
        params = self.params(
            max_tokens=self._max_tokens(),
            logprobs=self._logprobs(),
            response_format=self.text.format.neutral(),
        )
        variables = with_effort(self.chat_template_kwargs, self.reasoning.effort)
        messages = fit_roles(messages_of(self.instructions, items), tokenizer)
        conversation = Conversation(messages, variables, self.thinking_token_budget)
        tools = [function for tool in self.tools for function in tool.functions()]
        choice = self.tool_choice.neutral(self.parallel_tool_calls)
        return Request([conversation], params, self.model, 1, tools, choice)

    def _logprobs(self) -> int | None:
        asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if asked else None

    def _max_tokens(self) -> int | None:
        if self._logprobs() is None:
            return self.max_output_tokens
        most = MAX_LOGPROBS // (1 + self.top_logprobs)
        if (self.max_output_tokens or 0) > most:
            raise BadParameter("max_output_tokens", f"may be at most {most} with these logprobs")
        return self.max_output_tokens or most

    def shown(self) -> Json:
        """The members that a response object repeats. It blocks."""
        members = self.model_dump(include={"tools", "text"}, by_alias=True, exclude_none=True)
        try:
            to_json(members)
        except ValueError:
            raise ApiError(400, "a schema has NaN or Infinity, which JSON lacks") from None
        plain = (
            "background",
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "previous_response_id",
            "store",
            "top_logprobs",
            "truncation",
        )
        members |= {name: getattr(self, name) for name in plain}
        reasoning = {"effort": self.reasoning.effort, "summary": None}
        return members | {"tool_choice": self.tool_choice.shown(), "reasoning": reasoning}


def first_response(shown: Json, job: Job) -> Json:
    """A job's response object, before any output."""
    params = job.request.params
    return {
        "id": PREFIX + job.id,
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "status": "in_progress",
        "model": job.request.model.target.name,
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "temperature": params.temperature,
        "top_p": params.top_p,
        **shown,
    }


@contextmanager
def own_names() -> Iterator[None]:
    """Gives the front end's errors the names that parameters have in this API."""
    try:
        yield
    except BadParameter as error:
        param = _NAMES.get(error.param, error.param)
        if param.startswith("tools["):  # its place counts functions, and the message has its name
            param = "tools"
        raise BadParameter(param, error.complaint) from None
    except PromptTooLong as error:
        error.param = "input"
        raise
