"""Calls to other hosts' caches, in plain HTTP forms unless the cache has offered batches."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from sdcp.cache.base import CacheError, Conflict, Denied, Log, Missing, Stale, Unavailable
from sdcp.cache.daemon import batches
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.refs import LOG, Ref
from sdcp.transport.base import Client, Downloader, NoResponse, NotOffered, Response, Role

# Another implementation can ignore these headers.
ROLE_HEADER = "sdcp-role"
INSTANCE_HEADER = "sdcp-instance"
LEASE_HEADER = "sdcp-lease-ms"
# Asks for the start of the body in this header of the response, in hex, to save a copy of the rest.
START_HEADER = "sdcp-body-start"

_STRONG_ETAG = re.compile(r'"[!#-~]{0,200}"')
_FAILURES: dict[int, type[CacheError]] = {
    400: Denied,
    401: Denied,
    403: Denied,
    404: Missing,
    409: Conflict,
    410: Missing,
    412: Stale,
}


class Forward(NamedTuple):
    """An append to a log that a peer holds."""

    ref: Ref
    record: bytes
    etag: str


class Peers:
    """An HTTP client of other caches. Callers have checked each reference and permission."""

    def __init__(self, client: Client, timeout_s: float, extensions: bool) -> None:
        self.extensions = extensions
        self._batching: set[str] = set()  # the peers whose last answer had the offer
        self._client = client
        self._timeout_s = timeout_s

    async def fetch(
        self, caller: Caller, ref: Ref, held: str | None
    ) -> tuple[bytes, str | None] | None:
        """The object and its tag, or None if the copy tagged `held` is still good."""
        headers = _naming(caller) | ({"if-none-match": held} if held else {})
        response = await self._send(caller.role, "GET", ref, headers)
        if held and response.status == 304:
            return None
        _expect(ref, response, 200)
        return response.body, _strong_etag(response)

    async def fetch_as(self, ref: Ref, media_type: str) -> bytes:
        """Fetches the object as that media type. Empty if the peer lacks it, or the type."""
        response = await self._send("cache", "GET", ref, {"accept": media_type})
        if response.status == 404:
            return b""
        _expect(ref, response, 200)
        return response.body if response.headers.get("content-type") == media_type else b""

    @contextmanager
    def download_as(self, ref: Ref, media_type: str) -> Iterator[Iterator[bytes | memoryview]]:
        """As `fetch_as`, but blocking and in chunks. Raises NoResponse or CacheError."""
        if not isinstance(self._client, Downloader):
            raise NotOffered
        headers = {"accept": media_type, ROLE_HEADER: "cache", START_HEADER: "1"}
        with self._client.download(str(ref), headers, self._timeout_s) as (head, chunks):
            _expect(ref, head, 200, 404)
            found = head.status == 200 and head.headers.get("content-type") == media_type
            start = bytes.fromhex(head.headers.get(START_HEADER, ""))
            yield chain(filter(None, [start]), chunks) if found else iter(())

    async def present(self, refs: Sequence[Ref]) -> list[bool]:
        """Which of these objects their one peer holds: none, if it offers no batches."""
        if refs[0].peer not in self._batching:
            await self._send("cache", "GET", refs[0], {"if-none-match": "*"})  # to hear the offer
        answers = await self._batch("cache", refs[0].peer, batches.PRESENT, [*map(_path, refs)])
        return [answer is True for answer in answers or refs]

    async def put(self, caller: Caller, ref: Ref, data: bytes, lease_ms: int) -> None:
        headers = {"content-type": "application/octet-stream", LEASE_HEADER: str(lease_ms)}
        headers |= _naming(caller)
        _expect(ref, await self._send(caller.role, "PUT", ref, headers, data), 200, 201, 204)

    async def delete(self, caller: Caller, ref: Ref) -> None:
        _expect(ref, await self._send(caller.role, "DELETE", ref, _naming(caller)), 200, 202, 204)

    async def create_log(self, role: Role, ref: Ref) -> str:
        response = await self._send(role, "PUT", ref, {"if-none-match": "*"})
        return _log_etag(ref, response, 200, 201, 204)

    async def read_log(self, role: Role, ref: Ref) -> Log:
        response = await self._send(role, "GET", ref, {})
        return Log(response.body, _log_etag(ref, response, 200))

    async def append(self, role: Role, appends: Sequence[Forward]) -> list[str | CacheError]:
        """Appends to logs that are all in one peer."""
        results: list[str | CacheError] = []
        for start in range(0, len(appends), batches.MAX_ITEMS):
            part = appends[start : start + batches.MAX_ITEMS]
            results += await self._append_batch(role, part) or await asyncio.gather(
                *(self._append_one(role, *append) for append in part)
            )
        return results

    async def _append_batch(
        self, role: Role, appends: Sequence[Forward]
    ) -> list[str | CacheError] | None:
        items = [[_path(ref), record, etag] for ref, record, etag in appends]
        try:
            answers = await self._batch(role, appends[0].ref.peer, batches.APPENDS, items)
        except CacheError as error:
            return [error] * len(appends)
        if answers is None:
            return None
        return [_outcome(a.ref, answer) for a, answer in zip(appends, answers, strict=True)]

    async def _batch(self, role: Role, peer: str, name: str, items: list[Any]) -> list[Any] | None:
        """An answer for each item, or None if the peer has not acted on the batch."""
        if peer not in self._batching or len(body := batches.encode(items)) > batches.MAX_BYTES:
            return None
        ref = Ref(peer, "", name)
        response = await self._send(role, "POST", ref, {"content-type": "application/cbor"}, body)
        if response.status in (404, 405, 413, 501):
            return None
        _expect(ref, response, 200)
        try:
            answers = batches.decode(response.body)
        except CacheError:
            answers = []
        if len(answers) != len(items):
            raise Unavailable(f"{ref} did not answer for each item of a batch")
        return answers

    async def _append_one(self, role: Role, ref: Ref, record: bytes, etag: str) -> str | CacheError:
        # Sent on, `*` would match any version of the log.
        if not _STRONG_ETAG.fullmatch(etag):
            return Stale(f"{etag[:200]!r} is not a strong entity tag")
        headers = {"if-match": etag, "content-type": "application/cbor"}
        try:
            response = await self._send(role, "POST", ref, headers, record)
            return _log_etag(ref, response, 200, 201, 204)
        except CacheError as error:
            return error

    async def _send(
        self, role: Role, method: str, ref: Ref, headers: dict[str, str], body: bytes = b""
    ) -> Response:
        try:
            response = await self._client.request(
                method,
                str(ref),
                role="cache",
                body=body,
                headers={**headers, ROLE_HEADER: role},
                timeout_s=self._timeout_s,
                # A commit must not wait behind megabytes of rows on one connection.
                lane="cache-log" if ref.name == LOG or not ref.space else "cache-objects",
            )
        except NoResponse as error:
            raise Unavailable(f"no answer from the cache {ref.peer}: {error}") from None
        if self.extensions and response.headers.get(batches.HEADER) == batches.OFFER:
            self._batching.add(ref.peer)
        else:
            self._batching.discard(ref.peer)
        return response


def _naming(caller: Caller) -> dict[str, str]:
    return {INSTANCE_HEADER: caller.instance} if caller.role == "drafter" else {}


def _path(ref: Ref) -> str:
    return f"{ref.space}/{ref.name}"


def _outcome(ref: Ref, answer: Any) -> str | CacheError:
    if isinstance(answer, str) and _STRONG_ETAG.fullmatch(answer):
        return answer
    if batches.has_types(answer, int, str):
        status, detail = answer
        return _FAILURES.get(status, Unavailable)(f"{ref} answered {status}: {detail[:4096]}")
    return Unavailable(f"{ref} answered without a strong entity tag")


def _expect(ref: Ref, response: Response, *statuses: int) -> None:
    """Raises a CacheError for any other status, a redirect included (section 9)."""
    if response.status in statuses:
        return
    try:
        detail = f": {json.loads(response.body[:4096])['detail']}"
    except (ValueError, LookupError, TypeError, RecursionError):
        detail = ""
    kind = _FAILURES.get(response.status, Unavailable)
    raise kind(f"{ref} answered {response.status}{detail}")


def _strong_etag(response: Response) -> str | None:
    etag = response.headers.get("etag", "")
    return etag if _STRONG_ETAG.fullmatch(etag) else None


def _log_etag(ref: Ref, response: Response, *statuses: int) -> str:
    _expect(ref, response, *statuses)
    etag = _strong_etag(response)
    if etag is None:
        raise Unavailable(f"{ref} answered without a strong entity tag")
    return etag
