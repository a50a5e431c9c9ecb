"""The default log store, for a cache that has no etcd."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from sdcp.cache.base import CacheError, Log, Unavailable
from sdcp.cache.logstore.log_file import LogFile
from sdcp.cache.records import LogWrite
from sdcp.errors import SdcpError

_MAX_WAITING = 16384
_T = TypeVar("_T")
_logger = logging.getLogger(__name__)


class EmbeddedLogs:
    """The `LogStore` in a local SQLite file. Calls that arrive during one sync share the next."""

    def __init__(self, file: LogFile) -> None:
        self._file = file
        # A thread of its own, so that commits never queue behind bulk copies.
        self._thread = ThreadPoolExecutor(1, "sdcp-log")
        self._waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._closed = False

    @classmethod
    async def open(cls, path: Path) -> "EmbeddedLogs":
        try:
            return cls(await asyncio.to_thread(LogFile, path))
        except sqlite3.Error as error:
            raise SdcpError(f"cannot open the commit log {path}: {error}") from None
        except (ValueError, TypeError) as error:  # SQLite does not check what a column holds
            raise SdcpError(f"the commit log {path} is damaged: {error}") from None

    def __len__(self) -> int:
        return len(self._file)

    async def create(self, space: str) -> str:
        return await self._submit(lambda: self._file.create(space))

    async def read(self, space: str) -> Log:
        return await self._submit(lambda: self._file.read(space))

    async def extend(self, writes: Sequence[LogWrite]) -> list[str | CacheError]:
        try:
            return await self._submit(lambda: self._file.extend(writes))
        except CacheError as error:
            return [error] * len(writes)

    async def delete(self, space: str, etag: str | None = None) -> None:
        await self._submit(lambda: self._file.delete(space, etag))

    async def expire(self, age_s: float) -> None:
        await self._submit(lambda: self._file.expire(age_s))

    async def close(self) -> None:
        self._closed = True
        if self._committer:
            await asyncio.wait([self._committer])
        await asyncio.get_running_loop().run_in_executor(self._thread, self._file.close)
        self._thread.shutdown()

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
        loop = asyncio.get_running_loop()
        while self._waiting:
            group, self._waiting = self._waiting, []
            jobs = [job for job, _ in group]
            try:
                outcomes = await loop.run_in_executor(self._thread, self._commit, jobs)
            except Exception as error:
                _logger.error("the commit log failed: %s", error)
                outcomes = [Unavailable(f"the commit log failed: {error}") for _ in group]
            for (_, future), outcome in zip(group, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, CacheError):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)
        self._committer = None

    def _commit(self, jobs: Sequence[Callable[[], object]]) -> list[object]:
        outcomes = []
        with self._file.transaction():
            for job in jobs:
                try:
                    outcomes.append(job())
                except CacheError as error:
                    outcomes.append(error)
        return outcomes
