"""Peers with valid certificates that try to make the server hold memory, or keep others out."""

import asyncio
import contextlib
import random
import tracemalloc

import pytest
from h2.errors import ErrorCodes
from h2.events import ConnectionTerminated, PingAckReceived, SettingsAcknowledged
from hyperframe.frame import ContinuationFrame, DataFrame, HeadersFrame, PingFrame, SettingsFrame

from sdcp.transport.h2 import connection
from sdcp.transport.h2.limits import Limits
from tests.support.h2_peers import stock_context, until


async def settled(peer):
    """The server has acted on everything sent so far."""
    peer.h2.ping(bytes(8))
    assert await peer.next(PingAckReceived)


def rapid_resets(peer):
    for _ in range(100):
        peer.h2.reset_stream(peer.begin("/wait"))


def endless_settings(peer):
    for size in range(100):
        peer.h2.update_settings({SettingsFrame.HEADER_TABLE_SIZE: size})


def too_many_streams(peer):
    peer.h2.remote_settings.max_concurrent_streams = 99
    peer.h2.remote_settings.acknowledge()
    for _ in range(5):
        peer.begin("/wait")


def large_headers(peer):
    peer.begin("/echo", headers=[("x", "a" * 20000)])


def endless_headers(peer):
    peer.flush(HeadersFrame(1).serialize() + ContinuationFrame(1, b"a").serialize() * 100)


def large_unfinished_headers(peer):
    peer.flush(HeadersFrame(1).serialize() + ContinuationFrame(1, bytes(60_000)).serialize() * 2)


def oversized_frame(peer):
    peer.flush(DataFrame(peer.begin("/echo", end=False), bytes(100_000)).serialize())


def start_of_the_largest_frame(peer):
    header = DataFrame(peer.begin("/echo", end=False)).serialize()
    peer.flush(b"\xff\xff\xff" + header[3:] + bytes(100_000))


@pytest.mark.parametrize(
    ("conduct", "code"),
    [
        (rapid_resets, ErrorCodes.ENHANCE_YOUR_CALM),
        (endless_settings, ErrorCodes.ENHANCE_YOUR_CALM),
        (too_many_streams, ErrorCodes.PROTOCOL_ERROR),
        (large_headers, ErrorCodes.ENHANCE_YOUR_CALM),
        (endless_headers, ErrorCodes.PROTOCOL_ERROR),
        (large_unfinished_headers, ErrorCodes.ENHANCE_YOUR_CALM),
        (oversized_frame, ErrorCodes.FRAME_SIZE_ERROR),
        (start_of_the_largest_frame, ErrorCodes.FRAME_SIZE_ERROR),
    ],
)
async def test_an_abusive_peer_is_closed_and_others_are_served(rig, conduct, code):
    await rig.start(resets_per_s=10, streams=4)
    async with rig.raw() as peer:
        await settled(peer)
        conduct(peer)
        assert (await peer.next(ConnectionTerminated)).error_code == code
    assert (await rig.post()).status == 200


async def test_unknown_settings_are_not_kept(rig):
    await rig.start()
    async with rig.raw() as peer:
        await settled(peer)
        # hyperframe writes only the low byte of a setting's number.
        body = b"".join(number.to_bytes(2) + bytes(4) for number in range(256, 5256))
        frame = len(body).to_bytes(3) + SettingsFrame().serialize()[3:] + body
        tracemalloc.start()
        try:
            peer.flush(frame)
            assert await peer.next(SettingsAcknowledged)
            await settled(peer)
            assert tracemalloc.get_traced_memory()[0] < 1 << 20  # kept, they take over 3 MB
        finally:
            tracemalloc.stop()


async def test_a_peer_that_pings_and_does_not_read_is_closed(rig, monkeypatch):
    monkeypatch.setattr(connection, "_UNREAD_BYTES", 1000)
    await rig.start()
    async with rig.raw() as peer:
        peer.h2.update_settings({SettingsFrame.INITIAL_WINDOW_SIZE: 1 << 30})
        peer.h2.increment_flow_control_window(1 << 30)
        await settled(peer)
        peer.writer.transport.pause_reading()
        for _ in range(32):  # more than the sockets hold
            peer.begin("/large")
        peer.flush()
        async with asyncio.timeout(20):  # less than a stall
            while rig.state.connections:
                peer.flush(PingFrame().serialize() * 100)
                await asyncio.sleep(0.01)
    assert (await rig.post()).status == 200


@contextlib.asynccontextmanager
async def others_served_after(rig):
    """Gives the context of one drafter. Afterwards a router and another drafter must get in."""
    yield stock_context(rig.authority.ca, rig.authority.credentials("drafter"))
    async with rig.raw(
        stock_context(rig.authority.ca, rig.authority.credentials("drafter"))
    ) as peer:
        peer.h2.send_data(peer.begin("/echo", end=False), bytes(900), end_stream=True)
        assert await peer.status() == 200
    assert (await rig.post(body=bytes(900))).status == 200


async def test_one_drafters_stalled_bodies_leave_room_for_others(rig):
    await rig.start(buffered_bytes=4000)
    async with contextlib.AsyncExitStack() as stack, others_served_after(rig) as context:
        for _ in range(3):
            peer = await stack.enter_async_context(rig.raw(context))
            for _ in range(20):
                peer.h2.send_data(peer.begin("/echo", end=False), bytes(100))
            await settled(peer)
        assert 0 < rig.state.buffered_bytes <= 1000


async def test_one_drafters_unread_responses_leave_room_for_others(rig):
    await rig.start(buffered_bytes=8 << 20)
    async with contextlib.AsyncExitStack() as stack, others_served_after(rig) as context:
        peer = await stack.enter_async_context(rig.raw(context))
        for _ in range(20):
            peer.begin("/large", method="GET")
        assert {await peer.status() for _ in range(20)} == {200, 503}
        assert rig.state.buffered_bytes < 4 << 20


async def test_one_drafters_connections_leave_room_for_others(rig):
    await rig.start(connections=8)
    async with contextlib.AsyncExitStack() as stack, others_served_after(rig) as context:
        statuses = []
        for _ in range(8):
            with contextlib.suppress(OSError):
                peer = await stack.enter_async_context(rig.raw(context))
                peer.begin("/echo")
                statuses.append(await peer.status())
        assert statuses.count(200) == 2
    await until(lambda: len(rig.state.shares) == 1)


def test_a_drafters_share_holds_the_largest_body():
    assert Limits().body_bytes <= Limits().buffered_bytes * Limits().drafter_share


async def test_damaged_traffic_ends_only_its_own_connection(rig):
    """The fixture fails on any exception in the loop, and on anything still held at the end."""
    await rig.start()
    chance, context = random.Random(0), stock_context(rig.authority.ca, rig.router)
    for _ in range(30):
        async with rig.raw(context) as peer:
            await settled(peer)
            for path in ("/echo", "/wait", "/large"):
                stream = peer.begin(path, end=False, headers=[("content-length", "2")])
                peer.h2.prioritize(stream, 1)
                peer.h2.send_data(stream, b"ab", pad_length=1)
                peer.h2.increment_flow_control_window(1, stream)
                peer.h2.send_headers(stream, [("trailer", "a")], end_stream=True)
            peer.h2.reset_stream(stream)
            peer.h2.update_settings({SettingsFrame.INITIAL_WINDOW_SIZE: 7})
            data = bytearray(peer.h2.data_to_send())
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            peer.flush(data)
            assert (await rig.post()).status == 200
