"""The `Cache` interface, through which a role uses its host's cache daemon, and its errors.

Calls made in one turn of the event loop travel together.
A reference is `{cache uri}/sessions/{id}/{name}`. It may name another host's cache, if the daemon
lists that one as a peer; the daemon then fetches or forwards. For an object in one of its own
scopes, `{cache uri}/scopes/{scope}/{name}`, the daemon looks through all its tiers.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class CacheError(Exception):
    """A call to the cache failed."""


class Missing(CacheError):
    """No such object or log."""


class Denied(CacheError):
    """The role may not do this, or the reference is malformed or names no listed cache."""


class Conflict(CacheError):
    """The precondition failed, the name is taken, or a fence forbids the record."""


class Unavailable(CacheError):
    """The daemon or what is behind it is down or full. A write may still have happened."""


class Malformed(Denied):
    """A reference, a record or a request cannot be parsed. A role sees only Denied."""


class Stale(Conflict):
    """An entity tag or another precondition did not match. A role sees only Conflict."""


class Full(Unavailable):
    """There is no room, and nothing was written."""


class Log(NamedTuple):
    """A commit log as it was read, with the entity tag that the next append must quote."""

    records: bytes  # a CBOR sequence
    etag: str


class Append(NamedTuple):
    """A record to add to the log at `ref`, provided that its entity tag is still `etag`."""

    ref: str
    record: bytes
    etag: str


class Cache(Protocol):
    """Stores immutable objects, such as KV and draft rows, and commit logs. No call hangs."""

    @property
    def uri(self) -> str:
        """Base URI of the co-located daemon."""

    @property
    def draining(self) -> bool:
        """Whether the daemon has been told to stop, and has not started again."""

    @property
    def mbps(self) -> int | None:
        """Megabits a second, as measured on large puts; None before the first."""

    async def put(self, ref: str, data: bytes | memoryview, lease_ms: int) -> None:
        """Publishes an immutable object, safe from eviction while its lease runs.

        Putting the same bytes again renews the lease; other bytes are a Conflict, except in a
        scope, where the first writer wins and a later put changes nothing but the lease.
        """

    async def present(self, refs: Sequence[str]) -> list[bool]:
        """Whether some tier holds each of up to 4,096 objects under this daemon's URI.

        No bytes move and nothing is leased, so a later `locate` can still miss.
        """

    async def get(self, ref: str) -> bytes: ...

    async def locate(self, ref: str) -> str:
        """The path of a file in shared memory that holds the object and never changes."""

    async def delete(self, ref: str) -> None:
        """Removes an object or a log. `{cache uri}/sessions/{id}` removes all of a session's."""

    async def create_log(self, ref: str) -> str:
        """Creates an empty log and returns its entity tag."""

    async def read_log(self, ref: str) -> Log: ...

    async def release_log(self, ref: str) -> None:
        """Says that nobody will resume a log, so that it may go before its retention ends."""

    async def probe(self) -> None:
        """Raises Unavailable if the daemon is away or, for a router, can take no new log."""

    async def append(self, appends: Sequence[Append]) -> list[str | CacheError]:
        """Appends one record to each log, with one sync for all. Gives new tags, or the failures.

        A fence must exceed every epoch in its log, and a commit must not be below any.
        """
