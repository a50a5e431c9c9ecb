"""One gRPC stream from a role to the cache daemon."""

import asyncio
import itertools
from pathlib import Path
from typing import TypeAlias

import grpc

from sdcp.cache import cache_pb2 as pb
from sdcp.cache import rpc
from sdcp.cache.base import Denied, Unavailable

_Method: TypeAlias = "grpc.aio.StreamStreamMultiCallable[pb.Calls, pb.Replies]"
_Stream: TypeAlias = "grpc.aio.StreamStreamCall[pb.Calls, pb.Replies]"


class Connection:
    """Sends calls in batches and matches replies to them. Once broken, it must be replaced."""

    def __init__(self, path: Path, timeout_s: float, client: str) -> None:
        self._path = path
        self._client = client
        self._timeout_s = timeout_s
        self._outbox = rpc.Outbox[pb.Call]()
        self._ids = itertools.count()
        # A call that timed out stays until its reply, which bounds what a stalled daemon is sent.
        self._unanswered: dict[int, asyncio.Future[pb.Reply]] = {}
        self._welcome: pb.Welcome | None = None
        self._greeted = asyncio.Event()
        self.broken = False
        self.refusal = ""  # why a daemon that did answer would not serve
        self.task = asyncio.create_task(self._run())

    async def welcome(self) -> pb.Welcome:
        """Waits until the daemon has answered."""
        if not self._greeted.is_set():
            await self._greeted.wait()
        if self._welcome is None or self.broken:
            raise Unavailable(self.refusal or f"no cache daemon answers at {self._path}")
        return self._welcome

    async def call(self, call: pb.Call) -> pb.Reply:
        if self.broken:
            raise self._lost()
        if len(self._unanswered) >= rpc.MAX_CALLS:
            raise Unavailable(f"{rpc.MAX_CALLS} calls are waiting for the cache daemon")
        if call.ByteSize() > rpc.MAX_CALL_BYTES:
            raise Denied(f"one call to the cache carries at most {rpc.MAX_CALL_BYTES} bytes")
        loop = asyncio.get_running_loop()
        call.id = next(self._ids)
        future: asyncio.Future[pb.Reply] = loop.create_future()
        self._unanswered[call.id] = future
        self._outbox.add(call)
        timer = loop.call_later(self._timeout_s, self._time_out, future)
        try:
            reply = await future
        finally:
            timer.cancel()
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure)
        return reply

    def close(self) -> None:
        if not self.broken:
            self._break()
            self.task.cancel()

    def _time_out(self, future: asyncio.Future[pb.Reply]) -> None:
        if not future.done():
            future.set_exception(rpc.unanswered(self._timeout_s))

    def _lost(self) -> Unavailable:
        return Unavailable(f"the connection to the cache daemon at {self._path} ended")

    def _break(self) -> None:
        self.broken = True
        self._greeted.set()
        for future in self._unanswered.values():
            if not future.done():
                future.set_exception(self._lost())
        self._unanswered.clear()

    async def _run(self) -> None:
        try:
            with rpc.address(self._path) as address:
                async with grpc.aio.insecure_channel(address, rpc.OPTIONS) as channel:
                    exchange: _Method = channel.stream_stream(
                        f"/{rpc.SERVICE}/{rpc.METHOD}",
                        pb.Calls.SerializeToString,
                        pb.Replies.FromString,
                    )
                    await self._exchange(exchange(metadata=((rpc.CLIENT_KEY, self._client),)))
        except OSError:
            pass  # The socket's folder is not there, which callers hear as Unavailable.
        finally:
            self._break()

    async def _exchange(self, stream: _Stream) -> None:
        tasks = [asyncio.create_task(self._read(stream)), asyncio.create_task(self._write(stream))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._break()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, stream: _Stream) -> None:
        try:
            first = await asyncio.wait_for(stream.read(), self._timeout_s)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                role = self._path.stem
                self.refusal = f"the cache daemon at {self._path} has too many {role} clients"
            raise
        if not isinstance(first, pb.Replies):
            return
        self._welcome = first.welcome
        self._greeted.set()
        while isinstance(message := await stream.read(), pb.Replies):
            for reply in message.replies:
                future = self._unanswered.pop(reply.id)
                if not future.done():
                    future.set_result(reply)

    async def _write(self, stream: _Stream) -> None:
        while True:
            await stream.write(pb.Calls(calls=await self._outbox.take()))
