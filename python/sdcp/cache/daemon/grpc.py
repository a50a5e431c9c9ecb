"""The daemon's gRPC front end: a socket for each role, and a stream for each client."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeAlias

import grpc

from sdcp.cache import cache_pb2 as pb
from sdcp.cache import files, rpc
from sdcp.cache.base import Malformed, Unavailable
from sdcp.cache.daemon.service import Service, as_cache_error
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
        stream = _Stream(self._service, self._role, staging, context)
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
            shutil.rmtree(staging, ignore_errors=True)
            await asyncio.gather(*tasks, return_exceptions=True)


class _Stream:
    def __init__(self, service: Service, role: Role, staging: str, context: _Context) -> None:
        self._service = service
        self._role: Role = role
        self._staging = staging
        self._context = context
        self._outbox = rpc.Outbox[pb.Reply]()
        self.running: set[asyncio.Task[None]] = set()

    async def read(self) -> None:
        while isinstance(message := await self._context.read(), pb.Calls):
            # A client keeps to this limit itself, so one that passes it is cut off.
            if len(self.running) + len(self._outbox) + len(message.calls) > 2 * rpc.MAX_CALLS:
                return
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
        service, role, resolve = self._service, self._role, self._service.resolve
        match call.WhichOneof("action"):
            case "append":
                return await self._append(call.append)
            case "put":
                staged = f"{self._staging}/{call.put.staged}"
                try:
                    await service.objects.put(
                        role, resolve(call.put.ref), staged, call.put.lease_ms
                    )
                finally:
                    files.discard(staged)
            case "locate":
                ref, lease_ms = resolve(call.locate.ref), call.locate.lease_ms
                return pb.Reply(path=(await service.objects.locate(role, ref, lease_ms)).path)
            case "present":
                present = await service.objects.present(role, [*map(resolve, call.present.refs)])
                return pb.Reply(present=present)
            case "delete":
                await service.delete(role, resolve(call.delete))
            case "create_log":
                return pb.Reply(etags=[await service.logs.create(role, resolve(call.create_log))])
            case "read_log":
                log = await service.logs.read(role, resolve(call.read_log))
                if len(log.records) > rpc.MAX_CALL_BYTES:
                    raise Unavailable(f"{call.read_log} is over {rpc.MAX_CALL_BYTES} bytes")
                return pb.Reply(records=log.records, etags=[log.etag])
            case "reclaim_bytes":
                service.objects.store.reclaim(call.reclaim_bytes)
            case _:
                raise Malformed("this cache daemon does not know the call: it may be too old")
        return pb.Reply()

    async def _append(self, appends: pb.Appends) -> pb.Reply:
        if not len(appends.refs) == len(appends.records) == len(appends.etags):
            raise Malformed("each append needs a reference, a record and an entity tag")
        rows = zip(appends.refs[:], appends.records[:], appends.etags[:], strict=True)
        results = await self._service.logs.append(self._role, rows)
        return pb.Reply(
            etags=[result if isinstance(result, str) else "" for result in results],
            refused={
                index: rpc.to_failure(result)
                for index, result in enumerate(results)
                if not isinstance(result, str)
            },
        )
