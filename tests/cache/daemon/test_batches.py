import cbor2
import pytest

from sdcp.cache.base import Append, Conflict, Missing, Unavailable
from sdcp.cache.daemon import batches
from sdcp.transport.base import Response
from tests.support.cache import append, commit, fence

OFFER = {batches.HEADER: batches.OFFER, "etag": '"1"'}


@pytest.mark.parametrize(("owner", "sender"), [(True, True), (True, False), (False, True)])
async def test_appends_are_batched_only_if_both_daemons_will(new_host, owner, sender):
    home = await new_host(extensions=owner)
    away = await new_host("away", peers=(home.uri,), extensions=sender)
    refs = [home.ref("log", f"s{n}") for n in range(3)]
    appends = [Append(ref, commit(1), await away.router.create_log(ref)) for ref in refs]
    appends[1] = appends[1]._replace(etag='"old"')
    appends.append(Append(home.ref("log", "none"), commit(1), '"x"'))
    home.requests.clear()
    results = await away.verifier.append(appends)
    assert [type(result) for result in results] == [str, Conflict, str, Missing]
    assert await home.router.read_log(refs[2]) == (commit(1), results[2])
    assert len(home.requests) == (1 if owner and sender else 4)


async def test_a_peer_that_has_lost_the_resource_gets_plain_posts(home, away):
    etag = await away.router.create_log(home.ref("log"))
    await home.restart(extensions=False)
    etag = await append(away.verifier, home.ref("log"), commit(1), etag)
    await append(away.verifier, home.ref("log"), commit(1, 2), etag)
    assert [request.path for request in home.requests[1:]] == ["x_appends", *["sessions/s/log"] * 2]


@pytest.mark.parametrize("body", [b"\xff", *map(cbor2.dumps, ([], ['W/"1"'], [None], {}))])
async def test_a_strange_answer_is_not_an_acknowledgement(new_host, mock_cache, body):
    async def answer(request):
        return Response(200, OFFER, body)

    peer = await mock_cache(answer)
    host = await new_host(peers=(peer,))
    etag = await host.router.create_log(f"{peer}/sessions/s/log")
    with pytest.raises(Unavailable):
        await append(host.verifier, f"{peer}/sessions/s/log", commit(1), etag)


async def test_a_batch_is_checked_like_a_single_call(home):
    etag = await home.router.create_log(home.ref("log"))

    async def post(role, name, items, **headers):
        return await home.request(role, "POST", f"{home.uri}/{name}", cbor2.dumps(items), headers)

    items = [["sessions/s/log", fence(1), etag], ["../log", commit(1), etag]]
    response = await post("cache", "x_appends", items, **{"sdcp-role": "verifier"})
    assert [status for status, _ in cbor2.loads(response.body)] == [403, 400]
    assert (await post("verifier", "x_appends", items)).status == 404
    for name, bad in (("x_appends", [[1]]), ("x_present", [1]), ("x_present", ["x"] * 4097)):
        assert (await post("cache", name, bad)).status == 400
    assert await home.router.read_log(home.ref("log")) == (b"", etag)
