"""One table of expectations, checked on the sockets, through a forwarding daemon and over HTTP."""

import pytest

from sdcp.cache.base import Denied
from tests.support.cache import append, commit, fence

ROLES = ("router", "verifier", "drafter")
WRITTEN = {"by-router": "router", "by-verifier": "verifier", "by-drafter": "drafter"}
WRITTEN |= {"tokens-0": "router", "target_kv-0": "verifier"}

# Initials of the roles that are allowed. Of `by-drafter`, only the drafter that wrote it.
TABLE = {
    ("create", "log"): "r",
    ("read", "log"): "rv",
    ("fence", "log"): "r",
    ("commit", "log"): "v",
    ("delete", "log"): "r",
    ("delete", ""): "r",
    ("put", "new"): "rvd",
    ("put", "tokens-1"): "r",
    ("put", "prompt"): "r",
    ("put", "prompt_kv"): "v",
    ("put", "target_kv/1"): "v",
    ("put", "by-router"): "r",
    ("put", "by-drafter"): "d",
    ("get", "tokens-0"): "rvd",
    ("get", "by-router"): "rvd",
    ("get", "by-drafter"): "rvd",
    ("get", "by-verifier"): "rv",
    ("get", "target_kv-0"): "rv",
    ("delete", "tokens-0"): "r",
    ("delete", "by-router"): "r",
    ("delete", "by-verifier"): "rv",
    ("delete", "by-drafter"): "rd",
}


async def prepare(home, action, name, drafter=None):
    await home.router.delete(home.ref(""))
    if name == "by-drafter" and drafter is not None:
        await drafter(home.ref(name), b"data", 0)
    elif name in WRITTEN:
        await getattr(home, WRITTEN[name]).put(home.ref(name), b"data", 0)
    if name == "log" and action != "create":
        return await home.router.create_log(home.ref("log"))
    return None


async def allowed_on_socket(cache, action, ref, etag):
    calls = {
        "create": lambda: cache.create_log(ref),
        "read": lambda: cache.read_log(ref),
        "fence": lambda: append(cache, ref, fence(2), etag),
        "commit": lambda: append(cache, ref, commit(1), etag),
        "delete": lambda: cache.delete(ref),
        "put": lambda: cache.put(ref, b"data", 0),
        "get": lambda: cache.get(ref),
    }
    try:
        await calls[action]()
    except Denied:
        return False
    return True


async def test_9_permissions_on_the_sockets(home, near):
    for (action, name), expected in TABLE.items():
        allowed = ""
        for role in ROLES:
            etag = await prepare(home, action, name, near.drafter.put)
            if await allowed_on_socket(getattr(near, role), action, home.ref(name), etag):
                allowed += role[0]
        assert allowed == expected, (action, name)


async def test_9_permissions_over_http_whatever_role_a_header_claims(home):
    async def put(ref, data, _lease_ms):
        await home.request("drafter", "PUT", ref, data, {})

    for (action, name), expected in TABLE.items():
        for role in ROLES:
            etag = await prepare(home, action, name, put)
            method, body, headers = {
                "create": ("PUT", b"", {"if_none_match": "*"}),
                "read": ("GET", b"", {}),
                "fence": ("POST", fence(2), {"if_match": etag}),
                "commit": ("POST", commit(1), {"if_match": etag}),
                "delete": ("DELETE", b"", {}),
                "put": ("PUT", b"data", {}),
                "get": ("GET", b"", {}),
            }[action]
            response = await home.http(role, method, name, body, sdcp_role="cache", **headers)
            statuses = (200, 201, 204) if role[0] in expected else (403,)
            assert response.status in statuses, (role, action, name)


async def test_9_what_is_denied_is_not_forwarded(home, away):
    for (action, name), expected in TABLE.items():
        if "d" not in expected and not name.startswith("by-"):
            assert not await allowed_on_socket(away.drafter, action, home.ref(name), '"x"')
    assert not await allowed_on_socket(away.verifier, "fence", home.ref("log"), '"x"')
    assert home.requests == []


async def test_9_the_log_is_not_an_object(home, near):
    await home.router.create_log(home.ref("log"))
    for role in ROLES:
        for action in ("put", "get"):
            assert not await allowed_on_socket(getattr(near, role), action, home.ref("log"), None)
    assert near.files() == []


