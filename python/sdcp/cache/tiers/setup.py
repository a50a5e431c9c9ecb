"""Makes the tiers that the options name. No server need be up yet."""

import asyncio
from contextlib import AsyncExitStack

from sdcp.cache import folders
from sdcp.cache.daemon.memory import MemoryStore
from sdcp.cache.daemon.peers import Peers
from sdcp.cache.options import CacheOptions
from sdcp.cache.tiers.disk import DiskBlobStore
from sdcp.cache.tiers.peer import PeerTiers
from sdcp.cache.tiers.stack import Tiers
from sdcp.cache.tiers.tier import Tier
from sdcp.cache.tiers.writable import WritableTier
from sdcp.errors import SdcpError


async def open_tiers(
    options: CacheOptions, memory: MemoryStore, peers: Peers, stack: AsyncExitStack
) -> Tiers:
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
