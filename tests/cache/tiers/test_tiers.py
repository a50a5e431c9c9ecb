"""One suite for every tier below memory. A reader is a daemon whose own memory is empty."""

import asyncio
import os
import random
import time
from pathlib import Path

import pytest

from sdcp.cache.base import Denied, Missing, Unavailable
from sdcp.cache.daemon.peers import START_HEADER
from sdcp.cache.refs import parse_path
from sdcp.cache.tiers import envelope
from sdcp.cache.tiers.base import key
from sdcp.cache.tiers.disk import DiskBlobStore
from sdcp.transport.base import NotOffered
from sdcp.transport.bulk.client import BulkClient
from tests.support.cache import until

NAME = "scopes/a/target_kv-1"
DATA = random.Random(0).randbytes((2 << 20) + 17)


class StoreTier:
    def __init__(self, new_host, monkeypatch, server):
        self._new_host, self._patch, self._server = new_host, monkeypatch, server
        self._options = server.options if server else {"disk_bytes": 1 << 30}

    async def open(self, **options):
        self._options = {**self._options, **options}
        self.writer = await self._new_host("writer", **self._options)

    async def put(self, name, data=DATA):
        await self.writer.verifier.put(f"{self.writer.uri}/{name}", data, 0)
        await until(lambda: not self.stats(self.writer).queued_bytes)

    async def reader(self, **options):
        await self.writer.daemon.close()
        return await self._new_host("writer", **{**self._options, **options})

    def stats(self, host):
        return host.daemon.tier_stats()[self.name]

    def rewrite(self, name, change):
        self.write(key(parse_path(name)), change(self.contents()[key(parse_path(name))]))

    def freeze(self):
        self._server.processes[0].freeze()

    def thaw(self):
        self._server.processes[0].thaw()


class Disk(StoreTier):
    name = "disk"

    def contents(self):
        folder = self.writer.options.folder / "objects"
        return {str(p.relative_to(folder)): p.read_bytes() for p in folder.glob("v1/*/*")}

    def write(self, key, data):
        path = self.writer.options.folder / "objects" / key
        expiry = path.stat().st_mtime
        path.write_bytes(data)
        os.utime(path, (expiry, expiry))

    def freeze(self):
        self._frozen = True
        for name in ("has", "read"):
            self._patch.setattr(DiskBlobStore, name, self._stalling(getattr(DiskBlobStore, name)))

    def _stalling(self, method):
        def stall(*arguments):
            while self._frozen:
                time.sleep(0.01)
            return method(*arguments)

        return stall

    def thaw(self):
        self._frozen = False


class Redis(StoreTier):
    name = "redis"

    def contents(self):
        with self._server.client() as client:
            return {name.decode()[5:]: client.get(name) for name in client.scan_iter()}

    def write(self, key, data):
        with self._server.client() as client:
            client.set(f"sdcp/{key}", data, keepttl=True)


class S3(StoreTier):
    name = "s3"

    def contents(self):
        client = self._server.client()
        paths = [meta["path"] for meta in client.list("kv").collect()]
        return {path[3:]: bytes(client.get(path).bytes()) for path in paths}

    def keys(self):
        return self._server.client().list("kv").collect()

    def write(self, key, data):
        self._server.client().put(f"kv/{key}", data)


class Peer(StoreTier):
    async def open(self, **options):
        self.writer = await self._new_host("writer", **options)
        self.name, self._change, self._running = self.writer.uri, bytes, asyncio.Event()
        self._running.set()
        handle = self.writer.daemon.handle

        async def faulty(request):
            await self._running.wait()
            response = await handle(request)
            if response.headers.get("content-type") == envelope.MEDIA_TYPE:
                headers = dict(response.headers)
                start = bytes.fromhex(headers.pop(START_HEADER, ""))
                whole = self._change(start + bytes(response.body))
                if start:
                    headers[START_HEADER], whole = whole[: len(start)].hex(), whole[len(start) :]
                return response._replace(headers=headers, body=whole)
            return response

        self.writer.daemon.handle = faulty
        self.freeze, self.thaw = self._running.clear, self._running.set

    async def put(self, name, data=DATA):
        await self.writer.verifier.put(f"{self.writer.uri}/{name}", data, 0)

    async def reader(self, **options):
        return await self._new_host("reader", peers=(self.writer.uri,), **options)

    def rewrite(self, name, change):
        self._change = change

    def contents(self):
        return {}


