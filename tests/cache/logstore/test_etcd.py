"""What only the etcd log store does, on three real members. test_logs.py has the rest."""

import asyncio
import base64
import json

import pytest

from sdcp.cache.base import Conflict, Denied, Missing, Unavailable
from sdcp.cache.logstore.etcd.client import Etcd
from sdcp.cache.logstore.etcd.logs import EtcdLogs
from sdcp.cache.options import CacheOptions
from sdcp.protocol import log
from tests.support.cache import append, commit, fence, until
from tests.support.hosts import add_daemon
from tests.support.rig import read
from tests.support.toy import ToyScorer

pytestmark = pytest.mark.full


@pytest.fixture
def host_options(etcd):
    return etcd.fresh_options()


async def test_killing_the_leader_loses_no_acknowledged_record(new_host, etcd):
    leader, endpoints = etcd.leader(), etcd.options["etcd_endpoints"]
    # One daemon starts on the leader, and one on a follower.
    hosts = [
        await new_host(f"h{first}", etcd_endpoints=endpoints[first:] + endpoints[:first])
        for first in (leader, (leader + 1) % 3)
    ]
    acknowledged, running = [[] for _ in range(40)], True

    async def write(number, records):
        host = hosts[number % 2]
        ref = host.ref("log", f"s{number}")
        etag = await host.router.create_log(ref)
        while running:
            record = commit(1, len(records) + 1)
            etag = await append(host.verifier, ref, record, etag)
            records.append(record)
        assert await host.router.read_log(ref) == (b"".join(records), etag)

    async with asyncio.TaskGroup() as group:
        for number, records in enumerate(acknowledged):
            group.create_task(write(number, records))
        await until(lambda: min(map(len, acknowledged)) >= 20)
        etcd.processes[leader].kill()
        before = max(map(len, acknowledged))
        await until(lambda: min(map(len, acknowledged)) >= before + 20)
        running = False


