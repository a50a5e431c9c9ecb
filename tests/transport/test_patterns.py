import pytest

from sdcp.cache.base import Denied
from sdcp.cache.refs import Ref, Resolver
from sdcp.config.load import load
from sdcp.errors import SdcpError
from sdcp.transport.patterns import UriSet, canonical

POOL = "https://big-*.pool.example:7000/mlc"


@pytest.mark.parametrize(
    ("uri", "matches"),
    [
        ("https://big-0.pool.example:7000/mlc", True),
        ("https://big-a-12.pool.example:7000/mlc", True),
        ("https://big-.pool.example:7000/mlc", False),
        ("https://small-0.pool.example:7000/mlc", False),
        ("https://big-0.other.pool.example:7000/mlc", False),
        ("https://big-0.pool.example.org:7000/mlc", False),
        ("https://big-0.pool.example:7001/mlc", False),
        ("https://big-0.pool.example:7000", False),
        ("https://big-0.pool.example:7000/mlc/below", False),
        ("https://big-0/x.pool.example:7000/mlc", False),
        ("https://big-0:1/x.pool.example:7000/mlc", False),
        ("https://big-0@x.pool.example:7000/mlc", False),
    ],
)
def test_a_star_stands_for_the_end_of_one_label(uri, matches):
    assert (uri in UriSet([POOL])) == matches


def test_a_pattern_has_one_spelling():
    assert canonical("HTTPS://Big-*.Pool.Example:443/") == "https://big-*.pool.example"
    assert canonical("https://host/a*b") == "https://host/a*b"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("https://*", "is not like"),
        ("https://a.*.example", "is not like"),
        ("https://*a.example", "is not like"),
        ("https://*.*.example", "is not like"),
        ("https://a.example:*", "is not like"),
        ("https://*.0.0.1", "in an IP address"),
        ("https://*.example:99999", r"\*.example:99999' has a port outside"),
    ],
)
def test_a_bad_pattern_is_refused(entry, cause):
    with pytest.raises(SdcpError, match=f"node.routers: .*{cause}"):
        load(environ={"SDCP_NODE_ROUTERS": entry})


@pytest.mark.parametrize(
    ("asked", "allowed"),
    [
        ("https://big-0.pool.example:7000/mlc", True),
        ("https://big-a*.pool.example:7000/mlc", True),
        ("https://*.pool.example:7000/mlc", False),
        ("https://big-*.other.example:7000/mlc", False),
    ],
)
def test_kv_peers_lie_within_peers(asked, allowed):
    environ = {"SDCP_CACHE_PEERS": POOL, "SDCP_CACHE_KV_PEERS": asked}
    if allowed:
        assert load(environ=environ).cache.kv_peers == (asked,)
    else:
        with pytest.raises(SdcpError, match="not in peers"):
            load(environ=environ)


def test_a_reference_may_name_any_cache_of_a_pool():
    own, other = POOL.replace("*", "0"), POOL.replace("*", "1")
    resolve = Resolver(own, [POOL]).resolve
    assert resolve(f"{own}/sessions/s/q") == Ref("", "sessions/s", "q")
    assert resolve(f"{other}/sessions/s/q") == Ref(other, "sessions/s", "q")
    for stranger in (POOL, POOL.replace("*", "1.evil"), other.replace("7000", "22")):
        with pytest.raises(Denied):
            resolve(f"{stranger}/sessions/s/q")
