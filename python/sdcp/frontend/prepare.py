"""Checks and tokenizes requests, on other threads if that would stall the running streams."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from sdcp.aio import BoundedExecutor
from sdcp.frontend.chat.model import ModelFormat, format_of
from sdcp.frontend.chat.reader import Reading
from sdcp.frontend.chat.toolset import ToolSet
from sdcp.frontend.completion import NO_CHAT, ChatTerms, ServedModel
from sdcp.frontend.enforce import enforce
from sdcp.frontend.fitting import check_bans, check_vocabulary, fit, stop_tokens
from sdcp.frontend.params import BadParameter, Params, naming_constraint
from sdcp.frontend.prompts import PromptTooLong, encode_all
from sdcp.frontend.request import Conversation, Request
from sdcp.protocol.messages import Options
from sdcp.router.request import BadRequest, Overloaded
from sdcp.router.service import Router

log = logging.getLogger(__name__)

T = TypeVar("T")

_INLINE_BYTES = 2 << 10  # about a millisecond of tokenising
_LARGE_BYTES = 256 << 10
MAX_BIASES = 1 << 23  # entries of logit_bias, or of allowed_token_ids, times choices
REPLY_BYTES = 512 << 20
# What a choice holds in memory for each token, until its reply has been sent.
_PROMPT_TOKEN_BYTES, _OUTPUT_TOKEN_BYTES = 16, 384
_LOGPROBS_BYTES, _LOGPROB_BYTES = 64, 8


class UnknownModel(BadRequest):
    """The request names a model that is not served."""

    param = "model"


class PreparedRequest(NamedTuple):
    """A request that is ready to run: prompts are tokens, and `params` has the tools' grammar."""

    model: ServedModel
    prompts: list[list[int]]
    params: Params
    n: int
    tools: ToolSet
    reading: Reading | None = None  # None unless it is a chat
    chat: ChatTerms = NO_CHAT
    constraint_name: str = ""


def _lane(max_calls: int, refusal: str) -> BoundedExecutor:
    return BoundedExecutor("sdcp-preparer", 1, max_calls, lambda: Overloaded(refusal))


