"""The client's end of one connection: matches responses to requests and watches for silence."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from h2 import events
from h2.errors import ErrorCodes

from sdcp.transport.base import Response, Unreachable
from sdcp.transport.h2.connection import Connection, join_headers

_STREAMS = 128  # h2 walks every open stream to start another
_LAST_STREAM_ID = 2**31 - 3
_RESPONSE_BYTES = 256 << 20
_IDLE_S = 45.0  # well under a server's, so that the client closes first
_PING_S = 5.0


class NotProcessed(Unreachable):
    """The server has promised that it did not act on the request (RFC 9113 8.7)."""


@dataclass(slots=True)
class _Call:
    reply: asyncio.Future[Response]
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)


class Outbound(Connection):
    """One connection from the client to a server."""

    def __init__(self, origin: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever there may be room for another request."""
        # Nothing is pushed. But h2 counts the late response to a cancelled request as a new
        # stream, and with a limit of 0 it would end the connection.
        super().__init__(client_side=True, streams=1, header_bytes=64 << 10)
        self.greeted = asyncio.Event()  # the server's SETTINGS have come, or never will
        self.reason = ""  # why it closed
        self._origin = origin
        self._on_change = on_change
        self._calls: dict[int, _Call] = {}
        self._capacity = 0
        self._retired = False
        self._probe: asyncio.TimerHandle | None = None
        self._used_at = self._loop.time()
        self._idle_timer = self._loop.call_later(_IDLE_S, self._close_if_idle)

    @property
    def has_room(self) -> bool:
        return len(self._calls) < self._capacity and not self._retired and self._probe is None

    async def exchange(self, fields: list[tuple[str, str]], body: bytes) -> Response:
        """Sends a request and waits for its response. Call only while `has_room`."""
        stream_id = self._h2.get_next_available_stream_id()
        self._retired = stream_id >= _LAST_STREAM_ID
        self._send(stream_id, fields, body)
        call = self._calls[stream_id] = _Call(self._loop.create_future())
        try:
            return await call.reply
        finally:
            if stream_id in self._calls:
                self._reset(stream_id, ErrorCodes.CANCEL)
                self._end(stream_id, None)

    def probe(self) -> None:
        """Takes no new request until the peer shows life, and gives up on it if it does not."""
        if self._probe is None and not self.closing:
            self._h2.ping(bytes(8))
            self._flush_soon()
            reason = f"no answer to a PING in {_PING_S:g} s"
            self._probe = self._loop.call_later(_PING_S, self.abort, reason)

    def retire(self) -> None:
        """Takes no new request, and closes after the last response."""
        self._retired = True
        if not self._calls:
            self.close("the connection was retired")

    def data_received(self, data: bytes) -> None:
        if self._probe is not None:
            self._probe.cancel()
            self._probe = None
            self._on_change()
        super().data_received(data)

    def _on_event(self, event: events.Event) -> None:
        if type(event) is events.ResponseReceived:
            if call := self._calls.get(event.stream_id):
                call.headers = join_headers(event.headers)
                status = call.headers.pop(":status")
                if len(status) == 3 and status.isdecimal():
                    call.status = int(status)
                else:
                    self._fail(event.stream_id, f"the response has the status {status[:20]!r}")
        elif type(event) is events.DataReceived:
            if call := self._calls.get(event.stream_id):
                call.body += event.data
                if len(call.body) > _RESPONSE_BYTES:
                    self._fail(event.stream_id, f"a response is over {_RESPONSE_BYTES} bytes")
        elif type(event) is events.StreamEnded:
            if call := self._calls.get(event.stream_id):
                if event.stream_id in self._unsent:  # answered early: the rest is not wanted
                    self._reset(event.stream_id, ErrorCodes.CANCEL)
                self._end(event.stream_id, Response(call.status, call.headers, bytes(call.body)))
        elif type(event) is events.StreamReset:
            kind = NotProcessed if event.error_code == ErrorCodes.REFUSED_STREAM else Unreachable
            code = getattr(event.error_code, "name", event.error_code)
            self._end(event.stream_id, kind(f"{self._origin}: the peer reset the stream ({code})"))
        elif type(event) is events.RemoteSettingsChanged:
            self._capacity = min(_STREAMS, self._h2.remote_settings.max_concurrent_streams)
            self.greeted.set()
            self._on_change()
        elif type(event) is events.ConnectionTerminated:
            for stream_id in [i for i in self._calls if i > (event.last_stream_id or 0)]:
                self._end(stream_id, NotProcessed(f"{self._origin}: the peer is going away"))
            self.retire()

    def _on_close(self, reason: str) -> None:
        self.reason = reason
        self._retired = True
        self._idle_timer.cancel()
        if self._probe is not None:
            self._probe.cancel()
        for stream_id in list(self._calls):
            self._end(stream_id, Unreachable(f"{self._origin}: {reason}"))
        self.greeted.set()

    def _fail(self, stream_id: int, reason: str) -> None:
        self._reset(stream_id, ErrorCodes.CANCEL)
        self._end(stream_id, Unreachable(f"{self._origin}: {reason}"))

    def _end(self, stream_id: int, outcome: Response | Unreachable | None) -> None:
        self._unsent.pop(stream_id, None)
        if (call := self._calls.pop(stream_id, None)) is None:
            return
        if not call.reply.done():
            if isinstance(outcome, Response):
                call.reply.set_result(outcome)
            elif outcome is not None:
                call.reply.set_exception(outcome)
        self._used_at = self._loop.time()
        self._on_change()
        if self._retired and not self.closing:
            self.retire()

    def _close_if_idle(self) -> None:
        left_s = _IDLE_S - (0 if self._calls else self._loop.time() - self._used_at)
        if left_s > 0:
            self._idle_timer = self._loop.call_later(left_s, self._close_if_idle)
        else:
            self.close("the connection was idle")
