"""Moves pages of KV between a role's engine and the cache. Any failure only costs recomputation."""

import asyncio
import contextlib
import logging
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakSet

import numpy as np

from sdcp.cache.base import CacheError
from sdcp.engine.base import SharedKv, Snapshots
from sdcp.protocol.refs import base64url
from sdcp.runner.base import Runner
from sdcp.runner.kv_pages import PageFormat
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.options import KvOptions
from sdcp.runner.prefix_cache import Chain
from sdcp.runner.scheduler import Scheduler
from sdcp.service.host import Host
from sdcp.service.metrics import Reading

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 256 << 20
_FLUSH_S = 3.0
_PAGES_AT_ONCE = 4
_PAGES_ASKED = 4096
_SCOPES_REMEMBERED = 4096


class KvExchange:
    """Publishes and fetches pages of `kind`, target_kv or draft_kv, if the engine is `SharedKv`."""

    def __init__(
        self,
        host: Host,
        options: KvOptions,
        kind: str,
        weights: bytes,
        runner: Runner | None,
    ) -> None:
        self._host = host
        self._options = options
        self._kind = kind
        self._engine: tuple[SharedKv, Scheduler, PageFormat] | None = None
        if isinstance(runner, ModelRunner) and isinstance(scorer := runner.scorer, SharedKv):
            scheduler = runner.scheduler
            page_bytes = scorer.block_bytes * scheduler.page_blocks
            self._engine = scorer, scheduler, PageFormat(weights, scorer.kv_layout, page_bytes)
        self._backlog: deque[tuple[bytes, bytes, Callable[[], memoryview]]] = deque()
        self._pending = asyncio.Event()
        self._latest: dict[bytes, str] = {}
        self._mapped: WeakSet[mmap.mmap] = WeakSet()
        self._published = self._loaded = self._rejected = 0

    def readings(self) -> list[Reading]:
        return [
            Reading("kv_pages_published", "Pages of KV put in the cache.", self._published),
            Reading("kv_pages_loaded", "Pages of KV taken from the cache.", self._loaded),
            Reading("kv_pages_rejected", "Pages that were damaged or foreign.", self._rejected),
        ]

    def latest(self, scope: bytes | None) -> str | None:
        """The page last published in a scope, which tells a successor where to look."""
        return None if scope is None else self._latest.get(scope)

    def _folder(self, scope: bytes) -> str:
        return f"{self._host.cache.uri}/scopes/{base64url(scope)}"

    async def publish_forever(self) -> None:
        if self._engine is None or not self._options.publish_kv:
            return
        kv, scheduler, pages = self._engine
        loop = asyncio.get_running_loop()
        snapshot = kv.snapshot_blocks if isinstance(kv, Snapshots) else None

        def copy_out(scope: bytes, prefix: bytes, keys: list[int]) -> None:
            """Copies a page on the engine's thread, unless the cache has fallen behind."""
            if len(self._backlog) * pages.size > _BACKLOG_BYTES:
                return
            page = np.empty(pages.size, np.uint8).data
            finish = snapshot(keys) if snapshot else None
            if finish is None:
                for key, block in zip(keys, _blocks(pages.payload(page), kv), strict=True):
                    kv.read_block(key, block)

            def seal() -> memoryview:
                if finish is not None:
                    finish(pages.payload(page))
                pages.seal(page, prefix)
                return page

            self._backlog.append((scope, prefix, seal))
            loop.call_soon_threadsafe(self._pending.set)

        scheduler.on_page = copy_out
        try:
            while await self._pending.wait():
                self._pending.clear()
                while self._backlog:
                    await self._publish(pages, *self._backlog[0])
                    self._backlog.popleft()
        finally:
            scheduler.on_page = None

    async def flush(self) -> None:
        """Waits, though not for long, until the pages that are waiting have been published."""
        deadline = self._host.now() + _FLUSH_S
        while self._backlog and self._host.now() < deadline:
            await asyncio.sleep(0.005)

    async def _publish(
        self, pages: PageFormat, scope: bytes, prefix: bytes, seal: Callable[[], memoryview]
    ) -> None:
        page = await asyncio.to_thread(seal)
        ref = f"{self._folder(scope)}/{self._kind}-{pages.address(prefix)}"
        try:
            await self._host.cache.put(ref, page, lease_ms=0)
        except CacheError as error:
            log.debug("cannot publish KV: %s", error)
            return
        self._published += 1
        self._latest.pop(scope, None)
        self._latest[scope] = ref
        if len(self._latest) > _SCOPES_REMEMBERED:
            del self._latest[next(iter(self._latest))]

    async def fetch(
        self,
        scope: bytes | None,
        tokens: Sequence[int],
        hints: Iterable[str | None] = (),
        adapter: bytes | None = None,
    ) -> dict[bytes, memoryview]:
        """Checked blocks, by digest, that carry on from what the engine has of these tokens.

        Each hint is a reference to some page of the scope, on a cache that may hold the others.
        """
        loaded_blocks: dict[bytes, memoryview] = {}
        if self._engine is None or scope is None:
            return loaded_blocks
        kv, scheduler, pages = self._engine
        chain, each = Chain(scope, scheduler.block_tokens, adapter), scheduler.page_blocks
        count = (len(tokens) - 1) // (each * scheduler.block_tokens)
        wanted = [[chain.digest(tokens, p * each + i) for i in range(each)] for p in range(count)]
        wanted = [page for page in wanted if not all(map(scheduler.prefixes.find, page))]
        own = self._folder(scope)
        ending = own[own.rindex("/scopes/") :]
        folders = {hint.rpartition("/")[0] for hint in hints if hint}
        others = sorted(folder for folder in folders - {own} if folder.endswith(ending))
        names = [f"{self._kind}-{pages.address(page[-1])}" for page in wanted[:_PAGES_ASKED]]
        if not names:
            return loaded_blocks
        with contextlib.suppress(TimeoutError, CacheError):
            async with asyncio.timeout(self._options.kv_wait_s):
                present = await self._host.cache.present([f"{own}/{name}" for name in names])
                places = [
                    [f"{folder}/{name}" for folder in [own] * here + others]
                    for name, here in zip(names, present, strict=True)
                ]
                for first in range(0, len(names), _PAGES_AT_ONCE):
                    batch = range(first, min(first + _PAGES_AT_ONCE, len(names)))
                    loads = [self._load(pages, places[i], wanted[i][-1]) for i in batch]
                    for i, payload in zip(batch, await asyncio.gather(*loads), strict=True):
                        if payload is None:
                            return loaded_blocks
                        loaded_blocks.update(zip(wanted[i], _blocks(payload, kv), strict=True))
                        self._loaded += 1
        return loaded_blocks

    def _map(self, path: str) -> memoryview:
        """Maps a page. Each holds a file descriptor, so their number leaves some for sockets."""
        if len(self._mapped) >= os.sysconf("SC_OPEN_MAX") // 4:
            raise OSError("too many pages of KV are waiting for the engine")
        with open(path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapped.add(mapping)
        return memoryview(mapping)

    async def _load(self, pages: PageFormat, refs: list[str], prefix: bytes) -> memoryview | None:
        for ref in refs:
            try:
                page = self._map(await self._host.cache.locate(ref))
            except (CacheError, OSError, ValueError):
                continue
            if await asyncio.to_thread(pages.is_sound, page, prefix):
                return pages.payload(page)
            self._rejected += 1
            with contextlib.suppress(CacheError):  # so that a sound page can take its name
                await self._host.cache.delete(ref)
        return None


def _blocks(payload: memoryview, kv: SharedKv) -> list[memoryview]:
    return [payload[at : at + kv.block_bytes] for at in range(0, len(payload), kv.block_bytes)]
