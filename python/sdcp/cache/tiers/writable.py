"""Writing to one tier: its queue of writes, its budget and its retention."""

import asyncio
import itertools
import logging
import mmap
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sdcp.cache import files
from sdcp.cache.base import Unavailable
from sdcp.cache.options import CacheOptions
from sdcp.cache.refs import Ref
from sdcp.cache.tiers import envelope
from sdcp.cache.tiers.base import ROOT, BlobStore, key
from sdcp.cache.tiers.envelope import Damaged, Metadata
from sdcp.cache.tiers.tier import AT_ONCE, TRANSFER_TIMEOUTS, Tier, describe

_MAX_QUEUED = 4096
_SWEEP_S = 60.0
_REMOVALS = 1000  # one request to S3
_T = TypeVar("_T")
_logger = logging.getLogger(__name__)


class _Reader:
    def __init__(self, name: str, store: BlobStore) -> None:
        self._store = store
        # Its own, so that a tier that hangs takes no thread from another.
        self.threads = ThreadPoolExecutor(2 * AT_ONCE, f"sdcp-{name}")

    async def has(self, refs: Sequence[Ref]) -> list[bool]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self.threads, lambda: self._store.has([*map(key, refs)]))

    async def load(self, ref: Ref, path: str, max_bytes: int) -> Metadata | None:
        return await files.create(path, lambda: self._load(ref, path, max_bytes), self.threads)

    def _load(self, ref: Ref, path: str, max_bytes: int) -> Metadata | None:
        try:
            return envelope.unpack(ref, self._store.read(key(ref)), path, max_bytes)
        except Damaged:
            self._store.remove([key(ref)])
            raise


class WritableTier(Tier):
    """A tier on a `BlobStore`, which this daemon fills in the background and keeps in budget."""

    def __init__(
        self, name: str, store: BlobStore, budget_bytes: int, options: CacheOptions
    ) -> None:
        self._reader = _Reader(name, store)
        super().__init__(name, self._reader, options.tier_timeout_s)
        self._store = store
        self._budget_bytes = budget_bytes
        self._queue_bytes = options.queue_bytes
        # One thread makes every change, so that a removal cannot overtake a write.
        self._thread = ThreadPoolExecutor(1, f"sdcp-{name}-write")
        self._lister = ThreadPoolExecutor(1, f"sdcp-{name}-list")
        self._queue: dict[Ref, tuple[str, Metadata]] = {}
        self._links = itertools.count()
        self._writer: asyncio.Task[None] | None = None
        self._writing: Ref | None = None
        self._failing = False
        self._over_budget = asyncio.Event()
        self.tasks.spawn(self._sweep_often(min(_SWEEP_S, options.retention_s / 4)))

    def offer(self, ref: Ref, path: str, meta: Metadata) -> None:
        """Writes the object in the background if the tier lacks it. Never waits or fails."""
        if ref in self._queue or ref == self._writing:
            return
        room = self.counts["queued_bytes"] + meta.size <= self._queue_bytes
        if self.up and room and len(self._queue) < _MAX_QUEUED:
            with suppress(OSError):
                # A second name keeps the bytes if memory evicts the object before its turn.
                os.link(path, link := f"{path}.{self.name}-{next(self._links)}")
                self._queue[ref] = link, meta
                self.counts["queued_bytes"] += meta.size
                self._writer = self._writer or self.tasks.spawn(self._write_queued())
                return
        self.counts["dropped_writes"] += 1

    async def remove(self, ref: Ref) -> None:
        """Removes an object, or all of a scope, along with any queued writes of it."""
        for queued in [q for q in self._queue if ref in (q, q._replace(name=""))]:
            self._release(*self._queue.pop(queued))

        def remove() -> None:
            items = () if ref.name else self._store.items(key(ref))
            self._store.remove([key(ref)] if ref.name else [item.key for item in items])

        await self._change(remove)

    async def close(self) -> None:
        if self._writer and self.up:
            await asyncio.wait([self._writer], timeout=self._timeout_s)
        await super().close()
        for threads in (self._thread, self._lister, self._reader.threads):
            threads.shutdown(wait=False, cancel_futures=True)
        self._store.close()

    async def _change(self, work: Callable[[], _T]) -> _T:
        return await self._run(work, self._thread, TRANSFER_TIMEOUTS * self._timeout_s)

    async def _run(self, work: Callable[[], _T], thread: Executor, timeout_s: float | None) -> _T:
        """Runs `work` on a thread. A failure leaves the tier up: a full one can still be read."""
        if not self.up:
            raise Unavailable(f"the {self.name} tier is down")
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.get_running_loop().run_in_executor(thread, work)
        except Exception as error:
            self.counts["errors"] += 1
            detail = f"cannot write to the {self.name} tier: {describe(error)}"
            if not self._failing:
                _logger.warning("%s", detail)
            self._failing = True
            raise Unavailable(detail) from None

    async def _write_queued(self) -> None:
        while self._queue:
            ref = self._writing = next(iter(self._queue))
            await self._write(ref, *self._queue.pop(ref))
        self._writer = self._writing = None

    async def _write(self, ref: Ref, link: str, meta: Metadata) -> None:
        def write() -> int:
            if self._store.has([key(ref)])[0]:
                return 0
            with open(link, "rb") as file:
                content = memoryview(
                    mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if meta.size else b""
                )
            header = envelope.header(ref, meta, content)
            self._store.write(key(ref), header, content, meta.expires_unix_s)
            return len(header) + len(content)

        try:
            written = await self._change(write)
        except Unavailable:
            self.counts["dropped_writes"] += 1
            await self.has([ref])  # If reads fail too, the rest of the queue is dropped at once.
        else:
            self._failing = False
            self.counts.update(written_bytes=written, bytes=written)
            if self.counts["bytes"] > self._budget_bytes:
                self._over_budget.set()
        finally:
            self._release(link, meta)

    def _release(self, link: str, meta: Metadata) -> None:
        files.discard(link)
        self.counts["queued_bytes"] -= meta.size

    async def _sweep_often(self, interval_s: float) -> None:
        while True:
            self._over_budget.clear()
            started = time.monotonic()
            with suppress(Unavailable):
                await self._sweep()
            # A sweep lists the whole tier, so it gets at most a tenth of the time.
            await asyncio.sleep(min(interval_s, 9 * (time.monotonic() - started)))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._over_budget.wait(), interval_s)

    async def _sweep(self) -> None:
        written_bytes = self.counts["written_bytes"]
        # A listing is a request for each thousand keys, so only those have a time limit.
        victims, held_bytes = await self._run(self._plan_sweep, self._lister, None)
        for start in range(0, len(victims), _REMOVALS):
            await self._change(partial(self._store.remove, victims[start : start + _REMOVALS]))
        self.counts["bytes"] = held_bytes + self.counts["written_bytes"] - written_bytes
        if self.counts["bytes"] > self._budget_bytes:
            self._over_budget.set()

    def _plan_sweep(self) -> tuple[list[str], int]:
        """The keys to remove (expired, then oldest until the rest fit), and the bytes left."""
        items = sorted(self._store.items(ROOT), key=lambda item: item.expires_unix_s)
        held_bytes, now, victims = sum(item.size for item in items), time.time(), []
        for item in items:
            if item.expires_unix_s > now and held_bytes <= self._budget_bytes:
                break
            victims.append(item.key)
            held_bytes -= item.size
        return victims, held_bytes
