"""The daemon's gRPC front end: a socket for each role, and a stream for each client."""

import asyncio
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import grpc

from sdcp.cache import cache_pb2 as pb
from sdcp.cache import files, rpc
from sdcp.cache.base import Malformed, Unavailable
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.daemon.service import Service, as_cache_error
from sdcp.cache.refs import PROBE_SPACE
from sdcp.errors import SdcpError
from sdcp.transport.base import Role

_MAX_CLIENTS = 256
_STOP_GRACE_S = 1.0
_Context: TypeAlias = "grpc.aio.ServicerContext[pb.Calls, pb.Replies]"


class GrpcServer:
    """Serves one role's Unix socket. Whoever connects to it acts with that role's permissions."""

    def __init__(self, service: Service, role: Role, memory: Path, welcome: pb.Welcome) -> None:
        self._service = service
        self._role: Role = role
        self._memory = memory
        self._welcome = welcome
        self._stopping = asyncio.Event()
        self._stagings: set[str] = set()
        self.on_client: Callable[[Role], None] = lambda role: None

    def remake_folders(self) -> bool:
        """Makes those of its clients' folders again that have been removed. True if any had."""
        missing = [staging for staging in self._stagings if not os.path.isdir(staging)]
        for staging in missing:
            with suppress(OSError):
                os.mkdir(staging, 0o700)
        return bool(missing)

    @asynccontextmanager
    async def listening(self, socket_dir: Path) -> AsyncIterator[None]:
        # A server for each role, because a gRPC handler cannot see which socket a call came to.
        exchange = grpc.stream_stream_rpc_method_handler(
            self._exchange, pb.Calls.FromString, pb.Replies.SerializeToString
        )
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(rpc.SERVICE, {rpc.METHOD: exchange})],
            options=rpc.OPTIONS,
            maximum_concurrent_rpcs=_MAX_CLIENTS,
        )
        path = rpc.socket_path(socket_dir, self._role)
        with rpc.address(path) as address:
            try:
                server.add_insecure_port(address)
            except RuntimeError:
                raise SdcpError(f"cannot listen on {path}") from None
            try:
                path.chmod(0o600)
                await server.start()
                yield
            finally:
                self._stopping.set()
                await server.stop(_STOP_GRACE_S)
                path.unlink(missing_ok=True)

    async def _exchange(self, _: object, context: _Context) -> None:
        staging = tempfile.mkdtemp(prefix=f"{self._role}-", dir=self._memory)
        self._stagings.add(staging)
        self.on_client(self._role)
        secret = str(dict(context.invocation_metadata() or ()).get(rpc.CLIENT_KEY, ""))
        caller = Caller(self._role, hashlib.sha256(secret.encode()).hexdigest()[:32])
        stream = _Stream(self._service, caller, staging, context)
        welcome = pb.Welcome(staging=staging)
        welcome.MergeFrom(self._welcome)
        tasks = [
            asyncio.create_task(stream.read()),
            asyncio.create_task(stream.write(welcome)),
            asyncio.create_task(self._stopping.wait()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            tasks += stream.running
            for task in tasks:
                task.cancel()
            self._stagings.remove(staging)
            shutil.rmtree(staging, ignore_errors=True)
            await asyncio.gather(*tasks, return_exceptions=True)


class _Stream:
    def __init__(self, service: Service, caller: Caller, staging: str, context: _Context) -> None:
        self._service = service
        self._caller = caller
        self._staging = staging
        self._context = context
        self._outbox = rpc.Outbox[pb.Reply]()
        self.running: set[asyncio.Task[None]] = set()

    async def read(self) -> None:
        while isinstance(message := await self._context.read(), pb.Calls):
            # A client keeps to this limit itself, so one that passes it is cut off.
            if len(self.running) + len(self._outbox) + len(message.calls) > 2 * rpc.MAX_CALLS:
                return
            if not all(call.probe or PROBE_SPACE in call.read_log for call in message.calls):
                self._service.last_call_at = time.monotonic()
            for call in message.calls:
                # A task each, so that a slow peer or sync delays only the calls that need it.
                task = asyncio.create_task(self._answer(call))
                self.running.add(task)
                task.add_done_callback(self.running.discard)

    async def write(self, welcome: pb.Welcome) -> None:
        await self._context.write(pb.Replies(welcome=welcome))
        while True:
            await self._context.write(pb.Replies(replies=await self._outbox.take()))

    async def _answer(self, call: pb.Call) -> None:
        try:
            reply = await self._perform(call)
        except Exception as error:
            reply = pb.Reply(failure=rpc.to_failure(as_cache_error(error)))
        reply.id = call.id
        self._outbox.add(reply)

    async def _perform(self, call: pb.Call) -> pb.Reply:
        service, caller, resolve = self._service, self._caller, self._service.resolve
        role = caller.role
        match call.WhichOneof("action"):
            case "append":
                return await self._append(call.append)
            case "put":
                staged = f"{self._staging}/{call.put.staged}"
                try:
                    await service.objects.put(
                        caller, resolve(call.put.ref), staged, call.put.lease_ms
                    )
                finally:
                    files.discard(staged)
            case "locate":
                ref, lease_ms = resolve(call.locate.ref), call.locate.lease_ms
                return pb.Reply(path=(await service.objects.locate(caller, ref, lease_ms)).path)
            case "present":
                present = await service.objects.present(caller, [*map(resolve, call.present.refs)])
                return pb.Reply(present=present)
            case "delete":
                await service.delete(caller, resolve(call.delete))
            case "create_log":
                return pb.Reply(etags=[await service.logs.create(role, resolve(call.create_log))])
            case "read_log":
                log = await service.logs.read(role, resolve(call.read_log))
                if len(log.records) > rpc.MAX_CALL_BYTES:
                    raise Unavailable(f"{call.read_log} is over {rpc.MAX_CALL_BYTES} bytes")
                return pb.Reply(records=log.records, etags=[log.etag])
            case "release_log":
                await service.logs.release(role, resolve(call.release_log))
            case "probe" if role == "router":
                await service.logs.store.probe()
            case "probe":
                pass
            case "reclaim_bytes":
                service.objects.store.reclaim(call.reclaim_bytes)
            case _:
                raise Malformed("this cache daemon does not know the call: it may be too old")
        return pb.Reply()

    async def _append(self, appends: pb.Appends) -> pb.Reply:
        if not len(appends.refs) == len(appends.records) == len(appends.etags):
            raise Malformed("each append needs a reference, a record and an entity tag")
        rows = zip(appends.refs[:], appends.records[:], appends.etags[:], strict=True)
        results = await self._service.logs.append(self._caller.role, rows)
        return pb.Reply(
            etags=[result if isinstance(result, str) else "" for result in results],
            refused={
                index: rpc.to_failure(result)
                for index, result in enumerate(results)
                if not isinstance(result, str)
            },
        )
