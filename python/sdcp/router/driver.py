"""Performs the effects of sessions: calls to peers, and writes to the cache."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sdcp._native import wire
from sdcp.aio import Signal, Tasks, backoff
from sdcp.cache.base import Append, CacheError, Conflict, Full, Unavailable
from sdcp.protocol import log
from sdcp.protocol.problems import Problem
from sdcp.router.effects import Call, Effects, Note, Strike, Wake
from sdcp.router.incidents import Incidents
from sdcp.router.options import RouterOptions
from sdcp.router.registry import Instance, Registry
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
    registry: Registry
    tasks: Tasks = field(default_factory=Tasks)
    changed: Signal = field(default_factory=Signal)  # an instance came or went

    def lose(self, instance: Instance, reason: str) -> None:
        if not instance.lost:
            instance.mark_lost()
            self.incidents.note_loss(instance, reason)
            self.changed.notify()

    def strike(self, instance: Instance, reason: str) -> None:
        if rest_s := self.registry.strike(instance, reason, self.host.now()):
            self.incidents.note_on(instance, "set_aside", f"for {rest_s:g} s, after: {reason}")

    async def call(self, call: Call, trace: str = "") -> Any:
        role, method, url, message, reply, timeout_s = call
        return await self.host.call(
            role, method, url, message, reply=reply, timeout_s=timeout_s, trace=trace
        )

    async def send(self, call: Call) -> None:
        """Makes a call whose failure does no harm."""
        with suppress(NoResponse, Problem):
            await self.call(call)


class Driver:
    """Performs one session's effects, and owns its commit log and objects in the cache."""

    def __init__(self, cluster: Cluster, session: Session) -> None:
        self.cluster = cluster
        self.host = cluster.host
        self.session = session
        self.progress = Signal()  # for Wake.READERS
        self.changed = Signal()  # for Wake.EPOCH
        self.span = self.host.tracer.start("session", session.request.trace, session=session.label)
        self._objects: set[str] = set()

    def perform(self, effects: Effects) -> None:
        for effect in effects:
            if isinstance(effect, Wake):
                (self.progress if effect is Wake.READERS else self.changed).notify()
            elif isinstance(effect, Note):
                self.cluster.incidents.note(effect.kind, self.session.label, effect.detail)
                self.span.event(effect.kind)
            elif isinstance(effect, Strike):
                self.cluster.strike(*effect)
            else:
                self.cluster.tasks.spawn(self.cluster.send(effect))

    async def create_log(self, deadline: float) -> None:
        for attempt, pause_s in enumerate(backoff()):
            try:
                await self.host.cache.create_log(self.session.log_ref)
            except Conflict:
                if not attempt:  # else an earlier try made it
                    raise
            except Full:
                raise
            except Unavailable:
                if self.host.now() > deadline or self.session.transcript.ended:
                    raise
                await asyncio.sleep(pause_s)
                continue
            return

    async def fence(self, epoch: int, deadline: float) -> log.History:
        """Shuts out every earlier writer, and returns the log as it stood at the fence.

        Only an acknowledged append confers an epoch; after any doubt the next try goes higher.
        A live verifier races it, so little is done between the read and the append.
        """
        pauses = backoff()
        parsed = 0
        while True:
            try:
                records, etag = await self.host.cache.read_log(self.session.log_ref)
                epoch = max([epoch, *(record["epoch"] for record in log.parse(records[parsed:]))])
                parsed = len(records)
                record = Append(self.session.log_ref, wire.encode({"epoch": epoch + 1}), etag)
                [result] = await self.host.cache.append([record])
                if isinstance(result, CacheError):
                    raise result
            except (Conflict, Unavailable) as error:
                if self.host.now() > deadline:
                    raise
                if isinstance(error, Unavailable):
                    await asyncio.sleep(next(pauses))
            else:
                history = log.replay(records, self.session.start_digest)
                history.epoch = epoch + 1
                return history

    async def publish_tokens(self, epoch: int, count: int) -> None:
        """Puts the first `count` output tokens in the cache, in place of any earlier copy."""
        cache, ref = self.host.cache, self.session.tokens_ref(epoch, count)
        superseded = self._objects - {ref}
        self._objects.add(ref)
        await cache.put(ref, wire.encode(self.session.transcript.tokens[:count]), _TOKENS_LEASE_MS)
        for old in sorted(superseded):
            with suppress(CacheError):  # it stays on the list
                await cache.delete(old)
                self._objects.discard(old)

    async def clean_up(self, keep_log: bool) -> None:
        """Deletes the objects. A log that need not be kept stays until its room is needed."""
        calls = [*map(self.host.cache.delete, sorted(self._objects))]
        if not keep_log:
            calls.append(self.host.cache.release_log(self.session.log_ref))
        await asyncio.gather(*calls, return_exceptions=True)
