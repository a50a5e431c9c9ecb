"""One choice of a request: starts a session at the router, and detokenizes its output."""

import asyncio
import struct
import time
from collections.abc import AsyncIterator, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from sdcp.frontend.fitting import fit, stop_tokens
from sdcp.frontend.params import Params
from sdcp.models import TextStream, Tokenizer
from sdcp.protocol import origins
from sdcp.protocol.messages import Options
from sdcp.protocol.origins import Origin, Tally
from sdcp.router.generation import Generation
from sdcp.router.request import OPEN_SCOPE, Chunk, FinishReason, Request, Target
from sdcp.router.service import Router

_SLICE_TOKENS = 128


@dataclass(frozen=True)
class ServedModel:
    """A target model and its tokenizer."""

    target: Target
    tokenizer: Tokenizer
    # By the name of a field of `Params`, for requests that do not give it.
    defaults: Mapping[str, float | int] = field(default_factory=dict, hash=False)
    inline_reasoning: bool = False  # thinking stays in the content


class ChatTerms(NamedTuple):
    """What a chat, or a prompt with a suffix, adds to the sessions of its choices."""

    turn_ends: tuple[int, ...]  # stop tokens, unless the model's own are ignored
    options: Options


NO_CHAT = ChatTerms((), {})


class Logprob(NamedTuple):
    """An output token's log probability, and those of its alternatives."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, best first


class Delta(NamedTuple):
    """The output that one or more rounds added. Each list has an entry for each token."""

    text: str
    token_ids: list[int]
    pieces: list[str]  # the text that each token released; held-back text comes with a later one
    origins: list[Origin] | None  # None from a verifier without extensions
    logprobs: list[Logprob] | None  # None unless asked for
    finish_reason: FinishReason | None  # set on the last delta
    rejected: int = 0  # draft tokens that these rounds threw away


class ListedToken(NamedTuple):
    """An output token as a reply lists it, under these names."""

    id: int
    text: str
    origin: Origin | None


def listed_tokens(delta: Delta) -> Iterator[ListedToken]:
    names = delta.origins or (None,) * len(delta.token_ids)
    return map(ListedToken._make, zip(delta.token_ids, delta.pieces, names, strict=True))


def split_by_token(delta: Delta) -> Iterator[Delta]:
    """A delta for each token. One without tokens stays as it is."""
    if not delta.token_ids:
        yield delta
    for at, piece in enumerate(delta.pieces):
        span = slice(at, at + 1)
        origin = delta.origins and delta.origins[span]
        logprob = delta.logprobs and delta.logprobs[span]
        finish = delta.finish_reason if span.stop == len(delta.pieces) else None
        yield Delta(piece, delta.token_ids[span], [piece], origin, logprob, finish)


class Completion:
    """A stream of deltas, to be iterated once. Leaving its `with` block ends the session.

    `token_ids` ends with the stop token, or with the token that completed a stop string; `text`
    shows neither.
    """

    _keeps_logprobs = True  # else they are only in the deltas

    def __init__(self, generation: Generation, model: ServedModel, params: Params) -> None:
        request = generation.request
        self.generation = generation
        self.id = generation.id  # the session identifier, as in logs
        self.params = params
        self.token_ids: list[int] = []
        kept = self._keeps_logprobs and params.logprobs is not None
        self.logprobs: list[Logprob] | None = [] if kept else None
        self.finish_reason: FinishReason | None = None
        self.first_token_s: float | None = None
        self.decode_tokens_per_s: float | None = None  # None until a second delta has tokens
        keeps_stop = params.include_stop_str_in_output
        self._stop_tokens = frozenset(() if keeps_stop else request.stop_tokens)
        self._stream = TextStream(model.tokenizer, request.prompt, params.stop, keeps_stop)
        self._texts: list[str] = []
        self._origins: bytearray | None = bytearray()
        self._started_at = time.monotonic()
        self._first_count = 0

    @classmethod
    async def start(
        cls,
        router: Router,
        model: ServedModel,
        prompt: Sequence[int],
        params: Params,
        choice: int = 0,
        scope: bytes = OPEN_SCOPE,
        note: bytes | None = None,
        trace: str = "",
        chat: ChatTerms = NO_CHAT,
    ) -> Self:
        """Starts a session, with a seed for this `choice`. Raises what `Router.generate` does."""
        started_at = time.monotonic()
        params = fit(params, model.tokenizer, model.defaults, model.target)
        request = Request(
            model.target,
            list(prompt),
            params.max_tokens,
            stop_tokens(params, model.tokenizer, chat.turn_ends),
            params.sampling(choice),
            params.options() | chat.options,
            params.speculation,
            scope,
            note,
            params.priority,
            trace,
            () if isinstance(params.prediction, str) else params.prediction,
            params.cache_salt,
        )
        completion = cls(await router.generate(request), model, params)
        completion._started_at = started_at
        return completion

    @classmethod
    def resume(cls, generation: Generation, model: ServedModel, params: Params) -> Self:
        """Wraps an adopted generation, whose sampling may have changed since it began."""
        sampling = generation.sampling
        params = params.with_profile(
            temperature=sampling["temperature_milli"] / 1000,
            top_p=sampling.get("top_p_milli", 1000) / 1000,
            top_k=sampling.get("top_k", 0),
        )
        # These may be defaults of the model, which the router that began it applied.
        options = generation.request.options
        params = replace(
            params,
            min_p=options.get("min_p_micro", 0) / 1_000_000,
            repetition_penalty=options.get("repetition_milli", 1000) / 1000,
        )
        return cls(generation, model, params)

    def skip(self, count: int) -> AsyncIterator[Delta]:
        """Yields the first tokens of an adopted generation. Iteration starts after them."""
        return self._slices(self.generation.beginning(count))

    def show_special(self, tokens: Container[int]) -> None:
        """Makes text of these special tokens, unless they stop the output. Call it first."""
        self._stream.shown = tokens

    @property
    def prompt_logprobs(self) -> list[Logprob] | None:
        """One for each prompt token after the first, if asked for. Known with the first delta."""
        if self.params.prompt_logprobs is None:
            return None
        return [*map(read_logprob, self.generation.prompt_logprobs)]

    def logprob_entries(self, start: int, stop: int) -> list[bytes]:
        """The logprobs of some of the output's tokens, as `read_logprob` takes them."""
        return self.generation.session.transcript.chunk(start, stop).logprobs or []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the output, if any did."""
        return self._stream.match

    @property
    def tally(self) -> Tally | None:
        """Rounds, drafted and accepted behind `token_ids`. None without extensions."""
        return None if self._origins is None else origins.tally(self._origins)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Ends the session. It does nothing once the completion has finished."""
        self.generation.cancel()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        """Yields the deltas. Raises GenerationFailed if the session fails or is cancelled."""
        if self.finish_reason is not None:
            return
        try:
            async for chunk in self.generation.after(len(self.token_ids)):
                async for delta in self._slices(chunk):
                    if delta.finish_reason is not None:
                        self.cancel()  # at a stop string the session would run on
                    yield delta
                if self.finish_reason is not None:
                    return
        finally:
            self.cancel()

    async def wait(self) -> Self:
        """Runs to the end, in place of iterating."""
        async for _ in self:
            pass
        return self

    async def update_sampling(self, **changes: Any) -> int:
        """Changes temperature, top_p or top_k, and returns the first round that obeys."""
        profile = {key: getattr(self.params, key) for key in ("temperature", "top_p", "top_k")}
        params = self.params.with_profile(**profile | changes)
        sampling = replace(params, seed=None).sampling()
        if "seed" in self.generation.sampling:
            sampling["seed"] = self.generation.sampling["seed"]
        from_round = await self.generation.update_sampling(sampling)
        self.params = params
        return from_round

    async def _slices(self, chunk: Chunk) -> AsyncIterator[Delta]:
        """Detokenizes in slices, as a resumed response's one long chunk would stall others."""
        tokens, marks, logprobs, finish = chunk
        for start in range(0, max(len(tokens), 1), _SLICE_TOKENS):
            if start:
                await asyncio.sleep(0)
            span = slice(start, start + _SLICE_TOKENS)
            ending = finish if span.stop >= len(tokens) else None
            yield self._take(
                Chunk(tokens[span], marks and marks[span], logprobs and logprobs[span], ending)
            )
            if self.finish_reason is not None:
                return

    def _take(self, chunk: Chunk) -> Delta:
        pieces = []
        for before, token in enumerate(chunk.tokens, len(self.token_ids)):
            stops = before >= self.params.min_tokens
            # A special one shows no text either way, and may complete a stop string.
            hidden = token in self._stop_tokens and self._stream.spell(token)
            pieces.append("" if hidden else self._stream.push(token, stops))
            if self._stream.stopped:
                break
        rest = "" if chunk.finish is None else self._stream.flush()
        text = "".join(pieces) + rest
        if pieces:
            pieces[-1] += rest
        self.finish_reason = "stop" if self._stream.stopped else chunk.finish
        count = len(pieces)
        self._texts.append(text)
        self.token_ids += chunk.tokens[:count]
        names = logprobs = None
        rejected = 0
        if chunk.origins is None or self._origins is None:
            self._origins = None
        else:
            self._origins += chunk.origins[:count]
            names = [origins.name(origin) for origin in chunk.origins[:count]]
            tally = origins.tally(chunk.origins[:count])
            rejected = tally.drafted - tally.accepted
        if chunk.logprobs is not None:
            logprobs = [read_logprob(entry) for entry in chunk.logprobs[:count]]
            if self.logprobs is not None:
                self.logprobs += logprobs
        if count:
            self._time()
        return Delta(
            text, chunk.tokens[:count], pieces, names, logprobs, self.finish_reason, rejected
        )

    def _time(self) -> None:
        elapsed_s = time.monotonic() - self._started_at
        if self.first_token_s is None:
            self.first_token_s, self._first_count = elapsed_s, len(self.token_ids)
        elif elapsed_s > self.first_token_s:
            later = len(self.token_ids) - self._first_count
            self.decode_tokens_per_s = later / (elapsed_s - self.first_token_s)


def read_logprob(entry: bytes) -> Logprob:
    (token, logprob), *top = struct.iter_unpack("<If", entry)
    return Logprob(token, logprob, top)