class Preparer:
    """Prepares requests for the served models, and owns the threads that do so."""

    def __init__(
        self,
        router: Router,
        models: Sequence[ServedModel],
        max_choices: int,
        reply_bytes: int = REPLY_BYTES,
    ) -> None:
        self.models = {model.target.name: model for model in models}
        for model in models:
            _report_refusal(model)
        self.router = router
        self._max_choices = max_choices
        self._reply_bytes = reply_bytes
        # Two, so that an ordinary prompt never waits behind a huge one.
        crowded = "too many long prompts are waiting to be tokenized"
        self._ordinary, self._large = _lane(1024, crowded), _lane(32, crowded)
        self._grammars = _lane(256, "too many schemas are waiting to be checked")

    def close(self) -> None:
        for lane in (self._ordinary, self._large, self._grammars):
            lane.close()

    def model(self, name: str) -> ServedModel:
        """The served model of this name, or the first if the name is empty."""
        if (model := self.models.get(name or next(iter(self.models)))) is None:
            served = ", ".join(self.models)
            raise UnknownModel(
                f"the model {name[:200]!r} does not exist; this server has: {served}"
            )
        return model

    def context(self, model: ServedModel) -> int:
        """The longest context that any of the model's verifiers offers."""
        return self.router.registry.context(model.target, self.router.host.now())

    async def prepare(
        self, decode: Callable[[], Request], size_bytes: int = 0, party: Hashable = None
    ) -> PreparedRequest:
        """Prepares what `decode` returns. A large request is decoded on another thread too.

        Parties take turns on those threads.
        """
        contexts = {name: self.context(model) for name, model in self.models.items()}
        # A template can make a long prompt of a few tools.
        if size_bytes <= _INLINE_BYTES and not (request := decode()).tools:
            prepared = self._prepare(request, contexts)
        else:
            prepared = await self.aside(
                lambda: self._prepare(decode(), contexts), size_bytes, party
            )
        if _is_constrained(prepared.params, prepared.tools):
            prepared = await self._grammars.run(partial(_with_grammar, prepared), party)
        return prepared

    async def aside(self, work: Callable[[], T], size_bytes: int, party: Hashable = None) -> T:
        """Runs work on a request of this size on another thread."""
        lane = self._ordinary if size_bytes <= _LARGE_BYTES else self._large
        return await lane.run(work, party)

    def tokenize(self, request: Request) -> tuple[ServedModel, list[list[int]]]:
        """A request's prompts as tokens, even if they overflow the context. It blocks."""
        model, tools = self.model(request.model), ToolSet(request.tools, request.tool_choice)
        context = model.target.context
        return model, encode_all(request, model.tokenizer, tools.described, context, True)

    def _prepare(self, request: Request, contexts: Mapping[str, int]) -> PreparedRequest:
        model = self.model(request.model)
        tokenizer, context = model.tokenizer, contexts[model.target.name]
        tools = ToolSet(request.tools, request.tool_choice)
        check_vocabulary(request.params, model.target.vocab)
        params = fit(request.params, tokenizer, model.defaults, model.target)
        if request.n * len(request.prompts) > (most := self._max_choices):
            raise BadParameter("n", f"times the number of prompts may be at most {most}")
        if not (all(request.prompts) or request.suffix):  # before encoding adds a BOS token
            raise BadParameter("prompt", "is empty")
        prompts = encode_all(request, tokenizer, tools.described, context)
        reading, chat = None, NO_CHAT
        if isinstance(conversation := request.prompts[0], Conversation):
            form = format_of(tokenizer)
            types, begun = tools.types(form.syntax), form.begun(conversation, prompts[0])
            reading = Reading(types, tools.parallel, model.inline_reasoning, begun)
            state = form.thinking_at(prompts[0], begun)
            if _skips_thinking(params, reading) and state == "open":
                prompts[0] += form.end_of_thinking(then_answer=True)
                reading, state = reading._replace(begun=None), "closed"
            budget = _thinking_options(conversation, form, state, tools)
            chat = ChatTerms(form.turn_ends, budget)
        elif request.suffix and tokenizer.infill:
            chat = ChatTerms(tokenizer.infill.ends, {})
        if (longest := max(map(len, prompts))) + (params.max_tokens != 0) > context:
            raise PromptTooLong(request.prompts[0], str(longest), context)
        params = self._within_budget(params, prompts, request.n, context)
        stops = stop_tokens(params, tokenizer, chat.turn_ends)
        check_bans(params, stops, _is_constrained(params, tools))
        name = request.constraint_name
        return PreparedRequest(model, prompts, params, request.n, tools, reading, chat, name)

    def _within_budget(
        self, params: Params, prompts: list[list[int]], n: int, context: int
    ) -> Params:
        """Limits an answer that has no limit to what fits, and refuses any other that may not.

        A prediction is cut to the memory that is then left.
        """
        choices = n * len(prompts)
        for name in ("logit_bias", "allowed_token_ids"):
            if len(getattr(params, name) or ()) > (most := MAX_BIASES // choices):
                raise BadParameter(name, f"may have at most {most} entries for {choices} choices")
        token_bytes = _OUTPUT_TOKEN_BYTES
        if params.logprobs is not None:
            token_bytes += _LOGPROBS_BYTES + _LOGPROB_BYTES * (1 + params.logprobs)
        reason = f"since a reply may take {self._reply_bytes} bytes of memory"
        prompt_tokens, prompt_bytes = n * sum(map(len, prompts)), _PROMPT_TOKEN_BYTES
        if params.prompt_logprobs is not None:
            prompt_bytes += _LOGPROBS_BYTES + _LOGPROB_BYTES * (2 + params.prompt_logprobs)
            if prompt_tokens > (most := self._reply_bytes // prompt_bytes):
                complaint = f"may have at most {most} tokens to score over all choices, {reason}"
                raise BadParameter("prompt", complaint)
        left = max(0, self._reply_bytes - prompt_bytes * prompt_tokens)
        most, longest = left // (choices * token_bytes), context - min(map(len, prompts))
        if params.max_tokens is not None:
            longest = min(longest, params.max_tokens)
        if longest > most:
            if params.max_tokens is not None or most < max(1, params.min_tokens):
                complaint = f"may be at most {most} for {choices} such choices, {reason}"
                raise BadParameter("max_tokens", complaint)
            params, longest = replace(params, max_tokens=most), most
        spare = (left // choices - longest * token_bytes) // _PROMPT_TOKEN_BYTES
        if len(params.prediction) > spare:
            params = replace(params, prediction=params.prediction[:spare])
        return params


def _report_refusal(model: ServedModel) -> None:
    """Finds a model's format ahead of its first chat, and says if that rules out tools."""
    if (refusal := format_of(model.tokenizer).refusal) and model.tokenizer.has_chat_template:
        log.warning("%s cannot use tools with its chat template: %s", model.target.name, refusal)


def _is_constrained(params: Params, tools: ToolSet) -> bool:
    return params.constraint is not None or tools.enforced


def _skips_thinking(params: Params, reading: Reading) -> bool:
    """Whether thinking would share the text with an answer that has to follow a grammar."""
    return reading.inline and params.constraint is not None


def _with_grammar(request: PreparedRequest) -> PreparedRequest:
    params, reading = request.params, request.reading
    form = None if reading is None else format_of(request.model.tokenizer)
    thinks = reading is not None and not _skips_thinking(params, reading)
    begun = None if reading is None else reading.begun
    with naming_constraint(request.constraint_name):
        params = enforce(params, request.tools, form, request.prompts[0], thinks, begun)
    return request._replace(params=params)


def _thinking_options(
    conversation: Conversation, form: ModelFormat, state: str, tools: ToolSet
) -> Options:
    if conversation.thinking_budget is None or state == "closed":
        return {}
    markers = form.plain.syntax.thinking
    return {
        "thinking": {
            "budget": conversation.thinking_budget,
            "opened": state == "open",
            "open": markers.open,
            "close": markers.close,
            "start": form.start_of_thinking(),
            "end": form.end_of_thinking(then_answer=not tools.names),
        }
    }
