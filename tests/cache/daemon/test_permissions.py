"""One table of expectations, checked on the sockets, through a forwarding daemon and over HTTP."""

import pytest

from sdcp.cache.base import Denied
from tests.support.cache import append, commit, fence

ROLES = ("router", "verifier", "drafter")
WRITTEN = {"by-router": "router", "by-verifier": "verifier", "by-drafter": "drafter"}
WRITTEN |= {"tokens-0": "router", "target_kv-0": "verifier"}

# Initials of the roles that are allowed.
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


async def prepare(home, action, name):
    await home.router.delete(home.ref(""))
    if name in WRITTEN:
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
            etag = await prepare(home, action, name)
            if await allowed_on_socket(getattr(near, role), action, home.ref(name), etag):
                allowed += role[0]
        assert allowed == expected, (action, name)


async def test_9_permissions_over_http_whatever_role_a_header_claims(home):
    for (action, name), expected in TABLE.items():
        for role in ROLES:
            etag = await prepare(home, action, name)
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
            etag = await prepare(home, action, name)
            allowed = await allowed_on_socket(getattr(host, role), action, home.ref(name), etag)
            acting = role if host is away else "drafter"
            assert allowed == (acting[0] in expected), (role, action, name)
    assert (await home.http("cache", "PUT", "tokens", b"\x80")).status == 403
