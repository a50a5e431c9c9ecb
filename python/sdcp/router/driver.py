"""Performs the effects of sessions: the I/O that `Generation` and `Epoch` have in common."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sdcp._native import wire
from sdcp.aio import Signal, Tasks
from sdcp.cache.base import CacheError
from sdcp.protocol.problems import Problem
from sdcp.router.effects import Call, Effects, Note, Wake
from sdcp.router.incidents import Incidents
from sdcp.router.options import RouterOptions
from sdcp.router.registry import Instance
from sdcp.router.session import Session
from sdcp.service.host import Host
from sdcp.transport.base import NoResponse

_TOKENS_LEASE_MS = 120_000


@dataclass
class Cluster:
    """The router's parts that the drivers of all its sessions share."""

    host: Host
    options: RouterOptions
    incidents: Incidents
    tasks: Tasks = field(default_factory=Tasks)
    changed: Signal = field(default_factory=Signal)  # an instance came or went

    def lose(self, instance: Instance, reason: str) -> None:
        if not instance.lost:
            instance.lost = True
            self.incidents.note_loss(instance, reason)
            self.changed.notify()

    async def call(self, call: Call) -> Any:
        role, method, url, message, reply, timeout_s = call
        return await self.host.call(role, method, url, message, reply=reply, timeout_s=timeout_s)

    async def send(self, call: Call) -> None:
        """Makes a call whose failure does no harm."""
        with suppress(NoResponse, Problem):
            await self.call(call)


class Driver:
    """Performs one session's effects, and owns its objects in the cache."""

    def __init__(self, cluster: Cluster, session: Session) -> None:
        self.cluster = cluster
        self.session = session
        self.progress = Signal()  # for Wake.READERS
        self.changed = Signal()  # for Wake.EPOCH
        self._objects: set[str] = set()

    def perform(self, effects: Effects) -> None:
        for effect in effects:
            if isinstance(effect, Wake):
                (self.progress if effect is Wake.READERS else self.changed).notify()
            elif isinstance(effect, Note):
                self.cluster.incidents.note(effect.kind, self.session.label, effect.detail)
            else:
                self.cluster.tasks.spawn(self.cluster.send(effect))

    async def publish_tokens(self, epoch: int, count: int) -> None:
        """Puts the first `count` output tokens in the cache, in place of any earlier copy."""
        cache, ref = self.cluster.host.cache, self.session.tokens_ref(epoch, count)
        superseded = self._objects - {ref}
        self._objects.add(ref)
        await cache.put(ref, wire.encode(self.session.transcript.tokens[:count]), _TOKENS_LEASE_MS)
        for old in sorted(superseded):
            with suppress(CacheError):  # it stays on the list
                await cache.delete(old)
                self._objects.discard(old)

    async def delete_objects(self) -> None:
        deletions = map(self.cluster.host.cache.delete, sorted(self._objects))
        await asyncio.gather(*deletions, return_exceptions=True)
