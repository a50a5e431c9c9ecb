"""The Python API: a cluster inside the caller's process."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self, TypeVar, cast

import uvloop

from sdcp.cluster import LocalCluster, Settings
from sdcp.config.settings import NO_DRAFT
from sdcp.drafter.options import Source
from sdcp.errors import SdcpError
from sdcp.frontend import request
from sdcp.frontend.completion import Completion, Delta, Logprob
from sdcp.frontend.params import Params
from sdcp.frontend.prepare import Preparer
from sdcp.models import Tokenizer
from sdcp.router.request import BadRequest, FinishReason

_CLEAN_UP_S = 10.0
_MAX_PREPARING = 32  # more callers wait, where the preparer would refuse them

T = TypeVar("T")
Model = str | os.PathLike[str]
Drafts = Model | Source | Sequence[Model | Source]
Variables = Mapping[str, Any] | None
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, tokens or chat messages


@dataclass(frozen=True)
class Result:
    """The output of a finished generation, with its counts and timings."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    rounds: int | None  # these three are None without extensions
    drafted: int | None
    accepted: int | None
    first_token_s: float | None
    decode_tokens_per_s: float | None  # None if all tokens came in one commit
    logprobs: list[Logprob] | None
    prompt_logprobs: list[Logprob] | None = None  # of each prompt token after the first

    @classmethod
    def of(cls, done: Completion) -> Self:
        assert done.finish_reason is not None
        rounds, drafted, accepted = done.tally or (None, None, None)
        return cls(
            done.text,
            done.token_ids,
            done.finish_reason,
            rounds,
            drafted,
            accepted,
            done.first_token_s,
            done.decode_tokens_per_s,
            done.logprobs,
            done.prompt_logprobs,
        )


def read_prompt(tokenizer: Tokenizer, prompt: Prompt, raw: bool) -> request.Prompt:
    """Checks a prompt. Text becomes a user's message if there is a template, unless `raw`."""
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise BadRequest(f"a prompt is text, token ids or messages, not {type(prompt).__name__}")
    if not prompt:
        raise BadRequest("the prompt is empty")
    if isinstance(prompt, str):
        chat = tokenizer.has_chat_template and not raw
        return request.Conversation([request.Message("user", prompt)]) if chat else prompt
    if all(type(item) is int for item in prompt):
        return list(cast(Sequence[int], prompt))
    if all(isinstance(item, Mapping) for item in prompt):
        return request.Conversation(cast(Sequence[Mapping[str, Any]], prompt))
    raise BadRequest("a prompt that is a list holds only token ids, or only chat messages")


