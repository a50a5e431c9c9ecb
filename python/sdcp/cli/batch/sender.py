"""Sends a batch's requests, several at once, and again while the server cannot take them."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import httpx

from sdcp.aio import backoff, together
from sdcp.cli.batch.reader import Request
from sdcp.cli.batch.results import Answer
from sdcp.cli.endpoint import TIMEOUT_S, Endpoint, refusal
from sdcp.errors import SdcpError, one_line

_RETRIED = (408, 429, 502, 503, 504, 529)  # the last is Anthropic's "overloaded"
_FATAL = (401, 403)  # every other line would get the same
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0
_LONGEST_RETRY_AFTER_S = 3600
_ADMITTED_S = 1.0  # a request that is not refused for this long is being served


class Sender:
    """Calls `record` once for each request that gets a final answer, and `warn` before a retry."""

    def __init__(
        self,
        endpoint: Endpoint,
        patience_s: float,
        record: Callable[[Request, Answer], None],
        warn: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._patience_s = patience_s
        self._record, self._warn = record, warn
        self._sent_at: dict[int, float] = {}  # by line, of the requests that await an answer
        self._answered_at = 0.0

    async def run(self, requests: Iterator[Request], concurrency: int) -> None:
        """Raises SdcpError if the key is refused, or the server serves nothing for `patience_s`."""
        workers = together(self._work(requests) for _ in range(concurrency))
        await together([workers, self._watch()], asyncio.FIRST_COMPLETED)

    async def _work(self, requests: Iterator[Request]) -> None:
        # A client for each, since a shared pool scans all its connections for every request.
        async with httpx.AsyncClient(**self._endpoint.client_options()) as http:
            for request in requests:
                answer = _answer(await self._send(http, request))
                self._answered_at = time.monotonic()
                self._record(request, answer)

    async def _send(self, http: httpx.AsyncClient, request: Request) -> httpx.Response:
        pauses, failing_since = backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), None
        while True:
            pause_s, crowded = next(pauses) * random.uniform(0.5, 1), False
            self._sent_at[request.line] = time.monotonic()
            try:
                response = await http.post(request.route, content=request.body)
            except httpx.RequestError as error:
                cause = one_line(error)
            else:
                if response.status_code in _FATAL:
                    raise self._endpoint.refused(response)
                if response.status_code not in _RETRIED:
                    return response
                cause, crowded = refusal(response)[1], response.status_code == 429
                with suppress(ValueError):
                    asked_s = int(response.headers.get("retry-after", ""))
                    pause_s += min(max(asked_s, 0), _LONGEST_RETRY_AFTER_S)
            finally:
                del self._sent_at[request.line]
            now = time.monotonic()
            if failing_since is None or (crowded and self._is_serving(now)):
                failing_since = now
            if now - max(failing_since, self._answered_at) >= self._patience_s:
                raise self._gone(f"line {request.line}: {cause}")
            self._warn(cause)
            await asyncio.sleep(pause_s)

    def _is_serving(self, now: float) -> bool:
        return now - min(self._sent_at.values(), default=now) > _ADMITTED_S

    async def _watch(self) -> None:
        """Notices a server that is frozen, since an answer may take any time."""
        async with httpx.AsyncClient(**self._endpoint.client_options()) as http:
            heard_at = time.monotonic()
            while True:
                await asyncio.sleep(min(TIMEOUT_S, self._patience_s))
                try:
                    await http.get("/health", timeout=min(TIMEOUT_S, self._patience_s))
                    heard_at = time.monotonic()
                except httpx.RequestError as error:
                    if time.monotonic() - max(heard_at, self._answered_at) > 2 * self._patience_s:
                        raise self._gone(one_line(error)) from None

    def _gone(self, cause: str) -> SdcpError:
        return SdcpError(
            f"{self._endpoint.url} served nothing for {self._patience_s:g} s ({cause})"
        )


def _answer(response: httpx.Response) -> Answer:
    try:
        body = response.json()
    except (ValueError, RecursionError):
        body = None
    error = None
    if response.status_code != 200:
        error = refusal(response)
    elif not isinstance(body, dict):
        error = "invalid_response", "the server's answer is not a JSON object"
    return Answer(response.status_code, response.headers.get("x-request-id", ""), body, error)
