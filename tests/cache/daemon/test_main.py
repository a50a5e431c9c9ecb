import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest

from sdcp.cache.base import Conflict, Missing, Unavailable
from sdcp.cache.client import GrpcCache
from sdcp.cache.daemon import grpc as daemon_grpc
from sdcp.cache.daemon.main import CacheDaemon, CacheOptions
from sdcp.config.settings import CacheSettings, Settings
from sdcp.errors import SdcpError
from tests.support.cache import append, commit, fence, until

URI = "https://cache.invalid"  # only a name: these daemons have no peers and no HTTP server
PRELUDE = f"""
import asyncio, subprocess, sys, uvloop
from pathlib import Path
from sdcp.cache.base import Unavailable
from sdcp.cache.client import GrpcCache
from sdcp.cache.daemon.main import CacheDaemon, CacheOptions
folder, shm_dir = map(Path, sys.argv[1:])
options = CacheOptions("{URI}", folder, folder, shm_dir)
"""
SERVE = """
async def main():
    daemon = await CacheDaemon.start(options, None)
    await asyncio.to_thread(sys.stdin.read)
    await daemon.close()
"""


def python(script, *folders):
    return [sys.executable, "-c", f"{PRELUDE}{script}\nuvloop.run(main())", *map(str, folders)]


async def test_6_8_acknowledged_records_survive_sigkill(tmp_path, shm_dir, stack):
    def spawn():
        command = python(SERVE, tmp_path, shm_dir)
        return stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))

    async def commit_until_the_end(ref):
        etag = await append(router, ref, fence(2), await router.create_log(ref))
        acknowledged[ref] = [fence(2)]
        with pytest.raises(Unavailable):
            while True:
                record = commit(2, len(acknowledged[ref]))
                etag = await append(verifier, ref, record, etag)
                acknowledged[ref].append(record)

    process, acknowledged = spawn(), {}
    router = await GrpcCache.connect(tmp_path, "router")
    verifier = await GrpcCache.connect(tmp_path, "verifier")
    stack.push_async_callback(router.close)
    stack.push_async_callback(verifier.close)
    await router.put(f"{URI}/sessions/s/tokens", b"\x80", 600_000)
    writers = asyncio.gather(*(commit_until_the_end(f"{URI}/sessions/{n}/log") for n in range(8)))
    await until(lambda: len(acknowledged) == 8 and sum(map(len, acknowledged.values())) > 200)
    process.kill()
    process.wait()
    await writers
    (left_behind,) = shm_dir.iterdir()

    spawn()
    await (await GrpcCache.connect(tmp_path, "drafter")).close()
    assert not left_behind.exists()
    with pytest.raises(Missing):
        await router.get(f"{URI}/sessions/s/tokens")
    for ref, records in acknowledged.items():
        log = await verifier.read_log(ref)
        assert log.records in (b"".join(records), b"".join(records) + commit(2, len(records)))
        with pytest.raises(Conflict):
            await append(verifier, ref, commit(1), log.etag)
        await append(router, ref, fence(3), log.etag)


async def test_6_8_a_log_and_its_tag_outlast_pressure_and_a_restart(new_host):
    host = await new_host(memory_bytes=4096)
    ref = host.ref("log")
    etag = await append(host.verifier, ref, commit(1), await host.router.create_log(ref))
    for number in range(3):
        await host.drafter.put(host.ref(f"q{number}"), bytes(4096), 0)
    await host.daemon.close()
    assert list(host.options.shm_dir.iterdir()) == []
    assert list(host.options.socket_dir.glob("*.sock")) == []
    with pytest.raises(Unavailable):
        await host.verifier.read_log(ref)
    await host.start()
    assert await host.verifier.read_log(ref) == (commit(1), etag)
    await host.drafter.put(host.ref("q"), b"rows", 0)


