"""Calls to other hosts' caches, in the plain HTTP forms that any cache answers."""

import json
import re

from sdcp.cache.base import CacheError, Conflict, Denied, Log, Missing, Unavailable
from sdcp.cache.errors import Stale
from sdcp.cache.refs import LOG, Ref
from sdcp.transport.base import Client, NoResponse, Response, Role

# Another implementation can ignore both headers.
ROLE_HEADER = "sdcp-role"
LEASE_HEADER = "sdcp-lease-ms"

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


class Peers:
    """Every reference given here has passed the allow-list and the permission table."""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client = client
        self._timeout_s = timeout_s

    async def fetch(
        self, role: Role, ref: Ref, held: str | None
    ) -> tuple[bytes, str | None] | None:
        """The object and its tag, or None if the copy tagged `held` is still good."""
        response = await self._send(role, "GET", ref, {"if-none-match": held} if held else {})
        if held and response.status == 304:
            return None
        _expect(ref, response, 200)
        return response.body, _strong_etag(response)

    async def put(self, role: Role, ref: Ref, data: bytes, lease_ms: int) -> None:
        headers = {"content-type": "application/octet-stream", LEASE_HEADER: str(lease_ms)}
        _expect(ref, await self._send(role, "PUT", ref, headers, data), 200, 201, 204)

    async def delete(self, role: Role, ref: Ref) -> None:
        _expect(ref, await self._send(role, "DELETE", ref, {}), 200, 202, 204)

    async def create_log(self, role: Role, ref: Ref) -> str:
        response = await self._send(role, "PUT", ref, {"if-none-match": "*"})
        return _log_etag(ref, response, 200, 201, 204)

    async def read_log(self, role: Role, ref: Ref) -> Log:
        response = await self._send(role, "GET", ref, {})
        return Log(response.body, _log_etag(ref, response, 200))

    async def append(self, role: Role, ref: Ref, record: bytes, etag: str) -> str | CacheError:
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
            return await self._client.request(
                method,
                str(ref),
                role="cache",
                body=body,
                headers={**headers, ROLE_HEADER: role},
                timeout_s=self._timeout_s,
                # A commit must not wait behind megabytes of rows on one connection.
                lane="cache-log" if ref.name == LOG else "cache-objects",
            )
        except NoResponse as error:
            raise Unavailable(f"no answer from the cache {ref.peer}: {error}") from None


def _expect(ref: Ref, response: Response, *statuses: int) -> None:
    """Any other status is a failure, a redirect included (section 9)."""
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
