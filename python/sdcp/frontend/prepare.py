"""From the bytes of a request to prompts and parameters, without stalling the running streams."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from sdcp.aio import BoundedExecutor
from sdcp.api.http.uploads import Uploads
from sdcp.api.openai.errors import ApiError
from sdcp.api.openai.schema import ChatBody, Generate
from sdcp.api.options import ApiOptions
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.params import BadParameter, Params
from sdcp.models import Tokenizer
from sdcp.router.request import Overloaded
from sdcp.router.service import Router

_INLINE_BYTES = 2 << 10  # about a millisecond of tokenising
_LARGE_BYTES = 256 << 10
_SLICE_CHARS = 64 << 10


class PreparedRequest(NamedTuple):
    body: Generate
    model: ServedModel
    prompts: list[list[int]]
    params: Params


def _lane(max_calls: int, refusal: str) -> BoundedExecutor:
    return BoundedExecutor("sdcp-preparer", 1, max_calls, lambda: Overloaded(refusal))


class Preparer:
    def __init__(self, router: Router, models: Sequence[ServedModel], options: ApiOptions) -> None:
        self._router = router
        self._models = {model.target.name: model for model in models}
        self._options = options
        self.read = Uploads(options).read
        # Two, so that an ordinary prompt never waits behind a huge one.
        crowded = "too many long prompts are waiting to be tokenized"
        self._ordinary, self._large = _lane(1024, crowded), _lane(32, crowded)
        self._grammars = _lane(256, "too many schemas are waiting to be checked")

    def close(self) -> None:
        for lane in (self._ordinary, self._large, self._grammars):
            lane.close()

    def model(self, name: str) -> ServedModel:
        """No name means the first."""
        model = self._models.get(name or next(iter(self._models)))
        if model is None:
            served = ", ".join(self._models)
            message = f"the model {name[:200]!r} does not exist; this server has: {served}"
            raise ApiError(404, message, "model_not_found", "model")
        return model

    def context(self, model: ServedModel) -> int:
        """The longest that any verifier offers."""
        target = model.target
        verifiers = self._router.registry.shortlist(target, self._router.host.now())
        reported = (verifier.status.get("x_context", target.context) for verifier in verifiers)
        return max(reported, default=target.context)

    async def order(self, kind: type[Generate], data: bytes) -> PreparedRequest:
        contexts = {name: self.context(model) for name, model in self._models.items()}
        # A template can make a long prompt of a few tools.
        if len(data) <= _INLINE_BYTES and not (body := kind.parse(data)).offer():
            order = self._prepare(body, contexts)
        else:
            lane = self._ordinary if len(data) <= _LARGE_BYTES else self._large
            order = await lane.run(lambda: self._prepare(kind.parse(data), contexts))
        if order.params.constraint is not None:
            await self._grammars.run(lambda: order.params.vet("tools"))
        return order

    def _prepare(self, body: Generate, contexts: Mapping[str, int]) -> PreparedRequest:
        model = self.model(body.model)
        params = body.offer().enforce(body.params(), model.tokenizer)
        if body.n * body.prompt_count > self._options.max_choices:
            raise BadParameter(
                "n", f"times the number of prompts may be at most {self._options.max_choices}"
            )
        context = contexts[model.target.name]
        if any(_far_too_long(text, model.tokenizer, context) for text in body.texts()):
            raise _too_long(body, f"over {context}", context)
        prompts = body.prompts(model.tokenizer)
        if (longest := max(map(len, prompts))) >= context:
            raise _too_long(body, str(longest), context)
        return PreparedRequest(body, model, prompts, params)


def _far_too_long(text: str, tokenizer: Tokenizer, context: int) -> bool:
    """Counts slice by slice, because tokenising 8 MB at once takes a gigabyte of memory."""
    if len(text) <= _LARGE_BYTES:
        return False
    starts = range(0, len(text), _SLICE_CHARS)
    counts = (len(tokenizer.encode(text[at : at + _SLICE_CHARS], False)) for at in starts)
    return any(total > 2 * context for total in accumulate(counts))


def _too_long(body: Generate, tokens: str, context: int) -> ApiError:
    return ApiError(
        400,
        f"the prompt is too long: it has {tokens} tokens, and the model's maximum "
        f"context length is {context} tokens, the answer included",
        "context_length_exceeded",
        "messages" if isinstance(body, ChatBody) else "prompt",
    )
