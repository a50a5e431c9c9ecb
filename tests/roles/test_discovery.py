"""Pools whose hosts are in no list: patterns admit them, and DNS says where they are."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from sdcp.cache.client import GrpcCache
from sdcp.cache.daemon.main import CacheDaemon, CacheOptions
from sdcp.protocol.codes import Rule
from sdcp.router.registry import Peer
from sdcp.service.status import Reporting
from sdcp.transport.discovery import Discovery
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.server import serve
from tests.support import rig as rigs
from tests.support.cache import until
from tests.support.names import DOMAIN, named_endpoint, serving_names
from tests.support.toy import ToyScorer


@pytest.fixture
async def names(monkeypatch):
    async with serving_names(monkeypatch) as server:
        yield server


@pytest.fixture
def name_next(rig, monkeypatch):
    """Gives the rig's next instance of a role a name in the pool. Returns the pattern."""

    def name(role, label):
        endpoint, pattern = named_endpoint(rig.authority, role, label)
        ready, usual = {role: endpoint}, rig.authority.endpoint
        monkeypatch.setattr(
            rig.authority, "endpoint", lambda role, *more: ready.pop(role, 0) or usual(role, *more)
        )
        return pattern

    return name


async def asked_again(names):
    before = names.questions
    await until(lambda: names.questions > before + 2)


async def test_a_roster_follows_dns_and_outlasts_its_failure(names, caplog):
    pool = Discovery(["https://fixed.invalid", f"https://a-*.{DOMAIN}:7"])
    following = asyncio.create_task(pool.follow())
    await asked_again(names)
    assert pool.members == ["https://fixed.invalid"]
    assert caplog.text.count("cannot find the hosts of") == 1

    names.hosts = [f"A-0.{DOMAIN}", f"b-0.{DOMAIN}", "a-1.other.invalid", f"a-2.x.{DOMAIN}"]
    await until(lambda: pool.members[1:] == [f"https://a-0.{DOMAIN}:7"])
    names.hosts, names.failing = [f"a-3.{DOMAIN}"], True
    await asked_again(names)
    assert pool.members[1:] == [f"https://a-0.{DOMAIN}:7"]
    names.failing = False
    await until(lambda: pool.members[1:] == [f"https://a-3.{DOMAIN}:7"])
    following.cancel()


async def test_a_router_is_told_from_when_dns_has_it_until_it_is_gone(
    rig, names, name_next, monkeypatch
):
    pattern = name_next("router", "r0")
    router = await rig.router()
    rig.routers.clear()
    monkeypatch.setattr(rigs, "Reporting", lambda _, ttl_ms: Reporting((pattern,), ttl_ms))
    reporter = (await rig.verifier(ToyScorer(), ttl_ms=1500)).role.reporter
    await asked_again(names)
    assert not reporter.heard and not router.traffic

    names.hosts = [f"r0.{DOMAIN}"]
    await until(lambda: reporter.heard)
    assert len(await rig.tokens([1, 2], max_tokens=4)) == 4

    names.hosts = [f"gone.{DOMAIN}"]
    await asked_again(names)
    reports = len(rigs.sent(router, "PUT", "status"))
    await until(lambda: len(rigs.sent(router, "PUT", "status")) > reports + 1)
    await router.kill()
    await until(lambda: router.uri not in reporter._routers)
    assert not reporter.heard


@pytest.mark.parametrize("excepted", [False, True])
async def test_a_pattern_trusts_a_pool_of_drafters(rig, names, name_next, excepted):
    pattern = name_next("drafter", "d0")
    own = [Peer(pattern.replace("*", "d0"))] if excepted else []
    await rig.router(peers=(Peer(pattern, trusted=True), *own))
    await rig.verifier(ToyScorer(), trusted_drafters=(pattern,))
    drafter = await rig.drafter(ToyScorer(), trusted=False)
    generation = await rig.generate([1, 2], max_tokens=30, sampling={"temperature_milli": 1000})
    await rigs.read(generation)
    [assignment] = rigs.sent(drafter, "POST", "assignments")
    assert (assignment["contract"]["rule"] == Rule.SPECULATIVE) != excepted


async def test_a_daemon_asks_its_pool_for_kv(rig, names, tmp_path):
    async def start(label, **options):
        (listener, uri, credentials), pattern = named_endpoint(rig.authority, "cache", label)
        client, folder = Http2Client(credentials), tmp_path / label
        stack.push_async_callback(client.close)
        daemon = await CacheDaemon.start(CacheOptions(uri, folder, folder, **options), client)
        stack.push_async_callback(daemon.close)
        stack.push_async_callback((await serve(daemon.handle, credentials, listener)).close)
        cache = await GrpcCache.connect(folder, "verifier")
        stack.push_async_callback(cache.close)
        return daemon, cache, pattern

    async with AsyncExitStack() as stack:
        _, home, pattern = await start("home")
        daemon, away, _ = await start("away", peers=(pattern,))
        await home.put(f"{home.uri}/scopes/s/target_kv-0", b"page", 60_000)
        page = f"{away.uri}/scopes/s/target_kv-0"
        assert await away.present([page]) == [False]

        names.hosts = [f"home.{DOMAIN}"]
        await until(lambda: home.uri in daemon.tier_stats())
        assert await away.get(page) == b"page"
        names.hosts = [f"next.{DOMAIN}"]
        await until(lambda: home.uri not in daemon.tier_stats())
