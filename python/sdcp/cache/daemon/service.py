"""What the daemon's gRPC and HTTP front ends share."""

import logging
import math
from contextlib import suppress

from sdcp.cache.base import CacheError, Missing, Unavailable
from sdcp.cache.daemon import permissions
from sdcp.cache.daemon.logs import Logs
from sdcp.cache.daemon.objects import Objects
from sdcp.cache.daemon.peers import Peers
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.refs import LOG, Ref, Resolver

_logger = logging.getLogger(__name__)


def as_cache_error(error: Exception) -> CacheError:
    """What a role is told of a failed call. An unexpected failure is logged."""
    if isinstance(error, CacheError):
        return error
    _logger.error("a cache call failed", exc_info=error)
    return Unavailable(f"the cache failed: {error!r}")


class Service:
    """The daemon's objects and logs, and the operations that span both."""

    def __init__(
        self, resolver: Resolver, objects: Objects, logs: Logs, peers: Peers, retention_s: float
    ) -> None:
        self.resolve = resolver.resolve
        self.objects = objects
        self.logs = logs
        self.last_call_at = -math.inf  # by the monotonic clock
        self._peers = peers
        self._retention_s = retention_s

    async def delete(self, caller: Caller, ref: Ref) -> None:
        """Removes an object, a log, or all that a session or a scope holds."""
        if ref.name == LOG:
            await self.logs.delete(caller.role, ref)
        elif ref.name:
            await self.objects.delete(caller, ref)
        else:
            permissions.check(caller.role, "delete a space")
            await self.objects.store.remove_space(ref)
            await self.objects.tiers.remove(ref)
            if ref.space.startswith("sessions/") and self.logs.is_here(ref):
                with suppress(Missing):
                    await self.logs.store.delete(ref.space)
            if ref.peer:
                await self._peers.delete(caller, ref)

    async def expire(self) -> None:
        await self.objects.store.expire()
        await self.logs.store.expire(self._retention_s)
