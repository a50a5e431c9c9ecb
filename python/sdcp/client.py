"""A client of the HTTP API whose streams outlive a router. See docs/getting-started.md."""

import asyncio
import json
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, Self, TypeVar

import httpx

from sdcp.aio import backoff
from sdcp.errors import SdcpError

Json = dict[str, Any]
Chunks = TypeVar("Chunks")

_MAX_FAILURES = 3  # error events in a row


class _Stream:
    """The state of one streamed response, across all the connections that carry it. No I/O."""

    def __init__(self, client: "_Base[Any]", path: str, body: Json) -> None:
        self._client = client
        self._path = path
        control = {**(body.get("sdcp") or {}), "resumable": True}
        self._body = {**body, "stream": True, "sdcp": control}
        self._response_id: str | None = None
        self._event_id = ""
        self._fields: dict[str, str] = {}  # of the event that is arriving
        self._url = client._urls[client._turn % len(client._urls)]
        client._turn += 1
        self._trouble = ""
        self._unaware: set[str] = set()  # routers that do not know the response
        self._cut_short = False  # this connection has brought an error event
        self._failures = 0
        self._pauses = backoff(0.05)
        self._deadline: float | None = None
        self._done = False

    def attempts(self) -> Iterator[float]:
        """Yields the pause before each connection, each to the next router, until the end."""
        urls, patience_s = self._client._urls, self._client._patience_s
        yield 0
        while not self._done:
            if self._deadline is None:
                self._deadline = time.monotonic() + patience_s
            elif time.monotonic() > self._deadline:
                trouble = f"{self._url}: {self._trouble}"
                raise SdcpError(f"no router answered in {patience_s:g} s; {trouble}")
            self._url = urls[(urls.index(self._url) + 1) % len(urls)]
            yield next(self._pauses)

    @contextmanager
    def connection(self) -> Iterator[Json]:
        """Gives the request to send, and notes a connection that breaks."""
        self._fields, self._cut_short, self._trouble = {}, False, "it closed the connection"
        try:
            if self._response_id is None:
                yield {"method": "POST", "url": self._url + self._path, "json": self._body}
            else:
                url = f"{self._url}/sdcp/requests/{self._response_id}/stream"
                yield {"method": "GET", "url": url, "headers": {"last-event-id": self._event_id}}
        except httpx.TransportError as error:
            self._trouble = str(error) or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in self._trouble:
                raise SdcpError(f"{self._url}: {self._trouble}") from None

    def accepted(self, response: httpx.Response) -> None:
        if "x-request-id" not in response.headers:
            raise SdcpError(f"{self._url} is not an sdcp router")
        self._response_id = response.headers["x-request-id"]
        self._unaware.clear()

    def refused(self, response: httpx.Response) -> None:
        try:
            self._trouble = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            self._trouble = f"status {response.status_code}"
        if response.status_code == 404:
            self._unaware.add(self._url)
            if len(self._unaware) < len(self._client._urls):
                return
        if response.status_code < 500 and response.status_code not in (408, 429):
            raise SdcpError(f"{self._url}: {self._trouble}")

    def take(self, line: str) -> Json | None:
        """Reads a line of the stream, and returns a chunk once its closing blank line comes."""
        if line:
            name, _, value = line.partition(":")
            self._fields[name] = value.strip()
            return None
        fields, self._fields = self._fields, {}
        if fields.get("data") == "[DONE]":
            self._done = not self._cut_short
        elif "data" in fields:
            event: Json = json.loads(fields["data"])
            if "error" not in event:
                # A proxy may have put an id of its own in the header.
                self._response_id, self._event_id = event["id"], fields["id"]
                self._failures, self._deadline, self._pauses = 0, None, backoff(0.05)
                return event
            self._failed(event["error"])
        return None

    def _failed(self, error: Json) -> None:
        """Notes an error event. Another router may do better, unless the session has failed."""
        self._cut_short, self._trouble = True, error["message"]
        self._failures += error["code"] != "shutting_down"
        if self._failures >= _MAX_FAILURES:
            raise SdcpError(self._trouble)


class _Base(ABC, Generic[Chunks]):
    _http_class: ClassVar[Any]

    def __init__(
        self,
        urls: str | Sequence[str],
        api_key: str | None = None,
        *,
        silence_s: float = 10.0,
        patience_s: float = 120.0,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        given = [urls] if isinstance(urls, str) else urls
        self._urls = list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in given))
        if not self._urls or not all(u.startswith(("http://", "https://")) for u in self._urls):
            raise SdcpError(f"a client needs one or more http:// or https:// URLs, not {urls!r}")
        self._patience_s = patience_s
        self._turn = 0
        self._http = self._http_class(
            headers={} if api_key is None else {"authorization": f"Bearer {api_key}"},
            timeout=silence_s,
            limits=httpx.Limits(max_connections=None),
            verify=tls or True,
        )

    def chat(self, **body: Any) -> Chunks:
        """Takes the members of a chat completion request, and yields its chunks."""
        return self._chunks(_Stream(self, "/v1/chat/completions", body))

    def complete(self, **body: Any) -> Chunks:
        """Takes the members of a text completion request, and yields its chunks."""
        return self._chunks(_Stream(self, "/v1/completions", body))

    @abstractmethod
    def _chunks(self, stream: _Stream) -> Chunks: ...


class Client(_Base[Iterator[Json]]):
    """Streams from any of these routers, and goes on at another when one breaks or falls silent."""

    _http_class = httpx.Client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _chunks(self, stream: _Stream) -> Iterator[Json]:
        for pause_s in stream.attempts():
            time.sleep(pause_s)
            with stream.connection() as request, self._http.stream(**request) as response:
                if response.status_code == 200:
                    stream.accepted(response)
                    yield from filter(None, map(stream.take, response.iter_lines()))
                else:
                    response.read()
                    stream.refused(response)


class AsyncClient(_Base[AsyncIterator[Json]]):
    """`Client` for `async with` and `async for`."""

    _http_class = httpx.AsyncClient

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def _chunks(self, stream: _Stream) -> AsyncIterator[Json]:
        for pause_s in stream.attempts():
            await asyncio.sleep(pause_s)
            with stream.connection() as request:
                async with self._http.stream(**request) as response:
                    if response.status_code == 200:
                        stream.accepted(response)
                        async for line in response.aiter_lines():
                            if (event := stream.take(line)) is not None:
                                yield event
                    else:
                        await response.aread()
                        stream.refused(response)
