"""The client of bulk GETs. It blocks, so that TLS and the caller's work share a thread's buffer."""

import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import NamedTuple

from sdcp.transport.base import Identity, NotOffered, Response, TimedOut, Unreachable
from sdcp.transport.h2.connection import REVOKED
from sdcp.transport.tls.credentials import BULK_ALPN, Credentials, identify_peer
from sdcp.transport.uris import address, relative, split

_CHUNK_BYTES = 512 << 10
_IDLE_S = 45.0  # well under a server's


class _Link(NamedTuple):
    http: HTTPConnection
    peer: Identity | None
    certificate: bytes


class BulkClient:
    """A `Downloader` that keeps connections for reuse. Any thread may call it."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._lock = threading.Lock()
        self._idle: dict[_Link, tuple[str, float]] = {}  # each one's origin, and since when
        self._closed = False

    @contextmanager
    def download(
        self, url: str, headers: Mapping[str, str], timeout_s: float
    ) -> Iterator[tuple[Response, Iterator[memoryview]]]:
        origin, path, _ = split(url)
        deadline = time.monotonic() + timeout_s
        link, response = self._ask(origin, path, headers, timeout_s)

        def chunks() -> Iterator[memoryview]:
            buffer = memoryview(bytearray(_CHUNK_BYTES))
            while response.length:
                self._check(link, url)
                if time.monotonic() > deadline:
                    raise TimedOut(f"{origin}: no whole response in {timeout_s:g} s")
                try:
                    if not (count := response.readinto(buffer)):
                        raise HTTPException("the connection ended")
                except (OSError, HTTPException) as error:
                    raise Unreachable(f"{origin}: {error}") from None
                yield buffer[:count]

        try:
            fields = {name.lower(): value for name, value in response.getheaders()}
            yield Response(response.status, fields), chunks()
        finally:
            whole = response.length == 0 and not response.will_close
            response.close()
            with self._lock:
                if whole and not self._closed:
                    self._idle[link] = origin, time.monotonic()
                else:
                    link.http.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.popitem()[0].http.close()

    def _ask(
        self, origin: str, path: str, headers: Mapping[str, str], timeout_s: float
    ) -> tuple[_Link, HTTPResponse]:
        """Sends the request. A kept connection may have been closed since, so it tries the next."""
        while True:
            link = (kept := self._kept(origin)) or self._connect(origin, timeout_s)
            try:
                self._check(link, origin + path)
                link.http.request("GET", path, headers=headers)
                return link, link.http.getresponse()
            except (OSError, HTTPException, Unreachable) as error:
                link.http.close()
                if kept is None or isinstance(error, TimeoutError):
                    raise Unreachable(f"{origin}: {error}") from None

    def _kept(self, origin: str) -> _Link | None:
        with self._lock:
            for link, (its_origin, since) in list(self._idle.items()):
                if time.monotonic() - since > _IDLE_S:
                    del self._idle[link]
                    link.http.close()
                elif its_origin == origin:
                    del self._idle[link]
                    return link
        return None

    def _connect(self, origin: str, timeout_s: float) -> _Link:
        host, port = address(origin)
        context = self._credentials.bulk_context()
        try:
            with socket.create_connection((host, port), timeout_s) as plain:
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                tls = context.wrap_socket(plain, server_hostname=host)
        except OSError as error:
            raise Unreachable(f"{origin}: cannot connect ({error})") from None
        if tls.selected_alpn_protocol() != BULK_ALPN:
            tls.close()
            raise NotOffered(f"{origin} takes no bulk requests")
        http = HTTPConnection(host, port)
        http.sock, http.auto_open = tls, 0  # so that it never connects by itself, without TLS
        return _Link(http, identify_peer(tls), tls.getpeercert(binary_form=True) or b"")

    def _check(self, link: _Link, url: str) -> None:
        peer = link.peer
        if peer is None or peer.role != "cache" or relative(peer.uri, url) is None:
            raise Unreachable(f"the certificate is not that of the cache of {url}")
        if link.certificate in self._credentials.revoked():
            raise Unreachable(REVOKED)