class AsyncLLM:
    """Generates text in this process, inside `async with`. Concurrent calls are batched.

    `target` and `draft` mean what the flags do, and replace those of `settings`.
    """

    def __init__(
        self,
        target: Model | None = None,
        draft: Drafts | None = None,
        settings: Settings | None = None,
    ) -> None:
        settings = settings or Settings()
        if target is not None:
            settings = replace(settings, target=os.fspath(target))
        sources = []
        if draft is not None:
            drafts = [draft] if isinstance(draft, str | os.PathLike | Source) else draft
            sources = [each for each in drafts if isinstance(each, Source)]
            names = tuple(os.fspath(each) for each in drafts if not isinstance(each, Source))
            settings = replace(settings, draft=names or (NO_DRAFT,))
        self._cluster = LocalCluster(settings, sources)
        self._preparer: Preparer | None = None  # None unless it is running

    async def __aenter__(self) -> Self:
        if self._preparer is not None:
            raise SdcpError("this cluster is already running")
        await self._cluster.__aenter__()
        model = replace(self._cluster.model, inline_reasoning=True)  # a result has all the text
        self._preparer = Preparer(self._cluster.router, [model], max_choices=1)
        self._preparing = asyncio.Semaphore(_MAX_PREPARING)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._preparer = None  # its threads end once the last request has let go of it
        await self._cluster.__aexit__()

    async def generate(
        self,
        prompt: Prompt,
        params: Params | None = None,
        *,
        raw: bool = False,
        chat_template_kwargs: Variables = None,
    ) -> Result:
        with await self._start(prompt, params, raw, chat_template_kwargs) as completion:
            return Result.of(await completion.wait())

    async def stream(
        self,
        prompt: Prompt,
        params: Params | None = None,
        *,
        raw: bool = False,
        chat_template_kwargs: Variables = None,
    ) -> AsyncGenerator[Delta, None]:
        """Yields the output as it is committed. Closing the generator ends the generation."""
        with await self._start(prompt, params, raw, chat_template_kwargs) as completion:
            async for delta in completion:
                yield delta

    async def _start(
        self, prompt: Prompt, params: Params | None, raw: bool, variables: Variables
    ) -> Completion:
        if (preparer := self._preparer) is None:
            raise SdcpError("the cluster is not running; use it inside its `with` block")
        router, tokenizer = self._cluster.router, self._cluster.model.tokenizer
        read = read_prompt(tokenizer, prompt, raw)
        if variables:
            if not isinstance(read, request.Conversation):
                raise BadRequest("chat_template_kwargs needs a prompt that is a chat")
            read = read._replace(variables=variables)
        asked = request.Request([read], params or Params())
        async with self._preparing:
            ready = await preparer.prepare(lambda: asked, len(asked.params.prediction))
        [tokens] = ready.prompts
        return await Completion.start(router, ready.model, tokens, ready.params, chat=ready.chat)


class LLM:
    """`AsyncLLM` for code that blocks. It starts at once, and any thread may call it.

    Ctrl-C interrupts loading, but Python waits for a download or a load in progress first.
    """

    def __init__(
        self,
        target: Model | None = None,
        draft: Drafts | None = None,
        settings: Settings | None = None,
    ) -> None:
        self._llm = AsyncLLM(target, draft, settings)
        _wait(self._llm.__aenter__())
        self._finalizer = weakref.finalize(self, _close, self._llm)
        # `atexit` would be too late: by then the thread pools that the roles use refuse work.
        threading._register_atexit(self._finalizer)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def generate(
        self,
        prompt: Prompt,
        params: Params | None = None,
        *,
        raw: bool = False,
        chat_template_kwargs: Variables = None,
    ) -> Result:
        return _wait(
            self._llm.generate(prompt, params, raw=raw, chat_template_kwargs=chat_template_kwargs)
        )

    def stream(
        self,
        prompt: Prompt,
        params: Params | None = None,
        *,
        raw: bool = False,
        chat_template_kwargs: Variables = None,
    ) -> Generator[Delta, None, None]:
        """Yields the output as it is committed. Leaving the loop early ends the generation."""
        deltas = self._llm.stream(
            prompt, params, raw=raw, chat_template_kwargs=chat_template_kwargs
        )
        try:
            while (delta := _wait(anext(deltas, None))) is not None:
                yield delta
        finally:
            # Not awaited: the collector may get here on any thread, the loop's own too.
            asyncio.run_coroutine_threadsafe(deltas.aclose(), _loop())


_starting = threading.RLock()


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _background()[0]


@cache
def _background() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One loop for every LLM, since gRPC's poller misbehaves when several share it."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="sdcp", daemon=True)
    thread.start()
    return loop, thread


def _wait(work: Awaitable[T]) -> T:
    """Runs `work` on the background loop. On Ctrl-C, cancels it and lets it clean up."""
    over = threading.Event()

    async def run() -> T:
        try:
            return await work
        finally:
            over.set()

    future = asyncio.run_coroutine_threadsafe(run(), _loop())
    try:
        return future.result()
    finally:
        if future.cancel():
            over.wait(_CLEAN_UP_S)


def _close(llm: AsyncLLM) -> None:
    closing = asyncio.run_coroutine_threadsafe(llm.__aexit__(), _loop())
    if threading.current_thread() is not _background()[1]:
        closing.result()