async def test_a_second_daemon_leaves_a_live_one_alone(home, tmp_path):
    await home.drafter.put(home.ref("q"), b"rows", 0)
    other = replace(home.options, folder=tmp_path / "other", socket_dir=tmp_path / "other")
    for shared in ({"folder": home.options.folder}, {"socket_dir": home.options.socket_dir}):
        with pytest.raises(SdcpError, match="another cache daemon"):
            await CacheDaemon.start(replace(other, **shared), None)
    await (await CacheDaemon.start(other, None)).close()
    assert await (await home.connect("verifier")).get(home.ref("q")) == b"rows"


@pytest.mark.parametrize("name", ["x" * 150, "a b%41?#é"])
async def test_sockets_are_private_in_any_folder(name, shm_dir, stack):
    folder = shm_dir / name
    waiting = asyncio.create_task(GrpcCache.connect(folder, "router"))
    await asyncio.sleep(0.01)
    daemon = await CacheDaemon.start(CacheOptions(URI, folder, folder, shm_dir), None)
    stack.push_async_callback(daemon.close)
    router = await waiting
    stack.push_async_callback(router.close)
    await router.create_log(f"{URI}/sessions/s/log")
    assert [path.stat().st_mode & 0o777 for path in folder.glob("*.sock")] == [0o600] * 3
    assert folder.stat().st_mode & 0o777 == 0o700


async def test_connect_names_the_socket_that_it_waited_for(tmp_path):
    with pytest.raises(Unavailable, match=r"router\.sock"):
        await GrpcCache.connect(tmp_path, "router", timeout_s=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peers": ("http://cache.invalid",)}, "https"),
        ({"memory_bytes": 0}, "memory_bytes"),
        ({"retention_s": 0}, "retention_s"),
    ],
)
def test_a_bad_option_is_named(change, message):
    with pytest.raises(SdcpError, match=message):
        Settings(cache=CacheSettings(**change))


def test_nothing_reaches_stderr_and_torch_stays_out(tmp_path, shm_dir):
    script = """
async def main():
    for daemon_first in (True, False):
        daemon = await CacheDaemon.start(options, None)
        cache = await GrpcCache.connect(folder, "router")
        await cache.put(cache.uri + "/sessions/s/tokens", b"x", 0)
        subprocess.run([sys.executable, "-c", ""], check=True)
        await (await asyncio.create_subprocess_exec(sys.executable, "-c", "")).wait()
        reads = [cache.get(cache.uri + "/sessions/s/tokens") for _ in range(50)]
        busy = asyncio.gather(*reads, return_exceptions=True)
        await asyncio.sleep(0)
        for part in (daemon, cache) if daemon_first else (cache, daemon):
            await part.close()
        await busy
    assert "torch" not in sys.modules
"""
    done = subprocess.run(python(script, tmp_path, shm_dir), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.full
def test_a_full_tmpfs_is_unavailable(tmp_path):
    script = """
async def main():
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5m", "tmpfs", shm_dir], check=True)
    daemon = await CacheDaemon.start(options, None)
    cache = await GrpcCache.connect(folder, "drafter")
    for number, lease_ms in enumerate([0, 0, 0, 600_000, 600_000, 600_000]):
        try:
            await cache.put(f"{cache.uri}/sessions/s/q{number}", bytes(2 << 20), lease_ms)
        except Unavailable:
            print(number, daemon.stats().leases)
    await cache.close()
    await daemon.close()
"""
    (tmp_path / "shm").mkdir()
    command = ["unshare", "--mount", *python(script, tmp_path, tmp_path / "shm")]
    assert subprocess.check_output(command, text=True) == "5 2\n"


async def test_a_client_too_many_is_told_so(new_host, monkeypatch):
    monkeypatch.setattr(daemon_grpc, "_MAX_CLIENTS", 1)
    host = await new_host()
    with pytest.raises(Unavailable, match="too many router clients"):
        await host.connect("router", timeout_s=1.5)


async def test_a_log_far_over_grpcs_usual_message_size_travels_both_ways(home):
    ref, record = home.ref("log"), commit(1, emitted=[70_000] * 1_000_000)
    etag = await append(home.verifier, ref, record, await home.router.create_log(ref))
    assert await home.router.read_log(ref) == (record, etag)
