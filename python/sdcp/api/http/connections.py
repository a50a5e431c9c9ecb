"""Bounds on the public port's connections. uvicorn by itself waits for ever on a stalled client."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 8192  # or half of the file descriptors
_LINGER_S = 2.0


def bounded_protocol(
    stall_s: float, crowded: Callable[[], bytes], malformed: Callable[[], None]
) -> type[asyncio.Protocol]:
    """A protocol class for one server, which drops a client that stalls for `stall_s`.

    `crowded` gives the body of the 503 for a connection too many. `malformed` is told of each
    request that is not HTTP.
    """
    most = min(MAX_CONNECTIONS, os.sysconf("SC_OPEN_MAX") // 2)
    # The connections whose next request may be incomplete, the longest waiting first.
    waiting: dict[Any, None] = {}
    # Those that have been refused. Closing one with its request unread would lose the answer.
    lingering: dict[Any, None] = {}

    class Bounded(H11Protocol):
        _head_timer: asyncio.TimerHandle | None = None
        _write_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_request(stall_s)
            # Anybody can connect, so a stalled stranger must not keep a real client out.
            while waiting and len(self.connections) > most:
                oldest = next(iter(waiting))
                del waiting[oldest]
                if not oldest._answering() or oldest.cycle.more_body:
                    self.connections.discard(oldest)
                    oldest._turn_away()

        def _turn_away(self) -> None:
            if self._answering() or self.transport.is_closing():  # its handler owns the answer
                self.transport.abort()
                return
            body = crowded()
            self.transport.write(
                b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n"
                b"retry-after: 2\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s"
                % (len(body), body)
            )
            _cancel(self._head_timer)
            self._head_timer = self.loop.call_later(_LINGER_S, self.transport.abort)
            lingering[self] = None
            if len(lingering) > most // 4:
                oldest = next(iter(lingering))
                del lingering[oldest]
                oldest.transport.abort()

        def data_received(self, data: bytes) -> None:
            if self not in lingering:
                super().data_received(data)

        def send_400_response(self, msg: str) -> None:
            malformed()
            super().send_400_response(msg)

        def connection_lost(self, exc: Exception | None) -> None:
            waiting.pop(self, None)
            lingering.pop(self, None)
            _cancel(self._head_timer)
            _cancel(self._write_timer)
            super().connection_lost(exc)

        def on_response_complete(self) -> None:
            if self in self.connections:
                self._await_request(self.timeout_keep_alive + stall_s)
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._write_timer = self.loop.call_later(stall_s, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._write_timer)

        def _answering(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _await_request(self, patience_s: float) -> None:
            waiting.pop(self, None)
            waiting[self] = None
            _cancel(self._head_timer)
            self._head_timer = self.loop.call_later(patience_s, self._give_up)

        def _give_up(self) -> None:
            if not self._answering():
                self.transport.abort()

    return Bounded


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
