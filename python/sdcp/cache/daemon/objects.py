"""The daemon's operations on objects, for both of its front ends."""

from collections.abc import Callable, Sequence

from sdcp.cache import files
from sdcp.cache.base import Conflict, Malformed, Missing
from sdcp.cache.daemon import batches, permissions
from sdcp.cache.daemon.lru_budget import Stored
from sdcp.cache.daemon.memory import MemoryStore, PutOptions
from sdcp.cache.daemon.peers import Peers
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.refs import LOG, Ref
from sdcp.cache.tiers.stack import Tiers

# A copy of a peer's object stays at least long enough to be opened, and goes soon after its last
# use, because its owner's delete does not come this way.
_COPY_LEASE_S = 1.0
_COPY_KEEP_S = 30.0

# Given the object's tag, or None if it is absent. Raises Stale to stop the call.
Precondition = Callable[[str | None], None]


class Objects:
    """Checks the caller's permission, then uses the local tiers or forwards to a peer."""

    def __init__(self, store: MemoryStore, tiers: Tiers, peers: Peers, retention_s: float) -> None:
        self.store = store
        self.tiers = tiers
        self._peers = peers
        self._retention_s = retention_s

    async def put(
        self,
        caller: Caller,
        ref: Ref,
        content: bytes | str,
        lease_ms: int,
        precondition: Precondition | None = None,
    ) -> tuple[Stored | None, bool]:
        """Publishes bytes or a staged file. Returns the local object and whether it is new."""
        before = await self._find(ref)
        permissions.check_write(caller, ref, before.writer if before else None)
        if ref.peer:
            data = await files.read(content) if isinstance(content, str) else content
            await self._peers.put(caller, ref, data, lease_ms)
            return None, False
        if before is None and ref.shared and await self.tiers.present([ref], remote=False):
            if isinstance(content, str) and not lease_ms:
                return None, False  # The first writer wins, and this one needs nothing in memory.
            before = await self.tiers.find(ref, remote=False)
            permissions.check_write(caller, ref, before.writer if before else None)
        if precondition:
            precondition(before.etag if before else None)
        staged = content if isinstance(content, str) else await self.store.stage(content)
        put = PutOptions(caller, lease_ms / 1000, self._retention_s)
        stored = await self.store.publish(ref, staged, put)
        if before is None:
            self.tiers.write_through(ref, stored)
        return stored, before is None

    async def locate(self, caller: Caller, ref: Ref, lease_ms: int, remote: bool = True) -> Stored:
        _check_names_object(ref)
        permissions.check_read(caller, ref, None)
        if ref.peer:
            return await self._copy(caller, ref, max(lease_ms / 1000, _COPY_LEASE_S))
        stored = await self.tiers.find(ref, remote)
        permissions.check_read(caller, ref, stored.writer if stored else None)
        if stored is None:
            raise Missing(f"no object {ref}")
        self.store.renew(ref, lease_ms / 1000)
        return stored

    async def present(self, caller: Caller, refs: Sequence[Ref], remote: bool = True) -> list[bool]:
        if len(refs) > batches.MAX_ITEMS:
            raise Malformed(f"one call asks after at most {batches.MAX_ITEMS} objects")
        found = []
        for ref in refs:
            if ref.peer:
                raise Malformed(f"{ref} is in another cache, and this call is for local objects")
            stored = await self._find(ref)
            permissions.check_read(caller, ref, stored.writer if stored else None)
            found.append(stored is not None)
        absent = [ref for ref, held in zip(refs, found, strict=True) if not held]
        below = set() if caller.stranger else await self.tiers.present(absent, remote)
        return [held or ref in below for ref, held in zip(refs, found, strict=True)]

    async def delete(
        self, caller: Caller, ref: Ref, precondition: Precondition | None = None
    ) -> None:
        stored = await self._find(ref)
        if stored is None and ref.shared:
            stored = await self.tiers.find(ref, remote=True)  # Only the object says who wrote it.
        permissions.check_delete(caller, ref, stored.writer if stored else None)
        if ref.peer:
            await self._peers.delete(caller, ref)
            await self._remove_copy(ref)
        elif stored is None:
            if caller.role == "router":
                await self.tiers.remove(ref)  # A tier that is down may have it, which this reports.
            raise Missing(f"no object {ref}")
        else:
            if precondition:
                precondition(stored.etag)
            await self.store.remove(ref, stored.etag)
            await self.tiers.remove(ref)

    async def _find(self, ref: Ref) -> Stored | None:
        """Looks in this cache's memory. A peer's object gives None: the peer checks its writer."""
        _check_names_object(ref)
        return None if ref.peer else await self.store.find(ref)

    async def _copy(self, caller: Caller, ref: Ref, lease_s: float) -> Stored:
        # The peer is asked every time: only it knows whether the object is still there and
        # whether this role may read it. The lease holds the copy while it answers.
        keep_s = min(_COPY_KEEP_S, self._retention_s)
        held = await self.store.find(ref)
        self.store.renew(ref, lease_s, keep_s)
        fetched = await self._peers.fetch(caller, ref, held.etag if held else None)
        if fetched is None and held and await self.store.find(ref) == held:
            self.store.renew(ref, lease_s, keep_s)
            return held
        fetched = fetched or await self._peers.fetch(caller, ref, None)
        assert fetched is not None
        data, etag = fetched
        put = PutOptions(Caller("cache"), lease_s, keep_s, etag)
        try:
            return await self.store.publish(ref, await self.store.stage(data), put)
        except Conflict:
            await self._remove_copy(ref)
            return await self.store.publish(ref, await self.store.stage(data), put)

    async def _remove_copy(self, ref: Ref) -> None:
        if copy := await self.store.find(ref):
            await self.store.remove(ref, copy.etag)


def _check_names_object(ref: Ref) -> None:
    if ref.name in ("", LOG):
        raise Malformed(f"{ref} does not name an object")
