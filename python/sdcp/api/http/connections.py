"""Bounds on the public port's connections. uvicorn by itself waits for ever on a stalled client."""

import asyncio
import os
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 8192  # or half of the file descriptors


def bounded_protocol(stall_s: float) -> type[asyncio.Protocol]:
    """A protocol class for one server, which drops a client that stalls for `stall_s`."""
    most = min(MAX_CONNECTIONS, os.sysconf("SC_OPEN_MAX") // 2)
    # The connections whose next request may be incomplete, the longest waiting first.
    waiting: dict[Any, None] = {}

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
                    oldest.transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            waiting.pop(self, None)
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
