"""An HTTP/2 server that tells its handler who is calling (section 5.1)."""

import asyncio
import logging
import os
import socket
from contextlib import suppress

from sdcp.errors import SdcpError
from sdcp.transport.base import Handler
from sdcp.transport.bulk.inbound import BulkInbound
from sdcp.transport.h2.inbound import Inbound, ServerState
from sdcp.transport.h2.limits import Limits
from sdcp.transport.tls.credentials import BULK_ALPN, Credentials
from sdcp.transport.uris import split

_log = logging.getLogger(__name__)
_ACCEPTS_PER_TURN = 32
_CLOSE_S = 5.0


def listen(host: str, port: int) -> socket.socket:
    """A listening socket; port 0 picks a free one."""
    if not 0 <= port < 65536:
        raise SdcpError(f"cannot listen on {host}:{port}: a port is from 0 to 65535")
    try:
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=1024)
    except (socket.gaierror, UnicodeError):
        raise SdcpError(f"cannot listen on {host}:{port}: unknown host") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise SdcpError(f"cannot listen on {host}:{port}: {cause}") from None


class _ByAlpn(asyncio.Protocol):
    """Hands a connection to the protocol that its handshake has chosen."""

    def __init__(self, state: ServerState) -> None:
        self._state = state

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        bulk = transport.get_extra_info("ssl_object").selected_alpn_protocol() == BULK_ALPN
        protocol = (BulkInbound if bulk else Inbound)(self._state)
        transport.set_protocol(protocol)
        protocol.connection_made(transport)


class Server:
    """A running server. It accepts by hand, to bound handshakes and use renewed certificates."""

    def __init__(
        self, state: ServerState, credentials: Credentials, listener: socket.socket
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._state = state
        self._credentials = credentials
        self._listener = listener
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}
        self._evicted: set[asyncio.Task[None]] = set()
        self._accepting = False
        listener.setblocking(False)
        self._tick()

    async def close(self) -> None:
        """Closes the listening socket and every connection, and cancels running handlers."""
        self._timer.cancel()
        self._stop_accepting()
        self._listener.close()
        while self._handshakes:
            self._evict_handshake()
        if self._evicted:
            await asyncio.wait(self._evicted, timeout=_CLOSE_S)
        connections = list(self._state.connections)
        for connection in connections:
            connection.close("the server is closing")
        if pending := [*self._state.tasks, *(connection.closed for connection in connections)]:
            await asyncio.wait(pending, timeout=_CLOSE_S)

    def _tick(self) -> None:
        limits = self._state.limits
        period_s = min(1.0, limits.idle_s / 4, limits.stall_s / 4)
        self._timer = self._loop.call_later(period_s, self._tick)
        if not self._accepting:
            self._loop.add_reader(self._listener.fileno(), self._accept)
            self._accepting = True
        self._credentials.server_context()  # a bad renewal is logged even if nobody connects
        now, revoked = self._loop.time(), self._state.revoked()
        for connection in list(self._state.connections):
            connection.abort_if(revoked)
            connection.sweep(now)

    def _stop_accepting(self) -> None:
        if self._accepting:
            self._loop.remove_reader(self._listener.fileno())
            self._accepting = False

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # out of descriptors, most likely: wait for the next tick
                _log.warning("cannot accept a connection: %s", error)
                self._stop_accepting()
                return
            # Strangers can start handshakes, so theirs must not keep a real peer out.
            if len(self._handshakes) >= self._state.limits.connections:
                self._evict_handshake()
            task = self._loop.create_task(self._handshake(accepted))
            self._handshakes[task] = accepted
            task.add_done_callback(self._handshake_ended)

    async def _handshake(self, accepted: socket.socket) -> None:
        try:
            accepted.setblocking(False)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            await self._loop.connect_accepted_socket(
                lambda: _ByAlpn(self._state),
                accepted,
                ssl=self._credentials.server_context(),
                ssl_handshake_timeout=self._state.limits.handshake_s,
            )
        except OSError as error:
            _log.info("a TLS handshake failed: %r", error)

    def _handshake_ended(self, task: asyncio.Task[None]) -> None:
        self._handshakes.pop(task, None)
        self._evicted.discard(task)

    def _evict_handshake(self) -> None:
        task = next(iter(self._handshakes))
        self._evicted.add(task)
        # The loop owns the descriptor by now; it sees the end of the stream and closes it.
        with suppress(OSError):
            self._handshakes.pop(task).shutdown(socket.SHUT_RDWR)


async def serve(
    handler: Handler,
    credentials: Credentials,
    listen: socket.socket,
    limits: Limits = Limits(),  # noqa: B008 (frozen)
) -> Server:
    """Serves under the certificate's base URI. The server takes over the socket."""
    _, prefix, _ = split(credentials.identity.uri)
    return Server(ServerState(handler, prefix, limits, credentials.revoked), credentials, listen)
