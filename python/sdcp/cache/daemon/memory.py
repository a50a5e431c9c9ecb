"""The cache's top tier: shared memory, from which roles map objects without a copy."""

import asyncio
import itertools
import os
import secrets
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from sdcp.cache import files
from sdcp.cache.base import Conflict, Full, Malformed, Unavailable
from sdcp.cache.daemon.lru_budget import LruBudget, Stored
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.refs import Ref


class PutOptions(NamedTuple):
    """Who publishes an object, and how long it is kept."""

    writer: Caller
    lease_s: float  # safe from eviction for this long
    keep_s: float  # dropped after this long, leased or not
    etag: str | None = None  # set for a copy of a peer's object


class MemoryStore:
    """Keeps immutable objects, one read-only file each. It checks no permissions."""

    def __init__(self, folder: Path, budget: LruBudget, clock: Callable[[], float]) -> None:
        self._folder = folder
        self._budget = budget
        self._clock = clock
        # Neither a path nor a tag ever comes to mean other bytes, even after a restart.
        self._numbers = itertools.count()
        self._nonce = secrets.token_hex(8)
        self.on_eviction: Callable[[Ref, Stored], None] = lambda ref, stored: None

    @property
    def held_bytes(self) -> int:
        return self._budget.bytes

    def kept_for_s(self, ref: Ref) -> float:
        return max(0, self._budget.kept_until(ref) - self._clock())

    def staging_path(self) -> str:
        return f"{self._folder}/staged-{next(self._numbers)}"

    async def find(self, ref: Ref) -> Stored | None:
        return self._budget.find(ref)

    async def stage(self, data: bytes) -> str:
        """Writes a file for `publish` and returns its path."""
        path = self.staging_path()
        try:
            await files.write(path, data)
        except Full:
            self.reclaim(len(data))
            await files.write(path, data)
        return path

    async def publish(self, ref: Ref, staged: str, put: PutOptions) -> Stored:
        """Makes a staged file the object at `ref`. The file is used up, whatever the outcome.

        The same bytes from the same writer renew the lease; anything else there is a Conflict,
        except in a scope, where the first writer wins.
        """
        try:
            stored = await self._repeated(ref, staged, put) or self._adopt(ref, staged, put)
        except OSError as error:
            raise Unavailable(f"cannot publish {ref}: {error.strerror}") from None
        finally:
            files.discard(staged)
        self.renew(ref, put.lease_s, put.keep_s)
        return stored

    async def _repeated(self, ref: Ref, staged: str, put: PutOptions) -> Stored | None:
        stored = self._budget.find(ref)
        if stored is None or ref.shared:
            return stored
        if stored.writer.role != put.writer.role or not await asyncio.to_thread(
            files.equal, stored.path, staged
        ):
            raise Conflict(f"{ref} exists with other content, and objects never change")
        if self._budget.find(ref) is not stored:
            raise Unavailable(f"{ref} was removed during the put")
        return stored

    def _adopt(self, ref: Ref, staged: str, put: PutOptions) -> Stored:
        status = os.lstat(staged)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise Malformed("a staged object must be a plain file with one name")
        self._evict(self._budget.room_for(status.st_size, self._clock()))
        number = next(self._numbers)
        etag = put.etag or f'"{self._nonce}-{number}"'
        stored = Stored(f"{self._folder}/{number}", status.st_size, etag, put.writer)
        os.rename(staged, stored.path)
        self._budget.add(ref, stored)
        return stored

    def renew(self, ref: Ref, lease_s: float, keep_s: float = 0) -> None:
        """Extends an object's lease and retention. It never shortens either."""
        now = self._clock()
        self._budget.renew(ref, now + lease_s, now + keep_s)

    def reclaim(self, size: int) -> None:
        """Frees this many bytes of shared memory, or as many as leases allow."""
        self._evict(self._budget.evictable(size, self._clock()))

    async def remove(self, ref: Ref, etag: str) -> None:
        """Removes the object if it still has this entity tag."""
        stored = self._budget.find(ref)
        if stored and stored.etag == etag:
            self._drop([ref])

    async def remove_space(self, ref: Ref) -> None:
        self._drop(self._budget.in_space(ref))

    def clear(self) -> None:
        self._drop(self._budget.refs())

    async def expire(self) -> None:
        self._drop(self._budget.expired(self._clock()))

    def _evict(self, refs: list[Ref]) -> None:
        for ref in refs:
            if stored := self._budget.find(ref):
                self.on_eviction(ref, stored)
        self._drop(refs)

    def _drop(self, refs: Iterable[Ref]) -> None:
        # Unlinked and never truncated, so that a reader's mapping stays valid.
        for ref in refs:
            files.discard(self._budget.remove(ref).path)
