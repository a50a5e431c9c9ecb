"""The cache daemon: its options, and the wiring of its stores and front ends."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sdcp.cache import cache_pb2 as pb
from sdcp.cache import folders, rpc
from sdcp.cache.base import Unavailable
from sdcp.cache.bridge import Bridge
from sdcp.cache.embedded import EmbeddedLogs
from sdcp.cache.ledger import PAGE_BYTES, Ledger
from sdcp.cache.memory import MemoryStore
from sdcp.cache.peers import Peers
from sdcp.cache.refs import Directory
from sdcp.cache.service import Service
from sdcp.cache.web import Resources
from sdcp.errors import SdcpError
from sdcp.transport.base import Client, Request, Response
from sdcp.transport.uris import normalise

LOG_FILE = "commit-log.sqlite"
_SWEEP_S = 5.0


@dataclass(frozen=True)
class CacheOptions:
    uri: str
    folder: Path  # holds the commit logs
    socket_dir: Path
    shm_dir: Path = field(default_factory=folders.default_shm_dir)
    memory_bytes: int = 1 << 30
    peers: tuple[str, ...] = ()  # base URIs of the other caches that references may name
    retention_s: float = 3600  # from the last write of a log or an object
    default_lease_ms: int = 60_000  # for an HTTP PUT
    peer_timeout_s: float = 10

    def __post_init__(self) -> None:
        for uri in (self.uri, *self.peers):
            try:
                normalise(uri)
            except ValueError as error:
                raise SdcpError(f"the cache URI {error}") from None
        if self.memory_bytes < PAGE_BYTES:
            raise SdcpError(f"the cache's memory_bytes must be at least {PAGE_BYTES}")
        for name in ("retention_s", "default_lease_ms", "peer_timeout_s"):
            if not getattr(self, name) > 0:
                raise SdcpError(f"the cache's {name} must be above 0")


class CacheStats(NamedTuple):
    objects: int
    bytes: int
    leases: int
    logs: int


class CacheDaemon:
    """Make one with `start`. The caller serves `handle` over HTTP/2, and owns the client."""

    def __init__(
        self, resources: Resources, ledger: Ledger, service: Service, stack: AsyncExitStack
    ) -> None:
        self._resources = resources
        self._ledger = ledger
        self._service = service
        self._stack = stack

    @classmethod
    async def start(cls, options: CacheOptions, client: Client) -> "CacheDaemon":
        try:
            async with AsyncExitStack() as stack:
                return await cls._start(options, client, stack)
        except OSError as error:
            raise SdcpError(f"cannot start the cache daemon: {error}") from None

    @classmethod
    async def _start(
        cls, options: CacheOptions, client: Client, stack: AsyncExitStack
    ) -> "CacheDaemon":
        uri = normalise(options.uri)
        directory = Directory(uri, [normalise(peer) for peer in options.peers])
        stack.enter_context(folders.exclusive(options.folder, "commit-log.lock"))
        stack.enter_context(folders.exclusive(options.socket_dir, "sockets.lock"))
        memory = stack.enter_context(folders.shared_memory(options.shm_dir))
        logs = await EmbeddedLogs.open(options.folder / LOG_FILE)
        stack.push_async_callback(logs.close)

        ledger = Ledger(options.memory_bytes)
        objects = MemoryStore(memory, ledger, time.monotonic)
        peers = Peers(client, options.peer_timeout_s)
        service = Service(directory, objects, logs, peers, options.retention_s)
        sweeper = asyncio.create_task(_sweep(service, min(_SWEEP_S, options.retention_s / 4)))
        stack.push_async_callback(_cancel, sweeper)

        welcome = pb.Welcome(uri=uri, max_object_bytes=options.memory_bytes)
        for role in rpc.SOCKET_ROLES:
            bridge = Bridge(service, role, memory, welcome)
            await stack.enter_async_context(bridge.listening(options.socket_dir))
        return cls(Resources(service, options.default_lease_ms), ledger, service, stack.pop_all())

    async def handle(self, request: Request) -> Response:
        return await self._resources.handle(request)

    def stats(self) -> CacheStats:
        ledger = self._ledger
        leases = ledger.leases(time.monotonic())
        return CacheStats(len(ledger), ledger.bytes, leases, len(self._service.logs.store))

    async def close(self) -> None:
        """Removes the sockets and all shared memory. The logs stay."""
        await self._stack.aclose()


async def _sweep(service: Service, interval_s: float) -> None:
    while True:
        with suppress(Unavailable):  # The store has reported it, and the next sweep tries again.
            await service.expire()
        await asyncio.sleep(interval_s)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
