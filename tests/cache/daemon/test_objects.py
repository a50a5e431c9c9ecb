import asyncio
import errno
import mmap
import os
import random
from pathlib import Path

import numpy as np
import pytest

from sdcp.cache.base import Conflict, Denied, Missing, Unavailable
from tests.support.cache import until

PAGE = 4096
LONG_MS = 600_000


@pytest.mark.parametrize("size", [0, 100, 3 << 20])
async def test_1_4_one_role_reads_what_another_wrote(home, near, size):
    data = random.Random(size).randbytes(size)
    await near.drafter.put(home.ref("q/1"), data, LONG_MS)
    assert await near.verifier.get(home.ref("q/1")) == data
    assert Path(await near.verifier.locate(home.ref("q/1"))).read_bytes() == data
    assert (await home.http("verifier", "GET", "q/1")).body == data
    assert home.daemon.stats() == (1, size, 1, 0)
    assert (near.drafter.mbps is None) == (size <= 100)
    assert near.drafter.uri == near.uri


@pytest.mark.parametrize("columns", [slice(None), slice(None, None, 2), slice(0)])
async def test_any_buffer_can_be_put(home, columns):
    rows = np.arange(24, dtype=np.float32).reshape(4, 6)[:, columns]
    await home.drafter.put(home.ref("q"), rows.data, 0)
    assert await home.verifier.get(home.ref("q")) == rows.tobytes()


async def test_a_published_object_never_changes(home, near):
    ref, data = home.ref("q"), bytearray(b"first")
    await near.drafter.put(ref, memoryview(data), LONG_MS)
    data[:] = b"later"
    await near.drafter.put(ref, b"first", LONG_MS)
    for other in (b"later", b"firs", b"first!"):
        with pytest.raises(Conflict):
            await near.drafter.put(ref, other, LONG_MS)
    path = await near.verifier.locate(ref)
    assert os.stat(path).st_mode & 0o777 == 0o400
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        await near.drafter.delete(ref)
        await home.drafter.put(ref, b"again", LONG_MS)
        assert await near.verifier.locate(ref) != path
        assert await near.verifier.get(ref) == b"again"
        assert mapped[:] == b"first"
    assert len(home.files()) == 1


async def test_6_2_a_leased_object_survives_pressure(new_host):
    host = await new_host(memory_bytes=3 * PAGE)
    await host.drafter.put(host.ref("leased"), b"kept", LONG_MS)
    await host.http("drafter", "PUT", "over-http", b"kept")
    for number in range(10):
        await host.drafter.put(host.ref(f"q{number}"), bytes(PAGE), 0)
    with pytest.raises(Missing):
        await host.verifier.get(host.ref("q8"))
    for size in (2 * PAGE, 4 * PAGE):
        with pytest.raises(Unavailable, match="no room"):
            await host.drafter.put(host.ref("large"), bytes(size), 0)
    assert (await host.http("drafter", "PUT", "large", bytes(2 * PAGE))).status == 507
    for name in ("leased", "over-http"):
        assert await host.verifier.get(host.ref(name)) == b"kept"
    assert host.daemon.stats() == (3, PAGE + 8, 2, 0)
    assert len(host.files()) == 3


async def test_6_2_a_lease_ends_and_a_second_put_renews_it(home, near):
    await near.drafter.put(home.ref("q"), b"rows", 20)
    await until(lambda: home.daemon.stats().leases == 0)
    await near.drafter.put(home.ref("q"), b"rows", LONG_MS)
    assert home.daemon.stats().leases == 1


async def test_full_shared_memory_evicts_and_then_is_unavailable(home, monkeypatch):
    await home.drafter.put(home.ref("idle"), b"1", 0)
    write = os.write

    def write_with_room_for_one(descriptor, data):
        if isinstance(data, memoryview) and home.daemon.stats().objects:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_with_room_for_one)
    await home.drafter.put(home.ref("leased"), b"2", LONG_MS)
    with pytest.raises(Unavailable, match="No space"):
        await home.drafter.put(home.ref("third"), b"3", LONG_MS)
    assert [path.read_bytes() for path in home.files()] == [b"2"]


async def test_a_cancelled_put_leaves_no_file(home):
    put = asyncio.create_task(home.drafter.put(home.ref("q"), bytes(16 << 20), 0))
    await asyncio.sleep(0)
    put.cancel()
    await asyncio.get_running_loop().shutdown_default_executor()
    await until(lambda: not home.files())
    assert put.cancelled()


async def test_deleting_a_session_removes_all_of_it_and_no_more(home, near):
    for session in ("s", "s2"):
        await near.router.create_log(home.ref("log", session))
        await near.drafter.put(home.ref("q", session), b"rows", LONG_MS)
    await near.verifier.locate(home.ref("q"))
    for _ in range(2):
        await near.router.delete(home.ref(""))
        await near.drafter.delete(home.ref("q"))
    assert home.daemon.stats() == (1, 4, 1, 1)
    assert len({*home.files(), *near.files()}) == 1
    with pytest.raises(Missing):
        await near.verifier.get(home.ref("q"))


async def test_a_scope_holds_objects_but_no_log(home, near):
    await near.verifier.put(f"{home.uri}/scopes/a/prompt_kv/0", b"kv", 0)
    assert await near.verifier.get(f"{home.uri}/scopes/a/prompt_kv/0") == b"kv"
    with pytest.raises(Missing):
        await near.verifier.get(f"{home.uri}/scopes/b/prompt_kv/0")
    with pytest.raises(Denied):
        await near.router.create_log(f"{home.uri}/scopes/a/log")


async def test_retention_drops_logs_and_leased_objects(new_host):
    host = await new_host(retention_s=0.1)
    await host.router.create_log(host.ref("log"))
    await host.router.put(host.ref("tokens"), b"\x80", LONG_MS)
    await until(lambda: host.daemon.stats() == (0, 0, 0, 0))
    assert not host.files()
