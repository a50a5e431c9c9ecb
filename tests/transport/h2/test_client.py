import asyncio

import pytest
from h2.errors import ErrorCodes
from h2.events import DataReceived, PingAckReceived, RequestReceived, StreamEnded
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame

from sdcp.transport.base import TimedOut, Unreachable
from sdcp.transport.h2 import outbound
from tests.support.h2_peers import raw_server, until


@pytest.fixture
async def peers(rig):
    """The connections that the rig's client makes to a server driven by the test."""
    listener, rig.uri, credentials = rig.authority.endpoint("verifier")
    async with raw_server(listener, credentials.server_context()) as peers:
        yield peers


async def answer(peer, status):
    request = await peer.next(RequestReceived)
    peer.h2.send_headers(request.stream_id, [(":status", status)], end_stream=True)
    peer.flush()


async def test_requests_share_a_connection_within_a_lane(rig):
    await rig.start()
    bodies = [b"%d" % n for n in range(100)]
    responses = await asyncio.gather(*(rig.post(body=body) for body in bodies))
    assert [response.body for response in responses] == bodies
    assert len(rig.state.connections) == 1
    await rig.post(lane="polls")
    assert len(rig.state.connections) == 2


async def test_the_peers_stream_limit_opens_more_connections(rig):
    await rig.start(streams=2)
    calls = asyncio.gather(*(rig.post("wait") for _ in range(7)))
    await until(lambda: len(rig.requests) == 7)
    assert len(rig.state.connections) == 4
    rig.release.set()
    assert {response.status for response in await calls} == {200}


async def test_cancelling_or_timing_out_cancels_the_handler_and_keeps_the_connection(rig):
    await rig.start()
    call = asyncio.create_task(rig.post("wait"))
    await until(lambda: rig.requests)
    before = set(rig.state.connections)
    call.cancel()
    await until(lambda: rig.cancelled == 1)
    with pytest.raises(TimedOut):
        await rig.post("wait", timeout_s=0.2)
    await until(lambda: rig.cancelled == 2)
    await asyncio.sleep(0.05)
    assert (await rig.post()).status == 200
    assert before <= rig.state.connections


@pytest.mark.parametrize("end", ["server", "client"])
async def test_closing_either_end_fails_every_request(rig, end):
    await rig.start()
    calls = asyncio.gather(*(rig.post("wait") for _ in range(3)), return_exceptions=True)
    await until(lambda: len(rig.requests) == 3)
    await getattr(rig, end).close()
    assert [type(outcome) for outcome in await calls] == [Unreachable] * 3
    with pytest.raises(Unreachable, match="refused" if end == "server" else "client was closed"):
        await rig.post()


async def test_the_timeout_covers_connecting(rig):
    listener, rig.uri, _ = rig.authority.endpoint("verifier")
    with listener, pytest.raises(TimedOut):
        await rig.post(timeout_s=0.05)


async def test_an_unsafe_url_is_not_requested(rig):
    await rig.start()
    with pytest.raises(Unreachable, match="dot segment"):
        await rig.post("a/../b")


async def test_a_response_over_the_limit_fails_alone(rig, monkeypatch):
    monkeypatch.setattr(outbound, "_RESPONSE_BYTES", 1000)
    await rig.start()
    with pytest.raises(Unreachable, match="over 1000 bytes"):
        await rig.post("large")
    assert (await rig.post(body=bytes(1000))).status == 200


async def test_an_idle_connection_is_closed_by_the_client(rig, monkeypatch):
    monkeypatch.setattr(outbound, "_IDLE_S", 0.2)
    await rig.start()
    await rig.post()
    await until(lambda: not rig.state.connections and not rig.client._pools)
    assert (await rig.post()).status == 200


async def test_a_request_that_crosses_the_servers_idle_close_is_served_once(rig):
    await rig.start()
    await rig.post()
    for connection in rig.state.connections:
        connection.sweep(float("inf"))
    assert (await rig.post(body=b"late")).body == b"late"
    assert len(rig.requests) == 2


async def test_a_connection_that_ignores_a_ping_is_dropped(rig, monkeypatch, peers):
    monkeypatch.setattr(outbound, "_PING_S", 0.05)
    patient = asyncio.create_task(rig.post())
    await (await peers.get()).next(RequestReceived)
    with pytest.raises(TimedOut):
        await rig.post(timeout_s=0.05)
    with pytest.raises(Unreachable, match="PING"):
        await patient


