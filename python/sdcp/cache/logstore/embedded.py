"""The default log store, for a cache that has no etcd."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from sdcp.cache.base import CacheError, Log, Unavailable
from sdcp.cache.logstore.disk import Disk
from sdcp.cache.logstore.log_file import LogFile
from sdcp.cache.records import PROBE_WRITE_S, LogWrite
from sdcp.errors import SdcpError

_MAX_WAITING = 16384
_ADVICE = (
    "restore it, or move it and its -wal file away and start again, which loses only the "
    "responses that could have been resumed"
)
_T = TypeVar("_T")
_logger = logging.getLogger(__name__)


class EmbeddedLogs:
    """The `LogStore` in a local SQLite file. Calls that arrive during one sync share the next."""

    def __init__(self, file: LogFile, disk: Disk | None = None) -> None:
        """`disk` is None for a database in memory."""
        self._file = file
        self._disk = disk
        # A thread of its own, so that commits never queue behind bulk copies.
        self._thread = ThreadPoolExecutor(1, "sdcp-log")
        self._waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._released: list[str] = []  # they go with the next commit
        self._committer: asyncio.Task[None] | None = None
        self._failure = ""  # the last that was logged
        self._touched_at = -math.inf
        self._closed = False

    @classmethod
    async def open(cls, path: Path, budget_bytes: int = 1 << 30) -> "EmbeddedLogs":
        disk = await asyncio.to_thread(Disk, path, budget_bytes)
        try:
            return cls(await asyncio.to_thread(disk.open), disk)
        except (sqlite3.Error, ValueError, TypeError) as error:
            # SQLite does not check what a column holds.
            if _is_damage(error) or not isinstance(error, sqlite3.Error):
                raise SdcpError(f"the commit log {path} is damaged ({error}): {_ADVICE}") from None
            raise SdcpError(f"cannot open the commit log {path}: {error}") from None

    def __len__(self) -> int:
        return len(self._file)

    @property
    def charged_bytes(self) -> int:
        return self._file.charged_bytes

    async def create(self, space: str) -> str:
        def create() -> str:
            if self._disk is not None:
                self._disk.check_room()
            return self._file.create(space)

        return await self._submit(create)

    async def read(self, space: str) -> Log:
        return await self._submit(lambda: self._file.read(space))

    async def extend(self, writes: Sequence[LogWrite]) -> list[str | CacheError]:
        try:
            return await self._submit(lambda: self._file.extend(writes))
        except CacheError as error:
            return [error] * len(writes)

    async def delete(self, space: str, etag: str | None = None) -> None:
        await self._submit(lambda: self._file.delete(space, etag))

    async def release(self, space: str) -> None:
        self._released.append(space)

    async def expire(self, age_s: float) -> None:
        await self._submit(lambda: None)  # for the releases
        while await self._trim(age_s):
            pass
        await self._submit(lambda: self._file.scrub())

    async def probe(self) -> None:
        def check() -> None:
            self._file.check_budget()
            if self._disk is not None:
                self._disk.check_room()
            if touching:
                self._file.touch()

        touching = time.monotonic() > self._touched_at + PROBE_WRITE_S
        if touching:
            await self._on_thread(self._restore)
        await self._submit(check)
        if touching:
            self._touched_at, self._failure = time.monotonic(), ""

    async def close(self) -> None:
        if self._released:
            with suppress(CacheError):
                await self._submit(lambda: None)
        self._closed = True
        if self._committer:
            await asyncio.wait([self._committer])
        await asyncio.get_running_loop().run_in_executor(self._thread, lambda: self._file.close())
        self._thread.shutdown()

    def _restore(self) -> None:
        if self._disk is not None:
            self._file = self._disk.restored(self._file)

    def _submit(self, job: Callable[[], _T]) -> asyncio.Future[_T]:
        if self._closed:
            raise Unavailable("the commit log is closed")
        if len(self._waiting) >= _MAX_WAITING:
            raise Unavailable("too many calls are waiting for the commit log's disk")
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, future))
        if self._committer is None:
            self._committer = asyncio.create_task(self._commit_waiting())
        return future

    async def _commit_waiting(self) -> None:
        """Commits groups of calls. Room is made in between, so that a failed write undoes none."""
        trimming = False
        while self._waiting or trimming:
            if self._waiting:
                await self._commit_group()
            trimming = False
            if self._file.needs_trim(self._disk_is_short):
                with suppress(CacheError):
                    trimming = await self._trim()
        self._committer = None

    async def _commit_group(self) -> None:
        group, self._waiting = self._waiting, []
        released, self._released = self._released, []
        jobs = [job for job, _ in group]
        if released:
            jobs.append(lambda: self._file.release(released))
        try:
            outcomes = await self._on_thread(lambda: self._commit(jobs))
        except CacheError as error:
            outcomes = [type(error)(str(error)) for _ in group]
            self._released += released
        for (_, future), outcome in zip(group, outcomes, strict=False):
            if future.cancelled():
                continue
            if isinstance(outcome, CacheError):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    @property
    def _disk_is_short(self) -> bool:
        return self._disk is not None and self._disk.is_short

    async def _trim(self, age_s: float = math.inf) -> bool:
        def trim() -> bool:
            return self._file.trim(age_s, self._disk_is_short)

        if self._closed:
            return False
        return bool((await self._on_thread(lambda: self._commit([trim], afresh=True)))[0])

    def _commit(self, jobs: Sequence[Callable[[], object]], afresh: bool = False) -> list[object]:
        outcomes = []
        with self._file.transaction():
            if self._disk is not None:
                self._disk.measure(self._file, afresh)
            for job in jobs:
                try:
                    outcomes.append(job())
                except CacheError as error:
                    outcomes.append(error)
        return outcomes

    async def _on_thread(self, work: Callable[[], _T]) -> _T:
        """Runs `work`, and turns any failure into Unavailable."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except Exception as error:
            failure = self._explain(error)
        self._touched_at = -math.inf
        if self._disk is not None:
            self._disk.doubt()
        if str(failure) != self._failure:
            self._failure = str(failure)
            _logger.error("%s", failure)
        raise failure

    def _explain(self, error: Exception) -> CacheError:
        if isinstance(error, CacheError):
            return error
        if self._disk is not None and _code(error) == sqlite3.SQLITE_FULL:
            return self._disk.full()
        if self._disk is not None and _is_damage(error):
            return Unavailable(f"the commit log {self._disk.path} is damaged ({error}): {_ADVICE}")
        return Unavailable(f"the commit log failed: {error}")


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_damage(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
