"""The tiers together: where an object of a scope is looked for, and where it is written."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from sdcp.aio import Tasks
from sdcp.cache import files, folders
from sdcp.cache.base import Full
from sdcp.cache.daemon.lru_budget import Stored
from sdcp.cache.daemon.memory import MemoryStore, PutOptions
from sdcp.cache.daemon.peers import Peers
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.options import CacheOptions
from sdcp.cache.refs import Ref
from sdcp.cache.tiers.base import TierStats
from sdcp.cache.tiers.disk import DiskBlobStore
from sdcp.cache.tiers.envelope import Metadata
from sdcp.cache.tiers.peer import PeerTiers
from sdcp.cache.tiers.tier import Tier
from sdcp.cache.tiers.writable import WritableTier
from sdcp.errors import SdcpError

_PROMOTION_LEASE_S = 1.0  # until whoever asked has taken a lease of their own
_RECLAIM_BYTES = 128 << 20
_UNKNOWN_INSTANCE = "?"  # tiers keep only the role, so no drafter owns what comes from one


class Tiers:
    """Loads a scope's objects into memory from the tiers below, and writes new ones to them.

    With `remote=False` a call stays on this host. Objects of sessions never leave memory.
    """

    def __init__(
        self,
        memory: MemoryStore,
        max_bytes: int,
        disk: WritableTier | None,
        network: Callable[[], Sequence[Tier]],  # in order; other daemons come and go
    ) -> None:
        self._memory = memory
        self._max_bytes = max_bytes
        self._disk = [disk] if disk else []
        self._network = network
        self._writable = [*self._disk, *(t for t in network() if isinstance(t, WritableTier))]
        self._promotions: dict[tuple[Ref, bool], asyncio.Task[Stored | None]] = {}
        self._removals = Counter[str]()  # those under way, by scope
        self._tasks = Tasks()
        self._counts = Counter[str]()
        memory.on_eviction = self._demote

    async def find(self, ref: Ref, remote: bool) -> Stored | None:
        """The object in shared memory, brought there if need be."""
        stored = await self._memory.find(ref)
        if not ref.shared:
            return stored
        self._counts["hits" if stored else "misses"] += 1
        if stored is None and ref.space not in self._removals:
            task = self._promotions.get((ref, remote))
            if task is None:
                task = self._promotions[ref, remote] = self._tasks.spawn(self._promote(ref, remote))
                task.add_done_callback(lambda _: self._promotions.pop((ref, remote)))
            await asyncio.wait([task])  # One caller's cancellation does not stop it for others.
            stored = None if task.cancelled() else task.result()
        self._counts["read_bytes"] += stored.size if stored else 0
        return stored

    async def present(self, refs: Sequence[Ref], remote: bool) -> set[Ref]:
        """Which of these a tier below memory holds."""
        found: set[Ref] = set()
        for group in (self._disk, self._network() if remote else ()):
            wanted = [ref for ref in refs if ref.shared and ref not in found]
            if wanted and group:
                for answers in await asyncio.gather(*(tier.has(wanted) for tier in group)):
                    found.update(ref for ref, has in zip(wanted, answers, strict=True) if has)
        return found

    def write_through(self, ref: Ref, stored: Stored) -> None:
        if ref.shared:
            self._counts["written_bytes"] += stored.size
            for tier in self._writable:
                tier.offer(ref, stored.path, self.metadata(ref, stored))

    def metadata(self, ref: Ref, stored: Stored) -> Metadata:
        return Metadata(stored.writer.role, time.time() + self._memory.kept_for_s(ref), stored.size)

    async def remove(self, ref: Ref) -> None:
        """Removes an object or a scope from all tiers but peers. Unavailable if one is down."""
        if not ref.shared:
            return
        for (promoted, _), task in self._promotions.items():
            if ref in (promoted, promoted._replace(name="")):
                task.cancel()
        self._removals[ref.space] += 1
        try:
            removals = (tier.remove(ref) for tier in self._writable)
            failures = await asyncio.gather(*removals, return_exceptions=True)
        finally:
            self._removals -= Counter([ref.space])
        for failure in failures:
            if failure is not None:
                raise failure

    def stats(self) -> dict[str, TierStats]:
        memory = TierStats(up=True, bytes=self._memory.held_bytes, **self._counts)
        return {"memory": memory} | {t.name: t.stats() for t in (*self._disk, *self._network())}

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(tier.close() for tier in self._writable))

    def _demote(self, ref: Ref, stored: Stored) -> None:
        """Offers the object to the disk, which skips the write if it has it already."""
        if ref.shared:
            for tier in self._disk:
                tier.offer(ref, stored.path, self.metadata(ref, stored))

    async def _promote(self, ref: Ref, remote: bool) -> Stored | None:
        for tier in self._disk:
            if stored := await self._load(tier, ref):
                return stored
        # All are asked at once, so that a miss costs one wait however many are slow.
        asked = {tier: asyncio.create_task(tier.has([ref])) for tier in self._network() if remote}
        try:
            for source, answer in asked.items():
                if not (await answer)[0]:
                    source.counts["misses"] += 1
                elif stored := await self._load(source, ref):
                    self._demote(ref, stored)
                    return stored
        finally:
            for answer in asked.values():
                answer.cancel()
        return None

    async def _load(self, tier: Tier, ref: Ref) -> Stored | None:
        path = self._memory.staging_path()
        try:
            try:
                meta = await tier.load(ref, path, self._max_bytes)
            except Full:
                self._memory.reclaim(_RECLAIM_BYTES)
                meta = await tier.load(ref, path, self._max_bytes)
            tier.counts["hits" if meta else "misses"] += 1
            if meta:
                # Moving between tiers never lengthens an object's retention.
                keep_s = meta.expires_unix_s - time.time()
                put = PutOptions(Caller(meta.writer, _UNKNOWN_INSTANCE), _PROMOTION_LEASE_S, keep_s)
                return await self._memory.publish(ref, path, put)
        except Full:
            # With no room to bring it up it is as good as absent, and the role computes it.
            self._counts["dropped_writes"] += 1
        finally:
            files.discard(path)
        return None


async def open_tiers(
    options: CacheOptions, memory: MemoryStore, peers: Peers, stack: AsyncExitStack
) -> Tiers:
    """Makes the tiers that the options name. No server need be up yet."""
    disk = None
    first: list[Tier] = []
    last: list[Tier] = []
    async with AsyncExitStack() as unfinished:
        if options.disk_bytes:
            folder = options.disk_dir or options.folder / "objects"
            stack.enter_context(folders.exclusive(folder, "objects.lock"))
            store = await asyncio.to_thread(DiskBlobStore, folder, options.disk_bytes)
            disk = WritableTier("disk", store, options.disk_bytes, options)
            unfinished.push_async_callback(disk.close)
        if options.redis_url:
            first.append(_redis(options.redis_url, options))
            unfinished.push_async_callback(first[0].close)
        if options.s3_url:
            last.append(_s3(options.s3_url, options))
        unfinished.pop_all()
    others = PeerTiers(peers, options)
    stack.push_async_callback(others.close)
    tiers = Tiers(memory, options.memory_bytes, disk, lambda: [*first, *others.current(), *last])
    stack.push_async_callback(tiers.close)
    return tiers


def _redis(url: str, options: CacheOptions) -> Tier:
    try:
        from sdcp.cache.tiers.redis import RedisBlobStore
    except ImportError:
        raise SdcpError(
            "the cache's redis_url needs the redis extra: pip install 'redis[hiredis]'"
        ) from None
    return WritableTier("redis", RedisBlobStore(url, options), options.redis_bytes, options)


def _s3(url: str, options: CacheOptions) -> Tier:
    try:
        from sdcp.cache.tiers.s3 import S3BlobStore
    except ImportError:
        raise SdcpError("the cache's s3_url needs the s3 extra: pip install obstore") from None
    return WritableTier("s3", S3BlobStore(url, options), options.s3_bytes, options)
