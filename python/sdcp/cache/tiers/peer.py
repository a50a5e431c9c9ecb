"""Another host's daemon as a tier. It answers from its memory and disk, so nothing can loop."""

import asyncio
import math
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from sdcp.aio import Tasks
from sdcp.cache import files
from sdcp.cache.daemon.peers import Peers
from sdcp.cache.options import CacheOptions
from sdcp.cache.refs import Ref
from sdcp.cache.tiers import envelope
from sdcp.cache.tiers.tier import AT_ONCE, Tier
from sdcp.transport.base import NotOffered
from sdcp.transport.discovery import Discovery
from sdcp.transport.patterns import UriSet
from sdcp.transport.uris import normalise

_ASK_AGAIN_S = 60.0  # a peer that takes no bulk requests may have been upgraded by then


class PeerSource:
    """The `Source` that fetches objects from one other daemon."""

    def __init__(self, peers: Peers, uri: str, threads: Executor) -> None:
        self._peers = peers
        self._uri = uri
        self._threads = threads
        self._bulk_from = -math.inf

    async def has(self, refs: Sequence[Ref]) -> list[bool]:
        return await self._peers.present([ref._replace(peer=self._uri) for ref in refs])

    async def load(self, ref: Ref, path: str, max_bytes: int) -> envelope.Metadata | None:
        remote = ref._replace(peer=self._uri)

        def download() -> envelope.Metadata | None:
            with self._peers.download_as(remote, envelope.MEDIA_TYPE) as chunks:
                return envelope.unpack(ref, chunks, path, max_bytes)

        if time.monotonic() >= self._bulk_from:
            try:
                return await files.create(path, download, self._threads)
            except NotOffered:
                self._bulk_from = time.monotonic() + _ASK_AGAIN_S
        body = await self._peers.fetch_as(remote, envelope.MEDIA_TYPE)
        return await files.create(path, lambda: envelope.unpack(ref, [body], path, max_bytes))


class PeerTiers:
    """A tier for each other daemon that is asked for KV."""

    def __init__(self, peers: Peers, options: CacheOptions) -> None:
        listed = options.peers if options.kv_peers is None else options.kv_peers
        self._discovery = Discovery(listed if peers.extensions else ())
        self._peers = peers
        trusted = options.trusted_caches
        self._trusted = None if trusted is None else UriSet(trusted)
        self._own = normalise(options.uri)
        self._timeout_s = options.tier_timeout_s
        self._members: list[str] | None = None
        self._tiers: dict[str, Tier] = {}
        self._threads = ThreadPoolExecutor(4 * AT_ONCE, "sdcp-peer")  # they wait for the network
        self._tasks = Tasks()
        self._tasks.spawn(self._discovery.follow())

    def current(self) -> list[Tier]:
        if self._members is not self._discovery.members:
            self._members, before = self._discovery.members, self._tiers
            uris = sorted(uri for uri in self._members if uri != self._own and self._trusts(uri))
            self._tiers = {uri: before.get(uri) or self._tier(uri) for uri in uris}
            for gone in before.keys() - uris:
                self._tasks.spawn(before[gone].close())
        return list(self._tiers.values())

    def _trusts(self, uri: str) -> bool:
        """Whether its KV may be used. Whoever supplies a verifier's KV decides the output."""
        return self._trusted is None or uri in self._trusted

    def _tier(self, uri: str) -> Tier:
        return Tier(uri, PeerSource(self._peers, uri, self._threads), self._timeout_s)

    async def close(self) -> None:
        await asyncio.gather(*(tier.close() for tier in self._tiers.values()))
        await self._tasks.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
