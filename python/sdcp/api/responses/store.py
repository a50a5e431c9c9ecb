"""A stored response: a log beside the commit logs, which every router can read and append to.

Each record is a fence. Its `x_owner` is a CBOR map with `format` and `at`, the writer's time in
Unix seconds. One with nothing else says that a router is still running the response. The others
hold a `part` at `offset` of a document, which is `plain` bytes of JSON, and `size` under zlib.
Of the documents with one `name`, the first that is whole stands.

- `head` has `response`, the object before any output, and what reading that output takes.
- `input` has the conversation's items, with those of earlier responses.
- `end` has `response`, the members that have changed, and the `steps` of a background response.
"""

import asyncio
import hashlib
import json
import time
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

import cbor2

from sdcp._native import wire
from sdcp.aio import backoff
from sdcp.api.http.responses import ApiError, to_json
from sdcp.cache.base import Append, Cache, CacheError, Conflict, Full, Missing, Unavailable
from sdcp.frontend.request import Json
from sdcp.protocol import log
from sdcp.protocol.refs import session_url
from sdcp.router.owner_log import PART_BYTES
from sdcp.router.request import NotReady

FORMAT = 1
RENEW_S = 2.0
LEASE_S = 6.0
_PATIENCE_S = 5.0

Name = Literal["head", "input", "end"]


class UnknownResponse(ApiError):
    """The caller has no stored response with this id."""

    def __init__(self, response_id: str) -> None:
        causes = "it was not stored, has been deleted or has expired"
        message = f"no response of yours has the id {response_id[:100]!r}: {causes}"
        super().__init__(404, message, "response_not_found")


class Document(NamedTuple):
    """Compressed JSON. Making and reading one block."""

    packed: bytes
    plain_bytes: int

    @classmethod
    def of(cls, value: Json) -> Self:
        plain = to_json(value)
        return cls(zlib.compress(plain, 1), len(plain))

    def load(self) -> Json:
        value: Json = json.loads(zlib.decompress(self.packed))
        return value


class StoredResponse:
    """One router's view of a response's log. That is named by scope, so no other key finds it.

    Calls raise UnknownResponse if there is no log, and NotReady if the store fails.
    """

    def __init__(self, cache: Cache, scope: bytes, response_id: str) -> None:
        self.id = response_id
        self.documents: dict[Name, Document] = {}
        name = b"SDCP-RESPONSE-1" + scope + response_id.encode(errors="surrogatepass")
        self._ref = f"{session_url(cache.uri, hashlib.sha256(name).digest()[:16])}/log"
        self._cache = cache
        self._etag: str | None = None  # None: the log must be read before the next append
        self._epoch = 1
        self._written_at = 0.0

    @property
    def is_leased(self) -> bool:
        """Whether a router ran it just now. A wrong clock costs only a needless takeover."""
        return abs(time.time() - self._written_at) < LEASE_S

    async def read(self) -> Self:
        await self._patiently(self._read)
        if "head" not in self.documents:
            raise UnknownResponse(self.id)
        return self

    async def create(self, documents: dict[Name, Document]) -> None:
        async def create_log() -> None:
            with suppress(Conflict):  # an earlier try made it
                self._etag = await self._cache.create_log(self._ref)

        await self._patiently(create_log)
        await self.write(documents)

    async def write(self, documents: dict[Name, Document]) -> None:
        """Returns once the log has a document of each name: this one, or another router's."""

        async def write() -> None:
            if self._etag is None:
                await self._read()
            for name, document in documents.items():
                if name not in self.documents:
                    await self._append_document(name, document)

        await self._patiently(write)

    async def renew(self) -> None:
        """Says that this router is running the response, unless that has ended."""

        async def renew() -> None:
            if self._etag is None:
                await self._read()
            if "end" not in self.documents:
                await self._append({})

        await self._patiently(renew)

    async def release(self) -> None:
        """Lets the log go before its retention ends, should running sessions need the room."""
        with suppress(CacheError):
            await self._cache.release_log(self._ref)

    async def delete(self) -> None:
        await self._patiently(lambda: self._cache.delete(self._ref))

    async def _patiently(self, attempt: Callable[[], Awaitable[None]]) -> None:
        deadline, pauses = time.monotonic() + _PATIENCE_S, backoff()
        while True:
            try:
                return await attempt()
            except Missing:
                raise UnknownResponse(self.id) from None
            except (CacheError, log.BrokenLog) as error:
                passes = isinstance(error, Conflict | Unavailable) and not isinstance(error, Full)
                if not passes or time.monotonic() > deadline:
                    raise NotReady(f"the store of responses cannot be used: {error}") from None
                if isinstance(error, Unavailable):
                    await asyncio.sleep(next(pauses))

    async def _read(self) -> None:
        data, etag = await self._cache.read_log(self._ref)
        parts: dict[Name, bytearray] = {}
        for record in log.parse(data):
            entry = cbor2.loads(record["x_owner"])
            if entry["format"] != FORMAT:
                raise NotReady(f"the response is stored in format {entry['format']}, not {FORMAT}")
            self._epoch, self._written_at = record["epoch"], entry["at"]
            if (name := entry.get("name")) is not None:
                packed = parts.setdefault(name, bytearray())
                packed[entry["offset"] :] = entry["part"]
                if len(packed) == entry["size"]:
                    self.documents.setdefault(name, Document(bytes(packed), entry["plain"]))
        self._etag = etag

    async def _append_document(self, name: Name, document: Document) -> None:
        """Each append quotes the tag of the one before, so no other writer's comes in between."""
        whole = {"name": name, "size": len(document.packed), "plain": document.plain_bytes}
        for at in range(0, len(document.packed), PART_BYTES):
            await self._append(
                whole | {"offset": at, "part": document.packed[at : at + PART_BYTES]}
            )
        self.documents[name] = document

    async def _append(self, entry: dict[str, Any]) -> None:
        assert self._etag is not None
        owner = cbor2.dumps(entry | {"format": FORMAT, "at": time.time()}, canonical=True)
        record = wire.encode({"epoch": self._epoch + 1, "x_owner": owner})
        append, self._etag = Append(self._ref, record, self._etag), None
        [result] = await self._cache.append([append])
        if isinstance(result, CacheError):
            raise result
        self._epoch, self._etag = self._epoch + 1, result
