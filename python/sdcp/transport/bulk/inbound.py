"""The server's end of a bulk connection: one GET at a time, from a cache daemon."""

import asyncio
import logging
from typing import cast

import h11

from sdcp.transport.base import Identity, Request
from sdcp.transport.h2.connection import REVOKED
from sdcp.transport.h2.inbound import ServerState
from sdcp.transport.tls.credentials import identify_peer
from sdcp.transport.tls.revocation import Revoked
from sdcp.transport.uris import check_path, relative

_log = logging.getLogger(__name__)
_CONNECTIONS_EACH = 16
_WRITE_BYTES = 64 << 10
_WRITES_PER_TURN = 16  # of the event loop


class BulkInbound(asyncio.Protocol):
    """One daemon's bulk connection. Whatever is not a sound GET ends it without an answer."""

    def __init__(self, state: ServerState) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.peer: Identity | None = None
        self._state = state
        self._http = h11.Connection(h11.SERVER, state.limits.header_bytes)
        self._task: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._moved_at = self._loop.time()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, state = cast(asyncio.Transport, transport), self._state
        tls = transport.get_extra_info("ssl_object")
        self._certificate, self.peer = tls.getpeercert(binary_form=True), identify_peer(tls)
        own = sum(
            type(each) is BulkInbound and each.peer == self.peer for each in state.connections
        )
        state.connections.add(self)
        if self.peer is None or self.peer.role != "cache":
            self.close("only cache daemons may ask in bulk")
        elif own >= _CONNECTIONS_EACH or len(state.connections) > state.limits.connections:
            self.close("too many connections")
        self.abort_if(state.revoked())

    def connection_lost(self, exc: Exception | None) -> None:
        self._state.connections.discard(self)
        if self._task is not None:
            self._task.cancel()
        self.closed.set_result(None)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def close(self, reason: str) -> None:
        _log.debug("closed the bulk connection from %s: %s", self.peer, reason)
        self._transport.abort()

    def abort_if(self, revoked: Revoked) -> None:
        if self._certificate in revoked:
            self.close(REVOKED)

    def sweep(self, now: float) -> None:
        limits = self._state.limits
        if now - self._moved_at > (limits.idle_s if self._task is None else limits.stall_s):
            self.close("nothing moves")

    def data_received(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        try:
            if self._task is not None:
                raise ValueError("it did not wait for the response")
            self._http.receive_data(data)
            if isinstance(head := self._http.next_event(), h11.Request):
                self._start(self._request(head))
        except (h11.ProtocolError, ValueError) as error:
            self.close(str(error))

    def _request(self, head: h11.Request) -> Request:
        if head.method != b"GET" or not isinstance(self._http.next_event(), h11.EndOfMessage):
            raise ValueError("it is not a GET without a body")
        target, _, query = head.target.decode().partition("?")
        check_path(target)
        if (path := relative(self._state.prefix, target)) is None or self.peer is None:
            raise ValueError("the path is not under the base URI")
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return Request("GET", path, query, headers, b"", self.peer)

    def _start(self, request: Request) -> None:
        self._moved_at, self._task = self._loop.time(), self._loop.create_task(self._run(request))
        self._state.tasks.add(self._task)
        self._task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._state.tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            _log.error("the handler of a bulk GET failed", exc_info=task.exception())
            self.close("its handler failed")

    async def _run(self, request: Request) -> None:
        status, headers, content = await self._state.handler(request)
        body, http = memoryview(content), self._http
        fields = [*headers.items(), ("content-length", str(len(body)))]
        self._write(h11.Response(status_code=status, headers=fields))
        for count, start in enumerate(range(0, len(body), _WRITE_BYTES)):
            await self._writable.wait()
            if count % _WRITES_PER_TURN == _WRITES_PER_TURN - 1:
                await asyncio.sleep(0)
            if self._transport.is_closing():
                return
            self._write(h11.Data(cast(bytes, body[start : start + _WRITE_BYTES])))
        self._write(h11.EndOfMessage())
        self._task = None
        if http.our_state is http.their_state is h11.DONE:
            http.start_next_cycle()
        else:
            self._transport.close()

    def _write(self, event: h11.Event) -> None:
        self._moved_at = self._loop.time()
        for data in self._http.send_with_data_passthrough(event) or ():
            if not self._transport.is_closing():
                self._transport.write(data)
