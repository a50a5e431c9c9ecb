import asyncio
import os
import socket
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sdcp.transport.base import NotOffered, Response, Unreachable
from sdcp.transport.bulk.client import BulkClient
from sdcp.transport.h2.limits import Limits
from sdcp.transport.h2.server import serve
from sdcp.transport.tls.credentials import BULK_ALPN
from sdcp.transport.tls.pki import revoke
from tests.support.cache import until
from tests.support.pki import Authority

DATA = os.urandom(3 << 20)


@pytest.fixture
async def net(tmp_path):
    """A cache's server, and another cache's client."""
    authority, requests = Authority(tmp_path), []

    async def handle(request):
        requests.append(request)
        return Response(200, {"x-path": request.path}, DATA * (20 if request.path == "huge" else 1))

    async def start(role="cache"):
        listener, uri, own = authority.endpoint(role, "/base")
        server = await serve(handle, replace(own, crl=crl), listener, Limits(stall_s=0.5))
        stack.push_async_callback(server.close)
        return server, uri, own

    def download(url):
        with client.download(url, {}, 10) as (head, chunks):
            return head, b"".join(map(bytes, chunks))

    async with AsyncExitStack() as stack:
        crl = revoke(tmp_path, [])
        credentials = replace(authority.credentials("cache"), crl=crl)
        client = stack.enter_context(closing(BulkClient(credentials)))
        server, uri, own = await start()
        yield SimpleNamespace(**locals(), get=lambda url: asyncio.to_thread(download, url))


async def test_objects_come_whole_over_one_connection_and_a_closed_one_is_replaced(net):
    for name in ("a", "b"):
        head, body = await net.get(f"{net.uri}/{name}")
        assert (head.status, head.headers["x-path"], body == DATA) == (200, name, True)
    assert net.requests[0].peer == net.credentials.identity
    [connection] = net.server._state.connections
    connection.close("idle")
    assert (await net.get(f"{net.uri}/c"))[1] == DATA


async def test_a_server_without_it_is_told_from_one_that_is_down(net):
    _, uri, _ = await net.start("verifier")
    with pytest.raises(NotOffered):
        await net.get(f"{uri}/a")
    await net.server.close()
    with pytest.raises(Unreachable):
        await net.get(f"{net.uri}/a")


async def test_the_servers_certificate_must_cover_the_url_and_stand(net):
    with pytest.raises(Unreachable, match="not that of the cache"):
        await net.get(net.uri.replace("/base", "/other/a"))
    await net.get(f"{net.uri}/a")
    revoke(net.authority.folder, [net.own.cert])
    with pytest.raises(Unreachable, match="revoked"):
        await net.get(f"{net.uri}/a")
    assert len(net.requests) == 1


def connect(net, role):
    context = net.authority.credentials(role).client_context()
    context.set_alpn_protocols([BULK_ALPN])
    return context.wrap_socket(socket.create_connection(net.server._listener.getsockname(), 10))


@pytest.mark.parametrize(
    ("role", "head"),
    [
        ("drafter", b"GET /base/a HTTP/1.1\r\nhost: a\r\n\r\n"),
        ("cache", b"PUT /base/a HTTP/1.1\r\nhost: a\r\n\r\n"),
        ("cache", b"GET /base/a HTTP/1.1\r\nhost: a\r\ncontent-length: 1\r\n\r\nx"),
        ("cache", b"GET /base/../a HTTP/1.1\r\nhost: a\r\n\r\n"),
        ("cache", b"GET /base/a HTTP/1.1\r\nx: " + b"x" * 40_000),
    ],
    ids=range(5),
)
async def test_anything_but_a_caches_plain_get_ends_the_connection(net, role, head):
    def ask():
        with connect(net, role) as tls:
            try:
                tls.sendall(head)
                return tls.recv(1)
            except TimeoutError:
                raise
            except OSError:
                return b""

    assert await asyncio.to_thread(ask) == b"" and not net.requests


async def test_a_client_that_stops_reading_is_dropped(net):
    with await asyncio.to_thread(connect, net, "cache") as tls:
        tls.sendall(b"GET /base/huge HTTP/1.1\r\nhost: a\r\n\r\n")
        await until(lambda: net.requests)
        await until(lambda: not net.server._state.connections and not net.server._state.tasks)
