import json

import pytest

from tests.support.cache import commit, fence


async def test_object_forms(home):
    async def status(*args, **headers):
        return (await home.http("drafter", *args, **headers)).status

    assert await status("GET", "q") == 404
    assert await status("PUT", "q", b"rows", if_match="*") == 412
    created = await home.http("drafter", "PUT", "q", b"rows", if_none_match="*")
    etag = created.headers["etag"]
    assert (created.status, etag[0]) == (201, '"')
    read = await home.http("verifier", "GET", "q")
    assert (read.body, read.headers["etag"]) == (b"rows", etag)
    assert await status("GET", "q", if_none_match=f'"other", W/{etag}') == 304
    assert await status("PUT", "q", b"rows") == 204
    assert await status("PUT", "q", b"rows", if_none_match="*") == 412
    assert await status("PUT", "q", b"other", if_match=etag) == 409
    assert await status("PUT", "q", b"rows", sdcp_lease_ms="-1") == 400
    assert await status("DELETE", "q", if_match=f"W/{etag}") == 412
    assert await status("DELETE", "q", if_match=etag) == 204
    assert await status("DELETE", "q") == 404
    assert (await home.http("drafter", "PUT", "q", b"rows")).headers["etag"] != etag


async def test_6_8_log_forms(home):
    async def status(role, method, body=b"", **headers):
        return (await home.http(role, method, "log", body, **headers)).status

    assert await status("verifier", "POST", commit(1), if_match='"x"') == 404
    assert await status("verifier", "PUT", commit(1), if_match='"x"') == 412
    assert await status("router", "PUT") == 428
    assert await status("router", "PUT", fence(1), if_none_match="*") == 400
    empty = (await home.http("router", "PUT", "log", if_none_match="*")).headers["etag"]
    assert await status("router", "PUT", if_none_match="*") == 412
    assert await status("verifier", "POST", commit(1)) == 428
    assert await status("verifier", "POST", commit(1), if_match="*") == 428
    posted = await home.http("verifier", "POST", "log", commit(1), if_match=f'"x", {empty}')
    etag = posted.headers["etag"]
    assert await status("verifier", "POST", commit(1, 2), if_match=empty) == 412

    longer = commit(1) + commit(1, 2) + commit(1, 3)
    assert await status("verifier", "PUT", longer, if_match=empty) == 412
    for rewritten in (b"", commit(1, 2), commit(2) + commit(2, 2)):
        assert await status("verifier", "PUT", rewritten, if_match=etag) == 409
    assert await status("verifier", "PUT", longer[:-1], if_match=etag) == 400
    assert await status("verifier", "PUT", longer + fence(2), if_match=etag) == 403
    assert await status("verifier", "PUT", commit(1), if_match=etag) == 204
    etag = (await home.http("verifier", "PUT", "log", longer, if_match=etag)).headers["etag"]

    assert await status("router", "PUT", longer + fence(3) + fence(2), if_match=etag) == 409
    etag = (await home.http("router", "POST", "log", fence(2), if_match=etag)).headers["etag"]
    assert await status("verifier", "POST", commit(1, 4), if_match=etag) == 409
    read = await home.http("router", "GET", "log")
    assert (read.body, read.headers["etag"]) == (longer + fence(2), etag)
    assert read.headers["content-type"] == "application/cbor-seq"
    assert await status("router", "DELETE", if_match=empty) == 412
    assert await status("router", "DELETE", if_match=etag) == 204
    assert await status("router", "GET") == 404


@pytest.mark.parametrize(
    ("method", "name", "status"),
    [("POST", "q", 405), ("GET", "", 405), ("GET", "%6cog", 404), ("GET", "q?x=1", 400)],
)
async def test_7_a_refusal_is_a_problem_document(home, method, name, status):
    response = await home.http("router", method, name)
    assert response.headers["content-type"] == "application/problem+json"
    assert response.status == json.loads(response.body)["status"] == status
    assert ("allow" in response.headers) == (status == 405)
