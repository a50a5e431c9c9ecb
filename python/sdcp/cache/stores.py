"""The `LogStore` interface, and the records that describe an object in shared memory."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sdcp.cache.base import CacheError, Log
from sdcp.cache.records import LogWrite
from sdcp.transport.base import Role


class Stored(NamedTuple):
    """An object that is in shared memory."""

    path: str  # a file in shared memory that never changes
    size: int
    etag: str
    writer: Role


class PutOptions(NamedTuple):
    """Who publishes an object, and how long it is kept."""

    writer: Role
    lease_s: float  # safe from eviction for this long
    keep_s: float  # dropped after this long, leased or not
    etag: str | None = None  # set for a copy of a peer's object


class LogStore(Protocol):
    """Keeps one commit log for each session, and checks no permissions.

    Calls are linearisable, and durable once they return.
    """

    def __len__(self) -> int: ...

    async def create(self, space: str) -> str:
        """Returns a new log's entity tag, never used before. Raises Stale if the log exists."""

    async def read(self, space: str) -> Log: ...

    async def extend(self, writes: Sequence[LogWrite]) -> list[str | CacheError]:
        """Appends to logs. Each write succeeds or fails alone, by its tag and `records.admit`."""

    async def delete(self, space: str, etag: str | None = None) -> None: ...

    async def expire(self, age_s: float) -> None:
        """Drops the logs that have had no write for this long."""

    async def close(self) -> None: ...
