"""The server's end of one connection: gathers requests, runs handlers, enforces the limits."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from sdcp.protocol.problems import MEDIA_TYPE, Problem
from sdcp.transport.base import Handler, Identity, Request, Response
from sdcp.transport.h2.connection import REVOKED, Connection, join_headers, length_header
from sdcp.transport.h2.limits import Limits
from sdcp.transport.tls.revocation import Revoked
from sdcp.transport.uris import check_path, relative

_log = logging.getLogger(__name__)
_SLOWEST_BYTES_PER_S = 1024  # a trickle slower than this counts as a stall


@dataclass(slots=True)
class _PeerUsage:
    """What the holder of one certificate takes up, over all its connections."""

    connections: int = 0
    buffered_bytes: int = 0


class Accepted(Protocol):
    """A connection as its server sees it."""

    peer: Identity | None
    closed: asyncio.Future[None]

    def sweep(self, now: float) -> None: ...

    def abort_if(self, revoked: Revoked) -> None: ...

    def close(self, reason: str) -> None: ...


@dataclass
class ServerState:
    """What the connections of one server have in common."""

    handler: Handler
    prefix: str
    limits: Limits
    revoked: Callable[[], Revoked] = Revoked
    connections: set["Accepted"] = field(default_factory=set)
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    buffered_bytes: int = 0
    shares: dict[Identity | None, _PeerUsage] = field(default_factory=dict)


@dataclass(slots=True)
class _Stream:
    id: int
    method: str
    headers: dict[str, str]
    deadline: float
    path: str = ""
    query: str = ""
    body: bytearray = field(default_factory=bytearray)
    held_bytes: int = 0  # its share of ServerState.buffered_bytes
    unsent_bytes: int = 0  # at the last sweep
    receiving: bool = True
    answered: bool = False
    task: asyncio.Task[None] | None = None


class Inbound(Connection):
    """One client's connection to the server."""

    def __init__(self, state: ServerState) -> None:
        limits = state.limits
        super().__init__(
            client_side=False, streams=limits.streams, header_bytes=limits.header_bytes
        )
        self._state = state
        self._limits = limits
        self._streams: dict[int, _Stream] = {}
        self._used_at = self._reset_at = self._loop.time()
        self._recent_resets = 0.0
        self._share = _PeerUsage()
        self._share_bytes = limits.buffered_bytes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._state.connections.add(self)
        super().connection_made(transport)
        limits = self._limits
        self._share = self._state.shares.setdefault(self.peer, self._share)
        self._share.connections += 1
        # The other roles are trusted with the output, and so with the server's room too.
        part = limits.drafter_share if self.peer is None or self.peer.role == "drafter" else 1
        self._share_bytes = int(limits.buffered_bytes * part)
        if len(self._state.connections) > limits.connections or self._share.connections > max(
            1, limits.connections * part
        ):
            self.abort("too many connections")
        self.abort_if(self._state.revoked(), logging.DEBUG)  # it will keep trying

    def abort_if(self, revoked: Revoked, level: int = logging.WARNING) -> None:
        if not self.closing and self.certificate in revoked:
            _log.log(level, "closing the connection from %s: %s", self.peer, REVOKED)
            self.abort(REVOKED)

    def connection_lost(self, exc: Exception | None) -> None:
        self._state.connections.discard(self)
        self._share.connections -= 1
        if not self._share.connections:
            del self._state.shares[self.peer]
        super().connection_lost(exc)

    def sweep(self, now: float) -> None:
        """Applies the timeouts; one timer for a whole server is cheaper than one a request."""
        if not self._streams and now - self._used_at > self._limits.idle_s:
            self.close("idle")
        for stream in list(self._streams.values()):
            unsent_bytes = len(self._unsent.get(stream.id, b""))
            if unsent_bytes != stream.unsent_bytes:
                stream.unsent_bytes = unsent_bytes
                stream.deadline = now + self._limits.stall_s
            if now < stream.deadline:
                continue
            if stream.answered:
                self._reset(stream.id, ErrorCodes.CANCEL if unsent_bytes else ErrorCodes.NO_ERROR)
                self._forget(stream)
            elif stream.receiving:
                self._refuse(stream, 408, "the request body stopped arriving")

    def _on_event(self, event: events.Event) -> None:
        if type(event) is events.RequestReceived:
            self._begin(event.stream_id, join_headers(event.headers))
        elif type(event) is events.DataReceived:
            if (stream := self._streams.get(event.stream_id)) and not stream.answered:
                self._gather(stream, event.data)
        elif type(event) is events.StreamEnded:
            if stream := self._streams.get(event.stream_id):
                self._start(stream)
        elif type(event) is events.StreamReset:
            if stream := self._streams.get(event.stream_id):
                self._forget(stream)
            self._count_reset()
        elif type(event) is events.RemoteSettingsChanged:
            self._count_reset()

    def _on_sent(self, stream_id: int) -> None:
        if (stream := self._streams[stream_id]).receiving:
            self._hold(stream, 0)
        else:
            self._forget(stream)

    def _on_close(self, reason: str) -> None:
        _log.debug("closed the connection from %s: %s", self.peer, reason)
        for stream in list(self._streams.values()):
            self._forget(stream)

    def _begin(self, stream_id: int, headers: dict[str, str]) -> None:
        target = headers.pop(":path", "")
        headers.pop(":scheme", None)
        headers.pop(":authority", None)
        deadline = self._loop.time() + self._limits.stall_s
        stream = _Stream(stream_id, headers.pop(":method"), headers, deadline)
        self._streams[stream_id] = stream
        if self.peer is None:
            return self._refuse(stream, 403, "the certificate must name one role and one base URI")
        full_path, _, stream.query = target.partition("?")
        try:
            check_path(full_path)
        except ValueError as error:
            return self._refuse(stream, 400, f"the path {error}")
        if (path := relative(self._state.prefix, full_path)) is None:
            return self._refuse(stream, 404, f"this server answers under {self._state.prefix}/")
        stream.path = path
        length = headers.get("content-length", "")
        if length.isdecimal() and float(length) > self._limits.body_bytes:
            self._refuse_size(stream)
        return None

    def _gather(self, stream: _Stream, data: bytes) -> None:
        if len(stream.body) + len(data) > self._limits.body_bytes:
            self._refuse_size(stream)
        elif len(data) > self._room():
            self._refuse_memory(stream)
        else:
            stream.body += data
            self._hold(stream, len(stream.body))
            earned = stream.deadline + len(data) / _SLOWEST_BYTES_PER_S
            stream.deadline = min(earned, self._loop.time() + self._limits.stall_s)

    def _start(self, stream: _Stream) -> None:
        stream.receiving = False
        if stream.answered or self.peer is None:
            if stream.id not in self._unsent:
                self._forget(stream)
        elif len(self._state.tasks) >= self._limits.requests:
            self._refuse(stream, 429, f"{self._limits.requests} requests are already running")
        elif self._room() < 0:
            self._refuse_memory(stream)
        else:
            body = bytes(stream.body)
            stream.body.clear()
            request = Request(
                stream.method, stream.path, stream.query, stream.headers, body, self.peer
            )
            stream.task = self._loop.create_task(self._run(stream, request))
            stream.task.add_done_callback(partial(self._finished, stream))
            self._state.tasks.add(stream.task)

    async def _run(self, stream: _Stream, request: Request) -> None:
        response = await self._state.handler(request)
        stream.task = None
        # Many reads can be admitted before the first has a size, and a read is safe to refuse.
        if stream.method == "GET" and response.body and self._room() < 0:
            self._refuse_memory(stream)
        else:
            self._respond(stream, response)

    def _finished(self, stream: _Stream, task: asyncio.Task[None]) -> None:
        self._state.tasks.discard(task)
        stream.task = None
        error = None if task.cancelled() else task.exception()
        unanswered = stream.id in self._streams and not stream.answered
        if error or unanswered:
            _log.error("the handler of %s /%s failed", stream.method, stream.path, exc_info=error)
        if unanswered:
            self._refuse(stream, 500, "the server failed; its log has the cause")

    def _respond(self, stream: _Stream, response: Response) -> None:
        if stream.id not in self._streams:
            return
        status, headers, body = response
        if stream.method == "HEAD" or status in (204, 304):
            body = b""
        fields = [(":status", f"{status:d}"), *[(k.lower(), v) for k, v in headers.items()]]
        if "content-length" not in headers:
            fields += length_header(body)
        stream.body.clear()
        stream.deadline = self._loop.time() + self._limits.stall_s
        self._hold(stream, len(body))
        try:
            self._send(stream.id, fields, body)
        except ProtocolError:  # reset by a frame whose event is still to come
            self._forget(stream)
        stream.answered = True

    def _refuse(self, stream: _Stream, status: int, detail: str) -> None:
        # Any remaining upload is discarded rather than reset: some clients read only after it.
        headers = {"content-type": MEDIA_TYPE}
        if status in (429, 503):
            headers["retry-after"] = "1"
        self._respond(stream, Response(status, headers, Problem(status, detail).document()))

    def _refuse_size(self, stream: _Stream) -> None:
        self._refuse(stream, 413, f"the body is larger than {self._limits.body_bytes} bytes")

    def _refuse_memory(self, stream: _Stream) -> None:
        self._refuse(stream, 503, "too many bytes of requests and responses are already buffered")

    def _room(self) -> int:
        in_all = self._limits.buffered_bytes - self._state.buffered_bytes
        return min(in_all, self._share_bytes - self._share.buffered_bytes)

    def _hold(self, stream: _Stream, size: int) -> None:
        self._state.buffered_bytes += size - stream.held_bytes
        self._share.buffered_bytes += size - stream.held_bytes
        stream.held_bytes = size

    def _forget(self, stream: _Stream) -> None:
        self._streams.pop(stream.id, None)
        self._unsent.pop(stream.id, None)
        self._hold(stream, 0)
        self._used_at = self._loop.time()
        if stream.task is not None:
            stream.task.cancel()

    def _count_reset(self) -> None:
        now, rate = self._loop.time(), self._limits.resets_per_s
        self._recent_resets = max(0.0, self._recent_resets - (now - self._reset_at) * rate) + 1
        self._reset_at = now
        if self._recent_resets > rate:
            _log.warning("%s sends more than %d resets or settings a second", self.peer, rate)
            self.close("too many resets", ErrorCodes.ENHANCE_YOUR_CALM)
