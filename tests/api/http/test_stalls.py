"""Clients of the public port that stop sending or reading."""

import asyncio
import contextlib
import socket

import pytest

from sdcp.api import server
from sdcp.api.http import connections
from tests.api.serving import serve
from tests.support.cache import until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
STALLS = {
    "silence": b"",
    "half a head": POST,
    "half a second head": HEALTH + POST,
    "half a body": POST + b"Content-Length: 9999\r\n\r\n{",
    "half a refused body": POST + b"Content-Length: 99999999\r\n\r\n{",
}


@pytest.fixture
def cluster(toy):
    return toy


@contextlib.asynccontextmanager
async def client_of(api, start):
    reader, writer = await asyncio.open_connection("127.0.0.1", api.http.base_url.port)
    writer.write(start)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def dropped(reader):
    async with asyncio.timeout(20):
        with contextlib.suppress(ConnectionError):
            await reader.read()


async def served(api):
    return len((await api.whole("a", max_tokens=2)).tokens) == 2


def open_connections(api):
    return len(api.server.server_state.connections)


async def test_a_client_that_stalls_or_trickles_is_dropped(cluster, monkeypatch):
    async def stall(start, drip):
        async with client_of(api, start) as (reader, writer):
            closed = asyncio.create_task(dropped(reader))
            while not (await asyncio.wait([closed], timeout=0.05))[0]:
                writer.write(drip)
            await closed

    monkeypatch.setattr(server, "_KEEP_ALIVE_S", 0.2)
    async with serve(cluster, body_timeout_s=0.3) as api:
        await asyncio.gather(*(stall(s, drip) for s in STALLS.values() for drip in (b"", b"a")))


async def test_endless_headers_are_refused(cluster):
    async with serve(cluster) as api, client_of(api, POST + b"a: b\r\n" * 100_000) as (reader, _):
        await dropped(reader)
        assert await served(api)


async def test_stalled_clients_give_way_and_a_running_request_does_not(
    cluster, scorer, monkeypatch
):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    async with serve(cluster) as api, contextlib.AsyncExitStack() as stack:
        scorer.gate.clear()
        running = asyncio.create_task(served(api))
        await until(lambda: cluster.router.generations)
        clients = [
            await stack.enter_async_context(client_of(api, start))
            for start in 3 * [*STALLS.values()]
        ]
        assert (await api.http.get("/health")).status_code == 200
        assert open_connections(api) <= 4
        for reader, _ in clients[:8]:
            await dropped(reader)
        scorer.gate.set()
        assert await running


async def test_a_slow_answer_is_not_taken_for_a_stall(cluster, scorer):
    async with serve(cluster, body_timeout_s=1) as api:
        scorer.gate.clear()
        asyncio.get_running_loop().call_later(1.5, scorer.gate.set)
        assert await served(api)


async def test_a_client_that_does_not_read_is_dropped(cluster):
    page = b"GET /dashboard/style.css HTTP/1.1\r\nHost: localhost\r\n\r\n"
    async with serve(cluster, body_timeout_s=1) as api, client_of(api, HEALTH) as (reader, writer):
        await reader.readline()
        (connection,) = api.server.server_state.connections
        accepted = connection.transport.get_extra_info("socket")
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        writer.transport.pause_reading()
        writer.write(page * 3000)
        await until(lambda: not open_connections(api))