async def test_of_two_racing_fences_exactly_one_wins(new_host, home, etcd):
    endpoints = etcd.options["etcd_endpoints"][::-1]
    away = await new_host("away", peers=(home.uri,), etcd_endpoints=endpoints)
    ref = home.ref("log")
    etag = await home.router.create_log(ref)
    for epoch in range(1, 51):
        calls = [append(host.router, ref, fence(epoch), etag) for host in (home, away)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        (etag,) = [result for result in results if not isinstance(result, Conflict)]
    assert await away.router.read_log(ref) == (b"".join(map(fence, range(1, 51))), etag)
    assert home.requests == []


async def test_a_repeated_write_knows_its_own_work_from_a_rivals(home, monkeypatch):
    call = Etcd._call

    async def lose_the_first_answer(client, method, request):
        await call(client, method, request)
        return (await call(client, method, request))[0], True

    monkeypatch.setattr(Etcd, "_call", lose_the_first_answer)
    ref = home.ref("log")
    first = await home.router.create_log(ref)
    etag = await append(home.router, ref, fence(1), first)
    with pytest.raises(Unavailable):
        await append(home.router, ref, fence(1), first)
    assert await home.router.read_log(ref) == (fence(1), etag)
    assert (await home.http("router", "DELETE", "log")).status == 204


async def test_an_unlisted_uri_needs_the_operators_word(new_host, home):
    etag = await home.router.create_log(home.ref("log"))
    with pytest.raises(Denied):
        await (await new_host("strict")).verifier.read_log(home.ref("log"))
    lenient = await new_host("lenient", etcd_any_uri=True)
    assert await lenient.verifier.read_log(home.ref("log")) == (b"", etag)
    with pytest.raises(Denied):
        await lenient.verifier.get(home.ref("q"))
    assert home.requests == []


async def test_etcd_refuses_a_daemon_without_a_certificate(new_host):
    host = await new_host(etcd_cert=None, etcd_key=None, etcd_timeout_s=0.5)
    with pytest.raises(Unavailable, match="etcd at https"):
        await host.router.create_log(host.ref("log"))


def stored(etcd, prefix, revision=0):
    key, end = (base64.b64encode(f"{prefix}{last}".encode()).decode() for last in "/0")
    body = json.dumps({"key": key, "range_end": end, "revision": revision})
    return json.loads(etcd.request(0, "POST", "/v3/kv/range", body))


def keys_of_logs(answer):
    keys = (base64.b64decode(pair["key"]) for pair in answer.get("kvs", ()))
    return [key for key in keys if not key.endswith((b"/v1/sweep", b"/v1/usage", b"/v1/probe"))]


async def test_one_of_many_daemons_reads_the_logs_for_a_sweep(host_options, tmp_path, monkeypatch):
    options = CacheOptions("https://cache.invalid", tmp_path, tmp_path, **host_options)
    stores, scans, read_keys = [EtcdLogs(options) for _ in range(5)], [], Etcd.read

    async def counted(self, keys):
        scans.append(bool(keys.range_end) and b"/heads/" in keys.key)
        return await read_keys(self, keys)

    monkeypatch.setattr(Etcd, "read", counted)
    try:
        await stores[0].create("sessions/one")
        await asyncio.gather(*(store.expire(3600) for store in stores[:-1]))
        await stores[-1].expire(3600)
        assert sum(scans) == 1 and len(stores[-1]) == 1
    finally:
        await asyncio.gather(*(store.close() for store in stores))


async def test_any_daemon_expires_a_log_and_its_history(new_host, home, etcd):
    ref, prefix = home.ref("log"), home.options.etcd_prefix
    await append(home.verifier, ref, commit(1), await home.router.create_log(ref))
    await home.daemon.close()
    before = stored(etcd, prefix)
    assert len(keys_of_logs(before)) == 2
    other = await new_host("other", retention_s=0.4)
    revision = before["header"]["revision"]
    await until(lambda: "compacted" in stored(etcd, prefix, revision).get("message", ""))
    await until(lambda: not keys_of_logs(stored(etcd, prefix)))
    with pytest.raises(Missing):
        await other.router.read_log(other.ref("log"))


async def test_a_log_of_format_1_opens(home, etcd, request):
    path = request.config.rootpath / "tests/fixtures/etcd-log-v1.json"
    for key, value in json.loads(path.read_text()).items():
        key = base64.b64encode((home.options.etcd_prefix + key).encode()).decode()
        etcd.request(0, "POST", "/v3/kv/put", json.dumps({"key": key, "value": value}))
    records, etag = await home.router.read_log(home.ref("log"))
    assert records == commit(1) + fence(2)
    with pytest.raises(Conflict, match="epoch 2"):
        await append(home.verifier, home.ref("log"), commit(1, 2), etag)
    await append(home.verifier, home.ref("log"), commit(2, 2), etag)


async def test_nothing_is_released_while_the_store_is_down(rig, etcd, host_options):
    await add_daemon(rig, "host", **host_options, etcd_timeout_s=1)
    await rig.router()
    scorer = ToyScorer(delay_s=0.01)
    await rig.verifier(scorer)
    generation, tokens = await rig.generate([1, 2, 3], max_tokens=150), []

    async def collect():
        async for chunk in generation:
            tokens.extend(chunk.tokens)

    reading = asyncio.create_task(collect())
    await until(lambda: len(tokens) >= 10)
    etcd.kill()
    await asyncio.sleep(0.5)  # for what was acknowledged to arrive
    released = len(tokens)
    await asyncio.sleep(2.5)
    assert len(tokens) == released and not reading.done()
    await asyncio.to_thread(etcd.start)
    await asyncio.wait_for(reading, 60)
    assert tokens == scorer.greedy([1, 2, 3], 150)


async def test_a_session_outlives_the_daemon_that_created_its_log(rig, host_options):
    first = await add_daemon(rig, "first", **host_options)
    await rig.router()
    await add_daemon(rig, "second", peers=(first.uri,), **host_options)
    scorer = ToyScorer(delay_s=0.01)
    verifier = await rig.verifier(scorer)
    generation = await rig.generate([1, 2, 3], max_tokens=100)
    tokens = await read(generation, {10: first.kill})
    assert tokens == scorer.greedy([1, 2, 3], 100)
    records, _ = await verifier.host.cache.read_log(f"{first.uri}/sessions/{generation.id}/log")
    assert log.parse(records)[-1]["committed"] == 100
