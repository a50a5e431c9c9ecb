"""Certificates change under running servers and clients."""

import asyncio
import itertools
import ssl
from datetime import datetime, timedelta

import pytest

from sdcp.errors import SdcpError
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.server import listen, serve
from sdcp.transport.tls import credentials as credentials_module
from sdcp.transport.tls import renewal
from sdcp.transport.tls.credentials import Credentials, public_context
from sdcp.transport.uris import address
from tests.support.h2_peers import stock_context, until
from tests.support.pki import Authority
from tests.support.volumes import SecretVolume, der, shown


async def test_an_authority_is_replaced_through_a_bundle_and_no_request_fails(rig, tmp_path):
    old, new = rig.authority, Authority(tmp_path / "new")
    listener, rig.uri, issued = old.endpoint("verifier")
    server = SecretVolume(tmp_path / "server", issued)
    client = SecretVolume(tmp_path / "client", rig.router)
    rig.server = await serve(rig._handle, server.credentials, listener)
    rig.client = Http2Client(client.credentials)
    held = asyncio.create_task(rig.post("wait"))
    await until(lambda: rig.requests)
    lanes = map(str, itertools.count())
    for volume, change in [
        (server, {"trust": [old, new]}),
        (client, {"trust": [old, new]}),
        (server, {"pair": new.credentials("verifier", rig.uri)}),
        (client, {"pair": new.credentials(*rig.router.identity)}),
        (server, {"trust": [new]}),
        (client, {"trust": [new]}),
    ]:
        calls = []
        for turn in range(4):  # each on a new connection, and some in mid-handshake
            if turn == 2:
                volume.update(**change)
            calls.append(asyncio.create_task(rig.post(lane=next(lanes))))
            await asyncio.sleep(0)
        assert {response.status for response in await asyncio.gather(*calls)} == {200}
    rig.release.set()
    assert (await held).status == 200
    async with rig.raw(stock_context(new.ca, rig.router)) as outdated:
        outdated.begin("/echo")
        assert await outdated.status() is None


@pytest.fixture(params=["role", "public"])
async def port(request, rig, tmp_path):
    """A server's files, a renewal of them, and a function that gives the certificate it shows."""
    listener, uri, issued = rig.authority.endpoint("verifier")
    files = SecretVolume(tmp_path / "volume", issued).credentials
    if request.param == "role":
        server = rig.server = await serve(rig._handle, files, listener)
    else:
        context = public_context(files.cert, files.key)
        server = await asyncio.start_server(lambda _, w: w.close(), sock=listener, ssl=context)
    trust = stock_context(files.ca, rig.router)
    yield files, rig.authority.credentials("verifier", uri), lambda: shown(*address(uri), trust)
    if request.param == "public":
        server.close()


@pytest.mark.parametrize("order", [("cert", "key"), ("key", "cert")])
async def test_half_a_renewal_keeps_the_old_pair_and_warns_once(port, order, caplog, monkeypatch):
    monkeypatch.setattr(renewal, "RETRY_S", 0)
    files, renewed, show = port
    before, (first, second) = der(files.cert), order
    getattr(files, first).write_bytes(getattr(renewed, first).read_bytes())
    assert [await show(), await show()] == [before] * 2
    assert caplog.text.count("is not the key of") == 1
    getattr(files, second).unlink()
    assert await show() == before
    assert "cannot read" in caplog.text
    getattr(files, second).write_bytes(getattr(renewed, second).read_bytes())
    assert await show() == der(renewed.cert)


async def test_a_certificate_from_a_clock_that_is_ahead_is_taken_in_time(port, monkeypatch):
    class Behind(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(hours=2)

    monkeypatch.setattr(renewal, "RETRY_S", 0)
    files, renewed, show = port
    before = der(files.cert)
    files.cert.write_bytes(renewed.cert.read_bytes())
    files.key.write_bytes(renewed.key.read_bytes())
    monkeypatch.setattr(credentials_module, "datetime", Behind)
    assert await show() == before
    monkeypatch.setattr(credentials_module, "datetime", datetime)
    assert await show() == der(renewed.cert)


async def test_a_server_warns_without_waiting_for_a_connection(rig, caplog):
    await rig.start(stall_s=0.1)
    rig.credentials.key.write_text("damaged")
    await until(lambda: "is not an unencrypted PEM key" in caplog.text)


def test_files_that_change_while_they_are_checked_are_not_used(authority, tmp_path, monkeypatch):
    volume = SecretVolume(tmp_path / "volume", authority.credentials("drafter", "https://a"))
    before = volume.credentials.client_context()
    volume.update(pair=authority.credentials("drafter", "https://a"))
    make, other = Credentials._context, authority.credentials("router")

    def swap_first(credentials, side):
        volume.update(pair=other)
        return make(credentials, side)

    monkeypatch.setattr(Credentials, "_context", swap_first)
    assert volume.credentials.client_context() is before


async def test_a_public_certificate_may_share_a_file_with_its_key(authority, tmp_path):
    issued, both = authority.credentials("router", "https://127.0.0.1"), tmp_path / "both.pem"
    both.write_bytes(issued.cert.read_bytes())
    with pytest.raises(SdcpError, match=r"both\.pem is not an unencrypted PEM key"):
        public_context(both, None)
    both.write_bytes(issued.key.read_bytes() + issued.cert.read_bytes())
    listener, context = listen("127.0.0.1", 0), public_context(both, None)
    async with await asyncio.start_server(lambda _, w: w.close(), sock=listener, ssl=context):
        trust = ssl.create_default_context(cafile=authority.ca)
        assert await shown(*listener.getsockname(), trust) == der(issued.cert)
