"""Objects moving between tiers, and what is peculiar to one tier."""

import errno
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from sdcp.cache import files
from sdcp.cache.base import Missing
from sdcp.cache.daemon.main import CacheOptions
from sdcp.cache.daemon.metrics import TierMetrics
from sdcp.cache.tiers.disk import DiskBlobStore
from sdcp.errors import SdcpError
from tests.support.cache import until

PAGE = 4096
FIXTURE = Path(__file__).parents[2] / "fixtures/disk-tier-v1"


def kv(host, number):
    return f"{host.uri}/scopes/a/target_kv-{number}"


def disk(host):
    return host.daemon.tier_stats()["disk"]


async def put(host, *numbers, lease_ms=0):
    for number in numbers:
        await host.verifier.put(kv(host, number), bytes([number]) * 1000, lease_ms)
        await until(lambda: not disk(host).queued_bytes)


async def test_a_disk_tier_of_format_1_opens(new_host, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "objects")
    for path in folder.glob("v1/*/*"):
        os.utime(path, (2**32, 2**32))  # git does not keep the expiry
    host = await new_host(disk_bytes=1 << 20, disk_dir=folder)
    assert await host.verifier.get(kv(host, 1)) == b"keys and values"


async def test_an_eviction_demotes_what_the_disk_has_lost(new_host):
    host = await new_host(memory_bytes=3 * PAGE, disk_bytes=2 * PAGE)
    await put(host, 0, 1, 2)
    assert disk(host).hits == 0
    await host.verifier.put(host.ref("target_kv"), b"evicts 0", 0)
    await until(lambda: not disk(host).queued_bytes)
    assert await host.verifier.get(kv(host, 0)) == bytes(1000)
    assert disk(host).hits == 1


async def test_leases_hold_against_promotion(new_host):
    host = await new_host(memory_bytes=PAGE, disk_bytes=1 << 20)
    await put(host, 0)
    await put(host, 1, lease_ms=60_000)
    with pytest.raises(Missing):
        await host.verifier.locate(kv(host, 0))
    assert await host.verifier.get(kv(host, 1)) == b"\1" * 1000
    assert len(host.files()) == 1


async def test_the_queue_is_bounded_and_outlasts_eviction(new_host, monkeypatch):
    release, write = threading.Event(), DiskBlobStore.write
    monkeypatch.setattr(DiskBlobStore, "write", lambda *call: release.wait(30) and write(*call))
    host = await new_host(memory_bytes=PAGE, disk_bytes=1 << 20, queue_bytes=2000)
    for number in range(5):
        await host.verifier.put(kv(host, number), bytes(1000), 0)
    assert disk(host).queued_bytes == 2000 and disk(host).dropped_writes >= 3
    release.set()
    await until(lambda: not disk(host).queued_bytes)
    present = await host.verifier.present([kv(host, number) for number in range(5)])
    assert present == [True, True, False, False, True]


async def test_a_full_disk_still_serves_what_it_has(new_host, monkeypatch):
    host = await new_host(memory_bytes=PAGE, disk_bytes=1 << 20)
    await put(host, 0)
    usage = shutil.disk_usage(host.options.folder)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    await put(host, 1)
    assert disk(host).dropped_writes == 1
    assert await host.verifier.get(kv(host, 0)) == bytes(1000)


async def test_a_full_tmpfs_makes_room_for_a_promotion(new_host, monkeypatch):
    host = await new_host(memory_bytes=2 * PAGE, disk_bytes=1 << 20)
    await put(host, 0, 1, 2)
    write_all = files._write_all

    def full_until_emptied(*call):
        if host.daemon.stats().objects:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_all(*call)

    monkeypatch.setattr(files, "_write_all", full_until_emptied)
    assert await host.verifier.get(kv(host, 0)) == bytes(1000)
    assert disk(host).up


async def test_peers_that_list_each_other_do_not_loop(new_host):
    one = await new_host("one", disk_bytes=1 << 20)
    two = await new_host("two", peers=(one.uri,), disk_bytes=1 << 20)
    await put(one, 0)
    await one.restart(peers=(two.uri,))
    with pytest.raises(Missing):
        await two.verifier.locate(kv(two, 1))
    assert await two.verifier.get(kv(two, 0)) == bytes(1000)
    assert two.requests == []
    await until(lambda: disk(two).written_bytes)


@pytest.mark.parametrize("options", [{"kv_peers": ()}, {"extensions": False}])
async def test_a_peer_need_not_be_asked_for_kv(new_host, home, options):
    await home.verifier.put(kv(home, 0), b"kv", 0)
    away = await new_host("away", peers=(home.uri,), **options)
    assert await away.verifier.present([kv(away, 0)]) == [False]
    assert home.requests == []


async def test_metrics_are_labelled_by_tier(new_host):
    host = await new_host(memory_bytes=PAGE, disk_bytes=1 << 20)
    await put(host, 0, 1)
    await host.verifier.get(kv(host, 0))
    registry = CollectorRegistry()
    registry.register(TierMetrics(host.daemon.tier_stats))
    for name, tier, value in (
        ("hits_total", "disk", 1),
        ("misses_total", "memory", 1),
        ("bytes", "memory", 1000),
    ):
        assert registry.get_sample_value(f"sdcp_cache_tier_{name}", {"tier": tier}) == value


async def test_a_missing_client_library_is_named(new_host, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "sdcp.cache.tiers.redis", raising=False)
    with pytest.raises(SdcpError, match="the redis extra"):
        await new_host(redis_url="redis://cache.invalid")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"redis_url": "redis://:hunter2@cache.invalid"}, "password"),
        ({"redis_url": "redis://cache.invalid?password=hunter2"}, "password"),
        ({"redis_url": "hunter2"}, "redis://"),
        ({"s3_url": "bucket"}, "s3://"),
        ({"disk_dir": Path("objects")}, "disk_bytes"),
        ({"kv_peers": ("https://other.invalid",)}, "not in peers"),
        ({"etcd_endpoints": ("http://etcd.invalid",)}, "needs https"),
        ({"etcd_cert": Path("client.crt")}, "etcd_key"),
        ({"etcd_any_uri": True}, "etcd_endpoints"),
    ],
)
def test_a_bad_option_is_named_and_no_secret_is(tmp_path, change, message):
    with pytest.raises(SdcpError, match=message) as caught:
        CacheOptions("https://cache.invalid", tmp_path, tmp_path, **change)
    assert "hunter2" not in str(caught.value)
