"""What the daemon asks of the places where it keeps objects and logs. They check no permissions."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sdcp.cache.base import CacheError, Log
from sdcp.cache.records import Extension
from sdcp.cache.refs import Ref
from sdcp.transport.base import Role


class Stored(NamedTuple):
    path: str  # a file in shared memory that never changes
    size: int
    etag: str
    writer: Role


class Terms(NamedTuple):
    writer: Role
    lease_s: float  # safe from eviction for this long
    keep_s: float  # dropped after this long, leased or not
    etag: str | None = None  # set for a copy of a peer's object


class ObjectStore(Protocol):
    """Immutable objects in shared memory. `tiers.base` has what lies below it."""

    async def find(self, ref: Ref) -> Stored | None: ...

    async def stage(self, data: bytes) -> str:
        """Writes a file for `publish` and returns its path."""

    async def publish(self, ref: Ref, staged: str, terms: Terms) -> Stored:
        """Takes over the file, whatever the outcome.

        The same bytes from the same writer renew the terms; anything else there is a Conflict,
        except in a scope, where the first writer wins.
        """

    def renew(self, ref: Ref, lease_s: float, keep_s: float = 0) -> None:
        """Never shortens either time."""

    def reclaim(self, size: int) -> None:
        """Frees this many bytes of shared memory, or as many as leases allow."""

    async def remove(self, ref: Ref, etag: str) -> None:
        """Does nothing unless the object has this tag."""

    async def remove_space(self, ref: Ref) -> None: ...

    async def expire(self) -> None: ...


class LogStore(Protocol):
    """One log for each session's space. Calls are linearisable, and durable once they return."""

    def __len__(self) -> int: ...

    async def create(self, space: str) -> str:
        """Stale if the log exists. No tag is ever given out twice."""

    async def read(self, space: str) -> Log: ...

    async def extend(self, extensions: Sequence[Extension]) -> list[str | CacheError]:
        """Each succeeds or fails alone, under its precondition and `records.admit`."""

    async def delete(self, space: str, etag: str | None = None) -> None: ...

    async def expire(self, age_s: float) -> None:
        """Drops the logs that have had no write for this long."""

    async def close(self) -> None: ...
