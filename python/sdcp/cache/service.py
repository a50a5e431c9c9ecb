"""All that the daemon's two front ends can ask for."""

from contextlib import suppress

from sdcp.cache import permissions
from sdcp.cache.base import Missing
from sdcp.cache.logs import Logs
from sdcp.cache.objects import Objects
from sdcp.cache.peers import Peers
from sdcp.cache.refs import LOG, Directory, Ref
from sdcp.cache.stores import LogStore, ObjectStore
from sdcp.transport.base import Role


class Service:
    def __init__(
        self,
        directory: Directory,
        objects: ObjectStore,
        logs: LogStore,
        peers: Peers,
        retention_s: float,
    ) -> None:
        self.resolve = directory.resolve
        self.objects = Objects(objects, peers, retention_s)
        self.logs = Logs(logs, peers, directory.resolve)
        self._peers = peers
        self._retention_s = retention_s

    async def delete(self, role: Role, ref: Ref) -> None:
        """Removes an object, a log, or all that a session or a scope holds."""
        if ref.name == LOG:
            await self.logs.delete(role, ref)
        elif ref.name:
            await self.objects.delete(role, ref)
        else:
            permissions.check(role, "delete a space")
            await self.objects.store.remove_space(ref)
            if ref.peer:
                await self._peers.delete(role, ref)
            else:
                with suppress(Missing):
                    await self.logs.store.delete(ref.space)

    async def expire(self) -> None:
        await self.objects.store.expire()
        await self.logs.store.expire(self._retention_s)