class PeerWithoutBulk(Peer):
    async def open(self, **options):
        def refuse(*_):
            raise NotOffered

        self._patch.setattr(BulkClient, "download", refuse)
        await super().open(**options)


def full(name):
    return pytest.param(name, marks=pytest.mark.full)


STORES = ["disk", full("redis"), full("s3")]
stores_only = pytest.mark.parametrize("tier", STORES, indirect=True)


@pytest.fixture(params=[*STORES, "peer", "peer without bulk"])
def tier(request, new_host, monkeypatch):
    peers = {"peer": Peer, "peer without bulk": PeerWithoutBulk}
    kind = {"disk": Disk, "redis": Redis, "s3": S3, **peers}[request.param]
    server = request.getfixturevalue(request.param) if kind in (Redis, S3) else None
    return kind(new_host, monkeypatch, server)


async def test_objects_come_up_whole_and_once(tier):
    await tier.open()
    objects = {NAME: DATA, "scopes/a/prompt_kv/empty": b"", "scopes/b/target_kv-1": b"other"}
    for name, data in objects.items():
        await tier.put(name, data)
    host = await tier.reader()
    refs = [f"{host.uri}/{name}" for name in objects]
    absent = [f"{host.uri}/scopes/a/target_kv-x{n}" for n in range(200)]
    assert await host.verifier.present([*refs, absent[0]]) == [True, True, True, False]
    assert await host.verifier.present([*absent, refs[0]]) == [False] * 200 + [True]
    assert host.daemon.stats().objects == 0

    (path,) = set(await asyncio.gather(*(host.verifier.locate(refs[0]) for _ in range(8))))
    assert Path(path).is_relative_to(host.options.shm_dir)
    assert [await host.verifier.get(ref) for ref in refs] == list(objects.values())
    with pytest.raises(Missing):
        await host.verifier.locate(f"{host.uri}/scopes/c/target_kv-1")
    stats = tier.stats(host)
    assert (stats.hits, stats.misses, stats.read_bytes) == (3, 1, len(DATA) + 5)
    assert stats.mbps > 0


async def test_a_sessions_objects_stay_in_memory(tier):
    await tier.open()
    await tier.put("sessions/s/target_kv")
    host = await tier.reader()
    with pytest.raises(Missing):
        await host.verifier.locate(host.ref("target_kv"))
    assert tier.contents() == {}


async def test_the_writer_is_remembered(tier):
    await tier.open()
    await tier.put("scopes/a/unreserved")
    host = await tier.reader()
    with pytest.raises(Denied):
        await host.drafter.locate(f"{host.uri}/scopes/a/unreserved")


def forged(name, writer, keep_s=60):
    meta = envelope.Metadata(writer, time.time() + keep_s, len(DATA))
    return envelope.header(parse_path(name), meta, DATA) + DATA