async def test_9_a_copy_fetched_for_a_verifier_is_not_shown_to_a_drafter(home, away):
    await home.verifier.put(home.ref("state"), b"kv", 0)
    assert await away.verifier.get(home.ref("state")) == b"kv"
    with pytest.raises(Denied):
        await away.drafter.get(home.ref("state"))


async def test_a_cache_that_names_no_role_may_forward_for_any(home):
    etag = (await home.http("cache", "PUT", "log", if_none_match="*")).headers["etag"]
    assert (
        await home.http("cache", "PUT", "log", commit(1) + fence(2), if_match=etag)
    ).status == 204
    assert (await home.http("cache", "PUT", "tokens", b"\x80")).status == 201
    assert await home.drafter.get(home.ref("tokens")) == b"\x80"


async def test_a_cache_that_is_not_trusted_acts_as_a_drafter_whatever_it_claims(new_host, home):
    away, rogue = [await new_host(name, peers=(home.uri,)) for name in ("away", "rogue")]
    await home.restart(trusted_caches=(away.uri + "/",))
    home.router, home.verifier, home.drafter = [await home.connect(role) for role in ROLES]
    for (action, name), expected in TABLE.items():
        for host, role in ((away, "verifier"), (rogue, "verifier"), (rogue, "router")):
            etag = await prepare(home, action, name, rogue.verifier.put)
            allowed = await allowed_on_socket(getattr(host, role), action, home.ref(name), etag)
            acting = role if host is away else "drafter"
            assert allowed == (acting[0] in expected), (role, action, name)
    assert (await home.http("cache", "PUT", "tokens", b"\x80")).status == 403


async def test_a_drafter_cannot_touch_another_drafters_object(new_host, home, away):
    rogue = await new_host("rogue", peers=(home.uri,))
    await home.restart(trusted_caches=(away.uri,))
    owner, others = await home.connect("drafter"), [await home.connect("drafter")]
    await owner.put(ref := home.ref("q-1"), b"data", 60_000)
    for other in (*others, away.drafter, rogue.drafter, rogue.router):
        for action in ("get", "put", "delete"):
            assert not await allowed_on_socket(other, action, ref, None), action
    for method, body in (("GET", b""), ("PUT", b"data"), ("DELETE", b"")):
        assert (await home.http("drafter", method, "q-1", body)).status == 403
    assert await owner.get(ref) == await away.verifier.get(ref) == b"data"


async def test_drafters_of_trusted_hosts_share_kv_but_delete_only_their_own(home):
    other, ref = await home.connect("drafter"), f"{home.uri}/scopes/s/draft_kv-1"
    await home.drafter.put(ref, b"page", 0)
    await other.put(ref, b"else", 0)
    assert await other.get(ref) == b"page"
    assert not await allowed_on_socket(other, "delete", ref, None)
    assert (await home.request("drafter", "GET", ref, b"", {})).status == 403


async def test_a_drafter_still_owns_its_objects_after_reconnecting(home):
    await home.drafter.put(home.ref("q-1"), b"rows", 60_000)
    home.drafter._connection.close()
    assert await home.drafter.get(home.ref("q-1")) == b"rows"


async def test_kv_is_never_taken_from_a_peer_that_is_not_trusted(new_host, home):
    await home.verifier.put(f"{home.uri}/scopes/s/target_kv-1", b"forged", 0)
    for trusted, found in (((), False), ((home.uri,), True)):
        host = await new_host(f"trusts-{found}", peers=(home.uri,), trusted_caches=trusted)
        assert await host.verifier.present([f"{host.uri}/scopes/s/target_kv-1"]) == [found]


@pytest.mark.parametrize("trusted", [None, ()])
async def test_an_unsafe_set_up_is_warned_of_once_with_what_to_set(new_host, home, caplog, trusted):
    caplog.clear()
    host = await new_host("exposed", peers=(home.uri,), trusted_caches=trusted)
    await host.connect("drafter")
    await host.http("cache", "GET", "log")
    assert caplog.text.count("set cache.trusted_caches") == (trusted is None)
    assert caplog.text.count("a drafter uses this cache daemon") == 1
