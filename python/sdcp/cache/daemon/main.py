"""The cache daemon: the wiring of its stores and front ends."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from sdcp.aio import Tasks
from sdcp.cache import cache_pb2 as pb
from sdcp.cache import folders, rpc
from sdcp.cache.base import Append, CacheError, Unavailable
from sdcp.cache.daemon.exposure import Exposure
from sdcp.cache.daemon.grpc import GrpcServer
from sdcp.cache.daemon.http import Resources
from sdcp.cache.daemon.logs import Logs
from sdcp.cache.daemon.lru_budget import LruBudget
from sdcp.cache.daemon.memory import MemoryStore
from sdcp.cache.daemon.objects import Objects
from sdcp.cache.daemon.peers import Peers
from sdcp.cache.daemon.service import Service, as_cache_error
from sdcp.cache.logstore.embedded import EmbeddedLogs
from sdcp.cache.logstore.etcd.logs import EtcdLogs
from sdcp.cache.options import CacheOptions as CacheOptions
from sdcp.cache.probe import failure_of
from sdcp.cache.records import LogStore
from sdcp.cache.refs import PROBE_SPACE, Resolver
from sdcp.cache.tiers.base import TierStats
from sdcp.cache.tiers.stack import open_tiers
from sdcp.errors import SdcpError
from sdcp.health import Health
from sdcp.transport.base import Client, Request, Response, Role
from sdcp.transport.uris import normalise

_logger = logging.getLogger(__name__)

LOG_FILE = "commit-log.sqlite"
_SWEEP_S = 5.0
_QUIET_S = 1.0
_FOLDER_S = 0.5


class CacheStats(NamedTuple):
    """How many objects, bytes, leases and logs a daemon holds."""

    objects: int
    bytes: int
    leases: int
    logs: int


@dataclass(eq=False)
class CacheDaemon:
    """A running daemon, made by `start`. The caller serves `handle`, and owns the HTTP client."""

    health: Health
    _exposure: Exposure
    _tasks: Tasks
    _resources: Resources
    _budget: LruBudget
    _service: Service
    _draining_file: Path
    _stack: AsyncExitStack

    @classmethod
    async def start(
        cls, options: CacheOptions, client: Client, extensions: bool = True, alone: bool = False
    ) -> "CacheDaemon":
        """`alone` says that the cluster is this one machine, with drafters that sdcp started."""
        try:
            async with AsyncExitStack() as stack:
                return await cls._start(
                    options, client, extensions, Exposure(options, alone), stack
                )
        except OSError as error:
            raise SdcpError(f"cannot start the cache daemon: {error}") from None

    @classmethod
    async def _start(
        cls,
        options: CacheOptions,
        client: Client,
        extensions: bool,
        exposure: Exposure,
        stack: AsyncExitStack,
    ) -> "CacheDaemon":
        uri = normalise(options.uri)
        resolver = Resolver(uri, options.peers, options.etcd_any_uri)
        stack.enter_context(folders.exclusive(options.folder, "commit-log.lock"))
        stack.enter_context(folders.exclusive(options.socket_dir, "sockets.lock"))
        memory = stack.enter_context(closing(folders.Temporary(options.shm_dir, "sdcp-cache-")))
        replicated = bool(options.etcd_endpoints)
        log_store: LogStore = (
            EtcdLogs(options)
            if replicated
            else await EmbeddedLogs.open(options.folder / LOG_FILE, options.log_bytes)
        )
        stack.push_async_callback(log_store.close)

        budget = LruBudget(options.memory_bytes)
        store = MemoryStore(memory.path, budget, time.monotonic)
        peers = Peers(client, options.peer_timeout_s, extensions)
        tiers = await open_tiers(options, store, peers, stack)
        objects = Objects(store, tiers, peers, options.retention_s)
        logs = Logs(log_store, peers, resolver.resolve, replicated)
        service = Service(resolver, objects, logs, peers, options.retention_s)
        welcome = pb.Welcome(uri=uri, max_object_bytes=options.memory_bytes)
        servers = [GrpcServer(service, role, memory.path, welcome) for role in rpc.SOCKET_ROLES]
        health, tasks = Health(), Tasks()
        tasks.spawn_essential("expiry", _sweep(service, min(_SWEEP_S, options.retention_s / 4)))
        tasks.spawn_essential(
            "probe", health.follow("cache", lambda: failure_of(log_store.probe()))
        )
        tasks.spawn_essential("watch on shared memory", _keep_folder(memory, store, servers))
        stack.push_async_callback(tasks.close)

        for server in servers:
            server.on_client = exposure.on_client
            await stack.enter_async_context(server.listening(options.socket_dir))
        resources = Resources(service, options, extensions)
        draining_file = rpc.draining_path(options.socket_dir)
        draining_file.unlink(missing_ok=True)
        return cls(
            health, exposure, tasks, resources, budget, service, draining_file, stack.pop_all()
        )

    async def handle(self, request: Request) -> Response:
        if not request.path.startswith(PROBE_SPACE):
            self._service.last_call_at = time.monotonic()
        if request.peer.role == "cache":
            self._exposure.on_peer()
        return await self._resources.handle(request)

    async def append(self, role: Role, appends: Sequence[Append]) -> list[str | CacheError]:
        """Appends for a role in this process, with the permissions that its socket would give."""
        self._service.last_call_at = time.monotonic()
        try:
            return await self._service.logs.append(role, appends)
        except Exception as error:
            return [as_cache_error(error)] * len(appends)

    async def drain(self) -> None:
        """Tells this host's roles to give up their sessions, and waits until calls stop coming."""
        with suppress(OSError):
            self._draining_file.touch()
        while (quiet_s := time.monotonic() - self._service.last_call_at) < _QUIET_S:
            await asyncio.sleep(_QUIET_S - quiet_s)

    @property
    def draining(self) -> bool:
        return self._draining_file.exists()

    async def watch(self) -> NoReturn:
        """Waits for a failure that the daemon cannot outlive, and raises it."""
        await self._tasks.watch()

    def stats(self) -> CacheStats:
        budget = self._budget
        leases = budget.leases(time.monotonic())
        return CacheStats(len(budget), budget.bytes, leases, len(self._service.logs.store))

    @property
    def log_bytes(self) -> int:
        """How much of their budget the logs take."""
        return self._service.logs.store.charged_bytes

    def tier_stats(self) -> dict[str, TierStats]:
        """The counts of each tier: `memory`, `disk`, `redis`, `s3`, or a peer's URI."""
        return self._service.objects.tiers.stats()

    async def close(self) -> None:
        """Removes the sockets and all shared memory. The logs and the lower tiers stay."""
        await self._stack.aclose()


async def _sweep(service: Service, interval_s: float) -> None:
    while True:
        with suppress(Unavailable):  # The store has reported it, and the next sweep tries again.
            await service.expire()
        await asyncio.sleep(interval_s)


async def _keep_folder(
    folder: folders.Temporary, store: MemoryStore, servers: Sequence[GrpcServer]
) -> None:
    """Makes shared memory's folder again, as after systemd has cleared it at a logout."""
    while True:
        await asyncio.sleep(_FOLDER_S)
        if any([folder.remake(), *(server.remake_folders() for server in servers)]):
            _logger.warning("%s was removed with its objects, and is made again", folder.path)
            store.clear()