async def test_goaway_lets_started_requests_finish_and_moves_the_rest(rig, peers):
    calls = asyncio.gather(rig.post(), rig.post())
    old = await peers.get()
    await old.next(RequestReceived), await old.next(RequestReceived)
    old.flush(GoAwayFrame(last_stream_id=1).serialize())
    await answer(await peers.get(), "202")
    old.h2.send_headers(1, [(":status", "201")], end_stream=True)
    old.flush()
    assert [response.status for response in await calls] == [201, 202]


@pytest.mark.parametrize(
    ("code", "sends"), [(ErrorCodes.INTERNAL_ERROR, 1), (ErrorCodes.REFUSED_STREAM, 3)]
)
async def test_only_a_request_that_was_refused_unread_is_sent_again(rig, peers, code, sends):
    call = asyncio.create_task(rig.post())
    peer = await peers.get()
    for _ in range(sends):
        peer.h2.reset_stream((await peer.next(RequestReceived)).stream_id, code)
    peer.flush()
    with pytest.raises(Unreachable, match=code.name):
        await call


async def test_default_windows_hints_redirects_and_trailers_from_another_server(rig, peers):
    call = asyncio.create_task(rig.post(body=bytes(300_000)))
    peer, size = await peers.get(), 0
    while isinstance(event := await peer.next((DataReceived, StreamEnded)), DataReceived):
        size += len(event.data)
        peer.h2.acknowledge_received_data(event.flow_controlled_length, 1)
    peer.h2.send_headers(1, [(":status", "103")])
    peer.h2.send_headers(1, [(":status", "307"), ("location", "/b"), ("x", "1"), ("x", "2")])
    peer.h2.send_data(1, b"moved", pad_length=9)
    peer.h2.send_headers(1, [("trailer", "1")], end_stream=True)
    peer.flush()
    assert (size, await call) == (300_000, (307, {"location": "/b", "x": "1, 2"}, b"moved"))


async def test_a_status_that_is_no_number_fails_the_request(rig, peers):
    call = asyncio.create_task(rig.post())
    await answer(await peers.get(), "abc")
    with pytest.raises(Unreachable, match="status 'abc'"):
        await call


async def test_a_response_that_crosses_its_cancellation_harms_no_other_request(rig, peers):
    cancelled = asyncio.create_task(rig.post())
    peer = await peers.get()
    await peer.next(RequestReceived)
    peer.h2.send_headers(1, [(":status", "200")], end_stream=True)
    late = peer.h2.data_to_send()
    cancelled.cancel()
    await asyncio.wait([cancelled])
    other = asyncio.create_task(rig.post())
    request = await peer.next(RequestReceived)
    peer.writer.write(late)
    peer.h2.send_headers(request.stream_id, [(":status", "201")], end_stream=True)
    peer.flush()
    assert (await other).status == 201


def machines(rig):
    (pool,) = rig.client._pools.values()
    return [connection._h2 for connection in (*pool.connections, *rig.state.connections)]


async def test_a_connection_that_runs_out_of_stream_ids_is_replaced(rig):
    await rig.start()
    await rig.post()
    old = machines(rig)[0]
    old.highest_outbound_stream_id = 2**31 - 9
    responses = await asyncio.gather(*(rig.post() for _ in range(8)))
    assert {response.status for response in responses} == {200}
    await until(lambda: old not in machines(rig))


async def test_a_connection_forgets_old_streams(rig):
    await rig.start()
    for _ in range(24):
        await asyncio.gather(*(rig.post() for _ in range(100)))
    assert [len(machine._closed_streams) for machine in machines(rig)] == [2048, 2048]


async def test_a_peer_cannot_enlarge_our_header_table(rig, peers):
    call = asyncio.create_task(rig.post())
    peer = await peers.get()
    peer.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 2**32 - 1})
    await answer(peer, "200")
    await call
    call = asyncio.create_task(rig.post())
    await answer(peer, "201")
    assert ((await call).status, peer.h2.decoder.header_table_size) == (201, 4096)


async def test_an_upload_survives_a_window_that_shrinks_below_zero(rig, peers):
    call = asyncio.create_task(rig.post(body=bytes(100_000)))
    peer, size = await peers.get(), 0
    while size < 65_535:
        size += len((await peer.next(DataReceived)).data)
    for window in (10, 1 << 20):
        peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        peer.h2.increment_flow_control_window(1 << 20)
        peer.h2.ping(bytes(8))
        await peer.next(PingAckReceived if window == 10 else StreamEnded)
    peer.h2.send_headers(1, [(":status", "200")], end_stream=True)
    peer.flush()
    assert (await call).status == 200
