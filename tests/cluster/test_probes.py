import httpx
from prometheus_client import CollectorRegistry

from sdcp.cache.base import Unavailable
from sdcp.cluster import plain
from sdcp.cluster.roles import live, ready
from sdcp.service import status
from sdcp.transport.h2.server import listen
from tests.support.cache import until
from tests.support.toy import ToyScorer


async def test_readiness_follows_reports_and_draining(rig):
    router = await rig.router()
    drafter = await rig.drafter("suffix", ttl_ms=1500)
    assert await ready(router.role) == "no verifier reports to this router"
    verifier = await rig.verifier(ToyScorer())
    await until(lambda: verifier.role.reporter.heard and drafter.role.reporter.heard)
    for node in rig.nodes:
        assert await ready(node.role) is None

    await verifier.role.drain()
    assert await ready(verifier.role) == "it is draining"
    await router.kill()
    await until(lambda: not drafter.role.reporter.heard)
    assert await ready(drafter.role) == "no router has heard it"
    await rig.cache.role.drain()
    assert await ready(rig.cache.role) == "it is draining"
    for node in (verifier, drafter, rig.cache):
        assert await live(node.role) is None


async def test_a_daemon_without_its_log_store_is_live_but_not_ready(rig, monkeypatch):
    async def probe():
        raise Unavailable("no member answers")

    daemon = rig.cache.role
    monkeypatch.setattr(daemon._service.logs.store, "probe", probe)
    await until(lambda: daemon.health.trouble)
    assert (await live(daemon), await ready(daemon)) == (None, "no member answers")


async def test_a_stuck_engine_is_not_live(rig, monkeypatch):
    verifier = (await rig.verifier(ToyScorer())).role
    monkeypatch.setattr(status, "_STUCK_S", -1)
    assert await ready(verifier) is None
    with verifier.reporter._load.busy():
        assert "stuck" in await live(verifier)
        assert "stuck" in await ready(verifier)


async def test_a_probe_answers_with_its_cause():
    async def well():
        return None

    async def unwell():
        return "a cause"

    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            plain.metrics(CollectorRegistry(), {"/live": well, "/ready": unwell}, listener),
            httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as http,
        ):
            replies = [await http.get(path) for path in ("/ready", "/live", "/other")]
    assert [reply.status_code for reply in replies] == [503, 200, 404]
    assert replies[0].text == "a cause\n"
