"""The HTTP/2 client that roles call each other with (section 5.1)."""

import asyncio
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

from sdcp.transport.base import Response, Role, TimedOut, Unreachable
from sdcp.transport.bulk.client import BulkClient
from sdcp.transport.h2.connection import REVOKED, length_header
from sdcp.transport.h2.outbound import NotProcessed, Outbound
from sdcp.transport.tls.credentials import Credentials
from sdcp.transport.uris import address, relative, split

_CONNECTIONS = 64  # to one origin in one lane; further requests wait
_CONNECT_S = 10.0  # then start afresh, rather than sit out TCP's growing pauses between tries
_SENDS = 3
_SWEEP_S = 1.0


@dataclass
class _Pool:
    connections: list[Outbound] = field(default_factory=list)
    connecting: asyncio.Task[None] | None = None
    failure: tuple[object, str] = (None, "")  # the last attempt that failed, and why
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Http2Client:
    """The `Client` over mutual TLS, with a pool of connections for each origin and lane.

    A request goes out again only if the server has said that it never started on it, so it is
    still acted on at most once.
    """

    def __init__(self, credentials: Credentials) -> None:
        credentials.client_context()  # bad files are an error now, not at the first request
        credentials.revoked()
        self._credentials = credentials
        self._bulk = BulkClient(credentials)
        self.download = self._bulk.download
        self._sweeping: asyncio.TimerHandle | None = None
        self._pools: dict[tuple[str, str], _Pool] = {}
        self._closed = False

    async def request(
        self,
        method: str,
        url: str,
        *,
        role: Role,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        timeout_s: float,
        lane: str = "",
    ) -> Response:
        try:
            origin, path, query = split(url)
        except ValueError as error:
            raise Unreachable(str(error)) from None
        fields = [
            (":method", method),
            (":scheme", "https"),
            (":authority", origin.removeprefix("https://")),
            (":path", (path or "/") + (f"?{query}" if query else "")),
            *length_header(body),
        ]
        for name, value in (headers or {}).items():
            if (name := name.lower()) != "content-length":
                fields.append((name, value))
        connection, sends = None, 0
        try:
            async with asyncio.timeout(timeout_s):
                while True:
                    connection = await self._acquire(origin, lane)
                    _check_peer(connection, role, origin + path)
                    try:
                        return await connection.exchange(fields, body)
                    except NotProcessed:
                        connection, sends = None, sends + 1
                        if sends == _SENDS:
                            raise
        except TimeoutError:
            if connection is not None:
                connection.probe()
            raise TimedOut(f"{origin}: no response in {timeout_s:g} s") from None

    async def close(self) -> None:
        """Fails the requests in flight, and any later one, with Unreachable."""
        self._closed = True
        self._bulk.close()
        if self._sweeping is not None:
            self._sweeping.cancel()
        pending: list[asyncio.Future[None]] = []
        for pool in self._pools.values():
            pool.changed.set()
            if pool.connecting is not None:
                pool.connecting.cancel()
                pending.append(pool.connecting)
            for connection in pool.connections:
                connection.close("the client was closed")
                pending.append(connection.closed)
        if pending:
            await asyncio.wait(pending, timeout=_CONNECT_S)

    def _sweep(self) -> None:
        """Ends the connections to servers whose certificates have been revoked since."""
        self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)
        revoked = self._credentials.revoked()
        for pool in list(self._pools.values()):
            for connection in pool.connections:
                if connection.certificate in revoked:
                    connection.abort(REVOKED)

    async def _acquire(self, origin: str, lane: str) -> Outbound:
        while not self._closed:
            if (pool := self._pools.get((origin, lane))) is None:
                pool = self._pools[origin, lane] = _Pool()
            for connection in pool.connections:
                if connection.has_room:
                    return connection
            if pool.connecting is None and len(pool.connections) < _CONNECTIONS:
                pool.connecting = asyncio.create_task(self._grow(pool, origin, lane))
            attempt = pool.connecting
            pool.changed.clear()
            await pool.changed.wait()
            if attempt is not None and pool.failure[0] is attempt:
                raise Unreachable(f"{origin}: {pool.failure[1]}")
        raise Unreachable(f"{origin}: the client was closed")

    async def _grow(self, pool: _Pool, origin: str, lane: str) -> None:
        def tidy(_: object = None) -> None:
            pool.connections = [each for each in pool.connections if not each.closed.done()]
            pool.changed.set()
            unused = not pool.connections and pool.connecting is None
            if unused and self._pools.get((origin, lane)) is pool:
                del self._pools[origin, lane]

        connection = Outbound(origin, pool.changed.set)
        try:
            if failure := await self._connect(connection, origin):
                pool.failure = pool.connecting, failure
            else:
                pool.connections.append(connection)
                connection.closed.add_done_callback(tidy)
                if self._sweeping is None and self._credentials.crl is not None:
                    self._sweep()
        finally:
            if connection not in pool.connections:
                connection.abort("the connection was not made")
            pool.connecting = None
            tidy()

    async def _connect(self, connection: Outbound, origin: str) -> str | None:
        """Connects and waits for the server's SETTINGS. Returns why that failed, if it did."""
        host, port = address(origin)
        try:
            async with asyncio.timeout(_CONNECT_S):
                await asyncio.get_running_loop().create_connection(
                    lambda: connection, host, port, ssl=self._credentials.client_context()
                )
                # In TLS 1.3 this is also the first sign that our certificate was accepted.
                await connection.greeted.wait()
        except TimeoutError:
            return f"no connection in {_CONNECT_S:g} s"
        except ssl.SSLCertVerificationError as error:
            return f"its certificate is not trusted ({error.verify_message})"
        except OSError as error:
            if isinstance(error, ConnectionError) and error.errno:
                return f"cannot connect ({os.strerror(error.errno)})"
            return f"cannot connect ({str(error) or 'the peer broke off the TLS handshake'})"
        if connection.certificate in self._credentials.revoked():
            return REVOKED
        if not connection.closing:
            return None
        if connection.peer is None:
            return connection.reason
        return f"{connection.reason}; it may be full, or not trust {self._credentials.cert}"


def _check_peer(connection: Outbound, role: Role, url: str) -> None:
    peer = connection.peer
    if peer is None or peer.role != role or relative(peer.uri, url) is None:
        connection.retire()  # the next connection may meet a corrected certificate
        found = f"is that of the {peer.role} {peer.uri}" if peer else "names no role and base URI"
        raise Unreachable(f"{url}: expected a {role}, but the certificate {found}")
