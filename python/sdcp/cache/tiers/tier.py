"""Reading from one tier: time limits, counts, and leaving it alone while it is down."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from sdcp.aio import Tasks, backoff
from sdcp.cache.base import Full
from sdcp.cache.refs import Ref
from sdcp.cache.tiers.base import Source, TierStats
from sdcp.cache.tiers.envelope import Damaged, Metadata

TRANSFER_TIMEOUTS = 5  # how much longer than a lookup a transfer may take
AT_ONCE = 4  # lookups, and as many loads
_MEASURED_BYTES = 128 << 10
_DECAY = 0.9
_PROBE = Ref("", "scopes/probe", "probe")
_T = TypeVar("_T")
_logger = logging.getLogger(__name__)


class Tier:
    """Reads from a `Source`. A failure is a miss, and marks the tier down until a probe works."""

    def __init__(self, name: str, source: Source, timeout_s: float) -> None:
        self.name = name
        self.up = True
        self.counts = Counter[str]()
        self.tasks = Tasks()
        self._source = source
        self._timeout_s = timeout_s
        self._lookups = asyncio.Semaphore(AT_ONCE)
        self._loads = asyncio.Semaphore(AT_ONCE)
        self._loading = 0
        self._recent_bits = self._recent_s = 0.0

    async def has(self, refs: Sequence[Ref]) -> list[bool]:
        async with self._lookups:
            found = await self._attempt(lambda: self._source.has(refs), self._timeout_s)
        return found or [False] * len(refs)

    async def load(self, ref: Ref, path: str, max_bytes: int) -> Metadata | None:
        async with self._loads:
            started = time.perf_counter()
            self._loading += 1
            at_once = self._loading
            try:
                meta = await self._attempt(
                    lambda: self._source.load(ref, path, max_bytes),
                    TRANSFER_TIMEOUTS * self._timeout_s,
                )
            finally:
                at_once = max(at_once, self._loading)
                self._loading -= 1
        if meta:
            self.counts["read_bytes"] += meta.size
        if meta and meta.size >= _MEASURED_BYTES:
            # Concurrent loads share the time, so that this is the speed of the whole tier.
            self._recent_s = _DECAY * self._recent_s + (time.perf_counter() - started) / at_once
            self._recent_bits = _DECAY * self._recent_bits + 8 * meta.size
        return meta

    def stats(self) -> TierStats:
        mbps = max(1, round(self._recent_bits / self._recent_s / 1e6)) if self._recent_s else 0
        return TierStats(up=self.up, mbps=mbps, **self.counts)

    async def close(self) -> None:
        self.up = False
        await self.tasks.close()

    async def _attempt(self, call: Callable[[], Awaitable[_T]], timeout_s: float) -> _T | None:
        if not self.up:
            return None
        try:
            async with asyncio.timeout(timeout_s):
                return await call()
        except Full:
            raise
        except Damaged as error:
            self.counts["damaged"] += 1
            _logger.warning("the %s tier had an unusable object: %s", self.name, error)
        except Exception as error:  # Each client library has its own.
            self.counts["errors"] += 1
            if self.up:
                self.up = False
                _logger.warning("the %s tier is down: %s", self.name, describe(error))
                self.tasks.spawn(self._probe())
        return None

    async def _probe(self) -> None:
        for pause_s in backoff(self._timeout_s / 4, 5 * self._timeout_s):
            await asyncio.sleep(pause_s)
            try:
                await asyncio.wait_for(self._source.has([_PROBE]), self._timeout_s)
            except Exception:
                self.counts["errors"] += 1
            else:
                self.up = True
                _logger.info("the %s tier is back", self.name)
                return


def describe(error: Exception) -> str:
    """An error's first line, for the log. The rest can quote a request or a response."""
    return str(error).partition("\n")[0][:300] or type(error).__name__
