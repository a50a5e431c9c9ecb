"""Who may talk to whom (5.1)."""

import ssl

import httpx
import pytest

from sdcp.transport.base import Identity, Unreachable
from sdcp.transport.tls.pki import issue
from tests.support.h2_peers import raw_server, stock_context
from tests.support.pki import Authority


async def status_for(rig, context):
    try:
        async with rig.raw(context) as peer:
            peer.begin("/echo")
            return await peer.status()
    except OSError:
        return None


def flawed_context(flaw, authority, credentials, reissue, side):
    if flaw == "foreign":
        credentials = Authority(authority.folder / "foreign").credentials(*credentials.identity)
    if flaw == "expired":
        reissue(credentials, expired=True)
    alpn = "http/1.1" if flaw == "http1" else "h2"
    context = stock_context(authority.ca, None if flaw == "anonymous" else credentials, alpn, side)
    if flaw == "tls12":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    return context


@pytest.mark.parametrize("flaw", [None, "tls12", "http1", "anonymous", "foreign", "expired"])
async def test_the_server_serves_only_a_flawless_client(rig, authority, reissue, flaw):
    await rig.start()
    credentials = authority.credentials("drafter")
    context = flawed_context(flaw, authority, credentials, reissue, ssl.PROTOCOL_TLS_CLIENT)
    assert await status_for(rig, context) == (None if flaw else 200)
    assert len(rig.requests) == (0 if flaw else 1)


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ("tls12", "cannot connect"),
        ("http1", "does not offer HTTP/2"),
        ("foreign", "not trusted"),
        ("expired", "has expired"),
    ],
)
async def test_the_client_refuses_a_flawed_server(rig, authority, reissue, flaw, cause):
    listener, rig.uri, credentials = authority.endpoint("verifier")
    context = flawed_context(flaw, authority, credentials, reissue, ssl.PROTOCOL_TLS_SERVER)
    async with raw_server(listener, context):
        with pytest.raises(Unreachable, match=cause):
            await rig.post()


async def test_a_client_that_the_server_distrusts_is_told_so(rig, tmp_path):
    rig.authority = Authority(tmp_path / "foreign")
    await rig.start()
    rig.router.ca.write_bytes(rig.router.ca.read_bytes() + rig.authority.ca.read_bytes())
    with pytest.raises(Unreachable, match=r"not trust .*router"):
        await rig.post()


async def test_nothing_is_sent_to_a_server_of_another_role_or_uri(rig):
    await rig.start("/pool")
    with pytest.raises(Unreachable, match=r"expected a cache.* the verifier"):
        await rig.post(role="cache")
    for uri in (rig.uri + "s", rig.uri.replace("127.0.0.1", "localhost")):
        with pytest.raises(Unreachable, match=f"that of the verifier {rig.uri}$"):
            await rig.client.request("GET", f"{uri}/echo", role="verifier", timeout_s=20)
    assert not rig.requests


@pytest.mark.parametrize(
    "uris",
    [
        ["https://host"],
        ["urn:sdcp:role:router"],
        ["urn:sdcp:role:admin", "https://host"],
        ["urn:sdcp:role:router", "urn:sdcp:role:cache", "https://host"],
        ["urn:sdcp:role:router", "https://host", "https://other"],
    ],
)
async def test_a_certificate_without_one_role_and_one_uri_gets_403(rig, authority, reissue, uris):
    await rig.start()
    credentials = reissue(authority.credentials("router"), uris)
    assert await status_for(rig, stock_context(authority.ca, credentials)) == 403
    assert not rig.requests


async def test_a_stock_client_is_served(rig):
    await rig.start("/pool", body_bytes=1 << 20)
    context = stock_context(rig.authority.ca, rig.router)
    async with httpx.AsyncClient(http2=True, verify=context, trust_env=False, timeout=20) as stock:
        body = bytes(range(256)) * 4096
        assert (await stock.put(f"{rig.uri}/echo", content=body)).content == body
        assert (await stock.put(f"{rig.uri}/echo", content=body * 20)).status_code == 413
        assert (await stock.head(f"{rig.uri}/large")).content == b""
        assert (await stock.get(f"{rig.uri}s/echo")).status_code == 404
        assert (await stock.get(f"{rig.uri}/a%2F..%2Fb")).status_code == 400
    assert [request.peer for request in rig.requests] == [rig.router.identity] * 2


async def test_both_ends_move_to_a_new_authority_without_a_restart(rig, tmp_path):
    await rig.start()
    await rig.post()
    new = Authority(tmp_path / "new")
    rig.authority.ca.write_bytes(new.ca.read_bytes())
    for credentials in (rig.router, rig.credentials):
        issue(new.folder, *credentials.identity, credentials.cert.with_suffix(""))
    assert (await rig.post(lane="new")).status == 200
    stranger = new.credentials("drafter", "https://new")
    assert await status_for(rig, stock_context(new.ca, stranger)) == 200
    assert rig.requests[-1].peer == Identity("drafter", "https://new")