DAMAGE = {
    "content": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "header": lambda data: data[:10] + bytes([data[10] ^ 1]) + data[11:],
    "short": lambda data: data[:-1],
    "long": lambda data: data + b"\0",
    "stub": lambda data: data[:5],
    "another scope's": lambda _: forged("scopes/b/target_kv-1", "verifier"),
    "a drafter's": lambda _: forged(NAME, "drafter"),
    "expired": lambda _: forged(NAME, "verifier", -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_object_is_missing_and_removed(tier, damage):
    await tier.open()
    await tier.put(NAME)
    tier.rewrite(NAME, DAMAGE[damage])
    host = await tier.reader()
    with pytest.raises(Missing):
        await host.verifier.locate(f"{host.uri}/{NAME}")
    assert (tier.stats(host).damaged, tier.stats(host).up) == (1, True)
    assert tier.contents() == {}
    assert host.files() == []


async def test_a_tier_that_hangs_is_left_alone_until_it_is_back(tier):
    await tier.open()
    await tier.put(NAME)
    host = await tier.reader(tier_timeout_s=0.2)
    ref, new = f"{host.uri}/{NAME}", f"{host.uri}/scopes/a/target_kv-2"
    tier.freeze()
    try:
        assert await host.verifier.present([ref]) == [False]
        assert not tier.stats(host).up
        for _ in range(50):
            with pytest.raises(Missing):
                await host.verifier.locate(ref)
        assert tier.stats(host).errors < 25
        await host.verifier.put(new, b"kv", 0)
        assert await host.verifier.get(new) == b"kv"
    finally:
        tier.thaw()
    async with asyncio.timeout(30):
        while not isinstance(
            data := (await asyncio.gather(host.verifier.get(ref), return_exceptions=True))[0], bytes
        ):
            await asyncio.sleep(0.05)
    assert data == DATA


async def test_promotion_does_not_lengthen_retention(tier, tmp_path):
    await tier.open(retention_s=100)
    await tier.put(NAME, b"kv")
    host = await tier.reader(retention_s=3600)
    assert await host.verifier.get(f"{host.uri}/{NAME}") == b"kv"
    response = await host.request(
        "cache", "GET", f"{host.uri}/{NAME}", b"", {"accept": envelope.MEDIA_TYPE}
    )
    meta = envelope.unpack(parse_path(NAME), [response.body], str(tmp_path / "content"), 2)
    assert meta.expires_unix_s < time.time() + 101


@stores_only
async def test_objects_go_after_the_retention(tier):
    await tier.open(retention_s=0.5)
    await tier.put(NAME, b"kv")
    assert tier.stats(tier.writer).written_bytes == envelope.HEADER_BYTES + 2
    await until(lambda: not getattr(tier, "keys", tier.contents)())


@stores_only
async def test_a_tier_keeps_to_its_budget(tier):
    await tier.open(**{f"{tier.name}_bytes": 5 << 20})
    for number in range(5):
        await tier.put(f"scopes/a/target_kv-{number}")
    await until(lambda: tier.stats(tier.writer).bytes <= 5 << 20)
    assert len(tier.contents()) == 2


@stores_only
async def test_deleting_reaches_the_tier(tier):
    await tier.open()
    names = [NAME, "scopes/b/target_kv-1", "scopes/b/target_kv-2", "scopes/c/target_kv-1"]
    for name in names:
        await tier.put(name, b"kv")
    host = await tier.reader()
    await host.verifier.delete(f"{host.uri}/{NAME}")
    await host.router.delete(f"{host.uri}/scopes/b")
    assert list(tier.contents()) == [key(parse_path(names[3]))]
    assert await host.verifier.present([f"{host.uri}/{n}" for n in names]) == [False] * 3 + [True]


@stores_only
async def test_a_tier_keeps_the_first_writers_bytes(tier):
    await tier.open()
    await tier.put(NAME, b"first")
    tier.writer = await tier.reader()
    await tier.put(NAME, b"second")
    host = await tier.reader()
    assert await host.verifier.get(f"{host.uri}/{NAME}") == b"first"


@pytest.mark.full
async def test_a_dead_server_fails_only_a_delete(new_host, redis):
    redis.kill()
    host = await new_host(**redis.options, tier_timeout_s=0.5)
    ref = f"{host.uri}/{NAME}"
    await host.verifier.put(ref, DATA, 0)
    assert await host.verifier.get(ref) == DATA
    await until(lambda: not host.daemon.tier_stats()["redis"].up)
    with pytest.raises(Unavailable, match="redis tier is down"):
        await host.router.delete(f"{host.uri}/scopes/a")
    await asyncio.to_thread(redis.start)
    await until(lambda: host.daemon.tier_stats()["redis"].up)
    await host.verifier.put(ref, DATA, 0)
    await until(lambda: host.daemon.tier_stats()["redis"].written_bytes)
