"""A role's client for its host's cache daemon."""

import asyncio
import itertools
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sdcp.cache import cache_pb2 as pb
from sdcp.cache import files, rpc
from sdcp.cache.base import Append, CacheError, Denied, Full, Log, Missing, Unavailable
from sdcp.cache.connection import Connection
from sdcp.transport.base import Role

_RETRY_S = 0.05
_LOCATE_LEASE_MS = 10_000  # time for the caller to open the path
# KV is mapped at once and can be recomputed; a long lease would keep the next prefix out of memory.
_SCOPE_LEASE_MS = 1_000
_MEASURED_BYTES = 128 << 10  # below this, a put's time is mostly the round trip
_SMOOTHING = 0.2

Appender = Callable[[Sequence[Append]], Awaitable[list[str | CacheError]]]


class GrpcCache:
    """The `Cache` that talks to the daemon over a Unix socket. Make one with `connect`."""

    def __init__(self, path: Path, call_timeout_s: float) -> None:
        self._path = path
        self._call_timeout_s = call_timeout_s
        self._connection: Connection | None = None
        self._unprobed: Connection | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count()
        self._closed = False
        self._secret = secrets.token_hex(16)  # the same after a reconnection
        self.uri = ""
        # Of a daemon on this event loop. Every round waits for an append, and the trip through
        # gRPC takes longer than the sync.
        self.appender: Appender | None = None
        self._mbps: float | None = None

    @classmethod
    async def connect(
        cls, socket_dir: Path, role: Role, timeout_s: float = 30, *, call_timeout_s: float = 30
    ) -> "GrpcCache":
        """Waits up to `timeout_s` for the daemon, then raises Unavailable."""
        if role not in rpc.SOCKET_ROLES:
            raise ValueError(f"the cache daemon has no socket for the role {role!r}")
        cache = cls(rpc.socket_path(Path(socket_dir), role), call_timeout_s)
        refusal = ""
        try:
            async with asyncio.timeout(timeout_s):
                while True:
                    with suppress(Unavailable):
                        await cache._connected()
                        return cache
                    refusal = cache._connection.refusal if cache._connection else ""
                    await asyncio.sleep(_RETRY_S)
        except BaseException as error:
            await cache.close()
            if isinstance(error, TimeoutError):
                detail = f"no cache daemon answered at {cache._path} in {timeout_s:g} s"
                raise Unavailable(refusal or detail) from None
            raise

    async def close(self) -> None:
        self._closed = True
        if self._connection:
            self._connection.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def draining(self) -> bool:
        return os.path.exists(rpc.draining_path(self._path.parent))

    @property
    def mbps(self) -> int | None:
        return None if self._mbps is None else max(1, round(self._mbps))

    async def put(self, ref: str, data: bytes | memoryview, lease_ms: int) -> None:
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        started = time.perf_counter()
        await self._publish(ref, view, lease_ms)
        if len(view) >= _MEASURED_BYTES:
            mbps = len(view) * 8e-6 / (time.perf_counter() - started)
            before = self._mbps or mbps
            self._mbps = before + _SMOOTHING * (mbps - before)

    async def _publish(self, ref: str, view: memoryview, lease_ms: int) -> None:
        connection, welcome = await self._connected()
        if len(view) > welcome.max_object_bytes:
            raise Unavailable(f"no room for {len(view)} bytes in {welcome.max_object_bytes}")
        put = pb.Put(ref=ref, staged=next(self._numbers), lease_ms=lease_ms)
        path = f"{welcome.staging}/{put.staged}"
        try:
            await files.write(path, view)
        except Full:
            await connection.call(pb.Call(reclaim_bytes=len(view)))
            await files.write(path, view)
        try:
            await connection.call(pb.Call(put=put))
        except BaseException:
            files.discard(path)
            raise

    async def present(self, refs: Sequence[str]) -> list[bool]:
        if not refs:
            return []
        reply = await self._call(pb.Call(present=pb.Refs(refs=refs)))
        return reply.present[:]

    async def get(self, ref: str) -> bytes:
        return await files.read((await self._call(pb.Call(locate=pb.Locate(ref=ref)))).path)

    async def locate(self, ref: str) -> str:
        locate = pb.Locate(
            ref=ref, lease_ms=_SCOPE_LEASE_MS if "/scopes/" in ref else _LOCATE_LEASE_MS
        )
        return (await self._call(pb.Call(locate=locate))).path

    async def delete(self, ref: str) -> None:
        """Removes what `ref` names. A missing one is no error, so clean-up can be repeated."""
        with suppress(Missing):
            await self._call(pb.Call(delete=ref))

    async def create_log(self, ref: str) -> str:
        return (await self._call(pb.Call(create_log=ref))).etags[0]

    async def read_log(self, ref: str) -> Log:
        reply = await self._call(pb.Call(read_log=ref))
        return Log(reply.records, reply.etags[0])

    async def release_log(self, ref: str) -> None:
        await self._call(pb.Call(release_log=ref))

    async def probe(self) -> None:
        connection, _ = await self._connected()
        try:
            if connection is not self._unprobed:
                await connection.call(pb.Call(probe=True))
        except Denied:  # by the first release, where more of them would hold up its draining
            self._unprobed = connection

    async def append(self, appends: Sequence[Append]) -> list[str | CacheError]:
        if not appends:
            return []
        if self.appender is not None:
            try:
                async with asyncio.timeout(self._call_timeout_s):
                    return await self.appender(appends)
            except TimeoutError:
                return [rpc.unanswered(self._call_timeout_s)] * len(appends)
        refs, records, etags = zip(*appends, strict=True)
        call = pb.Call(append=pb.Appends(refs=refs, records=records, etags=etags))
        try:
            reply = await self._call(call)
        except CacheError as error:
            return [error] * len(appends)
        results: list[str | CacheError] = [*reply.etags[:]]
        for index, failure in reply.refused.items():
            results[index] = rpc.from_failure(failure)
        return results

    async def _call(self, call: pb.Call) -> pb.Reply:
        connection, _ = await self._connected()
        return await connection.call(call)

    async def _connected(self) -> tuple[Connection, pb.Welcome]:
        if self._closed:
            raise Unavailable("the cache client is closed")
        connection = self._connection
        if connection is None or connection.broken:
            connection = Connection(self._path, self._call_timeout_s, self._secret)
            self._connection = connection
            self._tasks.add(connection.task)
            connection.task.add_done_callback(self._tasks.discard)
        welcome = await connection.welcome()
        self.uri = welcome.uri
        return connection, welcome
