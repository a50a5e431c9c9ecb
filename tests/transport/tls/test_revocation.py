import asyncio
from dataclasses import replace

import pytest

from sdcp.errors import SdcpError
from sdcp.transport.base import Response, Unreachable
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.server import serve
from sdcp.transport.tls.pki import revoke
from tests.support.pki import Authority


@pytest.mark.parametrize("revoked", ["client", "server"])
async def test_a_revoked_certificate_loses_its_connections_and_gets_no_more(tmp_path, revoked):
    async def handle(request):
        if request.path == "slow":
            arrived.set()
            await asyncio.Future()
        return Response(204, {})

    authority, arrived = Authority(tmp_path), asyncio.Event()
    listener, uri, own = authority.endpoint("verifier")
    ends = {"server": own, "client": authority.credentials("router")}
    # Only the other end has the list, as a thief would not.
    other = "server" if revoked == "client" else "client"
    ends[other] = replace(ends[other], crl=revoke(tmp_path, []))
    server, client = await serve(handle, ends["server"], listener), Http2Client(ends["client"])

    def call(path):
        return client.request("GET", f"{uri}/{path}", role="verifier", timeout_s=30)

    try:
        revoke(tmp_path, [authority.credentials("router").cert])
        assert (await call("quick")).status == 204
        running = asyncio.create_task(call("slow"))
        await arrived.wait()
        revoke(tmp_path, [ends[revoked].cert])
        for attempt in (running, call("quick")):
            with pytest.raises(Unreachable):
                await attempt
    finally:
        await client.close()
        await server.close()


def test_a_list_grows_and_a_bad_one_revokes_no_less(tmp_path, caplog):
    authority = Authority(tmp_path / "ours")
    crl = revoke(authority.folder, [])
    first, second, third = (replace(authority.credentials("drafter"), crl=crl) for _ in range(3))
    for each in (first, second, first):
        revoke(authority.folder, [each.cert])
    assert [each.validity().revoked for each in (first, second, third)] == [True, True, False]
    crl.write_bytes(revoke(Authority(tmp_path / "theirs").folder, []).read_bytes())
    assert "has been revoked" in first.validity().trouble()
    assert "no trusted authority has signed" in caplog.text


def test_bad_input_is_refused_with_its_cause(tmp_path):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    for cert in (theirs.credentials("router").cert, ours.ca):
        with pytest.raises(SdcpError, match="not a certificate that the authority"):
            revoke(ours.folder, [cert])
    for crl, cause in ((ours.ca, "not a PEM revocation list"), (tmp_path / "no", "cannot read")):
        with pytest.raises(SdcpError, match=cause):
            Http2Client(replace(ours.credentials("router"), crl=crl))
