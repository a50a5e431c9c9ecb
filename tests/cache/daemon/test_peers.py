import asyncio
from urllib.parse import urlsplit

import pytest

from sdcp.cache.base import Append, Denied, Missing, Unavailable
from sdcp.transport.base import Response
from tests.support.cache import append, commit, until


@pytest.fixture
async def recorder(mock_cache):
    """The URI of a cache that answers everything, and the requests that it has had."""
    requests = []

    async def record(request):
        requests.append(request)
        return Response(200, {"etag": '"1"'}, b"data")

    return await mock_cache(record), requests


async def test_9_an_unlisted_cache_gets_no_request(new_host, recorder):
    uri, requests = recorder
    host = await new_host(peers=(f"{uri}/listed",))
    listed = f"{uri}/listed/sessions/s"
    for space in (
        f"{uri}/sessions/s",
        f"{uri}/listed-not/sessions/s",
        f"{uri}/listed/../sessions/s",
        f"{uri}/listed/other/s",
        f"{listed}/%2e%2e",
        f"{listed}/q?x=",
        f"{listed}/q#",
        f"{listed}/",
        f"{listed}/{'x' * 2000}",
        f"https://{urlsplit(host.uri).netloc}@{urlsplit(uri).netloc}/listed/sessions/s",
        listed.replace("https", "http"),
        "",
    ):
        for call in (
            host.verifier.get(f"{space}/q"),
            host.verifier.locate(f"{space}/q"),
            host.drafter.put(f"{space}/q", b"rows", 0),
            host.router.delete(f"{space}/q"),
            host.router.create_log(f"{space}/log"),
            host.router.read_log(f"{space}/log"),
            append(host.verifier, f"{space}/log", commit(1), '"1"'),
        ):
            with pytest.raises(Denied):
                await call
    assert requests == []
    assert await host.verifier.get(f"{listed}/q") == b"data"


async def test_9_a_redirect_is_not_followed(new_host, mock_cache, recorder):
    elsewhere, requests = recorder

    async def redirect(request):
        return Response(307, {"location": f"{elsewhere}/{request.path}"})

    peer = await mock_cache(redirect)
    host = await new_host(peers=(peer, elsewhere))
    with pytest.raises(Unavailable, match="307"):
        await host.verifier.get(f"{peer}/sessions/s/q")
    assert requests == []


async def test_appends_go_out_together_as_plain_posts(new_host, mock_cache):
    requests, all_here = [], asyncio.Barrier(50)

    async def answer_when_all_have_come(request):
        requests.append((request.method, request.headers["if-match"], request.body))
        await all_here.wait()
        return Response(204, {"etag": f'"{request.path}"'})

    peer = await mock_cache(answer_when_all_have_come)
    host = await new_host(peers=(peer,))
    paths = [f"sessions/s{n}/log" for n in range(50)]
    results = await host.verifier.append([Append(f"{peer}/{p}", commit(1), '"0"') for p in paths])
    assert results == [f'"{path}"' for path in paths]
    assert set(requests) == {("POST", '"0"', commit(1))}


async def test_a_stalled_peer_holds_up_nothing_else(new_host, mock_cache):
    requests = []

    async def stall(request):
        requests.append(request)
        await asyncio.Event().wait()

    peer = await mock_cache(stall)
    host = await new_host(peers=(peer,), peer_timeout_s=600)
    etag = await host.router.create_log(host.ref("log"))
    stalled = asyncio.create_task(host.verifier.locate(f"{peer}/sessions/s/q"))
    await asyncio.create_task(append(host.verifier, host.ref("log"), commit(1), etag))
    await until(lambda: requests)
    assert not stalled.done()

    impatient = await new_host("impatient", peers=(peer,), peer_timeout_s=0.05)
    with pytest.raises(Unavailable, match="no answer"):
        await impatient.verifier.get(f"{peer}/sessions/s/q")
    hurried = await host.connect("verifier", call_timeout_s=0.05)
    with pytest.raises(Unavailable, match="did not answer"):
        await hurried.get(f"{peer}/sessions/s/q")

    await host.daemon.close()
    with pytest.raises(Unavailable):
        await stalled


async def test_a_copy_is_fetched_once_and_checked_every_time(home, away):
    ref = home.ref("q")
    await home.drafter.put(ref, b"rows", 0)
    (path,) = set(await asyncio.gather(*(away.verifier.locate(ref) for _ in range(4))))
    assert await away.verifier.locate(ref) == path
    assert "if-none-match" in home.requests[-1].headers
    await home.drafter.delete(ref)
    with pytest.raises(Missing):
        await away.verifier.locate(ref)


async def test_an_acknowledgement_without_a_strong_tag_is_not_a_success(new_host, mock_cache):
    async def weak(request):
        return Response(204, {"etag": 'W/"1"'})

    peer = await mock_cache(weak)
    host = await new_host(peers=(peer,))
    with pytest.raises(Unavailable, match="strong"):
        await append(host.verifier, f"{peer}/sessions/s/log", commit(1), '"0"')
