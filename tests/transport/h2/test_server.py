import asyncio
import json
import random

import pytest
from h2.errors import ErrorCodes
from h2.events import ConnectionTerminated, StreamReset

from sdcp.errors import SdcpError
from sdcp.transport.base import Response, Unreachable
from sdcp.transport.h2.server import listen
from sdcp.transport.uris import address
from tests.support.h2_peers import until


def test_a_taken_port_is_named():
    with listen("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(SdcpError, match=f"127.0.0.1:{port}: Address already in use"):
            listen("127.0.0.1", port)


async def test_the_handler_sees_the_request_below_the_prefix(rig):
    await rig.start("/pool/a")
    response = await rig.post("x%2Fy/z?from=3", b"hello", headers={"If-Match": '"0"'})
    assert response == Response(200, {"etag": '"1"'}, b"hello")
    assert rig.requests == [
        ("POST", "x%2Fy/z", "from=3", {"if-match": '"0"'}, b"hello", rig.router.identity)
    ]


@pytest.mark.parametrize("path", ["raise", "cancel"])
async def test_a_failed_handler_gives_a_logged_500(rig, caplog, path):
    await rig.start()
    response = await rig.post(path)
    assert response.headers["content-type"] == "application/problem+json"
    assert json.loads(response.body).items() >= {"type": "about:blank", "status": 500}.items()
    assert b"secret" not in response.body
    assert f"POST /{path} failed" in caplog.text


async def test_large_bodies_cross_both_ways_and_small_ones_overtake_them(rig):
    await rig.start()
    await rig.post()
    body = random.Random(0).randbytes(1 << 20) * 40
    large = asyncio.gather(rig.post(body=body), rig.post(body=body[1:]))
    await asyncio.sleep(0)
    assert (await rig.post(body=b"small")).body == rig.requests[1].body == b"small"
    assert [response.body for response in await large] == [body, body[1:]]


async def test_a_lost_connection_cancels_its_handlers(rig):
    await rig.start()
    async with rig.raw() as peer:
        peer.begin("/wait"), peer.begin("/wait"), peer.flush()
        await until(lambda: len(rig.requests) == 2)
    await until(lambda: rig.cancelled == 2)


@pytest.mark.parametrize("size", [1001, 30 << 20])
async def test_a_body_over_the_limit_gets_413(rig, size):
    await rig.start(body_bytes=1000)
    assert (await rig.post(body=bytes(size))).status == 413
    assert (await rig.post(body=bytes(1000))).status == 200
    assert len(rig.requests) == 1


@pytest.mark.parametrize(
    ("limit", "status"), [({"buffered_bytes": 15}, 503), ({"requests": 1}, 429)]
)
async def test_a_full_server_refuses_until_there_is_room(rig, limit, status):
    await rig.start(**limit)
    first = asyncio.create_task(rig.post("wait", bytes(10)))
    await until(lambda: rig.requests)
    assert (await rig.post(body=bytes(10), lane="other")).status == status
    rig.release.set()
    assert (await first).status == (await rig.post(body=bytes(10))).status == 200


async def test_a_connection_over_the_limit_is_closed(rig):
    await rig.start(connections=1)
    await rig.post()
    with pytest.raises(Unreachable):
        await rig.post(lane="second")
    assert (await rig.post()).status == 200


@pytest.mark.parametrize("limit", [{"handshake_s": 0.05}, {"connections": 1, "handshake_s": 99}])
async def test_a_silent_stranger_times_out_or_gives_way(rig, limit):
    await rig.start(**limit)
    reader, writer = await asyncio.open_connection(*address(rig.uri))
    if "connections" in limit:
        assert (await rig.post()).status == 200
    assert await asyncio.wait_for(reader.read(), 5) == b""
    writer.close()


async def test_an_idle_connection_is_closed_but_a_waiting_one_is_not(rig):
    await rig.start(idle_s=0.2, stall_s=0.05)
    waiting = asyncio.create_task(rig.post("wait"))
    await until(lambda: rig.requests)
    async with rig.raw() as peer:
        assert (await peer.next(ConnectionTerminated)).error_code == ErrorCodes.NO_ERROR
    rig.release.set()
    assert (await waiting).status == 200


async def test_a_stalled_request_body_gets_408_and_then_a_reset(rig):
    await rig.start(stall_s=0.05)
    async with rig.raw() as peer:
        peer.h2.send_data(peer.begin("/echo", end=False), b"half")
        assert await peer.status() == 408
        assert await peer.next(StreamReset)
        assert rig.state.buffered_bytes == 0


async def test_a_response_that_is_not_taken_is_dropped(rig):
    await rig.start(stall_s=0.05)
    async with rig.raw() as peer:
        peer.begin("/large")
        assert (await peer.next(StreamReset)).error_code == ErrorCodes.CANCEL
        assert rig.state.buffered_bytes == 0


async def test_a_refused_request_that_is_already_reset_harms_nothing(rig):
    await rig.start(body_bytes=1)
    async with rig.raw() as peer:
        peer.h2.reset_stream(peer.begin("/echo", end=False, headers=[("content-length", "2")]))
        peer.begin("/echo")
        assert await peer.status() == 200
